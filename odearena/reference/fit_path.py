"""The reference at a few points that a fit passes through, where a gradient is also measured."""

from contextlib import suppress
from dataclasses import dataclass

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

_STEPS, _POINTS, _NEARBY = 12, 3, 2
# Well short of the optimum, the loss is this far over the last step's, and this much of the first.
_OVER_THE_LAST, _OF_THE_FIRST = 0.1, 1e-3


@dataclass(frozen=True)
class FitPath:
    points: list[AtGuess]  # without the guess


@with_goal("at the points that a fit passes through")
def fit_path(problem: Problem, at_guess: AtGuess) -> FitPath:
    """From the first steps of the search for the optimum, as far as they are well short of it."""
    if problem.is_nominal:  # a fit would stay beside the guess
        found = [_first_usable(problem, [p]) for p in nearby_points(problem, _NEARBY, seed=1)]
        return FitPath([each for each in found if each])
    iterates: list[Array] = []
    with suppress(SolverError):
        objective = ReferenceObjective(ReferenceSolver(problem))
        fit = minimise(objective, problem.parameters, Optimizer("lbfgs", _STEPS), 1e-5)
        least = fit.loss + _OVER_THE_LAST * loss_scale(problem, fit.loss)
        if not problem.is_likelihood:
            least = max(least, _OF_THE_FIRST * fit.history[0].loss)
        iterates = [each.parameters for each in fit.history[1:] if each.loss > least]
    # From each third of the path, its last step, or else the one before.
    thirds = np.array_split(np.arange(len(iterates)), _POINTS)
    found = [_first_usable(problem, [iterates[k] for k in each[::-1][:2]]) for each in thirds]
    if not any(found) and at_guess.is_stationary:  # where a gradient of zero would pass
        found = [_first_usable(problem, list(members(problem, 1 + _POINTS)[1:]))]
    return FitPath([each for each in found if each])


def _first_usable(problem: Problem, candidates: list[Array]) -> AtGuess | None:
    for p in candidates:
        try:
            point = solve_at_guess(problem, p, identify=False)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError:
            continue
        if not point.is_stationary:
            return point
    return None
