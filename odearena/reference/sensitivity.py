"""The exact derivatives of a trajectory's own steps: forwards, or by the discrete adjoint.

With J and F the rate's derivatives by y and p at the stages, and S = ∂y/∂p at a step's start,

    (SLOPES / h − J) ∂Z/∂p = J S + F.

F is called the forcing. Going forwards costs a solve for each parameter, and going back one for
each function of the state.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Mask
from odearena.reference.equations import StepEquations
from odearena.reference.linearised import Linearised, Point, rows_of
from odearena.reference.newton import DENSE_UP_TO, SparseMatrix
from odearena.reference.radau import MIDDLE, NODES, SLOPES, STAGES
from odearena.reference.time_limit import Tick
from odearena.reference.trajectory import EventJump, Jump, Trajectory, epoch_of, interpolated

_NUMBERS_AT_ONCE = 1_000_000  # in the linear systems of one stretch of steps
# With many right-hand sides, a larger model is still solved sooner as a dense one.
_MANY_SIDES = 16
_DENSE_WITH_MANY_SIDES_UP_TO = 200  # states
_MOST_ITERATIONS = 197


class Perturbation(NamedTuple):
    """A change of the rate on consecutive steps."""

    first: int
    rates: Array  # by step and state

    @property
    def after(self) -> int:
        """This is the first step that follows it."""
        return self.first + len(self.rates)


class _DenseSystem:
    """The linear equations of several steps, which are solved directly.

    Arrays are by step, stage, derivative and state. Inside, each state is divided by its entry in
    `sizes`, so that the pivots are chosen in units of each state's own size.
    """

    def __init__(self, rate: Linearised, at: Point, h: Array, sizes: Array) -> None:
        n = rate.size
        steps = len(h)
        self._sizes = sizes
        jacobians = np.nan_to_num(rate.dense_by_state(at), posinf=0, neginf=0)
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


class _IteratedSystem:
    """The equations of one step of a large model, solved by iterating with the Newton matrix.

    Its methods take and return what those of `_DenseSystem` do.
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
            flat = residual(solution).reshape(1, STAGES, -1)
            correction = self._matrix.solve(flat, transposed=transposed).reshape(shape)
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


class Sensitivities:
    """The derivatives of a trajectory's states at some times, which must be in order."""

    def __init__(self, equations: StepEquations, trajectory: Trajectory, times: Array) -> None:
        self._equations = equations
        self._trajectory = trajectory
        self._step, self._weights = trajectory.locate(times)
        peaks = trajectory.peaks[: equations.states]
        self._sizes = np.where(peaks > 0, np.maximum(peaks, 1e-100), peaks.max() or 1.0)

    def forward(self, tick: Tick) -> Iterator[tuple[slice, Array]]:
        """Yields slices of the times, each with S at those times, by parameter, time and state."""
        trajectory = self._trajectory
        rate = self._equations.rate
        start = trajectory.initial.push(np.zeros((len(trajectory.p), rate.size)))
        initial_rows = self._rows(-1, 0)
        if initial_rows.stop:
            yield initial_rows, np.repeat(start[:, None], initial_rows.stop, axis=1)
        yield from self._propagate(
            start,
            across=lambda jump, _, before: jump.push(before),
            forcing_of=lambda at, _: rate.by_parameter(at),
            tick=tick,
        )

    def responses(
        self, perturbations: Sequence[Perturbation], tick: Tick
    ) -> Iterator[tuple[slice, Array]]:
        """Yields the linear response of the state to each perturbation, as `forward` yields S.

        The switches within a perturbation do nothing to its response.
        """
        states = self._equations.states
        ends = np.array([perturbation.after for perturbation in perturbations])

        def across(jump: Jump, step: int, before: Array) -> Array:
            if isinstance(jump, EventJump):
                return jump.carry(before)
            return np.where(step > ends[:, None], jump.carry(before), before)

        def forcing_of(_: Point, steps: range) -> Array:
            forcing = np.zeros((len(perturbations), len(steps), STAGES, states))
            for k, perturbation in enumerate(perturbations):
                first = max(perturbation.first, steps.start)
                for step in range(first, min(perturbation.after, steps.stop)):
                    forcing[k, step - steps.start] = perturbation.rates[step - perturbation.first]
            return forcing

        return self._propagate(np.zeros((len(perturbations), states)), across, forcing_of, tick)

    def _propagate(
        self,
        start: Array,
        across: Callable[[Jump, int, Array], Array],
        forcing_of: Callable[[Point, range], Array],
        tick: Tick,
    ) -> Iterator[tuple[slice, Array]]:
        """Solves the linear equations forwards from `start`, one stretch of steps at a time.

        `across` takes the values over a jump that comes before a step. `forcing_of` returns F from
        the points of the stages and the numbers of their steps.
        """
        trajectory = self._trajectory
        count = len(start)
        for first, stop in self._stretches(count):
            tick(first / trajectory.step_count)
            for jump in trajectory.jumps.get(first, ()):
                start = across(jump, first, start)
            at, system = self._system(first, stop, count)
            forcing = forcing_of(at, range(first, stop)).reshape(count, stop - first, STAGES, -1)
            at_edges, stages = system.forward(start, np.moveaxis(forcing, 0, 2))
            start = at_edges[-1]
            self._require_finite(start, first)
            rows = self._rows(first, stop)
            if rows.start < rows.stop:
                step = self._step[rows] - first
                at_times = interpolated(at_edges, stages, step, self._weights[rows])
                yield rows, at_times.swapaxes(0, 1)

    def backward(self, seeds: Array, tick: Tick) -> tuple[Array, Array]:
        """Returns the derivatives of Σ seeds · y by p, and by the initial state.

        `seeds` is by function, time and state, and both results have a row for each function.
        """
        trajectory = self._trajectory
        rate = self._equations.rate
        count = len(seeds)
        adjoint = np.zeros((count, rate.size))
        gradient = np.zeros((count, len(trajectory.p)))
        for first, stop in reversed(self._stretches(count)):
            tick(1 - stop / trajectory.step_count)
            at, system = self._system(first, stop, count)
            on_stages, on_starts = self._seeds_on_steps(seeds, first, stop)
            adjoint, multipliers = system.backward(adjoint, on_stages, on_starts)
            gradient += rate.pull("p", at, multipliers.reshape(-1, *adjoint.shape).swapaxes(0, 1))
            for jump in reversed(trajectory.jumps.get(first, [])):
                adjoint, share = jump.pull(adjoint)
                gradient += share
            self._require_finite(gradient, first)
        adjoint += seeds[:, self._rows(-1, 0)].sum(axis=1)
        _, through_initial_state = trajectory.initial.pull(adjoint)
        return gradient + through_initial_state, adjoint

    def _seeds_on_steps(self, seeds: Array, first: int, stop: int) -> tuple[Array, Array]:
        """Spreads seeds over the stages and starts of these steps: interpolation, transposed."""
        rows = self._rows(first, stop)
        step = self._step[rows] - first
        by_time = seeds[:, rows].swapaxes(0, 1)
        on_stages = np.zeros((stop - first, STAGES, len(seeds), self._equations.rate.size))
        on_starts = np.zeros_like(on_stages[:, 0])
        np.add.at(on_starts, step, by_time)
        for stage, weights in enumerate(self._weights[rows].T):
            np.add.at(on_stages[:, stage], step, weights[:, None, None] * by_time)
        return on_stages, on_starts

    def _rows(self, first: int, stop: int) -> slice:
        """Returns the times that lie in the steps from `first` to just before `stop`."""
        return slice(*np.searchsorted(self._step, [first, stop]).tolist())

    def _is_dense(self, sides: int) -> bool:
        most_states = _DENSE_WITH_MANY_SIDES_UP_TO if sides >= _MANY_SIDES else DENSE_UP_TO
        return self._equations.states <= most_states

    def _stretches(self, sides: int) -> list[tuple[int, int]]:
        """Divides the steps into stretches that fit in memory and have no jump inside."""
        steps = self._trajectory.step_count
        unknowns = STAGES * self._equations.states
        per_step = unknowns * (unknowns + sides) + STAGES * self._equations.rate.numbers_per_point
        length = max(_NUMBERS_AT_ONCE // per_step, 1) if self._is_dense(sides) else 1
        return list(pairwise(sorted({*range(0, steps, length), *self._trajectory.jumps, steps})))

    def _system(
        self, first: int, stop: int, sides: int
    ) -> tuple[Point, _DenseSystem | _IteratedSystem]:
        """Returns the points of a stretch's stages, and its linear equations."""
        trajectory = self._trajectory
        rate = self._equations.rate
        steps = slice(first, stop)
        h = trajectory.ends[steps] - trajectory.starts[steps]
        y = (trajectory.y[steps, None] + trajectory.stages[steps]).reshape(-1, rate.size)
        u = np.repeat(trajectory.u[steps], STAGES, axis=0)
        at: Point = (np.outer(h, NODES).ravel(), y, u, trajectory.p)

        def has_rate(at: Point) -> Mask:
            rates = rate.with_tangent(*at, 0 * y, trajectory.direction)
            return np.asarray(np.isfinite(rates).all(axis=1))

        is_undefined = ~has_rate(at)
        if is_undefined.any():
            at = self._equations.within_domain(at, is_undefined, 10 * trajectory.negligible)
            # A step that was cut short at a switch may end on a singularity. The latest stage that
            # has a rate stands in there.
            latest_with_rate = np.maximum.accumulate(np.where(has_rate(at), np.arange(len(y)), 0))
            at = rows_of(at, latest_with_rate)
        kind = _DenseSystem if self._is_dense(sides) else _IteratedSystem
        return at, kind(rate, at, h, self._sizes)

    def _require_finite(self, values: Array, step: int) -> None:
        if not np.isfinite(values).all():
            t = epoch_of(self._trajectory.experiment) + self._trajectory.starts[step]
            raise NoReferenceError(
                f"the solution fails after t = {t:.6g}: its derivatives are not finite"
            )
