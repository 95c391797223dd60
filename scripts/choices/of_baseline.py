"""CyRK's other methods, and other pairs, step controllers and arithmetic for our own integrator.

The backends of Numba and CyRK count as one library. None of CyRK's other implicit methods is tried
on the large problem. They take no band, so one gradient would take them minutes.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from backends import cyrk_solvers, numba_solvers
from backends.numba_solvers import Pair, dop853, dopri5, inlined, weighted_sums
from choices import NOT_STIFF, Choice
from odearena import Array, Experiment, Model, Settings, Solver, longest_step, numba_solver
from odearena.programs.fixed_steps import TABLEAUX


def bogacki_shampine() -> Pair:
    from scipy.integrate import RK23

    return Pair(
        a=np.pad(np.vstack([RK23.A, RK23.B]), ((0, 0), (0, 1))),
        c=np.append(RK23.C, 1.0),
        last=3,
        order=3,
        errors=np.array([RK23.E]),
        corrections=np.empty((0, 4)),
        safety=0.9,
    )


def with_control(make_pair: Callable[[], Pair], **control: Any) -> Any:
    return partial(numba_solvers.build, make_pair=lambda: make_pair()._replace(**control))


def with_fastmath(function: Any) -> Any:
    import numba

    return numba.njit(function, error_model="numpy", fastmath=True, forceinline=True, _nrt=False)


def fastmath(
    model: Model, experiment: Experiment, settings: Settings, *, make_pair: Callable[[], Pair]
) -> Solver:
    """Lets the compiler reorder all sums, and assume that no number is NaN or infinite."""

    def method(kernels: Any, units: Array, inputs: int) -> tuple[Any, int]:
        kernels = kernels._replace(rate=with_fastmath(kernels.rate.py_func))
        ramps = bool(experiment.slopes.any())
        n = len(model.states)
        return numba_solvers.runge_kutta(
            kernels, units, inputs, make_pair=make_pair, n=n, ramps=ramps, jit=with_fastmath
        )

    return numba_solver(method, model, experiment, settings)


def classical(kernels: Any, units: Array, inputs: int) -> tuple[Any, int]:
    """Compiles the classical method of four stages, which is given its longest step as `rtol`."""
    a = np.array([np.pad(row, (0, 4 - len(row))) for row in [(0.0,), *TABLEAUX["RK4"]]])
    c = a.sum(axis=1)
    rate = kernels.rate
    size = len(units)
    stage_state = inlined(weighted_sums(a, size, adds_z=True))
    spare = 1 + 5 * size

    def advance(
        start: float, end: float, times: Array, level: Array, slope: Array,
        p: Array, rtol: float, atol: float, most_steps: int, work: Array, z: Array, zs: Array,
    ) -> int:  # fmt: skip
        k = work[1:spare].reshape((5, size))
        trial = k[4]
        u = work[spare : spare + inputs]
        scratch = work[spare + inputs :]
        steps = 0
        since = start
        for due in range(len(times) + 1):
            until = times[due] if due < len(times) else end
            count = math.ceil((until - since) / rtol)
            step = (until - since) / count
            for number in range(count):
                for i in range(size):
                    trial[i] = z[i]
                for stage in range(4):
                    t = since + (number + c[stage]) * step
                    for i in range(inputs):
                        u[i] = level[i] + slope[i] * (t - start)
                    rate(t, trial, u, p, scratch, k[stage])
                    stage_state(stage + 1, step, z, k, trial)
                for i in range(size):
                    z[i] = trial[i]
            for i in range(size if due < len(times) else 0):
                zs[due, i] = z[i]
            steps += count
            since = until
        return steps

    return inlined(advance), spare + inputs + kernels.scratch_size


def fixed_steps(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    """Passes the step in the place of the tolerance, so that a sweep compiles only once."""
    compiled = numba_solver(classical, model, experiment, settings)

    def with_tolerance(rtol: float, atol: float) -> Solver:
        step = longest_step(model, experiment, replace(settings, rtol=rtol, atol=atol))
        assert compiled.with_tolerance
        return replace(compiled.with_tolerance(step, atol), with_tolerance=with_tolerance)

    return with_tolerance(settings.rtol, settings.atol)


def in_cyrk(name: str, backend: str, kinds: tuple[str, ...]) -> Choice:
    return Choice(name, backend, partial(cyrk_solvers.build, name=name), kinds)


CHOICES = [
    *(
        in_cyrk(name, "cyrk-dop853", NOT_STIFF)
        for name in ("RK23", "RK45", "Tsit5", "Vern7", "Vern8")
    ),
    *(in_cyrk(name, "cyrk-lsoda", ("stiff",)) for name in ("BDF", "Radau")),
    Choice("order 3", "numba-dopri5", partial(numba_solvers.build, make_pair=bogacki_shampine)),
    Choice("fixed steps of RK4", "numba-dopri5", fixed_steps),
    Choice("PI control", "numba-dopri5", with_control(dopri5, memory=0.04)),
    Choice("PI control", "numba-dop853", with_control(dop853, memory=0.04, safety=0.9)),
    Choice("a safety factor of 0.9", "numba-dop853", with_control(dop853, safety=0.9)),
    Choice("fastmath", "numba-dopri5", partial(fastmath, make_pair=dopri5)),
    Choice("fastmath", "numba-dop853", partial(fastmath, make_pair=dop853)),
]
