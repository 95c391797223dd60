"""Dormand-Prince 5(4) on the model and its forward sensitivities, as machine code."""

import math
from functools import partial
from typing import Any

import numpy as np

from odearena import Array, Backend, Experiment, Model, Settings, Solver, numba_solver

_STUCK = -2


def dopri5(kernels: Any, units: Array, inputs: int, *, n: int, ramps: bool) -> tuple[Any, int]:
    """Compiles the integrator for z, whose first n entries are the state."""
    import numba
    from scipy.integrate import RK45  # for its tableau

    # Without reference counts, which would cost more than a small model does.
    jit = numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True, _nrt=False)
    a = np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B])
    c = np.append(RK45.C, 1.0)
    e = RK45.E
    dense = np.ascontiguousarray(RK45.P.T)
    rate = kernels.rate
    size = len(units)
    spare = 1 + 12 * size  # `work` has the step size, twelve rows, and then u and the scratch

    def squared_norm(values: Array, z: Array, other: Array, rtol: float, atol: float) -> float:
        """Gives the state's or the sensitivities', whichever is larger, so neither is diluted."""
        state = rest = 0.0
        for i in range(size):
            ratio = values[i] / (atol * units[i] + rtol * max(abs(z[i]), abs(other[i])))
            if i < n:
                state += ratio**2
            else:
                rest += ratio**2
        return max(state / n, rest / max(size - n, 1)) + 0 * (state + rest)  # keeps NaN

    norm2 = jit(squared_norm)

    def advance(
        start: float,
        end: float,
        times: Array,
        level: Array,
        slope: Array,
        p: Array,
        rtol: float,
        atol: float,
        most_steps: int,
        work: Array,
        z: Array,
        zs: Array,
    ) -> int:
        k = work[1:spare].reshape((12, size))  # seven stages, and then rows for other uses
        u = work[spare : spare + inputs]
        scratch = work[spare + inputs :]
        trial = k[7]
        error = k[8]
        t = start
        h = work[0]
        steps = 0
        due = 0  # the next of the times
        for i in range(inputs):
            u[i] = level[i]
        rate(t, z, u, p, scratch, k[0])
        if not h:  # a step that would make an error of 1% if y⁽⁵⁾ were as large as y′
            speed = math.sqrt(norm2(k[0], z, z, rtol, atol))
            extent = norm2(z, z, z, rtol, atol)
            h = min((0.01 / speed) ** 0.2, max(math.sqrt(extent), 1 / rtol) / speed)
            h = h if h < end - t else (end - t) / 100
        while t < end:
            steps += 1
            if steps > most_steps:
                break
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
                    u[i] = level[i] + slope[i] * (t - start + c[stage] * step)
                rate(t + c[stage] * step, trial, u, p, scratch, k[stage])
            for i in range(size):
                total = 0.0
                for j in range(7):
                    total += e[j] * k[j, i]
                error[i] = step * total
            square = norm2(error, z, trial, rtol, atol)
            if not square <= 1:
                h = step * (max(0.9 * square**-0.1, 0.2) if square < math.inf else 0.2)
                continue
            reached = end if step == end - t else t + step
            if due < len(times) and times[due] < reached:  # the interpolant's coefficients
                for power in range(4):
                    for i in range(size):
                        total = 0.0
                        for j in range(7):
                            total += dense[power, j] * k[j, i]
                        k[8 + power, i] = step * total
            while due < len(times) and times[due] < reached:
                x = (times[due] - t) / step
                for i in range(size):
                    cubic = k[9, i] + x * (k[10, i] + x * k[11, i])
                    zs[due, i] = z[i] + x * (k[8, i] + x * cubic)
                due += 1
            for i in range(size):
                z[i] = trial[i]
                k[0, i] = k[6, i]
            if due < len(times) and times[due] == reached:
                for i in range(size):
                    zs[due, i] = z[i]
                due += 1
            # A step that a switch cut short says nothing against the longer one.
            proposed = step * (10.0 if square < 4e-11 else 0.9 * square**-0.1)
            h = max(proposed, h) if step < h else proposed
            t = reached
        work[0] = h
        return steps

    return jit(advance), spare + inputs + kernels.scratch_size


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    method = partial(dopri5, n=len(model.states), ramps=bool(experiment.slopes.any()))
    return numba_solver(method, model, experiment, settings, rates_per_step=6)


BACKENDS = [
    Backend(
        name="numba-dopri5",
        description="Numba: Dormand-Prince 5(4), forward sensitivities under error control",
        requires=("numba", "scipy.integrate"),
        build=build,
        events=True,
        fitted_switches=True,
        floor=True,
        stacks=True,
    )
]
