"""The reference's first solve: outputs, residuals and their derivatives at any parameters."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Mask, norm
from odearena.model.experiment import Experiment
from odearena.model.likelihood import Likelihood, Local
from odearena.model.problem import Problem
from odearena.reference.courses import Course, courses_of
from odearena.reference.derivatives import Derivatives
from odearena.reference.equations import equations_of
from odearena.reference.helpers import on_all_cores
from odearena.reference.integrate import Accuracy, Integration, Start
from odearena.reference.integrator import Integrator
from odearena.reference.sensitivity import AtTrunks
from odearena.reference.time_limit import Tick, ticker
from odearena.reference.trajectory import SMALLEST_THRESHOLD, Trajectory

# These are the two usual tolerances.
TIGHT = 1e-11
ROUGH = 1e-8
FEW_PARAMETERS = 12  # whose Jacobian costs no more than the adjoint
_LEAST_RESIDUAL = 0.01  # of its column's spread
_MOST_STORED = 2e8  # numbers in one trajectory, which is 1.6 GB

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Solution:
    """The first solve of all experiments. Its arrays have an entry or a row for each reading.

    The residuals are scaled so that their squares add up to a mean. Where a sigma is fitted, the
    mean of 2 log σ is added to that. The loss is this mean, or the likelihood that follows from it.
    """

    loss: float
    gradient: Array
    outputs: Array
    residuals: Array
    slopes: Array  # of the residuals by p; from the adjoint, those of each experiment's mean
    log_sigmas: Array  # scaled as the residuals are, and 0 where sigma is known
    sigma_slopes: Array | None  # with the Jacobian, if a sigma is fitted
    information: Array  # with the Jacobian: that itself, or Local.information
    has_jacobian: bool
    signal: float  # the norm of the outputs, scaled as the residuals are
    variation: float  # the same, about each column's mean
    spreads: Array  # the root mean square of that in each reading's column
    trajectories: list[Trajectory]

    @property
    def mean_square(self) -> float:
        return float(self.residuals @ self.residuals)

    @property
    def misfit(self) -> float:
        """This is the norm of the residuals, or a share of the outputs if they are next to 0."""
        return max(norm(self.residuals), 0.1 * self.variation, 1e-5 * self.signal)

    @property
    def least_residuals(self) -> Array:
        """These are the residuals' sizes, but no less than a solver's own error would leave."""
        return np.maximum(np.abs(self.residuals), _LEAST_RESIDUAL * self.spreads)

    @property
    def jacobian(self) -> Array:
        assert self.has_jacobian
        return self.slopes


class _Part(NamedTuple):
    """One experiment's share of a solution."""

    outputs: Array
    terms: Array
    slopes: Array
    signals: Array


class ReferenceSolver:
    """Solves one problem at any parameters."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.likelihood = Likelihood.of(problem)
        self.equations = equations_of(problem)
        # Every parameter takes part, in units of its guess, and no two cancel but by chance.
        rng = np.random.default_rng(0)
        count = len(problem.parameters)
        self.direction = problem.sizes * rng.choice([-1, 1], count) * rng.uniform(0.6, 1.4, count)
        self.threshold_factor = 1.0
        self.courses = courses_of(self.equations, problem.experiments)
        self._integrator = Integrator(self.equations)
        self._experiment_numbers = {
            experiment.name: number for number, experiment in enumerate(problem.experiments, 1)
        }
        numbers_per_step = 14 * self.equations.states + 20
        self._max_steps = _MOST_STORED / numbers_per_step

    @cached_property
    def is_driving(self) -> Mask:
        """Tells for each of the problem's parameters whether any state depends on it."""
        is_driving = np.zeros(len(self.problem.parameters), bool)
        for experiment in self.problem.experiments:
            places = experiment.own(np.arange(len(is_driving)))
            is_driving[places[self.equations.driving_parameters]] = True
        return is_driving

    def with_data(self, problem: Problem) -> "ReferenceSolver":
        """Returns a solver for a problem that differs only in its readings and weights."""
        other = copy(self)
        other.problem = problem
        other.likelihood = Likelihood.of(problem)
        other.courses = courses_of(self.equations, problem.experiments)
        return other

    def limited_by(self, solution: Solution) -> "ReferenceSolver":
        """Returns a solver that gives up after far more steps than this solution took.

        In a search, a wild trial point is not worth more than that.
        """
        most_steps = max(trajectory.step_count for trajectory in solution.trajectories)
        other = copy(self)
        other._max_steps = min(self._max_steps, 2000 + 30 * most_steps)
        return other

    def solve(self, p: Array, tol: float = TIGHT, *, jacobian: bool = True) -> Solution:
        """Solves every experiment at p, with the loss and its gradient.

        Without the Jacobian, the adjoint gives the gradient, at a cost that does not grow with the
        number of parameters.
        """
        work = partial(self._solve_course, p, tol, {}, jacobian=jacobian)
        longest, by_course = zip(*on_all_cores(work, self.courses), strict=True)
        trajectories = self._of_experiments(longest)
        outputs, terms, slopes, signals = zip(*self.in_order(by_course), strict=True)

        signal, variation, spreads = self._sizes_of_signal(np.concatenate(signals))
        all_terms = _with_log_sigmas(np.hstack(terms))
        all_slopes = np.hstack(slopes)
        loss, gradient, information = self._objective(p, all_terms, all_slopes, jacobian=jacobian)
        return Solution(
            loss=loss,
            gradient=gradient,
            outputs=np.concatenate(outputs),
            residuals=all_terms[0],
            slopes=all_slopes[0],
            log_sigmas=all_terms[1],
            sigma_slopes=all_slopes[1] if len(all_slopes) > 1 else None,
            information=information,
            has_jacobian=jacobian,
            signal=signal,
            variation=variation,
            spreads=spreads,
            trajectories=trajectories,
        )

    def members(self, course: Course) -> list[Experiment]:
        """Returns the experiments that take the course. The longest is first."""
        return [self.problem.experiments[number] for number in course]

    def in_order(self, by_course: Iterable[Sequence[_Item]]) -> list[_Item]:
        """Takes something for each member of each course, and lists those as the problem does."""
        by_number = dict(zip(chain(*self.courses), chain(*by_course), strict=True))
        return [by_number[number] for number in sorted(by_number)]

    def _of_experiments(self, longest: Sequence[Trajectory]) -> list[Trajectory]:
        """Takes the trajectory of each course, and returns that of each experiment."""
        by_course = []
        for course, trajectory in zip(self.courses, longest, strict=True):
            members = self.members(course)
            if self.threshold_factor == 1:  # a helper may have learnt them
                self._integrator.thresholds[members[0].name] = trajectory.thresholds
            by_course.append(trajectory.of_members(members))
        return self.in_order(by_course)

    @np.errstate(all="ignore")  # what is not finite is found out
    def _solve_course(
        self, p: Array, tol: float, at_trunks: AtTrunks, course: Course, *, jacobian: bool
    ) -> tuple[Trajectory, list[_Part]]:
        terms = self.equations.terms
        members = self.members(course)
        trajectory = self.of_course(members, p, tol)
        points = [of_member.at_readings() for of_member in trajectory.of_members(members)]
        values = [terms.values(*at) for at in points]
        for at, of_member in zip(points, values, strict=True):
            self._require_finite(at.t, np.isfinite(of_member))
        scales = [np.sqrt(at.weights / self.problem.reading_count) for at in points]

        shared = at_trunks if len(self.courses) > 1 else None
        derivatives = Derivatives(self.equations, trajectory, terms, points, shared)
        tick = self.ticker("the sensitivities" if jacobian else "the adjoint", members[0])
        if jacobian:
            slopes = derivatives.jacobians(tick)
            for at, of_member in zip(points, slopes, strict=True):
                self._require_finite(at.t, np.asarray(np.isfinite(of_member).all(axis=-1)))
            slopes = list(map(scaled_by_reading, slopes, scales))
        else:
            gradients = derivatives.gradients(list(map(_seeds_of_mean, values, scales)), tick)
            slopes = list(gradients[:, None, None])

        parts = []
        for k, (member, at) in enumerate(zip(members, points, strict=True)):
            is_present = member.weights > 0
            modelled = self.equations.outputs.values(*at.without_data)
            signals = scales[k] * np.where(is_present, self.equations.signals(at, modelled), 0)
            scaled = scaled_by_reading(values[k], scales[k])
            parts.append(
                _Part(modelled[is_present], scaled, member.among(slopes[k], len(p)), signals)
            )
        return trajectory, parts

    def _sizes_of_signal(self, signals: Array) -> tuple[float, float, Array]:
        """Returns the `signal`, the `variation` and the `spreads` of a solution."""
        is_present = self.problem.weights > 0
        counts = is_present.sum(axis=0)
        means = signals.sum(axis=0) / np.maximum(counts, 1)
        is_log = [noise.log for noise in self.problem.model.noise]
        means[(counts < 3) | is_log] = 0
        deviations = np.where(is_present, signals - means, 0)
        by_column = np.hypot.reduce(deviations, initial=0.0) / np.sqrt(np.maximum(counts, 1))
        spreads = np.broadcast_to(by_column, is_present.shape)[is_present]
        return norm(signals[is_present]), norm(deviations[is_present]), spreads

    @np.errstate(all="ignore")  # what is not finite is found out
    def _objective(
        self, p: Array, terms: Array, slopes: Array, *, jacobian: bool
    ) -> tuple[float, Array, Array]:
        """Returns the `loss`, the `gradient` and the `information` of a solution."""
        likelihood = self.likelihood
        if likelihood and jacobian:
            return likelihood.local(p, terms, _with_log_sigmas(slopes))
        residuals, log_sigmas = terms
        gradient_of_mean = 2 * residuals @ slopes[0] if jacobian else slopes[0].sum(axis=0)
        if not likelihood:
            return float(residuals @ residuals), gradient_of_mean, slopes[0]
        prior, prior_gradient, _ = likelihood.priors(p)
        loss = likelihood.of_residuals(residuals, log_sigmas) + float(prior)
        return loss, gradient_of_mean * likelihood.count / 2 + prior_gradient, slopes[0]

    def least_squares(self, solution: Solution) -> tuple[Array, Array]:
        """Returns the residuals and the Jacobian for a Gauss-Newton step on the loss."""
        if not self.likelihood:
            return solution.residuals, solution.jacobian
        local = Local(solution.loss, solution.gradient, solution.information)
        return self.likelihood.as_least_squares(local)

    def residuals(self, p: Array, tol: float) -> Array:
        """Returns the residuals that `solve` would, without the cost of their derivatives."""
        parts = []
        for trajectory in self.trajectories(p, tol):
            at = trajectory.at_readings()
            values = self.equations.residuals.values(*at)
            scales = np.sqrt(at.weights / self.problem.reading_count)
            parts.append((scales * values)[at.weights > 0])
        return np.concatenate(parts)

    def curve(self, experiment: Experiment, p: Array, tol: float = ROUGH) -> Array:
        """Returns the outputs at every row, far more accurately than any estimate is known."""
        at = self.trajectory(experiment, p, tol).at_readings()
        return self.equations.outputs.values(*at.without_data)

    def states(self, experiment: Experiment, p: Array) -> Array:
        """Returns the states at every row, as accurately as `curve` does the outputs."""
        return self.trajectory(experiment, p, ROUGH).states(experiment.times[experiment.rows])

    def outputs_and_slopes(self, experiment: Experiment, p: Array) -> tuple[Array, Array]:
        """Returns the outputs at every row, and their derivatives by row, column and parameter."""
        outputs = self.equations.outputs
        trajectory = self.trajectory(experiment, p, ROUGH)
        at = trajectory.at_readings().without_data
        derivatives = Derivatives(self.equations, trajectory, outputs, [at])
        with np.errstate(all="ignore"):
            (slopes,) = derivatives.jacobians(self.ticker("the sensitivities", experiment))
        return outputs.values(*at), experiment.among(slopes, len(p))

    def trajectories(self, p: Array, tol: float) -> list[Trajectory]:
        """Solves every experiment at p, without any derivatives."""
        work = partial(self.of_course, p=p, tol=tol)
        return self._of_experiments(on_all_cores(work, [*map(self.members, self.courses)]))

    def trajectory(self, experiment: Experiment, p: Array, tol: float) -> Trajectory:
        """Solves one experiment at the problem's parameters p."""
        return self.of_course([experiment], p, tol)

    def of_course(self, members: Sequence[Experiment], p: Array, tol: float) -> Trajectory:
        """Solves the first experiment of a course, accurately enough for the readings of all."""

        def accuracy_with(thresholds: Array) -> Accuracy:
            lowered = np.maximum(self.threshold_factor * thresholds, SMALLEST_THRESHOLD)
            return Accuracy(tol, lowered, self._max_steps)

        longest = members[0]
        tick = self.ticker("the first solve", longest)
        return self._integrator.trajectory(
            members, longest.own(p), longest.own(self.direction), accuracy_with, tick
        )

    def solve_like(
        self, trajectory: Trajectory, experiment: Experiment, tol: float, start: Start | None = None
    ) -> Trajectory:
        """Solves a similar experiment with the trajectory's parameters and thresholds."""
        accuracy = Accuracy(tol, trajectory.thresholds, self._max_steps)
        integration = Integration(
            self.equations, experiment, trajectory.p, trajectory.direction, accuracy
        )
        return integration.trajectory(self.ticker("the first solve", experiment), start)

    def ticker(self, solve: str, experiment: Experiment) -> Tick:
        """Starts the clock for a solve, whose name gains the number of the experiment."""
        numbers = self._experiment_numbers
        if len(numbers) > 1 and experiment.name in numbers:
            solve += f" of experiment {numbers[experiment.name]} of {len(numbers)}"
        return ticker(solve)

    def _require_finite(self, times: Array, is_finite: Mask) -> None:
        """Names the first term that is not finite. `is_finite` is by row and term."""
        if is_finite.all():
            return
        row, term = np.argwhere(~is_finite)[0]
        columns = self.problem.model.columns
        column = columns[term % len(columns)]
        if term < len(columns):
            cause = f"the model of column {column!r}, or its derivative, is not finite"
        else:
            cause = f"the sigma of column {column!r} is not above 0"
        raise NoReferenceError(f"the solution fails at t = {times[row]:.6g}: {cause} there")


def _seeds_of_mean(values: Array, scales: Array) -> Array:
    """Returns the derivatives of an experiment's share of the mean by its terms.

    That share is Σ scale² (r² + 2 log σ). So the seed on a residual r is 2 scale² r, and that on a
    log σ is 2 scale².
    """
    columns = scales.shape[1]
    factors = values.copy()
    factors[:, columns:] = 1
    return np.asarray(2 * np.tile(scales**2, values.shape[1] // columns) * factors)


def scaled_by_reading(terms: Array, scales: Array) -> Array:
    """Multiplies terms by their readings' scales, and leaves the gaps out.

    `terms` is by row and term, and may have further axes. The result is by kind and reading, where
    the first kind is the residuals and any second is the logs of the sigmas.
    """
    rows, columns = scales.shape
    further_axes = terms.shape[2:]
    by_kind = terms.reshape(rows, -1, columns, *further_axes).swapaxes(0, 1)
    is_present = scales > 0
    factors = scales[is_present].reshape(-1, *(1 for _ in further_axes))
    return np.asarray(by_kind[:, is_present] * factors)


def _with_log_sigmas(terms: Array) -> Array:
    """Adds zeros for the logs of the sigmas, where none is fitted."""
    return terms if len(terms) == 2 else np.concatenate([terms, np.zeros_like(terms)])
