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
    counts = [np.count_nonzero(each.weights) for each in problem.experiments]
    parts = np.split(residuals**2 * sum(counts), np.cumsum(counts)[:-1])
    return {
        e.name: float(np.sqrt(x.mean())) for e, x in zip(problem.experiments, parts, strict=True)
    }


def validate(problem: Problem, p: Array) -> Validation | None:
    """The shared parameters stay. Those that a held-out experiment has of its own are fitted."""
    if (held := problem.held_out) is None:
        return None
    known = problem.named(p)
    start = np.array([known.get(each.name, each.guess) for each in held.parameters])
    own = np.flatnonzero([each.name not in known for each in held.parameters])
    try:
        held = settled(held, start)
        if own.size:
            objective = _OfSome(ReferenceObjective(ReferenceSolver(held)), start, own)
            free = [held.parameters[k] for k in own]
            start[own] = minimise(objective, free, Optimizer("least-squares", 100), 1e-7).parameters
            require_settled_at(held, start)
        residuals = ReferenceSolver(held).residuals(start, ROUGH)
    except ReferenceTimeoutError:
        raise
    except (NoReferenceError, SolverError):
        residuals = np.full(held.reading_count, np.inf)
    residuals = np.where(np.isnan(residuals), np.inf, residuals)
    return Validation(start, rmse_by_experiment(held, residuals), norm(residuals))


@dataclass(frozen=True)
class _OfSome:
    """An objective in which only some parameters move."""

    whole: ReferenceObjective
    fixed: Array
    free: Indices

    @property
    def likelihood(self) -> Likelihood | None:
        return self.whole.likelihood

    def _point(self, p: Array) -> Array:
        point = self.fixed.copy()
        point[self.free] = p
        return point

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        residuals, jacobian = self.whole.residuals_and_jacobian(self._point(p))
        return residuals, jacobian[:, self.free]

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        loss, gradient = self.whole.loss_and_gradient(self._point(p))
        return loss, gradient[self.free]
