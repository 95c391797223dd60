"""From a JAX library's solve to a Solver.

`jax_solver` chooses a trajectory from `restarts.py`, unless the library takes the whole record
itself. A JaxDriver from `driver.py` turns that trajectory into the loss and its gradient, which are
what a gradient's row times and what is exported. The Solver's other functions are added here.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import SolverError
from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.model.timed_switches import TimedSwitches, timed_switches
from odearena.programs.contract import Adam, Settings, Solver, TrainingSteps, Work
from odearena.programs.in_jax import restarts
from odearena.programs.in_jax.devices import jax_device, jax_label
from odearena.programs.in_jax.driver import JaxDriver, JaxStackDriver, in_reverse_too, packed
from odearena.programs.smooth import SmoothJaxSolve, is_unbroken, on_placed_data
from odearena.programs.stack import ONE_STATE, Stack
from odearena.programs.training_steps import jax_training

# From y0 and p to the states, whether the steps ran out, and perhaps their number.
WholeTrajectory = Callable[..., tuple[Any, ...]]


def jax_solver(
    trajectory: SmoothJaxSolve | WholeTrajectory,
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    forward_mode: SmoothJaxSolve | WholeTrajectory | None = None,
    takes_tolerances: bool = False,
    tables: Callable[[Experiment], Any] | None = None,
    backward_failure: str = "",
    vmap: bool = True,
    smooth: bool = False,
    repeats_times: bool = False,
) -> Solver:
    """Makes a Solver from a solve in JAX, by adding the loss, its gradient, `jit` and placement.

    With `smooth`, the library solves one smooth problem, and switches, events and stacks are seen
    to here. `trajectory(rate, y0, times, u, p, settings)` then solves dy/dt = `rate(t, y, u, p)`,
    and passes u and p on as they are. It gives the states at all the times, (T, N), whether its
    steps ran out, and their number, or 0 if it does not know that.

    Without `smooth`, the library takes the whole record. `trajectory(y0, p)` then gives the states
    at `experiment.times`, whether the steps ran out, and their number if it knows that.

    Args:
        trajectory: The library's solve, in one of these two forms. It is differentiated in reverse.
        model: The model that `build` was given.
        experiment: The experiment or the Stack that `build` was given.
        settings: The settings that `build` was given.
        forward_mode: The twin of `trajectory` for `jacfwd`, if the library has one. It gives the
            Jacobian. If it is `trajectory` itself, the gradient is taken forwards too.
        takes_tolerances: The tolerances may be traced, so that one compilation serves a sweep.
            A whole trajectory then takes rtol and atol after p.
        tables: For a whole trajectory, `tables(experiment)` gives the arrays that it needs, in any
            tuples and lists. It then takes them as the keyword `tables`. Where experiments share a
            layout they are traced, and one compilation serves them all. For a Stack, `tables` is
            itself given traced arrays.
        backward_failure: The reason to give if the loss is finite and its gradient is not.
        vmap: Whether the members of a Stack are solved under `vmap`. Otherwise they are one batched
            state, where y0 has a row for each member. A smooth solve gets one batched state only
            if the members have the same times and no fitted switch.
        smooth: Which of the two forms `trajectory` has.
        repeats_times: The smooth solve accepts a time that is repeated, so pieces can be padded.

    Returns:
        A Solver, which can be exported if it is `smooth` or has `tables`.
    """
    import jax

    jax_device(settings.device)
    is_stack = isinstance(experiment, Stack)
    forwards = forward_mode is trajectory
    if smooth:
        has_own_times = experiment.times.ndim > 1
        switches = timed_switches(model, experiment)
        vmap = vmap or has_own_times or switches is not None
        one_state = is_stack and not vmap
        whole, tables = _restarts(model, switches, experiment, settings, one_state, repeats_times)
    else:
        whole = partial(_whole, takes_tolerances=takes_tolerances, takes_tables=tables is not None)
    functions = model.functions("jax", batched=is_stack)
    kind: Any = partial(JaxStackDriver, vmap=vmap) if is_stack else JaxDriver
    driver = kind(
        trajectory=whole(trajectory),
        tables=tables or _no_tables,
        differentiate=jax.jacfwd if forwards else jax.grad,
        initial=functions.initial,
        residuals=functions.residuals,
        experiment=experiment,
        settings=settings,
        backward_failure=backward_failure,
        # One compilation then serves all tolerances of a sweep, or all experiments of one shape.
        traces_tolerances=takes_tolerances and settings.sweep,
        traces_numbers=is_stack or (tables is not None and settings.shared),
        reversible=in_reverse_too if forwards else None,  # for an exported program's objective
    )
    twin = replace(driver, trajectory=whole(forward_mode)) if forward_mode else None
    return _solver(driver, _compiled(driver, twin, functions.outputs))


def _restarts(
    model: Model,
    switches: TimedSwitches | None,
    experiment: Experiment,
    settings: Settings,
    one_state: bool,
    repeats_times: bool,
) -> tuple[Callable[[Function], Function], Callable[[Experiment], Any]]:
    """Gives what makes the simplest possible trajectory of a smooth solve, and its tables."""
    smooth_model = switches.smooth if switches else model
    split, rate = smooth_model.stacked_rate("jax") if one_state else smooth_model.split_rate("jax")
    shared: dict[str, Any] = {"rate": rate, "split": split, "settings": settings}
    if is_unbroken(smooth_model, experiment) and not switches:
        return lambda solve: restarts.JaxUnbroken(solve=solve, **shared), restarts.times_of
    shared |= {"has_inputs": smooth_model.has_inputs, "has_ramps": bool(experiment.slopes.any())}
    if model.events:
        shared["jump"] = model.events.functions("jax", batched=one_state).rate
    if not switches:
        cut = restarts.padded_pieces if repeats_times else restarts.even_pieces
        tables = partial(restarts.piece_tables, cut)
        return lambda solve: restarts.JaxRestarts(solve=solve, **shared), tables
    shared["switch_times"] = switches.times.functions("jax").rate
    shared["switch_count"] = switches.number

    # The times outside a stretch between two switches are clipped to its ends, and so repeated.
    def switching(solve: Function) -> Function:
        solve = solve if repeats_times else partial(restarts.never_empty, solve)
        return restarts.JaxSwitchingRestarts(solve=solve, **shared)

    cut = restarts.padded_pieces if repeats_times else restarts.single_intervals
    return switching, partial(restarts.piece_tables, cut)


def _whole(trajectory: Function, *, takes_tolerances: bool, takes_tables: bool) -> Function:
    return partial(whole_record, trajectory, takes_tolerances, takes_tables)


def whole_record(
    trajectory: Function,
    takes_tolerances: bool,
    takes_tables: bool,
    y0: Any,
    p: Any,
    *tolerances: float,
    tables: Any,
) -> tuple[Any, Any, Any]:
    """Calls a library that takes the whole record, with the arguments that it has asked for."""
    arguments = (y0, p, *tolerances) if takes_tolerances else (y0, p)
    keywords = {"tables": tables} if takes_tables else {}
    ys, exhausted, *steps = trajectory(*arguments, **keywords)
    return ys, exhausted, steps[0] if steps else 0


def _no_tables(experiment: Experiment) -> None:
    return None


class _Compiled(NamedTuple):
    """The functions besides the gradient. A packed result ends in the steps and their status."""

    outputs: Function
    jacobian: Function | None
    batch_outputs: Function
    batch_gradient: Function


def _compiled(driver: JaxDriver, twin: JaxDriver | None, outputs: Function) -> _Compiled:
    import jax

    def packed_outputs(p: Any, traced: Any, *, may_be_bare: bool = False) -> Any:
        arguments, (steps, exhausted) = driver.at_rows(p, traced)
        table = outputs(*arguments, p)
        has_no_status = exhausted is False and type(steps) is int and not steps
        return table if may_be_bare and has_no_status else packed(table, steps, exhausted)

    def packed_jacobian(p: Any, traced: Any, *data: Any) -> Any:
        # Where each member of a stack has its own p, one shift serves for all of them.
        def residuals(q: Any) -> tuple[Any, Any]:
            assert twin
            moved = q if p.ndim == 1 else p + q
            arguments, status = twin.at_rows(moved, traced)
            values = twin.residuals(*arguments, moved, *data)
            return values, (values, status)

        at = p if p.ndim == 1 else jax.numpy.zeros_like(p[0])
        slopes, (values, status) = jax.jacfwd(residuals, has_aux=True)(at)
        return packed(values, slopes, *status)

    return _Compiled(
        outputs=driver.jit(partial(packed_outputs, may_be_bare=True)),
        jacobian=driver.jit(packed_jacobian) if twin else None,
        batch_outputs=driver.jit(jax.vmap(packed_outputs, (0, None))),
        batch_gradient=driver.jit(jax.vmap(driver.packed_gradient, (0, None, None, None))),
    )


def _solver(driver: JaxDriver, compiled: _Compiled) -> Solver:
    settings = driver.settings
    dtype = driver.dtype
    shape = driver.experiment.readings.shape
    (traced,) = driver.place()
    compiled_outputs = compiled.outputs

    def on_host(result: Any) -> Array:
        driver.latest = result
        values = np.asarray(result)  # this waits for the device
        if values[..., -1].any():
            raise SolverError.step_limit(settings.max_steps)
        driver.steps = values[..., -2].max()
        return values

    def outputs(p: Array) -> Array:
        """This has the least Python that will do, since a small solve takes some 30 µs."""
        driver.latest = compiled_outputs(p if p.dtype is dtype else p.astype(dtype), traced)
        result = np.asarray(driver.latest)
        if result.ndim > 1:
            return result
        if result.item(-1):
            raise SolverError.step_limit(settings.max_steps)
        driver.steps = result.item(-2)
        return result[:-2].reshape(shape)

    def jacobian(p: Array, data: Any) -> tuple[Array, Array]:
        assert compiled.jacobian
        result = on_host(compiled.jacobian(p.astype(dtype), *data))
        values, slopes = np.split(result[:-2], [math.prod(shape)])
        return values.reshape(shape), slopes.reshape(*shape, -1)

    def batch_outputs(p: Array) -> Array:
        result = on_host(compiled.batch_outputs(p.astype(dtype, copy=False), traced))
        return result[:, :-2].reshape(-1, *shape)

    def batch_gradient(p: Array, data: Any) -> tuple[Array, Array]:
        result = on_host(compiled.batch_gradient(p.astype(dtype, copy=False), *data))
        losses = result[:, 0]
        if driver.backward_failure and np.isfinite(losses).all() and not np.isfinite(result).all():
            raise SolverError(driver.backward_failure)
        return losses, result[:, 1:-2]

    def ran_on() -> str:
        if driver.latest.dtype != dtype:
            raise SolverError(f"JAX computed in {driver.latest.dtype}, not in {dtype} as asked")
        return jax_label(driver.latest)

    def changed(**fields: Any) -> Solver:
        first = driver.compiled_by or driver
        return _solver(replace(driver, **fields, compiled_by=first), compiled)

    def with_tolerance(rtol: float, atol: float) -> Solver:
        return changed(settings=replace(settings, rtol=rtol, atol=atol))

    solver = Solver(
        outputs=outputs,
        loss_and_gradient=on_placed_data(driver.loss_and_gradient, driver.place),
        residuals_and_jacobian=on_placed_data(jacobian, driver.place)
        if compiled.jacobian
        else None,
        ran_on=ran_on,
        work=lambda: Work(steps=int(driver.steps) or None),
        with_tolerance=with_tolerance if driver.traces_tolerances else None,
        driver=None if driver.tables is _no_tables else lambda: driver,
    )
    if isinstance(driver, JaxStackDriver):
        batching = "vmap" if driver.vmap else ONE_STATE
        return replace(solver, batching=batching, descent=partial(_training, driver, on_host))
    solver = replace(
        solver,
        batch_outputs=batch_outputs,
        batch_loss_and_gradient=on_placed_data(batch_gradient, driver.place),
    )
    if not driver.traces_numbers:
        return solver
    return replace(solver, with_experiment=lambda experiment: changed(experiment=experiment))


def _training(driver: JaxStackDriver, on_host: Callable[[Any], Array], adam: Adam) -> TrainingSteps:
    import jax

    stack = driver.experiment

    def minibatch_gradient(to_p: Any, x: Any, members: Any, data: Any) -> tuple[Any, Any]:
        traced, *tables = data
        chosen = jax.tree.map(lambda table: table[:, members], (traced["numbers"], *tables))
        numbers, readings, weights = chosen
        shares = weights / (weights > 0).sum()

        def loss(x: Any) -> Any:
            p = to_p(x)
            if stack.places is not None:
                p = p[jax.numpy.asarray(stack.places)[members]]
            return driver.loss(p, traced | {"numbers": numbers}, readings, shares)

        gradient, (value, status) = driver.differentiate(loss, has_aux=True)(x)
        return gradient, packed(value, gradient.sum(), *status)

    def loss_in(result: Any) -> float:
        loss, gradient_sum = on_host(result)[:2]
        if driver.backward_failure and math.isfinite(loss) and not math.isfinite(gradient_sum):
            raise SolverError(driver.backward_failure)
        return float(loss)

    def place(array: Array) -> Any:
        return jax.device_put(driver.in_dtype(array), driver.device)

    data = driver.place(stack.readings, stack.weights)
    return jax_training(adam, minibatch_gradient, data, place, loss_in)
