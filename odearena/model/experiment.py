"""An experiment: a start time, inputs and readings, laid out once for every solver."""

from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from odearena.model.arrays import Array, Indices, read_only

OCCASION = ", occasion "  # in the name of an experiment's part between two resets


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
        jumps = ~np.isclose(values[1:], expected, 0, rounding, equal_nan=True)
        bends = np.abs(np.diff(slopes)) > 1e-12 * np.abs(slopes[1:])
        switches: Array = times[1:][jumps | bends]
        return switches


class Impulses(NamedTuple):
    """An input for events: it has a value on the segment that starts at one, and is else 0."""

    times: Array
    values: Array

    def switches(self) -> Array:
        return self.times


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
    weights: Array  # (R, K) 0 in a gap; else 1, or 1 / sigma² where a column gives sigma
    inputs: Array  # (T, U) at each time
    edges: Indices  # (S + 1,) where in `times` the segments start, and where the last ends
    levels: Array  # (S, U)
    slopes: Array  # (S, U)
    name: str = ""  # of one among several
    places: Indices | None = None  # of the model's parameters among the problem's, if they differ
    impulses: tuple[int, ...] = ()  # the inputs that carry events, on the segment that one starts
    begins: float | None = None  # if its first times only bring it to a steady state

    def __post_init__(self) -> None:
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), np.ndarray):
                read_only(value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Through __init__, so that an unpickled copy is read-only too.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def start(self) -> float:
        return float(self.times[0]) if self.begins is None else self.begins

    @property
    def layout(self) -> tuple[Any, ...]:
        """Experiments that agree in this differ only in numbers, and can share compiled code."""
        return self.rows.tobytes(), self.edges.tobytes(), bool(self.slopes.any())

    def own(self, p: NDArray[Any]) -> NDArray[Any]:
        """The model's parameters for this experiment, out of the problem's."""
        return p if self.places is None else p[..., self.places]

    def among(self, slopes: Array, count: int) -> Array:
        """Derivatives by its own parameters, as derivatives by all `count` of the problem's."""
        if self.places is None:
            return slopes
        whole = np.zeros((*slopes.shape[:-1], count))
        whole[..., self.places] = slopes
        return whole

    @property
    def segments(self) -> list[Segment]:
        return [
            Segment(self.times[start : end + 1], level, slope)
            for (start, end), level, slope in zip(
                pairwise(self.edges), self.levels, self.slopes, strict=True
            )
        ]


@dataclass(frozen=True, eq=False)
class Design:
    """All of an experiment but the values of its readings."""

    t0: float
    signals: tuple[Signal | Impulses, ...]
    times: Array  # of the rows: at or after t0, and in any order
    weights: Array
    name: str = ""
    places: Indices | None = None
    begins: float | None = None

    def with_rows(self, rows: Indices) -> "Design":
        return replace(self, times=self.times[rows], weights=self.weights[rows])

    def at_times(self, times: Array) -> "Design":
        """With a reading in each column that has any, weighted as those around it are."""
        known = self.with_rows(np.argsort(self.times))
        columns = [
            np.interp(times, known.times[each > 0], each[each > 0]) if each.any() else 0 * times
            for each in known.weights.T
        ]
        return replace(self, times=times, weights=np.column_stack(columns))


def lay_out(design: Design, readings: Array | float = 0.0) -> Experiment:
    t0, signals, order = design.t0, design.signals, np.argsort(design.times, kind="stable")
    times, weights = design.times[order], design.weights[order]
    readings = np.where(design.weights > 0, readings, 0.0)[order]
    switches = np.concatenate([np.empty(0), *(signal.switches() for signal in signals)])
    switches = switches[(switches > t0) & (switches < times[-1])]

    # Times that differ by rounding alone (0.3 and 0.1 + 0.2) leave no room for a step.
    grid = np.unique(np.concatenate([[t0], times, switches]))
    grid = grid[np.diff(grid, prepend=-np.inf) > 4 * np.spacing(np.abs(grid))]

    def place(t: Array) -> Indices:
        return np.searchsorted(grid, t, side="right") - 1

    edges = np.unique(np.concatenate([[0, len(grid) - 1], place(switches)]))
    starts, middles = grid[edges[:-1]], (grid[edges[:-1]] + grid[edges[1:]]) / 2
    levels, slopes = np.zeros((2, len(starts), len(signals)))
    inputs = np.zeros((len(grid), len(signals)))
    for k, signal in enumerate(signals):
        if isinstance(signal, Impulses):
            due = (signal.times >= t0) & (place(signal.times) < len(grid) - 1)
            levels[np.searchsorted(edges, place(signal.times[due])), k] = signal.values[due]
            continue
        values, slopes[:, k] = signal.at(middles)
        levels[:, k] = values - slopes[:, k] * (middles - starts)
        inputs[:, k], _ = signal.at(grid)

    return Experiment(
        times=grid,
        rows=place(times),
        readings=readings,
        weights=weights,
        inputs=inputs,
        edges=edges,
        levels=levels,
        slopes=slopes,
        name=design.name,
        places=design.places,
        impulses=tuple(k for k, each in enumerate(signals) if isinstance(each, Impulses)),
        begins=design.begins,
    )


def inputs_at(experiment: Experiment, times: Array) -> Array:
    """As in `Experiment.inputs`, those that carry events are 0 at every time."""
    starts = experiment.times[experiment.edges[:-1]]
    segment = np.searchsorted(starts, times, side="right") - 1
    elapsed = (times - starts[segment])[:, None]
    inputs: Array = experiment.levels[segment] + experiment.slopes[segment] * elapsed
    inputs[:, list(experiment.impulses)] = 0
    return inputs


def resampled(experiment: Experiment, count: int, *, times_too: bool = False) -> Experiment:
    """The same start and inputs, with empty rows at `count` even times and at each switch.

    With `times_too`, also at all of its own times. No row is before the experiment has begun.
    """
    old, start = experiment.times, experiment.start
    times = np.union1d(
        np.linspace(start, old[-1], count), old if times_too else old[experiment.edges]
    )
    rows, inputs = np.flatnonzero(times >= start), inputs_at(experiment, times)
    if times_too:
        inputs[np.searchsorted(times, old)] = experiment.inputs
    empty = np.zeros((len(rows), experiment.readings.shape[1]))
    return replace(
        experiment,
        times=times,
        rows=rows,
        readings=empty,
        weights=empty,
        inputs=inputs,
        edges=np.searchsorted(times, old[experiment.edges]),
    )


@dataclass(frozen=True, eq=False)
class Simulation:
    designs: tuple[Design, ...]
    count: int | None  # how many of the times to draw at random; None for all
    noise: Array | None  # each column's standard deviation; None for that of the real data
    relative_noise: Array  # and the share of its value that is added in quadrature
    seed: int
    grid: tuple[tuple[str, tuple[float, ...]], ...]  # of the robustness study
    replaces_data: bool  # the problem has no data file
    refusal: str = ""  # the reason, if these times cannot be simulated with the data that are read
