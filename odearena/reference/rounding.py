"""Estimates the rounding that the two solves share, which their disagreement cannot show.

Both place a switch or a sharp bend of the rate only to within the last bits of the time. If the
rate changes by Δf there, a shift of δt moves the solution by Δf δt. That matters where a feature is
narrow beside the time that has passed. The shifts are independent, so they add in quadrature.
"""

from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices, finite_or_zero
from odearena.reference.equations import StepEquations
from odearena.reference.trajectory import Trajectory, epoch_of

_EPSILON = np.finfo(float).eps
# A feature is out of place by up to this many bits of the time. Each kink of a tangent is a single
# rounding, and what places a feature in a state has gathered several.
_BITS_FOR_STATES = 6
_BITS_FOR_TANGENTS = 2


class SharedRounding(NamedTuple):
    """Both are relative to the state's peak, and are those of the worst state."""

    state: float
    tangent: float


def shared_rounding(equations: StepEquations, trajectory: Trajectory) -> SharedRounding:
    """Returns the rounding of this trajectory that a second solve would have too."""
    if trajectory.step_count < 2:
        return SharedRounding(0.0, 0.0)
    experiment = trajectory.experiment
    starts = trajectory.starts[1:]
    edges = experiment.times[experiment.edges] - epoch_of(experiment)
    # A transient that an input sets off moves with it, and so counts its time from there.
    elapsed = starts - edges[edges.searchsorted(starts, side="right") - 1]
    is_switch = trajectory.mode_changes(equations.modes) & (elapsed > 0)
    shifts = _EPSILON * elapsed
    if is_switch.any():
        of_switches = _shifts_of_switches(equations, trajectory, 1 + np.flatnonzero(is_switch))
        shifts[is_switch] = np.maximum(shifts[is_switch], of_switches)
    rates = trajectory.stages[:, -1] / trajectory.lengths[:, None]
    at_steps = shifts[:, None] * np.diff(rates, axis=0)
    # The inputs' own switches matter for the mean rates of whole segments.
    rises = np.add.reduceat(trajectory.stages[:, -1], trajectory.starts.searchsorted(edges[:-1]))
    mean_rates = rises / np.diff(edges)[:, None]
    at_edges = _EPSILON * np.abs(edges[1:-1, None]) * np.diff(mean_rates, axis=0)
    of_states = np.concatenate([at_steps, at_edges])

    # At a kink it is the tangent's rate that jumps.
    kinks = np.setdiff1d(1 + np.flatnonzero(is_switch), list(trajectory.jumps)).astype(np.intp)
    of_tangents = shifts[kinks - 1, None] * _jumps_of_tangent_rate(equations, trajectory, kinks)
    peaks = trajectory.peaks[: equations.states]
    return SharedRounding(
        _BITS_FOR_STATES * _largest(of_states, peaks),
        _BITS_FOR_TANGENTS * _largest(of_tangents, peaks),
    )


def _shifts_of_switches(equations: StepEquations, trajectory: Trajectory, steps: Indices) -> Array:
    """Returns how far rounding may have moved the switches with which those steps begin.

    That is a bit of the time, or more if a surface is made of large numbers, as in Unix time.
    """
    y = trajectory.y[steps]
    at = (np.zeros(len(steps)), y, trajectory.u[steps], trajectory.p)
    flows = trajectory.stages[steps - 1, -1] / trajectory.lengths[steps - 1, None]
    modes = trajectory.u[:, equations.modes]
    # That estimate is a bound, which counts each operation in full.
    errors = equations.surfaces.uncertainty(*at, 0 * y) / _BITS_FOR_STATES
    of_surfaces = finite_or_zero(errors / np.abs(equations.surfaces.along_time(*at, flows)))
    of_crossed = np.where(modes[steps] != modes[steps - 1], of_surfaces, 0.0).max(axis=1)
    return np.asarray(_EPSILON * np.maximum(np.abs(trajectory.starts[steps]), of_crossed))


def _jumps_of_tangent_rate(
    equations: StepEquations, trajectory: Trajectory, steps: Indices
) -> Array:
    u = np.array([trajectory.u[steps], trajectory.u[steps]])
    u[0, :, equations.modes] = trajectory.u[steps - 1, equations.modes]
    at = (np.zeros(len(steps)), trajectory.y[steps], u, trajectory.p)
    rates = equations.rate.with_tangent(*at, trajectory.tangents[steps - 1], trajectory.direction)
    return np.asarray(rates[1] - rates[0])[:, equations.states :]


def _largest(errors: Array, peaks: Array) -> float:
    totals = np.hypot.reduce(finite_or_zero(errors), initial=0.0)
    return float((totals / np.where(peaks > 0, peaks, np.inf)).max())
