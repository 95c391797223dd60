"""Finds the switches on a window of solved steps, and takes the solution across them.

A switch has a surface g(t, y) and a mode, which is the side of the surface that the solution is
taken to be on. The depth is how far the solution lies within that side, so it has crossed where
the depth turns negative. The surfaces are sampled in cells, which are parts of steps.
"""

from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Indices, Mask, finite_or_zero
from odearena.model.features import ROUNDING, SAMPLES, overshoot, shortest, subdivide
from odearena.reference.equations import StepEquations
from odearena.reference.linearised import Point
from odearena.reference.newton import Window
from odearena.reference.radau import basis, tail

_MOST_CELLS = 2000
_UNDERFLOW = 1e-290  # what has decayed this far has not changed its sign
_NUDGES = np.array([0, -1, 1, -30, 30, -1000, 1000])  # in instants from a crossing, nearest first
_SECTIONS = np.linspace(0, 1, 129)  # of a bracket, in each round of the search for a root

STICKS = (
    "it sticks on a switch (a sign or a where) with the rate pointing back from both sides; "
    "smooth the switch, with tanh say"
)


class Crossing(NamedTuple):
    """Surfaces that are crossed at one time, taken one after another."""

    surfaces: Indices
    u: Array  # before the first, and after each
    flow: Array  # dy/dt on the way there
    instant: float  # a time that is just long enough to tell


class ModeChange(NamedTuple):
    """The first time in a window at which the modes no longer hold."""

    time: float
    modes: Array  # from then on
    is_uncertain: bool  # the step is too coarse to be sure of it


def sampled(window: Window, p: Array, left: Array, right: Array, shares: Array = SAMPLES) -> Point:
    """Returns points of the solution, by share and cell. Each cell must lie within one step."""
    step = np.searchsorted(window.starts, left, side="right") - 1
    t = (left - window.starts[step]) + (right - left) * shares[:, None]
    return _on_steps(window, p, step, t)


def _on_steps(window: Window, p: Array, step: Indices, t: Array) -> Point:
    """Returns points of the solution at times t from the starts of those steps."""
    states = window.z.shape[1] // 2
    weights = basis((t / window.lengths[step]).T)
    y = window.z[step, :states] + (weights @ window.stages[step, :, :states]).swapaxes(0, 1)
    return t, y, window.u[step], p


class Switches:
    """Watches the surfaces for one set of parameters. No cell is shorter than `shortest_cell`."""

    def __init__(
        self, equations: StepEquations, p: Array, negligible: Array, shortest_cell: float
    ) -> None:
        self._equations = equations
        self._surfaces = equations.surfaces
        self._p = p
        self._negligible = negligible
        self._shortest_cell = shortest_cell

    def first_change(self, window: Window, modes: Array) -> ModeChange | None:
        """Finds where the solution first leaves the side of a mode, however briefly."""
        left, right = self._cells(window, modes)
        depth, margin = map(_in_time_order, self._depths_and_margins(window, modes, left, right))
        is_beyond = depth < -margin  # by sample and surface
        if not is_beyond.any():
            return None
        times = (left[:, None] + (right - left)[:, None] * SAMPLES).ravel()
        times[len(SAMPLES) - 1 :: len(SAMPLES)] = right  # exactly

        sample = int(is_beyond.any(axis=1).argmax())
        is_leaving = is_beyond[sample]
        samples_inside = np.flatnonzero((depth[:sample, is_leaving] >= 0).all(axis=1))
        time = times[0]
        if len(samples_inside):
            bracket = times[samples_inside[-1] :][:2]
            time = self._root(window, modes, is_leaving, *bracket)

        # Other modes flip with it, if the solution is on their surface by then and goes on beyond
        # it without first coming clearly back inside.
        step = np.searchsorted(window.starts, [time], side="right") - 1
        at = _on_steps(window, self._p, step, time - window.starts[step][None])
        next_sample = int(np.searchsorted(times, time))
        first_beyond = is_beyond.argmax(axis=0)
        surfaces = np.arange(len(modes))
        is_on_surface = self._depth(at, modes)[0, 0] <= margin[min(next_sample, len(times) - 1)]
        has_been_inside = np.logical_or.accumulate(depth[next_sample:] > margin[next_sample:])
        comes_back = has_been_inside[np.maximum(first_beyond - next_sample, 0), surfaces]
        flips = is_beyond.any(axis=0) & is_on_surface & ~comes_back
        if not flips.any():
            flips = is_leaving

        # A state below its tolerance may seem to cross, by the polynomial's own ripple.
        values, ripple = map(_in_time_order, self._values_and_ripple(window, left, right))
        new_sides = np.sign(values[first_beyond, surfaces])
        new_depth = (new_sides * values)[sample:]
        has_stayed = np.logical_and.accumulate(new_depth > 0)
        is_sure = (has_stayed & (new_depth > 10 * ripple[sample:])).any(axis=0)
        is_uncertain = (is_leaving & self._equations.is_jump & ~is_sure).any()
        return ModeChange(float(time), np.where(flips, new_sides, modes), bool(is_uncertain))

    def _cells(self, window: Window, modes: Array) -> tuple[Array, Array]:
        """Returns the starts and ends of cells so short that no crossing hides between samples."""

        def may_hide_a_crossing(left: Array, right: Array) -> Mask:
            depth, margin = self._depths_and_margins(window, modes, left, right)
            dip = overshoot(depth)
            lowest = np.minimum(depth[:-1], depth[1:]) - dip
            is_inside_so_far = np.logical_and.accumulate(depth >= -margin)[:-1]
            may_cross = (dip > 0) & (lowest < -np.maximum(margin[:-1], margin[1:]))
            return np.asarray((is_inside_so_far & may_cross & (modes != 0)).any(axis=(0, 2)))

        edges = np.append(window.starts, window.ends[-1])
        edges = subdivide(edges, may_hide_a_crossing, self._shortest_cell, _MOST_CELLS)
        return edges[:-1], edges[1:]

    def _depth(self, at: Point, modes: Array) -> Array:
        """Returns the depth for each surface. The side of mode 0 is the surface itself."""
        values = np.nan_to_num(self._surfaces.values(*at), posinf=1e300, neginf=-1e300)
        return np.where(modes == 0, -np.abs(values), modes * values)

    def _depths_and_margins(
        self, window: Window, modes: Array, left: Array, right: Array
    ) -> tuple[Array, Array]:
        """Returns the depths at the cells' samples, and how much of each may be error."""
        at = sampled(window, self._p, left, right)
        depth = self._depth(at, modes)
        # The time of a crossing is rounded too, by this share of its cell.
        time_error = (16 * np.spacing(np.abs(left)) / (right - left))[:, None]
        slopes = np.abs(depth[1:] - depth[:-1])
        return depth, self._margin(at) + time_error * np.concatenate([slopes, slopes[-1:]])

    def _margin(self, at: Point) -> Array:
        """Returns how far the solution may be beyond each surface without having crossed it.

        For a jump, that is rounding alone. The rate is continuous at a kink, so one that is crossed
        by less than the tolerance may be let pass.
        """
        _, y, _, _ = at
        size = np.abs(y)
        is_jump = self._equations.is_jump
        margin = self._surfaces.uncertainty(*at, size)
        if not is_jump.all():
            wider = self._surfaces.uncertainty(*at, 50 * size + self._negligible / ROUNDING)
            margin = np.where(is_jump, margin, wider)
        return np.asarray(ROUNDING * np.nan_to_num(margin, posinf=0) + _UNDERFLOW)

    def _root(
        self, window: Window, modes: Array, is_leaving: Mask, left: float, right: float
    ) -> float:
        """Returns the last time in the bracket at which the leaving modes all still hold."""
        step = np.searchsorted(window.starts, [left], side="right") - 1
        for _ in range(10):
            if right <= np.nextafter(left, np.inf):
                break
            times = np.append(left + (right - left) * _SECTIONS[:-1], right)
            at = _on_steps(window, self._p, step, times[:, None] - window.starts[step])
            is_beyond = (self._depth(at, modes)[:, 0, is_leaving] < 0).any(axis=1)
            if not is_beyond.any():
                return right
            first = max(int(is_beyond.argmax()), 1)
            left = times[first - 1]
            right = times[first]
        return left

    def _values_and_ripple(self, window: Window, left: Array, right: Array) -> tuple[Array, Array]:
        """Returns the surfaces at the cells' samples, and what the polynomial's error may add."""
        at = sampled(window, self._p, left, right)
        step = np.searchsorted(window.starts, left, side="right") - 1
        of_states = np.maximum(tail(window.stages) - window.noise, 0)
        of_states = of_states[step, : self._equations.states]
        with_ripple = self._surfaces.uncertainty(*at, of_states / ROUNDING)
        rounding_alone = self._surfaces.uncertainty(*at, 0 * of_states)
        values = np.nan_to_num(self._surfaces.values(*at))
        return values, ROUNDING * (with_ripple - rounding_alone)

    def u_after(self, before: Point, after: Point) -> Array:
        """Returns u after a sudden change. A surface that has jumped takes the side it is on."""
        old_values = self._surfaces.values(*before)[0]
        margin = self._margin(before)[0]
        t, y, (u,), p = after
        for _ in old_values:  # one switch may lie within another's surface
            new_values = self._surfaces.values(t, y, u[None], p)[0]
            modes = u[self._equations.modes]
            is_unchanged = np.abs(new_values - old_values) <= margin
            wanted = np.where(is_unchanged, modes, np.nan_to_num(np.sign(new_values)))
            if (wanted == modes).all():
                break
            u = np.concatenate([u[: self._equations.modes.start], wanted])
        return np.asarray(u)

    def crossing(self, y: Array, u: Array, flow: Array, modes: Array) -> tuple[Crossing, Array]:
        """Returns the crossing from the modes in u to these, and the u that holds after it.

        The origin of u must be the time of the switch.
        """
        equations = self._equations
        old_modes = u[equations.modes]
        crossed = np.flatnonzero((modes != old_modes) & (old_modes != 0))
        # Leaving a surface that the solution had rested on is no crossing. Those modes flip last.
        released = np.flatnonzero((modes != old_modes) & (old_modes == 0))
        sequence = [u]
        for flips in [*crossed[:, None], released]:
            flipped = sequence[-1].copy()
            flipped[equations.modes][flips] = modes[flips]
            before = at_origin(y, sequence[-1], self._p)
            sequence.append(self.u_after(before, at_origin(y, flipped, self._p)))
        instant = float(shortest(u[equations.origin], self._shortest_cell / 100)) / 8
        return Crossing(crossed, np.array(sequence[:-1]), flow, instant), sequence[-1]


def _in_time_order(values: Array) -> Array:
    """Joins the axes of the samples and the cells into one."""
    return values.swapaxes(0, 1).reshape(-1, values.shape[-1])


def at_origin(y: Array, u: Array, p: Array) -> Point:
    """Returns the single point with this state at the origin of u."""
    return np.zeros(1), y[None], u[None], p


def rates_around(equations: StepEquations, crossing: Crossing, y: Array, p: Array) -> Array:
    """Returns the rate before the crossing, and after each of its surfaces.

    Each is from the nearest point along the way at which it exists: a branch may end at the
    surface, as asin(x) does at 1, or be 0 / 0 on it, as x / abs(x) is.
    """
    t = crossing.instant * _NUDGES
    nudged = equations.rate.values(t, y + np.outer(t, crossing.flow), crossing.u[:, None], p)
    nearest = np.isfinite(nudged).all(axis=-1).argmax(axis=1)
    rates: Array = nudged[np.arange(len(nudged)), nearest]
    for k in np.flatnonzero(~np.isfinite(rates[1:-1]).all(axis=1)):
        rates[k + 1] = rates[k]  # between surfaces that coincide, there need be no rate
    return rates


def saltation(equations: StepEquations, crossing: Crossing, y: Array, p: Array) -> Array:
    """Returns what the state gains for each unit by which each surface is moved.

    A crossing that comes δg / ġ sooner has the new rate for that much longer, so the gain is
    (f₊ − f₋) / ġ.
    """
    rates = rates_around(equations, crossing, y, p)
    if not np.isfinite(rates).all():
        # It is at the start, or it has only touched the surface: no nudge gets to the other side.
        return np.zeros_like(rates[1:])
    jumps = np.diff(rates, axis=0)
    jumps[np.abs(jumps) <= 1e-12 * np.abs(rates).max(axis=0)] = 0
    at = at_origin(y, crossing.u[0], p)
    approach = equations.surfaces.along_time(*at, rates[0][None])[0, crossing.surfaces]
    departure = equations.surfaces.along_time(*at, rates[-1][None])[0, crossing.surfaces]
    turns_back = approach * departure < 0
    if (turns_back & equations.is_jump[crossing.surfaces]).any():
        raise NoReferenceError(STICKS)
    return finite_or_zero(jumps / approach[:, None])
