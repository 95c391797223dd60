"""The loss and its derivatives, from which an adjoint starts. Exported programs hold this code.

A loss is called with the states at an experiment's times, p, and what its `place` has given. It
gives its value, its derivative by those states, and its derivative by p while they are held fixed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment

_LEAST_STATE = 1e-300
_LEAST_SHARE = 1e-10  # of a state's peak


@dataclass(frozen=True, eq=False)
class AnyLoss:
    """Adds up the terms of all rows in one vector: by the states, by p, and then the loss.

    Attributes:
        terms: Gives the terms of each row's derivatives, and its loss.
        places: The place of each term in a vector of y, then p, and then the loss.
    """

    terms: Function
    places: Indices
    state_count: int

    def place(self, experiment: Experiment, readings: Array, weights: Array) -> Any:
        rows = experiment.rows
        is_state = self.places < self.state_count
        offsets = np.where(is_state, rows[:, None], len(experiment.times) - 1) * self.state_count
        places = (self.places + offsets).ravel()
        return rows, experiment.times[rows], experiment.inputs[rows], readings, weights, places

    def __call__(self, ys: Array, p: Array, data: Any) -> tuple[float, Array, Array | float]:
        rows, times, inputs, readings, weights, places = data
        terms = self.terms(times, ys[rows], inputs, p, readings, weights)
        sums: Any = np.bincount(places, terms.ravel())
        return float(sums[-1]), sums[: ys.size].reshape(ys.shape), sums[ys.size : -1]

    def size_of_slopes(self, by_states: Array, ys: Array) -> float:
        """Gives the size of a derivative by a state, against which the adjoint's error is set.

        A reading on a log scale has a huge derivative where its state is tiny, yet adds no more to
        the gradient than any other. So each counts in proportion to its state at that time.
        """
        slopes = np.abs(by_states)
        sizes = np.abs(ys) + _LEAST_STATE
        shares = np.maximum(sizes / sizes.max(axis=0), _LEAST_SHARE)
        return float((slopes * shares).max())


@dataclass(frozen=True, eq=False)
class LossOfStates:
    """Where states are read directly, the loss is Σ w (y − reading)², with sigma within w."""

    sigmas: Function  # (t, readings) -> the sigma of each reading
    observed: list[int]  # the state of each column
    state_count: int

    def place(self, experiment: Experiment, readings: Array, weights: Array) -> Any:
        is_read = weights > 0
        with np.errstate(all="ignore"):
            doubled = 2 * weights / self.sigmas(np.zeros(len(readings)), readings) ** 2
        picks = experiment.rows[:, None] * self.state_count + self.observed
        return picks[is_read], readings[is_read], doubled[is_read]

    def __call__(self, ys: Array, p: Array, data: Any) -> tuple[float, Array, Array | float]:
        picks, readings, doubled_weights = data
        misfit = ys.take(picks) - readings
        slopes = doubled_weights * misfit
        by_states: Any = np.bincount(picks, slopes, ys.size).reshape(ys.shape)
        return float(slopes.dot(misfit)) / 2, by_states, 0.0

    def size_of_slopes(self, by_states: Array, ys: Array) -> float:
        return float(np.abs(by_states).max())
