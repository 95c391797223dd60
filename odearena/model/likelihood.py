"""The negative log-likelihood of a problem's readings, with its priors.

With a residual r and a sigma σ, a reading adds r² / 2 + log σ and a constant. The arguments here
are as in a mean square: each r, and each log σ, is multiplied by √(weight / readings).
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.noise import LIFT
from odearena.model.priors import Prior
from odearena.model.problem import Problem

_OFFSET = 500  # for each reading: no likelihood in floating point gains that much from one


class Local(NamedTuple):
    """The objective near a point."""

    loss: float
    gradient: Array
    information: Array  # A, where AᵀA is Fisher's information over the number of readings


class Likelihood:
    def __init__(self, problem: Problem) -> None:
        model, weights, readings = problem.model, problem.weights, problem.readings
        present, self.count = weights > 0, problem.reading_count
        flags = np.array([(n.fitted is not None, n.log, n.laplace) for n in model.noise]).T
        fitted, log, self._laplace = (np.broadcast_to(x, present.shape)[present] for x in flags)
        w, known = weights[present], model.spreads(readings)[present]
        self.roots = np.sqrt(w / self.count)
        self._lift = LIFT * float(w[fitted].sum()) / 2
        self.constant = float(
            np.where(self._laplace, math.log(2), math.log(math.tau) / 2).sum()
            + np.log(known[~fitted] / np.sqrt(w[~fitted])).sum()
            + np.log(readings[present][log]).sum()  # the Jacobian of the transformation
        )
        places: dict[Prior, list[int]] = defaultdict(list)
        for k, each in enumerate(problem.parameters):
            if prior := problem.priors.get(each.name):
                places[prior].append(k)
        self._priors = [(prior, np.array(ks)) for prior, ks in places.items()]

    @staticmethod
    def of(problem: Problem) -> "Likelihood | None":
        """None if the loss is a mean square."""
        return Likelihood(problem) if problem.is_likelihood else None

    @property
    def offset(self) -> float:
        """By which the sum of squares in `as_least_squares` exceeds the loss."""
        return float(_OFFSET * self.count)

    def of_backend(self, mean: float) -> float:
        """Without the priors, from a backend's mean of weights × residuals²."""
        return mean * self.count / 2 - self._lift + self.constant

    def of_residuals(self, residuals: Array, log_sigmas: Array) -> float:
        """Without the priors."""
        mean = residuals @ residuals / 2 + self.roots @ log_sigmas
        return float(self.count * mean + self.constant)

    def chi2(self, residuals: Array) -> float:
        return float(self.count * np.sum((residuals * self._stretch(residuals) ** 0.5) ** 2))

    def _stretch(self, residuals: Array) -> Array:
        """Under Laplace's law, a residual r stands for a misfit of r |r| / 2 sigmas."""
        return np.where(self._laplace, (residuals / self.roots) ** 2 / 4, 1.0)

    def priors(self, p: Array) -> tuple[Any, Array, Array]:
        """Minus their log, its gradient, and the root of their information. p may have rows."""
        found = np.zeros((3, *p.shape))
        for prior, places in self._priors:
            found[..., places] = prior.at(p[..., places])
        return found[0].sum(axis=-1), found[1], found[2]

    def with_priors(self, p: Array, mean: Any, gradient: Array) -> tuple[Any, Array]:
        """The loss and its gradient, from a backend's."""
        loss, gradient = self.of_backend(mean), gradient * (self.count / 2)
        if not self._priors:
            return loss, gradient
        value, slopes, _ = self.priors(p)
        return loss + value, gradient + slopes

    def local(self, p: Array, values: Array, slopes: Array) -> Local:
        """The first axis of both has the residuals, and then the logs of the sigmas."""
        (residuals, log_sigmas), (by_residuals, by_logs) = values, slopes
        prior, by_prior, sureness = self.priors(p)
        gradient = self.count * (residuals @ by_residuals + self.roots @ by_logs) + by_prior
        # The change of the model's value in sigmas, and that of the sigma, inform independently.
        r, laplace = (residuals / self.roots)[:, None], self._laplace[:, None]
        of_value = np.where(
            laplace, np.abs(r) * (by_residuals + r / 2 * by_logs), by_residuals + r * by_logs
        )
        of_sigma = (np.where(laplace, 1, 2**0.5) * by_logs)[by_logs.any(axis=1)]
        of_priors = np.diag(sureness / self.count**0.5)[sureness > 0]
        loss = self.of_residuals(residuals, log_sigmas) + float(prior)
        return Local(loss, gradient, np.vstack([of_value, of_sigma, of_priors]))

    def as_least_squares(self, local: Local) -> tuple[Array, Array]:
        """Residuals and a Jacobian on which a Gauss-Newton step is one of Fisher's scoring.

        One residual carries the loss and its gradient, and the others, all 0, the curvature.
        """
        root = np.sqrt(local.loss + self.offset)
        rows = [local.gradient / (2 * root), local.information * (self.count / 2) ** 0.5]
        return np.append(root, np.zeros(len(local.information))), np.vstack(rows)


def loss_scale(problem: Problem, loss: float) -> float:
    """What a change of the loss is relative to: 1% of it is 1% of the mean square."""
    return problem.reading_count / 2 if problem.is_likelihood else loss


def with_terms_apart(problem: Problem) -> Problem:
    """Least squares with twice the columns: the residuals, and then the logs of the sigmas."""
    model, graph = problem.model, Graph(problem.model.nodes)
    for name in ("readings", "weights"):  # generated code goes by the declared lengths
        graph.variable(name, len(model.term_nodes) - 1)
    doubled = ("columns", "sigmas", "output_nodes", "noise")
    twice = {name: getattr(model, name) * 2 for name in doubled}
    experiments = tuple(
        replace(each, readings=np.tile(each.readings, 2), weights=np.tile(each.weights, 2))
        for each in problem.experiments
    )
    model = replace(model, nodes=tuple(graph.nodes), residual_nodes=model.term_nodes, **twice)
    return replace(problem, model=model, experiments=experiments, is_likelihood=False)
