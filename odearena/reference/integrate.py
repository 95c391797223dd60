"""The first solve: steps the state and one tangent through an experiment, a window at a time.

The tangent is the state's derivative along one direction among the parameters. It is there for
error control, since a state can be at rest while its sensitivities move.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Mask
from odearena.model.experiment import Experiment
from odearena.model.features import shortest
from odearena.reference.equations import Equations
from odearena.reference.linearised import Point
from odearena.reference.newton import DENSE_UP_TO, Collocation, Window, leading
from odearena.reference.pulses import MOST_CELLS, Pulses
from odearena.reference.radau import NODES, SLOPES, STAGES, basis, tail
from odearena.reference.switches import STICKS, Switches, point, saltation
from odearena.reference.trajectory import Event, Record, Switch, Trajectory, epoch_of

_IN_A_WINDOW = 400_000  # numbers, in the rate's nodes and the Newton matrices
_PATIENCE = 3000  # windows, which must add a thousandth to the time that has been covered
_HOPELESS = 1e60  # a tangent's size over the state's
_TOO_FAST = (
    "the rate changes faster than floating point can follow; write a jump with where or sign"
)


@dataclass(frozen=True)
class Accuracy:
    tol: float
    thresholds: Array  # for the state and the tangent: below these, the error counts absolutely
    max_steps: float


class Start(NamedTuple):
    t: float  # from the epoch
    y: Array


class Integration:
    def __init__(
        self,
        equations: Equations,
        experiment: Experiment,
        p: Array,
        direction: Array,
        accuracy: Accuracy,
    ) -> None:
        self._equations, self._experiment, self._accuracy = equations, experiment, accuracy
        self._p, self._direction, self._n = p, direction, equations.states
        self._epoch = epoch_of(experiment)
        self._edges = experiment.times[experiment.edges] - self._epoch
        self._span = float(self._edges[-1] - self._edges[0])
        # The shortest steps: at a singular start, and beside a pole or a switch.
        self._least, self._finest = 1e-60 * self._span, 1e-14 * self._span
        self._negligible = accuracy.tol * accuracy.thresholds[: self._n]
        self._collocation = Collocation(equations, p, direction)
        self._switches = Switches(equations, p, self._negligible, self._finest)
        self._pulses = Pulses(equations, p, self._negligible)
        self._record = Record(self._n)
        self._event_times = self._edges[:-1][_has_event(experiment)]
        work = STAGES * (equations.rate.width + equations.features.count + self._n**2)
        self._widest = max(_IN_A_WINDOW // work, 1) if self._n <= DENSE_UP_TO else 1

        self._t = self._fresh_start = float(self._edges[0])
        self._h, self._width = self._span / 8, min(4, self._widest)
        self._stops = np.empty(0)  # that the next steps must end at, to see a feature
        self._flow = np.zeros(self._n)  # dy/dt at the end of the last step
        self._flips = 0  # since the last step

    def trajectory(self, tick: Callable[[float], None], start: Start | None = None) -> Trajectory:
        """Solves the experiment from its beginning, or else only from `start` on."""
        with np.errstate(all="ignore"):
            initial = self._begin()
            if start:
                self._go_to(start)
            reached: deque[float] = deque(maxlen=_PATIENCE)
            while self._t < self._edges[-1]:
                tick((self._t - self._edges[0]) / self._span)
                self._advance()
                reached.append(self._t)
                lately, in_all = self._t - reached[0], self._t - self._edges[0]
                if len(reached) == _PATIENCE and lately < 1e-3 * in_all:
                    raise self._failure(
                        "the steps have become too short to get on; does it chatter on a switch "
                        "or at a point where the rate is not smooth?"
                    )
            return self._record.trajectory(
                self._experiment, self._p, self._direction, initial, self._negligible
            )

    def _begin(self) -> Event:
        equations, t, zero = self._equations, self._experiment.times[:1], np.zeros((1, self._n))
        initial = Event(equations.initial, (t, zero, self._experiment.inputs[:1], self._p))
        self._z = self._through(initial, zero)
        self._record.begin(self._z)
        self._modes = np.zeros(equations.surfaces.size)
        if self._span:
            self._apply_events(0)
            # As it was just before, so that a delay guessed to be 0 is crossed like any other.
            earlier = -4 * np.spacing(np.abs(self._experiment.times).max(keepdims=True))
            (self._modes,) = equations.sides((earlier, *self._here()[1:]))
            self._record.set_out(self._z)
        return initial

    def _go_to(self, start: Start) -> None:
        self._t = self._fresh_start = start.t
        self._z = np.append(start.y, np.zeros(self._n))
        (self._modes,) = self._equations.sides(self._here())

    def _advance(self) -> None:
        """Solves a window of steps, and keeps those up to the first that will not do."""
        starts, ends = self._planned()
        accuracy = self._accuracy
        solved = self._collocation.solve(
            starts, ends, self._u(starts), self._z, accuracy.tol, accuracy.thresholds
        )
        if not len(solved):
            self._shorten(ends[0] - starts[0], 0.25)
            return
        window = self._accurate(solved, len(starts))
        window, travel = self._without_features(window) if len(window) else (window, np.empty(0))
        if len(window) and len(self._modes):
            self._keep_until_a_switch(window, travel)
        elif len(window):
            self._keep(window, travel)
        states, tangents = self._record.peaks.reshape(2, -1).max(axis=1)
        if tangents > _HOPELESS * states > 0:
            raise self._failure(
                f"a small change of the parameters has grown {_HOPELESS:.0e}-fold, so the model is "
                "chaotic or unstable; shorten the record with [data] window"
            )
        if self._record.steps > accuracy.max_steps:
            raise self._failure(
                f"{self._record.steps:,} steps did not reach t = {self._experiment.times[-1]:.6g}; "
                "is the model very fast, or does it chatter?"
            )

    def _planned(self) -> tuple[Array, Array]:
        """Even steps of at most h between the inputs' switches and the stops, up to an event."""
        t, count = self._t, self._width
        edges, stops, events = (
            each[np.searchsorted(each, t, side="right") :][:count]
            for each in (self._edges, self._stops, self._event_times)
        )
        marks = np.union1d(edges, stops)[:count]
        marks = np.append(t, marks[marks <= events[0]] if len(events) else marks)
        lengths = np.diff(marks)
        parts = np.ceil(
            lengths / np.maximum(self._h, shortest(marks[:-1], self._least)) * (1 - 1e-9)
        )
        taken = np.minimum(parts, count).astype(int)
        stretch = np.repeat(np.arange(len(lengths)), taken)[:count]
        number = np.arange(1, len(stretch) + 1) - (np.cumsum(taken) - taken)[stretch]
        within = marks[stretch] + lengths[stretch] * (number / parts[stretch])
        ends = np.where(number == parts[stretch], marks[stretch + 1], within)
        return np.append(t, ends[:-1]), ends

    def _u(self, origins: Array) -> Array:
        experiment = self._experiment
        segment = np.searchsorted(self._edges[:-1], origins, side="right") - 1
        slopes = experiment.slopes[segment]
        levels = experiment.levels[segment] + slopes * (origins - self._edges[segment])[:, None]
        return self._equations.context(levels, slopes, self._epoch, origins, self._modes)

    def _here(self) -> Point:
        return point(self._z[: self._n], self._u(np.array([self._t]))[0], self._p)

    def _accurate(self, window: Window, planned: int) -> Window:
        """Those within the tolerance. It also chooses the next window's steps."""
        h, tails, allowed = window.ends - window.starts, tail(window.stages), self._allowed(window)
        errors = (tails / allowed).max(axis=1)
        # The last that floating point can resolve of an integrable singularity or a fast transient.
        is_last = h <= 2 * shortest(window.starts, self._least)
        is_fresh = window.starts - self._fresh_start <= 100 * h
        is_slight = (tails <= allowed + 1e-7 * self._record.peaks).all(axis=1)
        count = leading((errors <= 1) | (is_last & (is_fresh | is_slight)))
        growth = np.clip(0.85 * errors ** (-1 / STAGES), 0.1, 8)
        if not count:
            self._shorten(h[0], growth[0])
            return window[:0]
        # A step that something else cut short says little about a longer one.
        wanted = np.where(
            (growth > 1.5) & (h < 0.7 * self._h), np.maximum(h * growth, self._h), h * growth
        )
        new = min(wanted[count // 2 : count + 1].min(), self._span / 4)
        is_steady = new < 1.5 * self._h or h[count - 1] < 0.7 * self._h or new == self._span / 4
        if count < planned:
            self._width = (
                max(count, (self._width + 1) // 2) if count > 1 else max(self._width // 4, 1)
            )
        elif count == self._width:
            self._width = min(2 * count, self._widest) if is_steady else max(count // 2, 1)
        self._h = new
        return window[:count]

    def _allowed(self, window: Window) -> Array:
        return self._accuracy.tol * (window.sizes + self._accuracy.thresholds) + window.noise

    def _shorten(self, h: float, factor: float) -> None:
        if h > 2 * shortest(self._t, self._least):
            self._h, self._width = h * factor, max(self._width // 2, 1)
        elif not self._run_dry():
            raise self._failure(self._diagnosis())

    def _run_dry(self) -> bool:
        """A state can reach zero in finite time, as a tank does, and no step gets there."""
        is_spent = (self._z != 0) & (np.abs(self._z) < 1e-12 * self._record.peaks)
        if not is_spent[: self._n].any():
            return False
        self._z = np.where(is_spent, 0.0, self._z)
        self._modes = self._modes * (self._equations.surfaces.values(*self._here())[0] != 0)
        return True

    def _without_features(self, window: Window) -> tuple[Window, Array]:
        """The steps before the first that may hide one, for which stops are set."""
        if not self._equations.features.count:
            return window, np.zeros(len(window))
        pulses, h = self._pulses, window.ends - window.starts
        travel = pulses.travel(window, window.starts, window.ends)
        usual = self._record.peaks[: self._n] / self._span
        if (travel[:, 0] > 1).any() and pulses.pass_removable_zeros(window, usual):
            travel = pulses.travel(window, window.starts, window.ends)
        is_last = (travel > 1).any(axis=1) & (h <= shortest(window.starts, self._finest))
        for step in np.flatnonzero(is_last):
            is_last[step] = travel[step, 0] > 1 or pulses.is_at_a_pole(window[step : step + 1])
        count = leading((travel <= 1).all(axis=1) | is_last)
        is_late = window.starts - self._fresh_start > 100 * self._finest
        for step in np.flatnonzero((is_last & is_late)[:count]):
            # Nothing would carry the sensitivities across a jump that is written without a switch.
            if pulses.rate_jumps(window[step : step + 1], usual):
                self._t = window.starts[step]
                raise self._failure(_TOO_FAST)
        if not count and h[0] <= shortest(self._t, self._least):
            raise self._failure(_TOO_FAST)
        if count < len(window):
            self._stops = pulses.stops(window[count:], self._least, self._finest)
            self._width = min(max(len(self._stops), self._width), 4 * MOST_CELLS, self._widest)
        is_noisy = pulses.may_be_noisy(window)
        window.noise[is_noisy, self._n :] += 1e-6 * window.sizes[is_noisy, self._n :]
        return window[:count], travel[:count].max(axis=1)

    def _keep_until_a_switch(self, window: Window, travel: Array) -> None:
        # A surface may jump with an input, and then it is not crossed.
        at = (0 * window.starts, window.z[:, : self._n], window.u, self._p)
        is_alike = (np.sign(self._equations.surfaces.values(*at)) == self._modes).all(axis=1)
        count = 1 + leading((is_alike | ~np.isin(window.starts, self._edges))[1:])
        if count < len(window):
            window, self._width = window[:count], min(self._width, 2 * count + 2)
        if (found := self._switches.first(window, self._modes)) is None:
            self._keep(window, travel[:count])
            return
        step = int(np.searchsorted(window.starts, found.time, side="right")) - 1
        start, h = window.starts[step], window.ends[step] - window.starts[step]
        kept = _until(window[: np.searchsorted(window.starts, found.time)], found.time)
        self._width = min(self._width, 2 * len(kept) + 2)
        # The part of the step beyond the switch may dwarf the rest, and so may its error.
        is_coarse = len(kept) > step and bool(
            (tail(window.stages[step]) + window.noise[step] > 10 * self._allowed(kept)[-1]).any()
        )
        if (found.is_blurred or is_coarse) and h > shortest(found.time, self._finest):
            kept, self._h = window[:step], min(max(2 * (found.time - start), h / 1000), h / 4)
            if step:
                self._keep(kept, travel[:step])
            return
        if len(kept):
            self._keep(kept, travel[: len(kept)])
        if not (len(kept) and found.time in self._edges):  # or else it is found with the new inputs
            self._cross(found.modes)

    def _cross(self, modes: Array) -> None:
        equations, self._flips = self._equations, self._flips + 1
        if self._flips > 10 + 2 * len(modes):
            if not self._run_dry():
                raise self._failure(STICKS)
            return
        _, (y,), (u,), _ = at = self._here()
        crossing, after = self._switches.crossing(y, u, self._flow, modes)
        self._modes, self._fresh_start = after[equations.modes], self._t
        self._pulses.forget_zeros()
        try:
            gains = saltation(equations, crossing, y, self._p)
        except NoReferenceError as error:
            raise self._failure(str(error)) from None
        if gains.any():
            self._record.add_jump(Switch(equations.surfaces, at, crossing, gains))
            y, tangent = self._z.reshape(2, 1, -1)
            moved = equations.surfaces.with_tangent(*at, tangent, self._direction).reshape(2, -1)
            self._z = np.append(y, tangent + moved[1, crossing.surfaces] @ gains)

    def _keep(self, window: Window, travel: Array) -> None:
        self._record.add(window, travel)
        self._t, self._z = float(window.ends[-1]), window.z[-1] + window.stages[-1, -1]
        h, self._flips = window.ends[-1] - window.starts[-1], 0
        self._flow = SLOPES[-1] @ window.stages[-1, :, : self._n] / h
        segment = int(np.searchsorted(self._edges, self._t, side="right")) - 1
        if self._edges[segment] >= window.starts[0]:
            self._fresh_start = max(self._fresh_start, self._edges[segment])
        if self._edges[segment] == self._t < self._edges[-1]:
            u = self._equations.moved(window.u[-1], self._t)
            before = point(self._z[: self._n], u, self._p)
            self._apply_events(segment)
            self._pulses.forget_zeros()
            if len(self._modes):
                self._modes = self._switches.settled(before, self._here())[self._equations.modes]

    def _apply_events(self, segment: int) -> None:
        if (events := self._equations.events) and self._t in self._event_times:
            y, tangent = self._z.reshape(2, 1, -1)
            at = (np.array([self._epoch + self._t]), y, self._experiment.levels[[segment]], self._p)
            self._record.add_jump(event := Event(events, at))
            self._z = self._through(event, tangent)

    def _through(self, event: Event, tangent: Array) -> Array:
        z: Array = event.function.with_tangent(*event.at, tangent, self._direction)[0]
        if not np.isfinite(z).all():
            raise self._failure(f"the value of {self._name(z)} is not finite there")
        return z

    def _diagnosis(self) -> str:
        n, z, names = self._n, self._z, self._equations.model.states
        t, *rest = self._here()
        at = (t + shortest(self._t, self._least), *rest)
        rate = self._equations.rate.with_tangent(*at, z[None, n:], self._direction)[0]
        end = f"before the last reading at t = {self._experiment.times[-1]:.6g}"
        if self._t == self._fresh_start and not np.isfinite(rate).all():
            return f"the rate of {self._name(rate)} is not finite there"
        k = int(np.argmax(np.nan_to_num(np.abs(rate[:n]), nan=np.inf)))
        is_at_peak = (
            not abs(z[k]) < self._record.peaks[k] and abs(z[k]) > 1e3 * self._record.first[k]
        )
        if is_at_peak and not (abs(rate[k]) * self._span < 1e6 * abs(z[k]) < 1e250):
            return f"{names[k]} grows without bound (it has reached {z[k]:.3g}), {end}"
        state = ", ".join(
            f"{name} = {value:.3g}" for name, value in zip(names[:6], z, strict=False)
        )
        return f"the rate is singular or undefined just past {state}, {end}"

    def _name(self, values: Array) -> str:
        """Of the first unknown that is not finite."""
        is_tangent, state = divmod(int(np.argmin(np.isfinite(values))), self._n)
        return "the sensitivity of " * is_tangent + self._equations.model.states[state]

    def _failure(self, cause: str) -> NoReferenceError:
        return NoReferenceError(f"the solution fails at t = {self._epoch + self._t:.6g}: {cause}")


def _has_event(experiment: Experiment) -> Mask:
    """Tells for each segment whether an event happens at its start."""
    return np.asarray(experiment.levels[:, list(experiment.impulses)].any(axis=1))


def _until(window: Window, end: float) -> Window:
    """With the last step cut short there, on its own polynomial."""
    if not len(window):
        return window
    share = (end - window.starts[-1]) / (window.ends[-1] - window.starts[-1])
    cut = Window(*(each.copy() for each in vars(window).values()))
    cut.stages[-1], cut.ends[-1] = basis(share * NODES) @ window.stages[-1], end
    cut.noise[-1] *= share
    return cut
