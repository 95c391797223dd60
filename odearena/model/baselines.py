"""Losses that need no model. They tell a fit that follows the data from one that does not."""

from dataclasses import dataclass

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.noise import Noise
from odearena.model.problem import Problem

# Residuals of this share of the signal, in RMS, leave about a third of the variance explained.
_AS_LARGE = 0.8


@dataclass(frozen=True)
class Baselines:
    """Four weighted mean squares of a problem's readings, with which a loss can be compared.

    Attributes:
        flat: The loss of the best constant for each column.
        within: The same, with a constant for each column of each experiment.
        rough: Half the mean square of the step from each reading to the next. That is at least
            the variance of the noise.
        size: The mean square of the readings themselves.
    """

    flat: float
    within: float
    rough: float
    size: float

    @classmethod
    def of(cls, problem: Problem) -> "Baselines":
        """Computes them from the problem's readings and weights."""
        readings = problem.readings
        weights = problem.weights
        spreads = problem.model.spreads(readings)
        row_counts = [len(experiment.rows) for experiment in problem.experiments]
        experiment_of_row = np.repeat(np.arange(len(row_counts)), row_counts)
        sums = np.zeros(4)
        for k, noise in enumerate(problem.model.noise):
            present = weights[:, k] > 0
            if present.any():
                precisions = weights[present, k] / spreads[present, k] ** 2
                sums += _sums(noise, readings[present, k], precisions, experiment_of_row[present])
        return cls(*(sums / problem.reading_count).tolist())

    def may_have_stalled(self, loss: float) -> bool:
        """Whether the residuals are large, or are more than the readings' scatter explains."""
        large = 0.5**2 * self.flat
        unexplained = max(2 * self.rough, 0.05**2 * self.within)
        limit = min(large, unexplained)
        return limit > 0 and loss > limit

    def misses_the_signal(self, loss: float) -> bool:
        """Whether a fit with this loss explains hardly more than a constant does."""
        # A steady value, measured with a little noise, has no variation to follow.
        is_steady = loss <= 2 * self.rough and loss < 0.05**2 * self.size
        # Smooth experiments must be followed in themselves too, and not only told apart.
        is_smooth = self.within > max(8 * self.rough, 1e-12 * self.size)
        signal = self.within if is_smooth else self.flat
        return signal > 1e-12 * self.size and loss >= _AS_LARGE**2 * signal and not is_steady


def _sums(noise: Noise, readings: Array, weights: Array, experiments: Indices) -> Array:
    """One column's share of the four baselines. `experiments` has that of each reading."""
    flat = _about_a_constant(noise, readings, weights)

    changes_experiment = np.diff(experiments) != 0
    starts = 1 + np.flatnonzero(changes_experiment)
    parts = zip(np.split(readings, starts), np.split(weights, starts), strict=True)
    within = sum(_about_a_constant(noise, *part) for part in parts)

    steps = noise.difference(readings[:-1], readings[1:])
    half_squares = np.minimum(weights[1:], weights[:-1]) * steps**2 / 2
    rough = half_squares[~changes_experiment].sum()

    size = weights.sum() if noise.log else weights @ readings**2
    return np.array([flat, within, rough, size])


def _about_a_constant(noise: Noise, readings: Array, weights: Array) -> float:
    """The weighted sum of squares about the constant that fits best."""
    centre = np.full_like(readings, noise.centre(readings, weights))
    return float(weights @ noise.difference(centre, readings) ** 2)
