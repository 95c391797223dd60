"""How long a model needs to reach its steady state, and the check that it has.

While a model settles, it runs faster than the clock. So its speed says how much time it is given.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.model.arrays import Array, Mask
from odearena.model.problem import Problem
from odearena.model.steady import at_speed, settling_segments, speed_of, with_speed
from odearena.reference.rest import Rest
from odearena.reference.solver import ReferenceSolver
from odearena.reference.survey import is_stiff
from odearena.reference.time_limit import with_goal
from odearena.reference.trajectory import Trajectory, Trunk, epoch_of

# A steady state is within this share of itself from where it ends. One that falls to zero never
# is, and may be within a share of its peak. A sensitivity may be further off by the last factor.
_OF_ITSELF = 1e-8
_OF_ITS_PEAK = 1e-10
_FOR_A_SENSITIVITY = 10.0
_FALLING = 0.95  # a state's size over that half way, below which it may be on its way to zero
_FELT = 1e-7  # a threshold over the peak, below which the readings may feel what is left of a state
_OF_A_RESIDUAL = 1e-6  # by which twice the time may then change it
_TOL = 1e-9
_HIGHEST_SPEED = 1e30
_SPEED_UP = 100.0  # from one try to the next
_MOST_STEPS = 5000  # a model that settles takes ever longer ones
# These are the shares of the settling time at which the state is looked at: 1/2, 1/4 and so on.
_SHARES = np.logspace(-1, -39, 39, base=2, dtype=np.float64)
# The time that is given over the time that is needed. Only a stiff solver gets it for nothing.
_MARGIN = 4.0
_STIFF_MARGIN = 30.0
_STRICTER = 10.0

# For the steps of trunks that have ended at rest, how far from that each unknown may be at most.
_AtRest = dict[tuple[Trunk, int] | None, Array]


class _Unrest(NamedTuple):
    """Why a settling has not ended in a steady state."""

    cause: str
    is_final: bool = False  # more time would not help
    is_in_readings: bool = False  # it shows there alone, so the states cannot tell the time needed

    def refusal(self) -> NoReferenceError:
        if self.is_final:
            return NoReferenceError(f"no steady state can be confirmed: {self.cause}")
        return NoReferenceError(
            f"there is no steady state: {self.cause}; change the model or the guess so that it "
            "comes to rest, or give the initial values in place of a steady state"
        )


@with_goal("seeking the steady state")
def settled_at_guess(problem: Problem) -> Problem:
    """Gives a problem that has just been read enough time to settle, at and around its guess."""
    if not speed_of(problem):
        return problem
    needed = _speed_needed(problem, problem.guess, 1.0)
    # A guess can be special, as at a bifurcation, and the points around it are solved too.
    beside = problem.guess + problem.sizes * np.linspace(0.01, 0.02, len(problem.guess))
    others = [(problem, np.clip(beside, *problem.bounds)), (problem, problem.truth)]
    if problem.held_out:
        others.append((problem.held_out, problem.held_out.guess))
    for part, p in others:
        if not np.isfinite(p).all():
            continue
        try:
            needed = max(needed, _speed_needed(part, p, 4 * needed))
        except ReferenceTimeoutError:
            raise
        except NoReferenceError:  # whatever solves at that point will report it
            continue
    return _with_margin(problem, problem.guess, needed)


@with_goal("seeking the steady state")
def settled(problem: Problem, p: Array) -> Problem:
    """Returns the problem with enough time to settle at p, and unchanged if it has enough."""
    speed = speed_of(problem)
    if not speed:
        return problem
    needed = _speed_needed(problem, p, speed)
    return problem if needed <= (1 + speed) / 2 else _with_margin(problem, p, needed)


def require_settled(
    solver: ReferenceSolver, trajectories: Sequence[Trajectory], slack: float = 1
) -> None:
    """Raises NoReferenceError unless each trajectory has reached its steady states.

    `slack` multiplies all that is allowed, for trajectories that are solved roughly.
    """
    at_rest: _AtRest = {}
    for trajectory in trajectories:
        if unrest := _unrest(solver, trajectory, at_rest, slack):
            if unrest.is_final:
                raise unrest.refusal()
            raise NoReferenceError(
                f"the steady state is not reached in the time that the guess needed: "
                f"{unrest.cause}; give a guess that is nearer to these parameters"
            )


def require_settled_at(problem: Problem, p: Array) -> None:
    """Solves the problem at p, and requires that every experiment has settled."""
    if speed_of(problem):
        solver = ReferenceSolver(problem)
        require_settled(solver, solver.trajectories(p, _TOL))


def _with_margin(problem: Problem, p: Array, needed: float) -> Problem:
    """Returns the problem with a speed well above the one needed, rounded to one digit.

    The long margin is for a model that explicit methods could not solve anyway.
    """

    def with_factor(margin: float) -> Problem:
        return with_speed(problem, float(f"{max(margin * needed, 1):.0e}"))

    short = with_factor(_MARGIN)
    solver = ReferenceSolver(short)
    trajectories = (solver.of_course(solver.members(course), p, _TOL) for course in solver.courses)
    if problem.stiff and any(map(is_stiff, trajectories)):
        return with_factor(_STIFF_MARGIN)
    return short


def _speed_needed(problem: Problem, p: Array, speed: float) -> float:
    """Returns the least speed at which every experiment settles. The search begins at `speed`."""
    solver = ReferenceSolver(problem)
    needed = 0.0
    speed = max(speed, 1.0)
    at_rest: _AtRest = {}
    for experiment in problem.experiments:
        segments = settling_segments(problem.model, experiment)
        if not len(segments):
            continue
        trajectory = solver.trajectory(at_speed(problem.model, experiment, speed), p, _TOL)
        least_share = 0.0
        while unrest := _unrest(solver, trajectory, at_rest):
            steps = trajectory.step_count
            if unrest.is_final or speed >= _HIGHEST_SPEED or steps > _MOST_STEPS:
                raise unrest.refusal()
            if unrest.is_in_readings:
                least_share = _SHARES[0]
            # A model that never settles takes steps in proportion to its speed.
            is_cheap = steps < _MOST_STEPS / _SPEED_UP * 5
            speed *= _SPEED_UP if is_cheap else 4
            try:
                trajectory = solver.trajectory(at_speed(problem.model, experiment, speed), p, _TOL)
            except ReferenceTimeoutError:
                raise
            except NoReferenceError as error:
                cause = f"{unrest.cause}, and with more time to settle {error}"
                raise _Unrest(cause, is_final=True).refusal() from None
        shares = [_Settling(solver, trajectory, segment).share_needed() for segment in segments]
        needed = max(needed, (1 + speed) * float(max(least_share, *shares)))
    return needed


def _unrest(
    solver: ReferenceSolver, trajectory: Trajectory, at_rest: _AtRest, slack: float = 1
) -> _Unrest | None:
    """Says why the trajectory has not settled where it should, or returns None if it has."""
    experiment = trajectory.experiment
    for segment in settling_segments(solver.problem.model, experiment):
        if unrest := _Settling(solver, trajectory, segment, slack).unrest(at_rest):
            where = f"in experiment {experiment.name!r}, " if experiment.name else ""
            return unrest._replace(cause=where + unrest.cause)
    return None


class _Settling:
    """A segment of a trajectory that should end in a steady state.

    An array of unknowns has a row for the state and one for its tangent.
    """

    def __init__(
        self, solver: ReferenceSolver, trajectory: Trajectory, segment: int, slack: float = 1
    ) -> None:
        self._solver = solver
        self._trajectory = trajectory
        self._slack = slack
        self._names = solver.problem.model.states
        experiment = trajectory.experiment
        start, end = experiment.times[experiment.edges[segment : segment + 2]]
        self._length = end - start
        times = np.append(end, start + _SHARES * self._length)
        steps, _ = trajectory.locate(times)
        self._last = int(steps[0])
        self._second_half = slice(steps[1], self._last + 1)
        # The tangent is kept only where a step ends, and a straight line between those will do.
        until_ends = trajectory.ends[steps] - (times - epoch_of(experiment))
        shares_left = until_ends / trajectory.lengths[steps]
        rises = np.diff(trajectory.tangents, axis=0, prepend=0)[steps]
        tangents = trajectory.tangents[steps] - shares_left[:, None] * rises
        unknowns = np.stack([trajectory.states(times), tangents], axis=1)
        self._end = unknowns[0]
        self._earlier = unknowns[1:]  # at each of the shares, so half way comes first
        self._peaks = trajectory.peaks.reshape(2, -1)
        self._thresholds = trajectory.thresholds.reshape(2, -1)
        self._is_falling = np.abs(self._end[0]) < _FALLING * np.abs(self._earlier[0, 0])
        # What the solve cannot tell from zero has got there.
        self._is_vanishing = self._is_falling | (np.abs(self._end[0]) <= _TOL * self._thresholds[0])

    def unrest(self, at_rest: _AtRest) -> _Unrest | None:
        """Says why the segment's end is no steady state, or returns None if it is one."""
        allowed = self._allowed(self._is_vanishing)
        changes = np.abs(self._earlier[0] - self._end)
        if (changes > allowed).any():
            noise = self._trajectory.noise[self._second_half].sum(axis=0).reshape(2, -1)
            if not (changes > allowed + noise).any():
                cause = (
                    f"{self._name(changes / allowed)} changes too slowly to be told from the "
                    "rounding of much faster terms; write a fast equilibrium or a conserved "
                    "total as a definition"
                )
                return _Unrest(cause, is_final=True)
            return _Unrest(f"{self._name(changes / allowed)} keeps changing")
        if unrest := self._unrest_of_rate(at_rest):
            return unrest
        is_felt = self._is_vanishing & (self._thresholds[0] < _FELT * self._peaks[0])
        if is_felt.any() and self._moves_the_readings():
            name = self._names[is_felt.argmax()]
            cause = f"{name} falls towards zero, and the readings depend on how near it gets"
            return _Unrest(cause, is_in_readings=True)
        return None

    def _unrest_of_rate(self, at_rest: _AtRest) -> _Unrest | None:
        """Says why the rate shows that the end is no stable steady state, if it does."""
        allowed = self._allowed(self._is_falling)
        trunk = self._trajectory.trunk
        key = (trunk, self._last) if trunk and self._last < trunk.step_count else None
        if key in at_rest and (at_rest[key] <= allowed).all():
            return None
        rest = self._rest()
        # The experiments of one trunk differ in what they allow, and the strictest speaks for all.
        strictest = np.minimum(at_rest[key], allowed / _STRICTER) if key in at_rest else allowed
        if key not in at_rest or rest.distances(strictest).max() > 1:
            strictest = allowed
            distances = rest.distances(allowed)
            if distances.max() > 1:
                return _Unrest(f"{self._name(distances)} keeps changing")
        state = rest.unstable_state(self._has_moved())
        if state is not None:
            cause = (
                f"{self._names[state]} rests only at an unstable point; change its initial value"
            )
            return _Unrest(cause, is_final=True)
        if key:
            at_rest[key] = strictest
        return None

    def share_needed(self) -> float:
        """Gives the share of this segment's time after which nothing changes any more."""
        changes = np.abs(self._earlier - self._end) / self._allowed(self._is_vanishing)
        is_steady = np.logical_and.accumulate((changes <= 1).all(axis=(1, 2)))
        return float(_SHARES[is_steady].min(initial=_SHARES[0]))

    def _name(self, excess: Array) -> str:
        """Names the state that most exceeds 1, or else the sensitivity that does."""
        if excess[0].max() > 1:
            return self._names[int(excess[0].argmax())]
        return f"the sensitivity of {self._names[excess[1].argmax()]}"

    def _allowed(self, is_vanishing: Mask) -> Array:
        """Returns how far each unknown may be from its steady value."""
        allowed = _OF_ITSELF * (np.abs(self._end) + self._thresholds)
        allowed += _OF_ITS_PEAK * self._peaks * is_vanishing
        # The tangent is a change of the state, when the parameters change by their own size.
        allowed[1] = _FOR_A_SENSITIVITY * allowed.sum(axis=0)
        return np.asarray(self._slack * allowed)

    def _rest(self) -> Rest:
        trajectory = self._trajectory
        t = trajectory.ends[self._last] - trajectory.starts[self._last]
        y, tangent = self._end
        at = (t, y, trajectory.u[self._last], trajectory.p)
        return Rest(self._solver.equations.rate, at, tangent, trajectory.direction, self._length)

    def _has_moved(self) -> Mask:
        """Tells for each state whether it or its tangent has moved to a value other than zero."""
        trajectory = self._trajectory
        so_far = np.stack([trajectory.y, trajectory.tangents], axis=1)[: self._last + 1]
        return np.asarray(((so_far != self._end).any(axis=0) & (self._end != 0)).any(axis=0))

    @np.errstate(all="ignore")  # a residual that is not finite counts as moved
    def _moves_the_readings(self) -> bool:
        """Tells whether twice the time would move a reading, as it may on a log scale."""
        solver = self._solver
        trajectory = self._trajectory
        model = solver.problem.model
        experiment = trajectory.experiment
        longer = at_speed(model, experiment, 2 * experiment.levels[:, model.speed_input].max())
        other = solver.solve_like(trajectory, longer, _TOL)
        at = trajectory.at_readings()

        def residuals_with(states: Array) -> Array:
            return solver.equations.residuals.values(*at._replace(y=states))

        residuals = residuals_with(at.y)
        after_longer = residuals_with(other.states(at.t))
        at_peaks = residuals_with(np.broadcast_to(self._peaks[0], at.y.shape))
        sizes = np.abs(residuals) + np.nan_to_num(np.abs(at_peaks), posinf=0)
        allowed = self._slack * _OF_A_RESIDUAL * sizes.max(axis=0)
        return not (np.abs(after_longer - residuals) <= allowed).all()
