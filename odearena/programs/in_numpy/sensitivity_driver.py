"""From states and sensitivities to the loss and its gradient. Exported programs hold this code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.programs.in_numpy.restarts import Trajectory


@dataclass(eq=False, kw_only=True)
class SensitivityDriver:
    """Solves one experiment with its sensitivities. The library compiles at the first solve."""

    trajectory: Callable[[Experiment], Trajectory]
    sizes: Array
    experiment: Experiment
    steps: int = field(default=0, init=False)

    @cached_property
    def solve(self) -> Trajectory:
        return self.trajectory(self.experiment)

    def states(self, p: Array) -> Array:
        return self.solve(p)[0]


@dataclass(eq=False, kw_only=True)
class ChainRuleDriver(SensitivityDriver):
    """Gives the gradient of any loss, from the slopes of its residuals."""

    residuals: Function  # (s, t, y, u, p, readings, weights) -> the residuals and their slopes

    def place(self, readings: Array, weights: Array) -> Any:
        rows = self.experiment.rows
        return rows, self.experiment.times[rows], self.experiment.inputs[rows], readings, weights

    def residuals_and_jacobian(self, p: Array, data: Any) -> tuple[Array, Array]:
        rows, times, inputs, readings, weights = data
        ys, ss = self.solve(p)
        values, slopes = self.residuals(ss[rows], times, ys[rows], inputs, p, readings, weights)
        return values, slopes / self.sizes

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        residuals, jacobian = self.residuals_and_jacobian(p, data)
        weighted = (data[-1] * residuals).ravel()
        gradient = 2 * weighted @ jacobian.reshape(len(weighted), -1)
        return float(weighted @ residuals.ravel()), gradient


@dataclass(eq=False, kw_only=True)
class QuadraticDriver(SensitivityDriver):
    """Where states are read directly, the loss is Σ w (y − mean)² and the replicates' scatter."""

    sigmas: Function  # (t, readings) -> the sigma of each reading
    observed: list[int]  # the state of each column
    state_count: int

    def place(self, readings: Array, weights: Array) -> Any:
        shape = (len(self.experiment.times), self.state_count)
        picks = self.experiment.rows[:, None] * self.state_count + self.observed
        with np.errstate(all="ignore"):
            sigmas = self.sigmas(np.zeros(len(readings)), readings)
            weights = np.where(weights > 0, weights / sigmas**2, 0.0)
        w = np.bincount(picks.ravel(), weights.ravel(), np.prod(shape))
        total = np.bincount(picks.ravel(), (weights * readings).ravel(), np.prod(shape))
        mean = np.divide(total, w, out=np.zeros(len(w)), where=w > 0)
        scatter = float(np.vdot(weights, (readings - mean[picks]) ** 2))
        return w.reshape(shape), mean.reshape(shape), scatter, 2 / self.sizes

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        w, mean, scatter, factors = data
        ys, ss = self.solve(p)
        misfit = ys - mean
        weighted = (w * misfit).ravel()
        gradient = weighted.dot(ss.reshape(len(weighted), -1))
        return weighted.dot(misfit.ravel()) + scatter, gradient * factors
