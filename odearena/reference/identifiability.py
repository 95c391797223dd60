"""What the data can tell apart near one point, read from the Jacobian of the residuals."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from odearena.model.arrays import Array, Mask
from odearena.model.problem import Problem
from odearena.reference.linearised import Linearised
from odearena.reference.solver import Solution

_NO_EFFECT = 1e-9  # of the signal, when the parameter changes by its own size
_SINGULAR = 1e-7  # well above the reference's error, and well below any fit's reach
_INVOLVED = 1e-4  # the share of a direction that lies in the null space


class Identifiability:
    """The singular value decomposition of the Jacobian J at p, and what follows from it.

    The columns of J are scaled to length 1 first, so that units play no part.
    """

    def __init__(self, problem: Problem, p: Array, solution: Solution) -> None:
        self._problem = problem
        self._p = p
        self._loss = solution.loss
        jacobian = solution.information

        is_log = [parameter.log for parameter in problem.parameters]
        sizes = np.where(is_log & (p > 0), p, np.maximum(np.abs(p), problem.sizes))
        lengths = np.linalg.norm(jacobian, axis=0)
        has_no_effect = lengths * sizes <= _NO_EFFECT * solution.signal
        self._units = np.where(has_no_effect, sizes, 1 / np.where(has_no_effect, 1, lengths))
        scaled = np.where(has_no_effect, 0.0, jacobian * self._units)

        padding = np.zeros((len(p), len(p)))  # so that there is a singular value for each column
        _, singular, directions = np.linalg.svd(np.vstack([scaled, padding]), full_matrices=False)
        is_seen = singular > _SINGULAR
        self._null_space = directions[~is_seen]
        self._inverse_root = directions[is_seen] / singular[is_seen, None]  # R with RᵀR = (JᵀJ)⁺
        self.unseen = len(self._null_space)  # the number of directions that the data do not see
        self.freedom = problem.reading_count - int(is_seen.sum())  # degrees of freedom

    def groups(self) -> list[list[str]]:
        """Names the parameters that can change, together or alone, without moving the outputs."""
        projection = self._null_space.T @ self._null_space
        is_linked = np.abs(projection) > _INVOLVED**2
        _, labels = connected_components(is_linked, directed=False)
        groups: dict[int, list[str]] = {}
        for k, parameter in enumerate(self._problem.parameters):
            if is_linked[k, k]:
                groups.setdefault(labels[k], []).append(parameter.name)
        return list(groups.values())

    def identifiable_scores(self) -> Mask:
        """Tells for each scored quantity whether the data determine it."""
        return self._is_identifiable(self._score_gradients())

    def standard_errors(self) -> dict[str, float]:
        """Returns √diag(s² G (JᵀJ)⁺ Gᵀ) for each identifiable parameter and scored quantity.

        G has their gradients by p. The noise level s² is estimated from the residuals, so sigma
        sets relative weights only. A likelihood has its own sigmas, and Fisher's information takes
        the place of JᵀJ / s².
        """
        problem = self._problem
        if not self._knows_the_noise:
            return {}
        names = [*(parameter.name for parameter in problem.parameters), *problem.scores]
        gradients = np.vstack([np.eye(len(self._p)), self._score_gradients()])
        errors = self.spreads(gradients)
        is_identifiable = self._is_identifiable(gradients)
        return {name: float(errors[k]) for k, name in enumerate(names) if is_identifiable[k]}

    def covariance(self) -> Array | None:
        """Returns s² (JᵀJ)⁺, or None if the readings are too few to estimate s².

        A parameter that has no standard error has NaN in its row and its column.
        """
        if not self._knows_the_noise:
            return None
        gradients = np.eye(len(self._p))
        root = self._covariance_root(gradients)
        is_identifiable = self._is_identifiable(gradients)
        return np.where(np.outer(is_identifiable, is_identifiable), root @ root.T, np.nan)

    def spreads(self, gradients: Array) -> Array:
        """Returns the standard errors of quantities that have these gradients by p."""
        return np.asarray(np.linalg.norm(self._covariance_root(gradients), axis=1))

    @property
    def _knows_the_noise(self) -> bool:
        return self.freedom > 0 or self._problem.is_likelihood

    def _covariance_root(self, gradients: Array) -> Array:
        """Returns A such that A Aᵀ is the covariance of quantities with these gradients by p."""
        root = (gradients * self._units) @ self._inverse_root.T
        if self._problem.is_likelihood:
            return np.asarray(root / self._problem.reading_count**0.5)
        return np.asarray(np.sqrt(self._loss / self.freedom) * root)

    def _score_gradients(self) -> Array:
        """Returns the gradient by p of each scored quantity."""
        problem = self._problem
        p = self._p
        scored = Linearised(problem.model, problem.model.scored_nodes)
        # A scored quantity depends on p alone.
        unused = (np.zeros(1), np.zeros((1, len(problem.model.states))), np.zeros((1, 0)))
        by_experiment = []
        for experiment in problem.experiments if problem.fitted else problem.experiments[:1]:
            slopes = scored.by_parameter((*unused, experiment.own(p)))[:, 0].T
            by_experiment.append(experiment.among(slopes, len(p)))
        gradients = [by_experiment[number][score] for number, score in problem.scores.values()]
        return np.array(gradients).reshape(-1, len(p))

    def _is_identifiable(self, gradients: Array) -> Mask:
        """Tells for each gradient whether it has next to no part in the null space."""
        scaled = gradients * self._units
        in_null_space = np.linalg.norm(scaled @ self._null_space.T, axis=1)
        return np.asarray(in_null_space <= _INVOLVED * np.linalg.norm(scaled, axis=1))
