"""torchdiffeq: Dormand-Prince 5(4), with the continuous adjoint or with backpropagation."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from traceback import extract_tb
from typing import Any

from odearena import (
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    SolverError,
    timed_switches,
    torch_placer,
    torch_solver,
)

_CALLS_PER_STEP = 6
_MANY = 10  # segments; the first of so many is short, and is tried in one step
_JUST_PAST = 1 + 1e-9  # so that rounding leaves no sliver for a further step


def build(
    model: Model, experiment: Experiment, settings: Settings, *, adjoint: dict[str, str] | None
) -> Solver:
    """`adjoint` has the backward solve's options; None is for backpropagation."""
    import torch
    import torchdiffeq

    place, timed = torch_placer(settings), timed_switches(model, experiment)
    segments = [
        (place(times), place(level), place(slope) if slope.any() else None)
        for times, level, slope in experiment.segments
    ]
    jump = model.events and model.events.functions("torch", batched=True).rate
    spans = [float(times[-1] - times[0]) for times, _, _ in experiment.segments]
    held = [
        (ts[0], level.unbind() if model.is_scalar and slope is None else level)
        for ts, level, slope in segments
    ]

    def solve(field: Any, y0: Any, ts: Any, parts: Any, first_step: float | None) -> Any:
        options = {"max_num_steps": settings.max_steps, "first_step": first_step}
        shared = {
            "rtol": settings.rtol,
            "atol": settings.atol,
            "method": "dopri5",
            "options": options,
        }
        if adjoint is None:
            return torchdiffeq.odeint(field, y0, ts, **shared)
        # Options for the backward solve take the place of the forward ones, so these are repeated.
        backward = {"adjoint_params": parts, "adjoint_options": options | adjoint}
        return torchdiffeq.odeint_adjoint(field, y0, ts, **shared, **backward)

    def trajectory(y0: Any, p: Any, *, split: Any, rate: Any) -> Any:
        parts, calls, easy_span = split(p), 0, math.inf if len(segments) > _MANY else 0.0
        is_adjoint = adjoint is not None and p.requires_grad  # which needs p itself in each call
        given = (p.unbind(-1),) if model.is_scalar and not is_adjoint else parts

        def field(start: Any, level: Any, slope: Any, t: Any, y: Any) -> Any:
            nonlocal calls
            calls += 1
            y_dot = rate(t, y, level if slope is None else level + slope * (t - start), given)
            # The adjoint asks autograd about the rate, even one that uses neither y nor p.
            return y_dot + 0 * y if y.requires_grad and not y_dot.requires_grad else y_dot

        # Restarted at each switch: a step that lands exactly on a `jump_t` disables the later ones.
        states = [y0[None]]
        for (ts, level, slope), span, inputs in zip(segments, spans, held, strict=True):
            along, calls = partial(field, *inputs, slope), 0
            first_step = _JUST_PAST * span if span < easy_span else None
            y = jump(ts[0], states[-1][-1], level, p) if jump else states[-1][-1]
            states.append(solve(along, y, ts, parts, first_step)[1:])
            # After a segment of two steps at most, one as long is tried in one.
            easy_span = 1.01 * span * (calls < 3 * _CALLS_PER_STEP)
        return torch.cat(states)

    def across_switches(y0: Any, p: Any, *, split: Any, rate: Any, when: Any) -> Any:
        """`jump_t` has no gradient, so one solve ends at each fitted switch and another starts."""
        assert timed is not None
        parts, y, states = split(p), y0, [y0[None]]
        for segment in experiment.segments:
            start = place(segment.times[0])
            y = jump(start, y, place(segment.level), p) if jump else y
            moving = when(start, y, place(timed.padded(segment.level)), p)
            for piece, kept, switch, _ in timed.pieces(segment, moving.detach().cpu().numpy()):
                ts, level, slope = map(place, piece)
                end = ts[-1] if switch is None else moving[switch]

                def field(t: Any, y: Any, at: Any = (ts[0], level, slope)) -> Any:
                    return rate(t, y, at[1] + at[2] * (t - at[0]), parts) + 0 * y

                # Both ends keep their values, and move with the switches.
                y = y + field(ts[0], y) * (start.detach() - start)
                ys = solve(field, y, ts, parts, None) if len(ts) > 1 else y[None]
                states.append(ys[1 : 1 + kept])
                y, start = ys[-1] + field(ts[-1], ys[-1]) * (end - end.detach()), end
        return torch.cat(states)

    def explained(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            try:
                return function(*args)
            except AssertionError as error:  # how torchdiffeq reports a failure
                if "max_num_steps" in str(error):
                    raise SolverError.step_limit(settings.max_steps) from None
                cause = str(error).partition(":")[0]
                if any(frame.name == "backward" for frame in extract_tb(error.__traceback__)):
                    raise SolverError(
                        f"torchdiffeq gave up in its backward solve ({cause}); {_BACKWARDS}, so "
                        "try torchdiffeq-backprop"
                    ) from None
                raise SolverError(
                    f"torchdiffeq gave up ({cause}); the solution may blow up or leave the model's "
                    "domain"
                ) from None

        return call

    names = ["outputs", "loss_and_gradient"]
    if timed:  # a batch shares its times, and each member has its own switches
        (split, rate), when = timed.smooth.split_rate("torch"), timed.times.functions("torch").rate
        alone = partial(across_switches, split=split, rate=rate, when=when)
        solver = torch_solver(alone, model, experiment, settings)
    else:
        alone, together = (
            partial(trajectory, split=split, rate=rate)
            for split, rate in (model.split_rate("torch"), model.split_rate("torch", ("y", "p")))
        )
        solver = torch_solver(alone, model, experiment, settings, batch_trajectory=together)
        names += ["batch_outputs", "batch_loss_and_gradient"]
    return replace(solver, **{name: explained(getattr(solver, name)) for name in names})


_BACKWARDS = "its adjoint solves the state backwards, which is unstable under strong damping"
_variant = partial(
    Backend, framework="torch", requires=("torchdiffeq",), events=True, fitted_switches=True
)

BACKENDS = [
    _variant(
        name="torchdiffeq-adjoint",
        description="torchdiffeq.odeint_adjoint: Dormand-Prince 5(4), continuous adjoint",
        build=partial(build, adjoint={}),
        caveat=_BACKWARDS,
    ),
    _variant(
        name="torchdiffeq-seminorm",
        description="torchdiffeq.odeint_adjoint, with the gradient left out of the error's norm",
        build=partial(build, adjoint={"norm": "seminorm"}),
        caveat=_BACKWARDS,
    ),
    _variant(
        name="torchdiffeq-backprop",
        description="torchdiffeq.odeint: Dormand-Prince 5(4), backpropagation through the steps",
        build=partial(build, adjoint=None),
        caveat="its steps control the state's error, not the sensitivity's",
    ),
]
