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
    """Returns the fitted sigma at p for each row and column, and 1 where sigma is known."""
    if not problem.model.fits_sigma:
        return np.ones(problem.weights.shape)
    _, sigmas = _outputs_and_sigmas(problem, p)
    return sigmas


def misfit_of(problem: Problem, fit: Fit) -> tuple[Baselines, float]:
    """Returns the losses that need no model, and the fit's mean square in the same units.

    The mean square is 0 where the reference cannot tell.
    """
    if not problem.is_likelihood:
        return Baselines.of(problem), fit.loss
    with suppress(NoReferenceError):
        outputs, sigmas = _outputs_and_sigmas(problem, fit.parameters)
        weighted = problem.with_data(weights=problem.weights / sigmas**2)
        squares = weighted.weights * problem.model.misfits(outputs, problem.readings) ** 2
        return Baselines.of(weighted), float(squares[weighted.weights > 0].mean())
    return Baselines.of(problem), 0.0


@np.errstate(all="ignore")  # in a gap
def _outputs_and_sigmas(problem: Problem, p: Array) -> tuple[Array, Array]:
    solver = ReferenceSolver(problem)
    points = [trajectory.at_readings() for trajectory in solver.trajectories(p, ROUGH)]
    outputs = np.vstack([solver.equations.outputs.values(*at.without_data) for at in points])
    sigmas = np.vstack([solver.equations.sigmas(at) for at in points])
    fitted_part = sigmas / problem.model.spreads(problem.readings)
    return outputs, np.where(problem.weights > 0, fitted_part, 1)
