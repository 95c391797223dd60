"""Solves the collocation equations of several consecutive steps at once.

NumPy does little in one call on a small model, so a window of many steps costs hardly more than
one. The unknown z is the state and then its tangent, which share the Newton matrix.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from odearena.model.arrays import Array, Mask, finite_or_zero
from odearena.reference.equations import StepEquations
from odearena.reference.linearised import Point, rows_of
from odearena.reference.matrices import DENSE_UP_TO, DenseMatrix, SparseMatrix
from odearena.reference.radau import MIDDLE, NODES, SLOPES, STAGES

_EPSILON = np.finfo(float).eps
MOST_ITERATIONS = 30
MOST_MATRICES = 4
DIVERGED = 1e3  # an iteration's change of the state, over the first one's and the state itself
MOST_NOISE = 1e-5  # of the largest state; more comes from an iterate that is far from any solution


@dataclass
class Window:
    """Consecutive steps. Each array has an entry for each step."""

    starts: Array
    ends: Array
    u: Array
    z: Array  # at the start
    stages: Array  # Z at the nodes
    noise: Array  # what rounding in the rate may add to them
    damping: Array  # −h times the Jacobian's diagonal

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, steps: slice) -> "Window":
        return Window(*(array[steps] for array in vars(self).values()))

    def copy(self) -> "Window":
        return Window(*(array.copy() for array in vars(self).values()))

    @property
    def lengths(self) -> Array:
        return self.ends - self.starts

    @property
    def sizes(self) -> Array:
        """This is the largest |z| on each step."""
        at_nodes = np.abs(self.z[:, None] + self.stages).max(1)
        return np.asarray(np.maximum(at_nodes, np.abs(self.z)))


class Collocation:
    """Newton's iteration for one set of parameters, and one direction of the tangent among them."""

    def __init__(self, equations: StepEquations, p: Array, direction: Array) -> None:
        self._equations = equations
        self._p = p
        self._direction = direction
        self._n = equations.states
        self._is_dense = self._n <= DENSE_UP_TO
        self._signs = signs_of_rounding(self._n)

    def solve(
        self, starts: Array, ends: Array, u: Array, z: Array, tol: float, thresholds: Array
    ) -> Window:
        """Solves these steps from z, and returns the leading ones that converge, if any do."""
        count = len(starts)
        zeros = np.zeros((count, len(z)))
        stages = np.zeros((count, STAGES, len(z)))
        window = Window(starts, ends, u, z=zeros + z, stages=stages, noise=zeros, damping=zeros)
        with suppress(np.linalg.LinAlgError):
            return self._iterate(window, tol, thresholds)
        return window[:0]

    def _iterate(self, window: Window, tol: float, thresholds: Array) -> Window:
        n = self._n
        negligible = tol * thresholds[:n]
        newton_tol = max(0.03 * tol, 50 * _EPSILON)
        matrix_kind = DenseMatrix if self._is_dense else SparseMatrix
        last_errors = errors_before_last = np.full(len(window), np.inf)
        matrix_count = 0
        needs_matrix = True
        for iteration in range(MOST_ITERATIONS):
            h = window.lengths
            at, tangents, rates = self._rates(window, negligible)
            count = count_leading(np.asarray(np.isfinite(rates).all(axis=(1, 2))))
            if count < len(window):
                window = window[:count]
                rates = rates[:count]
                h = h[:count]
                if not count:
                    return window

            middle_stages = slice(MIDDLE, count * STAGES, STAGES)
            middles = rows_of(at, middle_stages)
            middle_tangents = tangents[middle_stages]
            if needs_matrix:
                matrix = matrix_kind(self._equations.rate, middles, h)
                matrix_count += 1
                window.damping = matrix.damping
                window.noise = self._noise(matrix.solve, middles, middle_tangents)
            change = matrix.solve(rates - SLOPES @ window.stages / h[:, None, None])
            window.stages += matrix.linked(change)
            window.z[1:] = window.z[0] + np.cumsum(window.stages[:-1, -1], axis=0)

            moved = np.abs(change).max(axis=1)
            allowed = newton_tol * (window.sizes + thresholds)
            errors = (moved / (allowed + window.noise)).max(axis=1)
            if iteration == 0:
                divergence_limit = DIVERGED * (moved + np.abs(window.z))[:, :n].max(axis=1)

            # The first step that has not converged decides. The tangent trails the state by one
            # iteration, so progress is judged over two. The negations let a NaN end the iteration.
            first = min(count_leading(errors <= 1), count - 1)
            contraction = errors[first] / errors_before_last[first] if iteration > 2 else 0.0
            is_finished = not errors[first] > 1
            is_stuck = not contraction < 0.5 and matrix_count == MOST_MATRICES
            is_diverging = not contraction < 1e4
            if is_finished or is_stuck or is_diverging:
                break
            is_slow = contraction > 0.05 and not needs_matrix
            # The first matrix is from stages that were all zero, and a dense one costs little.
            is_cheap_to_improve = self._is_dense and iteration == 0
            needs_matrix = matrix_count < MOST_MATRICES and (is_slow or is_cheap_to_improve)
            errors_before_last = last_errors
            last_errors = errors

        window.noise = self._noise(matrix.solve, middles, middle_tangents)
        # Where the iteration has diverged, the rate is so large that its rounding excuses anything.
        is_near = moved[:, :n].max(axis=1) <= divergence_limit[: len(moved)]
        largest = (window.sizes + thresholds)[:, :n].max(axis=1)
        is_near &= window.noise[:, :n].max(axis=1) <= MOST_NOISE * largest
        allowed += np.where(is_near[:, None], window.noise, 0.0)
        return window[: count_leading((moved <= allowed).all(axis=1))]

    def _rates(self, window: Window, negligible: Array) -> tuple[Point, Array, Array]:
        """Returns the points and the tangents of all the stages, and the rate of z at them."""
        z = (window.z[:, None] + window.stages).reshape(-1, 2 * self._n)
        t = np.outer(window.lengths, NODES).ravel()
        at: Point = (t, z[:, : self._n], np.repeat(window.u, STAGES, axis=0), self._p)
        tangents = z[:, self._n :]
        rate = self._equations.rate.with_tangent
        rates = rate(*at, tangents, self._direction)
        is_finite = np.isfinite(rates)
        if not is_finite.all():
            is_undefined = np.asarray(~is_finite.all(axis=1))
            at = self._equations.within_domain(at, is_undefined, negligible)
            rates = np.where(is_finite, rates, rate(*at, tangents, self._direction))
        return at, tangents, rates.reshape(len(window), STAGES, -1)

    def _noise(self, solve: Callable[[Array], Array], middles: Point, tangents: Array) -> Array:
        """Estimates what rounding in the rate adds to each step, from the middle of the step.

        No step size can resolve less than that, as in a state whose rate is terms that cancel.
        """
        bound = self._equations.rate.rounding(*middles, tangents, self._direction)
        errors = _EPSILON * finite_or_zero(bound)
        noise: Array = 4 * np.abs(solve(errors[:, None] * self._signs)).max(axis=1)
        # The tangent is a change of the state, and one within the state's last bits is no change.
        _, y, _, _ = middles
        noise[:, self._n :] += 20 * _EPSILON * np.abs(y)
        return noise


@cache
def signs_of_rounding(states: int) -> Array:
    """Returns the signs that rounding errors are given, by stage and unknown."""
    return np.random.default_rng(0).choice([-1.0, 1.0], (STAGES, 2 * states))


def count_leading(is_good: Mask) -> int:
    """Counts the entries that are true before the first that is not."""
    return len(is_good) if is_good.all() else int(np.argmin(is_good))
