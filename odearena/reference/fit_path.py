"""The reference at a few points that a fit passes through, where a gradient is also measured."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError, SolverError
from odearena.fitting.optimizer import Optimizer, minimise
from odearena.model.arrays import Array
from odearena.model.likelihood import loss_scale
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess, members, solve_at_guess
from odearena.reference.nearby import nearby_points
from odearena.reference.optimum import ReferenceObjective
from odearena.reference.solver import ReferenceSolver
from odearena.reference.time_limit import with_goal

_STEPS = 12  # of L-BFGS
_POINTS = 3
_NEARBY_POINTS = 2  # for a problem whose guess is its nominal values
# A point is well short of the optimum if its loss passes both of these.
_OVER_THE_LAST = 0.1  # the share by which it exceeds the last step's
_OF_THE_FIRST = 1e-3  # its share of the loss at the guess


@dataclass(frozen=True)
class FitPath:
    points: list[AtGuess]  # without the guess


@with_goal("at the points that a fit passes through")
def fit_path(problem: Problem, at_guess: AtGuess) -> FitPath:
    """Solves the reference at a few of a fit's first steps that are well short of the optimum.

    They are as accurate as the reference at the guess had to be.
    """
    first_usable = partial(_first_usable, problem, at_guess.enough)
    if problem.is_nominal:  # a fit would stay beside the guess
        points = [first_usable([p]) for p in nearby_points(problem, _NEARBY_POINTS, seed=1)]
    else:
        iterates = _early_iterates(problem)
        # From each third of the path it takes the last step, or else the one before.
        thirds = np.array_split(np.arange(len(iterates)), _POINTS)
        candidates = [[iterates[k] for k in third[::-1][:2]] for third in thirds]
        points = [first_usable(of_third) for of_third in candidates]
        if not any(points) and at_guess.is_stationary:  # where a gradient of zero would pass
            points = [first_usable(list(members(problem, 1 + _POINTS)[1:]))]
    return FitPath([point for point in points if point])


def _early_iterates(problem: Problem) -> list[Array]:
    """Returns the steps of a short fit that are well short of the optimum, or none if it fails."""
    objective = ReferenceObjective(ReferenceSolver(problem))
    try:
        fit = minimise(objective, problem.parameters, Optimizer("lbfgs", _STEPS), 1e-5)
    except SolverError:
        return []
    least_loss = fit.loss + _OVER_THE_LAST * loss_scale(problem, fit.loss)
    if not problem.is_likelihood:
        least_loss = max(least_loss, _OF_THE_FIRST * fit.history[0].loss)
    return [iterate.parameters for iterate in fit.history[1:] if iterate.loss > least_loss]


def _first_usable(problem: Problem, enough: float, candidates: list[Array]) -> AtGuess | None:
    """Returns the reference at the first candidate where it exists and is not stationary."""
    for p in candidates:
        try:
            point = solve_at_guess(problem, p, identify=False, enough=enough)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError:
            continue
        if not point.is_stationary:
            return point
    return None
