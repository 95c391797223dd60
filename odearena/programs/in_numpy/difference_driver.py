"""Gradients by differences, for a library that has none. Exported programs hold this code."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from odearena.base.errors import SolverError
from odearena.model.arrays import Array, Mask
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment, Segment
from odearena.model.timed_switches import cut_at_switches
from odearena.programs.contract import Settings
from odearena.programs.smooth import MANY_PIECES, easy_span_after, ramped
from odearena.programs.stack import as_slice

_AT_ONCE = 64  # parameters whose residuals are computed together


def on_one_vector(function: Function, states: int, t: float, y: Array, u: Any, p: Any) -> Any:
    """Calls a function of a stack's states, which the library sees as one long vector."""
    return function(t, y.reshape(-1, states), u, p).ravel()


def stacked_initial(initial: Function, t: float, u: Array, p: Array) -> Any:
    """Gives the initial states of a stack as one long vector."""
    return initial(t, u, np.broadcast_to(p, (len(u), len(p)))).ravel()


@dataclass(eq=False, kw_only=True)
class DifferenceDriver:
    """Solves an experiment in one call of the library, and differentiates it by differences."""

    solve: Function
    failure: type[Warning] | None = None  # by which the library tells that it failed
    initial: Function
    split: Function
    rate: Function
    residuals: Function
    step: float  # of a difference, relative to the parameter
    one_sided: bool = False  # each parameter is moved one way only
    least: Array  # the least size that each parameter counts as for that
    lower: Array
    upper: Array
    is_dynamic: Mask  # which parameters move the state
    experiment: Experiment
    settings: Settings
    steps: int = field(default=0, init=False)

    def trajectory(self, p: Array) -> Array:
        """Gives the states at all the times. Those of a stack are in one row for each time."""
        times = self.experiment.times
        y0 = self.initial(times[0], self.experiment.inputs[0], p)
        ys, _ = self.solve(self.rate, y0, times, None, self.split(p), self.settings, None)
        return ys  # type: ignore[no-any-return]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises the library's warning of a failure. NumPy is silent about a trial step's NaN."""
        with np.errstate(all="ignore"), warnings.catch_warnings():
            if self.failure:
                warnings.simplefilter("error", self.failure)
            yield

    def states(self, p: Array) -> Array:
        with self.watching():
            return self.trajectory(p).reshape(*self.experiment.inputs.shape[:-1], -1)

    def shifts(self, k: int, x: float) -> list[tuple[float, float]]:
        """Gives the shifts of a parameter within its bounds, and the factor of f's change at each.

        Their sum is ∂f/∂p. With two shifts it is of second order: central, or one-sided at a bound.
        """
        lower = self.lower.item(k)
        upper = self.upper.item(k)
        h = min(self.step * max(abs(x), self.least.item(k)), (upper - lower) / 4)
        if self.one_sided:
            h = h if x + h <= upper else -h
            return [(h, 1 / h)]
        if lower <= x - h and x + h <= upper:
            return [(h, 0.5 / h), (-h, -0.5 / h)]
        h = h if x - h < lower else -h
        return [(h, 2 / h), (2 * h, -0.5 / h)]

    def place(self, readings: Array, weights: Array) -> Any:
        rows = as_slice(self.experiment.rows)
        times = self.experiment.times[rows]
        times = times[:, None] if readings.ndim > 2 else times
        return rows, times, self.experiment.inputs[rows], readings, weights

    def residuals_and_jacobian(self, p: Array, data: Any) -> tuple[Array, Array]:
        rows, times, inputs, readings, weights = data
        jacobian = np.empty((len(p), readings.size))
        centre = self.trajectory(p)
        for first in range(0, len(p), _AT_ONCE):
            chosen = range(first, min(first + _AT_ONCE, len(p)))
            points = [p]
            ys = [centre]
            factors = np.zeros((len(chosen), len(chosen) if self.one_sided else 2 * len(chosen)))
            for k in chosen:
                for shift, factor in self.shifts(k, p.item(k)):
                    moved = p.copy()
                    moved[k] += shift
                    factors[k - first, len(points) - 1] = factor
                    points.append(moved)
                    ys.append(self.trajectory(moved) if self.is_dynamic[k] else centre)
            at = np.array(points).reshape(len(points), *[1] * (readings.ndim - 1), -1)
            states = np.array(ys)[:, rows].reshape(len(points), *inputs.shape[:-1], -1)
            residuals = self.residuals(times, states, inputs, at, readings, weights)
            changes = (residuals[1:] - residuals[0]).reshape(len(points) - 1, -1)
            jacobian[first : chosen.stop] = factors @ changes
        return residuals[0], jacobian.T.reshape(*readings.shape, -1)

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        # Differences of the residuals, unlike those of the loss, vanish with them at an exact fit.
        with self.watching():
            residuals, jacobian = self.residuals_and_jacobian(p, data)
        weighted = (data[-1] * residuals).ravel()
        return weighted @ residuals.ravel(), 2 * weighted @ jacobian.reshape(-1, len(p))


@dataclass(eq=False, kw_only=True)
class RestartingDifferenceDriver(DifferenceDriver):
    """Starts a new solve at each switch of an input, and applies any event there."""

    jump: Function | None = None
    takes_lists: bool  # the rate is faster on a list of inputs than on an array

    def piece(self, segment: Segment, kept: int, event: Array | None) -> tuple[Any, ...]:
        """Gives what a solve needs. Before it, an event is applied with the inputs `event`."""
        times, level, slope = segment
        span = times.item(-1) - times.item(0)
        if slope.any():
            return partial(ramped, self.rate), (level, slope, times[0]), times, span, kept, event
        return self.rate, level.tolist() if self.takes_lists else level, times, span, kept, event

    @cached_property
    def whole_segments(self) -> list[tuple[Any, ...]]:
        segments = self.experiment.segments
        return [self.piece(each, len(each.times), each.level) for each in segments]

    def pieces(self, p: Array, y: Array) -> Iterable[tuple[Any, ...]]:
        return self.whole_segments

    def trajectory(self, p: Array) -> Array:
        parts = self.split(p)
        y = self.initial(self.experiment.times[0], self.experiment.inputs[0], p)
        states = [y[None]]
        total = 0
        easy_span = math.inf if len(self.experiment.levels) > MANY_PIECES else 0.0
        for rate, u, times, span, kept, event in self.pieces(p, y):
            if self.jump and event is not None:
                y = self.jump(times[0], y, event, p)
            if span:
                first_step = span if span < easy_span else None
                ys, steps = self.solve(rate, y, times, u, parts, self.settings, first_step)
                states.append(ys[1 : 1 + kept])
                y = ys[-1]
                total += steps
                if total > self.settings.max_steps:
                    raise SolverError.step_limit(self.settings.max_steps)
                easy_span = easy_span_after(span, steps)
        return np.concatenate(states)


@dataclass(eq=False, kw_only=True)
class SwitchingDifferenceDriver(RestartingDifferenceDriver):
    """Also restarts at each fitted switch, since steps across one would make differences noisy."""

    switch_times: Function
    switch_count: int

    def pieces(self, p: Array, y: Array) -> Iterator[tuple[Any, ...]]:
        for segment in self.experiment.segments:
            level = np.append(segment.level, np.zeros(self.switch_count))
            switch_times = self.switch_times(segment.times[0], y, level, p)
            event = segment.level
            for piece, kept, _, _ in cut_at_switches(segment, switch_times):
                yield self.piece(piece, kept, event)
                event = None  # type: ignore[assignment]
