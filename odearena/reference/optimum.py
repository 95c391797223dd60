"""The reference's own optimum: what a fit is scored against."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError, SolverError
from odearena.fitting.optimizer import Optimizer, minimise
from odearena.fitting.search import Fit
from odearena.fitting.starts import widen_if_stalled
from odearena.model.arrays import Array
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
    identifiable: NDArray[np.bool_]  # for each scored quantity
    own_error: float  # how far the last Gauss-Newton step would still move them


class ReferenceObjective:
    """By the first solve alone. Where a search ends, the second confirms it."""

    def __init__(self, solver: ReferenceSolver, tol: float = ROUGH) -> None:
        self._solver, self._tol, self._is_limited = solver, tol, False
        self.likelihood = solver.likelihood

    def _solve(self, p: Array, *, jacobian: bool = True) -> Solution:
        try:
            solution = self._solver.solve(p, self._tol, jacobian=jacobian)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError as error:  # at a trial point: the optimiser steps back
            raise SolverError(str(error)) from None
        if not self._is_limited:
            self._solver, self._is_limited = self._solver.limited_by(solution), True
        return solution

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        solution = self._solve(p, jacobian=len(p) <= FEW_PARAMETERS)
        return solution.loss, solution.gradient

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        return self._solver.least_squares(self._solve(p))


def distance(problem: Problem, p: Array, target: Array, counted: NDArray[np.bool_]) -> float | None:
    """The largest relative error of the counted scored quantities, of those with a target."""
    wanted = problem.scored(target)
    counted = counted & ~np.isnan(wanted)
    if not counted.any():
        return None
    at_guess = np.abs(problem.scored(problem.guess))
    sizes = np.where(wanted != 0, np.abs(wanted), np.where(at_guess > 0, at_guess, 1.0))
    errors = np.abs(problem.scored(p) - wanted) / sizes
    return float(np.nan_to_num(errors[counted], nan=np.inf).max())


@with_goal(_GOAL)
def find_optimum(problem: Problem) -> Optimum:
    """Searches from the guess with both optimisers, since they can end in different minima."""
    solver = ReferenceSolver(problem)
    rough = ReferenceObjective(solver)
    lbfgs = minimise(rough, problem.parameters, Optimizer("lbfgs", steps=60), 1e-5)

    def fit(part: Problem, start: Array) -> Fit:
        objective = ReferenceObjective(solver.with_data(part))
        return minimise(objective, problem.parameters, _LEAST_SQUARES, 1e-4, start)

    wider = widen_if_stalled(problem, problem.guess, lbfgs, fit, partial(misfit_of, problem))
    starts = [lbfgs.parameters, problem.guess, *[wider.parameters] * wider.widened]
    return refine(problem, starts, solver)


def minimum_beside(solver: ReferenceSolver, p: Array, solution: Solution) -> Optimum | None:
    """The minimum beside p, if a Gauss-Newton step shows it too near to need a search."""
    problem = solver.problem
    identifiability = Identifiability(problem, p, solution)
    if identifiability.groups() or _truth_as_start(problem) or at_bounds(problem, p).any():
        return None
    settled, further = _settle(solver, p, solution)
    identifiable = identifiability.identifiable_scores()
    gap = distance(problem, p, further, identifiable)
    if gap is None or not gap < 1e-2 or (settled != p).any():
        return None
    if gap > 1e-5:  # with large residuals the step is far too long or short, so a secant sizes it
        step = further - p
        try:
            here, there = solution.gradient @ step, solver.solve(further).gradient @ step
        except NoReferenceError:
            return None
        if not there > here or gap * here / (here - there) > 1e-3:
            return None
        further = p + step * here / (here - there)
    return Optimum(further, solution.loss, identifiable, 0.0)


def at_bounds(problem: Problem, p: Array, slack: float = 0.0) -> NDArray[np.bool_]:
    """`slack` is a share of each one's size. Without it, only 0 itself is at a bound of 0."""
    near = np.isclose(problem.bounds, p, rtol=1e-6, atol=slack * problem.sizes)
    return np.asarray(near.any(axis=0))


@with_goal(_GOAL)
def refine(
    problem: Problem, starts: Sequence[Array], solver: ReferenceSolver | None = None
) -> Optimum:
    """The lowest of the minima that are reached from `starts` and from the truth."""
    solver = solver or ReferenceSolver(problem)
    best = _lowest(solver, [*starts, *_truth_as_start(problem)])
    if Identifiability(problem, best, solver.solve(best, ROUGH)).groups():
        # Two rates with equal guesses stay equal, on a saddle, unless they are pushed apart.
        apart = np.clip(best * np.linspace(0.9, 1.1, len(best)), *problem.bounds)
        best = _lowest(solver, [best, apart])

    try:
        tight = ReferenceObjective(solver, TIGHT)
        p = minimise(tight, problem.parameters, _LEAST_SQUARES, 1e-10, best).parameters
    except SolverError as error:
        raise NoReferenceError(str(error)) from None
    solution, gaps, *_ = confirmed(solver, p)
    identifiable = Identifiability(problem, p, solution).identifiable_scores()
    p, further = _settle(solver, p, solution)
    own_error = distance(problem, further, p, identifiable) or 0.0
    return Optimum(p, solution.loss, identifiable, max(own_error, gaps.relative, 1e-12))


def _lowest(solver: ReferenceSolver, starts: Sequence[Array]) -> Array:
    """Of minima that are equally low (k and −k, say), the one that the first start leads to."""
    rough, parameters = ReferenceObjective(solver), solver.problem.parameters
    fits, failure = [], None
    for start in starts:
        try:
            fits.append(minimise(rough, parameters, _LEAST_SQUARES, 1e-6, start))
        except SolverError as error:
            failure = error
    if not fits:
        raise NoReferenceError(str(failure))
    signal = solver.solve(fits[0].parameters, ROUGH).signal
    lowest = min(fit.loss for fit in fits)
    as_low = lowest + 1e-5 * loss_scale(solver.problem, lowest) + (1e-6 * signal) ** 2
    return next(fit.parameters for fit in fits if fit.loss <= as_low)


def _truth_as_start(problem: Problem) -> list[Array]:
    start = np.where(np.isnan(problem.truth), problem.guess, problem.truth)
    allowed = all(
        each.lower <= value <= each.upper and (value > 0 or not each.log)
        for each, value in zip(problem.parameters, start, strict=True)
    )
    return [start] if allowed and (start != problem.guess).any() else []


def _settle(solver: ReferenceSolver, p: Array, solution: Solution) -> tuple[Array, Array]:
    """p with its zeros made exact, and where one more Gauss-Newton step would lead.

    A trust region stays off its bounds, and data are rounded. An error relative to what these
    leave of a zero means nothing: a solver's own 1e-6 would be over 1% of it.
    """
    problem, lengths = solver.problem, np.linalg.norm(solution.information, axis=0)
    zero = (np.abs(p) < 1e-4 * problem.sizes) & (np.abs(p) * lengths < 1e-4 * solution.signal)
    zero &= [not each.log for each in problem.parameters]
    free = ~zero & ~at_bounds(problem, p) & (lengths > 0)
    further = p.copy()  # with the remains, so that its own error covers them
    p = np.where(zero, 0.0, p)
    residuals, jacobian = solver.least_squares(solution)
    scaled = jacobian[:, free] / lengths[free]
    further[free] -= np.linalg.lstsq(scaled, residuals, rcond=1e-7)[0] / lengths[free]
    return p, further
