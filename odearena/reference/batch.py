"""A batch: many sets of parameters at once, as in a search from many starts."""

import numpy as np

from odearena.model.arrays import Array
from odearena.model.problem import Problem

# The members repeat after this many, so that every one is checked at a cost that does not grow.
# No library can profit from a repeat.
_DISTINCT = 16


def members(problem: Problem, count: int) -> Array:
    """The guess, and then points within 10% of it and within the bounds."""
    shifts = np.random.default_rng(0).uniform(-0.1, 0.1, (_DISTINCT, len(problem.parameters)))
    shifts[0] = 0
    distinct: Array = np.clip(problem.guess + shifts * problem.sizes, *problem.bounds)
    return distinct[np.arange(count) % _DISTINCT]


def other_members(problem: Problem, count: int) -> list[Problem]:
    """The distinct ones after the guess. Member k is scored as the one at k modulo their number."""
    return [*map(problem.with_guess, members(problem, min(count, _DISTINCT))[1:])]
