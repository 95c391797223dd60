"""The reference's first solve: outputs, residuals and their derivatives at any parameters."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, norm
from odearena.model.experiment import Experiment
from odearena.model.likelihood import Likelihood, Local
from odearena.model.problem import Problem
from odearena.reference.equations import equations_of
from odearena.reference.integrate import Accuracy, Integration, Start
from odearena.reference.linearised import Linearised, Point, rows_of
from odearena.reference.sensitivity import Sensitivities
from odearena.reference.time_limit import ticker
from odearena.reference.trajectory import SMALLEST, Trajectory

TIGHT, ROUGH = 1e-11, 1e-8
FEW_PARAMETERS = 12  # whose Jacobian costs no more than the adjoint
_STORED = 2e8  # numbers in one trajectory, which is 1.6 GB
_SIZINGS = 8  # solves at most, until the thresholds suit the solution


@dataclass(frozen=True)
class Solution:
    """One entry, or one row, for each reading.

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
    """Each solve learns the scale of every unknown from the one before."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.likelihood = problem, Likelihood.of(problem)
        self.equations = equations_of(problem)
        # Every parameter takes part, in units of its guess, and no two cancel but by chance.
        rng, count = np.random.default_rng(0), len(problem.parameters)
        self.direction = problem.sizes * rng.choice([-1, 1], count) * rng.uniform(0.6, 1.4, count)
        self.depth = 1.0  # what the thresholds are multiplied by
        self._thresholds: dict[str, Array] = {}
        self._numbers = {each.name: k for k, each in enumerate(problem.experiments, 1)}
        self._max_steps = _STORED / (14 * self.equations.states + 20)

    def with_data(self, problem: Problem) -> "ReferenceSolver":
        """For a problem that differs only in its readings and weights."""
        other = copy(self)
        other.problem, other.likelihood = problem, Likelihood.of(problem)
        return other

    def limited_by(self, solution: Solution) -> "ReferenceSolver":
        """For a search, in which a wild trial point is not worth far more steps than this took."""
        other, most = copy(self), max(len(each.starts) for each in solution.trajectories)
        other._max_steps = min(self._max_steps, 2000 + 30 * most)
        return other

    def solve(self, p: Array, tol: float = TIGHT, *, jacobian: bool = True) -> Solution:
        """Without the Jacobian, the gradient's cost does not grow with the parameters."""
        problem, terms = self.problem, self.equations.terms
        outputs, residuals, slopes, signals, trajectories = [], [], [], [], []
        for experiment in problem.experiments:
            trajectories.append(trajectory := self.trajectory(experiment, p, tol))
            at, present = trajectory.at_readings(), experiment.weights > 0
            root = np.sqrt(experiment.weights / problem.reading_count)
            values = terms.values(*at)
            self._require_finite(at[0], np.isfinite(values))
            with np.errstate(all="ignore"):
                if jacobian:
                    found = self._jacobian(terms, trajectory, at)
                    self._require_finite(at[0], np.isfinite(found).all(axis=-1))
                    found = of_readings(found, root)
                else:
                    pulls = values.copy()
                    pulls[:, root.shape[1] :] = 1
                    seeds = 2 * np.tile(root**2, terms.size // root.shape[1]) * pulls
                    found = self._pulled(terms, trajectory, at, seeds[None])[None]
            slopes.append(experiment.among(found, len(p)))
            modelled = self.equations.outputs.values(*at[:4])
            outputs.append(modelled[present])
            residuals.append(of_readings(values, root))
            signals.append(root * np.where(present, self._against_zero(at, modelled), 0))
        signal, present = np.concatenate(signals), problem.weights > 0
        counts = present.sum(axis=0)
        means = signal.sum(axis=0) / np.maximum(counts, 1)
        means[(counts < 3) | [each.log for each in problem.model.noise]] = 0
        deviations = np.where(present, signal - means, 0)
        spreads = np.hypot.reduce(deviations, initial=0.0) / np.sqrt(np.maximum(counts, 1))
        values, found = _with_sigmas(np.hstack(residuals)), np.hstack(slopes)
        loss, gradient, information = self._objective(p, values, found, jacobian=jacobian)
        return Solution(
            loss=loss,
            gradient=gradient,
            outputs=np.concatenate(outputs),
            residuals=values[0],
            slopes=found[0],
            log_sigmas=values[1],
            sigma_slopes=found[1] if len(found) > 1 else None,
            information=information,
            has_jacobian=jacobian,
            signal=norm(signal[present]),
            variation=norm(deviations[present]),
            spreads=np.broadcast_to(spreads, present.shape)[present],
            trajectories=trajectories,
        )

    @np.errstate(all="ignore")  # what is not finite is found out
    def _objective(
        self, p: Array, values: Array, slopes: Array, *, jacobian: bool
    ) -> tuple[float, Array, Array]:
        likelihood, residuals = self.likelihood, values[0]
        if likelihood and jacobian:
            return likelihood.local(p, values, _with_sigmas(slopes))
        gradient = 2 * residuals @ slopes[0] if jacobian else slopes[0].sum(axis=0)
        if not likelihood:
            return float(residuals @ residuals), gradient, slopes[0]
        prior, by_prior, _ = likelihood.priors(p)
        loss = likelihood.of_residuals(*values) + float(prior)
        return loss, gradient * likelihood.count / 2 + by_prior, slopes[0]

    def least_squares(self, solution: Solution) -> tuple[Array, Array]:
        """The residuals and the Jacobian for a Gauss-Newton step on the loss."""
        if not self.likelihood:
            return solution.residuals, solution.jacobian
        local = Local(solution.loss, solution.gradient, solution.information)
        return self.likelihood.as_least_squares(local)

    def residuals(self, p: Array, tol: float) -> Array:
        """The same, with no derivatives."""
        parts = []
        for each in self.problem.experiments:
            values = self.equations.residuals.values(*self.trajectory(each, p, tol).at_readings())
            parts.append(
                (np.sqrt(each.weights / self.problem.reading_count) * values)[each.weights > 0]
            )
        return np.concatenate(parts)

    def curve(self, experiment: Experiment, p: Array, tol: float = ROUGH) -> Array:
        """The outputs at every row, far more accurately than any estimate is."""
        at = self.trajectory(experiment, p, tol).at_readings()
        return self.equations.outputs.values(*at[:4])

    def states(self, experiment: Experiment, p: Array) -> Array:
        """The same for the states."""
        return self.trajectory(experiment, p, ROUGH).states(experiment.times[experiment.rows])

    def outputs_and_slopes(self, experiment: Experiment, p: Array) -> tuple[Array, Array]:
        """The same for the outputs with their derivatives by p."""
        trajectory, outputs = self.trajectory(experiment, p, ROUGH), self.equations.outputs
        at = trajectory.at_readings()[:4]
        with np.errstate(all="ignore"):
            slopes = self._jacobian(outputs, trajectory, at)
        return outputs.values(*at), experiment.among(slopes, len(p))

    def trajectory(self, experiment: Experiment, p: Array, tol: float) -> Trajectory:
        """It is solved again until no unknown's threshold was far above what its size asks for."""
        own, direction = experiment.own(p), experiment.own(self.direction)
        known = self._thresholds.get(experiment.name, self._thresholds.get(""))
        thresholds = np.full(2 * self.equations.states, 1e-7) if known is None else known
        for _ in range(_SIZINGS):
            accuracy = Accuracy(tol, np.maximum(self.depth * thresholds, SMALLEST), self._max_steps)
            integration = Integration(self.equations, experiment, own, direction, accuracy)
            trajectory = integration.trajectory(self.ticker("the first solve", experiment))
            wanted = np.minimum(
                trajectory.thresholds, np.tile(self._for_the_readings(trajectory), 2)
            )
            is_fine = (thresholds <= 100 * wanted).all()
            thresholds = np.where(np.isfinite(wanted), wanted / 10, thresholds)
            if is_fine:
                break
        self._thresholds |= {experiment.name: thresholds, "": thresholds}
        return replace(trajectory, thresholds=np.maximum(self.depth * thresholds, SMALLEST))

    def again(
        self, trajectory: Trajectory, experiment: Experiment, tol: float, start: Start | None = None
    ) -> Trajectory:
        """Solves a similar experiment with the trajectory's parameters and thresholds."""
        accuracy = Accuracy(tol, trajectory.thresholds, self._max_steps)
        integration = Integration(
            self.equations, experiment, trajectory.p, trajectory.direction, accuracy
        )
        return integration.trajectory(self.ticker("the first solve", experiment), start)

    def _for_the_readings(self, trajectory: Trajectory) -> Array:
        """The size of each state that a residual feels: the log of a tiny one needs its digits."""
        at, residuals = trajectory.at_readings(), self.equations.residuals
        _, states, entries = residuals.by_state
        thresholds = np.full(self.equations.states, np.inf)
        with np.errstate(all="ignore"):
            signals = self._against_zero(at, self.equations.outputs.values(*at[:4]))
            signal = np.fmax.reduce(np.where(at[5] > 0, np.abs(signals), np.nan), initial=0)
            felt = signal[residuals.by_state[0]] / np.abs(entries(*at))
        felt = np.maximum(felt, np.abs(at[1][:, states]))
        np.fmin.at(
            thresholds, states, np.fmin.reduce(np.where(felt > 0, felt, np.inf), initial=np.inf)
        )
        return thresholds.clip(SMALLEST)

    def _against_zero(self, at: Point, outputs: Array) -> Array:
        with np.errstate(all="ignore"):  # in a gap
            logs = [each.log for each in self.problem.model.noise]
            return np.asarray(np.where(logs, 1, outputs) / self.equations.sigmas(at))

    def _jacobian(self, function: Linearised, trajectory: Trajectory, at: Point) -> Array:
        """By row, column and parameter."""
        shape = (len(at[0]), function.size, len(trajectory.p))
        if shape[0] * shape[1] < shape[2] and self.equations.states > 200:
            seeds = np.eye(shape[0] * shape[1]).reshape(-1, *shape[:2])
            return self._pulled(function, trajectory, at, seeds).reshape(shape)
        tick, found = self.ticker("the sensitivities", trajectory.experiment), np.empty(shape)
        for rows, sensitivity in Sensitivities(self.equations, trajectory, at[0]).forward(tick):
            found[rows] = np.moveaxis(function.total(rows_of(at, rows), sensitivity), 0, -1)
        return found

    def _pulled(
        self, function: Linearised, trajectory: Trajectory, at: Point, seeds: Array
    ) -> Array:
        """The derivatives by p of each Σ seeds · function."""
        tick = self.ticker("the adjoint", trajectory.experiment)
        sensitivities = Sensitivities(self.equations, trajectory, at[0])
        through_y, _ = sensitivities.backward(function.pull("y", at, seeds), tick)
        return through_y + function.pull("p", at, seeds)

    def ticker(self, what: str, experiment: Experiment) -> Callable[[float], None]:
        if len(numbers := self._numbers) > 1 and experiment.name in numbers:
            what += f" of experiment {numbers[experiment.name]} of {len(numbers)}"
        return ticker(what)

    def _require_finite(self, times: Array, finite: Any) -> None:
        if not finite.all():
            (row, k), columns = np.argwhere(~finite)[0], self.problem.model.columns
            is_sigma, column = divmod(k, len(columns))
            cause = (
                f"the sigma of column {columns[column]!r} is not above 0"
                if is_sigma
                else f"the model of column {columns[column]!r}, or its derivative, is not finite"
            )
            raise NoReferenceError(f"the solution fails at t = {times[row]:.6g}: {cause} there")


def of_readings(terms: Array, roots: Array) -> Array:
    """Scaled, and without the gaps. A first axis has the residuals, and any logs of sigmas."""
    apart = terms.reshape(len(roots), -1, *roots.shape[1:], *terms.shape[2:]).swapaxes(0, 1)
    present = roots > 0
    return np.asarray(apart[:, present] * roots[present].reshape(-1, *[1] * (terms.ndim - 2)))


def _with_sigmas(terms: Array) -> Array:
    return terms if len(terms) == 2 else np.concatenate([terms, np.zeros_like(terms)])
