"""One experiment's solution: a polynomial on each step, and the jumps between steps."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices, Mask
from odearena.model.experiment import Experiment
from odearena.reference.equations import ReadingPoints
from odearena.reference.linearised import Linearised, Point
from odearena.reference.newton import Window
from odearena.reference.radau import STAGES, basis
from odearena.reference.switches import Crossing

SMALLEST_THRESHOLD = 1e-180  # it leaves room for a complex step beneath it
_RELATIVE_DOWN_TO = 1e-4  # of its peak, down to which an unknown's error is relative
_NO_EFFECT = 1e-9  # of a state, when the parameters change by their own size
_STABLE = 6.0  # h|λ|, up to which DOP853 is stable


def epoch_of(experiment: Experiment) -> float:
    """Returns the time that a solve counts from. Far from zero, a step could not be short."""
    first, last = experiment.times[[0, -1]]
    is_subtraction_exact = last - first <= abs(first) / 2
    return float(first) if is_subtraction_exact else 0.0


class EventJump(NamedTuple):
    """The state is replaced by a function of itself, at a known time."""

    function: Linearised
    at: Point

    def push(self, sensitivity: Array) -> Array:
        """Takes ∂y/∂p from before the jump to after it."""
        return self.function.total(self.at, sensitivity[:, None])[:, 0]

    def carry(self, changes: Array) -> Array:
        """Carries changes of the state across the jump, with the parameters held fixed."""
        return self.function.push("y", self.at, changes[:, None])[:, 0]

    def pull(self, adjoint: Array) -> tuple[Array, Array]:
        """Returns the adjoint before the jump, and the jump's share of the gradient."""
        seeds = adjoint[:, None]
        by_state = self.function.pull("y", self.at, seeds)[:, 0]
        return by_state, self.function.pull("p", self.at, seeds)


class SwitchJump(NamedTuple):
    """The rate jumps, at a time that may move with the state and the parameters.

    The state is continuous there, but its derivatives gain δg times the saltation.
    """

    surfaces: Linearised
    at: Point
    crossing: Crossing
    saltation: Array  # a row for each surface that is crossed

    def push(self, sensitivity: Array) -> Array:
        """Takes ∂y/∂p from before the jump to after it."""
        moved = self.surfaces.total(self.at, sensitivity[:, None])[:, 0, self.crossing.surfaces]
        return np.asarray(sensitivity + moved @ self.saltation)

    def carry(self, changes: Array) -> Array:
        """Carries changes of the state across the jump, with the parameters held fixed."""
        moved = self.surfaces.push("y", self.at, changes[:, None])[:, 0, self.crossing.surfaces]
        return np.asarray(changes + moved @ self.saltation)

    def pull(self, adjoint: Array) -> tuple[Array, Array]:
        """Returns the adjoint before the jump, and the jump's share of the gradient."""
        seeds = np.zeros((len(adjoint), 1, self.surfaces.size))
        seeds[:, 0, self.crossing.surfaces] = adjoint @ self.saltation.T
        by_state = self.surfaces.pull("y", self.at, seeds)[:, 0]
        return adjoint + by_state, self.surfaces.pull("p", self.at, seeds)


Jump = EventJump | SwitchJump


class Trunk(NamedTuple):
    """The first steps of some trajectories, which are the same in all of them."""

    name: bytes
    step_count: int


@dataclass(frozen=True)
class Trajectory:
    """The steps that the first solve took through one experiment.

    The arrays from `starts` to `argument_ranges` have an entry for each step, and their times count
    from the epoch. `peaks`, `thresholds` and each row of `noise` have the state's entries and then
    the tangent's.
    """

    experiment: Experiment
    p: Array  # the experiment's own
    direction: Array  # of the tangent
    initial: EventJump
    jumps: dict[int, list[Jump]]  # by the step that follows them
    starts: Array
    ends: Array
    u: Array
    y: Array  # at the start
    stages: Array
    tangents: Array  # at the end
    noise: Array  # where rounding exceeds the finest tolerance
    argument_ranges: Array  # the largest of those that `pulses.py` describes
    peaks: Array
    thresholds: Array  # the sizes down to which the error should be relative
    negligible: Array  # what the states' tolerance was near zero
    explicit_steps: float  # that stability alone would ask of an explicit method
    tol: float
    trunk: Trunk | None

    def of_members(self, members: Sequence[Experiment]) -> list["Trajectory"]:
        """Returns the trajectory of each experiment that takes this course. Its own is first."""
        return [self, *map(self._of_shorter, members[1:])]

    def _of_shorter(self, experiment: Experiment) -> "Trajectory":
        count = int(self.starts.searchsorted(experiment.times[-1] - epoch_of(experiment)))
        steps = {name: getattr(self, name)[:count] for name in _Steps._fields}
        jumps = {step: jumps for step, jumps in self.jumps.items() if step < count}
        # The longest experiment speaks for the stiffness of the course.
        return replace(self, experiment=experiment, jumps=jumps, explicit_steps=0.0, **steps)

    @property
    def step_count(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Array:
        return self.ends - self.starts

    def mode_changes(self, modes: slice) -> Mask:
        """Tells for each step but the first whether it follows a switch. `modes` are those of u."""
        by_step = self.u[:, modes]
        return np.asarray((by_step[1:] != by_step[:-1]).any(axis=1))

    def locate(self, times: Array) -> tuple[Indices, Array]:
        """Returns the step that each time ends or lies in, and the weights of its stages there.

        The start is in step −1, so a state is always the one before any jump at its time.
        """
        times = times - epoch_of(self.experiment)
        step = np.searchsorted(self.starts, times, side="left") - 1
        if not self.step_count:
            return step, np.zeros((len(times), STAGES))
        shares = (times - self.starts[step]) / self.lengths[step]
        return step, basis(np.where(step < 0, 0.0, shares))

    def at_readings(self) -> ReadingPoints:
        """Returns the arguments of the residuals at every row of the experiment."""
        experiment = self.experiment
        t = experiment.times[experiment.rows]
        u = experiment.inputs[experiment.rows]
        return ReadingPoints(t, self.states(t), u, self.p, experiment.readings, experiment.weights)

    def states(self, times: Array) -> Array:
        """Returns the state at each of these times, which are on the experiment's own clock."""
        step, weights = self.locate(times)
        states = np.tile(self.initial.function.values(*self.initial.at), (len(times), 1))
        is_later = step >= 0
        states[is_later] = interpolated(self.y, self.stages, step[is_later], weights[is_later])
        return states


def interpolated(starts: Array, stages: Array, step: Indices, weights: Array) -> Array:
    """Evaluates the polynomials of those steps, from their values at the start and their stages."""
    trailing_axes = (1,) * (starts.ndim - 1)
    weights = weights.reshape(*weights.shape, *trailing_axes)
    return np.asarray(starts[step] + sum(weights[:, k] * stages[step, k] for k in range(STAGES)))


class _Steps(NamedTuple):
    """What a trajectory keeps of some consecutive steps."""

    starts: Array
    ends: Array
    u: Array
    y: Array
    stages: Array
    tangents: Array
    noise: Array
    argument_ranges: Array

    @classmethod
    def none(cls, states: int) -> "_Steps":
        return cls(
            starts=np.empty(0),
            ends=np.empty(0),
            u=np.empty((0, 0)),
            y=np.empty((0, states)),
            stages=np.empty((0, STAGES, states)),
            tangents=np.empty((0, states)),
            noise=np.empty((0, 2 * states)),
            argument_ranges=np.empty(0),
        )


class TrajectoryBuilder:
    """Gathers the steps of a solve, and from them the scale of each unknown."""

    def __init__(self, states: int) -> None:
        self._n = states
        self.step_count = 0
        self._parts: list[_Steps] = []
        self._jumps: dict[int, list[Jump]] = {}
        self._troughs = np.full(2 * states, np.inf)
        # The log of the factor by which a state's own growth rate has raised it since its lowest.
        self._growth = np.zeros(states)
        self._most_growth = np.zeros(states)
        self._explicit_steps = 0.0

    def begin(self, z: Array) -> None:
        """Takes the initial values."""
        self.first_sizes = np.abs(z)
        self.peaks = self.first_sizes

    def begin_after_events(self, z: Array) -> None:
        """Takes the values after the events at the start, so that a first dose counts."""
        self.first_sizes = np.abs(z)
        self.peaks = np.maximum(self.peaks, self.first_sizes)

    def copy(self) -> "TrajectoryBuilder":
        """Returns a builder that has the same steps, and to which others can be added."""
        other = copy(self)
        other._parts = list(self._parts)
        other._jumps = {step: list(jumps) for step, jumps in self._jumps.items()}
        return other

    def add_jump(self, jump: Jump) -> None:
        self._jumps.setdefault(self.step_count, []).append(jump)

    def add_steps(self, window: Window, argument_ranges: Array) -> None:
        n = self._n
        sizes = window.sizes
        steps = _Steps(
            starts=window.starts,
            ends=window.ends,
            u=window.u,
            y=window.z[:, :n].copy(),
            stages=window.stages[..., :n].copy(),
            tangents=window.z[:, n:] + window.stages[:, -1, n:],
            noise=np.where(window.noise > 1e-13 * sizes, window.noise, 0.0),
            argument_ranges=argument_ranges,
        )
        self._parts.append(steps)
        self.step_count += len(window)
        self.peaks = np.maximum(self.peaks, sizes.max(axis=0))
        self._troughs = np.minimum(self._troughs, np.where(sizes > 0, sizes, np.inf).min(axis=0))
        self._explicit_steps += window.damping.max(axis=1).clip(0).sum() / _STABLE
        # This is ∫ ∂f/∂y dt for each state, counted from where that integral was lowest.
        integral = self._growth - np.cumsum(window.damping, axis=0)
        growth = integral - np.minimum.accumulate(integral).clip(max=0)
        self._growth = growth[-1]
        self._most_growth = np.maximum(self._most_growth, growth.max(axis=0))

    def trajectory(
        self,
        experiment: Experiment,
        p: Array,
        direction: Array,
        initial: EventJump,
        negligible: Array,
        tol: float,
        trunk: Trunk | None,
    ) -> Trajectory:
        parts = self._parts or [_Steps.none(self._n)]
        steps = _Steps(*map(np.concatenate, zip(*parts, strict=True)))
        return Trajectory(
            experiment=experiment,
            p=p,
            direction=direction,
            initial=initial,
            jumps=self._jumps,
            **steps._asdict(),
            peaks=self.peaks,
            thresholds=self._thresholds(),
            negligible=negligible,
            explicit_steps=self._explicit_steps,
            tol=tol,
            trunk=trunk,
        )

    def _thresholds(self) -> Array:
        """Returns the size of each unknown down to which its error should be relative.

        What grows from a small seed, or back from a trough, needs control while it is small. An
        unknown that stays at zero asks for nothing, and has an infinite threshold.
        """
        before_growing = self.peaks * np.tile(np.exp(-self._most_growth), 2)
        regrown_from = np.maximum(before_growing, self._troughs)
        seeds = np.where(self.first_sizes > 0, self.first_sizes, np.inf)
        thresholds = np.minimum(np.minimum(_RELATIVE_DOWN_TO * self.peaks, regrown_from), seeds)
        thresholds = np.where(self.peaks > 0, np.maximum(thresholds, SMALLEST_THRESHOLD), np.inf)
        of_states, of_tangents = thresholds.reshape(2, -1)
        no_effect = np.where(np.isfinite(of_states), _NO_EFFECT * of_states, 0)
        return np.append(of_states, np.maximum(of_tangents, no_effect))
