"""SciPy's L-BFGS-B and trust-region least squares, with stopping rules free of the data's units."""

import math

import numpy as np
from scipy import optimize

from odearena.errors import SolverError
from odearena.fitting.search import Ending, Search
from odearena.model.arrays import Array

_QUIET_TRIALS = 3


class _SettledError(Exception):
    """Ends L-BFGS-B from inside a line search, where its callback has no say."""


def lbfgs(search: Search, steps: int, tol: float) -> Ending:
    """Stops once three trial points in a row lie within 10 × tol of the best one before them.

    Closer in, a line search sees only the solver's noise, and would spend dozens of solves on it.
    """
    first_loss, first_gradient = search.loss_and_gradient(search.start)
    search.record(search.start, first_loss)
    # In this unit of loss the first trial step has length 1, whatever the data are measured in.
    unit = math.hypot(*first_gradient) or 1.0
    quiet = 0

    def evaluate(x: Array) -> tuple[float, Array]:
        nonlocal quiet
        if (x == search.start).all():
            return first_loss / unit, first_gradient / unit
        quiet = quiet + 1 if search.relative_move(search.best_x, x) <= min(10 * tol, 1e-4) else 0
        if quiet == _QUIET_TRIALS:
            raise _SettledError
        try:
            loss, gradient = search.loss_and_gradient(x)
        except SolverError:
            loss = np.inf
        if loss > 1e3 * first_loss:
            # Against a wall this steep, or infinite, interpolation would give a step of nothing.
            return 2 * first_loss / unit, np.zeros_like(x)
        return loss / unit, gradient / unit

    def record(intermediate_result: optimize.OptimizeResult) -> None:
        search.record(intermediate_result.x, intermediate_result.fun * unit)

    try:
        result = optimize.minimize(
            evaluate,
            search.start,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(search.lower, search.upper),
            callback=record,
            options={"maxiter": steps, "maxfun": 20 * steps + 20, "ftol": 0, "gtol": 0},
        )
    except _SettledError:
        return Ending.SETTLED
    if result.nit >= steps:
        return Ending.OUT_OF_STEPS
    return Ending.SETTLED if result.success else Ending.NO_DESCENT


def least_squares(search: Search, steps: int, tol: float) -> Ending:
    """Stops once a step is smaller than tol, relative to the scaled parameters."""
    latest = search.residuals_and_jacobian(search.start)
    latest_x = search.start
    unit = float(np.linalg.norm(latest[0])) or 1.0
    # SciPy sizes its first trust region by |x0|, which says nothing when x0 is near 0.
    origin = search.start - 1

    def residuals(shifted: Array) -> Array:
        nonlocal latest, latest_x
        x = shifted + origin
        if not np.allclose(x, latest_x, rtol=1e-15, atol=1e-16):
            try:
                latest, latest_x = search.residuals_and_jacobian(x), x
            except SolverError:
                return np.full(len(latest[0]) + len(x), np.inf)  # which shrinks the trust region
        return np.append(latest[0] / unit, np.zeros_like(x))

    def jacobian(_: Array) -> Array:
        # Asked for at the start and at each accepted point, straight after its residuals.
        search.record(latest_x, float(latest[0] @ latest[0]))
        slopes = latest[1] / unit
        return np.vstack([slopes, _anchors(slopes, blur=np.clip(10 * tol, 1e-7, 1e-4))])

    with np.errstate(divide="ignore", invalid="ignore"):  # SciPy's, where the Jacobian is zero
        result = optimize.least_squares(
            residuals,
            search.start - origin,
            jacobian,
            bounds=(search.lower - origin, search.upper - origin),
            xtol=min(tol, 1e-5),
            ftol=None,
            gtol=1e-15,
            max_nfev=steps + 1,
        )
    return Ending.SETTLED if result.success else Ending.OUT_OF_STEPS


def _anchors(jacobian: Array, blur: float) -> Array:
    """Rows that, with zero residuals, keep a step out of the directions that the data cannot see.

    Without them a trust region walks along g/L = constant, say, until the parameters overflow.
    """
    lengths = np.linalg.norm(jacobian, axis=0)
    lengths = np.where(lengths > 0, lengths, 1.0)
    padded = np.vstack([jacobian / lengths, np.zeros((len(lengths), len(lengths)))])
    _, singular, directions = np.linalg.svd(padded, full_matrices=False)
    return np.asarray((singular < blur)[:, None] * directions * lengths)
