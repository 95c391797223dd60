"""The negative log-likelihood of a problem's readings, with its priors.

With a residual r and a sigma σ, a reading adds r² / 2 + log σ and a constant. The arguments here
are as in a mean square: each r, and each log σ, is multiplied by √(weight / readings).
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array, Mask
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
    """Turns the mean square that a backend computes into a problem's negative log-posterior.

    Attributes:
        count: The number of readings.
        roots: For each reading, √(weight / count).
        constant: The part of the loss that no parameter changes, without the priors'.
    """

    def __init__(self, problem: Problem) -> None:
        model = problem.model
        readings = problem.readings
        present = problem.weights > 0

        def by_reading(by_column: list[bool]) -> Mask:
            return np.broadcast_to(by_column, present.shape)[present]

        is_fitted = by_reading([noise.fitted is not None for noise in model.noise])
        is_log = by_reading([noise.log for noise in model.noise])
        self._laplace = by_reading([noise.laplace for noise in model.noise])
        weights = problem.weights[present]
        spreads = model.spreads(readings)[present]
        known_sigmas = spreads[~is_fitted] / np.sqrt(weights[~is_fitted])

        self.count = problem.reading_count
        self.roots = np.sqrt(weights / self.count)
        self._lift = LIFT * float(weights[is_fitted].sum()) / 2
        self.constant = float(
            np.where(self._laplace, math.log(2), math.log(math.tau) / 2).sum()
            + np.log(known_sigmas).sum()
            + np.log(readings[present][is_log]).sum()  # the Jacobian of the transformation
        )

        places_by_prior: dict[Prior, list[int]] = defaultdict(list)
        for place, parameter in enumerate(problem.parameters):
            if parameter.name in problem.priors:
                places_by_prior[problem.priors[parameter.name]].append(place)
        self._priors = [(prior, np.array(places)) for prior, places in places_by_prior.items()]

    @staticmethod
    def of(problem: Problem) -> "Likelihood | None":
        """The problem's likelihood, or None if its loss is a mean square."""
        return Likelihood(problem) if problem.is_likelihood else None

    @property
    def offset(self) -> float:
        """The amount by which the sum of squares in `as_least_squares` exceeds the loss."""
        return float(_OFFSET * self.count)

    def of_backend(self, mean: float) -> float:
        """The loss without the priors, from a backend's mean of weights × residuals²."""
        return mean * self.count / 2 - self._lift + self.constant

    def of_residuals(self, residuals: Array, log_sigmas: Array) -> float:
        """The loss without the priors, from each reading's residual and log(sigma)."""
        mean = residuals @ residuals / 2 + self.roots @ log_sigmas
        return float(self.count * mean + self.constant)

    def chi2(self, residuals: Array) -> float:
        """The sum of the squared misfits, each in units of its sigma."""
        return float(self.count * np.sum((residuals * self._stretch(residuals) ** 0.5) ** 2))

    def _stretch(self, residuals: Array) -> Array:
        """Under Laplace's law, a residual r stands for a misfit of r |r| / 2 sigmas."""
        return np.where(self._laplace, (residuals / self.roots) ** 2 / 4, 1.0)

    def priors(self, p: Array) -> tuple[Any, Array, Array]:
        """Evaluates the priors at p, which may have rows.

        Returns:
            Minus the log of their joint density, the gradient of that, and the square root of
            their information about each parameter.
        """
        terms = np.zeros((3, *p.shape))
        for prior, places in self._priors:
            terms[..., places] = prior.at(p[..., places])
        values, gradient, information_roots = terms
        return values.sum(axis=-1), gradient, information_roots

    def local(self, p: Array, values: Array, slopes: Array) -> Local:
        """The loss, its gradient and the information at p.

        Args:
            p: The parameters.
            values: The residuals and the logs of the sigmas, of shape (2, count).
            slopes: Their derivatives by p, of shape (2, count, P).
        """
        residuals, log_sigmas = values
        by_residuals, by_logs = slopes
        prior, by_prior, prior_roots = self.priors(p)
        gradient = self.count * (residuals @ by_residuals + self.roots @ by_logs) + by_prior
        # The change of the model's value in sigmas, and that of the sigma, inform independently.
        r = (residuals / self.roots)[:, None]
        laplace = self._laplace[:, None]
        of_value = np.where(
            laplace, np.abs(r) * (by_residuals + r / 2 * by_logs), by_residuals + r * by_logs
        )
        of_sigma = (np.where(laplace, 1, 2**0.5) * by_logs)[by_logs.any(axis=1)]
        of_priors = np.diag(prior_roots / self.count**0.5)[prior_roots > 0]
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
    """The scale of a change in the loss. 1% of it corresponds to 1% of the mean square."""
    return problem.reading_count / 2 if problem.is_likelihood else loss


def with_terms_apart(problem: Problem) -> Problem:
    """A least-squares problem with twice the columns: the residuals, and then each log(sigma)."""
    model = problem.model
    graph = Graph(model.nodes)
    for name in ("readings", "weights"):  # generated code goes by the declared lengths
        graph.variable(name, len(model.term_nodes) - 1)
    experiments = tuple(
        replace(
            experiment,
            readings=np.tile(experiment.readings, 2),
            weights=np.tile(experiment.weights, 2),
        )
        for experiment in problem.experiments
    )
    model = replace(
        model,
        nodes=tuple(graph.nodes),
        residual_nodes=model.term_nodes,
        columns=model.columns * 2,
        sigmas=model.sigmas * 2,
        output_nodes=model.output_nodes * 2,
        noise=model.noise * 2,
    )
    return replace(problem, model=model, experiments=experiments, is_likelihood=False)
