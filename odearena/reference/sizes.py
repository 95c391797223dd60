"""A guess says how large a parameter is, unless it is 0. Then the model's response to it does."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from odearena.errors import NoReferenceError
from odearena.model.arrays import Array, norm
from odearena.model.problem import Parameter, Problem
from odearena.reference.solver import ROUGH, ReferenceSolver

_MOST_PARAMETERS = 50  # more are a network's weights, whose size is 1
_NEAR_ENOUGH = 1e3  # to 1, for steps and tolerances to work


def with_sizes(problem: Problem) -> Problem:
    """The size is the change that would explain the misfit, or the outputs' own variation."""
    if problem.guess.all() or len(problem.parameters) > _MOST_PARAMETERS:
        return problem
    sizes = np.ones(len(problem.parameters))
    with suppress(NoReferenceError):
        sizes = _sizes(problem)
    if (sizes == 1).all():
        return problem

    def sized(parameters: tuple[Parameter, ...], found: Array) -> tuple[Parameter, ...]:
        return tuple(replace(e, at_zero=x) for e, x in zip(parameters, found.tolist(), strict=True))

    shared = np.min([each.own(sizes) for each in problem.experiments], axis=0)
    model = replace(problem.model, parameters=sized(problem.model.parameters, shared))
    return replace(problem, model=model, fitted=sized(problem.fitted, sizes[: len(problem.fitted)]))


def _sizes(problem: Problem) -> Array:
    solver, guess = ReferenceSolver(problem), problem.guess
    solution = solver.solve(guess, ROUGH)
    effect, sizes = max(solution.variation, norm(solution.residuals)), np.ones(len(guess))
    for k in np.flatnonzero((guess == 0) & solution.jacobian.any(axis=0) & (effect > 0)):
        size = 10.0 ** np.round(np.log10(effect / norm(slopes := solution.jacobian[:, k])))
        if size > _NEAR_ENOUGH:  # a weak effect may level off long before that
            step = np.eye(len(guess))[k] * size / (100 if problem.parameters[k].upper else -100)
            with suppress(NoReferenceError):
                change = solver.residuals(guess + step, ROUGH) - solution.residuals
                sizes[k] = size if norm(change - step[k] * slopes) < 0.2 * norm(change) else 1
        elif size < 1 / _NEAR_ENOUGH:
            sizes[k] = size
    return sizes
