"""The Newton matrix of a collocation step, with the Jacobian J held at one point of that step.

In the eigenvectors of SLOPES, it falls apart into a system λ / h − J for each eigenvalue λ. A small
model has these inverted for many steps at once, and a large one has sparse factors for one step.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from odearena.model.arrays import Array, Indices, Mask, finite_or_zero
from odearena.reference.linearised import Linearised, Point
from odearena.reference.radau import EIGENVALUES, FROM_EIGENBASIS, TO_EIGENBASIS

DENSE_UP_TO = 64  # states
_SYSTEMS = len(EIGENVALUES)
_ROW_SUMS = TO_EIGENBASIS.sum(axis=1)[:, None, None]


def inverses(jacobians: Array, h: Array) -> Array:
    """Returns (λ / h − J)⁻¹ by step and eigenvalue, from a Jacobian for each step."""
    states = jacobians.shape[-1]
    shifts = EIGENVALUES / h[:, None]
    inverted = np.linalg.inv(shifts[..., None, None] * np.eye(states) - jacobians[:, None])
    # Pivoting leaves rounding where one state cannot reach another, which would stir a zero.
    inverted *= _reaches(jacobians.any(axis=0).tobytes(), states)
    return np.asarray(inverted)


@lru_cache(maxsize=64)
def _reaches(pattern: bytes, states: int) -> Mask:
    """Squaring the pattern again and again finds all the states that each one reaches."""
    reaches = np.frombuffer(pattern, bool).reshape(states, states) + np.eye(states)
    for _ in range((states - 1).bit_length()):
        reaches = np.sign(reaches @ reaches)
    return np.asarray(reaches > 0)


class DenseMatrix:
    """The Newton matrices of consecutive steps.

    The unknowns are row vectors here, so every matrix is stored transposed.
    """

    def __init__(self, rate: Linearised, at: Point, h: Array) -> None:
        jacobians = finite_or_zero(rate.dense_by_state(at))
        self.damping = np.diagonal(jacobians, axis1=1, axis2=2) * -h[:, None]
        self._inverses = inverses(jacobians.mT, h)
        self._scan: list[Array] = []
        if len(h) > 1:
            # The derivatives by a step's start: of its stages in the eigenbasis, and of its end.
            # They need J (λ / h − J)⁻¹, which is λ / h times the inverse, less the identity.
            identity = np.eye(rate.size)
            shifts = (EIGENVALUES / h[:, None])[..., None, None]
            self._stages_by_start = (shifts * self._inverses - identity) * _ROW_SUMS
            flat = self._stages_by_start[:-1].reshape(len(h) - 1, _SYSTEMS, -1)
            last_stage = (FROM_EIGENBASIS[-1] @ flat).real.reshape(-1, rate.size, rate.size)
            self._prepare_scan(identity + last_stage)

    def _prepare_scan(self, end_by_start: Array) -> None:
        """Keeps the products over 1, 2, 4 and more steps that `linked` needs, for each step."""
        products = end_by_start
        stride = 1
        while stride < len(end_by_start):
            if stride > 1:
                products = products[: -stride // 2] @ products[stride // 2 :]
            self._scan.append(products[1:])
            stride *= 2

    def solve(self, residuals: Array) -> Array:
        """Returns Newton's change of each step's stages, with the step's start held fixed."""
        steps = len(residuals)
        states = self._inverses.shape[-1]
        sides = (TO_EIGENBASIS @ residuals).reshape(steps, _SYSTEMS, -1, states)
        solved = (sides @ self._inverses[:steps]).reshape(steps, _SYSTEMS, -1)
        change: Array = (FROM_EIGENBASIS @ solved).real
        return change

    def linked(self, change: Array) -> Array:
        """Adds to that change the effect of each step's start moving with the end before it."""
        steps = len(change)
        if steps == 1:
            return change
        # The end of step k moves by d[k] = change[k] + d[k − 1] @ end_by_start[k]. A prefix scan
        # solves this recurrence in log₂(steps) rounds.
        moves = change[:-1, -1].reshape(steps - 1, 2, -1).copy()
        for round_, products in enumerate(self._scan):
            stride = 2**round_
            if stride < len(moves):
                moves[stride:] += moves[:-stride] @ products[: len(moves) - stride]
        effects = moves[:, None] @ self._stages_by_start[1:steps]
        linked = change.copy()
        linked[1:] += (FROM_EIGENBASIS @ effects.reshape(steps - 1, _SYSTEMS, -1)).real
        return linked


class _Layout:
    """Where a Jacobian's entries go in one sparse matrix, which has a block for each eigenvalue.

    The states are put in an order that keeps the factors sparse. That is found once, here.
    """

    def __init__(self, rows: Indices, columns: Indices, states: int) -> None:
        size = (states, states)
        filled = sparse.csc_array((np.ones(len(rows)), (rows, columns)), size)
        dominant = filled + (states + 1) * sparse.eye_array(states, format="csc")
        self.place = splu(dominant, "MMD_AT_PLUS_A", 0.0).perm_c.astype(np.intp)  # of each state
        self.order = np.argsort(self.place)

        diagonal = np.arange(states)
        keys = np.append(self.place[columns] * states + self.place[rows], diagonal * (states + 1))
        keys, places = np.unique(keys, return_inverse=True)
        self._of_entries = places[: len(rows)]
        self._of_diagonal = places[len(rows) :]
        self._count = len(keys)
        offsets = states * np.arange(_SYSTEMS)[:, None]
        all_rows = (keys % states + offsets).ravel()
        all_columns = (keys // states + offsets).ravel()
        self._shape = (_SYSTEMS * states, _SYSTEMS * states)
        self._indices = all_rows.astype(np.int32)
        self._starts = np.searchsorted(all_columns, np.arange(self._shape[0] + 1)).astype(np.int32)

    def matrix(self, entries: Array, h: float) -> "sparse.csc_array":
        """Returns the matrix with the blocks λ / h − J."""
        blocks = np.zeros((_SYSTEMS, self._count), complex)
        blocks[:, self._of_entries] = -entries
        blocks[:, self._of_diagonal] += EIGENVALUES[:, None] / h
        return sparse.csc_array((blocks.ravel(), self._indices, self._starts), self._shape)


@lru_cache(maxsize=4)
def _layout_of(rate: Linearised) -> _Layout:
    rows, columns, _ = rate.by_state
    return _Layout(rows, columns, rate.size)


class SparseMatrix:
    """The Newton matrix of one step of a large model."""

    def __init__(self, rate: Linearised, at: Point, h: Array) -> None:
        rows, columns, entries = rate.by_state
        values = finite_or_zero(entries(*at)[0])
        self.damping = np.bincount(rows, values * (rows == columns), rate.size)[None] * -h
        self._states = rate.size
        self._h = h[0]
        self._factors: Any = None  # the stubs of SuperLU.solve lack its second argument
        row_sums = np.bincount(rows, np.abs(values), rate.size)
        if h[0] * row_sums.max() > 2:  # or else the iteration does without J
            self._layout = _layout_of(rate)
            matrix = self._layout.matrix(values, h[0])
            try:  # pivots on the diagonal keep zeros exact, and the iteration makes up for the rest
                self._factors = splu(matrix, "NATURAL", 0.0, relax=1, panel_size=1)
            except RuntimeError as error:
                raise np.linalg.LinAlgError(str(error)) from None

    def solve(self, residuals: Array) -> Array:
        """Returns Newton's change of the stages, as `DenseMatrix.solve` does."""
        stages = residuals.shape[1]
        columns = residuals[0].reshape(stages, -1, self._states).mT
        return self.solve_columns(columns).mT.reshape(residuals.shape)

    def solve_columns(self, sides: Array, *, transposed: bool = False) -> Array:
        """Solves for sides that are by stage, state and column. The adjoint is `transposed`."""
        into_basis = FROM_EIGENBASIS.T if transposed else TO_EIGENBASIS
        out_of_basis = TO_EIGENBASIS.T if transposed else FROM_EIGENBASIS
        parts = (into_basis @ sides.reshape(len(sides), -1)).reshape(_SYSTEMS, self._states, -1)
        if self._factors is None:
            parts *= (self._h / EIGENVALUES)[:, None, None]
        else:
            ordered = parts[:, self._layout.order].reshape(_SYSTEMS * self._states, -1)
            solved = self._factors.solve(ordered, "T" if transposed else "N")
            parts = solved.reshape(parts.shape)[:, self._layout.place]
        solution: Array = (out_of_basis @ parts.reshape(_SYSTEMS, -1)).real
        return solution.reshape(sides.shape)

    def linked(self, change: Array) -> Array:
        """Returns the change as it is, since a single step has no other to move its start."""
        return change
