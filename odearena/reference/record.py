"""Gathers the steps of a solve, and from them the scale of each unknown."""

import numpy as np

from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.reference.newton import Window
from odearena.reference.radau import STAGES
from odearena.reference.trajectory import Event, Switch, Trajectory

SMALLEST = 1e-180  # threshold, which leaves room for a complex step beneath it
_DEPTH = 1e-4  # of its peak, down to which an unknown's error is relative
_NO_EFFECT = 1e-9  # of a state, when the parameters change by their own size
_STABLE = 6.0  # h|λ|, up to which DOP853 is stable


class Record:
    def __init__(self, states: int) -> None:
        self._n, self.steps = states, 0
        self._parts: list[tuple[Array, ...]] = []
        self._jumps: dict[int, list[Event | Switch]] = {}
        self._troughs = np.full(2 * states, np.inf)
        self._gain, self._most_gain = np.zeros((2, states))  # logs, by a state's own growth rate
        self._explicit_steps = 0.0

    def begin(self, z: Array) -> None:
        self.peaks = self.first = np.abs(z)

    def set_out(self, z: Array) -> None:
        """After the events at the start: a first dose counts."""
        self.first = np.abs(z)
        self.peaks = np.maximum(self.peaks, self.first)

    def add_jump(self, jump: Event | Switch) -> None:
        self._jumps.setdefault(self.steps, []).append(jump)

    def add(self, window: Window, travel: Array) -> None:
        n, sizes = self._n, window.sizes
        noise = np.where(window.noise > 1e-13 * sizes, window.noise, 0.0)
        states = window.z[:, :n].copy(), window.stages[..., :n].copy()
        self._parts.append((window.starts, window.ends, window.u, *states, noise, travel))
        self.steps += len(window)
        self.peaks = np.maximum(self.peaks, sizes.max(axis=0))
        self._troughs = np.minimum(self._troughs, np.where(sizes > 0, sizes, np.inf).min(axis=0))
        self._explicit_steps += window.damping.max(axis=1).clip(0).sum() / _STABLE
        total = self._gain - np.cumsum(window.damping, axis=0)
        gains = total - np.minimum.accumulate(total).clip(max=0)
        self._gain, self._most_gain = gains[-1], np.maximum(self._most_gain, gains.max(axis=0))

    def trajectory(
        self, experiment: Experiment, p: Array, direction: Array, initial: Event, negligible: Array
    ) -> Trajectory:
        n = self._n
        shapes = [(), (), (0,), (n,), (STAGES, n), (2 * n,), ()]
        parts = self._parts or [tuple(np.empty((0, *shape)) for shape in shapes)]
        starts, ends, u, y, stages, noise, travel = map(np.concatenate, zip(*parts, strict=True))
        return Trajectory(
            experiment=experiment,
            p=p,
            direction=direction,
            initial=initial,
            jumps=self._jumps,
            starts=starts,
            ends=ends,
            u=u,
            y=y,
            stages=stages,
            noise=noise,
            travel=travel,
            peaks=self.peaks,
            thresholds=self._thresholds(),
            negligible=negligible,
            explicit_steps=self._explicit_steps,
        )

    def _thresholds(self) -> Array:
        """What grows from a small seed, or back from a trough, needs control while it is small.

        An unknown that stays at zero asks for nothing, and has an infinite threshold.
        """
        regrown = np.maximum(self.peaks * np.tile(np.exp(-self._most_gain), 2), self._troughs)
        seeds = np.where(self.first > 0, self.first, np.inf)
        thresholds = np.minimum(np.minimum(_DEPTH * self.peaks, regrown), seeds)
        thresholds = np.where(self.peaks > 0, np.maximum(thresholds, SMALLEST), np.inf)
        states, tangents = thresholds.reshape(2, -1)
        least = np.where(np.isfinite(states), _NO_EFFECT * states, 0)
        return np.append(states, np.maximum(tangents, least))
