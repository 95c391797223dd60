"""Explains why the reference's two solves disagree, so that the user can mend the model."""

import numpy as np

from odearena.model.arrays import norm
from odearena.reference.sensitivity import Sensitivities
from odearena.reference.solver import ReferenceSolver, Solution
from odearena.reference.trajectory import SwitchJump, Trajectory, epoch_of

SENSITIVE = 1e6  # a magnification that turns the finest tolerance into a disagreement
_NARROW = 1e-3  # of the record


def likely_cause(solver: ReferenceSolver, solution: Solution) -> str:
    """Returns the most likely cause, with advice, as the second half of a message."""
    for trajectory in solution.trajectories:  # which would pass for a large magnification
        if cause := _singular_switch(solver, trajectory):
            return f"the likely cause is {cause}"
    growth = magnification(solver, solution)
    if growth > SENSITIVE:
        return (
            f"a small change of the initial state grows {growth:.0e}-fold, so the model is "
            "chaotic or unstable; shorten the record with [data] window"
        )
    names = solver.problem.model.states
    for trajectory in solution.trajectories:
        if cause := _narrow_feature(solver, trajectory) or _cancelling_rate(trajectory, names):
            return f"the likely cause is {cause}"
    if any(map(_has_switch_jump, solution.trajectories)):
        return "the likely cause is a switch that the state only grazes; smooth it with tanh"
    return (
        "the likely cause is a point where the model or its derivative is singular, or an output "
        "that is a small difference of large states"
    )


def magnification(solver: ReferenceSolver, solution: Solution) -> float:
    """Returns the most that a small change of the state grows by the end, in units of its peak."""
    n = solver.equations.states
    largest = 0.0
    for trajectory in solution.trajectories:
        times = trajectory.experiment.times
        peaks = trajectory.peaks[:n]
        # This is the adjoint of one arbitrary combination of the final states.
        seeds = np.cos(np.arange(n)) / np.where(peaks > 0, peaks, np.inf)
        sensitivities = Sensitivities(solver.equations, trajectory, times[-1:])
        tick = solver.ticker("the adjoint", trajectory.experiment)
        _, (by_initial_state,) = sensitivities.backward(seeds[None, None], tick)
        # A state that starts small is changed by that little, so that plain growth does not count.
        (initial,) = trajectory.states(times[:1])
        changes = np.where(initial != 0, initial, trajectory.thresholds[:n])
        largest = max(largest, norm(by_initial_state * changes))
    return largest


def _singular_switch(solver: ReferenceSolver, trajectory: Trajectory) -> str:
    """Describes a switch just after which the rate is all but infinite, if there is one."""
    follows_switch = np.append(False, trajectory.mode_changes(solver.equations.modes))
    latest_switch = np.maximum.accumulate(np.where(follows_switch, trajectory.starts, -np.inf))
    # By then a rate that is finite has hardly moved anything.
    is_just_after = trajectory.ends - latest_switch < 1e-12 * trajectory.lengths.sum()
    moves = np.abs(trajectory.stages[:, -1]) > 1e-9 * trajectory.peaks[: solver.equations.states]
    is_singular = is_just_after & moves.any(axis=1)
    if not is_singular.any():
        return ""
    t = epoch_of(trajectory.experiment) + trajectory.starts[is_singular.argmax()]
    return (
        f"a rate that is singular where it switches on, at t = {t:.6g}; write that time as a "
        "function of the parameters, as in (t - lag)^b"
    )


def _narrow_feature(solver: ReferenceSolver, trajectory: Trajectory) -> str:
    """Describes a very narrow feature whose place is fitted, or returns "" if there is none.

    The sensitivities to its place swell and shrink again, and rounding is what they leave.
    """
    state_peaks, tangent_peaks = trajectory.peaks.reshape(2, -1)
    follows_switch = np.append(False, trajectory.mode_changes(solver.equations.modes))
    is_near_feature = (trajectory.argument_ranges > 0.1) | follows_switch
    shares = np.where(is_near_feature, trajectory.lengths / trajectory.lengths.sum(), np.inf)
    is_narrow = shares.min(initial=np.inf) < _NARROW
    has_swollen = (tangent_peaks > state_peaks / _NARROW).any()
    if not (is_narrow and has_swollen):
        return ""
    t = epoch_of(trajectory.experiment) + trajectory.starts[shares.argmin()]
    return (
        f"rounding in a very narrow feature near t = {t:.6g}, whose place depends on a fitted "
        "parameter; widen it, or write it as an event"
    )


def _cancelling_rate(trajectory: Trajectory, names: tuple[str, ...]) -> str:
    """Describes the rate whose rounding matters most, or returns "" if none matters."""
    shares = trajectory.noise.sum(axis=0) / np.where(trajectory.peaks > 0, trajectory.peaks, np.inf)
    if not shares.max() > 1e-9:
        return ""
    return (
        f"rounding in the rate of {names[shares.argmax() % len(names)]}, which is a small "
        "difference of large terms; measure the states from a nearer zero"
    )


def _has_switch_jump(trajectory: Trajectory) -> bool:
    jumps = (jump for before_step in trajectory.jumps.values() for jump in before_step)
    return any(isinstance(jump, SwitchJump) for jump in jumps)
