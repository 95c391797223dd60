"""From a JAX trajectory to a Solver: jit, placement and waiting."""

import importlib
import logging
import math
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np

from odearena.base.errors import SolverError, UnavailableError, as_clause
from odearena.model.arrays import Array, remember_last
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.programs.contract import Adam, Descent, Settings, Solver, Work
from odearena.programs.descents import jax_descent
from odearena.programs.jax_loss import JaxLoss, Trajectory, packed
from odearena.programs.stack import ONE_STATE, Stack

_GPU_PLATFORMS = ("cuda", "rocm", "oneapi")
_NO_SUCH_PLATFORM = "Unknown backend"  # JAX's error begins so, whatever the cause was.
# JAX raises a failure to start only once, and then goes on without that platform.
_causes: dict[str, str] = {}


def jax_device(device: str) -> Any:
    """JAX's own object for a device that is spelt as in Settings."""
    import jax

    platform, _, index = device.partition(":")
    try:
        found = jax.devices(platform)
    # JAX fails an assertion if JAX_PLATFORMS names only platforms that it has to skip.
    except (RuntimeError, AssertionError) as error:
        if platform not in _causes:
            _causes[platform] = _why_no_gpu(error) if platform == "gpu" else _told(error)
        raise UnavailableError(f"JAX sees no {device.upper()}: {_causes[platform]}") from error
    if int(index or 0) >= len(found):
        raise UnavailableError(f"JAX sees no {device.upper()}: it has only {len(found)}")
    return found[int(index or 0)]


def _why_no_gpu(error: Exception) -> str:
    """The cause in JAX's own words. The error of `jax.devices("gpu")` often leaves it out."""
    plugins = _gpu_plugins()
    causes = [*_stored_errors(), *_errors_of_plugins(plugins)]
    if not causes or not str(error).startswith(_NO_SUCH_PLATFORM):
        causes.append(_told(error))
    if platforms := os.environ.get("JAX_PLATFORMS"):
        causes.append(f"JAX_PLATFORMS is {platforms!r}")
    if not plugins and not _has_gpu_factory():
        if sys.platform == "linux":
            causes.append("its CUDA plug-in is not installed, and comes with odearena's cuda extra")
        else:
            causes.append("its CUDA plug-in exists only for Linux")
    return "; ".join(causes)


def _stored_errors() -> list[str]:
    """JAX gives the error of a platform that failed quietly only if it is asked for by name."""
    import jax

    errors = []
    for platform in _GPU_PLATFORMS:
        try:
            jax.devices(platform)
        except (RuntimeError, AssertionError) as error:
            if str(error).startswith(f"Backend '{platform}' failed"):
                errors.append(_told(error))
    return errors


def _gpu_plugins() -> list[str]:
    """The modules of JAX's plug-ins for a GPU, from the two places in which JAX looks."""
    names = {entry.value for entry in entry_points(group="jax_plugins")}
    with suppress(ImportError):
        folders = importlib.import_module("jax_plugins").__path__
        names |= {module.name for module in pkgutil.iter_modules(folders, "jax_plugins.")}
    return sorted(name for name in names if re.search("|".join(_GPU_PLATFORMS), name))


def _has_gpu_factory() -> bool:
    """Whether a plug-in got as far as registering its platform. JAX has no public way to ask."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    factories = getattr(bridge, "_backend_factories", {})
    return any(platform in factories for platform in _GPU_PLATFORMS)


def _errors_of_plugins(plugins: list[str]) -> list[str]:
    """Why they did not register, as with a driver that is too old.

    That is only logged as JAX starts, which any earlier import may have made it do. So the plug-ins
    are started once more here.
    """
    if _has_gpu_factory():
        return []
    errors = []
    for name in plugins:
        log = BufferingHandler(capacity=100)
        log.setLevel(logging.WARNING)
        logging.getLogger(name).addHandler(log)
        try:
            importlib.import_module(name).initialize()
        except Exception as error:
            errors.append(f"{name} failed to start: {_told(error)}")
        finally:
            logging.getLogger(name).removeHandler(log)
        errors += [as_clause(record.getMessage()) for record in log.buffer]
    return errors


def _told(error: BaseException) -> str:
    """The whole message, with that of the error from which it was raised."""
    message = as_clause(str(error)) or type(error).__name__
    return f"{message} ({_told(error.__cause__)})" if error.__cause__ else message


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
    vmap: bool = True,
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

    For a Stack, `tables` is itself given traced arrays. The trajectories are under `vmap`, or
    without that take one batched state: y0 has a row for each member, and `tables` gets them all.

    `backward_failure` is the reason to give if the loss is finite and its gradient is not.
    """
    import jax

    device, dtype = jax_device(settings.device), np.dtype(settings.dtype)
    traced = takes_tolerances and settings.sweep
    fixed = (settings.rtol, settings.atol) if takes_tolerances else ()
    is_stack = isinstance(experiment, Stack)
    shared = is_stack or (tables is not None and settings.shared)
    made = JaxLoss(trajectory, forward_mode, model, experiment, tables, fixed, dtype, vmap)
    single = (partial(made.packed_outputs, bare=True), made.packed_gradient, made.packed_jacobian)
    batched = (
        jax.vmap(made.packed_outputs, (0, None)),
        jax.vmap(made.packed_gradient, (0, None, None, None)),
    )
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
            own = jax.device_put(made.numbers(experiment), device) if shared else None
            given = (place([rtol, atol]) if traced else None, own)
        latest: Any = None
        ending: Any = np.zeros(2)  # the latest result that ends in the steps and the status

        def call(compiled: Callable[..., Any], p: Array, *data: Any) -> Array:
            return on_host(compiled(p if p.dtype is dtype else p.astype(dtype), given, *data))

        def on_host(found: Any) -> Array:
            nonlocal latest, ending
            latest = ending = found
            result = np.asarray(latest)  # waits for the device
            if result.item(-1) if result.ndim == 1 else result[:, -1].any():
                raise SolverError.step_limit(settings.max_steps)
            return result

        def outputs(p: Array) -> Array:
            """With the least Python, since a small solve takes some 30 µs."""
            nonlocal latest, ending
            latest = jit_outputs(p if p.dtype is dtype else p.astype(dtype), given)
            if (result := np.asarray(latest)).ndim > 1:
                return result
            if (ending := result).item(-1):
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
            return result[0], result[1:-2] if p.ndim == 1 else result[1:-2].reshape(p.shape)

        def batch_gradient(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
            result = call(jit_batch_gradient, p, place_readings(readings), place_weights(weights))
            if backward_failure and np.isfinite(result[:, 0]).all() > np.isfinite(result).all():
                raise SolverError(backward_failure)
            return result[:, 0], result[:, 1:-2]

        def jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
            result = call(jit_jacobian, p, place_readings(readings), place_weights(weights))
            values, slopes = np.split(result[:-2], [readings.size])
            return values.reshape(shape), slopes.reshape(*shape, -1)

        def descent(adam: Adam) -> Descent:
            def loss_in(found: Any) -> float:
                loss, size = on_host(found)[:2]
                if backward_failure and math.isfinite(loss) and not math.isfinite(size):
                    raise SolverError(backward_failure)
                return float(loss)

            data = (given, place(experiment.readings), place(experiment.weights))
            return jax_descent(adam, partial(_of_minibatch, made), data, place, loss_in)

        solver = Solver(
            outputs=outputs,
            loss_and_gradient=loss_and_gradient,
            residuals_and_jacobian=jacobian if forward_mode else None,
            ran_on=ran_on,
            work=lambda: Work(steps=int(np.asarray(ending)[..., -2].max()) or None),
            with_tolerance=partial(solver_for, experiment) if traced else None,
        )
        if is_stack:
            return replace(solver, batching="vmap" if vmap else ONE_STATE, descent=descent)
        return replace(
            solver,
            batch_outputs=lambda p: call(jit_batch_outputs, p)[:, :-2].reshape(-1, *shape),
            batch_loss_and_gradient=batch_gradient,
            with_experiment=partial(solver_for, rtol=rtol, atol=atol) if shared else None,
        )

    return solver_for(experiment, settings.rtol, settings.atol)


def _of_minibatch(made: JaxLoss, to_p: Any, x: Any, members: Any, data: Any) -> tuple[Any, Any]:
    """The gradient by x; and the loss, the gradient's sum and the status, packed."""
    import jax

    (tolerances, numbers), *rest = data
    numbers, readings, weights = jax.tree.map(lambda a: a[:, members], (numbers, *rest))
    places, shares = made.experiment.places, weights / (weights > 0).sum()

    def loss(x: Any) -> tuple[Any, Any]:
        p = to_p(x) if places is None else to_p(x)[jax.numpy.asarray(places)[members]]
        value, status = made.loss(p, (tolerances, numbers), readings, shares)
        return value, (value, status)

    gradient, (value, status) = made.differentiate(loss)(x)
    return gradient, packed(value, gradient.sum(), *status)
