"""Finds the switches on a window of solved steps, and takes the solution across them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Indices
from odearena.model.features import ROUNDING, SAMPLES, overshoot, shortest, subdivide
from odearena.reference.equations import Equations
from odearena.reference.linearised import Point
from odearena.reference.newton import Window
from odearena.reference.radau import basis, tail

_MOST_CELLS = 2000
_UNDERFLOW = 1e-290  # what has decayed this far has not changed its sign
_NUDGES = np.array([0, -1, 1, -30, 30, -1000, 1000])
_SECTIONS = np.linspace(0, 1, 129)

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


class Found(NamedTuple):
    time: float
    modes: Array  # from then on
    is_blurred: bool  # the step is too coarse to be sure of it


def sampled(window: Window, p: Array, left: Array, right: Array, shares: Array = SAMPLES) -> Point:
    """Points of the solution in cells, each of which lies within a step."""
    step = np.searchsorted(window.starts, left, side="right") - 1
    t = (left - window.starts[step]) + (right - left) * shares[:, None]
    return _at(window, p, step, t)


def _at(window: Window, p: Array, step: Indices, t: Array) -> Point:
    states = window.z.shape[1] // 2
    weights = basis((t / (window.ends - window.starts)[step]).T)
    y = window.z[step, :states] + (weights @ window.stages[step, :, :states]).swapaxes(0, 1)
    return t, y, window.u[step], p


class Switches:
    def __init__(self, equations: Equations, p: Array, negligible: Array, least: float) -> None:
        self._equations, self._surfaces, self._p = equations, equations.surfaces, p
        self._negligible, self._least = negligible, least

    def first(self, window: Window, modes: Array) -> Found | None:
        """Where a surface first leaves its mode's side, however briefly."""

        def may_hide_one(left: Array, right: Array) -> NDArray[np.bool_]:
            depth, margin = self._depths(window, modes, left, right)
            lowest = np.minimum(depth[:-1], depth[1:]) - (beyond := overshoot(depth))
            so_far = np.logical_and.accumulate(depth >= -margin)[:-1]
            doubt = so_far & (beyond > 0) & (lowest < -np.maximum(margin[:-1], margin[1:]))
            return np.asarray((doubt & (modes != 0)).any(axis=(0, 2)))

        edges = np.append(window.starts, window.ends[-1])
        edges = subdivide(edges, may_hide_one, self._least, _MOST_CELLS)
        left, right = edges[:-1], edges[1:]
        depth, margin = map(_in_a_row, self._depths(window, modes, left, right))
        if not (wrong := depth < -margin).any():
            return None
        times = (left[:, None] + (right - left)[:, None] * SAMPLES).ravel()
        times[len(SAMPLES) - 1 :: len(SAMPLES)] = right
        sample = int(wrong.any(axis=1).argmax())
        leaving = wrong[sample]
        right_side = np.flatnonzero((depth[:sample, leaving] >= 0).all(axis=1))
        time = times[0]
        if len(right_side):
            time = self._root(window, modes, leaving, *times[right_side[-1] :][:2])

        # Others go with it, if they are on their surface by then and will be beyond it.
        step = np.searchsorted(window.starts, [time], side="right") - 1
        at = _at(window, self._p, step, time - window.starts[step][None])
        later, first_wrong = int(np.searchsorted(times, time)), wrong.argmax(axis=0)
        is_there = self._depth(at, modes)[0, 0] <= margin[min(later, len(times) - 1)]
        was_clear = np.logical_or.accumulate(depth[later:] > margin[later:])
        columns = np.arange(len(modes))
        stays = ~was_clear[np.maximum(first_wrong - later, 0), columns]
        flips = wrong.any(axis=0) & is_there & stays
        if not flips.any():
            flips = leaving
        values, blur = map(_in_a_row, self._values_and_blur(window, left, right))
        signs = np.sign(values[first_wrong, columns])
        # A state below its tolerance may seem to cross, by the polynomial's own ripple.
        beyond = (signs * values)[sample:]
        is_sure = (np.logical_and.accumulate(beyond > 0) & (beyond > 10 * blur[sample:])).any(
            axis=0
        )
        is_blurred = (leaving & self._equations.is_jump & ~is_sure).any()
        return Found(float(time), np.where(flips, signs, modes), bool(is_blurred))

    def _depth(self, at: Point, modes: Array) -> Array:
        """How far within its mode's side each surface is. The side of mode 0 is the surface."""
        values = np.nan_to_num(self._surfaces.values(*at), posinf=1e300, neginf=-1e300)
        return np.where(modes == 0, -np.abs(values), modes * values)

    def _depths(
        self, window: Window, modes: Array, left: Array, right: Array
    ) -> tuple[Array, Array]:
        """At the cells' samples, and how much of it may be error."""
        depth = self._depth(at := sampled(window, self._p, left, right), modes)
        # The time of a crossing is rounded too.
        ulps = (16 * np.spacing(np.abs(left)) / (right - left))[:, None]
        slopes = np.abs(depth[1:] - depth[:-1])
        return depth, self._margin(at) + ulps * np.concatenate([slopes, slopes[-1:]])

    def _margin(self, at: Point) -> Array:
        """The rate is continuous at a kink, so one within the tolerance may be let pass."""
        size, is_jump = np.abs(at[1]), self._equations.is_jump
        margin = self._surfaces.uncertainty(*at, size)
        if not is_jump.all():
            wider = self._surfaces.uncertainty(*at, 50 * size + self._negligible / ROUNDING)
            margin = np.where(is_jump, margin, wider)
        return np.asarray(ROUNDING * np.nan_to_num(margin, posinf=0) + _UNDERFLOW)

    def _root(
        self, window: Window, modes: Array, leaving: NDArray[np.bool_], left: float, right: float
    ) -> float:
        """The last time at which they are all still on their side."""
        step = np.searchsorted(window.starts, [left], side="right") - 1
        for _ in range(10):
            if right <= np.nextafter(left, np.inf):
                break
            times = np.append(left + (right - left) * _SECTIONS[:-1], right)
            at = _at(window, self._p, step, times[:, None] - window.starts[step])
            wrong = (self._depth(at, modes)[:, 0, leaving] < 0).any(axis=1)
            if not wrong.any():
                return right
            first = max(int(wrong.argmax()), 1)
            left, right = times[first - 1], times[first]
        return left

    def _values_and_blur(self, window: Window, left: Array, right: Array) -> tuple[Array, Array]:
        """At the cells' samples, and how much of each may be the polynomial's error."""
        at = sampled(window, self._p, left, right)
        step = np.searchsorted(window.starts, left, side="right") - 1
        ripple = np.maximum(tail(window.stages) - window.noise, 0)[step, : self._equations.states]
        errors = (self._surfaces.uncertainty(*at, each / ROUNDING) for each in (ripple, 0 * ripple))
        return np.nan_to_num(self._surfaces.values(*at)), ROUNDING * np.subtract(*errors)

    def settled(self, before: Point, after: Point) -> Array:
        """u after a sudden change. A surface whose value has jumped takes the side it is on."""
        old, margin = self._surfaces.values(*before)[0], self._margin(before)[0]
        t, y, (u,), p = after
        for _ in old:  # one may lie within another
            new = self._surfaces.values(t, y, u[None], p)[0]
            modes = u[self._equations.modes]
            wanted = np.where(np.abs(new - old) <= margin, modes, np.nan_to_num(np.sign(new)))
            if (wanted == modes).all():
                break
            u = np.concatenate([u[: self._equations.modes.start], wanted])
        return np.asarray(u)

    def crossing(self, y: Array, u: Array, flow: Array, modes: Array) -> tuple[Crossing, Array]:
        """To these modes from those in u, whose origin is the switch. It gives the new u too."""
        equations, old = self._equations, u[self._equations.modes]
        # Leaving a surface that it had rested on is no crossing.
        crossed = np.flatnonzero((modes != old) & (old != 0))
        steps = [u]
        for flips in [*crossed[:, None], np.flatnonzero((modes != old) & (old == 0))]:
            after = steps[-1].copy()
            after[equations.modes][flips] = modes[flips]
            before = point(y, steps[-1], self._p)
            steps.append(self.settled(before, point(y, after, self._p)))
        instant = float(shortest(u[equations.origin], self._least / 100)) / 8
        return Crossing(crossed, np.array(steps[:-1]), flow, instant), steps[-1]


def _in_a_row(values: Array) -> Array:
    """The cells' samples, in the order of time."""
    return values.swapaxes(0, 1).reshape(-1, values.shape[-1])


def point(y: Array, u: Array, p: Array) -> Point:
    """At the origin of u."""
    return np.zeros(1), y[None], u[None], p


def rates_around(equations: Equations, crossing: Crossing, y: Array, p: Array) -> Array:
    """The rate before the crossing, and after each of its surfaces.

    Each is from the nearest point along the way at which it exists: a branch may end at the
    surface, as asin(x) does at 1, or be 0 / 0 on it, as x / abs(x) is.
    """
    t = crossing.instant * _NUDGES
    rates = equations.rate.values(t, y + np.outer(t, crossing.flow), crossing.u[:, None], p)
    is_finite = np.isfinite(rates).all(axis=-1)
    found: Array = rates[np.arange(len(rates)), is_finite.argmax(axis=1)]
    for k in np.flatnonzero(~np.isfinite(found[1:-1]).all(axis=1)):
        found[k + 1] = found[k]  # between surfaces that coincide, there need be no rate
    return found


def saltation(equations: Equations, crossing: Crossing, y: Array, p: Array) -> Array:
    """What the state gains for each unit by which each surface is moved.

    A crossing that comes δg / ġ sooner has the new rate for that much longer.
    """
    rates = rates_around(equations, crossing, y, p)
    if not np.isfinite(rates).all():
        # It is at the start, or it has only touched the surface: no nudge gets to the other side.
        return np.zeros_like(rates[1:])
    jumps = np.diff(rates, axis=0)
    jumps[np.abs(jumps) <= 1e-12 * np.abs(rates).max(axis=0)] = 0
    approach, departure = (
        equations.surfaces.along_time(*point(y, crossing.u[0], p), rate[None])[0, crossing.surfaces]
        for rate in rates[[0, -1]]
    )
    if ((approach * departure < 0) & equations.is_jump[crossing.surfaces]).any():
        raise NoReferenceError(STICKS)
    return np.asarray(np.nan_to_num(jumps / approach[:, None], posinf=0, neginf=0))
