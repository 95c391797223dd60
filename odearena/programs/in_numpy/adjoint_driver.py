"""Takes a library with an adjoint through a record and back. Exported programs hold this code.

The library solves one piece of the record at a time, in a time that starts at 0. On the way
back, λ is the loss's derivative by the state, which each piece hands on to the one before it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment, Segment
from odearena.model.timed_switches import cut_at_switches
from odearena.programs.in_numpy.adjoint_losses import AnyLoss, LossOfStates
from odearena.programs.lazy import Lazy

# The library differentiates by all that it is given, under error control. A value that is given in
# this unit has a derivative too small to cost a step, and a power of two rounds nothing.
UNIT_OF_CONSTANTS = 2.0**-100


class Slopes(NamedTuple):
    """The derivatives of the loss that each step of the way back reads or adds to.

    Attributes:
        by_states: That by the state at each time of the experiment, (T, N).
        by_p: The share of the gradient that comes from the start, the events and the switches.
        by_arguments: The library's gradient for each piece.
    """

    by_states: Array
    by_p: Array
    by_arguments: list[Array]


# Takes λ after a step to λ before it.
Backwards = Callable[[Array, Slopes], Array]


@dataclass(frozen=True, eq=False)
class Pullback:
    """A function of t, y, u and p, with its derivative in reverse mode.

    Attributes:
        function: Gives its values.
        shares: Also takes a cotangent of the values, and gives the terms of those of y and p.
        places: The place of each term in a vector of y and then p.
    """

    function: Function
    shares: Function
    places: Indices

    def backwards(self, at: tuple[Any, ...], cotangent: Array, slopes: Slopes) -> Array:
        """Adds p's cotangent to the gradient, and gives that of y."""
        count = len(at[1])
        gradient = slopes.by_p
        both: Any = np.bincount(self.places, self.shares(*at, cotangent), count + len(gradient))
        gradient += both[count:]
        by_y: Array = both[:count]
        return by_y


class Stretch(NamedTuple):
    """A piece of the record as the library gets it.

    Attributes:
        times: Its times after the first, which is 0.
        constants: Its length, and its start and inputs as far as the rate uses them.
        readings: Their places among the experiment's times. The last has none if it is that of a
            fitted switch.
    """

    times: Array
    constants: Array
    readings: slice


@dataclass(eq=False, kw_only=True)
class AdjointDriver:
    """Solves one experiment, and its adjoint. The library compiles at the first solve.

    Attributes:
        solve: The library's solve, as `adjoint_solver` describes it.
        initial: Gives the first state, or is that state if it is compiled in.
        in_rate: The places of the parameters that the rate uses.
        units: Their sizes, by which the library gets them divided.
        constants: The places of those that the library gets, among a piece's length, its start,
            its inputs at the start, and their rises.
        state_scale: The size of a state below which the tolerance is absolute.
        duration: How long each piece lasts in the library's time.
    """

    solve: Lazy
    initial: Pullback | Array
    jump: Pullback | None = None
    switches: Function | None = None  # a FittedSwitches
    loss: AnyLoss | LossOfStates
    in_rate: Indices | slice
    units: Array
    constants: Indices
    state_count: int
    state_scale: float
    duration: float
    experiment: Experiment
    steps: int = field(default=0, init=False)

    @cached_property
    def segments(self) -> list[tuple[Segment, int]]:
        """Each segment, with the place of its second time among the experiment's."""
        firsts = (self.experiment.edges[:-1] + 1).tolist()
        return list(zip(self.experiment.segments, firsts, strict=True))

    @cached_property
    def stretches(self) -> list[Stretch]:
        """A stretch for each segment, unless there are fitted switches."""
        return [self.stretch(part, first, len(part.times) - 1) for part, first in self.segments]

    def stretch(self, piece: Segment, first: int, count: int) -> Stretch:
        times, level, slope = piece
        span = (times[-1] - times[0]) / self.duration
        constants = np.concatenate([[span, times[0]], level, slope * span])[self.constants]
        scaled_times = (times[1:] - times[0]) / span
        return Stretch(scaled_times, constants / UNIT_OF_CONSTANTS, slice(first, first + count))

    def states(self, p: Array, tape: list[Backwards] | None = None) -> Array:
        """Gives the states at the experiment's times. The tape gains each step's way back."""
        scaled_p = p[self.in_rate] / self.units
        ys = np.empty((len(self.experiment.times), self.state_count))
        if isinstance(self.initial, np.ndarray):  # then the record is one piece
            ys[0] = self.initial
            ys[1:] = self.advance(self.stretches[0], scaled_p, scaled_p[:0], tape)
            return ys
        at = (self.experiment.times[0], np.zeros(self.state_count), self.experiment.inputs[0], p)
        ys[0] = y = self.initial.function(*at)
        if tape is not None:
            tape.append(partial(back_to_start, self.initial, at))
        for number, (segment, first) in enumerate(self.segments):
            if self.jump:
                at = (segment.times[0], y, segment.level, p)
                y = self.jump.function(*at)
                if tape is not None:
                    tape.append(partial(self.jump.backwards, at))
            if self.switches:
                y = self.switches(self, segment, first, y, p, ys, tape)
            else:
                stretch = self.stretches[number]
                ys[stretch.readings] = states = self.advance(stretch, scaled_p, y, tape)
                y = states[-1]
        return ys

    def advance(
        self, stretch: Stretch, scaled_p: Array, y: Array, tape: list[Backwards] | None
    ) -> Any:
        """Solves a stretch from y, which is empty if the first state is compiled in."""
        arguments = np.concatenate([scaled_p, y, stretch.constants])
        states, adjoint = self.solve.value(stretch.times, arguments, tape is not None)
        if tape is not None:
            of_y = slice(len(scaled_p), len(scaled_p) + len(y))
            tape.append(partial(back_through, stretch, adjoint, of_y))
        return states

    def place(self, readings: Array, weights: Array) -> Any:
        return self.loss.place(self.experiment, readings, weights)

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        tape: list[Backwards] = []
        ys = self.states(p, tape)
        loss, by_states, direct = self.loss(ys, p, data)
        largest = self.loss.size_of_slopes(by_states, ys)
        if not 0 < largest < np.inf:  # the gradient then has no share of the solve, or is NaN
            return loss, direct + np.full(len(p), largest)
        # λ has the tolerances of the state, so it is given the state's size.
        factor = self.state_scale / largest
        slopes = Slopes(factor * by_states, np.zeros(len(p)), [])
        after = np.zeros(self.state_count)
        for backwards in reversed(tape):
            after = backwards(after, slopes)
        by_arguments = reduce(np.add, slopes.by_arguments)
        gradient = slopes.by_p
        gradient[self.in_rate] += by_arguments[: len(self.units)] / self.units
        return loss, direct + gradient / factor


def back_through(
    stretch: Stretch, adjoint: Function, of_y: slice, after: Array, slopes: Slopes
) -> Array:
    cotangents = slopes.by_states[stretch.readings]
    if len(cotangents) == len(stretch.times):
        cotangents[-1] += after
    else:
        cotangents = np.vstack([cotangents, after])
    by_arguments: Array = adjoint(cotangents)
    slopes.by_arguments.append(by_arguments)
    return by_arguments[of_y]


def back_to_start(initial: Pullback, at: tuple[Any, ...], after: Array, slopes: Slopes) -> Array:
    return initial.backwards(at, after + slopes.by_states[0], slopes)


@dataclass(frozen=True, eq=False)
class FittedSwitches:
    """At a fitted switch, the loss's derivative by its time is λ · (f before − f after)."""

    times: Pullback
    count: int
    rate: Function  # has a further input for each switch, which is 1 after it

    def __call__(
        self,
        driver: AdjointDriver,
        segment: Segment,
        first: int,
        y: Array,
        p: Array,
        ys: Array,
        tape: list[Backwards] | None,
    ) -> Array:
        """Solves a segment piece by piece into `ys`, and gives its last state."""
        scaled_p = p[driver.in_rate] / driver.units
        at = (segment.times[0], y, np.append(segment.level, np.zeros(self.count)), p)
        times = self.times.function(*at)
        for piece, kept, switch, inputs_after in cut_at_switches(segment, times):
            if len(piece.times) > 1:  # which it is not between two switches at one time
                stretch = driver.stretch(piece, first, kept)
                states = driver.advance(stretch, scaled_p, y, tape)
                ys[stretch.readings] = states[:kept]
                y = states[-1]
                first += kept
            if tape is not None and switch is not None:
                inputs_before = inputs_after.copy()
                inputs_before[len(segment.level) + switch] = 0
                t = times[switch]
                kick = self.rate(t, y, inputs_before, p) - self.rate(t, y, inputs_after, p)
                tape.append(partial(self.backwards, at, switch, kick))
        return y

    def backwards(self, at: Any, switch: int, kick: Array, after: Array, slopes: Slopes) -> Array:
        by_times = np.zeros(self.count)
        by_times[switch] = after @ kick
        self.times.backwards(at, by_times, slopes)
        return after
