"""Solves the linear equations of `sensitivity.py` with NumPy: directly, or by iterating."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from odearena.model.arrays import Array, finite_or_zero
from odearena.reference.linearised import Linearised, Point, rows_of
from odearena.reference.matrices import SparseMatrix
from odearena.reference.radau import MIDDLE, SLOPES, STAGES

_MOST_ITERATIONS = 197


class DenseSystem:
    """The linear equations of several steps, which are solved directly.

    Arrays are by step, stage, derivative and state. Inside, each state is divided by its entry in
    `sizes`, so that the pivots are chosen in units of each state's own size.
    """

    def __init__(self, rate: Linearised, at: Point, h: Array, sizes: Array) -> None:
        n = rate.size
        steps = len(h)
        self._sizes = sizes
        jacobians = finite_or_zero(rate.dense_by_state(at))
        self._jacobians = (jacobians * (sizes / sizes[:, None])).reshape(steps, STAGES * n, n)
        # A step's matrix is SLOPES / h ⊗ I, less a block on the diagonal for each stage's Jacobian.
        blocks = np.zeros((steps, STAGES, n, STAGES, n))
        stage = np.arange(STAGES)
        state = np.arange(n)
        blocks[:, :, state, :, state] = SLOPES / h[:, None, None]
        blocks[:, stage, :, stage] -= self._jacobians.reshape(steps, STAGES, n, n).swapaxes(0, 1)
        self._matrices = blocks.reshape(steps, STAGES * n, STAGES * n)
        # Unscaled, a fast state's rows would be the pivots for a slow state, and drown its own.
        self._row_sizes = np.abs(self._matrices).max(axis=-1, keepdims=True)
        self._factors = [lapack.dgetrf(matrix)[:2] for matrix in self._matrices / self._row_sizes]

    def _solve(self, sides: Array, *, transposed: bool) -> Array:
        """Solves with one round of iterative refinement, which gives small entries their digits."""
        matrices = self._matrices.mT if transposed else self._matrices
        rough = self._solve_once(sides, transposed=transposed)
        return rough + self._solve_once(sides - matrices @ rough, transposed=transposed)

    def _solve_once(self, sides: Array, *, transposed: bool) -> Array:
        """Solves by the LU factors. A singular matrix gives values that are not finite."""
        if not transposed:
            sides = sides / self._row_sizes
        steps = zip(self._factors, sides, strict=True)
        solved = np.array([lapack.dgetrs(*lu, side, trans=transposed)[0] for lu, side in steps])
        return solved / self._row_sizes if transposed else solved

    def forward(self, start: Array, forcing: Array) -> tuple[Array, Array]:
        """Takes S at the start, and returns S at every edge of a step, and ∂Z/∂p."""
        n = len(self._sizes)
        # The stages are by_start @ S + forced, so all steps can be solved before any S is known.
        sides = np.concatenate([self._jacobians, _as_columns(forcing / self._sizes)], axis=-1)
        by_start, forced = np.split(self._solve(sides, transposed=False), [n], axis=-1)
        # The last stage is at the step's end.
        transitions = by_start[:, -n:] + np.eye(n)
        sensitivities = [(start / self._sizes).T]
        for transition, gain in zip(transitions, forced[:, -n:], strict=True):
            sensitivities.append(transition @ sensitivities[-1] + gain)
        at_edges = np.array(sensitivities)
        stages = _by_stage(by_start @ at_edges[:-1] + forced)
        return at_edges.mT * self._sizes, stages * self._sizes

    def backward(self, end: Array, on_stages: Array, on_starts: Array) -> tuple[Array, Array]:
        """Takes the adjoint at the end, and the seeds on each step's stages and on its start.

        It returns the adjoint at the first step's start, and the stage equations' multipliers.
        """
        n = len(self._sizes)
        steps = len(on_stages)
        # The adjoint at a step's end acts as a seed on its last stage.
        last_stage = np.eye(STAGES * n, n, n - STAGES * n)
        last_stages = np.broadcast_to(last_stage, (steps, STAGES * n, n))
        sides = np.concatenate([last_stages, _as_columns(on_stages * self._sizes)], axis=-1)
        by_end, seeded = np.split(self._solve(sides, transposed=True), [n], axis=-1)
        transitions = np.eye(n) + self._jacobians.mT @ by_end
        gains = (on_starts * self._sizes).mT + self._jacobians.mT @ seeded
        adjoints = [(end * self._sizes).T]  # from the last edge to the first
        for transition, gain in zip(transitions[::-1], gains[::-1], strict=True):
            adjoints.append(transition @ adjoints[-1] + gain)
        at_ends = np.array(adjoints[-2::-1])
        multipliers = _by_stage(by_end @ at_ends + seeded)
        return adjoints[-1].T / self._sizes, multipliers / self._sizes


def _as_columns(values: Array) -> Array:
    """Lays each step's values out with a column for each derivative, as the systems take them."""
    return values.mT.reshape(len(values), -1, values.shape[2])


def _by_stage(columns: Array) -> Array:
    """Undoes `_as_columns`."""
    return columns.reshape(len(columns), STAGES, -1, columns.shape[-1]).mT


class IteratedSystem:
    """The equations of one step of a large model, solved by iterating with the Newton matrix.

    Its methods take and return what those of `DenseSystem` do.
    """

    def __init__(self, rate: Linearised, at: Point, h: Array, sizes: Array) -> None:
        self._rate = rate
        self._at = at
        self._h = h[0]
        self._sizes = sizes
        self._matrix = SparseMatrix(rate, rows_of(at, [MIDDLE]), h)

    def forward(self, start: Array, forcing: Array) -> tuple[Array, Array]:
        def residual(stages: Array) -> Array:
            pushed = self._rate.push("y", self._at, (start + stages).swapaxes(0, 1))
            slopes = np.tensordot(SLOPES / self._h, stages, 1)
            return np.asarray(pushed.swapaxes(0, 1) + forcing[0] - slopes)

        stages = self._iterate(residual, forcing.shape[1:], 1 / self._sizes, transposed=False)
        return np.array([start, start + stages[-1]]), stages[None]

    def backward(self, end: Array, on_stages: Array, on_starts: Array) -> tuple[Array, Array]:
        sides = on_stages[0].copy()
        sides[-1] += end

        def residual(multipliers: Array) -> Array:
            pulled = self._rate.pull("y", self._at, multipliers.swapaxes(0, 1))
            slopes = np.tensordot(SLOPES.T / self._h, multipliers, 1)
            return np.asarray(sides + pulled.swapaxes(0, 1) - slopes)

        multipliers = self._iterate(residual, sides.shape, self._sizes, transposed=True)
        # That is end + on_starts + Σ Jᵀμ, in a form that does not magnify rounding by a stiff J.
        summed = np.tensordot(SLOPES.sum(axis=1) / self._h, multipliers, 1)
        return summed + on_starts[0] - on_stages[0].sum(axis=0), multipliers[None]

    def _iterate(
        self,
        residual: Callable[[Array], Array],
        shape: tuple[int, ...],
        units: Array,
        *,
        transposed: bool,
    ) -> Array:
        """Drives the residual to zero, until the change is rounding or has stopped falling."""
        solution = np.zeros(shape)
        last_change = change_before_last = np.inf
        for _ in range(_MOST_ITERATIONS):
            correction = self._matrix.solve_columns(residual(solution).mT, transposed=transposed).mT
            solution += correction
            moved = np.abs(correction * units).max(axis=(0, 2))
            size = np.abs(solution * units).max(axis=(0, 2))
            change = (moved / (size + 1e-300)).max()
            has_stopped_falling = 1e-6 > change > 0.5 * change_before_last
            if not change > 1e-13 or has_stopped_falling:  # a NaN ends it too
                break
            change_before_last = last_change
            last_change = change
        return solution
