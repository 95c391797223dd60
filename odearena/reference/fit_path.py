"""The reference at a few points that a fit passes through, where a gradient is also measured."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from odearena.errors import NoReferenceError, ReferenceTimeoutError, SolverError
from odearena.fitting.optimizer import Optimizer, minimise
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.reference.allowance import aiming
from odearena.reference.at_guess import AtGuess, members, solve_at_guess
from odearena.reference.optimum import ReferenceObjective
from odearena.reference.solver import ReferenceSolver

_STEPS, _POINTS = 6, 3


@dataclass(frozen=True)
class FitPath:
    points: list[AtGuess]  # without the guess


@aiming("at the points that a fit passes through")
def fit_path(problem: Problem, at_guess: AtGuess) -> FitPath:
    """From the first steps of the search for the optimum, as far as they are well short of it."""
    iterates: list[Array] = []
    with suppress(SolverError):
        objective = ReferenceObjective(ReferenceSolver(problem))
        fit = minimise(objective, problem.parameters, Optimizer("lbfgs", _STEPS), 1e-5)
        iterates = [each.parameters for each in fit.history[1:]]
    # Every other step first, so that the points spread over the path.
    found = _first_usable(problem, [*iterates[1::2], *iterates[::2]], _POINTS)
    if not found and at_guess.is_stationary:  # where a gradient of zero would pass
        found = _first_usable(problem, list(members(problem, 1 + _POINTS)[1:]), 1)
    return FitPath(found)


def _first_usable(problem: Problem, candidates: list[Array], count: int) -> list[AtGuess]:
    found: list[AtGuess] = []
    for p in candidates:
        if len(found) < count and not np.array_equal(p, problem.guess):
            try:
                point = solve_at_guess(problem, p, identify=False)
            except ReferenceTimeoutError:
                raise
            except NoReferenceError:
                continue
            found += [point] * (not point.is_stationary)
    return found
