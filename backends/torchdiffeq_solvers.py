"""torchdiffeq: Dormand-Prince 5(4), with the continuous adjoint or with backpropagation."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from traceback import extract_tb
from typing import Any, NamedTuple

import numpy as np

from odearena import (
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    SolverError,
    Stack,
    UnsupportedError,
    timed_switches,
    torch_placer,
    torch_solver,
)

_CALLS_PER_STEP = 6
_MANY = 10  # pieces; the first of so many is short, and is tried in one step
_JUST_PAST = 1 + 1e-9  # so that rounding leaves no sliver for a further step
_OUTPUTS_PER_STEP = 8  # that take as long to interpolate


class _Piece(NamedTuple):
    """One call of odeint. In a stack, all from `level` on have a row for each member.

    A batch has one clock. Where the members' times differ, it goes from 0 to 1, and t is
    start + span × clock.
    """

    clock: Any
    length: float  # on the clock
    starts_a_segment: bool
    level: Any
    slope: Any  # None without a ramp
    start: Any
    span: Any = None
    picks: Any = None  # of the clock's times, if they are not all the member's own


def _pieces(experiment: Experiment, *, is_adjoint: bool) -> Iterator[_Piece]:
    """It restarts at each switch: a step that lands exactly on a `jump_t` disables later ones."""
    for times, level, slope in experiment.segments:
        ramp = slope if slope.any() else None
        if times.ndim == 1:
            start = np.full(level.shape[:-1], times[0])
            yield _Piece(times, float(times[-1] - times[0]), True, level, ramp, start)
            continue
        span = times[-1] - times[0]
        clock, picks = np.unique(((times - times[0]) / span).round(13), return_inverse=True)
        # Every member is interpolated at every time, and the adjoint restarts at each.
        is_few = len(clock) <= len(times) * (1 if is_adjoint else _OUTPUTS_PER_STEP)
        if is_few and np.diff(clock).min() > 1e-6:
            own = None if len(clock) == len(times) else picks.reshape(times.shape).T
            yield _Piece(clock, 1.0, True, level, ramp, times[0], span, own)
            continue
        for k, (start, span) in enumerate(zip(times, np.diff(times, axis=0), strict=False)):
            there = level + slope * (start - times[0])[:, None]
            yield _Piece(np.array([0.0, 1.0]), 1.0, k == 0, there, ramp, start, span)


def build(
    model: Model, experiment: Experiment, settings: Settings, *, adjoint: dict[str, str] | None
) -> Solver:
    """`adjoint` has the backward solve's options; None is for backpropagation."""
    import torch
    import torchdiffeq

    place, timed = torch_placer(settings), timed_switches(model, experiment)
    if timed and isinstance(experiment, Stack):
        raise UnsupportedError("a batch shares its times, and each member has its own switches")
    jump = model.events and model.events.functions("torch", batched=True).rate

    def placed(piece: _Piece) -> _Piece:
        arrays = {k: v for k, v in piece._asdict().items() if isinstance(v, np.ndarray)}
        picks = arrays.pop("picks", None)
        piece = piece._replace(**{name: place(array) for name, array in arrays.items()})
        return (
            piece if picks is None else piece._replace(picks=piece.clock.new_tensor(picks).long())
        )

    pieces = [*map(placed, _pieces(experiment, is_adjoint=adjoint is not None))]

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

    def trajectory(y0: Any, p: Any, members: Any = slice(None), *, split: Any, rate: Any) -> Any:
        parts, calls, easy = split(p), 0, np.inf if len(pieces) > _MANY else 0.0
        is_adjoint = adjoint is not None and p.requires_grad  # which needs p itself in each call
        given = (parts[0].unbind(-1),) if model.is_scalar and not is_adjoint else parts

        def field(u: Any, slope: Any, start: Any, span: Any, clock: Any, y: Any) -> Any:
            nonlocal calls
            calls += 1
            t = clock if span is None else start + span * clock
            y_dot = rate(t, y, u if slope is None else u + slope * (t - start)[..., None], given)
            y_dot = y_dot if span is None else span[:, None] * y_dot
            # The adjoint asks autograd about the rate, even one that uses neither y nor p.
            return y_dot + 0 * y if y.requires_grad and not y_dot.requires_grad else y_dot

        states = [y0[None]]
        for clock, length, starts_a_segment, *own in pieces:
            if not isinstance(members, slice):
                own = [None if each is None else each[members] for each in own]
            level, slope, start, span, picks = own
            u = level.unbind(-1) if model.is_scalar and slope is None else level
            y, calls = states[-1][-1], 0
            y = jump(start, y, level, p) if jump and starts_a_segment else y
            first_step = _JUST_PAST * length if length < easy else None
            ys = solve(partial(field, u, slope, start, span), y, clock, parts, first_step)
            states.append(ys[1:] if picks is None else ys.take_along_dim(picks.T[1:, :, None], 0))
            # After a piece of two steps at most, one as long is tried in one.
            easy = 1.01 * length * (calls < 3 * _CALLS_PER_STEP)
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

    def with_rate(split: Any, rate: Any) -> Any:
        return partial(trajectory, split=split, rate=rate)

    if isinstance(experiment, Stack):
        stacked = with_rate(*model.stacked_rate("torch", own_times=not experiment.is_aligned))
        solver = torch_solver(stacked, model, experiment, settings)
    elif timed:  # a batch shares its times, and each member has its own switches
        (split, rate), when = timed.smooth.split_rate("torch"), timed.times.functions("torch").rate
        alone = partial(across_switches, split=split, rate=rate, when=when)
        solver = torch_solver(alone, model, experiment, settings)
    else:
        alone, together = (with_rate(*model.split_rate("torch", each)) for each in ((), ("y", "p")))
        solver = torch_solver(alone, model, experiment, settings, batch_trajectory=together)

    def descent(adam: Any) -> Any:
        assert solver.descent
        return (made := solver.descent(adam))._replace(step=explained(made.step))

    names = ("outputs", "loss_and_gradient", "batch_outputs", "batch_loss_and_gradient")
    calls: dict[str, Any] = {n: explained(call) for n in names if (call := getattr(solver, n))}
    return replace(solver, **calls, descent=solver.descent and descent)


def program(
    model: Model, experiment: Experiment, settings: Settings, *, adjoint: dict[str, str] | None
) -> dict[str, Any]:
    pieces = list(_pieces(experiment, is_adjoint=adjoint is not None))
    return {
        "template": "torchdiffeq",
        "tables": lambda each: [*map(tuple, _pieces(each, is_adjoint=adjoint is not None))],
        "adjoint": adjoint,
        "own_times": experiment.times.ndim > 1,
        "has_picks": any(piece.picks is not None for piece in pieces),
        "many": _MANY,
    }


_BACKWARDS = "its adjoint solves the state backwards, which is unstable under strong damping"


def _variant(name: str, description: str, adjoint: dict[str, str] | None) -> Backend:
    steps = "its steps control the state's error, not the sensitivity's"
    return Backend(
        name=name,
        description=description,
        framework="torch",
        requires=("torchdiffeq",),
        build=partial(build, adjoint=adjoint),
        program=partial(program, adjoint=adjoint),
        events=True,
        fitted_switches=True,
        stacks=True,
        caveat=steps if adjoint is None else _BACKWARDS,
    )


BACKENDS = [
    _variant(
        "torchdiffeq-adjoint",
        "torchdiffeq.odeint_adjoint: Dormand-Prince 5(4), continuous adjoint",
        adjoint={},
    ),
    _variant(
        "torchdiffeq-seminorm",
        "torchdiffeq.odeint_adjoint, with the gradient left out of the error's norm",
        adjoint={"norm": "seminorm"},
    ),
    _variant(
        "torchdiffeq-backprop",
        "torchdiffeq.odeint: Dormand-Prince 5(4), backpropagation through the steps",
        adjoint=None,
    ),
]
