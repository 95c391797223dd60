"""Checks that solved steps hide no pulse, and finds where shorter ones must end if they may.

`model/features.py` explains the method. A step is safe if the argument of each nonlinear function
covers a range of at most 1 on it, in units of that function's own scale. The last axis of such
ranges has two entries: one for the poles, and one for all the other functions.
"""

import numpy as np

from odearena.model.arrays import Array, Mask
from odearena.model.features import ROUNDING, subdivide
from odearena.reference.equations import StepEquations
from odearena.reference.linearised import Point
from odearena.reference.newton import Window
from odearena.reference.switches import sampled

MOST_CELLS = 64


class Pulses:
    """Watches the arguments of the rate's nonlinear functions, for one set of parameters."""

    def __init__(self, equations: StepEquations, p: Array, negligible: Array) -> None:
        self._equations = equations
        self._p = p
        self._negligible = negligible
        self.forget_zeros()

    def forget_zeros(self) -> None:
        """Call it at a switch, since a harmless zero in one branch may be a pole in the next."""
        self._harmless_until = np.full(self._equations.poles.size, -np.inf)

    def argument_ranges(self, window: Window, left: Array, right: Array) -> Array:
        """Returns the ranges in cells of the solution. A cell with one over 1 may hide a pulse."""
        at = sampled(window, self._p, left, right)
        is_harmless = left[:, None] < self._harmless_until
        blur = np.where(is_harmless, np.inf, self._blur(at))
        return self._equations.features.argument_ranges(*at, blur=blur)

    def pass_removable_zeros(self, window: Window, usual_rates: Array) -> bool:
        """Marks the zeros of denominators that are no poles, and tells whether there were any.

        That of (x − 1) / log(x) is an example. The derivative of a 0/0 has a rounding error of
        ε / distance², so the steps must not close in on it.
        """
        at = sampled(window, self._p, window.starts, window.ends)
        t, y, _, _ = at
        values = self._equations.poles.values(*at)
        sign_changes = np.argwhere((values[:-1] * values[1:] < 0).transpose(1, 0, 2))
        true_poles = set()
        has_marked = False
        for step, sample, pole in sign_changes:
            if pole in true_poles or window.ends[step] < self._harmless_until[pole]:
                continue
            pair = slice(sample, sample + 2)
            around = (t[pair, step], y[pair, step], window.u[step], self._p)
            if self._is_continuous(around, pole, usual_rates):
                self._harmless_until[pole] = 2 * window.ends[step] - window.starts[step]
                has_marked = True
            else:
                true_poles.add(pole)
        return has_marked

    def may_be_noisy(self, window: Window) -> Mask:
        """Tells for each step whether it is near a removable zero."""
        return np.asarray(window.starts < self._harmless_until.max(initial=-np.inf))

    def _is_continuous(self, around: Point, pole: int, usual_rates: Array) -> bool:
        """Tells whether the rate is continuous at a denominator's zero between two points.

        It looks from both sides, as close to the zero as rounding lets one see.
        """
        poles = self._equations.poles
        rate = self._equations.rate
        times, states, u, p = around
        dt = times[1] - times[0]
        dy = states[1] - states[0]
        (rise,) = np.diff(poles.values(*around)[:, pole])

        # The chord method finds the zero in y itself, whose digits near 0 are finer than t's.
        t = times[0]
        y = states[0]
        for _ in range(40):
            share = poles.values(t, y, u, p)[pole] / rise
            t = t - share * dt
            y = y - share * dy

        shares = np.outer([-1, 1], np.logspace(-4, -40, 37)).ravel()
        y_near = y + shares[:, None] * dy
        near = (t + shares * dt, y_near, u, p)
        rounding = ROUNDING * poles.uncertainty(*near, np.abs(y_near))[:, pole]
        values = poles.values(*near)[:, pole]
        is_above_rounding = np.abs(values) > 1e3 * rounding
        is_linear = np.abs(values / (shares * rise) - 1) < 0.5
        is_clear = is_above_rounding & is_linear
        if not is_clear.reshape(2, -1)[:, :4].all():  # the four farthest points on each side
            return False
        rates = rate.values(*near)[is_clear]
        noise = ROUNDING * rate.uncertainty(*near, np.abs(y_near))[is_clear]
        allowed = 1e-2 * (np.abs(rates[0]) + usual_rates) + noise
        return bool((np.abs(rates - rates[0]) <= allowed).all())

    def stops(self, window: Window, shortest_cell: float, shortest_at_pole: float) -> Array:
        """Returns times between which no pulse can hide."""

        def is_rough(left: Array, right: Array) -> Mask:
            by_poles, by_others = (self.argument_ranges(window, left, right) > 0.9).T
            return np.asarray(np.where(by_poles, right - left > shortest_at_pole, by_others))

        edges = np.append(window.starts, window.ends[-1])[:MOST_CELLS]
        return subdivide(edges, is_rough, shortest_cell, MOST_CELLS)

    def is_at_a_pole(self, step: Window) -> bool:
        """Tells whether a denominator is as good as zero somewhere on the step."""
        at = sampled(step, self._p, step.starts, step.ends)
        return bool((np.abs(self._equations.poles.values(*at)) <= 100 * self._blur(at)).any())

    def rate_jumps(self, step: Window, usual_rates: Array) -> bool:
        """Tells whether the rate jumps in a very short step, at a pole that moves with y or p."""
        if not self._equations.poles_move:
            return False
        at = sampled(step, self._p, step.starts, step.ends, np.array([0.0, 1.0]))
        before, after = self._equations.rate.values(*at)[:, 0]
        allowed = 1e-3 * (abs(before) + abs(after) + usual_rates)
        return bool((np.abs(after - before) > allowed).any())

    def _blur(self, at: Point) -> Array:
        """Returns how near zero each denominator is as good as zero."""
        _, y, _, _ = at
        errors = 100 * np.abs(y) + self._negligible / 1e-14
        return np.nan_to_num(1e-14 * self._equations.poles.uncertainty(*at, errors), posinf=0)
