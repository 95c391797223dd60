"""Takes a PyTorch library through a record, by one smooth solve after another.

Exported programs hold this code. Each class is a trajectory: `cut` lays an experiment out on the
device once, and a call gives the states at its times and the steps that they took.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from odearena.model.codegen import Function
from odearena.model.experiment import Experiment, Segment
from odearena.model.timed_switches import cut_at_switches
from odearena.programs.contract import Settings
from odearena.programs.smooth import MANY_PIECES, easy_span_after

if TYPE_CHECKING:
    from torch import Tensor

# So many outputs take as long to interpolate as one step takes.
_OUTPUTS_PER_STEP = 8


@dataclass(frozen=True, kw_only=True)
class Unbroken:
    """Solves a whole record in one call of the library."""

    solve: Callable[..., tuple[Tensor, int]]
    rate: Function
    split: Function
    is_scalar: bool  # then the rate is faster on single numbers than on vectors
    adjoint: bool  # the library differentiates by the very tensors that it is given

    def cut(self, experiment: Experiment, tensor: Function) -> Any:
        return tensor(experiment.times)

    def parts(self, p: Tensor) -> Any:
        """Gives p as the rate takes it."""
        parts = self.split(p)
        if self.is_scalar and not (self.adjoint and p.requires_grad):
            return (parts[0].unbind(-1),)
        return parts

    def __call__(self, times: Any, y0: Tensor, p: Tensor, settings: Settings) -> tuple[Tensor, int]:
        return self.solve(self.rate, y0, times, None, self.parts(p), settings, None)


@dataclass(frozen=True, kw_only=True)
class TorchPiece:
    """The arguments of one smooth solve. In a stack, all but the times have a row for a member."""

    segment: Segment
    times: Tensor
    length: float
    start: Tensor
    level: Tensor
    slope: Tensor | None
    starts_a_segment: bool = True
    span: Tensor | None = None  # of each member, if the times are those of a shared clock
    picks: Tensor | None = None  # which of a shared clock's times are each member's own


def batch_ramped(rate: Function, t: Tensor, y: Tensor, ramp: Any, p: Any) -> Any:
    """Gives the rate under inputs that change linearly. Each member may have its own time."""
    level, slope, start = ramp
    return rate(t, y, level + slope * (t - start)[..., None], p)


@dataclass(frozen=True, kw_only=True)
class Restarts(Unbroken):
    """Starts a new solve at each switch of an input, and applies any event there."""

    jump: Function | None = None

    @cached_property
    def ramped(self) -> Function:
        return partial(batch_ramped, self.rate)

    def cut(self, experiment: Experiment, tensor: Function) -> Any:
        return [self.piece(segment, tensor) for segment in experiment.segments]

    def piece(self, segment: Segment, tensor: Function) -> TorchPiece:
        times, level, slope = segment
        return TorchPiece(
            segment=segment,
            times=tensor(times),
            length=float(np.max(times[-1] - times[0])),
            start=tensor(np.broadcast_to(times[0], level.shape[:-1])),
            level=tensor(level),
            slope=tensor(slope) if slope.any() else None,
        )

    def field(self, piece: TorchPiece) -> tuple[Function, Any]:
        """Gives the rate on that piece, and the inputs as it takes them."""
        if piece.slope is not None:
            return self.ramped, (piece.level, piece.slope, piece.start)
        return self.rate, piece.level.unbind(-1) if self.is_scalar else piece.level

    def through(
        self, piece: TorchPiece, y: Tensor, p: Tensor, parts: Any, *control: Any
    ) -> tuple[Tensor, int]:
        """Gives the states at the piece's later times, and the steps."""
        rate, u = self.field(piece)
        ys, steps = self.solve(rate, y, piece.times, u, parts, *control)
        return ys[1:], steps

    def __call__(
        self, pieces: Any, y0: Tensor, p: Tensor, settings: Settings
    ) -> tuple[Tensor, int]:
        import torch

        parts = self.parts(p)
        states = [y0[None]]
        total = 0
        easy_length = math.inf if len(pieces) > MANY_PIECES else 0.0
        for piece in pieces:
            y = states[-1][-1]
            if self.jump and piece.starts_a_segment:
                y = self.jump(piece.start, y, piece.level, p)
            first_step = piece.length if piece.length < easy_length else None
            ys, steps = self.through(piece, y, p, parts, settings, first_step)
            states.append(ys)
            total += steps
            easy_length = easy_span_after(piece.length, steps)
        return torch.cat(states), total


@dataclass(frozen=True, kw_only=True)
class SwitchingRestarts(Restarts):
    """Also starts a new solve at each switch whose time depends on the parameters."""

    switch_times: Function
    switch_count: int

    def through(
        self, piece: TorchPiece, y: Tensor, p: Tensor, parts: Any, *control: Any
    ) -> tuple[Tensor, int]:
        import torch

        settings, _ = control
        level = torch.nn.functional.pad(piece.level, (0, self.switch_count))
        moving = self.switch_times(piece.start, y, level, p)
        states = []
        total = 0
        start = piece.start
        # The times are those of the tensor, so that no two become the same in its dtype.
        whole = piece.segment._replace(times=piece.times.cpu().numpy())
        for segment, kept, switch, _ in cut_at_switches(whole, moving.detach().cpu().numpy()):
            smooth = self.piece(segment, y.new_tensor)
            rate, u = self.field(smooth)
            end = smooth.times[-1] if switch is None else moving[switch]
            # The solve has fixed ends. These two terms are zero, and their derivatives say how the
            # state changes as a switch moves an end.
            y = y + rate(smooth.times[0], y, u, parts) * (start.detach() - start)
            if smooth.length:
                ys, steps = self.solve(rate, y, smooth.times, u, parts, settings, None)
                states.append(ys[1 : 1 + kept])
                total += steps
                y = ys[-1]
            y = y + rate(smooth.times[-1], y, u, parts) * (end - end.detach())
            start = end
        return torch.cat(states), total


def on_clock(rate: Function, clock: Tensor, y: Tensor, inputs: Any, p: Any) -> Any:
    """Gives the rate by a clock that goes from 0 to 1 while each member goes through its span."""
    u, start, span = inputs
    return span[:, None] * rate(start + span * clock, y, u, p)


@dataclass(frozen=True, kw_only=True)
class ClockedRestarts(Restarts):
    """For a library that gives a batch one time, where each member has times of its own."""

    def cut(self, experiment: Experiment, tensor: Function) -> Any:
        return [piece for segment in experiment.segments for piece in self.clocked(segment, tensor)]

    def clocked(self, segment: Segment, tensor: Function) -> Iterator[TorchPiece]:
        times, level, slope = segment
        spans = times[-1] - times[0]
        clock, picks = np.unique(((times - times[0]) / spans).round(13), return_inverse=True)
        # Every member is interpolated at every time, and an adjoint restarts at each.
        most = len(times) if self.adjoint else len(times) * _OUTPUTS_PER_STEP
        if len(clock) <= most and np.diff(clock).min() > 1e-6:
            piece = self.piece(segment, tensor)
            piece = replace(piece, times=tensor(clock), length=1.0, span=tensor(spans))
            if len(clock) > len(times):
                picks = picks.reshape(times.shape).T
                piece = replace(piece, picks=piece.times.new_tensor(picks).long())
            yield piece
            return
        for k, spans in enumerate(np.diff(times, axis=0)):
            there = level + slope * (times[k] - times[0])[:, None]
            piece = self.piece(Segment(times[k : k + 2], there, slope), tensor)
            piece = replace(piece, times=tensor([0.0, 1.0]), length=1.0, span=tensor(spans))
            yield replace(piece, starts_a_segment=k == 0)

    def through(
        self, piece: TorchPiece, y: Tensor, p: Tensor, parts: Any, *control: Any
    ) -> tuple[Tensor, int]:
        rate, u = self.field(piece)
        inputs = (u, piece.start, piece.span)
        ys, steps = self.solve(partial(on_clock, rate), y, piece.times, inputs, parts, *control)
        if piece.picks is None:
            return ys[1:], steps
        return ys.take_along_dim(piece.picks.T[1:, :, None], 0), steps
