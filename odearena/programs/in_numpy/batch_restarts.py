"""Takes a library's batch mode through a record. Exported programs hold this code.

The members are sets of parameters for one experiment, or the experiments of a Stack. With B of
them, y is (B, N), s = ∂y/∂(p / size) is (B, N, P) or None, and p is (B, P). Times and inputs have
an axis for the members only where they come from a Stack or depend on p.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment, Segment
from odearena.programs.in_numpy.restarts import Rescaling, Stretch

# From the library's solve and p, to the states and their sensitivities at all the times.
BatchTrajectory = Callable[[Function, Array], tuple[Array, Any]]


@dataclass(frozen=True, eq=False)
class Lanes:
    """A library's solves of `width` members at once, of which each thread has its own."""

    make: Callable[[], Function]
    width: int
    made: list[Function] = field(default_factory=list, init=False)

    def solves(self, count: int) -> list[Function]:
        """Gives that many solves, each of which takes any number of members."""
        while len(self.made) < count:
            self.made.append(InLanes(self.make(), self.width))
        return self.made[:count]


@dataclass(frozen=True, eq=False)
class InLanes:
    """Hands the members to a solve, `width` at a time.

    Spare lanes repeat the last member, so they fail only if it does and take no further steps.
    """

    solve: Function
    width: int

    def __call__(self, stretches: list[Stretch], y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        count = len(y)
        first_ys, first_ss = self.from_member(0, stretches, y, s, p)
        if count <= self.width:
            return first_ys[:, :count], None if s is None else first_ss[:, :count]
        # Each result is copied at once, while it is in the cache, and its memory then serves again.
        all_ys = with_room(first_ys, count)
        all_ss = None if s is None else with_room(first_ss, count)
        for first in range(self.width, count, self.width):
            ys, ss = self.from_member(first, stretches, y, s, p)
            all_ys[:, first : first + self.width] = ys
            if all_ss is not None:
                all_ss[:, first : first + self.width] = ss
        return all_ys[:, :count], None if all_ss is None else all_ss[:, :count]

    def from_member(self, first: int, stretches: list[Stretch], y: Array, s: Any, p: Array) -> Any:
        lanes: Any = slice(first, first + self.width)
        if lanes.stop > len(y):
            lanes = np.arange(first, lanes.stop).clip(max=len(y) - 1)
        in_lanes = [
            (times if times.ndim == 1 else times[:, lanes], u if u.ndim == 1 else u[lanes])
            for times, u in stretches
        ]
        return self.solve(in_lanes, y[lanes], None if s is None else s[lanes], p[lanes])


def with_room(first: Array, count: int) -> Array:
    """Widens the first lanes' result for so many members, in the order that it has in memory."""
    length, width, *rest = first.shape
    whole = np.empty_like(first, shape=(length, count + -count % width, *rest))
    whole[:, :width] = first
    return whole


def joined(parts: list[Array]) -> Array:
    """Joins arrays along the members' axis, and keeps the order that they have in memory."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class UnbrokenBatch:
    """Solves each member in one call of the library.

    Attributes:
        initial: `initial(s, t, y, u, p)` gives the start, and its slopes if it depends on p.
        is_autonomous: The rate does not use t, so each member's time can start at 0.
    """

    initial: Function
    has_fitted_start: bool
    sensitivities: bool
    is_autonomous: bool
    state_count: int
    scaling: Rescaling

    def scaling_of(self, experiment: Experiment) -> Rescaling:
        return replace(self.scaling, t0=experiment.times[0]) if self.is_autonomous else self.scaling

    def start_of(self, experiment: Experiment) -> Callable[[Array], tuple[Array, Any]]:
        """Gives the function of p that gives y and s at the start."""
        fixed: dict[int, tuple[Array, Any]] = {}  # by the number of members

        def start(p: Array) -> tuple[Array, Any]:
            if len(p) in fixed:
                return fixed[len(p)]
            y = np.zeros((len(p), self.state_count))
            s = np.zeros((*y.shape, p.shape[1])) if self.sensitivities else None
            y, slopes = self.initial(s, experiment.times[0], y, experiment.inputs[0], p)
            if self.has_fitted_start:
                return y, slopes
            return fixed.setdefault(len(p), (y, s))

        return start

    def __call__(self, experiment: Experiment) -> BatchTrajectory:
        scaling = self.scaling_of(experiment)
        stretches = [scaling.stretch(segment) for segment in experiment.segments]
        start = self.start_of(experiment)
        return lambda solve, p: solve(stretches, *start(p), p / scaling.units)


@dataclass(frozen=True, eq=False, kw_only=True)
class RestartingBatch(UnbrokenBatch):
    """Starts a new solve in each segment, after any event, and at any fitted switch."""

    jump: Function | None = None
    switches: Function | None = None

    def __call__(self, experiment: Experiment) -> BatchTrajectory:
        scaling = self.scaling_of(experiment)
        segments = [(segment, scaling.stretch(segment)) for segment in experiment.segments]
        start = self.start_of(experiment)

        def trajectory(solve: Function, p: Array) -> tuple[Array, Any]:
            y, s = start(p)
            scaled_p = p / scaling.units
            all_ys = [y[None]]
            all_ss = [] if s is None else [s[None]]
            for segment, stretch in segments:
                if self.jump:
                    y, s = self.jump(s, segment.times[0], y, segment.level, p)
                if self.switches:
                    ys, ss = self.switches(solve, scaling, segment, y, s, p)
                else:
                    ys, ss = solve([stretch], y, s, scaled_p)
                y = ys[-1]
                all_ys.append(ys[1:])
                if s is not None:
                    s = ss[-1]
                    all_ss.append(ss[1:])
            return np.concatenate(all_ys), np.concatenate(all_ss) if all_ss else None

        return trajectory


@dataclass(frozen=True, eq=False)
class BatchAcrossSwitches:
    """Solves a segment up to each member's first fitted switch, then up to its second, and so on.

    At a switch, s gains (f before − f after) ∂time/∂p. A member that has none left waits at the
    segment's end.
    """

    switch_times: Function
    count: int
    rate: Function  # has a further input for each switch, which is 1 after it

    def __call__(
        self, solve: Function, scaling: Rescaling, segment: Segment, y: Array, s: Any, p: Array
    ) -> tuple[Array, Any]:
        first_flag = segment.level.shape[-1]
        times = np.empty((len(segment.times), len(y)))
        times[:] = segment.times.reshape(len(times), -1)
        level, slope = np.zeros((2, len(y), first_flag + self.count))
        level[:, :first_flag] = segment.level
        slope[:, :first_flag] = segment.slope
        switch_times, moves = self.switch_times(s, times[0], y, level, p)
        level[:, first_flag:] = switch_times < times[0, :, None]
        is_due = (times[0, :, None] <= switch_times) & (switch_times < times[-1, :, None])
        due_counts = is_due.sum(axis=1)
        ends = np.where(is_due, switch_times, times[-1, :, None])
        order = np.argsort(ends, axis=1, kind="stable")
        ends = np.column_stack([np.sort(ends, axis=1), times[-1]])

        all_ys = np.repeat(y[None], len(times), axis=0)
        all_ss = None if s is None else np.repeat(s[None], len(times), axis=0)
        start = times[0]
        for number in range(due_counts.max() + 1):
            end = ends[:, number]
            u = level + slope * (start - times[0])[:, None]
            piece = Segment(times.clip(start, end), u, slope)
            ys, ss = solve([scaling.stretch(piece)], y, s, p / scaling.units)
            is_inside = (start < times) & (times <= end)
            all_ys[is_inside] = ys[is_inside]
            y = ys[-1]
            if all_ss is not None:
                all_ss[is_inside] = ss[is_inside]
                s = ss[-1]
            members = np.flatnonzero(number < due_counts)
            if len(members):
                switch = order[members, number]
                before = level + slope * (end - times[0])[:, None]
                level[members, first_flag + switch] = 1
                if s is not None:
                    after = level + slope * (end - times[0])[:, None]
                    rate_before = self.rate(end, y, before, p)[members]
                    kick = rate_before - self.rate(end, y, after, p)[members]
                    s[members] += kick[:, :, None] * moves[members, switch, None]
            start = end
        return all_ys, all_ss


def batch_of_dynamic(
    experiment: Experiment,
    *,
    trajectory: Callable[[Experiment], BatchTrajectory],
    places: list[int],
) -> BatchTrajectory:
    """Gives the library only those parameters, since the state depends on no others."""
    of_fewer = trajectory(experiment)

    def of_all(solve: Function, p: Array) -> tuple[Array, Array]:
        ys, ss = of_fewer(solve, p[:, places])
        by_all = np.zeros((*ys.shape, p.shape[1]))
        by_all[..., places] = ss
        return ys, by_all

    return of_all
