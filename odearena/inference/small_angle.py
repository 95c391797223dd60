"""The robustness study's baseline: the closed form of the model, linearised about the zero state.

For a pendulum that is the small-angle solution. With y' = A y it is y(t) = exp(A (t − t0)) y0.
"""

from pathlib import Path

import numpy as np
from scipy.linalg import expm

from odearena.catalog.backend_ref import BackendRef
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.problem import Problem
from odearena.programs.contract import Backend, Settings, Solver
from odearena.reference.linearised import Linearised, Point

_STEP = 1e-6  # the closed form is exact, so a difference has only rounding to fear


def applies(problem: Problem) -> bool:
    """To an unforced model that rests at the zero state, and is not linear already."""
    model, p = problem.model, problem.experiments[0].own(problem.guess)
    if Graph(model.nodes).depends_on(model.rate_nodes) & {"t", "u"} or model.events:
        return False
    rate = Linearised(model, model.rate_nodes)
    a, elsewhere = (_jacobian(rate, y, p) for y in (0.0, 0.7))
    at_rest = rate.values(*_point(rate, 0.0, p))
    return bool(not at_rest.any() and np.isfinite(a).all() and (a != elsewhere).any())


def _point(rate: Linearised, y: float, p: Array) -> Point:
    return np.zeros(1), np.full((1, rate.size), y), np.zeros((1, 0)), p


def _jacobian(rate: Linearised, y: float, p: Array) -> Array:
    return rate.push("y", _point(rate, y, p), np.eye(rate.size)[:, None])[:, 0].T


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    functions, rate = model.functions("numpy"), Linearised(model, model.rate_nodes)
    t0, times = experiment.times[0], experiment.times[experiment.rows]

    def at_rows(p: Array) -> tuple[Array, ...]:
        a = _jacobian(rate, 0.0, p)
        y = expm(a * (times - t0)[:, None, None]) @ functions.initial(t0, experiment.inputs[0], p)
        return times, y, experiment.inputs[experiment.rows], p

    def residuals_and_jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
        def residuals(p: Array) -> Array:
            return np.asarray(functions.residuals(*at_rows(p), readings, weights))

        steps = np.diag([_STEP * each.size for each in model.parameters])
        slopes = [(residuals(p + h) - residuals(p - h)) / (2 * h.sum()) for h in steps]
        return residuals(p), np.stack(slopes, axis=-1)

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
        residuals, jacobian = residuals_and_jacobian(p, readings, weights)
        return np.sum(weights * residuals**2), 2 * np.tensordot(weights * residuals, jacobian)

    return Solver(
        outputs=lambda p: functions.outputs(*at_rows(p)),
        loss_and_gradient=loss_and_gradient,
        residuals_and_jacobian=residuals_and_jacobian,
    )


BACKENDS = [Backend(name="small-angle", build=build)]
REF = BackendRef.of(BACKENDS[0], Path(__file__))
