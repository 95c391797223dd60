"""Seeded points near the guess at which the model solves. At an optimum, a gradient says little."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.reference.settling import require_settled
from odearena.reference.solver import ReferenceSolver
from odearena.reference.time_limit import with_goal

_GOAL = "seeking a point near the nominal one"
_FIRST_REACH = 0.1  # of each parameter's size
_HALVINGS = 8
_TOL = 1e-5
_WILD = 100  # times the mean square at the guess, or times 1; no fit would be there


def nearby_points(problem: Problem, count: int, seed: int) -> Iterator[Array]:
    """Yields up to `count` random points near the guess.

    A point at which the model does not solve is drawn afresh, half as far away.
    """
    rng = np.random.default_rng(seed)
    solver = ReferenceSolver(problem)
    guess = problem.guess
    lower, upper = problem.bounds
    with with_goal(_GOAL):
        at_guess = solver.solve(guess, _TOL, jacobian=False)
    solver = solver.limited_by(at_guess)
    largest_mean_square = _WILD * max(at_guess.mean_square, 1)
    for _ in range(count):
        for halvings in range(_HALVINGS):
            shift = rng.uniform(-1, 1, len(guess)) * problem.sizes * _FIRST_REACH / 2**halvings
            is_inside = (lower < guess + shift) & (guess + shift < upper)
            p = np.clip(guess + np.where(is_inside, shift, -shift), lower, upper)
            if _solves(solver, p, largest_mean_square):
                yield p
                break


def off_nominal(problem: Problem) -> Problem:
    """Moves a guess that is the nominal values to a point nearby, where a benchmark measures it.

    Where no such point can be found, the guess stays, and the reference will say why later.
    """
    if problem.is_nominal:
        with suppress(NoReferenceError):
            for p in nearby_points(problem, 1, seed=0):
                return problem.with_guess(p)
    return problem


@with_goal(_GOAL)
def _solves(solver: ReferenceSolver, p: Array, largest_mean_square: float) -> bool:
    """Tells whether the model solves and settles at p, with a loss that a fit could meet."""
    try:
        solution = solver.solve(p, _TOL, jacobian=False)
        require_settled(solver, solution.trajectories, slack=1e3)
    except ReferenceTimeoutError:
        raise
    except NoReferenceError:
        return False
    return bool(solution.mean_square <= largest_mean_square and np.isfinite(solution.loss))
