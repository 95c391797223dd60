"""The reference at the guess and at a batch around it: what solves and gradients are scored by."""

import math
from dataclasses import dataclass, replace

import numpy as np

from odearena.model.arrays import Array, norm
from odearena.model.likelihood import Likelihood
from odearena.model.problem import Problem
from odearena.reference.agreement import confirmed
from odearena.reference.brief import BriefFeature, brief_features
from odearena.reference.identifiability import Identifiability
from odearena.reference.solver import FEW_PARAMETERS, ReferenceSolver, Solution
from odearena.reference.survey import Survey

_ROUNDING = 1e-13  # what two solves that happen to agree may still share
# The members repeat after this many, so that every one is checked at a cost that does not grow.
# No library can profit from a repeat.
_DISTINCT = 16
VANISHING = 0.1  # of the size of its terms, below which a gradient is mostly cancellation
_LEAST_RESIDUAL = 0.01  # of its column's spread: a smaller one is as a solver's error leaves it
_LEAST_MISFIT = 1e-3  # of the outputs' variation, likewise


@dataclass(frozen=True)
class Target:
    """A right answer. `own_error` is the reference's, relative like any other."""

    value: Array
    units: Array | float  # each component is multiplied by these first
    norm: float  # what a difference is divided by: 1 where the answer is zero
    own_error: float
    gap: float  # the same, before it is divided

    @classmethod
    def within(
        cls, value: Array | float, gap: float, zero: float = 0.0, units: Array | float = 1.0
    ) -> "Target":
        """`gap` is the norm of its own error. An answer near that, or below `zero`, counts as 0."""
        size = size if (size := norm(value * units)) > max(zero, 10 * gap) else 1.0
        return cls(np.asarray(value), units, size, max(gap / size, _ROUNDING), gap)

    def error(self, value: Array | float) -> float:
        return norm((value - self.value) * self.units) / self.norm

    def against(self, size: float) -> "Target":
        """With errors relative to that size."""
        return replace(self, norm=size, own_error=max(self.gap / size, _ROUNDING))


@dataclass(frozen=True)
class AtGuess:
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

    @property
    def is_stationary(self) -> bool:
        return norm(self.gradient.value * self.gradient.units) < VANISHING * self.terms

    def against_terms(self) -> "AtGuess":
        """Near an optimum, any solver's error is large beside what is left of the gradient."""
        gradient, loss = self.gradient, self.loss
        return replace(
            self,
            gradient=gradient.against(self.terms) if self.is_stationary else gradient,
            loss=loss.against(self.least_loss) if 0 <= loss.value < self.least_loss else loss,
        )


def takes_jacobian(problem: Problem, *, identify: bool) -> bool:
    return len(problem.model.parameters) <= FEW_PARAMETERS or (identify and problem.has_optimum)


def solve_at_guess(problem: Problem, p: Array | None = None, *, identify: bool = True) -> AtGuess:
    """Or at `p`. To `identify` takes the whole Jacobian, which costs states × parameters."""
    jacobian, p = takes_jacobian(problem, identify=identify), problem.guess if p is None else p
    solver = ReferenceSolver(problem)
    found = confirmed(solver, p, jacobian=jacobian)
    solution, gaps, likelihood = found.solution, found.gaps, Likelihood(problem)
    survey = Survey.of(problem, solution.trajectories)

    # Residuals this small are below what a backend can resolve: the guess fits the data exactly.
    exact = (1e-6 if survey.stiff else 1e-9) * solution.signal
    is_exact = solution.mean_square**0.5 <= exact
    steepness = 2 * norm(solution.slopes * problem.sizes)
    flat = exact * steepness if jacobian else math.inf if is_exact else 0.0
    loss = Target.within(solution.loss, gaps.loss, exact**2)
    terms = _size_of_terms(solution, solution.slopes * problem.sizes if jacobian else found.slopes)
    least_loss = (_LEAST_MISFIT * solution.variation) ** 2
    if problem.is_likelihood:  # its zero is arbitrary, so an error is set against its terms
        half = problem.reading_count / 2
        loss, least_loss = loss.against(half * (1 + solution.mean_square)), 0.0
        flat, terms = 0.0 if problem.model.fits_sigma else half * flat, half * terms
    return AtGuess(
        outputs=Target.within(solution.outputs, gaps.outputs),
        loss=loss,
        gradient=Target.within(solution.gradient, gaps.gradient, flat, problem.sizes),
        method=f"Radau collocation, confirmed by {found.by}",
        survey=survey,
        unidentifiable=Identifiability(problem, p, solution).groups()
        if jacobian and problem.has_optimum
        else None,
        parameters=p,
        terms=terms,
        least_loss=least_loss,
        llh=-likelihood.of_residuals(solution.residuals, solution.log_sigmas),
        chi2=likelihood.chi2(solution.residuals),
        features=brief_features(solver, solution.trajectories),
    )


def _size_of_terms(solution: Solution, slopes: Array) -> float:
    """‖Σ 2 |r| |∂r/∂p|‖. The adjoint has no Jacobian, and the slopes in one direction stand in."""
    residuals = np.maximum(np.abs(solution.residuals), _LEAST_RESIDUAL * solution.spreads)
    return norm(np.atleast_1d(2 * residuals @ np.abs(slopes)))


def members(problem: Problem, count: int) -> Array:
    """The guess, and then points within 10% of it and within the bounds."""
    shifts = np.random.default_rng(0).uniform(-0.1, 0.1, (_DISTINCT, len(problem.parameters)))
    shifts[0] = 0
    distinct: Array = np.clip(problem.guess + shifts * problem.sizes, *problem.bounds)
    return distinct[np.arange(count) % _DISTINCT]


def other_members(problem: Problem, count: int) -> list[Problem]:
    """The distinct ones after the guess. Member k is scored as the one at k modulo their number."""
    return [*map(problem.with_guess, members(problem, min(count, _DISTINCT))[1:])]
