"""How well fitted parameters predict each experiment, the held-out ones too."""

from dataclasses import dataclass

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError, SolverError
from odearena.fitting.optimizer import Optimizer, minimise
from odearena.model.arrays import Array, Indices, norm
from odearena.model.likelihood import Likelihood
from odearena.model.problem import Problem
from odearena.reference.optimum import ReferenceObjective
from odearena.reference.settling import require_settled_at, settled
from odearena.reference.solver import ROUGH, ReferenceSolver


@dataclass(frozen=True)
class Validation:
    parameters: Array  # of the held-out problem
    by_experiment: dict[str, float]  # the RMS residual; infinite if the model has no solution there
    rmse: float


def rmse_by_experiment(problem: Problem, residuals: Array) -> dict[str, float]:
    """Returns each experiment's RMS residual, from residuals whose squares add up to a mean."""
    counts = [np.count_nonzero(experiment.weights) for experiment in problem.experiments]
    squares = np.split(residuals**2 * sum(counts), np.cumsum(counts)[:-1])
    return {
        experiment.name: float(np.sqrt(part.mean()))
        for experiment, part in zip(problem.experiments, squares, strict=True)
    }


def validate(problem: Problem, p: Array) -> Validation | None:
    """Predicts the held-out experiments from p, or returns None if there are none.

    The shared parameters stay. Those that a held-out experiment has of its own are fitted.
    """
    held_out = problem.held_out
    if held_out is None:
        return None
    known = problem.named(p)
    parameters = held_out.parameters
    values = np.array([known.get(parameter.name, parameter.guess) for parameter in parameters])
    free = np.flatnonzero([parameter.name not in known for parameter in parameters])
    try:
        held_out = settled(held_out, values)
        if free.size:
            values[free] = _fit_some(held_out, values, free)
            require_settled_at(held_out, values)
        residuals = ReferenceSolver(held_out).residuals(values, ROUGH)
    except ReferenceTimeoutError:
        raise
    except (NoReferenceError, SolverError):
        residuals = np.full(held_out.reading_count, np.inf)
    residuals = np.where(np.isnan(residuals), np.inf, residuals)
    return Validation(values, rmse_by_experiment(held_out, residuals), norm(residuals))


def _fit_some(problem: Problem, values: Array, free: Indices) -> Array:
    """Returns the best values of the `free` parameters, with the others held at `values`."""
    objective = _PartlyFixed(ReferenceObjective(ReferenceSolver(problem)), values, free)
    parameters = [problem.parameters[k] for k in free]
    return minimise(objective, parameters, Optimizer("least-squares", 100), 1e-7).parameters


@dataclass(frozen=True)
class _PartlyFixed:
    """An objective in which only some parameters move."""

    whole: ReferenceObjective
    fixed: Array
    free: Indices

    @property
    def likelihood(self) -> Likelihood | None:
        return self.whole.likelihood

    def _all_parameters(self, p: Array) -> Array:
        values = self.fixed.copy()
        values[self.free] = p
        return values

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        residuals, jacobian = self.whole.residuals_and_jacobian(self._all_parameters(p))
        return residuals, jacobian[:, self.free]

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        loss, gradient = self.whole.loss_and_gradient(self._all_parameters(p))
        return loss, gradient[self.free]
