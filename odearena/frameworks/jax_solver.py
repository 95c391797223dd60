"""From a JAX trajectory to a Solver: the loss, its derivatives, jit, placement and waiting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from odearena.backend import Settings, Solver
from odearena.errors import SolverError, UnavailableError
from odearena.frameworks.transfer import remember_last
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.problem import Model

Trajectory = Callable[[Any, Any], tuple[Any, Any]]


def jax_device(device: str) -> Any:
    """JAX's own object for a device that is spelt as in Settings."""
    import jax

    platform, _, index = device.partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError):
        advice = "it needs an NVIDIA card, its driver and odearena's cuda extra"
        raise UnavailableError(f"JAX sees no {device.upper()}; {advice}") from None


def jax_label(array: Any) -> str:
    """The device that holds the array, spelt as in Settings."""
    import jax

    (holder,) = array.devices()
    return f"{holder.platform}:{jax.devices(holder.platform).index(holder)}"


def jax_solver(
    trajectory: Trajectory,
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    forward_mode: Trajectory | None = None,
) -> Solver:
    """`trajectory(y0, p)` gives the states at `experiment.times`, and whether the steps ran out.

    It is differentiated in reverse. `forward_mode` is its twin for jacfwd, if the library has one.
    """
    import jax
    import jax.numpy as jnp

    functions = model.functions("jax")
    device = jax_device(settings.device)
    sharding = jax.sharding.SingleDeviceSharding(device)
    times, inputs = (a.astype(settings.dtype) for a in (experiment.times, experiment.inputs))
    rows = experiment.rows
    one_row_each = len(rows) == rows[-1] - rows[0] + 1 and (np.diff(rows) == 1).all()
    picked = slice(rows[0], None) if one_row_each else rows  # a slice spares a gather and a scatter

    def at_rows(solve: Trajectory, p: Any) -> tuple[tuple[Any, ...], Any]:
        ys, exhausted = solve(functions.initial(times[0], inputs[0], p), p)
        return (times[rows], ys[picked], inputs[rows], p), exhausted

    # Each function packs its results into one array, so that one transfer brings them all.
    def pack(exhausted: Any, *results: Any) -> Any:
        return jnp.concatenate([jnp.ravel(part) for part in (*results, exhausted)])

    def packed_outputs(p: Any) -> Any:
        arguments, exhausted = at_rows(trajectory, p)
        return pack(exhausted, functions.outputs(*arguments))

    def packed_gradient(p: Any, readings: Any, weights: Any) -> Any:
        def loss(p: Any) -> tuple[Any, Any]:
            arguments, exhausted = at_rows(trajectory, p)
            residuals = functions.residuals(*arguments, readings, weights)
            return jnp.sum(weights * residuals**2), exhausted

        (value, exhausted), gradient = jax.value_and_grad(loss, has_aux=True)(p)
        return pack(exhausted, value, gradient)

    def packed_jacobian(p: Any, readings: Any, weights: Any) -> Any:
        def residuals(p: Any) -> tuple[Any, Any]:
            assert forward_mode is not None
            arguments, exhausted = at_rows(forward_mode, p)
            values = functions.residuals(*arguments, readings, weights)
            return values, (values, exhausted)

        slopes, (values, exhausted) = jax.jacfwd(residuals, has_aux=True)(p)
        return pack(exhausted, values, slopes)

    compiled_outputs, compiled_gradient, compiled_jacobian = (
        jax.jit(function, in_shardings=sharding)
        for function in (packed_outputs, packed_gradient, packed_jacobian)
    )
    place_readings, place_weights = (
        remember_last(lambda array: jax.device_put(array.astype(settings.dtype), device))
        for _ in range(2)
    )
    latest: Any = None

    def call(compiled: Callable[..., Any], p: Array, *data: Any) -> Array:
        nonlocal latest
        latest = compiled(p.astype(settings.dtype, copy=False), *data)
        result = np.asarray(latest)  # waits for the device
        if result[-1]:
            raise SolverError.step_limit(settings.max_steps)
        return result[:-1]

    def outputs(p: Array) -> Array:
        return call(compiled_outputs, p).reshape(len(rows), -1)

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
        result = call(compiled_gradient, p, place_readings(readings), place_weights(weights))
        return result[0], result[1:]

    def residuals_and_jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
        result = call(compiled_jacobian, p, place_readings(readings), place_weights(weights))
        values, slopes = np.split(result, [readings.size])
        return values.reshape(readings.shape), slopes.reshape(*readings.shape, -1)

    def ran_on() -> str:
        if latest.dtype != settings.dtype:
            raise SolverError(f"JAX computed in {latest.dtype}, not in {settings.dtype} as asked")
        return jax_label(latest)

    return Solver(
        outputs=outputs,
        loss_and_gradient=loss_and_gradient,
        residuals_and_jacobian=residuals_and_jacobian if forward_mode else None,
        ran_on=ran_on,
    )
