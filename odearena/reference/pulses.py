"""Checks that solved steps hide no pulse, and finds where shorter ones must end if they may."""

import numpy as np
from numpy.typing import NDArray

from odearena.model.arrays import Array
from odearena.model.features import ROUNDING, subdivide
from odearena.reference.equations import Equations
from odearena.reference.linearised import Point
from odearena.reference.newton import Window
from odearena.reference.switches import sampled

MOST_CELLS = 64


class Pulses:
    def __init__(self, equations: Equations, p: Array, negligible: Array) -> None:
        self._equations, self._p, self._negligible = equations, p, negligible
        self.forget_zeros()

    def forget_zeros(self) -> None:
        """At a switch, since what was harmless in one branch may be a pole in the next."""
        self._harmless_until = np.full(self._equations.poles.size, -np.inf)

    def travel(self, window: Window, left: Array, right: Array) -> Array:
        """`Features.travel` along the solution. A cell in which it exceeds 1 may hide a pulse."""
        at = sampled(window, self._p, left, right)
        is_harmless = left[:, None] < self._harmless_until
        blur = np.where(is_harmless, np.inf, self._blur(at))
        return self._equations.features.travel(*at, blur=blur)

    def pass_removable_zeros(self, window: Window, usual: Array) -> bool:
        """Whether a denominator's zero is no pole, as in (x − 1) / log(x), and can be ignored.

        The derivative of a 0/0 has a rounding error of ε / distance², so steps must not close in.
        """
        at, found = sampled(window, self._p, window.starts, window.ends), False
        values = self._equations.poles.values(*at)
        changes = np.argwhere((values[:-1] * values[1:] < 0).transpose(1, 0, 2))
        true_poles = set()
        for step, sample, pole in changes:
            if pole in true_poles or window.ends[step] < self._harmless_until[pole]:
                continue
            t, y = (each[sample : sample + 2, step] for each in at[:2])
            if self._is_continuous((t, y, window.u[step], self._p), pole, usual):
                self._harmless_until[pole] = 2 * window.ends[step] - window.starts[step]
                found = True
            else:
                true_poles.add(pole)
        return found

    def may_be_noisy(self, window: Window) -> NDArray[np.bool_]:
        """For each step, whether it is near such a zero."""
        return np.asarray(window.starts < self._harmless_until.max(initial=-np.inf))

    def _is_continuous(self, around: Point, pole: int, usual: Array) -> bool:
        """Of the rate, as close to the zero between two points as rounding lets one see."""
        poles, rate, (t, y, u, p) = self._equations.poles, self._equations.rate, around
        dt, dy, (rise,) = t[1] - t[0], y[1] - y[0], np.diff(poles.values(*around)[:, pole])
        t, y = t[0], y[0]
        for _ in range(40):  # in y itself, whose digits near 0 are finer than those of t
            share = poles.values(t, y, u, p)[pole] / rise
            t, y = t - share * dt, y - share * dy
        shares = np.outer([-1, 1], np.logspace(-4, -40, 37)).ravel()
        near = t + shares * dt, y + shares[:, None] * dy, u, p
        rounding = ROUNDING * poles.uncertainty(*near, np.abs(near[1]))[:, pole]
        values = poles.values(*near)[:, pole]
        is_clear = (np.abs(values) > 1e3 * rounding) & (np.abs(values / (shares * rise) - 1) < 0.5)
        if not is_clear.reshape(2, -1)[:, :4].all():
            return False
        rates = rate.values(*near)[is_clear]
        noise = ROUNDING * rate.uncertainty(*near, np.abs(near[1]))[is_clear]
        return bool((np.abs(rates - rates[0]) <= 1e-2 * (np.abs(rates[0]) + usual) + noise).all())

    def stops(self, window: Window, least: float, finest: float) -> Array:
        """Times between which nothing can hide. Beside a pole they are `finest` apart or more."""

        def is_rough(left: Array, right: Array) -> NDArray[np.bool_]:
            far = self.travel(window, left, right) > 0.9
            return np.asarray(np.where(far[:, 0], right - left > finest, far[:, 1]))

        edges = np.append(window.starts, window.ends[-1])[:MOST_CELLS]
        return subdivide(edges, is_rough, least, MOST_CELLS)

    def is_at_a_pole(self, step: Window) -> bool:
        at = sampled(step, self._p, step.starts, step.ends)
        return bool((np.abs(self._equations.poles.values(*at)) <= 100 * self._blur(at)).any())

    def rate_jumps(self, step: Window, usual: Array) -> bool:
        """Across one very short step, at a pole that moves with the state or the parameters."""
        if not self._equations.poles_move:
            return False
        at = sampled(step, self._p, step.starts, step.ends, np.array([0.0, 1.0]))
        before, after = self._equations.rate.values(*at)[:, 0]
        return bool((np.abs(after - before) > 1e-3 * (abs(before) + abs(after) + usual)).any())

    def _blur(self, at: Point) -> Array:
        """How near zero a denominator is as good as zero."""
        errors = 100 * np.abs(at[1]) + self._negligible / 1e-14
        return np.nan_to_num(1e-14 * self._equations.poles.uncertainty(*at, errors), posinf=0)
