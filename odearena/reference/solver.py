"""The reference's first solve: outputs, residuals and their derivatives at any parameters."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Mask, norm
from odearena.model.experiment import Experiment
from odearena.model.likelihood import Likelihood, Local
from odearena.model.problem import Problem
from odearena.reference.equations import ReadingPoints, equations_of
from odearena.reference.integrate import Accuracy, Integration, Start
from odearena.reference.linearised import Linearised, Point, rows_of
from odearena.reference.sensitivity import Sensitivities
from odearena.reference.time_limit import Tick, ticker
from odearena.reference.trajectory import SMALLEST_THRESHOLD, Trajectory

# These are the two usual tolerances.
TIGHT = 1e-11
ROUGH = 1e-8
FEW_PARAMETERS = 12  # whose Jacobian costs no more than the adjoint
_MOST_STORED = 2e8  # numbers in one trajectory, which is 1.6 GB
_MOST_SOLVES = 8  # of one experiment, until the thresholds suit the solution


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
    def jacobian(self) -> Array:
        assert self.has_jacobian
        return self.slopes


class ReferenceSolver:
    """Solves one problem at any parameters.

    Each solve learns the scale of every unknown from the one before.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.likelihood = Likelihood.of(problem)
        self.equations = equations_of(problem)
        # Every parameter takes part, in units of its guess, and no two cancel but by chance.
        rng = np.random.default_rng(0)
        count = len(problem.parameters)
        self.direction = problem.sizes * rng.choice([-1, 1], count) * rng.uniform(0.6, 1.4, count)
        self.threshold_factor = 1.0
        # They go by the experiment's name, and "" has the latest, for one that is not solved yet.
        self._thresholds: dict[str, Array] = {}
        self._experiment_numbers = {
            experiment.name: number for number, experiment in enumerate(problem.experiments, 1)
        }
        numbers_per_step = 14 * self.equations.states + 20
        self._max_steps = _MOST_STORED / numbers_per_step

    def with_data(self, problem: Problem) -> "ReferenceSolver":
        """Returns a solver for a problem that differs only in its readings and weights."""
        other = copy(self)
        other.problem = problem
        other.likelihood = Likelihood.of(problem)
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
        problem = self.problem
        trajectories = []
        outputs = []
        terms = []
        slopes = []
        signals = []
        for experiment in problem.experiments:
            trajectory = self.trajectory(experiment, p, tol)
            at = trajectory.at_readings()
            is_present = experiment.weights > 0
            scales = np.sqrt(experiment.weights / problem.reading_count)
            values = self.equations.terms.values(*at)
            self._require_finite(at.t, np.isfinite(values))
            if jacobian:
                by_own_parameters = self._slopes_of_terms(trajectory, at, scales)
            else:
                by_own_parameters = self._gradient_of_mean(trajectory, at, scales, values)
            modelled = self.equations.outputs.values(*at.without_data)

            trajectories.append(trajectory)
            outputs.append(modelled[is_present])
            terms.append(scaled_by_reading(values, scales))
            slopes.append(experiment.among(by_own_parameters, len(p)))
            signals.append(scales * np.where(is_present, self._signals(at, modelled), 0))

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

    @np.errstate(all="ignore")  # what is not finite is found out
    def _slopes_of_terms(self, trajectory: Trajectory, at: ReadingPoints, scales: Array) -> Array:
        """Returns the Jacobian of one experiment's terms, laid out as `scaled_by_reading` does."""
        slopes = self._jacobian(self.equations.terms, trajectory, at)
        self._require_finite(at.t, np.asarray(np.isfinite(slopes).all(axis=-1)))
        return scaled_by_reading(slopes, scales)

    @np.errstate(all="ignore")
    def _gradient_of_mean(
        self, trajectory: Trajectory, at: ReadingPoints, scales: Array, values: Array
    ) -> Array:
        """Returns the gradient of one experiment's share of the mean, as a Jacobian of one row.

        That share is Σ scale² (r² + 2 log σ). So the seed on a residual r is 2 scale² r, and that
        on a log σ is 2 scale².
        """
        terms = self.equations.terms
        columns = scales.shape[1]
        factors = values.copy()
        factors[:, columns:] = 1
        seeds = 2 * np.tile(scales**2, terms.size // columns) * factors
        return self._by_adjoint(terms, trajectory, at, seeds[None])[None]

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
        for experiment in self.problem.experiments:
            at = self.trajectory(experiment, p, tol).at_readings()
            values = self.equations.residuals.values(*at)
            scales = np.sqrt(experiment.weights / self.problem.reading_count)
            parts.append((scales * values)[experiment.weights > 0])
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
        with np.errstate(all="ignore"):
            slopes = self._jacobian(outputs, trajectory, at)
        return outputs.values(*at), experiment.among(slopes, len(p))

    def trajectory(self, experiment: Experiment, p: Array, tol: float) -> Trajectory:
        """Solves one experiment at the problem's parameters p.

        It is solved again until no unknown's threshold was far above what its size asks for.
        """
        experiment_p = experiment.own(p)
        direction = experiment.own(self.direction)
        thresholds = self._thresholds.get(experiment.name, self._thresholds.get(""))
        if thresholds is None:
            thresholds = np.full(2 * self.equations.states, 1e-7)
        for _ in range(_MOST_SOLVES):
            accuracy = Accuracy(tol, self._tightened(thresholds), self._max_steps)
            integration = Integration(self.equations, experiment, experiment_p, direction, accuracy)
            trajectory = integration.trajectory(self.ticker("the first solve", experiment))
            for_readings = np.tile(self._thresholds_for_readings(trajectory), 2)
            wanted = np.minimum(trajectory.thresholds, for_readings)
            were_low_enough = (thresholds <= 100 * wanted).all()
            thresholds = np.where(np.isfinite(wanted), wanted / 10, thresholds)
            if were_low_enough:
                break
        self._thresholds |= {experiment.name: thresholds, "": thresholds}
        return replace(trajectory, thresholds=self._tightened(thresholds))

    def _tightened(self, thresholds: Array) -> Array:
        return np.maximum(self.threshold_factor * thresholds, SMALLEST_THRESHOLD)

    def solve_like(
        self, trajectory: Trajectory, experiment: Experiment, tol: float, start: Start | None = None
    ) -> Trajectory:
        """Solves a similar experiment with the trajectory's parameters and thresholds."""
        accuracy = Accuracy(tol, trajectory.thresholds, self._max_steps)
        integration = Integration(
            self.equations, experiment, trajectory.p, trajectory.direction, accuracy
        )
        return integration.trajectory(self.ticker("the first solve", experiment), start)

    def _thresholds_for_readings(self, trajectory: Trajectory) -> Array:
        """Returns the least size of each state that a residual feels.

        The log of a tiny state needs its digits, for example. A residual r feels a change of
        signal / |∂r/∂y|, or of the state's own size if that is larger.
        """
        at = trajectory.at_readings()
        columns, states, entries = self.equations.residuals.by_state
        with np.errstate(all="ignore"):
            signals = self._signals(at, self.equations.outputs.values(*at.without_data))
            largest = np.fmax.reduce(np.where(at.weights > 0, np.abs(signals), np.nan), initial=0)
            felt = largest[columns] / np.abs(entries(*at))
        felt = np.maximum(felt, np.abs(at.y[:, states]))
        least_felt = np.fmin.reduce(np.where(felt > 0, felt, np.inf), initial=np.inf)
        thresholds = np.full(self.equations.states, np.inf)
        np.fmin.at(thresholds, states, least_felt)
        return thresholds.clip(SMALLEST_THRESHOLD)

    def _signals(self, at: ReadingPoints, outputs: Array) -> Array:
        """Returns the outputs in units of sigma. On a log scale, an output counts as 1."""
        is_log = [noise.log for noise in self.problem.model.noise]
        with np.errstate(all="ignore"):  # in a gap
            return np.asarray(np.where(is_log, 1, outputs) / self.equations.sigmas(at))

    def _jacobian(self, function: Linearised, trajectory: Trajectory, at: Point) -> Array:
        """Returns the function's total derivatives at the points, by row, column and parameter."""
        times = at[0]
        shape = (len(times), function.size, len(trajectory.p))
        value_count = len(times) * function.size
        if value_count < len(trajectory.p) and self.equations.states > 200:
            seeds = np.eye(value_count).reshape(-1, len(times), function.size)
            return self._by_adjoint(function, trajectory, at, seeds).reshape(shape)
        tick = self.ticker("the sensitivities", trajectory.experiment)
        slopes = np.empty(shape)
        for rows, sensitivity in Sensitivities(self.equations, trajectory, times).forward(tick):
            slopes[rows] = np.moveaxis(function.total(rows_of(at, rows), sensitivity), 0, -1)
        return slopes

    def _by_adjoint(
        self, function: Linearised, trajectory: Trajectory, at: Point, seeds: Array
    ) -> Array:
        """Returns the derivatives by p of Σ seeds · function, for each set of seeds."""
        tick = self.ticker("the adjoint", trajectory.experiment)
        sensitivities = Sensitivities(self.equations, trajectory, at[0])
        through_y, _ = sensitivities.backward(function.pull("y", at, seeds), tick)
        return through_y + function.pull("p", at, seeds)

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
