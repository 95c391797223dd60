"""diffsol, through pydiffsol: LLVM compiles the model, and Enzyme its derivatives."""

import math
import platform
from dataclasses import dataclass
from functools import cached_property, partial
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
    UnsupportedError,
    adjoint_solver,
    diffsl_model,
    sensitivity_solver,
)

_MODERATE = 1e15  # a product of 20 such numbers is still finite
_TIGHTEST = 1e-12  # of the tolerances that rounding lets BDF meet


@dataclass(eq=False, kw_only=True)
class Diffsol:
    """A model in diffsol's own language, which is compiled at its first solve.

    Attributes:
        order: The places in p of the code's inputs, unless they are in the same order.
        choices: The names of the `ode_solver`, and of any `matrix_type` and `linear_solver`.
        tolerances: The values of `rtol`, `atol` and the like.
        options: The values of its `options`.
        may_hang: Whether the method never returns if its first rate is not finite.
    """

    code: str
    order: Any = None
    choices: dict[str, str]
    tolerances: dict[str, float]
    options: dict[str, float]
    may_hang: bool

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

    def check_first_rate(self, p: Array, t0: float) -> None:
        rate = self.ode.rhs(p, t0, self.ode.y0(p))
        if not math.isfinite(sum(rate.tolist())):
            raise SolverError("the rate is not finite")

    def failure(self, error: BaseException) -> BaseException:
        """Gives the error to raise for one of the library's. Any other is left as it is."""
        if isinstance(error, RuntimeError):  # whose time is the scaled one
            return SolverError(f"diffsol gave up ({str(error).split(' at time')[0]})")
        if type(error).__name__ != "PanicException":  # a class that cannot be imported
            return error
        vars(self).pop("ode", None)  # a panic leaves it locked, so the next solve compiles again
        return SolverError(f"diffsol panicked ({error})")


@dataclass(eq=False, kw_only=True)
class ForwardSolve(Diffsol):
    """Gives the states, and their sensitivities or None."""

    sensitivities: bool
    is_regular: bool

    def __call__(self, times: Array, p: Array) -> tuple[Array, Any]:
        if self.order is not None:
            p = p[self.order]
        try:
            ode = self.ode
            ode.t0 = t0 = times[0]
            # A check at each restart would add a third. A regular rate stays finite while p does,
            # and there p holds the state and the inputs too.
            if self.may_hang and not (
                t0 and self.is_regular and math.hypot(*p.tolist()) < _MODERATE
            ):
                self.check_first_rate(p, t0)
            if not self.sensitivities:
                return ode.solve_dense(p, times).ys.T, None
            solution = ode.solve_fwd_sens(p, times)
        except BaseException as error:
            raise self.failure(error) from None
        slopes = np.array(solution.sens)
        if self.order is not None:
            slopes = slopes[np.argsort(self.order)]
        return solution.ys.T, slopes.T


@dataclass(eq=False, kw_only=True)
class AdjointSolve(Diffsol):
    """Gives the states, and the adjoint's solve. It hides the code's last state, a clock.

    Attributes:
        tightening: The factor on the tolerances of a forward solve that is kept for the adjoint.
    """

    tightening: float

    def __call__(self, times: Array, p: Array, for_adjoint: bool) -> tuple[Array, Any]:
        if self.order is not None:
            p = p[self.order]
        try:
            if self.may_hang:
                self.check_first_rate(p, 0.0)
            if not for_adjoint:
                return self.with_tolerances(1.0).solve_dense(p, times).ys[:-1].T, None
            require_derivatives()
            ode = self.with_tolerances(self.tightening)
            solution, checkpoints = ode.solve_adjoint_fwd(p, times)
        except BaseException as error:
            raise self.failure(error) from None
        return solution.ys[:-1].T, partial(self.backwards, solution, checkpoints)

    def with_tolerances(self, factor: float) -> Any:
        ode = self.ode
        if self.tightening != 1:
            ode.rtol = factor * self.tolerances["rtol"]
            ode.atol = factor * self.tolerances["atol"]
        return ode

    def backwards(self, solution: Any, checkpoints: Any, cotangents: Array) -> Array:
        with_clock = np.zeros((cotangents.shape[1] + 1, len(cotangents)), order="F")
        with_clock[:-1] = cotangents.T
        try:
            ode = self.with_tolerances(1.0)
            gradient: Array = ode.solve_adjoint_bkwd(solution, checkpoints, with_clock).ravel()
        except BaseException as error:
            raise self.failure(error) from None
        return gradient if self.order is None else gradient[np.argsort(self.order)]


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
        "may_hang": method == "tsit45",
    }


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, **changes: Any
) -> Solver:
    """Builds with forward sensitivities."""
    arguments = _arguments(model, method, changes)
    arguments["is_regular"] = method == "tsit45" and model.is_regular
    arguments["tolerances"] = {
        "rtol": settings.rtol,
        "atol": settings.atol,
        "sens_rtol": settings.rtol,  # without these two, the sensitivities go unchecked
        "sens_atol": settings.atol,
    }

    def prepare(scaled: Model, sensitivities: bool) -> ForwardSolve:
        code, order = diffsl_model(scaled)
        solve = ForwardSolve(code=code, order=order, sensitivities=sensitivities, **arguments)
        if sensitivities:
            require_derivatives()
        if sensitivities and method != "tsit45" and not model.is_sparse:
            # Each sensitivity repeats Newton's iteration, which a stale Jacobian draws out.
            solve.options = {"update_rhs_jacobian_after_steps": 2} | solve.options
        return solve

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
    arguments["tightening"] = changes.get("tightening", tightening)

    def prepare(scaled: Model) -> AdjointSolve:
        # To choose its first step backwards, diffsol looks as far back as the state takes to change
        # by 1%, and panics if that is before the start. With this clock, it is a tenth of the way.
        clock = 0.1 * state_scale * math.sqrt(len(scaled.states) + 1)
        code, order = diffsl_model(scaled, clock=clock)
        return AdjointSolve(code=code, order=order, **arguments)

    forward = partial(build, method=method, **changes)
    return adjoint_solver(prepare, model, experiment, settings, forward=forward)


_variant = partial(Backend, requires=("pydiffsol",), events=True, fitted_switches=True)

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
