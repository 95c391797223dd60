"""The reference's own optimum: what a fit is scored against."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError, SolverError
from odearena.fitting.optimizer import Optimizer, minimise
from odearena.fitting.search import Fit
from odearena.fitting.starts import widen_if_stalled
from odearena.model.arrays import Array, Mask
from odearena.model.likelihood import loss_scale
from odearena.model.problem import Problem
from odearena.reference.agreement import confirmed
from odearena.reference.identifiability import Identifiability
from odearena.reference.misfit import misfit_of
from odearena.reference.solver import FEW_PARAMETERS, ROUGH, TIGHT, ReferenceSolver, Solution
from odearena.reference.time_limit import with_goal

_GOAL = "seeking the optimum"
_LEAST_SQUARES = Optimizer("least-squares", steps=200)


@dataclass(frozen=True)
class Optimum:
    parameters: Array
    loss: float
    identifiable: Mask  # for each scored quantity
    own_error: float  # how far the last Gauss-Newton step would still move them


class ReferenceObjective:
    """An objective for the optimisers that uses the first solve alone.

    Where a search ends, the second solve confirms it. The first point that is solved limits the
    steps at all the later ones.
    """

    def __init__(self, solver: ReferenceSolver, tol: float = ROUGH) -> None:
        self._solver = solver
        self._tol = tol
        self._is_limited = False
        self.likelihood = solver.likelihood

    def _solve(self, p: Array, *, jacobian: bool = True) -> Solution:
        try:
            solution = self._solver.solve(p, self._tol, jacobian=jacobian)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError as error:  # at a trial point: the optimiser steps back
            raise SolverError(str(error)) from None
        if not self._is_limited:
            self._solver = self._solver.limited_by(solution)
            self._is_limited = True
        return solution

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        solution = self._solve(p, jacobian=len(p) <= FEW_PARAMETERS)
        return solution.loss, solution.gradient

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        return self._solver.least_squares(self._solve(p))


def distance(problem: Problem, p: Array, target: Array, counted: Mask) -> float | None:
    """Returns the largest relative error of a scored quantity at p, against its value at `target`.

    It looks at those that are `counted` and have a value there, and is None if there are none.
    """
    wanted = problem.scored(target)
    counted = counted & ~np.isnan(wanted)
    if not counted.any():
        return None
    # An error from 0 is relative to the value at the guess, or else absolute.
    at_guess = np.abs(problem.scored(problem.guess))
    sizes = np.where(wanted != 0, np.abs(wanted), np.where(at_guess > 0, at_guess, 1.0))
    errors = np.abs(problem.scored(p) - wanted) / sizes
    return float(np.nan_to_num(errors[counted], nan=np.inf).max())


@with_goal(_GOAL)
def find_optimum(problem: Problem) -> Optimum:
    """Searches from the guess with both optimisers, since they can end in different minima."""
    solver = ReferenceSolver(problem)
    rough = ReferenceObjective(solver)
    by_lbfgs = minimise(rough, problem.parameters, Optimizer("lbfgs", steps=60), 1e-5)

    def fit(part: Problem, start: Array) -> Fit:
        objective = ReferenceObjective(solver.with_data(part))
        return minimise(objective, problem.parameters, _LEAST_SQUARES, 1e-4, start)

    wider = widen_if_stalled(problem, problem.guess, by_lbfgs, fit, partial(misfit_of, problem))
    starts = [by_lbfgs.parameters, problem.guess]
    if wider.widened:
        starts.append(wider.parameters)
    return refine(problem, starts, solver)


def minimum_beside(solver: ReferenceSolver, p: Array, solution: Solution) -> Optimum | None:
    """Returns the minimum beside p, if a Gauss-Newton step shows it too near to need a search."""
    problem = solver.problem
    identifiability = Identifiability(problem, p, solution)
    if identifiability.groups() or _truth_as_start(problem) or at_bounds(problem, p).any():
        return None
    with_zeros, stepped = _last_step(solver, p, solution)
    identifiable = identifiability.identifiable_scores()
    gap = distance(problem, p, stepped, identifiable)
    if gap is None or not gap < 1e-2 or (with_zeros != p).any():
        return None
    if gap > 1e-5:  # with large residuals the step is far too long or short, so a secant sizes it
        step = stepped - p
        slope_here = solution.gradient @ step
        try:
            slope_there = solver.solve(stepped).gradient @ step
        except NoReferenceError:
            return None
        is_convex = slope_there > slope_here
        if not is_convex or gap * slope_here / (slope_here - slope_there) > 1e-3:
            return None
        stepped = p + step * slope_here / (slope_here - slope_there)
    return Optimum(stepped, solution.loss, identifiable, 0.0)


def at_bounds(problem: Problem, p: Array, slack: float = 0.0) -> Mask:
    """Tells for each parameter whether it is at one of its bounds.

    `slack` is a share of each one's size. Without it, only 0 itself is at a bound of 0.
    """
    is_near = np.isclose(problem.bounds, p, rtol=1e-6, atol=slack * problem.sizes)
    return np.asarray(is_near.any(axis=0))


@with_goal(_GOAL)
def refine(
    problem: Problem, starts: Sequence[Array], solver: ReferenceSolver | None = None
) -> Optimum:
    """Returns the lowest of the minima that are reached from `starts` and from the truth."""
    solver = solver or ReferenceSolver(problem)
    best = _lowest_minimum(solver, [*starts, *_truth_as_start(problem)])
    if Identifiability(problem, best, solver.solve(best, ROUGH)).groups():
        # Two rates with equal guesses stay equal, on a saddle, unless they are pushed apart.
        apart = np.clip(best * np.linspace(0.9, 1.1, len(best)), *problem.bounds)
        best = _lowest_minimum(solver, [best, apart])

    try:
        tight = ReferenceObjective(solver, TIGHT)
        p = minimise(tight, problem.parameters, _LEAST_SQUARES, 1e-10, best).parameters
    except SolverError as error:
        raise NoReferenceError(str(error)) from None
    solution, gaps, *_ = confirmed(solver, p)
    identifiable = Identifiability(problem, p, solution).identifiable_scores()
    p, stepped = _last_step(solver, p, solution)
    remaining = distance(problem, stepped, p, identifiable) or 0.0
    return Optimum(p, solution.loss, identifiable, max(remaining, gaps.relative, 1e-12))


def _lowest_minimum(solver: ReferenceSolver, starts: Sequence[Array]) -> Array:
    """Fits from each start, and returns the lowest minimum.

    Of minima that are equally low, such as k and −k, it takes that of the earliest start.
    """
    rough = ReferenceObjective(solver)
    fits = []
    failure = None
    for start in starts:
        try:
            fits.append(minimise(rough, solver.problem.parameters, _LEAST_SQUARES, 1e-6, start))
        except SolverError as error:
            failure = error
    if not fits:
        raise NoReferenceError(str(failure))
    signal = solver.solve(fits[0].parameters, ROUGH).signal
    lowest = min(fit.loss for fit in fits)
    as_low = lowest + 1e-5 * loss_scale(solver.problem, lowest) + (1e-6 * signal) ** 2
    return next(fit.parameters for fit in fits if fit.loss <= as_low)


def _truth_as_start(problem: Problem) -> list[Array]:
    """Returns the true parameters as a list of one start, if they are allowed and not the guess."""
    start = np.where(np.isnan(problem.truth), problem.guess, problem.truth)
    is_allowed = all(
        parameter.lower <= value <= parameter.upper and (value > 0 or not parameter.log)
        for parameter, value in zip(problem.parameters, start, strict=True)
    )
    return [start] if is_allowed and (start != problem.guess).any() else []


def _last_step(solver: ReferenceSolver, p: Array, solution: Solution) -> tuple[Array, Array]:
    """Returns p with its zeros made exact, and where one more Gauss-Newton step would lead.

    A trust region stays off its bounds, and data are rounded. An error relative to what these
    leave of a zero means nothing: a solver's own 1e-6 would be over 1% of it.
    """
    problem = solver.problem
    lengths = np.linalg.norm(solution.information, axis=0)
    is_tiny = np.abs(p) < 1e-4 * problem.sizes
    has_no_effect = np.abs(p) * lengths < 1e-4 * solution.signal
    is_log = np.array([parameter.log for parameter in problem.parameters], bool)
    is_zero = is_tiny & has_no_effect & ~is_log
    is_free = ~is_zero & ~at_bounds(problem, p) & (lengths > 0)

    residuals, jacobian = solver.least_squares(solution)
    scaled = jacobian[:, is_free] / lengths[is_free]
    stepped = p.copy()  # it keeps the remains of the zeros, so that its own error covers them
    stepped[is_free] -= np.linalg.lstsq(scaled, residuals, rcond=1e-7)[0] / lengths[is_free]
    return np.where(is_zero, 0.0, p), stepped
