"""Scores one loss with its gradient, for a whole problem or for some of its experiments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from odearena.measures.network import GradientCheck
from odearena.measures.sample import Subset
from odearena.measures.scoring import (
    Deviation,
    Score,
    held_to_limit,
    joined,
)
from odearena.model.arrays import Array, require_finite
from odearena.model.problem import Problem
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess

# The loss and its gradient, (P,). For a batch, both have a leading axis.
LossAndGradient = tuple[float, Array]

# At any looser tolerance, an entry of the gradient matters if it would at this one.
_TOL_FOR_ENTRIES = 1e-6
NO_TIME_FOR_SINGLES = "there was no time to check single experiments; raise --timeout or --budget"


class PartialGradient(NamedTuple):
    """A backend's loss and gradient for some of the experiments, with the reference for them.

    Attributes:
        where: Says which experiments they are, for a complaint.
        problem: The problem of those experiments alone.
    """

    where: str
    problem: Problem
    right: AtGuess
    loss: float
    gradient: Array

    def score(self, tol: float) -> Score:
        """Scores them as those of a whole problem would be."""
        score = score_entries(self.problem, self.right, self.loss, self.gradient, tol)
        return score.located(self.where)


def score_gradient(
    right: AtGuess | GradientCheck, loss: float, gradient: Array, tol: float
) -> Score:
    """Scores a loss and a gradient at one point, each by its relative error."""
    require_finite("loss or its gradient", loss, gradient)
    gradient_error = right.gradient.error(gradient)
    loss_error = right.loss.error(loss)
    errors: dict[str, float | None] = {
        "gradient_error": gradient_error,
        "loss_error": loss_error,
        "error_floor": right.gradient.own_error,
        "loss": float(loss),
    }
    parts = {
        "gradient": (gradient_error, right.gradient.own_error),
        "loss": (loss_error, right.loss.own_error),
    }
    return held_to_limit(errors, tol, parts)


def score_entries(
    problem: Problem, right: AtGuess, loss: float, gradient: Array, tol: float
) -> Score:
    """Scores a solver's loss and gradient at one point, and checks that no entry is missing.

    A gradient that nearly vanishes is set against its terms. A missing entry is off by all of
    itself, and so counts as an error of 1.
    """
    right = right.against_terms()
    score = score_gradient(right, loss, gradient, tol)
    missing = _missing_entry(problem, right, gradient, tol)
    if not missing:
        return replace(score, overlooked=_missing_entry(problem, right, gradient, _TOL_FOR_ENTRIES))
    return replace(
        score,
        complaint=joined(score.complaint, missing),
        furthest=Deviation("gradient", max(score.furthest.error, 1.0)),
        overlooked=missing,
    )


def _missing_entry(problem: Problem, right: AtGuess, gradient: Array, tol: float) -> str:
    """A complaint if a parameter that matters has no gradient, however small the whole error is."""
    target = right.gradient
    shares = np.abs(target.value * target.units) / target.norm
    matters = shares > 10 * max(tol, target.own_error)
    vanishes = np.abs(gradient) < 1e-6 * np.abs(target.value)
    missing = np.flatnonzero(matters & vanishes)
    if len(missing) == 0:
        return ""
    first = missing[0]
    return (
        f"it finds no gradient by {problem.parameters[first].name}, where the reference has "
        f"{target.value[first]:.2g}"
    )


def gradients_of_singles(
    singles: Sequence[tuple[Subset, AtGuess]], objective: Objective, guess: Array
) -> list[PartialGradient]:
    """Asks the whole problem's objective for the gradient of each of those experiments."""
    gradients = []
    for single, right in singles:
        loss, gradient = single.loss_and_gradient(objective, guess)
        where = f"in experiment {single.problem.experiments[0].name}"
        gradients.append(PartialGradient(where, single.problem, right, loss, gradient))
    return gradients


def by_member(answer: LossAndGradient, batch: int) -> list[LossAndGradient]:
    """The answer for each member of a batch, or else the one answer."""
    if batch == 1:
        return [answer]
    losses, gradients = answer
    return list(zip(np.ravel(losses), gradients, strict=True))
