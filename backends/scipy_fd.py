"""SciPy's solvers, differentiated by finite differences."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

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

_CALLS_PER_STEP = {"RK45": 6, "DOP853": 12}
# A one-sided difference is good to about 1e-7, and so would spoil any tighter solve than this.
_TIGHTEST_ONE_SIDED = 1e-5


def ivp(
    rate: Callable[..., Any],
    y0: Array,
    times: Array,
    u: Any,
    p: Any,
    settings: Settings,
    first_step: float | None,
    *,
    method: Any = "RK45",
    **options: Any,
) -> tuple[Array, int]:
    """Calls solve_ivp, which has no step limit of its own and can loop for ever on a NaN."""
    from scipy.integrate import solve_ivp

    if not math.isfinite(sum(y0.tolist())):
        raise SolverError(f"the state is not finite at t = {times[0]:.6g}")
    calls_per_step = _CALLS_PER_STEP.get(method, 6)
    calls_left = calls_per_step * settings.max_steps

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
    return ys, solution.nfev // calls_per_step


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


@dataclass(frozen=True)
class Ode:
    """Calls a compiled integrator of `scipy.integrate.ode`, from each of the times to the next."""

    name: str
    options: dict[str, Any]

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
        from scipy.integrate import ode

        def field(t: float, y: Any) -> Any:
            return rate(t, y, u, p)

        solver: Any = ode(field)
        control = {"rtol": settings.rtol, "atol": settings.atol, "nsteps": settings.max_steps}
        solver.set_integrator(self.name, **control, **self.options)
        solver.set_initial_value(y0, times.item(0))
        ys = np.empty((len(times), len(y0)))
        ys[0] = y0
        try:
            for k, t in enumerate(times[1:].tolist(), 1):
                ys[k] = solver.integrate(t)
        except UserWarning as warning:  # which is its only word of the cause
            if "nsteps" in str(warning) or "Excess work" in str(warning):
                raise SolverError.step_limit(settings.max_steps) from None
            cause = str(warning).partition(": ")[2].partition(".")[0]
            raise SolverError(f"SciPy's {self.name} gave up ({cause})") from None
        return ys, 0


def build_rk45(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    # The textbook step takes the solver's error for noise. Nearby solves make nearly the same
    # error, so a hundredth of that step is far more accurate.
    return difference_solver(ivp, model, experiment, settings, step=0.01)


def build_dop853(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    differences: dict[str, Any] = {"step": 0.01}
    if settings.rtol >= _TIGHTEST_ONE_SIDED:
        differences = {"step": 1e-4, "one_sided": True}
    # The compiled loop stops at each reading. That pays where the rate costs less than Python does.
    if model.is_scalar and not isinstance(experiment, Stack):
        solve = Ode("dop853", {})
        return difference_solver(
            solve, model, experiment, settings, failure=UserWarning, **differences
        )
    return difference_solver(
        partial(ivp, method="DOP853"), model, experiment, settings, **differences
    )


def build_lsoda(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    from scipy.integrate import ODEintWarning, odeint

    solve = Lsoda(odeint, *band_of(model, experiment))
    # Its changes of order make its error less smooth than RK45's, so the step is longer. That noise
    # outweighs the difference's own error the more, the looser the tolerance is.
    step = 0.6 if settings.rtol > 1e-8 else 0.3
    return difference_solver(solve, model, experiment, settings, step=step, failure=ODEintWarning)


def build_vode(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    lower, upper = band_of(model, experiment)
    solve = Ode("vode", {"method": "bdf", "with_jacobian": True, "lband": lower, "uband": upper})
    return difference_solver(solve, model, experiment, settings, step=1.0, failure=UserWarning)


def band_of(model: Model, experiment: Experiment) -> tuple[int, int] | tuple[None, None]:
    """Gives the numbers of the Jacobian's diagonals below and above the main one, if it has few."""
    if isinstance(experiment, Stack) and not model.band:  # each member is a block on the diagonal
        return len(model.states) - 1, len(model.states) - 1
    return model.band or (None, None)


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
            make=lambda: ivp, spelling='solve_ivp(…, method="RK45", rtol={rtol}, atol={atol})'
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
    _variant(
        name="scipy-dop853-fd",
        description="SciPy: Dormand-Prince 8(5,3), differences that are one-sided at a loose tol",
        build=build_dop853,
    ),
    _variant(
        name="scipy-vode-fd",
        description="scipy.integrate.ode: VODE (BDF), central differences",
        build=build_vode,
        stiff=True,
    ),
]
