"""From an integrator that Numba compiles to a Solver."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.model.numba_model import Kernels, inlined, jit, numba_source
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Settings, Solver, Work
from odearena.programs.in_numba.driver import (
    NumbaDriver,
    NumbaStackDriver,
    after_solve,
    for_each_member,
    for_float_arrays,
)
from odearena.programs.in_numba.restarts import NumbaRestarts, NumbaSwitchingRestarts
from odearena.programs.smooth import on_placed_data
from odearena.programs.stack import Stack

Method = Callable[[Kernels, Array, int], tuple[Any, int]]
# From "outputs", "jacobian" or "gradient", and whether it is for many members, to its function.
_Compiled = Callable[[str, bool], Any]


def numba_solver(
    method: Method,
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    rates_per_step: int | None = None,
) -> Solver:
    """Makes a Solver from a compiled integrator, with restarts, loss and batches as machine code.

    The integrator solves one smooth problem for z, which is the state and any sensitivities, laid
    out as for `kernels.rate`. The members of a Stack are shared out among threads.

    Args:
        method: `method(kernels, units, inputs)` gives a compiled `advance`, and the length of its
            `work`. An entry's absolute tolerance is atol times its unit, and `inputs` is the length
            of u. `advance(start, end, times, level, slope, p, rtol, atol, most_steps, work, z, zs)`
            moves z from start to end, and fills a row of zs for each of the times, which lie in
            (start, end]. It gives its steps, which are over `most_steps` if it ran out of them, or
            −2 if it failed otherwise. `work` is its own from one segment to the next, and begins
            with a 0.
        model: The model that `build` was given.
        experiment: The experiment or the Stack that `build` was given.
        settings: The settings that `build` was given.
        rates_per_step: How often a step calls the rate, if that is fixed.

    Returns:
        A Solver, which can be exported.
    """
    is_stack = isinstance(experiment, Stack)
    restarts = partial(_restarts, method, model, experiment, settings)
    driver = (NumbaStackDriver if is_stack else NumbaDriver)(
        trajectory=restarts(sensitivities=True),
        experiment=experiment,
        settings=settings,
        takes_tables=is_stack or settings.shared,
    )

    @cache
    def compiled(what: str, many: bool) -> Any:
        if many:
            one = compiled(what, False)
            return for_each_member(one) if is_stack else _for_each_p(one)
        if what == "gradient":
            return driver.gradient
        if what == "outputs":
            return _compile_rows(driver, restarts(sensitivities=False), what)
        return _compile_rows(driver, driver.trajectory, what)

    return _solver(driver, compiled, rates_per_step)


def _restarts(
    method: Method, model: Model, experiment: Experiment, settings: Settings, *, sensitivities: bool
) -> NumbaRestarts:
    source = partial(numba_source, sensitivities=sensitivities)
    switches = timed_switches(model, experiment)
    kernels = source(switches.smooth if switches else model)
    others = {"jump": source(model.events)} if model.events else {}
    kind: Callable[..., NumbaRestarts] = NumbaRestarts
    if switches:
        others["switch_times"] = source(switches.times)
        kind = partial(NumbaSwitchingRestarts, switch_count=switches.number)
    scratch_size = max(each.scratch_size for each in (kernels, *others.values()))
    return kind(
        method=method,
        kernels=kernels._replace(scratch_size=scratch_size),
        state_count=len(model.states),
        sizes=np.array([parameter.size for parameter in model.parameters if sensitivities]),
        max_steps=settings.max_steps,
        **{name: each.rate for name, each in others.items()},
    )


def _compile_rows(driver: NumbaDriver, restarts: NumbaRestarts, what: str) -> Any:
    """Compiles the call that fills a row of `out` with the outputs, or the residuals and slopes."""
    outputs = inlined(restarts.kernels.outputs)
    residuals = inlined(restarts.kernels.residuals)
    rows = driver.experiment.rows
    constants = (driver.experiment.times, driver.experiment.inputs)
    takes_tables = driver.takes_tables

    def of_outputs(
        p: Array, tables: Any, readings: Array, weights: Array, zs: Array, spare: Array, out: Array
    ) -> float:
        times, inputs = tables[:2] if takes_tables else constants
        for r, at in enumerate(rows):
            outputs(times[at], zs[at], inputs[at], p, spare, out[r])
        return 0.0

    def of_jacobian(
        p: Array, tables: Any, readings: Array, weights: Array, zs: Array, spare: Array, out: Array
    ) -> float:
        times, inputs = tables[:2] if takes_tables else constants
        for r, at in enumerate(rows):
            residuals(times[at], zs[at], inputs[at], p, readings[r], weights[r], spare, out[r])
        return 0.0

    trajectory = restarts.compile(driver.experiment, takes_tables=takes_tables)
    gather = of_outputs if what == "outputs" else of_jacobian
    return after_solve(trajectory, gather, restarts.kernels.scratch_size)


def _for_each_p(call: Any) -> Any:
    import numba

    def for_all(
        p: Array, tables: Any, readings: Array, weights: Array, rtol: float, atol: float, out: Array
    ) -> Any:
        steps = np.empty(len(p), dtype=np.int64)
        losses = np.empty(len(p))
        for b in numba.prange(len(p)):
            steps[b], losses[b] = call(p[b], tables, readings, weights, rtol, atol, out[b])
        return steps, losses

    return jit(for_all, parallel=True)


def _solver(driver: NumbaDriver, compiled: _Compiled, rates_per_step: int | None) -> Solver:
    def work() -> Work:
        if not rates_per_step:
            return Work(driver.steps)
        restarts = len(driver.experiment.levels)
        return Work(driver.steps, rates_per_step * driver.steps + restarts)

    def changed(**fields: Any) -> Solver:
        other = replace(driver, **fields, compiled_by=driver.compiled_by or driver)
        return _solver(other, compiled, rates_per_step)

    def with_tolerance(rtol: float, atol: float) -> Solver:
        return changed(settings=replace(driver.settings, rtol=rtol, atol=atol))

    if isinstance(driver, NumbaStackDriver):
        solver = _of_stack(driver, compiled)
    else:
        solver = _of_experiment(driver, compiled)
    solver = replace(solver, work=work, with_tolerance=with_tolerance, driver=lambda: _lean(driver))
    if not driver.takes_tables:
        return solver
    return replace(solver, with_experiment=lambda experiment: changed(experiment=experiment))


def _lean(driver: NumbaDriver) -> NumbaDriver:
    """Gives the driver without the kernel of the outputs, which the gradient does not call."""
    unused: Any = None
    kernels = driver.trajectory.kernels._replace(outputs=unused)
    return replace(
        driver,
        trajectory=replace(driver.trajectory, kernels=kernels),
        compiled_by=_lean(driver.compiled_by) if driver.compiled_by else None,
    )


def _of_experiment(driver: NumbaDriver, compiled: _Compiled) -> Solver:
    experiment = driver.experiment
    rows, columns = shape = experiment.readings.shape
    own_data = driver.place(experiment.readings, experiment.weights)
    tables, _, _, rtol, atol = own_data
    call_outputs: Any = None

    def outputs(p: Array) -> Array:
        """This takes microseconds, so it is one call with little around it."""
        nonlocal call_outputs
        if call_outputs is None:
            call_outputs = for_float_arrays(compiled("outputs", False), tables, 2, has_data=False)
        out = np.empty(shape)
        driver.steps, _ = call_outputs(p, tables, 0, 0, rtol, atol, out)
        if driver.steps < 0:
            raise driver.failure(driver.steps)
        return out

    def jacobian(p: Array, data: Any) -> tuple[Array, Array]:
        out = np.empty((rows, columns * (1 + len(p))))
        driver.steps, _ = compiled("jacobian", False)(p, *data, out)
        if driver.steps < 0:
            raise driver.failure(driver.steps)
        return out[:, :columns], out[:, columns:].reshape(rows, columns, len(p))

    def batch(what: str, p: Array, data: Any) -> tuple[Array, Array]:
        out = np.empty((len(p), *shape) if what == "outputs" else p.shape)
        steps, losses = compiled(what, True)(p, *data, out)
        if steps.min() < 0:
            raise driver.failure(steps.min())
        driver.steps = int(steps.max())
        return losses, out

    return Solver(
        outputs=outputs,
        loss_and_gradient=on_placed_data(driver.loss_and_gradient, driver.place),
        residuals_and_jacobian=on_placed_data(jacobian, driver.place),
        batch_outputs=lambda p: batch("outputs", p, own_data)[1],
        batch_loss_and_gradient=on_placed_data(partial(batch, "gradient"), driver.place),
    )


def _of_stack(driver: NumbaStackDriver, compiled: _Compiled) -> Solver:
    stack = driver.experiment
    rows, members, columns = stack.readings.shape

    def outputs(p: Array, data: Any) -> Array:
        _, out = driver.run(compiled("outputs", True), p, data, (rows, columns))
        return out.swapaxes(0, 1)

    def jacobian(p: Array, data: Any) -> tuple[Array, Array]:
        shape = (rows, columns * (1 + p.shape[-1]))
        out = driver.run(compiled("jacobian", True), p, data, shape)[1].swapaxes(0, 1)
        return out[..., :columns], out[..., columns:].reshape(rows, members, columns, -1)

    outputs_on = on_placed_data(outputs, driver.place)
    return Solver(
        outputs=lambda p: outputs_on(p, stack.readings, stack.weights),
        loss_and_gradient=on_placed_data(driver.loss_and_gradient, driver.place),
        residuals_and_jacobian=on_placed_data(jacobian, driver.place),
        batching="threads",
    )
