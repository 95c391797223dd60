"""Dormand and Prince's pairs on the model and its forward sensitivities, as machine code."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from odearena import Array, Backend, Experiment, Model, Settings, Solver, function_of, numba_solver

_STUCK = -2


class Pair(NamedTuple):
    """An explicit Runge-Kutta method with an estimate of its error and an interpolant.

    Attributes:
        a: The factors of each stage. Any stages that follow the `last` serve only the interpolant.
        c: The time of each stage, as a share of the step.
        last: The stage at the step's result, which is also the first stage of the next step.
        order: The power of the step with which the estimate of the error shrinks.
        errors: The stages' weights in that estimate. DOP853 has a second row of a lower order.
        corrections: Their weights in each term that the interpolant adds to Hermite's cubic.
        safety: The share that is taken of the step that would just meet the tolerance.
        memory: The power with which the error of the step before counts, as in a PI controller.
    """

    a: Array
    c: Array
    last: int
    order: int
    errors: Array
    corrections: Array
    safety: float
    memory: float = 0.0


def dopri5() -> Pair:
    from scipy.integrate import RK45

    return Pair(
        a=np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B]),
        c=np.append(RK45.C, 1.0),
        last=6,
        order=5,
        errors=np.array([RK45.E]),
        corrections=RK45.P.T[3:],
        safety=0.9,
    )


def dop853() -> Pair:
    from scipy.integrate import DOP853

    of_step = np.vstack([DOP853.A, DOP853.B])
    return Pair(
        a=np.vstack([np.pad(of_step, ((0, 0), (0, 4))), DOP853.A_EXTRA]),
        c=np.concatenate([DOP853.C, [1.0], DOP853.C_EXTRA]),
        last=12,
        order=8,
        errors=np.array([DOP853.E5, DOP853.E3]),
        corrections=DOP853.D,
        safety=0.8,  # with the usual 0.9, many of its long steps are rejected
    )


def inlined(function: Any) -> Any:
    """Compiles a function that only compiled code calls.

    It goes without reference counts, which would cost more than a small model does.
    """
    import numba

    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(
        function, error_model="numpy", fastmath={"contract"}, forceinline=True, **options
    )


def weighted_sums(weights: Array, size: int, *, adds_z: bool = False) -> Any:
    """Prints a function that writes the step times one row's sum over the stages k to `out`.

    With its weights written out, a sum skips the zeros and needs no loop of its own. Its newest
    stage is added last, so that the processor can sum the others while it waits for that rate.
    """
    lines = ["def weighted_sum(row, step, z, k, out):", "    newest, weight = 0, 0.0"]
    start = "z[i] + " if adds_z else ""
    for row, factors in enumerate(weights.tolist()):
        if not any(factors):
            continue
        *earlier, newest = np.flatnonzero(factors).tolist()
        total = " + ".join(f"{factors[j]!r} * k[{j}, i]" for j in earlier) or "0.0"
        lines.append(f"    if row == {row}:")
        lines.append(f"        newest, weight = {newest}, step * {factors[newest]!r}")
        lines.append(f"        for i in range({size}):")
        lines.append(f"            out[i] = {start}step * ({total})")
    lines.append(f"    for i in range({size}):")
    lines.append("        out[i] += weight * k[newest, i]")
    return function_of("\n".join(lines))


def runge_kutta(
    kernels: Any,
    units: Array,
    inputs: int,
    *,
    make_pair: Callable[[], Pair],
    n: int,
    ramps: bool,
    jit: Callable[[Any], Any],
) -> tuple[Any, int]:
    """Compiles the integrator for z, whose first n entries are the state."""
    pair = make_pair()
    c = pair.c
    last = pair.last
    order = pair.order
    safety = pair.safety
    memory = pair.memory
    exponent = (0.75 * memory - 1 / order) / 2  # of the error's square
    stages = len(c)
    estimates = len(pair.errors)
    terms = 3 + len(pair.corrections)  # of the interpolant
    rate = kernels.rate
    size = len(units)
    rows = stages + 2 + terms
    spare = 1 + rows * size  # `work` has the step size, the rows, and then u and the scratch
    stage_state = jit(weighted_sums(pair.a, size, adds_z=True))
    estimate = jit(weighted_sums(pair.errors, size))
    correction = jit(weighted_sums(pair.corrections, size))

    def squared_norm(
        fine: Array, rough: Array, z: Array, other: Array, rtol: float, atol: float
    ) -> float:
        """Gives the state's or the sensitivities', whichever is larger, so neither is diluted.

        With two estimates, it is |fine|⁴ / (|fine|² + |rough|² / 100), as in Hairer's DOP853.
        """
        state = rest = rough_state = rough_rest = 0.0
        for i in range(size):
            weight = 1 / (atol * units[i] + rtol * max(abs(z[i]), abs(other[i])))
            if i < n:
                state += (weight * fine[i]) ** 2
                rough_state += (weight * rough[i]) ** 2
            else:
                rest += (weight * fine[i]) ** 2
                rough_rest += (weight * rough[i]) ** 2
        if estimates == 2 and state:
            state *= state / (state + 0.01 * rough_state)
        if estimates == 2 and rest:
            rest *= rest / (rest + 0.01 * rough_rest)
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
        k = work[1:spare].reshape((rows, size))  # the stages, and then rows for other uses
        assert k.shape[1] == size  # which tells the compiler where each row begins
        trial = k[stages]
        result = k[stages + 1]
        sums = k[stages + 2 :]  # the estimates of the error, and later the interpolant's terms
        u = work[spare : spare + inputs]
        scratch = work[spare + inputs :]
        t = start
        h = work[0]
        earlier_square = 1.0
        steps = 0
        due = 0  # the next of the times
        for i in range(inputs):
            u[i] = level[i]
        rate(t, z, u, p, scratch, k[0])
        if not h:  # a step that would make an error of 1% if all derivatives were as large as y′
            speed = math.sqrt(norm2(k[0], k[0], z, z, rtol, atol))
            extent = norm2(z, z, z, z, rtol, atol)
            h = min((0.01 / speed) ** (1 / order), max(math.sqrt(extent), 1 / rtol) / speed)
            h = h if h < end - t else (end - t) / 100
        while t < end:
            steps += 1
            if steps > most_steps:
                break
            step = end - t if t + 1.01 * h >= end else h
            if not t + step > t:
                return _STUCK
            reached = end if step == end - t else t + step
            interpolates = due < len(times) and times[due] < reached
            square = 0.0
            for stage in range(1, stages):
                stage_state(stage, step, z, k, trial)
                for i in range(inputs if ramps else 0):
                    u[i] = level[i] + slope[i] * (t - start + c[stage] * step)
                rate(t + c[stage] * step, trial, u, p, scratch, k[stage])
                if stage == last:
                    for i in range(size):
                        result[i] = trial[i]
                    for row in range(estimates):
                        estimate(row, step, z, k, sums[row])
                    square = norm2(sums[0], sums[estimates - 1], z, result, rtol, atol)
                    if not (square <= 1 and interpolates):
                        break
            if square <= 1 and interpolates:
                for row in range(terms - 3):
                    correction(row, step, z, k, sums[3 + row])
                for i in range(size):
                    sums[0, i] = result[i] - z[i]
                    sums[1, i] = step * k[0, i] - sums[0, i]
                    sums[2, i] = 2 * sums[0, i] - step * (k[0, i] + k[last, i])
                    # The estimate has not seen the interpolant's own stages.
                    if not math.isfinite(sums[terms - 1, i]):
                        square = math.inf
            if not square <= 1:
                h = step * (max(safety * square**exponent, 0.2) if square < math.inf else 0.2)
                continue
            while due < len(times) and times[due] < reached:
                x = (times[due] - t) / step
                for i in range(size):
                    total = sums[terms - 1, i]
                    for term in range(terms - 2, -1, -1):
                        total = sums[term, i] + (x if term % 2 else 1 - x) * total
                    zs[due, i] = z[i] + x * total
                due += 1
            for i in range(size):
                z[i] = result[i]
                k[0, i] = k[last, i]
            if due < len(times) and times[due] == reached:
                for i in range(size):
                    zs[due, i] = z[i]
                due += 1
            growth = safety * float(np.float32(square) ** np.float32(exponent))  # rough will do
            if memory:
                growth *= earlier_square ** (memory / 2)
                earlier_square = max(square, 1e-8)
            # A step that a switch cut short says nothing against the longer one.
            proposed = step * min(growth, 10.0)
            h = max(proposed, h) if step < h else proposed
            t = reached
        work[0] = h
        return steps

    return jit(advance), spare + inputs + kernels.scratch_size


def build(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    make_pair: Callable[[], Pair],
    jit: Callable[[Any], Any] = inlined,
) -> Solver:
    ramps = bool(experiment.slopes.any())
    method = partial(runge_kutta, make_pair=make_pair, n=len(model.states), ramps=ramps, jit=jit)
    pair = make_pair()
    is_fixed = len(pair.c) == pair.last + 1  # since only some steps need the interpolant's stages
    rates_per_step = pair.last if is_fixed else None
    return numba_solver(method, model, experiment, settings, rates_per_step=rates_per_step)


_variant = partial(
    Backend,
    requires=("numba", "scipy.integrate"),
    events=True,
    fitted_switches=True,
    floor=True,
    stacks=True,
)

BACKENDS = [
    _variant(
        name="numba-dopri5",
        description="Numba: Dormand-Prince 5(4), forward sensitivities under error control",
        build=partial(build, make_pair=dopri5),
    ),
    _variant(
        name="numba-dop853",
        description="Numba: Dormand-Prince 8(5,3), forward sensitivities under error control",
        build=partial(build, make_pair=dop853),
    ),
]
