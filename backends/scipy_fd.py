"""SciPy's solvers, differentiated by central differences."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from odearena import (
    Array,
    Backend,
    Experiment,
    FunctionSolver,
    Model,
    Settings,
    Solver,
    SolverError,
    Stack,
    difference_solver,
)

_CALLS_PER_STEP = 6  # of RK45


def rk45(
    rate: Callable[..., Any],
    y0: Array,
    times: Array,
    u: Any,
    p: Any,
    settings: Settings,
    first_step: float | None,
    *,
    method: str = "RK45",
    **options: Any,
) -> tuple[Array, int]:
    """Calls solve_ivp, which has no step limit of its own and can loop for ever on a NaN."""
    from scipy.integrate import solve_ivp

    if not math.isfinite(sum(y0.tolist())):
        raise SolverError(f"the state is not finite at t = {times[0]:.6g}")
    calls_left = _CALLS_PER_STEP * settings.max_steps

    def limited(t: float, y: Array) -> Any:
        nonlocal calls_left
        calls_left -= 1
        if calls_left < 0:
            raise SolverError.step_limit(settings.max_steps)
        return rate(t, y, u, p)

    has_inner_times = len(times) > 2  # otherwise there is nothing to interpolate
    solution = solve_ivp(
        limited,
        (times.item(0), times.item(-1)),
        y0,
        method=method,
        t_eval=times if has_inner_times else None,
        rtol=settings.rtol,
        atol=settings.atol,
        first_step=first_step,
        **options,
    )
    if not solution.success:
        raise SolverError(f"solve_ivp gave up before t = {times[-1]:.6g}: {solution.message}")
    ys = solution.y.T if has_inner_times else solution.y.T[:: len(solution.t) - 1]
    return ys, solution.nfev // _CALLS_PER_STEP


@dataclass(frozen=True)
class Lsoda:
    """Calls LSODA through odeint, whose loop is compiled. solve_ivp would step it from Python."""

    odeint: Callable[..., Array]
    lower_band: int | None
    upper_band: int | None

    def __call__(
        self,
        rate: Callable[..., Any],
        y0: Array,
        times: Array,
        u: Any,
        p: Any,
        settings: Settings,
        first_step: float | None,
    ) -> tuple[Array, int]:
        try:
            ys = self.odeint(
                rate,
                y0,
                times,
                (u, p),
                ml=self.lower_band,
                mu=self.upper_band,
                rtol=settings.rtol,
                atol=settings.atol,
                mxstep=settings.max_steps,
                tfirst=True,
            )
        except Warning as warning:  # which is odeint's only status
            if "Excess work" in str(warning):
                raise SolverError.step_limit(settings.max_steps) from None
            raise SolverError(f"LSODA gave up: {str(warning).partition(' Run with')[0]}") from None
        return ys, 0


def build_rk45(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    # The textbook step takes the solver's error for noise. Nearby solves make nearly the same
    # error, so a hundredth of that step is far more accurate.
    return difference_solver(rk45, model, experiment, settings, step=0.01)


def build_lsoda(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    from scipy.integrate import ODEintWarning, odeint

    band = model.band
    if isinstance(experiment, Stack) and not band:  # each member is a block on the diagonal
        band = (len(model.states) - 1, len(model.states) - 1)
    solve = Lsoda(odeint, *(band or (None, None)))
    # Its changes of order make its error less smooth than RK45's, so the step is longer.
    return difference_solver(solve, model, experiment, settings, step=0.3, failure=ODEintWarning)


def _lsoda_for_functions() -> Lsoda:
    from scipy.integrate import ODEintWarning, odeint

    warnings.simplefilter("error", ODEintWarning)
    return Lsoda(odeint, None, None)


_variant = partial(
    Backend,
    requires=("scipy.integrate",),
    events=True,
    fitted_switches=True,
    stacks=True,
    caveat="differences magnify the solver's error; a tighter --tol helps",
)

BACKENDS = [
    _variant(
        name="scipy-fd",
        description="scipy.integrate.solve_ivp: Dormand-Prince 5(4), central differences",
        build=build_rk45,
        on_functions=FunctionSolver(
            make=lambda: rk45, spelling='solve_ivp(…, method="RK45", rtol={rtol}, atol={atol})'
        ),
    ),
    _variant(
        name="scipy-lsoda-fd",
        description="scipy.integrate.odeint: LSODA (Adams or BDF), central differences",
        build=build_lsoda,
        stiff=True,
        on_functions=FunctionSolver(
            make=_lsoda_for_functions,
            spelling="scipy.integrate.odeint(…, tfirst=True, rtol={rtol}, atol={atol})",
        ),
    ),
]
