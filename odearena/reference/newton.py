"""Solves the collocation equations of several consecutive steps at once.

NumPy does little in one call on a small model, so a window of many steps costs hardly more than
one. The unknown z is the state and then its tangent, which share the Newton matrix.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from odearena.model.arrays import Array
from odearena.reference.equations import Equations
from odearena.reference.linearised import Linearised, Point, rows_of
from odearena.reference.radau import FROM_MODES, MIDDLE, NODES, SHIFTS, SLOPES, STAGES, TO_MODES

DENSE_UP_TO = 64  # states
_EPSILON = np.finfo(float).eps
_MOST_ITERATIONS, _MOST_MATRICES = 30, 4
_DIVERGED = 1e3  # an iteration's change of the state, over the first one's and the state itself


class DenseMatrix:
    """The Newton matrix of each step, with the Jacobian held at one point of it.

    In the eigenvectors of SLOPES, it falls apart into the systems SHIFTS / h − J.
    """

    def __init__(self, rate: Linearised, at: Point, h: Array) -> None:
        jacobians = np.nan_to_num(rate.dense_by_state(at), posinf=0, neginf=0)
        transposed, identity = jacobians.mT[:, None], np.eye(rate.size)
        self.damping = np.diagonal(jacobians, axis1=1, axis2=2) * -h[:, None]
        self._inverses = np.linalg.inv(
            (SHIFTS / h[:, None])[..., None, None] * identity - transposed
        )
        # Pivoting leaves rounding where one state cannot reach another, which would stir a zero.
        reaches = (transposed != 0).any(axis=(0, 1)) + identity
        for _ in range((rate.size - 1).bit_length()):
            reaches = np.sign(reaches @ reaches)
        self._inverses *= reaches > 0
        if len(h) > 1:  # how a step's stages, and its end, follow its start
            self._follow = transposed @ self._inverses * TO_MODES.sum(axis=1)[:, None, None]
            self._ends = identity + np.einsum("i,kiab->kab", FROM_MODES[-1], self._follow).real

    def solve(self, residuals: Array) -> Array:
        """The change of each step's stages, with its start held."""
        steps = len(residuals)
        modes = (TO_MODES @ residuals).reshape(steps, len(SHIFTS), -1, self._inverses.shape[-1])
        solved = (modes @ self._inverses[:steps]).reshape(steps, len(SHIFTS), -1)
        return np.asarray((FROM_MODES @ solved).real)

    def linked(self, change: Array) -> Array:
        """The same, as each step's start moves with the end of the one before."""
        if (steps := len(change)) == 1:
            return change
        own, ends = change[:-1, -1].reshape(steps - 1, 2, -1).copy(), self._ends[: steps - 1].copy()
        for reach in 2 ** np.arange(int(steps - 2).bit_length()):  # a prefix scan
            own[reach:] += own[:-reach] @ ends[reach:]
            ends[reach:] = ends[:-reach] @ ends[reach:]
        modes = (own[:, None] @ self._follow[1:steps]).reshape(steps - 1, len(SHIFTS), -1)
        return np.concatenate([change[:1], change[1:] + (FROM_MODES @ modes).real])


class SparseMatrix:
    """The same for one step of a large model."""

    def __init__(self, rate: Linearised, at: Point, h: Array) -> None:
        rows, columns, entries = rate.by_state
        values, self._states = np.nan_to_num(entries(*at)[0], posinf=0, neginf=0), rate.size
        jacobian = sparse.csc_array((values, (rows, columns)), shape=(rate.size, rate.size))
        self.damping = jacobian.diagonal()[None] * -h
        self._h = h[0]
        self._factors: list[Any] = []
        if h[0] * abs(jacobian).sum(axis=1).max() > 2:  # or else the iteration does without J
            identity = sparse.eye_array(rate.size, format="csc")
            try:  # pivots on the diagonal keep zeros exact, and the iteration makes up for the rest
                matrices = (shift / h[0] * identity - jacobian for shift in SHIFTS)
                self._factors = [splu(each, "MMD_AT_PLUS_A", 0.0) for each in matrices]
            except RuntimeError as error:
                raise np.linalg.LinAlgError(str(error)) from None

    def solve(self, residuals: Array, *, transposed: bool = False) -> Array:
        there, back = (FROM_MODES.T, TO_MODES.T) if transposed else (TO_MODES, FROM_MODES)
        modes = (there @ residuals[0]).reshape(len(SHIFTS), -1, self._states)
        if not self._factors:
            modes *= (self._h / SHIFTS)[:, None, None]
        for mode, factors in zip(modes, self._factors, strict=False):
            mode[:] = factors.solve(mode.T, "T" if transposed else "N").T
        return np.asarray((back @ modes.reshape(len(SHIFTS), -1)).real[None])

    def linked(self, change: Array) -> Array:
        return change


@dataclass
class Window:
    """Consecutive steps. Each array has an entry for each."""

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
        return Window(*(each[steps] for each in vars(self).values()))

    @property
    def sizes(self) -> Array:
        """The largest |z| on each step."""
        return np.asarray(np.maximum(np.abs(self.z[:, None] + self.stages).max(1), np.abs(self.z)))


class Collocation:
    """For one set of parameters, and the direction of the tangent among them."""

    def __init__(self, equations: Equations, p: Array, direction: Array) -> None:
        self._equations, self._p, self._direction = equations, p, direction
        self._n = equations.states
        self._matrix: Any = DenseMatrix if self._n <= DENSE_UP_TO else SparseMatrix
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], (STAGES, 2 * self._n))

    def solve(
        self, starts: Array, ends: Array, u: Array, z: Array, tol: float, thresholds: Array
    ) -> Window:
        """As many of the steps as converge, which may be none."""
        count = len(starts)
        blank = np.zeros((count, len(z)))
        stages = np.zeros((count, STAGES, len(z)))
        window = Window(starts, ends, u, blank + z, stages, blank, blank)
        with suppress(np.linalg.LinAlgError):
            return self._iterate(window, tol, thresholds)
        return window[:0]

    def _iterate(self, window: Window, tol: float, thresholds: Array) -> Window:
        negligible, strictness = tol * thresholds[: self._n], max(0.03 * tol, 50 * _EPSILON)
        before = older = np.full(len(window), np.inf)
        matrices, is_stale = 0, True
        for iteration in range(_MOST_ITERATIONS):
            h = window.ends - window.starts
            at, tangents, rates = self._rates(window, negligible)
            if (count := leading(np.isfinite(rates).all(axis=(1, 2)))) < len(window):
                window, rates, h = window[:count], rates[:count], h[:count]
                if not count:
                    return window
            middles = slice(MIDDLE, count * STAGES, STAGES)
            middle = (*rows_of(at, middles), tangents[middles], self._direction)
            if is_stale:
                matrix, matrices = self._matrix(self._equations.rate, middle[:4], h), matrices + 1
                window.damping, window.noise = matrix.damping, self._noise(matrix.solve, middle)
            change = matrix.solve(rates - SLOPES @ window.stages / h[:, None, None])
            window.stages += matrix.linked(change)
            window.z[1:] = window.z[0] + np.cumsum(window.stages[:-1, -1], axis=0)

            moved, allowed = np.abs(change).max(axis=1), strictness * (window.sizes + thresholds)
            errors = (moved / (allowed + window.noise)).max(axis=1)
            if not iteration:
                reach = _DIVERGED * (moved + np.abs(window.z))[:, : self._n].max(axis=1)
            first = min(leading(errors <= 1), count - 1)
            # The tangent trails the state by one iteration, so progress is judged over two.
            pace = errors[first] / older[first] if iteration > 2 else 0.0
            is_stuck = not pace < 0.5 and matrices == _MOST_MATRICES
            if is_stuck or not errors[first] > 1 or not pace < 1e4:
                break
            is_dense = self._matrix is DenseMatrix
            is_slow = pace > 0.05 and not is_stale
            is_stale = matrices < _MOST_MATRICES and (is_slow or (is_dense and iteration == 0))
            before, older = errors, before
        window.noise = self._noise(matrix.solve, middle)
        # Where the iteration has diverged, the rate is so large that its rounding excuses anything.
        is_near = moved[:, : self._n].max(axis=1) <= reach[: len(moved)]
        allowed += np.where(is_near[:, None], window.noise, 0.0)
        return window[: leading((moved <= allowed).all(axis=1))]

    def _rates(self, window: Window, negligible: Array) -> tuple[Point, Array, Array]:
        """The stages' points and tangents, and the rate of z at them."""
        z = (window.z[:, None] + window.stages).reshape(-1, 2 * self._n)
        t = np.outer(window.ends - window.starts, NODES).ravel()
        at: Point = (t, z[:, : self._n], np.repeat(window.u, STAGES, axis=0), self._p)
        function, tangents = self._equations.rate.with_tangent, z[:, self._n :]
        rates = function(*at, tangents, self._direction)
        if not np.isfinite(rates).all():
            at = self._equations.defined(at, ~np.isfinite(rates).all(axis=1), negligible)
            rates = np.where(np.isfinite(rates), rates, function(*at, tangents, self._direction))
        return at, tangents, rates.reshape(len(window), STAGES, -1)

    def _noise(self, solve: Callable[[Array], Array], middle: Point) -> Array:
        """No step size can resolve less, as in a state whose rate is terms that cancel."""
        bound = self._equations.rate.rounding(*middle)
        errors = _EPSILON * np.where(np.isfinite(bound), bound, 0.0)
        noise: Array = 4 * np.abs(solve(errors[:, None] * self._signs)).max(axis=1)
        # The tangent is a change of the state, and one within the state's last bits is no change.
        noise[:, self._n :] += 20 * _EPSILON * np.abs(middle[1])
        return noise


def leading(good: Any) -> int:
    """How many are true before the first that is not."""
    return len(good) if good.all() else int(np.argmin(good))
