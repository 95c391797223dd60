"""How long a model needs to reach its steady state, and the check that it has."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from odearena.errors import NoReferenceError, ReferenceTimeoutError
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.model.steady import settling_segments, speed_of, with_speed
from odearena.reference.allowance import aiming
from odearena.reference.solver import ReferenceSolver
from odearena.reference.survey import is_stiff
from odearena.reference.trajectory import Trajectory

# A steady state changes by less than this share of itself, and of its peak, in as long again.
_OF_ITSELF, _OF_ITS_PEAK = 1e-8, 1e-10
_TOL = 1e-9
_FASTEST, _GROWTH = 1e12, 100.0
_MOST_STEPS = 5000  # a model that settles takes ever longer ones
_SHARES = np.logspace(-1, -39, 39, base=2, dtype=np.float64)
# The time that is given over the time that is needed. Only a stiff solver gets it for nothing.
_MARGIN, _STIFF_MARGIN = 4.0, 30.0


@aiming("seeking the steady state")
def settled_at_guess(problem: Problem) -> Problem:
    """For one that has just been read."""
    if not speed_of(problem):
        return problem
    needed = _speed_needed(problem, problem.guess, 1.0)
    # From a start that happens to be steady, the sensitivities still need their time.
    beside = problem.guess + problem.sizes * np.linspace(0.01, 0.02, len(problem.guess))
    others = [(problem, np.clip(beside, *problem.bounds)), (problem, problem.truth)]
    others += [(problem.held_out, problem.held_out.guess)] if problem.held_out else []
    for part, p in others:
        try:
            needed = max(needed, _speed_needed(part, p, 4 * needed) if np.isfinite(p).all() else 0)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError:  # whatever goes there is told so then
            continue
    return _with_margin(problem, problem.guess, needed)


@aiming("seeking the steady state")
def settled(problem: Problem, p: Array) -> Problem:
    """With time enough to settle at p. It is the problem itself if that has enough."""
    old = speed_of(problem)
    needed = old and _speed_needed(problem, p, old)
    return problem if needed <= (1 + old) / 2 else _with_margin(problem, p, needed)


def _with_margin(problem: Problem, p: Array, needed: float) -> Problem:
    """The long margin is for a model that explicit methods could not solve anyway."""
    short, long = (
        with_speed(problem, float(f"{max(margin * needed, 1):.0e}"))
        for margin in (_MARGIN, _STIFF_MARGIN)
    )
    solver = ReferenceSolver(short)
    trajectories = (solver.trajectory(each, p, _TOL) for each in short.experiments)
    return long if problem.stiff and any(map(is_stiff, trajectories)) else short


def _speed_needed(problem: Problem, p: Array, speed: float) -> float:
    solver, needed, speed = ReferenceSolver(problem), 0.0, max(speed, 1.0)
    bare = replace(problem, held_out=None, simulation=replace(problem.simulation, designs=()))
    for experiment in problem.experiments:
        if not len(settling_segments(problem.model, experiment)):
            continue
        while True:
            (faster,) = with_speed(replace(bare, experiments=(experiment,)), speed).experiments
            trajectory = solver.trajectory(faster, p, _TOL)
            changes = _changes(problem, trajectory, _SHARES)
            if (changes[0] <= 1).all():
                break
            if speed >= _FASTEST or len(trajectory.starts) > _MOST_STEPS:
                raise NoReferenceError(f"there is no steady state: {_moving(problem, trajectory)}")
            speed *= _GROWTH if len(trajectory.starts) < _MOST_STEPS / _GROWTH * 5 else 4
        is_steady = np.logical_and.accumulate((changes <= 1).all(axis=1))
        needed = max(needed, (1 + speed) * float(_SHARES[is_steady][-1]))
    return needed


def require_settled(problem: Problem, trajectories: Sequence[Trajectory], slack: float = 1) -> None:
    for each in trajectories if problem.model.speed_input is not None else ():
        if (_changes(problem, each, _SHARES[:1]) > slack).any():
            raise NoReferenceError(
                f"the steady state is not reached in the time that the guess needed: "
                f"{_moving(problem, each)}; give a guess that is nearer to these parameters"
            )


def _changes(problem: Problem, trajectory: Trajectory, shares: Array) -> Array:
    """Of each state from those shares of the settling to its end, in units of what is allowed."""
    experiment, count = trajectory.experiment, len(problem.model.states)
    found = np.zeros((len(shares), count))
    for k in settling_segments(problem.model, experiment):
        start, end = experiment.times[experiment.edges[k : k + 2]]
        *earlier, last = trajectory.states(np.append(start + shares * (end - start), end))
        allowed = _OF_ITSELF * np.abs(last) + _OF_ITS_PEAK * trajectory.peaks[:count] + 1e-300
        found = np.maximum(found, np.abs(np.array(earlier) - last) / allowed)
    return found


def _moving(problem: Problem, trajectory: Trajectory) -> str:
    name = problem.model.states[_changes(problem, trajectory, _SHARES[:1]).argmax()]
    where = trajectory.experiment.name
    return f"{name} keeps changing" + f" in experiment {where!r}" * bool(where)
