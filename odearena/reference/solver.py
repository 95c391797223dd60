"""The reference solver: outputs, residuals and their Jacobian at any parameters."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from odearena.errors import NoReferenceError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.reference.integrate import Integration, Method, StepLimitError
from odearena.reference.linearised import Linearised
from odearena.reference.sensitivity import SensitivitySystem

_EXPLICIT_RTOL = 1e-13
_IMPLICIT_RTOL = 1e-10
_SURVEY_RTOL = 1e-6
_SURVEY_STEPS = 15_000


@dataclass(frozen=True)
class Solution:
    """One entry, or one row, for each reading. The loss is the sum of the squared residuals."""

    outputs: Array
    residuals: Array
    jacobian: Array
    signal: float  # the norm of the outputs, scaled as the residuals are

    @property
    def loss(self) -> float:
        return float(self.residuals @ self.residuals)

    @property
    def gradient(self) -> Array:
        return 2 * self.residuals @ self.jacobian


class ReferenceSolver:
    """A rough solve at `p` picks the method, and sizes each unknown's absolute tolerance."""

    def __init__(self, problem: Problem, p: Array) -> None:
        self.problem = problem
        model = problem.model
        self._system = SensitivitySystem(model)
        self._outputs = model.functions("numpy").outputs
        signature = "t, y, u, p, readings, weights"
        self._residuals = Linearised(model, model.residual_nodes, signature, rows=True)
        try:
            self._survey(p, implicit=problem.stiff)
        except StepLimitError:
            if problem.stiff:
                raise
            self._survey(p, implicit=True)

    def _survey(self, p: Array, *, implicit: bool) -> None:
        experiments, states = self.problem.experiments, self._system.states
        with np.errstate(all="ignore"):
            starts = [
                self._system.initial(e.times[0], e.inputs[0], p)[:states] for e in experiments
            ]
        unit = min(float(np.nan_to_num(np.abs(starts)).max()), 1.0) or 1.0
        atol = 1e-12 * unit / np.repeat([1.0, *self.problem.sizes], states)
        method = Method(implicit, _SURVEY_RTOL, atol, _SURVEY_STEPS)
        solves = [Integration(self._system, experiment, p, method) for experiment in experiments]

        # One row for y and one for each column of S. An unknown that is next to nothing beside
        # its row may be rounding noise, which no step size would resolve.
        peaks = np.max([solve.peaks for solve in solves], axis=0).reshape(-1, states)
        highest = float(peaks[0].max()) or 1.0
        natural = highest / np.append(1.0, self.problem.sizes)
        largest = np.maximum(peaks.max(axis=1), 1e-3 * natural)
        sizes = np.maximum(peaks, 1e-5 * largest[:, None])
        # What grows from a small seed, as an epidemic does, needs error control while it is small.
        seeds = np.where(np.abs(starts) > 1e-13 * highest, np.abs(starts), np.inf).min(axis=0)
        self._sizes = (sizes * np.minimum(1, seeds / sizes[0])).ravel()
        self.state_scale = min(highest, float(seeds.min()))
        if implicit:  # a short-lived species is tiny, and yet drives the rest
            lowest = peaks[0][peaks[0] > 1e-13 * highest].min(initial=highest)
            self.state_scale = min(self.state_scale, max(float(lowest), 1e-6 * highest))
        self.implicit = implicit
        self.rtol = _IMPLICIT_RTOL if implicit else _EXPLICIT_RTOL
        self._max_steps = 2000 + 30 * max(solve.steps for solve in solves)

    def solve(self, p: Array, rtol: float | None = None) -> Solution:
        problem = self.problem
        outputs, residuals, jacobians, signals = [], [], [], []
        for experiment in problem.experiments:
            at_rows, sensitivity = self._at_rows(experiment, p, rtol or self.rtol)
            present = experiment.weights > 0
            root = np.sqrt(experiment.weights[present] / problem.reading_count)
            values, slopes = self._residuals(*at_rows, experiment.readings, experiment.weights)
            with np.errstate(all="ignore"):
                jacobian = self._residuals.total(slopes, sensitivity)
            self._require_finite(at_rows[0], np.isfinite(values) & np.isfinite(jacobian).all(-1))
            against_zero, _ = self._residuals(*at_rows, 0 * values, experiment.weights)
            outputs.append(self._outputs(*at_rows)[present])
            residuals.append(root * values[present])
            jacobians.append(root[:, None] * jacobian[present])
            signals.append(root * against_zero[present])
        return Solution(
            outputs=np.concatenate(outputs),
            residuals=np.concatenate(residuals),
            jacobian=np.concatenate(jacobians),
            signal=float(np.linalg.norm(np.concatenate(signals))),
        )

    def curve(self, experiment: Experiment, p: Array) -> Array:
        """The outputs at every row, accurately enough to draw."""
        return np.asarray(self._outputs(*self._at_rows(experiment, p, _SURVEY_RTOL)[0]))

    def states(self, experiment: Experiment, p: Array) -> Array:
        """At every row, far more accurately than any estimate is."""
        (_, y, _, _), _ = self._at_rows(experiment, p, 1e-9)
        return y

    def outputs_and_slopes(
        self, experiment: Experiment, p: Array, rtol: float
    ) -> tuple[Array, Array]:
        """At every row, with their derivatives by p."""
        model = self.problem.model
        linearised = Linearised(model, model.output_nodes, "t, y, u, p", rows=True)
        at_rows, sensitivity = self._at_rows(experiment, p, rtol)
        outputs, slopes = linearised(*at_rows)
        with np.errstate(all="ignore"):
            return outputs, linearised.total(slopes, sensitivity)

    def _at_rows(
        self, experiment: Experiment, p: Array, rtol: float
    ) -> tuple[tuple[Array, Array, Array, Array], Array]:
        """(t, y, u, p) and S."""
        method = Method(self.implicit, rtol, rtol * self._sizes, self._max_steps)
        rows = experiment.rows
        values = Integration(self._system, experiment, p, method).values
        y, sensitivity = self._system.split(values[rows])
        return (experiment.times[rows], y, experiment.inputs[rows], p), sensitivity

    def _require_finite(self, times: Array, finite: NDArray[np.bool_]) -> None:
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            raise NoReferenceError(
                f"the solution fails at t = {times[row]:.6g}: the model of column "
                f"{self.problem.model.columns[column]!r}, or its derivative, is not finite there"
            )
