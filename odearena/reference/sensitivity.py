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

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Mask
from odearena.model.printing.llvm_routines import LANES
from odearena.reference.compiled import CompiledSystem, NotConvergedError, plan_of
from odearena.reference.equations import StepEquations
from odearena.reference.factors import Plan
from odearena.reference.linear_systems import DenseSystem, IteratedSystem
from odearena.reference.linearised import Point, rows_of
from odearena.reference.matrices import DENSE_UP_TO
from odearena.reference.radau import NODES, STAGES
from odearena.reference.time_limit import Tick
from odearena.reference.trajectory import (
    EventJump,
    Jump,
    Trajectory,
    Trunk,
    epoch_of,
    interpolated,
)

_NUMBERS_AT_ONCE = 1_000_000  # in the linear systems of one stretch of steps
# With many right-hand sides, a larger model is still solved sooner as a dense one.
_MANY_SIDES = 16
_DENSE_WITH_MANY_SIDES_UP_TO = 200  # states
_MOST_FOR_A_TRUNK = 200  # parameters; with more, each experiment's adjoint goes back through it

# S before the last step of each trunk, in which a reading at the start still lies.
AtTrunks = dict[Trunk, Array]
# It takes the values over a jump that comes before a step.
_Across = Callable[[Jump, int, Array], Array]
# It returns F from the points of the stages and the numbers of their steps.
_Forcing = Callable[[Point, range], Array]


class Perturbation(NamedTuple):
    """A change of the rate on consecutive steps."""

    first: int
    rates: Array  # by step and state

    @property
    def after(self) -> int:
        """This is the first step that follows it."""
        return self.first + len(self.rates)


class _Stretch(NamedTuple):
    """Consecutive steps without a jump between them, whose equations are solved in one go."""

    first: int
    stop: int
    plan: Plan | None  # if they are left to the machine code


class Sensitivities:
    """The derivatives of a trajectory's states at some times, which must be in order.

    S has a row for each of the `driving_parameters`. What is found for a trunk is kept in
    `at_trunks`, for the other trajectories that have it.
    """

    def __init__(
        self,
        equations: StepEquations,
        trajectory: Trajectory,
        times: Array,
        at_trunks: AtTrunks | None = None,
    ) -> None:
        self._equations = equations
        self._trajectory = trajectory
        self._at_trunks = at_trunks
        self._step, self._weights = trajectory.locate(times)
        peaks = trajectory.peaks[: equations.states]
        self._sizes = np.where(peaks > 0, np.maximum(peaks, 1e-100), peaks.max() or 1.0)

    def forward(self, tick: Tick) -> Iterator[tuple[slice, Array]]:
        """Yields slices of the times, each with S at those times, by parameter, time and state."""
        first = self._first_own_step()
        start = self._at_step(first, tick)
        initial_rows = self._rows(-1, 0)
        if initial_rows.stop:
            yield initial_rows, np.repeat(start[:, None], initial_rows.stop, axis=1)
        steps = range(first, self._trajectory.step_count)
        yield from self._propagate(start, steps, self._across, self._forcing, tick)

    def _first_own_step(self) -> int:
        """Returns the first step that is not left to the trunk."""
        trunk = self._trajectory.trunk
        if self._at_trunks is None or trunk is None:
            return 0
        is_early = (self._step < trunk.step_count - 1).any()
        is_costly = len(self._equations.driving_parameters) > _MOST_FOR_A_TRUNK
        return 0 if is_early or is_costly else trunk.step_count - 1

    def _at_step(self, step: int, tick: Tick) -> Array:
        """Returns S before the first own step, and before any jump there."""
        equations = self._equations
        trajectory = self._trajectory
        if step and self._at_trunks and trajectory.trunk in self._at_trunks:
            return self._at_trunks[trajectory.trunk]
        nothing = np.zeros((len(equations.driving_parameters), equations.states))
        start = self._across(trajectory.initial, 0, nothing)
        if step and trajectory.trunk and self._at_trunks is not None:
            for stretch in self._solved(start, range(step), self._across, self._forcing, tick):
                _, at_edges, _ = stretch
            start = self._at_trunks[trajectory.trunk] = at_edges[-1]
        return start

    def _across(self, jump: Jump, step: int, before: Array) -> Array:
        driving = self._equations.driving_parameters
        by_all = np.zeros((len(self._trajectory.p), self._equations.states))
        by_all[driving] = before
        return np.asarray(jump.push(by_all)[driving])

    def _forcing(self, at: Point, steps: range) -> Array:
        return self._equations.rate.by_parameter(at, self._equations.driving_parameters)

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

        start = np.zeros((len(perturbations), states))
        steps = range(self._trajectory.step_count)
        return self._propagate(start, steps, across, forcing_of, tick)

    def _propagate(
        self, start: Array, steps: range, across: _Across, forcing_of: _Forcing, tick: Tick
    ) -> Iterator[tuple[slice, Array]]:
        """Yields the solution of the linear equations at the times, a slice of them at a time."""
        for (first, stop, _), at_edges, at_stages in self._solved(
            start, steps, across, forcing_of, tick
        ):
            rows = self._rows(first, stop)
            if rows.start < rows.stop:
                step = self._step[rows] - first
                is_moving, stages = at_stages
                at_times = at_edges[step]
                at_times[:, is_moving] = interpolated(
                    at_edges[:, is_moving], stages, step, self._weights[rows]
                )
                yield rows, at_times.swapaxes(0, 1)

    def _solved(
        self, start: Array, steps: range, across: _Across, forcing_of: _Forcing, tick: Tick
    ) -> Iterator[tuple[_Stretch, Array, tuple[Mask, Array]]]:
        """Solves the linear equations forwards from `start`, one stretch of steps at a time.

        It yields the values at the edges of the steps, and the stages of those that are not all 0.
        """
        trajectory = self._trajectory
        count, states = start.shape
        pending = self._stretches(steps, count, plan_of(self._equations.rate))[::-1]
        while pending:
            first, stop, _ = stretch = pending.pop()
            tick(first / trajectory.step_count)
            after_jumps = start
            for jump in trajectory.jumps.get(first, ()):
                after_jumps = across(jump, first, after_jumps)
            at = self._points(first, stop)
            forcing = forcing_of(at, range(first, stop)).reshape(
                count, stop - first, STAGES, states
            )
            is_moving = np.asarray(after_jumps.any(axis=1) | forcing.any(axis=(1, 2, 3)))
            at_edges = np.zeros((stop - first + 1, count, states))
            stages = np.moveaxis(forcing if is_moving.all() else forcing[is_moving], 0, 2)
            if is_moving.any():
                system = self._system(stretch, at, count)
                try:
                    at_edges[:, is_moving], stages = system.forward(after_jumps[is_moving], stages)
                except NotConvergedError:
                    pending += self._stretches(range(first, stop), count, None)[::-1]
                    continue
            start = at_edges[-1]
            self._require_finite(start, first)
            yield stretch, at_edges, (is_moving, stages)

    def backward(self, seeds: Array, tick: Tick) -> tuple[Array, Array]:
        """Returns the derivatives of Σ seeds · y by p, and by the state before the first own step.

        `seeds` is by function, time and state, and both results have a row for each function.
        """
        trajectory = self._trajectory
        rate = self._equations.rate
        count = len(seeds)
        adjoint = np.zeros((count, rate.size))
        gradient = np.zeros((count, len(trajectory.p)))
        first_own = self._first_own_step()
        steps = range(first_own, trajectory.step_count)
        pending = self._stretches(steps, count, plan_of(rate))
        while pending:
            first, stop, _ = stretch = pending.pop()
            tick(1 - stop / trajectory.step_count)
            # A function takes no part before the adjoint has got back to its latest seed.
            is_moving = adjoint.any(axis=1) | seeds[:, self._rows(first, stop)].any(axis=(1, 2))
            if not is_moving.any():
                continue
            at = self._points(first, stop)
            on_steps = self._seeds_on_steps(seeds[is_moving], first, stop)
            system = self._system(stretch, at, count)
            try:
                adjoint[is_moving], multipliers = system.backward(adjoint[is_moving], *on_steps)
            except NotConvergedError:
                pending += self._stretches(range(first, stop), count, None)
                continue
            by_function = np.moveaxis(multipliers, 2, 0).reshape(is_moving.sum(), -1, rate.size)
            gradient[is_moving] += rate.pull("p", at, by_function)
            for jump in reversed(trajectory.jumps.get(first, [])):
                adjoint, share = jump.pull(adjoint)
                gradient += share
            self._require_finite(gradient, first)
        if first_own:
            through_trunk = adjoint @ self._at_step(first_own, tick).T
            gradient[:, self._equations.driving_parameters] += through_trunk
            return gradient, adjoint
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

    def _stretches(self, steps: range, sides: int, plan: Plan | None) -> list[_Stretch]:
        """Divides the steps into stretches that fit in memory and have no jump inside."""
        unknowns = STAGES * self._equations.states
        for_rates = STAGES * self._equations.rate.numbers_per_point
        if plan:
            for_jacobians = STAGES * len(plan.places)
            length = _NUMBERS_AT_ONCE // (unknowns * (sides + LANES) + for_jacobians + for_rates)
        elif self._is_dense(sides):
            length = _NUMBERS_AT_ONCE // (unknowns * (unknowns + sides) + for_rates)
        else:
            length = 1
        jumps = [step for step in self._trajectory.jumps if step in steps]
        edges = sorted({*steps[:: max(length, 1)], *jumps, steps.stop})
        return [_Stretch(first, stop, plan) for first, stop in pairwise(edges)]

    def _system(
        self, stretch: _Stretch, at: Point, sides: int
    ) -> CompiledSystem | DenseSystem | IteratedSystem:
        """Returns the linear equations of a stretch, whose stages are at these points."""
        trajectory = self._trajectory
        rate = self._equations.rate
        steps = slice(stretch.first, stretch.stop)
        h = trajectory.ends[steps] - trajectory.starts[steps]
        if not stretch.plan:
            kind = DenseSystem if self._is_dense(sides) else IteratedSystem
            return kind(rate, at, h, self._sizes)
        # A state counts with its size on that step, as it has for the error control.
        at_ends = trajectory.y[steps] + trajectory.stages[steps, -1]
        sizes = np.abs(trajectory.y[steps]) + np.abs(at_ends) + np.abs(trajectory.tangents[steps])
        sizes += trajectory.negligible / trajectory.tol + 1e-100
        return CompiledSystem(rate, stretch.plan, at, h, sizes, max(trajectory.tol / 100, 1e-14))

    def _points(self, first: int, stop: int) -> Point:
        """Returns the points of a stretch's stages."""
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
        return at

    def _require_finite(self, values: Array, step: int) -> None:
        if not np.isfinite(values).all():
            t = epoch_of(self._trajectory.experiment) + self._trajectory.starts[step]
            raise NoReferenceError(
                f"the solution fails after t = {t:.6g}: its derivatives are not finite"
            )
