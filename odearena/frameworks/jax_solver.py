"""From a JAX trajectory to a Solver: the loss, its derivatives, jit, placement and waiting."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from odearena.backend import Settings, Solver, Work
from odearena.errors import SolverError, UnavailableError
from odearena.model.arrays import Array, Indices, remember_last
from odearena.model.experiment import Experiment
from odearena.model.problem import Model

Trajectory = Callable[..., tuple[Any, ...]]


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
    takes_tolerances: bool = False,
    tables: Callable[[Experiment], Any] | None = None,
    backward_failure: str = "",
) -> Solver:
    """`trajectory(y0, p)` gives the states at `experiment.times`, whether the steps ran out, and
    their number if it knows that.

    It is differentiated in reverse. `forward_mode` is its twin for jacfwd, if the library has one;
    if it is `trajectory` itself, the gradient is taken forwards too. With `takes_tolerances`, both
    also take rtol and atol. In a sweep those are traced, and one compilation serves them all;
    otherwise they are constants, which is a little faster. A batch is a vmap.

    `tables(experiment)` gives the arrays that a trajectory needs of it, in any tuples and lists.
    The trajectories then take them as the keyword `tables`. Where experiments share a layout they
    are traced, and one compilation serves them all.

    `backward_failure` is the reason to give if the loss is finite and its gradient is not.
    """
    import jax

    device, dtype = jax_device(settings.device), np.dtype(settings.dtype)
    traced = takes_tolerances and settings.sweep
    fixed = (settings.rtol, settings.atol) if takes_tolerances else ()
    shared = tables is not None and settings.shared

    def numbers(experiment: Experiment) -> Any:
        found = (experiment.times, experiment.inputs, tables(experiment) if tables else None)
        return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, found)

    constants = (fixed, numbers(experiment))
    every = _packed_functions(trajectory, forward_mode, model, experiment.rows, constants)
    batched = jax.vmap(every[0], (0, None)), jax.vmap(every[1], (0, None, None, None))
    single: tuple[Any, ...] = (partial(every[0], bare=True), *every[1:])
    sharding = jax.sharding.SingleDeviceSharding(device)
    jit_outputs, jit_gradient, jit_jacobian, jit_batch_outputs, jit_batch_gradient = (
        jax.jit(function, in_shardings=sharding) for function in (*single, *batched)
    )

    def place(array: Any) -> Any:
        return jax.device_put(np.asarray(array, dtype), device)

    shape = experiment.readings.shape

    def solver_for(experiment: Experiment, rtol: float, atol: float) -> Solver:
        place_readings, place_weights = remember_last(place), remember_last(place)
        given: Any = None  # what is traced
        if traced or shared:
            own = jax.device_put(numbers(experiment), device) if shared else None
            given = (place([rtol, atol]) if traced else None, own)
        latest: Any = None
        packed: Any = np.zeros(2)  # the latest result that ends in the steps and the status

        def call(compiled: Callable[..., Any], p: Array, *data: Any) -> Array:
            nonlocal latest, packed
            latest = packed = compiled(p if p.dtype is dtype else p.astype(dtype), given, *data)
            result = np.asarray(latest)  # waits for the device
            if result.item(-1) if result.ndim == 1 else result[:, -1].any():
                raise SolverError.step_limit(settings.max_steps)
            return result

        def outputs(p: Array) -> Array:
            """With the least Python, since a small solve takes some 30 µs."""
            nonlocal latest, packed
            latest = jit_outputs(p if p.dtype is dtype else p.astype(dtype), given)
            if (result := np.asarray(latest)).ndim == 2:
                return result
            if (packed := result).item(-1):
                raise SolverError.step_limit(settings.max_steps)
            return result[:-2].reshape(shape)

        def ran_on() -> str:
            if latest.dtype != dtype:
                raise SolverError(f"JAX computed in {latest.dtype}, not in {dtype} as asked")
            return jax_label(latest)

        def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
            result = call(jit_gradient, p, place_readings(readings), place_weights(weights))
            if backward_failure and not math.isfinite(result.sum()) and math.isfinite(result[0]):
                raise SolverError(backward_failure)
            return result[0], result[1:-2]

        def batch_gradient(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
            result = call(jit_batch_gradient, p, place_readings(readings), place_weights(weights))
            if backward_failure and np.isfinite(result[:, 0]).all() > np.isfinite(result).all():
                raise SolverError(backward_failure)
            return result[:, 0], result[:, 1:-2]

        def jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
            result = call(jit_jacobian, p, place_readings(readings), place_weights(weights))
            values, slopes = np.split(result[:-2], [readings.size])
            return values.reshape(shape), slopes.reshape(*shape, -1)

        return Solver(
            outputs=outputs,
            loss_and_gradient=loss_and_gradient,
            residuals_and_jacobian=jacobian if forward_mode else None,
            ran_on=ran_on,
            batch_outputs=lambda p: call(jit_batch_outputs, p)[:, :-2].reshape(-1, *shape),
            batch_loss_and_gradient=batch_gradient,
            work=lambda: Work(steps=int(np.asarray(packed)[..., -2].max()) or None),
            with_tolerance=partial(solver_for, experiment) if traced else None,
            with_experiment=partial(solver_for, rtol=rtol, atol=atol) if shared else None,
        )

    return solver_for(experiment, settings.rtol, settings.atol)


def _packed_functions(
    trajectory: Trajectory,
    forward_mode: Trajectory | None,
    model: Model,
    rows: Indices,
    constants: tuple[Any, Any],
) -> tuple[Callable[..., Any], ...]:
    """Each gives one array, so that one transfer brings it all: results, steps, and exhausted."""
    import jax
    import jax.numpy as jnp

    functions = model.functions("jax")
    one_row_each = len(rows) == rows[-1] - rows[0] + 1 and (np.diff(rows) == 1).all()
    picked = slice(rows[0], None) if one_row_each else rows  # a slice spares a gather and a scatter

    def at_rows(solve: Trajectory, p: Any, given: Any) -> tuple[tuple[Any, ...], Any]:
        pairs = zip(given or constants, constants, strict=True)
        tolerances, (times, inputs, tables) = (known if x is None else x for x, known in pairs)
        y0 = functions.initial(times[0], inputs[0], p)
        keywords = {} if tables is None else {"tables": tables}
        ys, exhausted, *steps = solve(y0, p, *tolerances, **keywords)
        return (times[rows], ys[picked], inputs[rows], p), (steps[0] if steps else 0, exhausted)

    def pack(*parts: Any) -> Any:
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    def packed_outputs(p: Any, given: Any, bare: bool = False) -> Any:
        """With `bare`, just the table of outputs if the library has no status to go with it."""
        arguments, (steps, exhausted) = at_rows(trajectory, p, given)
        outputs, has_none = functions.outputs(*arguments), exhausted is False and type(steps) is int
        return outputs if bare and has_none and not steps else pack(outputs, steps, exhausted)

    def packed_gradient(p: Any, given: Any, readings: Any, weights: Any) -> Any:
        def loss(p: Any) -> tuple[Any, Any]:
            arguments, status = at_rows(trajectory, p, given)
            value = jnp.sum(weights * functions.residuals(*arguments, readings, weights) ** 2)
            return value, (value, status)

        differentiate: Any = jax.jacfwd if forward_mode is trajectory else jax.grad
        gradient, (value, status) = differentiate(loss, has_aux=True)(p)
        return pack(value, gradient, *status)

    def packed_jacobian(p: Any, given: Any, readings: Any, weights: Any) -> Any:
        def residuals(p: Any) -> tuple[Any, Any]:
            assert forward_mode is not None
            arguments, status = at_rows(forward_mode, p, given)
            values = functions.residuals(*arguments, readings, weights)
            return values, (values, status)

        slopes, (values, status) = jax.jacfwd(residuals, has_aux=True)(p)
        return pack(values, slopes, *status)

    return packed_outputs, packed_gradient, packed_jacobian
