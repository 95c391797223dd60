"""A fit's residuals with its sigmas taken as known, to be set against those of no model."""

from contextlib import suppress

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.fitting.search import Fit
from odearena.model.arrays import Array
from odearena.model.baselines import Baselines
from odearena.model.problem import Problem
from odearena.reference.solver import ROUGH, ReferenceSolver


def fitted_sigmas(problem: Problem, p: Array) -> Array:
    """For each row and column, and 1 where sigma is known."""
    if not problem.model.fits_sigma:
        return np.ones(problem.weights.shape)
    return _at_readings(problem, p)[1]


def misfit_of(problem: Problem, fit: Fit) -> tuple[Baselines, float]:
    """The mean square comes second. It is 0 where the reference cannot tell."""
    if not problem.is_likelihood:
        return Baselines.of(problem), fit.loss
    with suppress(NoReferenceError):
        outputs, sigmas = _at_readings(problem, fit.parameters)
        known = problem.with_data(weights=problem.weights / sigmas**2)
        squares = known.weights * problem.model.misfits(outputs, problem.readings) ** 2
        return Baselines.of(known), float(squares[known.weights > 0].mean())
    return Baselines.of(problem), 0.0


@np.errstate(all="ignore")  # in a gap
def _at_readings(problem: Problem, p: Array) -> tuple[Array, Array]:
    solver = ReferenceSolver(problem)
    points = [solver.trajectory(each, p, ROUGH).at_readings() for each in problem.experiments]
    outputs = np.vstack([solver.equations.outputs.values(*at[:4]) for at in points])
    sigmas = np.vstack([solver.equations.sigmas(at) for at in points])
    return outputs, np.where(
        problem.weights > 0, sigmas / problem.model.spreads(problem.readings), 1
    )
