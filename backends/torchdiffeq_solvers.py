"""torchdiffeq: Dormand and Prince's pairs with its adjoint or backpropagation, and fixed steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from traceback import extract_tb
from typing import TYPE_CHECKING, Any

import numpy as np

from odearena import (
    Backend,
    Experiment,
    FunctionSolver,
    Model,
    Settings,
    Solver,
    SolverError,
    Stack,
    longest_step,
    torch_solver,
)

if TYPE_CHECKING:
    from torch import Tensor

_BACKWARDS = "its adjoint solves the state backwards, which is unstable under strong damping"
_STATE_ONLY = "its steps control the state's error, not the sensitivity's"
_THREE_EIGHTHS = ((1 / 3,), (-1 / 3, 1), (1, -1, 1), (1 / 8, 3 / 8, 3 / 8, 1 / 8))  # its rk4
_RATES_PER_STEP = {"dopri8": 13, "dopri5": 6, "bosh3": 3, "fehlberg2": 2, "adaptive_heun": 1}


def solve(
    rate: Callable[..., Tensor],
    y0: Tensor,
    times: Tensor,
    u: Any,
    p: Any,
    settings: Settings,
    first_step: float | None,
    *,
    adjoint: dict[str, str] | None,
    method: str = "dopri5",
    stops: bool = False,
) -> tuple[Tensor, int]:
    """Calls torchdiffeq, with those options for its adjoint, or else for backpropagation.

    With `stops`, a step ends at each of the times, so that next to nothing is interpolated.
    """
    import torch
    import torchdiffeq

    calls = 0

    def field(t: Tensor, y: Tensor) -> Tensor:
        nonlocal calls
        calls += 1
        y_dot = rate(t, y, u, p)
        # The adjoint asks autograd about the rate, even one that uses neither y nor p.
        return y_dot + 0 * y if y.requires_grad and not y_dot.requires_grad else y_dot

    if first_step:
        first_step *= 1 + 1e-9  # so that rounding leaves no sliver for a further step
    options: dict[str, Any] = {"max_num_steps": settings.max_steps, "first_step": first_step}
    if stops:
        options["step_t"] = just_after(times)
    shared = {"rtol": settings.rtol, "atol": settings.atol, "method": method, "options": options}
    if adjoint is None:
        ys = torchdiffeq.odeint(field, y0, times, **shared)
    else:
        # The backward solve's options take the place of the forward ones, so these are repeated.
        backward = {
            "adjoint_params": [*filter(torch.is_tensor, p)],
            "adjoint_options": options | adjoint,
        }
        ys = torchdiffeq.odeint_adjoint(field, y0, times, **shared, **backward)
    return ys, calls // _RATES_PER_STEP[method]


def just_after(times: Tensor) -> Tensor:
    """Gives stops for `step_t` that are a little uneven, even if the times are not.

    A step that lands on a stop by itself disables all later ones, and a step often keeps the length
    of the one before. So each gap is made slightly shorter than the last.
    """
    import torch

    ends = times.detach().double()
    shares = torch.linspace(0, 1, len(ends), dtype=ends.dtype, device=ends.device)
    return ends[1:] + 1e-4 * ends.diff() * shares[1:].sqrt()


def solve_in_fixed_steps(
    rate: Callable[..., Tensor],
    y0: Tensor,
    times: Tensor,
    u: Any,
    p: Any,
    settings: Settings,
    first_step: float | None,
    *,
    method: str,
    step: float,
    fewest: int,
) -> tuple[Tensor, int]:
    """Cuts each gap between two times into equal steps, which are at least the `fewest`.

    Its own `step_size` would step past the times, and interpolate linearly.
    """
    import torchdiffeq

    ends = times.tolist()
    grid = ends[:1]
    for start, end in pairwise(ends):
        count = max(math.ceil((end - start) / step), fewest)
        grid += [start + (end - start) * k / count for k in range(1, count)]
        grid.append(end)
    options = {"grid_constructor": lambda *_: times.new_tensor(grid)}
    ys = torchdiffeq.odeint(
        lambda t, y: rate(t, y, u, p), y0, times, method=method, options=options
    )
    return ys, len(grid) - 1


def build_in_fixed_steps(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    method: str = "rk4",
    tableau: Sequence[Sequence[float]] = _THREE_EIGHTHS,
    order: int = 4,
) -> Solver:
    step = longest_step(model, experiment, settings, tableau=tableau, order=order)
    fewest = 1
    if experiment.times.ndim > 1:  # members with times of their own are solved on a shared clock
        fewest = math.ceil(np.diff(experiment.times, axis=0).max() / step)
        step = math.inf
    smooth_solve = partial(solve_in_fixed_steps, method=method, step=step, fewest=fewest)
    solver = torch_solver(smooth_solve, model, experiment, settings, smooth=True)
    # The step is for this tolerance, and for this experiment or the members of this stack.
    with_members = solver.with_experiment if isinstance(experiment, Stack) else None
    return replace(solver, with_tolerance=None, with_experiment=with_members)


def build(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    adjoint: dict[str, str] | None,
    method: str = "dopri5",
    stops: bool = False,
) -> Solver:
    # It is restarted at a switch, since a step that lands on a `jump_t` disables later ones.
    smooth_solve = partial(solve, adjoint=adjoint, method=method, stops=stops)
    is_adjoint = adjoint is not None
    solver = torch_solver(
        smooth_solve, model, experiment, settings, smooth=True, adjoint=is_adjoint
    )
    return _with_causes(solver, settings.max_steps)


def _with_causes(solver: Solver, max_steps: int) -> Solver:
    """Turns torchdiffeq's failed assertions, which are how it reports a failure, into reasons."""

    def explained(function: Callable[..., Any] | None) -> Any:
        def call(*args: Any) -> Any:
            assert function
            try:
                return function(*args)
            except AssertionError as error:
                raise _failure(error, max_steps) from None

        return function and call

    def explained_solver(make: Any) -> Any:
        return lambda *args: _with_causes(make(*args), max_steps)

    def descent(adam: Any) -> Any:
        assert solver.descent
        steps = solver.descent(adam)
        return steps._replace(step=explained(steps.step))

    return replace(
        solver,
        outputs=explained(solver.outputs),
        loss_and_gradient=explained(solver.loss_and_gradient),
        batch_outputs=explained(solver.batch_outputs),
        batch_loss_and_gradient=explained(solver.batch_loss_and_gradient),
        with_tolerance=explained_solver(solver.with_tolerance),
        with_experiment=explained_solver(solver.with_experiment),
        descent=solver.descent and descent,
        work=None,  # so the harness counts the calls of the rate, the backward solve's too
    )


def _failure(error: AssertionError, max_steps: int) -> SolverError:
    if "max_num_steps" in str(error):
        return SolverError.step_limit(max_steps)
    cause = str(error).partition(":")[0]
    if any(frame.name == "backward" for frame in extract_tb(error.__traceback__)):
        return SolverError(
            f"torchdiffeq gave up in its backward solve ({cause}); {_BACKWARDS}, so "
            "try torchdiffeq-backprop"
        )
    return SolverError(
        f"torchdiffeq gave up ({cause}); the solution may blow up or leave the model's domain"
    )


def _variant(
    name: str,
    description: str,
    adjoint: dict[str, str] | None,
    caveat: str,
    method: str = "dopri5",
    stops: bool = False,
) -> Backend:
    function = "odeint" if adjoint is None else "odeint_adjoint"
    options = ', adjoint_options=dict(norm="seminorm")' if adjoint else ""
    if stops:
        shares = "torch.linspace(0, 1, len(t)).to(t.device)[1:].sqrt()"  # as in `just_after`
        options += f", options=dict(step_t=t[1:].double() + 1e-4 * t.diff() * {shares})"
    call: dict[str, Any] = {"adjoint": adjoint, "method": method, "stops": stops}
    return Backend(
        name=name,
        description=description,
        framework="torch",
        requires=("torchdiffeq",),
        build=partial(build, **call),
        events=True,
        fitted_switches=True,
        stacks=True,
        caveat=caveat,
        on_functions=FunctionSolver(
            make=lambda: partial(solve, **call),
            spelling=f'{function}(…, method="{method}", rtol={{rtol}}, atol={{atol}}{options})',
        ),
    )


BACKENDS = [
    _variant(
        "torchdiffeq-adjoint",
        "torchdiffeq.odeint_adjoint: Dormand-Prince 5(4), continuous adjoint",
        adjoint={},
        caveat=_BACKWARDS,
    ),
    _variant(
        "torchdiffeq-seminorm",
        "torchdiffeq.odeint_adjoint, with the gradient left out of the error's norm",
        adjoint={"norm": "seminorm"},
        caveat=_BACKWARDS,
    ),
    _variant(
        "torchdiffeq-backprop",
        "torchdiffeq.odeint: Dormand-Prince 5(4), backpropagation through the steps",
        adjoint=None,
        caveat=_STATE_ONLY,
    ),
    _variant(
        "torchdiffeq-dopri8",
        "torchdiffeq.odeint: Dormand-Prince 8(7) with a step to each reading, backpropagation",
        adjoint=None,
        caveat=_STATE_ONLY,
        method="dopri8",
        stops=True,  # since it interpolates at order 4, and would miss its tolerance
    ),
    Backend(
        name="torchdiffeq-rk4",
        description="torchdiffeq.odeint: Runge-Kutta 4 in fixed steps, backpropagation",
        framework="torch",
        requires=("torchdiffeq",),
        build=build_in_fixed_steps,
        events=True,
        fitted_switches=True,
        stacks=True,
        caveat="its fixed step is chosen at the guess, and nothing controls the error elsewhere",
    ),
]
