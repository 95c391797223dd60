"""Why two solves may disagree. Each cause is named only on evidence from the first."""

import numpy as np

from odearena.model.arrays import norm
from odearena.reference.sensitivity import Sensitivities
from odearena.reference.solver import ReferenceSolver, Solution
from odearena.reference.trajectory import Switch, Trajectory, epoch_of

SENSITIVE = 1e6  # a magnification that turns the finest tolerance into a disagreement
_NARROW = 1e-3  # of the record


def magnification(solver: ReferenceSolver, solution: Solution) -> float:
    """The most that a small change of the state grows by the end, in units of its peak."""
    found = 0.0
    for each in solution.trajectories:
        peaks, times = each.peaks[: solver.equations.states], each.experiment.times
        seeds = np.cos(np.arange(len(peaks))) / np.where(peaks > 0, peaks, np.inf)
        sensitivities = Sensitivities(solver.equations, each, times[-1:])
        tick = solver.ticker("the adjoint", each.experiment)
        _, (back,) = sensitivities.backward(seeds[None, None], tick)
        # A state that starts small is changed by that little, so that plain growth does not count.
        (start,) = each.states(times[:1])
        found = max(found, norm(back * np.where(start != 0, start, each.floors[: len(peaks)])))
    return found


def likely_cause(solver: ReferenceSolver, solution: Solution) -> str:
    if (growth := magnification(solver, solution)) > SENSITIVE:
        return (
            f"a small change of the initial state grows {growth:.0e}-fold, so the model is "
            "chaotic or unstable; shorten the record with [data] window"
        )
    names = solver.problem.model.states
    for each in solution.trajectories:
        if cause := _narrow_feature(solver, each) or _rounding(each, names):
            return f"the likely cause is {cause}"
    jumps = (jump for each in solution.trajectories for at in each.jumps.values() for jump in at)
    if any(isinstance(jump, Switch) for jump in jumps):
        return "the likely cause is a switch that the state only grazes; smooth it with tanh"
    return (
        "the likely cause is a point where the model or its derivative is singular, or an output "
        "that is a small difference of large states"
    )


def _narrow_feature(solver: ReferenceSolver, trajectory: Trajectory) -> str:
    """The sensitivities to its place swell and shrink again, and rounding is what they leave."""
    states, tangents = trajectory.peaks.reshape(2, -1)
    modes, lengths = trajectory.u[:, solver.equations.modes], trajectory.ends - trajectory.starts
    is_near = (trajectory.travel > 0.1) | np.append(False, (modes[1:] != modes[:-1]).any(axis=1))
    lengths = np.where(is_near, lengths / lengths.sum(), np.inf)
    if not (lengths.min(initial=np.inf) < _NARROW and (tangents > states / _NARROW).any()):
        return ""
    t = epoch_of(trajectory.experiment) + trajectory.starts[lengths.argmin()]
    return (
        f"rounding in a very narrow feature near t = {t:.6g}, whose place depends on a fitted "
        "parameter; widen it, or write it as an event"
    )


def _rounding(trajectory: Trajectory, names: tuple[str, ...]) -> str:
    shares = trajectory.noise.sum(axis=0) / np.where(trajectory.peaks > 0, trajectory.peaks, np.inf)
    if not shares.max() > 1e-9:
        return ""
    return (
        f"rounding in the rate of {names[shares.argmax() % len(names)]}, which is a small "
        "difference of large terms; measure the states from a nearer zero"
    )
