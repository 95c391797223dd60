"""Two independent routes through a user's own field in float64, for members with the same times.

The first solves the state, and then the adjoint equation along that stored solution, with the
gradient under error control too. The second uses another method and no derivative of the field.
It follows two solutions that lie a little to either side, and takes their difference quotient.
Neither differentiates through a solver's steps, or solves the state backwards.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate, sparse

from odearena.base.errors import NoReferenceError
from odearena.calls.replay import Float64Field
from odearena.model.arrays import Array
from odearena.reference.time_limit import Tick

# A model with no more parameters than this has equations, whose forcing may be brief. A network's
# weights are many, and all of about one size.
FEW_PARAMETERS = 50
_LEAST_STEPS = 200  # of such a model, so that no pulse lies between two evaluations
_MOST_FORCED_STEPS = 5000
# The two solutions differ by this share of the state, which balances rounding against curvature.
_NEARBY = 1e-5
_FINEST_QUOTIENT = 1e-10  # the tolerance below which the quotient's rounding would set the steps

Rate = Callable[[float, Array], Array]


def longest_step(span: float, briefest_feature: float) -> float:
    """The step with which a solve meets that feature, and any pulse that is not very brief."""
    return min(span / _LEAST_STEPS, max(briefest_feature, span / _MOST_FORCED_STEPS))


class Routes:
    """`tick` is called at each evaluation, with the share of the solve in hand that is done.

    A network is dear to evaluate, so its steps are limited only if it is solved `with_care`. Such
    a solve also meets the brief features that the script's own call tells its solver of.
    """

    def __init__(self, field: Float64Field, tick: Tick, *, with_care: bool) -> None:
        call = field.call
        self._field = field
        self._call = call
        self._tick = tick
        self._p = call.point
        self._start = call.flat_start
        self._start_time, self._times = call.times_of(0)
        self._end = float(self._times[np.abs(self._times - self._start_time).argmax()])
        self._span = abs(self._end - self._start_time)
        self._peaks = np.broadcast_to(call.peaks, self._start.shape).ravel()
        self._cotangent = call.by_member(call.cotangent) if call.mode else np.empty(0)
        has_equations = call.parameter_count <= FEW_PARAMETERS
        self._longest_step = self._span / _LEAST_STEPS if has_equations else np.inf
        if with_care:
            self._longest_step = longest_step(self._span, field.briefest_feature())
        # What grows from a small seed needs error control while it is small.
        self._floor = 1e-3 if has_equations else 1.0
        self._amplification = 1.0

    def by_adjoint(self, method: str, tol: float) -> tuple[Array, Array]:
        """The first route's states, (T, B, N), and its gradient by p."""
        start = self._start.ravel()
        solution = self._solved(method, self._rate, start, tol, self._atol(tol), times=None)
        states = solution.sol(self._times).T.reshape(-1, *self._start.shape)
        if not self._call.mode:
            return states, np.empty(0)
        by_start, by_parameters = self._pulled_back(method, tol, solution.sol)
        if not self._call.start_is_argument:
            return states, by_parameters
        parts = [part.ravel() for part in self._call.by_part(by_start)]
        return states, np.concatenate([by_parameters, *parts])

    def second_states(self, method: str, tol: float) -> Array:
        """The second route's states, (T, B, N)."""
        saved = self._saved(method, self._rate, self._start.ravel(), tol, self._atol(tol))
        return saved.reshape(-1, *self._start.shape)

    def by_differences(self, method: str, tol: float, direction: Array) -> tuple[Array, float]:
        """The second route's states, and the slope of Σ cotangent × states along a direction of p.

        With y their mean and s their difference quotient, the two solutions are y ± h s.
        """
        call = self._call
        size = self._start.size
        h = _NEARBY / self._amplification
        above = self._p + h * direction
        below = self._p - h * direction
        moved = np.zeros(self._start.shape)
        if call.start_is_argument:
            parts = call.split(direction)[len(call.parameters) :]
            (moved,) = call.by_member([part[None] for part in parts])

        def rate(t: float, both: Array) -> Array:
            y = both[:size]
            offset = h * both[size:]
            upper = self._rate(t, y + offset, above)
            lower = self._rate(t, y - offset, below)
            return np.concatenate([(upper + lower) / 2, (upper - lower) / (2 * h)])

        tol = max(tol, _FINEST_QUOTIENT)
        atol = np.concatenate([self._atol(tol), tol * self._amplification * self._peaks])
        start = np.concatenate([self._start, moved], axis=None)
        saved = self._saved(method, rate, start, tol, atol)
        states, quotients = (half.reshape(-1, *moved.shape) for half in np.hsplit(saved, 2))
        growth = float(np.abs(saved[:, size:] / self._peaks).max())
        self._amplification = max(self._amplification, min(growth / 3, 1e5))
        return states, float(np.vdot(self._cotangent, quotients))

    def _atol(self, tol: float) -> Array:
        return np.asarray(tol * self._floor * self._peaks)

    def _rate(self, t: float, y: Array, p: Array | None = None) -> Array:
        self._tick(abs(t - self._start_time) / self._span)
        at = self._p if p is None else p
        return self._field.rate(t, y.reshape(self._start.shape), at).ravel()

    def _solved(
        self, method: str, rate: Rate, start: Array, tol: float, atol: Array, times: Array | None
    ) -> Any:
        """SciPy's solution at those times, or else a dense one."""
        if not np.isfinite(rate(self._start_time, start)).all():
            raise NoReferenceError("the field is not finite at the start")
        options: dict[str, Any] = {"rtol": tol, "atol": atol, "max_step": self._longest_step}
        options["dense_output"] = times is None
        options["t_eval"] = [self._end] if times is None else times
        solve_ivp: Any = integrate.solve_ivp
        solution = solve_ivp(rate, (self._start_time, self._end), start, method, **options)
        if not solution.success or not np.isfinite(solution.y).all():
            raise NoReferenceError(f"{method} gives up on the field: {solution.message}")
        return solution

    def _saved(self, method: str, rate: Rate, start: Array, tol: float, atol: Array) -> Array:
        sign = np.sign(self._end - self._start_time)
        distinct, rows = np.unique(sign * self._times, return_inverse=True)
        solution = self._solved(method, rate, start, tol, atol, times=sign * distinct)
        return np.asarray(solution.y.T[rows])

    def _pulled_back(
        self, method: str, tol: float, state_at: Callable[[float], Array]
    ) -> tuple[Array, Array]:
        """Solves λ' = −λ ∂f/∂y and μ' = −λ ∂f/∂p back to the start. λ gains each cotangent."""
        shape = self._start.shape
        size = self._start.size

        def rate(t: float, both: Array) -> Array:
            self._tick(abs(t - self._end) / self._span)
            y = state_at(t).reshape(shape)
            slopes = self._field.pull_back(t, y, self._p, both[:size].reshape(shape))
            return -np.concatenate(slopes, axis=None)

        options: dict[str, Any] = {"rtol": tol, "max_step": self._longest_step}
        options["atol"] = tol * self._floor * self._adjoint_sizes(rate)
        if method == "Radau":
            options["jac"] = lambda t, both: self._adjoint_jacobian(t, state_at(t), len(both))
        stepper = getattr(integrate, method)

        rows = np.flatnonzero(self._cotangent.any(axis=(1, 2)))
        rows = rows[np.argsort(-np.abs(self._times[rows] - self._start_time))]
        both = np.zeros(size + self._call.parameter_count)
        step = None
        for row, until in zip(rows, [*self._times[rows[1:]], self._start_time], strict=False):
            both[:size] += self._cotangent[row].ravel()
            t = self._times[row]
            if abs(until - t) <= 16 * np.spacing(abs(t)):
                continue
            first_step = step and min(step, abs(until - t))
            solver = stepper(rate, t, both, until, first_step=first_step, **options)
            while solver.status == "running":
                message = solver.step()
            if solver.status == "failed" or not np.isfinite(solver.y).all():
                raise NoReferenceError(f"the adjoint equation cannot be solved: {message}")
            both = solver.y.copy()
            step = solver.h_abs
        return both[:size].reshape(shape), both[size:]

    def _adjoint_sizes(self, rate: Rate) -> Array:
        """Sizes for λ and μ, from the largest change of the loss that one saved state can make."""
        weights = np.abs(self._cotangent).reshape(len(self._times), -1)
        effect = float((weights * self._peaks).max()) or 1.0
        parameters = self._p[: self._call.parameter_count]
        if len(parameters) <= FEW_PARAMETERS:
            return np.asarray(effect / np.append(self._peaks, sizes_of(parameters)))
        # A network's gradient is far smaller than that where its last layer or the span is.
        row = int(weights.max(axis=1).argmax())
        both = np.append(self._cotangent[row], np.zeros(len(parameters)))
        slopes = rate(self._times[row], both)[self._start.size :]
        typical = self._span * float(np.sqrt(np.mean(slopes**2))) or effect
        return np.append(effect / self._peaks, np.full(len(parameters), typical))

    def _adjoint_jacobian(self, t: float, y: Array, size: int) -> Any:
        """−(∂f/∂y)ᵀ by differences. Nothing depends on μ, so Newton's method needs no more."""
        rate = self._rate(t, y)
        steps = 1e-8 * np.maximum(np.abs(y), 1e-3 * self._peaks)
        rows = [(self._rate(t, y + shift) - rate) / shift.sum() for shift in np.diag(steps)]
        jacobian: Any = sparse.csc_matrix(-np.array(rows))
        jacobian.resize((size, size))
        return jacobian


def sizes_of(parameters: Array) -> Array:
    """The change of each parameter that counts as large."""
    if len(parameters) > FEW_PARAMETERS:
        return np.full(len(parameters), float(np.sqrt(np.mean(parameters**2))) or 1.0)
    return np.where(parameters == 0, 1.0, np.abs(parameters))
