"""One experiment's solution: a polynomial on each step, and the jumps between steps."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.experiment import Experiment
from odearena.reference.linearised import Linearised, Point
from odearena.reference.radau import STAGES, basis
from odearena.reference.switches import Crossing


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
