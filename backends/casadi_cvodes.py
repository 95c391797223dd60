"""CasADi with SUNDIALS' CVODES: its forward sensitivities or its adjoint, under error control."""

import re
from functools import partial
from typing import Any

from odearena import Backend, Experiment, Model, Settings, Solver, SolverError, casadi_solver

_CAUSES = {
    "CV_ERR_FAILURE": "its steps shrank to nothing; the solution may blow up there",
    "CV_CONV_FAILURE": "Newton's iteration did not converge; the solution may blow up there",
    "RHSFUNC": "the rate or its derivative is not finite",
}


def cvodes(
    equations: dict[str, Any],
    grid: tuple[float, ...],
    options: dict[str, Any],
    *,
    method: str,
    settings: Settings,
) -> Any:
    """Makes the integrator. Its linear solver is sparse, and finds the pattern itself."""
    import casadi as ca

    tuned = {
        "reltol": settings.rtol,
        "abstol": settings.atol,
        "max_num_steps": settings.max_steps,
        "linear_multistep_method": method,
        "second_order_correction": False,  # Newton's iteration converges without, and sooner
        "quad_err_con": True,  # or the adjoint's gradient is wrong at any tolerance
        "steps_per_checkpoint": 500,  # so that the adjoint seldom solves forwards again
        "disable_internal_warnings": True,
        "show_eval_warnings": False,
    }
    return ca.integrator("solve", "cvodes", equations, 0, grid, tuned | options)


def cvodes_failure(error: RuntimeError, *, max_steps: int) -> SolverError:
    if "CV_TOO_MUCH_WORK" in str(error):
        return SolverError.step_limit(max_steps)
    code = "".join(re.findall(r"CV_[A-Z_]+", str(error))[:1])
    cause = next((f": {text}" for key, text in _CAUSES.items() if key in code), "")
    return SolverError(f"CVODES gave up ({code or str(error).splitlines()[-1][-120:]}){cause}")


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, adjoint: bool = False
) -> Solver:
    integrator = partial(cvodes, method=method, settings=settings)
    failure = partial(cvodes_failure, max_steps=settings.max_steps)
    return casadi_solver(integrator, model, experiment, failure=failure, adjoint=adjoint)


_variant = partial(Backend, requires=("casadi",), events=True, fitted_switches=True, stacks=True)

BACKENDS = [
    _variant(
        name="casadi-cvodes",
        description="CasADi: CVODES (BDF), forward sensitivities under error control",
        build=partial(build, method="bdf"),
        stiff=True,
    ),
    _variant(
        name="casadi-cvodes-adams",
        description="CasADi: CVODES (Adams, for what is not stiff), forward sensitivities",
        build=partial(build, method="adams"),
    ),
    _variant(
        name="casadi-cvodes-adjoint",
        description="CasADi: CVODES (BDF), continuous adjoint on the stored forward solve",
        build=partial(build, method="bdf", adjoint=True),
        stiff=True,
    ),
]
