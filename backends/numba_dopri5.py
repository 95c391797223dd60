"""The floor: Dormand-Prince 5(4) on the model and its forward sensitivities, as machine code."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from odearena import (
    Array,
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    SolverError,
    Work,
    numba_kernels,
)

_EXHAUSTED, _STUCK = -1, -2  # in place of a number of steps


def _jit(**options: bool) -> Callable[[Callable[..., Any]], Any]:
    """`_nrt=False` leaves reference counts out, which would cost more than a small model does."""
    import numba

    return partial(numba.njit, error_model="numpy", fastmath={"contract"}, **options)


def _tables(experiment: Experiment) -> tuple[Array, ...]:
    """Constants of the machine code, unless several experiments share that."""
    return experiment.times, experiment.inputs, experiment.levels, experiment.slopes


def _integrator(
    model: Model, experiment: Experiment, settings: Settings, kernels: Any, jump: Any, size: int
) -> Any:
    """Its function fills zs at the times, and gives the steps that it took."""
    from scipy.integrate import RK45  # for its tableau

    initial, rate = kernels.initial, kernels.rate
    a, c = np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B]), np.append(RK45.C, 1.0)
    e, dense = RK45.E, np.ascontiguousarray(RK45.P.T)
    own, edges, ramps = _tables(experiment), experiment.edges, bool(experiment.slopes.any())
    n, inputs, limit = len(model.states), experiment.inputs.shape[1], settings.max_steps
    shared, jumps = settings.shared, model.events is not None
    # An error in ∂y/∂p counts as what it makes of a change in p by p's own size.
    units = np.append(np.ones(n), np.tile([1 / each.size for each in model.parameters], n))[:size]

    @_jit(forceinline=True, _nrt=False)
    def norm(values: Array, z: Array, other: Array, rtol: float, atol: float) -> float:
        """The larger of the state's and the sensitivities', so that neither dilutes the other."""
        state = rest = 0.0
        for i in range(size):
            ratio = values[i] / (atol * units[i] + rtol * max(abs(z[i]), abs(other[i])))
            state, rest = (state + ratio**2, rest) if i < n else (state, rest + ratio**2)
        return math.sqrt(max(state / n, rest / max(size - n, 1)) + 0 * (state + rest))  # keeps NaN

    @_jit(_nrt=False)
    def integrate(
        p: Array,
        given: Any,
        rtol: float,
        atol: float,
        scratch: Array,
        work: Array,
        u: Array,
        zs: Array,
    ) -> int:
        times, us, levels, slopes = given if shared else own
        k, z, trial, error = work, work[7], work[8], work[9]
        initial(times[0], us[0], p, scratch, z)
        for i in range(size):
            zs[0, i] = z[i]
        h, steps, due = 0.0, 0, 1
        for segment in range(len(edges) - 1):
            t = start = times[edges[segment]]
            end = times[edges[segment + 1]]
            for i in range(inputs):
                u[i] = levels[segment, i]
            if jumps:
                jump(t, z, u, p, scratch, trial)
                for i in range(size):
                    z[i] = trial[i]
            rate(t, z, u, p, scratch, k[0])
            if not segment:  # a step that would make an error of 1% if y⁽⁵⁾ were as large as y′
                speed = norm(k[0], z, z, rtol, atol)
                h = min((0.01 / speed) ** 0.2, max(norm(z, z, z, rtol, atol), 1 / rtol) / speed)
                h = h if h < end - t else (end - t) / 100
            while t < end:
                steps += 1
                if steps > limit:
                    return _EXHAUSTED
                step = end - t if t + 1.01 * h >= end else h
                if not t + step > t:
                    return _STUCK
                for stage in range(1, 7):
                    for i in range(size):
                        total = 0.0
                        for j in range(stage):
                            total += a[stage, j] * k[j, i]
                        trial[i] = z[i] + step * total
                    for i in range(inputs if ramps else 0):
                        u[i] = levels[segment, i] + slopes[segment, i] * (
                            t - start + c[stage] * step
                        )
                    rate(t + c[stage] * step, trial, u, p, scratch, k[stage])
                for i in range(size):
                    total = 0.0
                    for j in range(7):
                        total += e[j] * k[j, i]
                    error[i] = step * total
                ratio = norm(error, z, trial, rtol, atol)
                if not ratio <= 1:
                    h = step * (max(0.9 * ratio**-0.2, 0.2) if ratio < math.inf else 0.2)
                    continue
                reached = end if step == end - t else t + step
                if times[due] < reached:  # the interpolant's coefficients, in the spare rows
                    for power in range(4):
                        for i in range(size):
                            total = 0.0
                            for j in range(7):
                                total += dense[power, j] * k[j, i]
                            work[9 + power, i] = step * total
                while times[due] < reached:
                    x = (times[due] - t) / step
                    for i in range(size):
                        cubic = work[10, i] + x * (work[11, i] + x * work[12, i])
                        zs[due, i] = z[i] + x * (work[9, i] + x * cubic)
                    due += 1
                for i in range(size):
                    z[i], k[0, i] = trial[i], k[6, i]
                if times[due] == reached:
                    for i in range(size):
                        zs[due, i] = z[i]
                    due += 1
                # A step that a switch cut short says nothing against the longer one.
                proposed = step * (10.0 if ratio < 6e-6 else 0.9 * ratio**-0.2)
                t, h = reached, max(proposed, h) if step < h else proposed
        return steps

    return integrate


def _program(
    model: Model, experiment: Experiment, settings: Settings, what: str
) -> tuple[Any, Any]:
    """For one p and for rows of them. Each fills `out` with `what`, and then with the steps."""
    import numba

    gradient, jacobian, plain = what == "gradient", what == "jacobian", what == "outputs"
    kernels = numba_kernels(model, sensitivities=not plain)
    events = numba_kernels(model.events, sensitivities=not plain) if model.events else kernels
    outputs, residuals = kernels.outputs, kernels.residuals
    scratch_size = max(kernels.scratch_size, events.scratch_size)
    count, columns = 0 if plain else len(model.parameters), len(model.columns)
    size, row_size = len(model.states) * (1 + count), columns * (1 + count)
    integrate = _integrator(model, experiment, settings, kernels, events.rate, size)
    own, rows, shared = _tables(experiment), experiment.rows, settings.shared
    length, input_count = experiment.inputs.shape

    @_jit(_nrt=False)
    def gather(
        p: Array, given: Any, data: Any, zs: Array, scratch: Array, row: Array, out: Array
    ) -> None:
        times, inputs, _, _ = given if shared else own
        readings, weights = data
        for r, at in enumerate(rows):
            if plain:
                outputs(times[at], zs[at], inputs[at], p, scratch, row)
            else:
                residuals(times[at], zs[at], inputs[at], p, readings[r], weights[r], scratch, row)
            for i in range(row_size if plain or jacobian else 0):
                out[r * row_size + i] = row[i]
            for i in range(columns if gradient else 0):
                weighted = weights[r, i] * row[i]
                out[0] += weighted * row[i]
                for k in range(count):
                    out[1 + k] += 2 * weighted * row[columns + i * count + k]

    @_jit()
    def one(
        p: Array, given: Any, readings: Array, weights: Array, rtol: float, atol: float, out: Array
    ) -> Any:
        scratch, zs, u = np.empty(scratch_size), np.empty((length, size)), np.empty(input_count)
        steps = integrate(p, given, rtol, atol, scratch, np.empty((13, size)), u, zs)
        if steps > 0:
            gather(p, given, (readings, weights), zs, scratch, np.empty(row_size), out)
        return steps

    @_jit(parallel=True)
    def many(
        p: Array, given: Any, readings: Array, weights: Array, rtol: float, atol: float, out: Array
    ) -> Any:
        steps = np.empty(len(p), dtype=np.int64)
        for b in numba.prange(len(p)):
            steps[b] = one(p[b], given, readings, weights, rtol, atol, out[b])
        return steps

    return one, many


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    program = cache(lambda what: _program(model, experiment, settings, what))
    count, (rows, columns) = len(model.parameters), experiment.readings.shape
    sizes = {"outputs": rows * columns, "gradient": 1 + count}
    sizes["jacobian"] = sizes["outputs"] * sizes["gradient"]

    def solver_for(experiment: Experiment, rtol: float, atol: float) -> Solver:
        data, steps = (experiment.readings, experiment.weights), 0
        given = _tables(experiment) if settings.shared else 0

        def run(what: str, p: Array, readings: Array, weights: Array) -> Array:
            nonlocal steps
            if p.ndim == 1:
                out = np.zeros(sizes[what])
                worst = steps = program(what)[0](p, given, readings, weights, rtol, atol, out)
            else:
                out = np.zeros((len(p), sizes[what]))
                each = program(what)[1](p, given, readings, weights, rtol, atol, out)
                worst, steps = each.min(), int(each.max())
            if worst == _EXHAUSTED:
                raise SolverError.step_limit(settings.max_steps)
            if worst == _STUCK:
                raise SolverError("its step shrank to nothing; the solution may blow up there")
            return out

        def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[Any, Array]:
            out = run("gradient", p, readings, weights).T
            return out[0], out[1:].T

        def jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
            out = run("jacobian", p, readings, weights).reshape(rows, -1)
            return out[:, :columns], out[:, columns:].reshape(rows, columns, count)

        return Solver(
            outputs=lambda p: run("outputs", p, *data).reshape(rows, columns),
            loss_and_gradient=loss_and_gradient,
            residuals_and_jacobian=jacobian,
            batch_outputs=lambda p: run("outputs", p, *data).reshape(-1, rows, columns),
            batch_loss_and_gradient=loss_and_gradient,
            work=lambda: Work(steps, 6 * steps + len(experiment.edges) - 1),
            with_tolerance=partial(solver_for, experiment),
            with_experiment=partial(solver_for, rtol=rtol, atol=atol) if settings.shared else None,
        )

    return solver_for(experiment, settings.rtol, settings.atol)


BACKENDS = [
    Backend(
        name="numba-dopri5",
        description="Numba: Dormand-Prince 5(4), forward sensitivities under error control",
        requires=("numba", "scipy.integrate"),
        build=build,
        events=True,
        floor=True,
    )
]
