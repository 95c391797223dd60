"""torchdiffeq: Dormand-Prince 5(4), with the continuous adjoint."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from odearena import (
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    SolverError,
    torch_placer,
    torch_solver,
)


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    import torch
    import torchdiffeq

    rate = model.functions("torch").rate
    place = torch_placer(settings)
    segments = [
        (place(times), place(level), place(slope) if slope.any() else None)
        for times, level, slope in experiment.segments
    ]

    def field(t: Any, y: Any, *, p: Any, start: Any, level: Any, slope: Any) -> Any:
        y_dot = rate(t, y, level if slope is None else level + slope * (t - start), p)
        # The adjoint asks autograd about the rate, even one that uses neither y nor p.
        return y_dot + 0 * y if y.requires_grad and not y_dot.requires_grad else y_dot

    def trajectory(y0: Any, p: Any) -> Any:
        # Restarted at each switch: a step that lands exactly on a `jump_t` disables the later ones.
        states = [y0[None]]
        for ts, level, slope in segments:
            ys = torchdiffeq.odeint_adjoint(
                partial(field, p=p, start=ts[0], level=level, slope=slope),
                states[-1][-1],
                ts,
                rtol=settings.rtol,
                atol=settings.atol,
                method="dopri5",
                # The backward solve inherits these only while `adjoint_options` is left out.
                options={"max_num_steps": settings.max_steps},
                adjoint_params=(p,),
            )
            states.append(ys[1:])
        return torch.cat(states)

    def explained(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            try:
                return function(*args)
            except AssertionError as error:  # how torchdiffeq reports a failure
                if "max_num_steps" in str(error):
                    raise SolverError.step_limit(settings.max_steps) from None
                cause = str(error).partition(":")[0]
                raise SolverError(
                    f"torchdiffeq gave up ({cause}); the solution may blow up or leave the model's "
                    "domain in the adjoint's backward solve, so try a backend without one"
                ) from None

        return call

    solver = torch_solver(trajectory, model, experiment, settings)
    return replace(
        solver,
        outputs=explained(solver.outputs),
        loss_and_gradient=explained(solver.loss_and_gradient),
    )


BACKENDS = [
    Backend(
        name="torchdiffeq-adjoint",
        description="torchdiffeq.odeint_adjoint: Dormand-Prince 5(4), continuous adjoint",
        framework="torch",
        requires=("torchdiffeq",),
        build=build,
        caveat="its adjoint solves the state backwards, which is unstable under strong damping",
    )
]
