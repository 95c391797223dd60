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

_REACH, _HALVINGS = 0.1, 8  # of each parameter's size, at first
_TOL = 1e-5
_WILD = 100  # times the mean square at the guess, or times 1; no fit would be there


def nearby_points(problem: Problem, count: int, seed: int) -> Iterator[Array]:
    """Each is drawn afresh and half as far away, until the model solves there."""
    rng, solver = np.random.default_rng(seed), ReferenceSolver(problem)
    lower, upper = problem.bounds
    with with_goal("seeking a point near the nominal one"):
        at_guess = solver.solve(problem.guess, _TOL, jacobian=False)
    solver, most = solver.limited_by(at_guess), _WILD * max(at_guess.mean_square, 1)
    for _ in range(count):
        for halvings in range(_HALVINGS):
            shift = rng.uniform(-1, 1, len(lower)) * problem.sizes * _REACH / 2**halvings
            is_inside = (lower < problem.guess + shift) & (problem.guess + shift < upper)
            p = np.clip(problem.guess + np.where(is_inside, shift, -shift), lower, upper)
            if _solves(solver, p, most):
                yield p
                break


def off_nominal(problem: Problem) -> Problem:
    """As a benchmark measures it. Where no point can be found, the reference will say why."""
    with suppress(NoReferenceError):
        if problem.is_nominal and (found := list(nearby_points(problem, 1, seed=0))):
            return problem.with_guess(found[0])
    return problem


@with_goal("seeking a point near the nominal one")
def _solves(solver: ReferenceSolver, p: Array, most: float) -> bool:
    try:
        solution = solver.solve(p, _TOL, jacobian=False)
        require_settled(solver, solution.trajectories, slack=1e3)
    except ReferenceTimeoutError:
        raise
    except NoReferenceError:
        return False
    return bool(solution.mean_square <= most and np.isfinite(solution.loss))
