"""Whether a model is at rest at a point, judged by its rate there and not by watching it.

A slow process changes nothing while it is watched, but Newton's step −J⁻¹f says how far it has yet
to go. Where a total is conserved, J is singular. So this takes implicit Euler steps of length h,

    (1/h − J) δ = f,

which keep every total, and become Newton's step as h grows. Rounding in f makes a total drift in
proportion to h. Each δ is therefore set against what rounding could have caused, and h takes many
values, so that a slow mode shows at one where it is not yet drowned.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import ArpackNoConvergence, eigs, splu

from odearena.model.arrays import Array, Mask, finite_or_zero
from odearena.model.vectorised import Vectorised
from odearena.reference.exact import exact_values
from odearena.reference.linearised import Linearised, Point

_EPSILON = np.finfo(float).eps
_STEPS = np.append(np.logspace(0, 30, 16), 1e100)  # in units of the time that it has had
_SHIFT = 8 * _EPSILON  # of the diagonal, so that the matrix is regular where a total is conserved
_LEAST_PIVOT = 1e-3  # on the diagonal, over the largest entry of its column
_PATTERNS = 12  # of signs that the rounding errors are tried with
_EXACT_PATTERNS = 3  # the same in decimals, where each takes an evaluation
_GROWS = 1e-9  # an eigenvalue's real part over the largest modulus, beyond which it is not rounding
_ALL_MODES_UP_TO = 500  # states that drive each other; of more, only the slowest modes are found
_SLOWEST_MODES = 10


class Rest:
    """The model at one point. An array of unknowns has a row for the state and one for its tangent.

    `at` has the point without a leading axis, and `elapsed` is how long the model has settled.
    """

    def __init__(
        self, rate: Linearised, at: Point, tangent: Array, direction: Array, elapsed: float
    ) -> None:
        self._rate = rate
        self._t, y, self._u, self._p = at
        self._unknowns = np.array([y, tangent])
        self._direction = direction
        self._elapsed = elapsed
        rows, columns, entries = rate.by_state
        slopes = entries(np.array([self._t]), y[None], self._u[None], self._p)[0]
        shape = (rate.size, rate.size)
        self._jacobian = sparse.csc_array((finite_or_zero(slopes), (rows, columns)), shape=shape)
        self._jacobian.eliminate_zeros()
        self._magnitudes = abs(self._jacobian)
        # This has the pattern of 1/h − J, and each step fills it anew.
        self._matrix = (self._magnitudes + sparse.eye_array(rate.size)).tocsc()
        places = self._matrix.tocoo()
        self._negated = -self._jacobian[places.row, places.col]
        self._is_diagonal = places.row == places.col
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], (rate.size, _PATTERNS))
        self._signs[:, 0] = 1

    @np.errstate(all="ignore")  # what is not finite says nothing
    def distances(self, allowed: Array) -> Array:
        """Returns how far each unknown has yet to go beyond rounding, in units of `allowed`."""
        largest = np.zeros_like(allowed)
        no_change = 0 * allowed
        through_couplings = allowed @ self._magnitudes.T
        for h in self._elapsed * _STEPS:
            # The rate is that at the step's end, so that a slow function of time shows too.
            t = self._t + h
            rate = partial(self._in_floats, self._rate.with_tangent, t)
            bounds = _EPSILON * finite_or_zero(self._in_floats(self._rate.rounding, t, no_change))
            distances, drifts = self._step(h, rate, bounds[..., None] * self._signs, allowed)
            # Where the drift drowns a state, its own rate must vanish within the allowed change.
            allowed_rate = through_couplings + allowed / h + 2 * bounds
            largest = np.fmax.reduce([largest, distances, np.abs(rate(no_change)) / allowed_rate])
        if largest.max() <= 1 and (drifts > allowed).any():
            largest = np.fmax(largest, self._distances_in_decimals(h, allowed))
        return largest

    def _distances_in_decimals(self, h: float, allowed: Array) -> Array:
        """Returns the distances of one step, with the rate evaluated in 60 digits.

        A total that seems to be conserved may have a leak that rounding hides altogether.
        """
        rate = partial(self._in_decimals, self._t + h)
        rng = np.random.default_rng(0)
        no_change = 0 * allowed
        at_rest = rate(no_change)
        errors = [4 * (rate(no_change, rng) - at_rest) for _ in range(_EXACT_PATTERNS)]
        distances, _ = self._step(h, rate, finite_or_zero(np.stack(errors, axis=-1)), allowed)
        return distances

    def _in_floats(self, function: Vectorised, t: float, change: Array) -> Array:
        """Evaluates a function of the rate's arguments, after this change of the unknowns."""
        y, tangent = self._unknowns + change
        return function(t, y, self._u, self._p, tangent, self._direction).reshape(2, -1)

    def _in_decimals(
        self, t: float, change: Array, rng: np.random.Generator | None = None
    ) -> Array:
        """Evaluates the rate after this change of the unknowns, which is added without rounding."""
        given = {"t": t, "u": self._u, "p": self._p, "dp": self._direction}
        sums = {"y": (self._unknowns[0], change[0]), "dy": (self._unknowns[1], change[1])}
        roots = self._rate.roots_with_tangent
        return exact_values(self._rate.graph, roots, given, sums, rng).reshape(2, -1)

    def _step(
        self, h: float, rate: Callable[[Array], Array], errors: Array, allowed: Array
    ) -> tuple[Array, Array]:
        """Takes one implicit Euler step, and returns each unknown's distance and its drift.

        The drift is the part of the step that may be an error. `rate` takes a change of the
        unknowns. The last axis of `errors` has samples of its error.
        """
        distances, drifts, change = np.zeros((3, *allowed.shape))
        try:
            solve = self._solver_for(h)
        except RuntimeError:  # 1/h is an eigenvalue, and the other steps will tell
            return distances, drifts
        flows = rate(change)
        for row in range(2):  # the tangent's step starts where the state's has ended
            flow = flows[row]
            step = solve(finite_or_zero(flow))
            change[row] = np.clip(finite_or_zero(step), -allowed[row], allowed[row])
            flows = rate(change)
            # An integral of x², say, comes to rest with x, although its linearisation does not.
            curvature = finite_or_zero(flows[row] - flow - self._jacobian @ change[row])
            of_the_solve = _SHIFT * (self._magnitudes @ np.abs(change[row]))[:, None] * self._signs
            samples = np.column_stack([errors[row], curvature, of_the_solve])
            drifts[row] = 2 * np.abs(solve(samples)).max(axis=1)
            distances[row] = np.abs(step) / (allowed[row] + drifts[row])
        return distances, drifts

    def _solver_for(self, h: float) -> Callable[[Array], Array]:
        """Factorises 1/h − J, and returns a function that solves systems with it.

        Pivots on the diagonal keep one state's rounding from another that it cannot reach. So
        another pivot is taken only where the diagonal is tiny within its row, as a position's is.
        """
        matrix = self._matrix
        rows = matrix.indices
        matrix.data = self._negated.copy()
        matrix.data[self._is_diagonal] += 1 / h + _SHIFT * np.abs(matrix.data[self._is_diagonal])
        largest = np.zeros(matrix.shape[0])
        np.maximum.at(largest, rows, np.abs(matrix.data))
        matrix.data /= largest[rows]
        factors = splu(matrix, "MMD_AT_PLUS_A", _LEAST_PIVOT)
        return lambda sides: np.asarray(factors.solve((sides.T / largest).T))

    def unstable_state(self, has_moved: Mask) -> int | None:
        """Returns a state that would leave this point, or None if the point is stable.

        Only states that have moved count, since one that sits exactly on the point stays there in
        any solver. States that drive each other are looked at as a group.
        """
        _, groups = connected_components(self._jacobian, connection="strong")
        entries = self._jacobian.tocoo()
        is_inside = (groups[entries.row] == groups[entries.col]) & (entries.row != entries.col)
        couplings = np.abs(entries.data) * is_inside
        damping = -self._jacobian.diagonal() * (1 + _GROWS)
        # By Gershgorin's theorem, a group is stable if its rows or its columns are all damped.
        by_rows = np.bincount(entries.row, couplings, len(groups)) > damping
        by_columns = np.bincount(entries.col, couplings, len(groups)) > damping
        doubtful = set(groups[by_rows]) & set(groups[by_columns]) & set(groups[has_moved])
        for group in sorted(doubtful):
            members = np.flatnonzero(groups == group)
            if _grows(self._jacobian[members][:, members]):
                return int(members[0])
        return None


def _grows(jacobian: sparse.csc_array) -> bool:
    """Tells whether an eigenvalue has a positive real part.

    Of a large model it finds only the slowest, since a fast one would show in the solves.
    """
    if jacobian.shape[0] <= _ALL_MODES_UP_TO:
        values = np.linalg.eigvals(jacobian.toarray())
        return bool(values.real.max() > _GROWS * np.abs(values).max())
    least = _GROWS * abs(jacobian).sum(axis=1).max()
    start = np.random.default_rng(0).normal(size=jacobian.shape[0])
    try:
        values = eigs(jacobian, _SLOWEST_MODES, sigma=least, v0=start, return_eigenvectors=False)
    except ArpackNoConvergence as error:
        values = error.eigenvalues
    return bool((values.real > least).any())
