"""From a compiled integrator to a Solver: the restarts, the loss and batches, as machine code."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from odearena.base.errors import SolverError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.model.numba_model import numba_kernels
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Settings, Solver, Work
from odearena.programs.stack import Stack

Method = Callable[[Any, Array, int], tuple[Any, int]]

_EXHAUSTED = -1


def numba_solver(
    method: Method,
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    rates_per_step: int | None = None,
) -> Solver:
    """`method(kernels, units, inputs)` gives a compiled `advance`, and the length of its `work`.

    z is the state and any sensitivities, laid out as for `kernels.rate`. An entry's absolute
    tolerance is atol times its unit, and `inputs` is the length of u.

    `advance(start, end, times, level, slope, p, rtol, atol, most_steps, work, z, zs)` moves z from
    start to end, and fills a row of zs for each of the times, which lie in (start, end]. It gives
    its steps, which are over `most_steps` if it ran out of them, or −2 if it failed otherwise.
    `work` is its own from one segment to the next, and begins with a 0.

    The members of a Stack are shared out among threads.
    """
    program = cache(partial(_program, method, model, experiment, settings))
    if isinstance(experiment, Stack):
        return _of_stack(
            program, settings, rates_per_step, experiment, settings.rtol, settings.atol
        )
    count, shape = len(model.parameters), experiment.readings.shape

    def solver_for(experiment: Experiment, rtol: float, atol: float) -> Solver:
        data, steps = (experiment.readings, experiment.weights), 0
        given = tuple(each.copy() for each in _tables(experiment)) if settings.shared else 0
        plain: Any = None
        gradient: Any = None

        failure = partial(_failure, settings)

        # These two take microseconds, so each is one call with little around it.
        def outputs(p: Array) -> Array:
            nonlocal steps, plain
            plain = plain or _entry(program("outputs")[0], given, 0, 2)
            steps, _ = plain(p, given, 0, 0, rtol, atol, out := np.empty(shape))
            if steps < 0:
                raise failure(steps)
            return out

        def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
            nonlocal steps, gradient
            gradient = gradient or _entry(program("gradient")[0], given, 2, 1)
            steps, loss = gradient(p, given, readings, weights, rtol, atol, out := np.empty(count))
            if steps < 0:
                raise failure(steps)
            return loss, out

        def jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
            nonlocal steps
            out = np.empty((shape[0], shape[1] * (1 + count)))
            steps, _ = program("jacobian")[0](p, given, readings, weights, rtol, atol, out)
            if steps < 0:
                raise failure(steps)
            return out[:, : shape[1]], out[:, shape[1] :].reshape(*shape, count)

        def batch(what: str, each: Any, p: Array, *data: Array) -> tuple[Array, Array]:
            nonlocal steps
            out = np.empty((len(p), *each))
            taken, losses = program(what)[1](p, given, *data, rtol, atol, out)
            if taken.min() < 0:
                raise failure(taken.min())
            steps = int(taken.max())
            return losses, out

        restarts = len(experiment.edges) - 1
        return Solver(
            outputs=outputs,
            loss_and_gradient=loss_and_gradient,
            residuals_and_jacobian=jacobian,
            batch_outputs=lambda p: batch("outputs", shape, p, *data)[1],
            batch_loss_and_gradient=partial(batch, "gradient", (count,)),
            work=lambda: Work(steps, rates_per_step and rates_per_step * steps + restarts),
            with_tolerance=partial(solver_for, experiment),
            with_experiment=partial(solver_for, rtol=rtol, atol=atol) if settings.shared else None,
        )

    return solver_for(experiment, settings.rtol, settings.atol)


def _failure(settings: Settings, code: int) -> SolverError:
    if code == _EXHAUSTED:
        return SolverError.step_limit(settings.max_steps)
    return SolverError("its step shrank to nothing; the solution may blow up there")


def _of_stack(
    program: Any,
    settings: Settings,
    rates_per_step: int | None,
    stack: Any,
    rtol: float,
    atol: float,
) -> Solver:
    (rows, size, columns), steps = stack.readings.shape, 0
    times = np.broadcast_to(stack.times.T, (size, len(stack.times)))
    given = (times.copy(), *(each.swapaxes(0, 1).copy() for each in _tables(stack)[1:]))

    def run(what: str, shape: tuple[int, ...], p: Array, *data: Array) -> tuple[Array, Array]:
        nonlocal steps
        own = [each.swapaxes(0, 1).copy() for each in data or (stack.readings, stack.weights)]
        out, rows_of_p = np.empty((size, *shape)), np.broadcast_to(p, (size, p.shape[-1])).copy()
        taken, losses = program(what)[1](rows_of_p, given, *own, rtol, atol, out)
        if taken.min() < 0:
            raise _failure(settings, taken.min())
        steps = int(taken.max())
        return losses, out

    def loss_and_gradient(p: Array, *data: Array) -> tuple[float, Array]:
        losses, out = run("gradient", p.shape[-1:], p, *data)
        return losses.sum(), out if p.ndim == 2 else out.sum(axis=0)

    def jacobian(p: Array, *data: Array) -> tuple[Array, Array]:
        out = run("jacobian", (rows, columns * (1 + p.shape[-1])), p, *data)[1].swapaxes(0, 1)
        return out[..., :columns], out[..., columns:].reshape(rows, size, columns, -1)

    again = partial(_of_stack, program, settings, rates_per_step)
    return Solver(
        outputs=lambda p: run("outputs", (rows, columns), p)[1].swapaxes(0, 1),
        loss_and_gradient=loss_and_gradient,
        residuals_and_jacobian=jacobian,
        work=lambda: Work(steps, rates_per_step and rates_per_step * steps + len(stack.levels)),
        with_tolerance=partial(again, stack),
        with_experiment=partial(again, rtol=rtol, atol=atol),
        batching="threads",
    )


def _jit(**options: bool) -> Callable[[Callable[..., Any]], Any]:
    """`_nrt=False` leaves reference counts out, which would cost more than a small model does."""
    import numba

    return partial(numba.njit, error_model="numpy", fastmath={"contract"}, **options)


def _entry(function: Any, given: Any, data_axes: int, out_axes: int) -> Any:
    """Its machine code for float64 arrays. Finding its arguments' types would add a microsecond."""
    from numba import typeof, types

    real, array = types.float64, partial(types.Array, types.float64)
    data = array(data_axes, "A", readonly=True) if data_axes else types.int64
    return function.compile(
        (array(1, "A"), typeof(given), data, data, real, real, array(out_axes, "C"))
    )


def _tables(experiment: Experiment) -> tuple[Array, ...]:
    """Constants of the machine code, unless several experiments share that."""
    return experiment.times, experiment.inputs, experiment.levels, experiment.slopes


def _trajectory(
    method: Method, model: Model, experiment: Experiment, settings: Settings, count: int
) -> tuple[Any, Any]:
    """A function that gives z at the times and the steps that it took; and the model's kernels."""
    compiled, n = partial(numba_kernels, sensitivities=count > 0), len(model.states)
    kernels, switches = compiled(model), timed_switches(model, experiment)
    events = compiled(model.events) if model.events else kernels
    smooth, timing = map(compiled, switches[:2]) if switches else (kernels, kernels)
    initial, jump, rate, when = kernels.initial, events.rate, smooth.rate, timing.rate
    scratch_size = max(each.scratch_size for each in (kernels, events, smooth, timing))
    (length, *_, inputs), timed = experiment.inputs.shape, switches.number if switches else 0
    # An error in ∂y/∂p counts as what it makes of a change in p by p's own size.
    units = np.append(np.ones(n), np.tile([1 / each.size for each in model.parameters[:count]], n))
    advance, work_size = method(smooth, units, inputs + timed)
    own, edges, limit, size = _tables(experiment), experiment.edges, settings.max_steps, len(units)
    shared, jumps = settings.shared, model.events is not None

    @_jit(forceinline=True)
    def through_switches(
        start: float,
        end: float,
        times: Array,
        level: Array,
        slope: Array,
        p: Array,
        rtol: float,
        atol: float,
        most: int,
        work: Array,
        z: Array,
        zs: Array,
    ) -> int:
        (u, ramp), scratch = np.zeros((2, inputs + timed)), np.empty(scratch_size)
        s, sides, steps, done = np.empty(timed * (1 + count)), np.empty((2, size)), 0, 0
        for i in range(inputs):
            u[i], ramp[i] = level[i], slope[i]
        when(start, z, u, p, scratch, s)
        for k in range(timed):
            u[inputs + k] = s[k] < start
        while True:
            due, stop, first = -1, end, done
            for k in range(timed):
                if s[k] < stop and not u[inputs + k]:
                    due, stop = k, s[k]
            while done < len(times) and times[done] <= stop:
                done += 1
            if stop > start:
                at, rows, left = times[first:done], zs[first:done], most - steps
                taken = advance(start, stop, at, u, ramp, p, rtol, atol, left, work, z, rows)
                steps = steps + taken if taken >= 0 else taken
            if due < 0 or not 0 <= steps <= most:
                return steps
            for i in range(inputs):
                u[i] += ramp[i] * (stop - start)
            for side in range(2):
                u[inputs + due] = side
                rate(stop, z, u, p, scratch, sides[side])
            for i in range(n):
                for k in range(count):
                    z[n + i * count + k] += (sides[0, i] - sides[1, i]) * s[timed + due * count + k]
            start = stop

    through = through_switches if switches else advance

    @_jit(forceinline=True)
    def trajectory(p: Array, given: Any, rtol: float, atol: float) -> tuple[Array, int]:
        times, us, levels, slopes = given if shared else own
        memory = np.empty((length + 2) * size + work_size + scratch_size)  # one allocation
        zs = memory[: (length + 2) * size].reshape(length + 2, size)
        z, after, work = zs[length], zs[length + 1], memory[zs.size : zs.size + work_size]
        scratch, work[0], steps = memory[zs.size + work_size :], 0.0, 0
        initial(times[0], us[0], p, scratch, z)
        for i in range(size):
            zs[0, i] = z[i]
        for k in range(len(edges) - 1):
            first, last = edges[k], edges[k + 1]
            if jumps:
                jump(times[first], z, levels[k], p, scratch, after)
                for i in range(size):
                    z[i] = after[i]
            at, rows, left = times[first + 1 : last + 1], zs[first + 1 : last + 1], limit - steps
            start, end, level, slope = times[first], times[last], levels[k], slopes[k]
            taken = through(start, end, at, level, slope, p, rtol, atol, left, work, z, rows)
            if not 0 <= taken <= left:
                return zs, taken if taken < 0 else _EXHAUSTED
            steps += taken
        return zs, steps

    return trajectory, kernels


def _program(
    method: Method, model: Model, experiment: Experiment, settings: Settings, what: str
) -> tuple[Any, Any]:
    """For one p and for rows of them. Each fills `out` with `what`, and gives steps and loss."""
    import numba

    count, columns = 0 if what == "outputs" else len(model.parameters), len(model.columns)
    trajectory, kernels = _trajectory(method, model, experiment, settings, count)
    outputs, residuals, scratch_size = kernels.outputs, kernels.residuals, kernels.scratch_size
    own, rows, shared = _tables(experiment), experiment.rows, settings.shared
    row_size = columns * (1 + count)

    def of_outputs(p: Array, given: Any, data: Any, zs: Array, spare: Array, out: Array) -> Any:
        times, inputs, _, _ = given if shared else own
        for r, at in enumerate(rows):
            outputs(times[at], zs[at], inputs[at], p, spare, out[r])
        return 0.0

    def of_jacobian(p: Array, given: Any, data: Any, zs: Array, spare: Array, out: Array) -> Any:
        (times, inputs, _, _), (readings, weights) = given if shared else own, data
        for r, at in enumerate(rows):
            residuals(times[at], zs[at], inputs[at], p, readings[r], weights[r], spare, out[r])
        return 0.0

    def of_gradient(p: Array, given: Any, data: Any, zs: Array, spare: Array, out: Array) -> Any:
        (times, inputs, _, _), (readings, weights) = given if shared else own, data
        row, loss = spare[scratch_size:], 0.0
        for k in range(count):
            out[k] = 0.0
        for r, at in enumerate(rows):
            residuals(times[at], zs[at], inputs[at], p, readings[r], weights[r], spare, row)
            for i in range(columns):
                weighted = weights[r, i] * row[i]
                loss += weighted * row[i]
                for k in range(count):
                    out[k] += 2 * weighted * row[columns + i * count + k]
        return loss

    chosen = {"outputs": of_outputs, "jacobian": of_jacobian, "gradient": of_gradient}[what]
    gather = _jit(_nrt=False)(chosen)

    @_jit()
    def one(
        p: Array, given: Any, readings: Any, weights: Any, rtol: float, atol: float, out: Array
    ) -> Any:
        zs, steps = trajectory(p, given, rtol, atol)
        if steps < 0:
            return steps, 0.0
        spare = np.empty(scratch_size + row_size)
        return steps, gather(p, given, (readings, weights), zs, spare, out)

    @_jit(parallel=True)
    def many(
        p: Array, given: Any, readings: Array, weights: Array, rtol: float, atol: float, out: Array
    ) -> Any:
        steps, losses = np.empty(len(p), dtype=np.int64), np.empty(len(p))
        for b in numba.prange(len(p)):
            steps[b], losses[b] = one(p[b], given, readings, weights, rtol, atol, out[b])
        return steps, losses

    # Threads take seconds more to compile, so a process with one core goes without.
    @_jit(parallel=numba.config.NUMBA_NUM_THREADS > 1)
    def members(
        p: Array, given: Any, readings: Array, weights: Array, rtol: float, atol: float, out: Array
    ) -> Any:
        steps, losses = np.empty(len(p), dtype=np.int64), np.empty(len(p))
        times, inputs, levels, slopes = given
        for b in numba.prange(len(p)):
            own = (times[b], inputs[b], levels[b], slopes[b])
            steps[b], losses[b] = one(p[b], own, readings[b], weights[b], rtol, atol, out[b])
        return steps, losses

    return one, members if isinstance(experiment, Stack) else many
