"""The first solve: steps the state and one tangent through an experiment, a window at a time.

The tangent is the state's derivative along one direction among the parameters. It is there for
error control, since a state can be at rest while its sensitivities move. The unknown z is the state
followed by the tangent.
"""

import uuid
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Mask
from odearena.model.experiment import Experiment
from odearena.model.features import shortest
from odearena.reference.compiled import Stepper
from odearena.reference.equations import StepEquations
from odearena.reference.linearised import Point
from odearena.reference.matrices import DENSE_UP_TO
from odearena.reference.newton import Collocation, Window, count_leading
from odearena.reference.pulses import MOST_CELLS, Pulses
from odearena.reference.radau import NODES, SLOPES, STAGES, basis, tail
from odearena.reference.switches import STICKS, Switches, at_origin, saltation
from odearena.reference.time_limit import Tick
from odearena.reference.trajectory import (
    EventJump,
    SwitchJump,
    Trajectory,
    TrajectoryBuilder,
    Trunk,
    epoch_of,
)

_NUMBERS_IN_A_WINDOW = 400_000  # in the rate's nodes and the Newton matrices
_LEAST_COMPILED = 16  # steps, which cost about as much as a window does in Python
_PATIENCE = 3000  # windows, which must add a thousandth to the time that has been covered
_STEPS_AS_A_WINDOW = 64  # for that, since a wide window takes longer
_HOPELESS = 1e60  # a tangent's size over the state's
_TOO_FAST = (
    "the rate changes faster than floating point can follow; write a jump with where or sign"
)


@dataclass(frozen=True)
class Accuracy:
    """What a solve must keep to."""

    tol: float
    thresholds: Array  # for the state and the tangent: below these, the error counts absolutely
    max_steps: float


class Start(NamedTuple):
    """A point inside an experiment, from which the rest of it is solved."""

    t: float  # from the epoch
    y: Array


class Integration:
    """One solve of one experiment. It holds the time and the unknowns that it has reached."""

    def __init__(
        self,
        equations: StepEquations,
        experiment: Experiment,
        p: Array,
        direction: Array,
        accuracy: Accuracy,
    ) -> None:
        self._equations = equations
        self._experiment = experiment
        self.accuracy = accuracy
        self._p = p
        self._direction = direction
        self._n = equations.states

        self._epoch = epoch_of(experiment)
        self._edges = experiment.times[experiment.edges] - self._epoch  # of the segments
        self._event_times = self._edges[:-1][_has_event(experiment)]
        # No window goes past these. A trunk ends where the experiment proper begins.
        self._halts = np.union1d(self._event_times, experiment.start - self._epoch)
        self._span = float(self._edges[-1] - self._edges[0])
        self._least_step = 1e-60 * self._span  # at a singular start
        self._least_near_feature = 1e-14 * self._span  # beside a pole or a switch
        self._negligible = accuracy.tol * accuracy.thresholds[: self._n]

        self._collocation = Collocation(equations, p, direction)
        self._switches = Switches(equations, p, self._negligible, self._least_near_feature)
        self._pulses = Pulses(equations, p, self._negligible)
        self._builder = TrajectoryBuilder(self._n)

        # A window's width is its number of steps.
        self._widest = 1
        if self._n <= DENSE_UP_TO:
            per_stage = equations.rate.numbers_per_point + equations.features.count + self._n**2
            self._widest = max(_NUMBERS_IN_A_WINDOW // (STAGES * per_stage), 1)
        self._width = min(4, self._widest)
        limits = (self._least_step, self._span / 4)
        self._stepper = Stepper.of(
            equations, p, direction, accuracy.tol, accuracy.thresholds, limits
        )
        self._needs_care = False  # the next window, since the machine code has given up
        per_step = STAGES * (self._n + equations.features.count + equations.surfaces.size)
        self._widest_compiled = max(_NUMBERS_IN_A_WINDOW // per_step, 1)
        self._compiled_width = min(4 * _LEAST_COMPILED, self._widest_compiled)
        self._h = self._span / 8
        self._t = float(self._edges[0])
        self._last_restart = self._t  # the start, or the latest edge or switch
        self._stops = np.empty(0)  # that the next steps must end at, to see a feature
        self._flow = np.zeros(self._n)  # dy/dt at the end of the last step
        self._flips = 0  # of the modes, since the last step
        self._before_edge: Point | None = None  # if the last step has ended a segment
        self._trunk: Trunk | None = None
        self._z = np.zeros(2 * self._n)
        self._modes = np.zeros(equations.surfaces.size)

    def trajectory(self, tick: Tick, start: Start | None = None) -> Trajectory:
        """Solves the experiment from its beginning or its trunk, or else only from `start` on."""
        with np.errstate(all="ignore"):
            if not self._trunk:
                self._initial = self._begin()
            if start:
                self._go_to(start)
            self._run(self._edges[-1], tick)
            return self._builder.trajectory(
                self._experiment,
                self._p,
                self._direction,
                self._initial,
                self._negligible,
                self.accuracy.tol,
                self._trunk,
            )

    def trunk(self, accuracy: Accuracy, tick: Tick) -> "Integration":
        """Returns a like solve that has got to where the experiment proper begins."""
        trunk = Integration(self._equations, self._experiment, self._p, self._direction, accuracy)
        with np.errstate(all="ignore"):
            trunk._initial = trunk._begin()
            trunk._run(self._experiment.start - self._epoch, tick)
        trunk._trunk = Trunk(uuid.uuid4().bytes, trunk._builder.step_count)
        return trunk

    def is_like(self, other: "Integration") -> bool:
        """Tells whether the two have the same parameters and the same tolerance."""
        return (
            self.accuracy.tol == other.accuracy.tol
            and np.array_equal(self._p, other._p)
            and np.array_equal(self._direction, other._direction)
        )

    def branch_from(self, trunk: "Integration") -> None:
        """Takes over the steps of a trunk, which stays as it is for other experiments."""
        self._trunk = trunk._trunk
        self._initial = trunk._initial
        self._builder = trunk._builder.copy()
        self._t = trunk._t
        self._z = trunk._z
        self._modes = trunk._modes
        self._flow = trunk._flow
        self._last_restart = trunk._last_restart
        self._before_edge = trunk._before_edge

    def _run(self, end: float, tick: Tick) -> None:
        reached: deque[float] = deque(maxlen=_PATIENCE)
        while self._t < end:
            tick((self._t - self._edges[0]) / self._span)
            if self._before_edge:
                self._enter_segment(self._before_edge)
            steps_before = self._builder.step_count
            self._advance()
            steps = self._builder.step_count - steps_before
            reached.extend([self._t] * min(1 + steps // _STEPS_AS_A_WINDOW, _PATIENCE // 10))
            covered_lately = self._t - reached[0]
            covered = self._t - self._edges[0]
            if len(reached) == _PATIENCE and covered_lately < 1e-3 * covered:
                raise self._failure(
                    "the steps have become too short to get on; does it chatter on a switch "
                    "or at a point where the rate is not smooth?"
                )

    def _begin(self) -> EventJump:
        """Sets z and the modes at the start, and returns the initial state as a jump from zero."""
        equations = self._equations
        experiment = self._experiment
        zero = np.zeros((1, self._n))
        at = (experiment.times[:1], zero, experiment.inputs[:1], self._p)
        initial = EventJump(equations.initial, at)
        self._z = self._z_after(initial, zero)
        self._builder.begin(self._z)
        if self._span:
            self._apply_events(0)
            # The modes are those of just before, so that a delay of 0 is crossed like any other.
            just_before = -4 * np.spacing(np.abs(experiment.times).max(keepdims=True))
            _, y, u, p = self._here()
            (self._modes,) = equations.modes_at((just_before, y, u, p))
            self._builder.begin_after_events(self._z)
        return initial

    def _go_to(self, start: Start) -> None:
        self._t = start.t
        self._last_restart = start.t
        self._z = np.append(start.y, np.zeros(self._n))
        (self._modes,) = self._equations.modes_at(self._here())

    def _advance(self) -> None:
        """Solves a window of steps, and keeps those up to the first that will not do."""
        stepper = None if self._needs_care else self._stepper
        self._needs_care = False
        window = self._compiled_steps(stepper) if stepper else self._careful_steps()
        solved = len(window)
        count_before = self._builder.step_count
        if len(window):
            window, argument_ranges = self._before_hidden_features(window)
        if len(window) and len(self._modes):
            self._keep_until_a_switch(window, argument_ranges)
        elif len(window):
            self._keep(window, argument_ranges)
        if stepper:
            kept = self._builder.step_count - count_before
            self._needs_care &= kept == solved
            if kept < solved or solved == self._compiled_width:
                self._compiled_width = min(2 * kept + _LEAST_COMPILED, self._widest_compiled)
        self._require_hope()

    def _compiled_steps(self, stepper: Stepper) -> Window:
        """Returns the accurate steps that the machine code can take from here."""
        width = self._compiled_width
        marks = self._marks(width)
        taken = stepper.take(marks, self._u(marks[:-1]), self._z, self._h, width)
        self._h = taken.next_h
        self._needs_care = taken.is_stuck
        return taken.window

    def _careful_steps(self) -> Window:
        """Returns the accurate steps of a window that NumPy solves, whatever is in their way."""
        starts, ends = self._planned_steps()
        accuracy = self.accuracy
        solved = self._collocation.solve(
            starts, ends, self._u(starts), self._z, accuracy.tol, accuracy.thresholds
        )
        if not len(solved):
            self._shorten(ends[0] - starts[0], 0.25)
            return solved
        return self._within_tolerance(solved, len(starts))

    def _require_hope(self) -> None:
        """Gives up on a solve whose tangent has exploded, or that has taken too many steps."""
        largest_state, largest_tangent = self._builder.peaks.reshape(2, -1).max(axis=1)
        if largest_tangent > _HOPELESS * largest_state > 0:
            raise self._failure(
                f"a small change of the parameters has grown {_HOPELESS:.0e}-fold, so the model is "
                "chaotic or unstable; shorten the record with [data] window"
            )
        steps = self._builder.step_count
        if steps > self.accuracy.max_steps:
            raise self._failure(
                f"{steps:,} steps did not reach t = {self._experiment.times[-1]:.6g}; "
                "is the model very fast, or does it chatter?"
            )

    def _marks(self, most: int) -> Array:
        """Returns the present time, and the next at which a step must end, up to any halt."""
        t = self._t

        def upcoming(times: Array) -> Array:
            return times[times.searchsorted(t, side="right") :][:most]

        marks = upcoming(self._edges)
        if len(stops := upcoming(self._stops)):
            marks = np.union1d(marks, stops)[:most]
        if len(halts := upcoming(self._halts)):
            marks = marks[marks <= halts[0]]
        return np.concatenate([[t], marks])

    def _planned_steps(self) -> tuple[Array, Array]:
        """Returns the starts and ends of the next window.

        Each interval between the marks is divided into even steps of at most h.
        """
        t = self._t
        width = self._width
        marks = self._marks(width)
        lengths = np.diff(marks)
        longest_steps = np.maximum(self._h, shortest(marks[:-1], self._least_step))
        parts = np.ceil(lengths / longest_steps * (1 - 1e-9))  # rounding must not add a step
        taken = np.minimum(parts, width).astype(int)
        # For each step, these are its interval and its number within that, counted from 1.
        interval = np.repeat(np.arange(len(lengths)), taken)[:width]
        number = np.arange(1, len(interval) + 1) - (np.cumsum(taken) - taken)[interval]
        within = marks[interval] + lengths[interval] * (number / parts[interval])
        ends = np.where(number == parts[interval], marks[interval + 1], within)
        return np.append(t, ends[:-1]), ends

    def _u(self, origins: Array) -> Array:
        """Returns u for steps that begin at these times, with the present modes."""
        experiment = self._experiment
        segment = np.searchsorted(self._edges[:-1], origins, side="right") - 1
        slopes = experiment.slopes[segment]
        levels = experiment.levels[segment] + slopes * (origins - self._edges[segment])[:, None]
        return self._equations.u_of_steps(levels, slopes, self._epoch, origins, self._modes)

    def _here(self) -> Point:
        return at_origin(self._z[: self._n], self._u(np.array([self._t]))[0], self._p)

    def _within_tolerance(self, window: Window, planned: int) -> Window:
        """Returns the leading steps that are accurate, and sizes the next window to suit."""
        h = window.lengths
        tails = tail(window.stages)
        allowed = self._allowed_errors(window)
        errors = (tails / allowed).max(axis=1)
        # A step that cannot be shortened is the last that floating point resolves of a singularity
        # or a fast transient. It is excused just after a restart, or if its error is slight.
        is_shortest = h <= 2 * shortest(window.starts, self._least_step)
        follows_restart = self._since_restart(window) <= 100 * h
        is_slight = (tails <= allowed + 1e-7 * self._builder.peaks).all(axis=1)
        is_excused = is_shortest & (follows_restart | is_slight)
        accepted = count_leading((errors <= 1) | is_excused)
        # The tail is proportional to h ** STAGES.
        growth = np.clip(0.85 * errors ** (-1 / STAGES), 0.1, 8)
        if accepted:
            self._size_next_window(h, growth, accepted, planned)
        else:
            self._shorten(h[0], growth[0])
        return window[:accepted]

    def _size_next_window(self, h: Array, growth: Array, accepted: int, planned: int) -> None:
        """Chooses the step and the width. `growth` is the factor that each step's error allows."""
        # A step that something else cut short says little about a longer one.
        was_cut_short = h < 0.7 * self._h
        wanted = h * growth
        wanted = np.where((growth > 1.5) & was_cut_short, np.maximum(wanted, self._h), wanted)
        longest = self._span / 4
        next_h = min(wanted[accepted // 2 : accepted + 1].min(), longest)
        # While the step still grows fast, a wide window would take many steps that are too short.
        is_steady = next_h < 1.5 * self._h or was_cut_short[accepted - 1] or next_h == longest
        if accepted < planned and accepted > 1:
            self._width = max(accepted, (self._width + 1) // 2)
        elif accepted < planned:
            self._width = max(self._width // 4, 1)
        elif accepted == self._width:
            self._width = min(2 * accepted, self._widest) if is_steady else max(accepted // 2, 1)
        self._h = next_h

    def _since_restart(self, window: Window) -> Array:
        """Returns the time from the latest edge or switch to the start of each step."""
        edges = self._edges[self._edges.searchsorted(window.starts, side="right") - 1]
        return np.asarray(window.starts - np.maximum(edges, self._last_restart))

    def _allowed_errors(self, window: Window) -> Array:
        return self.accuracy.tol * (window.sizes + self.accuracy.thresholds) + window.noise

    def _shorten(self, h: float, factor: float) -> None:
        """Prepares another try after a first step of length h has failed, or else gives up."""
        if h > 2 * shortest(self._t, self._least_step):
            self._h = h * factor
            self._width = max(self._width // 2, 1)
        elif not self._snap_to_zero():
            raise self._failure(self._diagnosis())

    def _snap_to_zero(self) -> bool:
        """Sets the unknowns that have all but vanished to 0, and tells whether a state had.

        A state can reach zero in finite time, as a tank does, and no step gets there.
        """
        has_vanished = (self._z != 0) & (np.abs(self._z) < 1e-12 * self._builder.peaks)
        if not has_vanished[: self._n].any():
            return False
        self._z = np.where(has_vanished, 0.0, self._z)
        is_off_surface = self._equations.surfaces.values(*self._here())[0] != 0
        self._modes = self._modes * is_off_surface
        return True

    def _before_hidden_features(self, window: Window) -> tuple[Window, Array]:
        """Returns the steps before the first that may hide a pulse, and their argument ranges.

        It sets stops, so that the next window looks at the rest more closely.
        """
        if not self._equations.features.count:
            return window, np.zeros(len(window))
        pulses = self._pulses
        h = window.lengths
        usual_rates = self._builder.peaks[: self._n] / self._span
        ranges = pulses.argument_ranges(window, window.starts, window.ends)
        is_near_a_pole = (ranges[:, 0] > 1).any()
        # The first window may hold all that is known of the states' sizes.
        rates_so_far = np.maximum(usual_rates, np.abs(window.z[:, : self._n]).max(0) / self._span)
        if is_near_a_pole and pulses.pass_removable_zeros(window, rates_so_far):
            ranges = pulses.argument_ranges(window, window.starts, window.ends)

        # No step is short enough for a pole, so one that cannot be shortened may pass over it.
        is_shortest = h <= shortest(window.starts, self._least_near_feature)
        passes_pole = (ranges > 1).any(axis=1) & is_shortest
        for step in np.flatnonzero(passes_pole):
            passes_pole[step] = ranges[step, 0] > 1 or pulses.is_at_a_pole(window[step : step + 1])
        count = count_leading((ranges <= 1).all(axis=1) | passes_pole)

        is_past_restart = self._since_restart(window) > 100 * self._least_near_feature
        for step in np.flatnonzero((passes_pole & is_past_restart)[:count]):
            # Nothing would carry the sensitivities across a jump that is written without a switch.
            if pulses.rate_jumps(window[step : step + 1], usual_rates):
                self._t = window.starts[step]
                raise self._failure(_TOO_FAST)
        if not count and h[0] <= shortest(self._t, self._least_step):
            raise self._failure(_TOO_FAST)

        if count < len(window):
            self._stops = pulses.stops(window[count:], self._least_step, self._least_near_feature)
            self._width = min(max(len(self._stops), self._width), 4 * MOST_CELLS, self._widest)
        is_noisy = pulses.may_be_noisy(window)
        window.noise[is_noisy, self._n :] += 1e-6 * window.sizes[is_noisy, self._n :]
        return window[:count], ranges[:count].max(axis=1)

    def _keep_until_a_switch(self, window: Window, argument_ranges: Array) -> None:
        """Keeps the window as far as its modes hold, and crosses the switch that ends them."""
        window = self._before_surfaces_jump(window)
        change = self._switches.first_change(window, self._modes)
        if change is None:
            self._keep(window, argument_ranges[: len(window)])
            return
        step = int(np.searchsorted(window.starts, change.time, side="right")) - 1
        start = window.starts[step]
        h = window.ends[step] - start
        kept = _cut_at(window[: np.searchsorted(window.starts, change.time)], change.time)
        self._width = min(self._width, 2 * len(kept) + 2)

        # The part of the step beyond the switch may dwarf the rest, and so may its error.
        is_coarse = False
        if len(kept) > step:
            errors = tail(window.stages[step]) + window.noise[step]
            is_coarse = bool((errors > 10 * self._allowed_errors(kept)[-1]).any())
        can_be_shortened = h > shortest(change.time, self._least_near_feature)
        if (change.is_uncertain or is_coarse) and can_be_shortened:
            self._h = min(max(2 * (change.time - start), h / 1000), h / 4)
            if step:
                self._keep(window[:step], argument_ranges[:step])
            return

        if len(kept):
            self._keep(kept, argument_ranges[: len(kept)])
            if change.time in self._edges:
                return  # the switch will be found again with the next segment's inputs
        self._cross(change.modes)

    def _before_surfaces_jump(self, window: Window) -> Window:
        """Ends the window at an edge where a surface jumps with an input, which is no crossing."""
        at_starts = (0 * window.starts, window.z[:, : self._n], window.u, self._p)
        sides = np.sign(self._equations.surfaces.values(*at_starts))
        has_same_sides = (sides == self._modes).all(axis=1)
        starts_at_edge = np.isin(window.starts, self._edges)
        count = 1 + count_leading((has_same_sides | ~starts_at_edge)[1:])
        if count == len(window):
            return window
        self._width = min(self._width, 2 * count + 2)
        return window[:count]

    def _cross(self, modes: Array) -> None:
        """Changes to these modes at the present time, and carries the tangent across."""
        equations = self._equations
        self._flips += 1
        if self._flips > 10 + 2 * len(modes):
            if not self._snap_to_zero():
                raise self._failure(STICKS)
            return
        at = self._here()
        _, (y,), (u,), _ = at
        crossing, u_after = self._switches.crossing(y, u, self._flow, modes)
        self._modes = u_after[equations.modes]
        self._last_restart = self._t
        self._pulses.forget_zeros()
        try:
            gains = saltation(equations, crossing, y, self._p)
        except NoReferenceError as error:
            raise self._failure(str(error)) from None
        if gains.any():
            self._builder.add_jump(SwitchJump(equations.surfaces, at, crossing, gains))
            y, tangent = self._z.reshape(2, 1, -1)
            surfaces = equations.surfaces.with_tangent(*at, tangent, self._direction)
            _, surface_tangents = surfaces.reshape(2, -1)
            self._z = np.append(y, tangent + surface_tangents[crossing.surfaces] @ gains)

    def _keep(self, window: Window, argument_ranges: Array) -> None:
        """Adds the steps to the trajectory, and moves to their end."""
        self._builder.add_steps(window, argument_ranges)
        self._t = float(window.ends[-1])
        self._z = window.z[-1] + window.stages[-1, -1]
        self._flips = 0
        h = window.ends[-1] - window.starts[-1]
        self._flow = SLOPES[-1] @ window.stages[-1, :, : self._n] / h

        segment = int(np.searchsorted(self._edges, self._t, side="right")) - 1
        edge = self._edges[segment]
        if edge >= window.starts[0]:
            self._last_restart = max(self._last_restart, edge)
        if edge == self._t and self._t < self._edges[-1]:  # a new segment begins here
            u = self._equations.with_origin(window.u[-1], self._t)
            self._before_edge = at_origin(self._z[: self._n], u, self._p)

    def _enter_segment(self, before: Point) -> None:
        """Passes from the end of a segment, where it has been `before`, to the next one's start."""
        self._before_edge = None
        self._apply_events(int(np.searchsorted(self._edges, self._t)))
        self._pulses.forget_zeros()
        if len(self._modes):
            self._modes = self._switches.u_after(before, self._here())[self._equations.modes]

    def _apply_events(self, segment: int) -> None:
        """Applies any events at the present time, which is the start of that segment."""
        events = self._equations.events
        if events and self._t in self._event_times:
            y, tangent = self._z.reshape(2, 1, -1)
            at = (np.array([self._epoch + self._t]), y, self._experiment.levels[[segment]], self._p)
            event = EventJump(events, at)
            self._builder.add_jump(event)
            self._z = self._z_after(event, tangent)

    def _z_after(self, event: EventJump, tangent: Array) -> Array:
        z: Array = event.function.with_tangent(*event.at, tangent, self._direction)[0]
        if not np.isfinite(z).all():
            raise self._failure(f"the value of {self._first_not_finite(z)} is not finite there")
        return z

    def _diagnosis(self) -> str:
        """Says why not even the shortest step can be taken from here."""
        n = self._n
        z = self._z
        names = self._equations.model.states
        t, y, u, p = self._here()
        just_after = (t + shortest(self._t, self._least_step), y, u, p)
        rate = self._equations.rate.with_tangent(*just_after, z[None, n:], self._direction)[0]
        if self._t == self._last_restart and not np.isfinite(rate).all():
            return f"the rate of {self._first_not_finite(rate)} is not finite there"

        end = f"before the last reading at t = {self._experiment.times[-1]:.6g}"
        fastest = int(np.argmax(np.nan_to_num(np.abs(rate[:n]), nan=np.inf)))
        size = abs(z[fastest])
        is_below_peak = size < self._builder.peaks[fastest]
        has_grown = size > 1e3 * self._builder.first_sizes[fastest]
        is_moderate = abs(rate[fastest]) * self._span < 1e6 * size < 1e250
        if has_grown and not is_below_peak and not is_moderate:
            return f"{names[fastest]} grows without bound (it has reached {z[fastest]:.3g}), {end}"
        shown = zip(names[:6], z, strict=False)
        state = ", ".join(f"{name} = {value:.3g}" for name, value in shown)
        return f"the rate is singular or undefined just past {state}, {end}"

    def _first_not_finite(self, values: Array) -> str:
        """Names the first unknown whose value is not finite."""
        unknown = int(np.argmin(np.isfinite(values)))
        name = self._equations.model.states[unknown % self._n]
        return name if unknown < self._n else f"the sensitivity of {name}"

    def _failure(self, cause: str) -> NoReferenceError:
        t = self._epoch + self._t
        warp = self._equations.warp
        if warp and self._span:
            if warp.is_between_equal_times(self._experiment, t):
                cause = "the rate is singular at two times that are equal; guess them apart"
            (t,) = warp.plain_times(self._experiment, np.array([t]))
        return NoReferenceError(f"the solution fails at t = {t:.6g}: {cause}")


def _has_event(experiment: Experiment) -> Mask:
    """Tells for each segment whether an event happens at its start."""
    return np.asarray(experiment.levels[:, list(experiment.impulses)].any(axis=1))


def _cut_at(window: Window, end: float) -> Window:
    """Returns a copy whose last step ends at that time, with stages from its own polynomial."""
    if not len(window):
        return window
    share = (end - window.starts[-1]) / (window.ends[-1] - window.starts[-1])
    cut = window.copy()
    cut.stages[-1] = basis(share * NODES) @ window.stages[-1]
    cut.ends[-1] = end
    cut.noise[-1] *= share
    return cut
