"""An experiment: a start time, inputs and readings, laid out once for every solver."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices, read_only


@dataclass(frozen=True, eq=False)
class Signal:
    """An input's samples, sorted by time. Of several at one time, the last holds from then on."""

    times: Array
    values: Array
    linear: bool

    def at(self, t: Array) -> tuple[Array, Array]:
        """Value and slope just after each t."""
        sample = np.maximum(np.searchsorted(self.times, t, side="right") - 1, 0)
        slopes = np.zeros_like(self.values)
        if self.linear:
            gaps = np.diff(self.times)
            np.divide(np.diff(self.values), gaps, out=slopes[:-1], where=gaps > 0)
        return self.values[sample] + slopes[sample] * (t - self.times[sample]), slopes[sample]

    def switches(self) -> Array:
        """The times at which the value jumps or the slope changes."""
        times = np.unique(self.times)
        values, slopes = self.at(times)
        expected = values[:-1] + slopes[:-1] * np.diff(times)
        rounding = 1e-13 * np.abs(self.values).max() if self.linear else 0
        jumps = np.abs(values[1:] - expected) > rounding
        bends = np.abs(np.diff(slopes)) > 1e-12 * np.abs(slopes[1:])
        switches: Array = times[1:][jumps | bends]
        return switches


class Segment(NamedTuple):
    """A stretch on which the inputs are smooth: u(t) = level + slope × (t − times[0])."""

    times: Array  # its start, the readings inside it, and its end
    level: Array
    slope: Array


@dataclass(frozen=True, eq=False)
class Experiment:
    """A solver gives the state at `times`; row r of the data is compared at `times[rows[r]]`.

    With T times, R rows, K observed columns, U inputs and S segments:
    """

    times: Array  # (T,) strictly increasing: the start, each reading's time and each switch
    rows: Indices  # (R,) replicates point to the same time
    readings: Array  # (R, K) 0 in a gap
    weights: Array  # (R, K) 1, or 0 in a gap
    inputs: Array  # (T, U) at each time
    edges: Indices  # (S + 1,) where in `times` the segments start, and where the last ends
    levels: Array  # (S, U)
    slopes: Array  # (S, U)

    def __post_init__(self) -> None:
        for field in fields(self):
            read_only(getattr(self, field.name))

    def __reduce__(self) -> tuple[Any, ...]:
        # Through __init__, so that an unpickled copy is read-only too.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def segments(self) -> list[Segment]:
        return [
            Segment(self.times[start : end + 1], level, slope)
            for (start, end), level, slope in zip(
                pairwise(self.edges), self.levels, self.slopes, strict=True
            )
        ]


def lay_out(t0: float, times: Array, readings: Array, signals: Sequence[Signal]) -> Experiment:
    """From rows of readings at times ≥ t0, in any order and with NaN for a gap."""
    order = np.argsort(times, kind="stable")
    times, readings = times[order], readings[order]
    switches = np.concatenate([np.empty(0), *(signal.switches() for signal in signals)])
    switches = switches[(switches > t0) & (switches < times[-1])]

    # Times that differ by rounding alone (0.3 and 0.1 + 0.2) leave no room for a step.
    grid = np.unique(np.concatenate([[t0], times, switches]))
    grid = grid[np.diff(grid, prepend=-np.inf) > 4 * np.spacing(np.abs(grid))]

    def place(t: Array) -> Indices:
        return np.searchsorted(grid, t, side="right") - 1

    edges = np.unique(np.concatenate([[0, len(grid) - 1], place(switches)]))
    starts, middles = grid[edges[:-1]], (grid[edges[:-1]] + grid[edges[1:]]) / 2
    levels, slopes = np.empty((2, len(starts), len(signals)))
    inputs = np.empty((len(grid), len(signals)))
    for k, signal in enumerate(signals):
        values, slopes[:, k] = signal.at(middles)
        levels[:, k] = values - slopes[:, k] * (middles - starts)
        inputs[:, k], _ = signal.at(grid)

    present = ~np.isnan(readings)
    return Experiment(
        times=grid,
        rows=place(times),
        readings=np.where(present, readings, 0.0),
        weights=present.astype(float),
        inputs=inputs,
        edges=edges,
        levels=levels,
        slopes=slopes,
    )


def inputs_at(experiment: Experiment, times: Array) -> Array:
    starts = experiment.times[experiment.edges[:-1]]
    segment = np.searchsorted(starts, times, side="right") - 1
    elapsed = (times - starts[segment])[:, None]
    return np.asarray(experiment.levels[segment] + experiment.slopes[segment] * elapsed)


def resampled(experiment: Experiment, count: int) -> Experiment:
    """The same start and inputs, with empty rows at `count` even times and at each switch."""
    old = experiment.times
    times = np.union1d(np.linspace(old[0], old[-1], count), old[experiment.edges])
    empty = np.zeros((len(times), experiment.readings.shape[1]))
    return replace(
        experiment,
        times=times,
        rows=np.arange(len(times)),
        readings=empty,
        weights=empty,
        inputs=inputs_at(experiment, times),
        edges=np.searchsorted(times, old[experiment.edges]),
    )
