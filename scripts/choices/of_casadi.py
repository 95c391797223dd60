"""CasADi's other integrators, the options of CVODES, and other forms of its fixed steps."""

from functools import partial
from typing import Any

from backends import casadi_rk4
from backends.casadi_cvodes import cvodes, cvodes_failure
from choices import EVERY, STIFF, Choice
from odearena import Experiment, Model, Settings, Solver, casadi_solver, longest_step


def with_options(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    method: str = "bdf",
    adjoint: bool = False,
    **changes: Any,
) -> Solver:
    def integrator(equations: Any, grid: tuple[float, ...], options: dict[str, Any]) -> Any:
        return cvodes(equations, grid, options | changes, method=method, settings=settings)

    failure = partial(cvodes_failure, max_steps=settings.max_steps)
    return casadi_solver(integrator, model, experiment, failure=failure, adjoint=adjoint)


def idas(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    import casadi as ca

    def integrator(equations: Any, grid: tuple[float, ...], options: dict[str, Any]) -> Any:
        control = {"reltol": settings.rtol, "abstol": settings.atol}
        control |= {"max_num_steps": settings.max_steps, "second_order_correction": False}
        return ca.integrator("solve", "idas", equations, 0, grid, options | control)

    return casadi_solver(integrator, model, experiment, failure=casadi_rk4.failure)


def collocation(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    """Its step follows from the tolerance alone, since an explicit pilot fails if it is stiff."""
    import casadi as ca

    def integrator(equations: Any, grid: tuple[float, ...], options: dict[str, Any]) -> Any:
        one_step = {"number_of_finite_elements": 1, "simplify": True}
        return ca.integrator("step", "collocation", equations, 0, grid, options | one_step)

    step = (experiment.times[-1] - experiment.times[0]) * settings.rtol ** (1 / 3)
    return casadi_solver(integrator, model, experiment, failure=casadi_rk4.failure, step=step)


def rk4_with(
    model: Model, experiment: Experiment, settings: Settings, *, finish: Any, adjoint: bool = True
) -> Solver:
    step = longest_step(model, experiment, settings)
    return casadi_rk4.build_with(finish, step, model, experiment, adjoint=adjoint)


def _of_cvodes(label: str, kinds: tuple[str, ...] = STIFF, **changes: Any) -> Choice:
    return Choice(label, "casadi-cvodes", partial(with_options, **changes), kinds)


_AT_O3 = partial(casadi_rk4.compiled, flags=("-O3", "-march=native"))

CHOICES = [
    Choice("idas", "casadi-cvodes", idas, EVERY),
    Choice("collocation", "casadi-cvodes", collocation, EVERY),
    _of_cvodes("expand", expand=True),
    _of_cvodes("csparse", linear_solver="csparse"),
    _of_cvodes("lapacklu", ("stiff",), linear_solver="lapacklu"),
    _of_cvodes("gmres", newton_scheme="gmres"),
    _of_cvodes("second_order_correction", second_order_correction=True),
    _of_cvodes("fsens_err_con off", fsens_err_con=False),
    _of_cvodes("the adjoint and 20 steps per checkpoint", adjoint=True, steps_per_checkpoint=20),
    _of_cvodes("the adjoint and polynomials", adjoint=True, interpolation_type="polynomial"),
    Choice(
        "functional iteration",
        "casadi-cvodes-adams",
        partial(with_options, method="adams", nonlinear_solver_iteration="functional"),
    ),
    Choice(
        "the adjoint", "casadi-cvodes-adams", partial(with_options, method="adams", adjoint=True)
    ),
    Choice("no expand", "casadi-rk4", partial(rk4_with, finish=None)),
    Choice(
        "forward mode",
        "casadi-rk4-jit",
        partial(rk4_with, finish=casadi_rk4.compiled, adjoint=False),
        ("small",),
    ),
    Choice("-O3 -march=native", "casadi-rk4-jit", partial(rk4_with, finish=_AT_O3)),
]
