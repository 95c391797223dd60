"""What the data can tell apart near one point, read from the Jacobian of the residuals."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.reference.linearised import Linearised
from odearena.reference.solver import Solution

_NO_EFFECT = 1e-9  # of the signal, when the parameter changes by its own size
_SINGULAR = 1e-7  # well above the reference's error, and well below any fit's reach
_INVOLVED = 1e-4  # the share of a direction that lies in the null space


class Identifiability:
    """The columns of J are scaled to length 1 first, so that units play no part."""

    def __init__(self, problem: Problem, p: Array, solution: Solution) -> None:
        self._problem, self._p = problem, p
        self._loss, information = solution.loss, solution.information
        logs = [parameter.log for parameter in problem.parameters]
        sizes = np.where(logs, p, np.maximum(np.abs(p), problem.sizes))
        lengths = np.linalg.norm(information, axis=0)
        idle = lengths * sizes <= _NO_EFFECT * solution.signal
        self._units = np.where(idle, sizes, 1 / np.where(idle, 1, lengths))
        scaled = np.where(idle, 0.0, information * self._units)
        padding = np.zeros((len(p), len(p)))  # so that there is a singular value for each column
        _, singular, directions = np.linalg.svd(np.vstack([scaled, padding]), full_matrices=False)
        seen = singular > _SINGULAR
        self._null = directions[~seen]
        self.unseen = len(self._null)  # directions
        self._inverse_root = directions[seen] / singular[seen, None]
        self.freedom = problem.reading_count - int(seen.sum())

    def groups(self) -> list[list[str]]:
        """Parameters that can change together, or one alone, with no effect on the outputs."""
        linked = np.abs(self._null.T @ self._null) > _INVOLVED**2
        _, labels = connected_components(linked, directed=False)
        groups: dict[int, list[str]] = {}
        for k, parameter in enumerate(self._problem.parameters):
            if linked[k, k]:
                groups.setdefault(labels[k], []).append(parameter.name)
        return list(groups.values())

    def identifiable_scores(self) -> NDArray[np.bool_]:
        return self._identifiable(self._score_gradients())

    def standard_errors(self) -> dict[str, float]:
        """Of each parameter and scored quantity that is identifiable: √diag(s² G (JᵀJ)⁺ Gᵀ).

        The noise level s² is estimated from the residuals, so sigma sets relative weights only.
        A likelihood has its own sigmas, and Fisher's information takes the place of JᵀJ / s².
        """
        if self.freedom <= 0 and not self._problem.is_likelihood:
            return {}
        names = [*(each.name for each in self._problem.parameters), *self._problem.scores]
        gradients = np.vstack([np.eye(len(self._p)), self._score_gradients()])
        errors = self.spreads(gradients)
        known = self._identifiable(gradients)
        return {name: float(errors[k]) for k, name in enumerate(names) if known[k]}

    def spreads(self, gradients: Array) -> Array:
        """The standard errors of quantities with these gradients by p."""
        lengths = np.linalg.norm((gradients * self._units) @ self._inverse_root.T, axis=1)
        if self._problem.is_likelihood:
            return np.asarray(lengths / self._problem.reading_count**0.5)
        return np.asarray(np.sqrt(self._loss / self.freedom) * lengths)

    def _score_gradients(self) -> Array:
        problem, p = self._problem, self._p
        scored = Linearised(problem.model, problem.model.scored_nodes)
        experiments = problem.experiments if problem.fitted else problem.experiments[:1]
        unused = np.zeros(1), np.zeros((1, len(problem.model.states))), np.zeros((1, 0))
        slopes = [
            e.among(scored.by_parameter((*unused, e.own(p)))[:, 0].T, len(p)) for e in experiments
        ]
        return np.array([slopes[j][k] for j, k in problem.scores.values()]).reshape(-1, len(p))

    def _identifiable(self, gradients: Array) -> NDArray[np.bool_]:
        scaled = gradients * self._units
        hidden = np.linalg.norm(scaled @ self._null.T, axis=1)
        return np.asarray(hidden <= _INVOLVED * np.linalg.norm(scaled, axis=1))
