"""jax.experimental.ode.odeint: Dormand-Prince 5(4), with the continuous adjoint."""

from collections.abc import Callable
from typing import Any

from odearena import Backend, Experiment, FunctionSolver, Model, Settings, Solver, jax_solver

_BACKWARD_FAILURE = (
    "odeint's backward solve is not finite; solving the state backwards is unstable under "
    "strong damping, so try diffrax-tsit5"
)


def solve(
    rate: Callable[..., Any], y0: Any, times: Any, u: Any, p: Any, settings: Settings, **more: Any
) -> tuple[Any, bool, int]:
    """Calls odeint, which tells neither how many steps it took nor whether they ran out."""
    from jax.experimental.ode import odeint

    def field(y: Any, t: Any, p: Any, u: Any) -> Any:
        return rate(t, y, u, p)

    options = {"rtol": settings.rtol, "atol": settings.atol, "mxstep": settings.max_steps, **more}
    return odeint(field, y0, times, p, u, **options), False, 0  # type: ignore[no-untyped-call]


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    return jax_solver(
        solve,
        model,
        experiment,
        settings,
        smooth=True,
        repeats_times=False,  # a repeated time makes its gradient NaN
        vmap=False,  # which would give each member's adjoint its own copy of the parameters
        backward_failure=_BACKWARD_FAILURE,
    )


BACKENDS = [
    Backend(
        name="jax-odeint",
        description="jax.experimental.ode.odeint: Dormand-Prince 5(4), continuous adjoint",
        framework="jax",
        requires=("jax.experimental.ode",),
        build=build,
        events=True,
        fitted_switches=True,
        stacks=True,
        caveat="odeint extrapolates silently past --max-steps, and its adjoint solves backwards",
        on_functions=FunctionSolver(
            make=lambda: solve, spelling="jax.experimental.ode.odeint(…, rtol={rtol}, atol={atol})"
        ),
    )
]
