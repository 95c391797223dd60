"""CasADi's other integrators, linear solvers and options."""

import math
from functools import partial
from typing import Any

from backends.casadi_cvodes import cvodes_failure
from choices import Choice
from odearena import Experiment, Model, Settings, Solver, casadi_solver


def build(
    integrator: Any, model: Model, experiment: Experiment, settings: Settings, *, adjoint: bool
) -> Solver:
    failure = partial(cvodes_failure, max_steps=settings.max_steps)
    integrator = partial(integrator, settings=settings)
    return casadi_solver(integrator, model, experiment, failure=failure, adjoint=adjoint)


def fixed(
    name: str,
    order: int,
    more: dict[str, Any],
    equations: Any,
    grid: Any,
    options: Any,
    *,
    settings: Settings,
) -> Any:
    import casadi as ca

    steps = {"number_of_finite_elements": math.ceil(5 * settings.rtol ** (-1 / order))}
    return ca.integrator("solve", name, equations, 0, grid, options | steps | more)


CHOICES = [
    Choice("rk", "casadi-cvodes", partial(build, partial(fixed, "rk", 4, {}), adjoint=False)),
    Choice("rk rev", "casadi-cvodes", partial(build, partial(fixed, "rk", 4, {}), adjoint=True)),
    Choice(
        "collocation",
        "casadi-cvodes",
        partial(build, partial(fixed, "collocation", 5, {}), adjoint=False),
    ),
]
