"""Checks that solved steps hide no pulse, and finds where shorter ones must end if they may."""

import numpy as np
from numpy.typing import NDArray

from odearena.model.arrays import Array
from odearena.model.features import subdivide
from odearena.reference.equations import Equations
from odearena.reference.linearised import Point
from odearena.reference.newton import Window
from odearena.reference.switches import sampled

MOST_CELLS = 64


class Pulses:
    def __init__(self, equations: Equations, p: Array, negligible: Array) -> None:
        self._equations, self._p, self._negligible = equations, p, negligible

    def travel(self, window: Window, left: Array, right: Array) -> Array:
        """`Features.travel` along the solution. A cell in which it exceeds 1 may hide a pulse."""
        at = sampled(window, self._p, left, right)
        return self._equations.features.travel(*at, blur=self._blur(at))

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
