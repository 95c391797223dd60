"""The reference solver: outputs, residuals and their Jacobian at any parameters."""

from copy import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from odearena.errors import NoReferenceError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, Segment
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
        self._outputs = model.in_numpy(model.output_nodes, "t, y, u, p", rows=True)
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
            starts = [self._start(each, p) for each in experiments]
        own_sizes = np.array([each.size for each in self.problem.model.parameters])
        unit = min(float(np.nan_to_num(np.abs(starts)).max()), 1.0) or 1.0
        atol = 1e-12 * unit / np.repeat([1.0, *own_sizes], states)
        method = Method(implicit, _SURVEY_RTOL, atol, _SURVEY_STEPS)
        solves = [Integration(self._system, experiment, p, method) for experiment in experiments]

        # One row for y and one for each column of S. An unknown that is next to nothing beside
        # its row may be rounding noise, which no step size would resolve.
        peaks = np.max([solve.peaks for solve in solves], axis=0).reshape(-1, states)
        highest = float(peaks[0].max()) or 1.0
        natural = highest / np.append(1.0, own_sizes)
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
        self.survey_steps = sum(solve.steps for solve in solves)
        self.switches_move = self._system.switches_move

    def _start(self, experiment: Experiment, p: Array) -> Array:
        """The state that the solve sets out from: a first dose counts."""
        system, own = self._system, experiment.own(p)
        z = system.initial(experiment.times[0], experiment.inputs[0], own)
        first = Segment(experiment.times, experiment.levels[0], experiment.slopes[0])
        return system.after_events(z, first, own)[: system.states]

    def with_data(self, problem: Problem) -> "ReferenceSolver":
        """For a problem that differs only in its readings and weights."""
        other = copy(self)
        other.problem = problem
        return other

    def solve(self, p: Array, rtol: float | None = None) -> Solution:
        problem, count = self.problem, self.problem.reading_count
        logs = [each.log for each in problem.model.noise]
        outputs, residuals, jacobians, signals = [], [], [], []
        for experiment in problem.experiments:
            at_rows, sensitivity = self._at_rows(experiment, p, rtol or self.rtol)
            present = experiment.weights > 0
            root = np.sqrt(experiment.weights[present] / count)
            values, slopes = self._residuals(*at_rows, experiment.readings, experiment.weights)
            with np.errstate(all="ignore"):
                jacobian = self._residuals.total(slopes, sensitivity)
            self._require_finite(at_rows[0], np.isfinite(values) & np.isfinite(jacobian).all(-1))
            found = self._outputs(*at_rows)
            with np.errstate(all="ignore"):  # in a gap
                against_zero = np.where(logs, 1, found) / problem.model.spreads(experiment.readings)
            outputs.append(found[present])
            residuals.append(root * values[present])
            jacobians.append(experiment.among(root[:, None] * jacobian[present], len(p)))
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
            return outputs, experiment.among(linearised.total(slopes, sensitivity), len(p))

    def _at_rows(
        self, experiment: Experiment, p: Array, rtol: float
    ) -> tuple[tuple[Array, Array, Array, Array], Array]:
        """(t, y, u, p) and S."""
        method = Method(self.implicit, rtol, rtol * self._sizes, self._max_steps)
        rows = experiment.rows
        values = Integration(self._system, experiment, p, method).values
        y, sensitivity = self._system.split(values[rows])
        return (experiment.times[rows], y, experiment.inputs[rows], experiment.own(p)), sensitivity

    def _require_finite(self, times: Array, finite: NDArray[np.bool_]) -> None:
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            raise NoReferenceError(
                f"the solution fails at t = {times[row]:.6g}: the model of column "
                f"{self.problem.model.columns[column]!r}, or its derivative, is not finite there"
            )
