"""Losses that need no model. They tell a fit that follows the data from one that does not."""

from dataclasses import dataclass

import numpy as np

from odearena.model.arrays import Array
from odearena.model.noise import Noise
from odearena.model.problem import Problem

_AS_LARGE = 0.8  # of the signal, in RMS; such a fit explains about a third of the variance


@dataclass(frozen=True)
class Baselines:
    flat: float  # of the best constant for each column
    within: float  # the same, with a constant for each experiment
    rough: float  # half the mean square from each reading to the next: at least the noise
    size: float  # of the readings themselves

    @classmethod
    def of(cls, problem: Problem) -> "Baselines":
        model, experiments, sums = problem.model, problem.experiments, np.zeros(4)
        readings, weights = problem.readings, problem.weights
        owner = np.repeat(np.arange(len(experiments)), [len(each.rows) for each in experiments])
        spreads = model.spreads(readings)
        for k, noise in enumerate(model.noise):
            if (present := weights[:, k] > 0).any():
                y, w = readings[present, k], weights[present, k] / spreads[present, k] ** 2
                ends = np.diff(owner[present]) != 0
                parts = zip(*(np.split(x, 1 + np.flatnonzero(ends)) for x in (y, w)), strict=True)
                steps = np.minimum(w[1:], w[:-1]) * noise.difference(y[:-1], y[1:]) ** 2 / 2
                within = sum(_about_a_constant(noise, *part) for part in parts)
                size = w.sum() if noise.log else w @ y**2
                sums += np.array([_about_a_constant(noise, y, w), within, steps[~ends].sum(), size])
        return cls(*(sums / problem.reading_count).tolist())

    def may_have_stalled(self, loss: float) -> bool:
        """The residuals are large, or they are more than the readings' scatter explains."""
        return loss > min(0.5**2 * self.flat, max(2 * self.rough, 0.05**2 * self.within)) > 0

    def misses_the_signal(self, loss: float) -> bool:
        # A steady value, measured with a little noise, has no variation to follow.
        steady = loss <= 2 * self.rough and loss < 0.05**2 * self.size
        # Smooth experiments must be followed in themselves too, and not only told apart.
        smooth = self.within > max(8 * self.rough, 1e-12 * self.size)
        signal = self.within if smooth else self.flat
        return signal > 1e-12 * self.size and loss >= _AS_LARGE**2 * signal and not steady


def _about_a_constant(noise: Noise, readings: Array, weights: Array) -> float:
    centre = np.full_like(readings, noise.centre(readings, weights))
    return float(weights @ noise.difference(centre, readings) ** 2)
