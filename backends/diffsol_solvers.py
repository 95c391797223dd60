"""diffsol, through pydiffsol: LLVM compiles the model, and Enzyme its derivatives."""

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from odearena import (
    Array,
    Backend,
    Experiment,
    Lazy,
    Model,
    Settings,
    Solver,
    SolverError,
    UnsupportedError,
    adjoint_solver,
    diffsl_model,
    sensitivity_solver,
)

_MODERATE = 1e15  # a product of 20 such numbers is still finite
_TIGHTEST = 1e-12  # of the tolerances that rounding lets BDF meet
_FEW_SEGMENTS = 10


@dataclass(eq=False, kw_only=True)
class Diffsol:
    """A model in diffsol's own language, which is compiled at its first solve.

    Attributes:
        order: The places in p of the code's inputs, unless they are in the same order.
        choices: The names of the `ode_solver`, and of any `matrix_type` and `linear_solver`.
        tolerances: The values of `rtol`, `atol` and the like.
        options: The values of its `options`.
    """

    code: str
    order: Any = None
    choices: dict[str, str]
    tolerances: dict[str, float]
    options: dict[str, float]

    @cached_property
    def ode(self) -> Any:
        import pydiffsol

        choices = {name: getattr(pydiffsol, choice) for name, choice in self.choices.items()}
        try:
            ode = pydiffsol.Ode(self.code, **choices)
        except RuntimeError as error:
            raise UnsupportedError(f"diffsol cannot compile it ({error})") from None
        for name, value in self.tolerances.items():
            setattr(ode, name, value)
        for name, value in self.options.items():
            setattr(ode.options, name, value)
        return ode

    def failure(self, error: BaseException) -> BaseException:
        """Gives the error to raise for one of the library's. Any other is left as it is."""
        if isinstance(error, RuntimeError):  # whose time is the scaled one
            return SolverError(f"diffsol gave up ({str(error).split(' at time')[0]})")
        if type(error).__name__ != "PanicException":  # a class that cannot be imported
            return error
        vars(self).pop("ode", None)  # a panic leaves it locked, so the next solve compiles again
        return SolverError(f"diffsol panicked ({error})")


def forward_solve(
    diffsol: Diffsol, *, sensitivities: bool, is_regular: bool
) -> Callable[[Array, Array], tuple[Array, Any]]:
    """Gives the `solve` that `sensitivity_solver` takes."""
    if sensitivities:
        require_derivatives()
    may_hang = diffsol.choices["ode_solver"] == "tsit45"
    order = diffsol.order
    places = None if order is None else np.argsort(order)

    def solve(times: Array, p: Array) -> tuple[Array, Any]:
        if order is not None:
            p = p[order]
        try:
            ode = diffsol.ode
            ode.t0 = t0 = times[0]
            # A check at each restart would add a third. A regular rate stays finite while p does,
            # and there p holds the state and the inputs too.
            if may_hang and not (t0 and is_regular and math.hypot(*p.tolist()) < _MODERATE):
                check_first_rate(ode, p, t0)
            if not sensitivities:
                return ode.solve_dense(p, times).ys.T, None
            solution = ode.solve_fwd_sens(p, times)
        except BaseException as error:
            raise diffsol.failure(error) from None
        slopes = np.array(solution.sens)
        return solution.ys.T, slopes.T if places is None else slopes[places].T

    return solve


def adjoint_solve(
    diffsol: Diffsol, *, tightening: float, regular_state: slice | None
) -> Callable[[Array, Array, bool], tuple[Array, Any]]:
    """Gives the `solve` that `adjoint_solver` takes. It hides the code's last state, a clock.

    `tightening` is the factor on the tolerances of a forward solve that is kept for the adjoint.
    If the rate is regular, `regular_state` says where in p the first state is.
    """
    may_hang = diffsol.choices["ode_solver"] == "tsit45"
    order = diffsol.order
    places = None if order is None else np.argsort(order)
    require_once = cache(require_derivatives)
    checked = None  # the rate's own parameters when it was last checked

    def check(ode: Any, p: Array) -> None:
        """A regular rate that was finite with these parameters is so at any moderate state."""
        nonlocal checked
        if regular_state is None:
            check_first_rate(ode, p, 0.0)
            return
        values = p.tolist()
        parameters = values[: regular_state.start]
        if parameters != checked or not math.hypot(*values[regular_state]) < _MODERATE:
            check_first_rate(ode, p, 0.0)
            checked = parameters

    def with_tolerances(factor: float) -> Any:
        ode = diffsol.ode
        if tightening != 1:
            ode.rtol = factor * diffsol.tolerances["rtol"]
            ode.atol = factor * diffsol.tolerances["atol"]
        return ode

    def solve(times: Array, p: Array, for_adjoint: bool) -> tuple[Array, Any]:
        if order is not None:
            p = p[order]
        try:
            ode = with_tolerances(tightening if for_adjoint else 1.0)
            if may_hang:
                check(ode, p)
            if not for_adjoint:
                return ode.solve_dense(p, times).ys[:-1].T, None
            require_once()
            solution, checkpoints = ode.solve_adjoint_fwd(p, times)
        except BaseException as error:
            raise diffsol.failure(error) from None
        states = solution.ys

        def adjoint(cotangents: Array) -> Array:
            with_clock = np.zeros(states.shape)
            with_clock[:-1] = cotangents.T
            try:
                by_p = with_tolerances(1.0).solve_adjoint_bkwd(solution, checkpoints, with_clock)
            except BaseException as error:
                raise diffsol.failure(error) from None
            gradient: Array = by_p.ravel()
            return gradient if places is None else gradient[places]

        return states[:-1].T, adjoint

    return solve


def check_first_rate(ode: Any, p: Array, t0: float) -> None:
    """diffsol's explicit method never returns if its first rate is not finite."""
    if not math.isfinite(sum(ode.rhs(p, t0, ode.y0(p)).tolist())):
        raise SolverError("the rate is not finite")


def require_derivatives() -> None:
    if platform.system() == "Windows":
        raise UnsupportedError(
            "pydiffsol has no sensitivities on Windows, so it gives no gradient there"
        )


def _arguments(model: Model, method: str, changes: dict[str, Any]) -> dict[str, Any]:
    """Gives the arguments of `Diffsol` that say how to solve, with `changes` to any of them."""
    choices = {"ode_solver": method}
    if method != "tsit45" and model.is_sparse:  # it finds the pattern itself
        choices["matrix_type"] = "faer_sparse"
    options = {
        "min_timestep": 1e-30,  # its 1e-13 would be a share of our scaled record
        "max_error_test_failures": 1000,
    }
    return {
        "choices": choices | changes.get("choices", {}),
        "options": options | changes.get("options", {}),
    }


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, **changes: Any
) -> Solver:
    """Builds with forward sensitivities."""
    arguments = _arguments(model, method, changes)
    is_regular = method == "tsit45" and model.is_regular
    arguments["tolerances"] = {
        "rtol": settings.rtol,
        "atol": settings.atol,
        "sens_rtol": settings.rtol,  # without these two, the sensitivities go unchecked
        "sens_atol": settings.atol,
    }

    # Each sensitivity repeats Newton's iteration, which a stale Jacobian draws out. A new one does
    # not pay for a large model, nor where frequent restarts make one anyway.
    renews_jacobian = not model.is_sparse and len(experiment.levels) <= _FEW_SEGMENTS

    def prepare(scaled: Model, sensitivities: bool) -> Lazy:
        code, order = diffsl_model(scaled)
        diffsol = Diffsol(code=code, order=order, **arguments)
        if sensitivities and renews_jacobian and method != "tsit45":
            diffsol.options = {"update_rhs_jacobian_after_steps": 2} | diffsol.options
        options = {"sensitivities": sensitivities, "is_regular": is_regular}
        return Lazy(partial(forward_solve, diffsol, **options))

    # To share its code, it needs sensitivities to the start and the inputs as well.
    is_cheap = len(model.parameters) > 4 * (len(model.states) + experiment.levels.shape[1])
    shared = settings.shared and is_cheap
    return sensitivity_solver(prepare, model, experiment, shared=shared, only_dynamic=True)


def build_adjoint(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, **changes: Any
) -> Solver:
    """Builds with the adjoint. A Jacobian comes from forward sensitivities."""
    state_scale = settings.atol / settings.rtol
    arguments = _arguments(model, method, changes)
    arguments["tolerances"] = {
        "rtol": settings.rtol,
        "atol": settings.atol,
        "param_rtol": settings.rtol,  # without these two, the gradient's integral goes unchecked
        "param_atol": settings.atol * state_scale,  # since it is in the units of λ times the state
    } | changes.get("tolerances", {})
    # The adjoint interpolates the forward solve, at a lower order than BDF's. That solve is the
    # lesser part of the work, since only the adjoint starts anew at each reading.
    tightening = max(0.01, min(1.0, _TIGHTEST / settings.rtol)) if method == "bdf" else 1.0
    tightening = changes.get("tightening", tightening)
    # BDF's first step goes with the root of the duration, and would be needlessly short in 1.
    duration = 2.0**-6 if method == "bdf" else 1.0

    def prepare(scaled: Model) -> Lazy:
        # To choose its first step backwards, diffsol looks as far back as the state takes to change
        # by 1%, and panics if that is before the start. With this clock, it is a tenth of the way.
        clock = 0.1 * state_scale * math.sqrt(len(scaled.states) + 1) / duration
        code, order = diffsl_model(scaled, clock=clock)
        diffsol = Diffsol(code=code, order=order, **arguments)
        regular_state = None
        if method == "tsit45" and len(experiment.levels) > 1 and model.is_regular:
            count = len(set(scaled.parameters) & set(model.parameters))
            regular_state = slice(count, count + len(model.states))
        options = {"tightening": tightening, "regular_state": regular_state}
        return Lazy(partial(adjoint_solve, diffsol, **options))

    forward = partial(build, method=method, **changes)
    return adjoint_solver(prepare, model, experiment, settings, forward=forward, duration=duration)


_variant = partial(
    Backend, requires=("pydiffsol",), events=True, fitted_switches=True, any_layout=True
)

BACKENDS = [
    _variant(
        name="diffsol-bdf",
        description="diffsol: BDF, forward sensitivities under error control",
        build=partial(build, method="bdf"),
        stiff=True,
    ),
    _variant(
        name="diffsol-bdf-adjoint",
        description="diffsol: BDF, continuous adjoint on the stored forward solve",
        build=partial(build_adjoint, method="bdf"),
        stiff=True,
    ),
    _variant(
        name="diffsol-tsit45",
        description="diffsol: Tsitouras 5(4), forward sensitivities under error control",
        build=partial(build, method="tsit45"),
    ),
    _variant(
        name="diffsol-tsit45-adjoint",
        description="diffsol: Tsitouras 5(4), continuous adjoint on the stored forward solve",
        build=partial(build_adjoint, method="tsit45"),
    ),
]
