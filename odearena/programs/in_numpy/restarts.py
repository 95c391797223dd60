"""Takes a library with sensitivities through a record. Exported programs hold this code.

Each trajectory here takes an experiment, and gives a function of p. That gives the states y at the
experiment's times, and their sensitivities s = ∂y/∂(p / size), or None where none are wanted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment, Segment
from odearena.model.timed_switches import cut_at_switches
from odearena.programs.lazy import Lazy

Stretch = tuple[Array, Array]  # its times, and its constant inputs
Trajectory = Callable[[Array], tuple[Array, Any]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rescaling:
    """The library solves in the time (t − t0) / span, and gets p / units for p."""

    t0: Any  # one number, or one for each member of a Stack
    span: float
    units: Array
    has_inputs: bool = True  # otherwise their values are compiled in
    has_ramps: bool = False  # then the inputs are their values at the time 0, and their slopes

    def stretch(self, segment: Segment) -> Stretch:
        times, u, slope = segment
        elapsed = times - self.t0
        if self.has_ramps:
            u = np.concatenate([u - slope * elapsed[0, ..., None], slope * self.span], axis=-1)
        return elapsed / self.span, u if self.has_inputs else u[:0]


@dataclass(frozen=True, eq=False)
class WithSlopes:
    """Gives a function's values, and by the chain rule through s their slopes by p / size."""

    function: Function  # also takes the tangents of y and p, and gives its values and theirs
    sizes: Array

    @cached_property
    def tangents_of_p(self) -> Array:
        return np.diag(self.sizes)

    def __call__(self, s: Array, *arguments: Any) -> tuple[Array, Array]:
        dp = self.tangents_of_p.reshape(len(self.sizes), *[1] * (s.ndim - 2), -1)
        both = self.function(*arguments, np.moveaxis(s, -1, 0), dp)
        both = np.broadcast_to(both, (len(dp), *s.shape[:-2], both.shape[-1]))
        values, slopes = np.split(both, 2, axis=-1)
        return values[0], np.moveaxis(slopes, 0, -1)


def without_slopes(function: Function, s: None, *arguments: Any) -> tuple[Array, None]:
    return function(*arguments), None


def from_fixed_state(
    experiment: Experiment, *, solve: Lazy, y0: Array, scaling: Rescaling
) -> Trajectory:
    """Solves in one call of the library, from a state that does not depend on p."""
    stretches = [scaling.stretch(segment) for segment in experiment.segments]
    units = scaling.units
    run = partial(solve.value, stretches, y0, np.zeros((len(y0), len(units))))
    return run if (units == 1).all() else lambda p: run(p / units)


def unbroken(
    experiment: Experiment, *, solve: Lazy, initial: Function, states: int, scaling: Rescaling
) -> Trajectory:
    """Solves in one call of the library."""
    stretches = [scaling.stretch(segment) for segment in experiment.segments]
    no_slopes = np.zeros((states, len(scaling.units)))
    start = partial(initial, no_slopes, experiment.times[0], np.zeros(states), experiment.inputs[0])
    return lambda p: solve.value(stretches, *start(p), p / scaling.units)


def restarting(
    experiment: Experiment,
    *,
    solve: Lazy,
    initial: Function,
    states: int,
    scaling: Rescaling,
    jump: Function | None = None,
    switches: Function | None = None,
) -> Trajectory:
    """Starts a new solve in each segment, after any event, and at any fitted switch."""
    segments = [(segment, scaling.stretch(segment)) for segment in experiment.segments]
    no_slopes = np.zeros((states, len(scaling.units)))
    start = partial(initial, no_slopes, experiment.times[0], np.zeros(states), experiment.inputs[0])

    def trajectory(p: Array) -> tuple[Array, Any]:
        y, s = start(p)
        scaled_p = p / scaling.units
        all_ys = [y[None]]
        all_ss = [] if s is None else [s[None]]
        for segment, stretch in segments:
            if jump:
                y, s = jump(s, segment.times[0], y, segment.level, p)
            if switches:
                ys, ss = switches(solve.value, scaling, segment, y, s, p)
            else:
                ys, ss = solve.value([stretch], y, s, scaled_p)
            y = ys[-1]
            all_ys.append(ys[1:])
            if s is not None:
                s = ss[-1]
                all_ss.append(ss[1:])
        return np.concatenate(all_ys), np.concatenate(all_ss) if all_ss else None

    return trajectory


@dataclass(frozen=True, eq=False)
class AcrossSwitches:
    """Solves a segment up to each fitted switch, where s gains (f before − f after) ∂time/∂p."""

    switch_times: Function
    count: int
    rate: Function  # has a further input for each switch, which is 1 after it

    def __call__(
        self, solve: Function, scaling: Rescaling, segment: Segment, y: Array, s: Any, p: Array
    ) -> tuple[Array, Any]:
        level = np.append(segment.level, np.zeros(self.count))
        times, moves = self.switch_times(s, segment.times[0], y, level, p)
        all_ys = [y]
        all_ss = [s]
        for piece, kept, switch, after in cut_at_switches(segment, times):
            if piece.times[-1] - piece.times[0] > 1e-13 * scaling.span:
                ys, ss = solve([scaling.stretch(piece)], y, s, p / scaling.units)
                y = ys[-1]
                all_ys.extend(ys[1 : 1 + kept])
                if s is not None:
                    s = ss[-1]
                    all_ss.extend(ss[1 : 1 + kept])
            else:  # it leaves no room for a step
                all_ys.extend([y] * kept)
                all_ss.extend([s] * kept)
            if s is not None and switch is not None:
                before = after.copy()
                before[len(segment.level) + switch] = 0
                t = times[switch]
                kick = self.rate(t, y, before, p) - self.rate(t, y, after, p)
                s = s + np.outer(kick, moves[switch])
        return np.array(all_ys), None if s is None else np.array(all_ss)


def of_dynamic(
    experiment: Experiment, *, trajectory: Callable[[Experiment], Trajectory], places: list[int]
) -> Trajectory:
    """Gives the library only those parameters, since the state depends on no others."""
    solve = trajectory(experiment)

    def of_all(p: Array) -> tuple[Array, Array]:
        ys, ss = solve(p[places])
        by_all = np.zeros((*ys.shape, len(p)))
        by_all[..., places] = ss
        return ys, by_all

    return of_all


def once(solve: Lazy) -> Function:
    """For a library that cannot resume, where the start and the inputs are compiled in."""
    run = solve.value
    return lambda stretches, y, s, p: run(stretches[0][0], p)


def chained(solve: Lazy, sensitivities: bool) -> Function:
    """For a library that cannot resume. Its parameters are p, the first state and the inputs.

    If A is a stretch's sensitivity to p and B that to its first state, the whole solve's is
    A + B s, where s is that at the restart.
    """
    run = solve.value

    def in_turn(stretches: list[Stretch], y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        ys = [y]
        ss = [s]
        of_p = slice(len(p))
        of_y = slice(len(p), len(p) + len(y))
        extended = np.concatenate([p, y, stretches[0][1]])
        # Filling these in place is quicker than joining them anew for each stretch.
        start = extended[of_y]
        inputs = extended[of_y.stop :]
        for times, u in stretches:
            start[:] = ys[-1]
            inputs[:] = u
            states, slopes = run(times, extended)
            if len(times) == 2:  # as after each row of a stepped input, where this is quicker
                ys.append(states[1])
                if sensitivities:
                    ss.append(slopes[1, :, of_p] + slopes[1, :, of_y].dot(ss[-1]))
            else:
                ys.extend(states[1:])
                if sensitivities:
                    ss.extend(slopes[1:, :, of_p] + slopes[1:, :, of_y] @ ss[-1])
        return np.array(ys), np.array(ss) if sensitivities else None

    return in_turn
