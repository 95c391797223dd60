"""The exact derivatives of a trajectory's own steps: forwards, or by the discrete adjoint.

With J and F the rate's derivatives by y and p at the stages, and S = ∂y/∂p at a step's start,

    (SLOPES / h − J) ∂Z/∂p = J S + F.

Going forwards costs a solve for each parameter, and going back one for each function of the state.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array
from odearena.reference.equations import Equations
from odearena.reference.linearised import Linearised, Point, rows_of
from odearena.reference.newton import DENSE_UP_TO, SparseMatrix
from odearena.reference.radau import MIDDLE, NODES, SLOPES, STAGES
from odearena.reference.trajectory import Event, Switch, Trajectory, epoch_of, interpolated

_AT_ONCE = 1_000_000  # numbers, in the linear systems of one stretch of steps
# With that many right-hand sides, a larger model is still solved sooner as a dense one.
_MANY, _DENSE_IF_MANY = 16, 200


class Push(NamedTuple):
    """A change of the rate on consecutive steps."""

    first: int
    rates: Array  # by step and state

    @property
    def after(self) -> int:
        """This is the first step that follows it."""
        return self.first + len(self.rates)


class _Dense:
    """Several steps, solved directly. Arrays are by step, stage, derivative and state."""

    def __init__(self, rate: Linearised, at: Point, h: Array, sizes: Array) -> None:
        n, self._sizes = rate.size, sizes  # pivots are chosen in units of each state's own size
        jacobians = np.nan_to_num(rate.dense_by_state(at), posinf=0, neginf=0)
        self._jacobians = (jacobians * (sizes / sizes[:, None])).reshape(len(h), STAGES * n, n)
        blocks = np.zeros((len(h), STAGES, n, STAGES, n))
        stage, state = np.arange(STAGES), np.arange(n)
        blocks[:, :, state, :, state] = SLOPES / h[:, None, None]
        blocks[:, stage, :, stage] -= self._jacobians.reshape(len(h), STAGES, n, n).swapaxes(0, 1)
        self._matrices = blocks.reshape(len(h), STAGES * n, STAGES * n)
        # Unscaled, a fast state's rows would be the pivots for a slow state, and drown its own.
        self._row_sizes = np.abs(self._matrices).max(axis=-1, keepdims=True)
        self._factors = [lapack.dgetrf(each)[:2] for each in self._matrices / self._row_sizes]

    def _solve(self, sides: Array, *, transposed: bool) -> Array:
        """One step of iterative refinement gives the small entries their digits too."""
        matrices = self._matrices.mT if transposed else self._matrices
        rough = self._by_factors(sides, transposed=transposed)
        return rough + self._by_factors(sides - matrices @ rough, transposed=transposed)

    def _by_factors(self, sides: Array, *, transposed: bool) -> Array:
        """A singular matrix gives values that are not finite."""
        sides = sides if transposed else sides / self._row_sizes
        steps = zip(self._factors, sides, strict=True)
        found = np.array([lapack.dgetrs(*lu, each, trans=transposed)[0] for lu, each in steps])
        return found / self._row_sizes if transposed else found

    def forward(self, start: Array, forcing: Array) -> tuple[Array, Array]:
        """S at each step's start and at the last one's end, and ∂Z/∂p."""
        n = len(self._sizes)
        sides = np.concatenate([self._jacobians, _columns(forcing / self._sizes)], axis=-1)
        follow, forced = np.split(self._solve(sides, transposed=False), [n], axis=-1)
        starts = [(start / self._sizes).T]
        for ends, gain in zip(follow[:, -n:] + np.eye(n), forced[:, -n:], strict=True):
            starts.append(ends @ starts[-1] + gain)
        found = np.array(starts)
        return found.mT * self._sizes, _by_stage(follow @ found[:-1] + forced) * self._sizes

    def backward(self, end: Array, seeds: Array, at_starts: Array) -> tuple[Array, Array]:
        """The adjoint at the first step's start, and the multipliers of the stage equations."""
        n, steps = len(self._sizes), len(seeds)
        last = np.broadcast_to(np.eye(STAGES * n, n, n - STAGES * n), (steps, STAGES * n, n))
        sides = np.concatenate([last, _columns(seeds * self._sizes)], axis=-1)
        follow, seeded = np.split(self._solve(sides, transposed=True), [n], axis=-1)
        backs = np.eye(n) + self._jacobians.mT @ follow
        gains = (at_starts * self._sizes).mT + self._jacobians.mT @ seeded
        ends = [(end * self._sizes).T]
        for back, gain in zip(backs[::-1], gains[::-1], strict=True):
            ends.append(back @ ends[-1] + gain)
        multipliers = _by_stage(follow @ np.array(ends[-2::-1]) + seeded)
        return ends[-1].T / self._sizes, multipliers / self._sizes


def _columns(values: Array) -> Array:
    return values.mT.reshape(len(values), -1, values.shape[2])


def _by_stage(columns: Array) -> Array:
    return columns.reshape(len(columns), STAGES, -1, columns.shape[-1]).mT


class _Iterated:
    """The same for one step of a large model, by iterating with the Newton matrix."""

    def __init__(self, rate: Linearised, at: Point, h: Array, sizes: Array) -> None:
        self._rate, self._at, self._h, self._sizes = rate, at, h[0], sizes
        self._matrix = SparseMatrix(rate, rows_of(at, [MIDDLE]), h)

    def forward(self, start: Array, forcing: Array) -> tuple[Array, Array]:
        def residual(stages: Array) -> Array:
            pushed = self._rate.push("y", self._at, (start + stages).swapaxes(0, 1))
            slopes = np.tensordot(SLOPES / self._h, stages, 1)
            return np.asarray(pushed.swapaxes(0, 1) + forcing[0] - slopes)

        stages = self._solved(residual, forcing.shape[1:], 1 / self._sizes, transposed=False)
        return np.array([start, start + stages[-1]]), stages[None]

    def backward(self, end: Array, seeds: Array, at_starts: Array) -> tuple[Array, Array]:
        def pulled(multipliers: Array) -> Array:
            return self._rate.pull("y", self._at, multipliers.swapaxes(0, 1)).swapaxes(0, 1)

        def residual(multipliers: Array) -> Array:
            slopes = np.tensordot(SLOPES.T / self._h, multipliers, 1)
            return np.asarray(sides + pulled(multipliers) - slopes)

        sides = seeds[0].copy()
        sides[-1] += end
        found = self._solved(residual, sides.shape, self._sizes, transposed=True)
        # That is end + at_starts + Σ Jᵀμ, in a form that does not magnify rounding by a stiff J.
        back = np.tensordot(SLOPES.sum(axis=1) / self._h, found, 1)
        return back + at_starts[0] - seeds[0].sum(axis=0), found[None]

    def _solved(
        self,
        residual: Callable[[Array], Array],
        shape: tuple[int, ...],
        units: Array,
        *,
        transposed: bool,
    ) -> Array:
        """Until the change is rounding, or has stopped falling."""
        found, changes = np.zeros(shape), [np.inf] * 3
        while len(changes) < 200:
            flat = residual(found).reshape(1, STAGES, -1)
            found += (change := self._matrix.solve(flat, transposed=transposed).reshape(shape))
            moved, size = (np.abs(each * units).max(axis=(0, 2)) for each in (change, found))
            changes.append((moved / (size + 1e-300)).max())
            if not changes[-1] > 1e-13 or 1e-6 > changes[-1] > 0.5 * changes[-3]:
                break
        return found


class Sensitivities:
    def __init__(self, equations: Equations, trajectory: Trajectory, times: Array) -> None:
        self._equations, self._trajectory = equations, trajectory
        self._step, self._weights = trajectory.place(times)
        peaks = trajectory.peaks[: equations.states]
        self._sizes = np.where(peaks > 0, np.maximum(peaks, 1e-100), peaks.max() or 1.0)

    def forward(self, tick: Callable[[float], None]) -> Iterator[tuple[slice, Array]]:
        """Stretches of the times, and S at them: by parameter, time and state."""
        trajectory, rate = self._trajectory, self._equations.rate
        count = len(trajectory.p)
        start = trajectory.initial.push(np.zeros((count, rate.size)))
        if (rows := self._rows(-1, 0)).stop:
            yield rows, np.repeat(start[:, None], rows.stop, axis=1)
        yield from self._forward(
            start,
            lambda jump, _, before: jump.push(before),
            lambda at, _: rate.by_parameter(at),
            tick,
        )

    def responses(
        self, pushes: Sequence[Push], tick: Callable[[float], None]
    ) -> Iterator[tuple[slice, Array]]:
        """Gives the response to each push as `forward` does. Switches within a push do nothing."""
        states = self._equations.states
        ends = np.array([push.after for push in pushes])

        def across(jump: Event | Switch, step: int, before: Array) -> Array:
            if isinstance(jump, Event):
                return jump.carry(before)
            return np.where(step > ends[:, None], jump.carry(before), before)

        def forcing(_: Point, steps: range) -> Array:
            found = np.zeros((len(pushes), len(steps), STAGES, states))
            for own, push in zip(found, pushes, strict=True):
                for step in range(max(push.first, steps.start), min(push.after, steps.stop)):
                    own[step - steps.start] = push.rates[step - push.first]
            return found

        return self._forward(np.zeros((len(pushes), states)), across, forcing, tick)

    def _forward(
        self,
        start: Array,
        across: Callable[[Event | Switch, int, Array], Array],
        forcing_of: Callable[[Point, range], Array],
        tick: Callable[[float], None],
    ) -> Iterator[tuple[slice, Array]]:
        trajectory = self._trajectory
        count = len(start)
        for first, last in self._stretches(count):
            tick(first / len(trajectory.starts))
            for jump in trajectory.jumps.get(first, ()):
                start = across(jump, first, start)
            at, system = self._linearised(first, last, count)
            forcing = forcing_of(at, range(first, last)).reshape(count, last - first, STAGES, -1)
            starts, stages = system.forward(start, np.moveaxis(forcing, 0, 2))
            start, rows = starts[-1], self._rows(first, last)
            self._require_finite(start, first)
            if rows.start < rows.stop:
                found = interpolated(starts, stages, self._step[rows] - first, self._weights[rows])
                yield rows, found.swapaxes(0, 1)

    def backward(self, seeds: Array, tick: Callable[[float], None]) -> tuple[Array, Array]:
        """For each set of seeds, the derivatives of Σ seeds · y by p, and by the initial state."""
        trajectory, rate, count = self._trajectory, self._equations.rate, len(seeds)
        adjoint, gradient = np.zeros((count, rate.size)), np.zeros((count, len(trajectory.p)))
        for first, last in self._stretches(count)[::-1]:
            tick(1 - last / len(trajectory.starts))
            at, system = self._linearised(first, last, count)
            rows, on_stages = (
                self._rows(first, last),
                np.zeros((last - first, STAGES, *adjoint.shape)),
            )
            step, own = self._step[rows] - first, seeds[:, rows].swapaxes(0, 1)
            np.add.at(on_starts := np.zeros_like(on_stages[:, 0]), step, own)
            for stage, weights in enumerate(self._weights[rows].T):
                np.add.at(on_stages[:, stage], step, weights[:, None, None] * own)
            adjoint, multipliers = system.backward(adjoint, on_stages, on_starts)
            gradient += rate.pull("p", at, multipliers.reshape(-1, *adjoint.shape).swapaxes(0, 1))
            for jump in trajectory.jumps.get(first, [])[::-1]:
                adjoint, share = jump.pull(adjoint)
                gradient += share
            self._require_finite(gradient, first)
        adjoint += seeds[:, self._rows(-1, 0)].sum(axis=1)
        return gradient + trajectory.initial.pull(adjoint)[1], adjoint

    def _rows(self, first: int, last: int) -> slice:
        return slice(*np.searchsorted(self._step, [first, last]).tolist())

    def _is_dense(self, count: int) -> bool:
        return self._equations.states <= (_DENSE_IF_MANY if count >= _MANY else DENSE_UP_TO)

    def _stretches(self, count: int) -> list[tuple[int, int]]:
        """Of steps with no jump between them."""
        size, steps = STAGES * self._equations.states, len(self._trajectory.starts)
        most = _AT_ONCE // (size * (size + count) + STAGES * self._equations.rate.width)
        length = max(most, 1) if self._is_dense(count) else 1
        return list(pairwise(sorted({*range(0, steps, length), *self._trajectory.jumps, steps})))

    def _linearised(self, first: int, last: int, count: int) -> tuple[Point, _Dense | _Iterated]:
        trajectory, rate, steps = self._trajectory, self._equations.rate, slice(first, last)
        h = trajectory.ends[steps] - trajectory.starts[steps]
        y = (trajectory.y[steps, None] + trajectory.stages[steps]).reshape(-1, rate.size)
        u = np.repeat(trajectory.u[steps], STAGES, axis=0)
        at: Point = (np.outer(h, NODES).ravel(), y, u, trajectory.p)

        def undefined(at: Point) -> Any:
            return ~np.isfinite(rate.with_tangent(*at, 0 * y, trajectory.direction)).all(axis=1)

        if (rows := undefined(at)).any():
            at = self._equations.defined(at, rows, 10 * trajectory.negligible)
            # A step that was cut short at a switch may end on a singularity.
            at = rows_of(at, np.maximum.accumulate(np.arange(len(y)) * ~undefined(at)))
        return at, (_Dense if self._is_dense(count) else _Iterated)(rate, at, h, self._sizes)

    def _require_finite(self, values: Array, step: int) -> None:
        if not np.isfinite(values).all():
            t = epoch_of(self._trajectory.experiment) + self._trajectory.starts[step]
            raise NoReferenceError(
                f"the solution fails after t = {t:.6g}: its derivatives are not finite"
            )
