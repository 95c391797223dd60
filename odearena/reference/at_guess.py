"""The reference at the guess and at a batch around it: what solves and gradients are scored by."""

import math
from dataclasses import dataclass, replace

import numpy as np

from odearena.model.arrays import Array, norm
from odearena.model.likelihood import Likelihood
from odearena.model.problem import Problem
from odearena.reference.agreement import Confirmed, coarsely_confirmed, confirmed
from odearena.reference.brief import BriefFeature, brief_features
from odearena.reference.identifiability import Identifiability
from odearena.reference.solver import FEW_PARAMETERS, ReferenceSolver, Solution
from odearena.reference.survey import Survey

_ROUNDING = 1e-13  # what two solves that happen to agree may still share
_BEST_OF_COARSE = 5e-8  # an error that a coarse solve usually gets below
# The members repeat after this many, so that every one is checked at a cost that does not grow.
# No library can profit from a repeat.
_DISTINCT = 16
VANISHING = 0.1  # of the size of its terms, below which a gradient is mostly cancellation
_LEAST_MISFIT = 1e-3  # of the outputs' variation: a smaller one is as a solver's error leaves it


@dataclass(frozen=True)
class Target:
    """A right answer, with the rule by which the error of another answer is measured."""

    value: Array
    units: Array | float  # each component is multiplied by these first
    norm: float  # what a difference is divided by: 1 where the answer is zero
    own_error: float  # the reference's, relative like any other
    gap: float  # the same, before it is divided

    @classmethod
    def within(
        cls, value: Array | float, gap: float, zero: float = 0.0, units: Array | float = 1.0
    ) -> "Target":
        """Makes the target for a value whose own error has the norm `gap`.

        A value that is near that error, or below `zero`, counts as 0, and its errors are absolute.
        """
        size = norm(value * units)
        if not size > max(zero, 10 * gap):
            size = 1.0
        return cls(np.asarray(value), units, size, max(gap / size, _ROUNDING), gap)

    def error(self, value: Array | float) -> float:
        """Returns the relative error of another answer."""
        return norm((value - self.value) * self.units) / self.norm

    def against(self, size: float) -> "Target":
        """Returns the same target with errors that are relative to that size."""
        return replace(self, norm=size, own_error=max(self.gap / size, _ROUNDING))


@dataclass(frozen=True)
class AtGuess:
    """All that the reference knows at one set of parameters, which is usually the guess."""

    outputs: Target  # one for each reading
    loss: Target
    gradient: Target
    method: str
    survey: Survey
    unidentifiable: list[list[str]] | None  # None if there is no optimum, or it was not asked for
    parameters: Array
    terms: float  # the size of those that the gradient is the sum of
    least_loss: float
    llh: float  # the log-likelihood, without priors
    chi2: float
    features: list[BriefFeature]  # in the order of the experiments
    is_balanced: bool  # an entry of the gradient has a smaller unit than its parameter's size
    enough: float  # the error that a coarse solve had to keep within, or 0 at the full accuracy

    @property
    def is_stationary(self) -> bool:
        """Tells whether the gradient is small beside its terms, as it is near an optimum."""
        return norm(self.gradient.value * self.gradient.units) < VANISHING * self.terms

    def against_terms(self) -> "AtGuess":
        """Returns a copy that judges a vanishing gradient or loss by a size that does not vanish.

        Near an optimum, any solver's error is large beside what is left of them.
        """
        gradient = self.gradient
        if self.is_stationary:
            gradient = gradient.against(self.terms)
        loss = self.loss
        if 0 <= loss.value < self.least_loss:
            loss = loss.against(self.least_loss)
        return replace(self, gradient=gradient, loss=loss)


def takes_jacobian(problem: Problem, *, identify: bool) -> bool:
    """Tells whether the reference computes the whole Jacobian, or else only the gradient."""
    return len(problem.model.parameters) <= FEW_PARAMETERS or (identify and problem.has_optimum)


def solve_at_guess(
    problem: Problem, p: Array | None = None, *, identify: bool = True, enough: float = 0.0
) -> AtGuess:
    """Returns the reference's outputs, loss and gradient at `p`, or at the guess if `p` is None.

    With `identify`, it also finds the parameters that the data cannot tell apart. That takes the
    whole Jacobian, whose cost is in proportion to states × parameters.

    If an error of `enough` will do, a coarse solve is tried first.
    """
    if p is None:
        p = problem.guess
    jacobian = takes_jacobian(problem, identify=identify)
    solver = ReferenceSolver(problem)
    if enough >= _BEST_OF_COARSE and (found := coarsely_confirmed(solver, p, jacobian=jacobian)):
        coarse = replace(_at_point(solver, p, found), enough=enough)
        targets = (coarse.outputs, coarse.loss, coarse.against_terms().gradient)
        if max(target.own_error for target in targets) <= enough:
            return coarse
    return _at_point(solver, p, confirmed(solver, p, jacobian=jacobian))


def _at_point(solver: ReferenceSolver, p: Array, found: Confirmed) -> AtGuess:
    problem = solver.problem
    solution, gaps, second_method, second_slopes, units = found
    jacobian = solution.has_jacobian
    survey = Survey.of(problem, solution.trajectories)

    # Residuals this small are below what a backend can resolve: the guess fits the data exactly.
    # The gradient 2 Jᵀr that they would give counts as zero.
    zero_residual = (1e-6 if survey.stiff else 1e-9) * solution.signal
    if jacobian:
        scaled_slopes = solution.slopes * units
        zero_gradient = zero_residual * (2 * norm(scaled_slopes))
        terms = _size_of_terms(solution, scaled_slopes)
    else:
        fits_exactly = solution.mean_square**0.5 <= zero_residual
        zero_gradient = math.inf if fits_exactly else 0.0
        terms = _size_of_terms(solution, second_slopes)
    loss = Target.within(solution.loss, gaps.loss, zero_residual**2)
    least_loss = (_LEAST_MISFIT * solution.variation) ** 2

    if problem.is_likelihood:  # its zero is arbitrary, so an error is set against its terms
        loss_per_mean = problem.reading_count / 2
        loss = loss.against(loss_per_mean * (1 + solution.mean_square))
        least_loss = 0.0
        zero_gradient = 0.0 if problem.model.fits_sigma else loss_per_mean * zero_gradient
        terms = loss_per_mean * terms

    unidentifiable = None
    if jacobian and problem.has_optimum:
        unidentifiable = Identifiability(problem, p, solution).groups()
    likelihood = Likelihood(problem)
    return AtGuess(
        outputs=Target.within(solution.outputs, gaps.outputs),
        loss=loss,
        gradient=Target.within(solution.gradient, gaps.gradient, zero_gradient, units),
        method=f"Radau collocation, confirmed by {second_method}",
        survey=survey,
        unidentifiable=unidentifiable,
        parameters=p,
        terms=terms,
        least_loss=least_loss,
        llh=-likelihood.of_residuals(solution.residuals, solution.log_sigmas),
        chi2=likelihood.chi2(solution.residuals),
        features=brief_features(solver, solution.trajectories),
        is_balanced=bool((units != problem.sizes).any()),
        enough=0.0,
    )


def _size_of_terms(solution: Solution, slopes: Array) -> float:
    """Returns ‖Σ 2 |r| |∂r/∂p|‖, which the gradient's norm would be if nothing cancelled.

    The adjoint has no Jacobian, and then the slopes in one direction stand in for it.
    """
    return norm(np.atleast_1d(2 * solution.least_residuals @ np.abs(slopes)))


def members(problem: Problem, count: int) -> Array:
    """Returns a batch of parameters: the guess, and then points within 10% of it and the bounds."""
    shifts = np.random.default_rng(0).uniform(-0.1, 0.1, (_DISTINCT, len(problem.parameters)))
    shifts[0] = 0
    distinct: Array = np.clip(problem.guess + shifts * problem.sizes, *problem.bounds)
    return distinct[np.arange(count) % _DISTINCT]


def other_members(problem: Problem, count: int) -> list[Problem]:
    """Returns the problem with each distinct member after the first as its guess.

    The members of a larger batch repeat the guess and these, in order.
    """
    distinct = members(problem, min(count, _DISTINCT))
    return [problem.with_guess(member) for member in distinct[1:]]
