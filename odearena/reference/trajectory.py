"""One experiment's solution: a polynomial on each step, and the jumps between steps."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.experiment import Experiment
from odearena.reference.linearised import Linearised, Point
from odearena.reference.newton import Window
from odearena.reference.radau import STAGES, basis
from odearena.reference.switches import Crossing

SMALLEST = 1e-180  # of a threshold; it leaves room for a complex step beneath it
_DEPTH = 1e-4  # of its peak, down to which an unknown's error is relative
_NO_EFFECT = 1e-9  # of a state, when the parameters change by their own size
_STABLE = 6.0  # h|λ|, up to which DOP853 is stable


def epoch_of(experiment: Experiment) -> float:
    """What a solve's times count from. Far from zero, a step could not be short."""
    first, last = experiment.times[[0, -1]]
    return float(first) if last - first <= abs(first) / 2 else 0.0  # then subtracting it is exact


class Event(NamedTuple):
    """The state is replaced by a function of itself, at a known time."""

    function: Linearised
    at: Point

    def push(self, sensitivity: Array) -> Array:
        return self.function.total(self.at, sensitivity[:, None])[:, 0]

    def carry(self, changes: Array) -> Array:
        """Carries changes of the state across it, with the parameters held fixed."""
        return self.function.push("y", self.at, changes[:, None])[:, 0]

    def pull(self, adjoint: Array) -> tuple[Array, Array]:
        """The adjoint before it, and its share of the gradient."""
        seeds = adjoint[:, None]
        return self.function.pull("y", self.at, seeds)[:, 0], self.function.pull(
            "p", self.at, seeds
        )


class Switch(NamedTuple):
    """The rate jumps, at a time that may move with the state and the parameters."""

    surfaces: Linearised
    at: Point
    crossing: Crossing
    saltation: Array  # a row for each surface that is crossed

    def push(self, sensitivity: Array) -> Array:
        moved = self.surfaces.total(self.at, sensitivity[:, None])[:, 0, self.crossing.surfaces]
        return np.asarray(sensitivity + moved @ self.saltation)

    def carry(self, changes: Array) -> Array:
        """Carries changes of the state across it, with the parameters held fixed."""
        moved = self.surfaces.push("y", self.at, changes[:, None])[:, 0, self.crossing.surfaces]
        return np.asarray(changes + moved @ self.saltation)

    def pull(self, adjoint: Array) -> tuple[Array, Array]:
        seeds = np.zeros((len(adjoint), 1, self.surfaces.size))
        seeds[:, 0, self.crossing.surfaces] = adjoint @ self.saltation.T
        by_state = self.surfaces.pull("y", self.at, seeds)[:, 0]
        return adjoint + by_state, self.surfaces.pull("p", self.at, seeds)


@dataclass(frozen=True)
class Trajectory:
    """The arrays from `starts` to `travel` have an entry for each step, and times from the epoch.

    `peaks`, `thresholds` and each row of `noise` have the state's entries and then the tangent's.
    """

    experiment: Experiment
    p: Array  # the experiment's own
    direction: Array  # of the tangent
    initial: Event
    jumps: dict[int, list[Event | Switch]]  # by the step that follows them
    starts: Array
    ends: Array
    u: Array
    y: Array  # at the start
    stages: Array
    tangents: Array  # at the end
    noise: Array  # where rounding exceeds the finest tolerance
    travel: Array  # of the nonlinear functions' arguments
    peaks: Array
    thresholds: Array  # the sizes down to which the error should be relative
    negligible: Array  # what the states' tolerance was near zero
    explicit_steps: float  # that stability alone would ask of an explicit method

    def place(self, times: Array) -> tuple[Indices, Array]:
        """The step that each time ends or lies in, and the weights of its stages there.

        The start is in step −1, so a state is always the one before any jump at its time.
        """
        times = times - epoch_of(self.experiment)
        step = np.searchsorted(self.starts, times, side="left") - 1
        if not len(self.starts):
            return step, np.zeros((len(times), STAGES))
        shares = (times - self.starts[step]) / (self.ends - self.starts)[step]
        return step, basis(np.where(step < 0, 0.0, shares))

    def at_readings(self) -> Point:
        """The residuals' arguments at every row. The outputs take the first four."""
        experiment = self.experiment
        t, u = experiment.times[experiment.rows], experiment.inputs[experiment.rows]
        return t, self.states(t), u, self.p, experiment.readings, experiment.weights

    def states(self, times: Array) -> Array:
        step, weights = self.place(times)
        found = np.tile(self.initial.function.values(*self.initial.at), (len(times), 1))
        later = step >= 0
        found[later] = interpolated(self.y, self.stages, step[later], weights[later])
        return found


def interpolated(starts: Array, stages: Array, step: Indices, weights: Array) -> Array:
    weights = weights.reshape(*weights.shape, *[1] * (starts.ndim - 1))
    return np.asarray(starts[step] + sum(weights[:, k] * stages[step, k] for k in range(STAGES)))


class Record:
    """Gathers the steps of a solve, and from them the scale of each unknown."""

    def __init__(self, states: int) -> None:
        self._n, self.steps = states, 0
        self._parts: list[tuple[Array, ...]] = []
        self._jumps: dict[int, list[Event | Switch]] = {}
        self._troughs = np.full(2 * states, np.inf)
        self._gain, self._most_gain = np.zeros((2, states))  # logs, by a state's own growth rate
        self._explicit_steps = 0.0

    def begin(self, z: Array) -> None:
        self.peaks = self.first = np.abs(z)

    def set_out(self, z: Array) -> None:
        """After the events at the start: a first dose counts."""
        self.first = np.abs(z)
        self.peaks = np.maximum(self.peaks, self.first)

    def add_jump(self, jump: Event | Switch) -> None:
        self._jumps.setdefault(self.steps, []).append(jump)

    def add(self, window: Window, travel: Array) -> None:
        n, sizes = self._n, window.sizes
        noise = np.where(window.noise > 1e-13 * sizes, window.noise, 0.0)
        states = window.z[:, :n].copy(), window.stages[..., :n].copy()
        tangents = window.z[:, n:] + window.stages[:, -1, n:]
        self._parts.append((window.starts, window.ends, window.u, *states, tangents, noise, travel))
        self.steps += len(window)
        self.peaks = np.maximum(self.peaks, sizes.max(axis=0))
        self._troughs = np.minimum(self._troughs, np.where(sizes > 0, sizes, np.inf).min(axis=0))
        self._explicit_steps += window.damping.max(axis=1).clip(0).sum() / _STABLE
        total = self._gain - np.cumsum(window.damping, axis=0)
        gains = total - np.minimum.accumulate(total).clip(max=0)
        self._gain, self._most_gain = gains[-1], np.maximum(self._most_gain, gains.max(axis=0))

    def trajectory(
        self, experiment: Experiment, p: Array, direction: Array, initial: Event, negligible: Array
    ) -> Trajectory:
        n = self._n
        shapes = [(), (), (0,), (n,), (STAGES, n), (n,), (2 * n,), ()]
        parts = self._parts or [tuple(np.empty((0, *shape)) for shape in shapes)]
        joined = map(np.concatenate, zip(*parts, strict=True))
        starts, ends, u, y, stages, tangents, noise, travel = joined
        return Trajectory(
            experiment=experiment,
            p=p,
            direction=direction,
            initial=initial,
            jumps=self._jumps,
            starts=starts,
            ends=ends,
            u=u,
            y=y,
            stages=stages,
            tangents=tangents,
            noise=noise,
            travel=travel,
            peaks=self.peaks,
            thresholds=self._thresholds(),
            negligible=negligible,
            explicit_steps=self._explicit_steps,
        )

    def _thresholds(self) -> Array:
        """What grows from a small seed, or back from a trough, needs control while it is small.

        An unknown that stays at zero asks for nothing, and has an infinite threshold.
        """
        regrown = np.maximum(self.peaks * np.tile(np.exp(-self._most_gain), 2), self._troughs)
        seeds = np.where(self.first > 0, self.first, np.inf)
        thresholds = np.minimum(np.minimum(_DEPTH * self.peaks, regrown), seeds)
        thresholds = np.where(self.peaks > 0, np.maximum(thresholds, SMALLEST), np.inf)
        states, tangents = thresholds.reshape(2, -1)
        least = np.where(np.isfinite(states), _NO_EFFECT * states, 0)
        return np.append(states, np.maximum(tangents, least))
