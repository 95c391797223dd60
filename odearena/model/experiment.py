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
    """An input's samples, sorted by time. Of several at one time, the last holds from then on.

    Between two samples it is interpolated if it is `linear`, and otherwise keeps its value.
    """

    times: Array
    values: Array
    linear: bool

    def at(self, t: Array) -> tuple[Array, Array]:
        """The value and the slope just after each t."""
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
    """An input for events. It has an event's value on the segment that starts there, or else 0."""

    times: Array
    values: Array

    def switches(self) -> Array:
        """The times of the events, at each of which a segment starts."""
        return self.times


class Segment(NamedTuple):
    """A stretch of time on which the inputs are smooth: u(t) = level + slope × (t − times[0]).

    Attributes:
        times: Its start, the times of the readings inside it, and its end.
        level: The U inputs at its start.
        slope: Their slopes, which are 0 unless an input is interpolated.
    """

    times: Array
    level: Array
    slope: Array


@dataclass(frozen=True, eq=False)
class Experiment:
    """One run of the system: its times, its inputs and its readings, in read-only arrays.

    A solver starts at `times[0]` and gives the state at all `times`. Row r of the data is compared
    with the model at `times[rows[r]]`. The inputs may jump or bend between two `segments`, so a
    solver should not step across such a time.

    Below there are T times, R rows of data, K observed columns, U inputs and S segments.

    Attributes:
        times: (T,) The start, each reading's time and each switch, strictly increasing.
        rows: (R,) The place in `times` of each row. Replicates point to the same time.
        readings: (R, K) What was measured, with 0 where a reading is missing.
        weights: (R, K) 0 where a reading is missing. Otherwise 1, or 1 / sigma² if a column of the
            data gives sigma.
        inputs: (T, U) The inputs at each time.
        edges: (S + 1,) The places in `times` where the segments start, and where the last ends.
        levels: (S, U) The inputs at the start of each segment.
        slopes: (S, U) Their slopes on each segment.
        name: Its name, if it is one among several.
        places: The places of the model's parameters among the problem's, if those differ.
        impulses: The places of the inputs that carry events. Such an input has its value on the
            segment that its event starts.
        begins: The time at which it begins, if the earlier times only bring it to a steady state.
    """

    times: Array
    rows: Indices
    readings: Array
    weights: Array
    inputs: Array
    edges: Indices
    levels: Array
    slopes: Array
    name: str = ""
    places: Indices | None = None
    impulses: tuple[int, ...] = ()
    begins: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                read_only(value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Through __init__, so that an unpickled copy is read-only too.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def start(self) -> float:
        """The time at which the experiment proper begins, after any settling."""
        return float(self.times[0]) if self.begins is None else self.begins

    @property
    def layout(self) -> tuple[bytes, bytes, bool]:
        """A key for its structure. Experiments with equal keys can share compiled code."""
        return self.rows.tobytes(), self.edges.tobytes(), bool(self.slopes.any())

    def own(self, p: NDArray[Any]) -> NDArray[Any]:
        """Picks the model's parameters for this experiment from the last axis of the problem's."""
        return p if self.places is None else p[..., self.places]

    def among(self, slopes: Array, count: int) -> Array:
        """Turns derivatives by its own parameters into those by all `count` of the problem's."""
        if self.places is None:
            return slopes
        whole = np.zeros((*slopes.shape[:-1], count))
        whole[..., self.places] = slopes
        return whole

    @property
    def segments(self) -> list[Segment]:
        """The S stretches between the switches of the inputs. Each starts where the last ends."""
        return [
            Segment(self.times[start : end + 1], level, slope)
            for (start, end), level, slope in zip(
                pairwise(self.edges), self.levels, self.slopes, strict=True
            )
        ]


@dataclass(frozen=True, eq=False)
class Design:
    """All of an experiment but the values of its readings.

    Attributes:
        t0: The start time.
        signals: The course of each input.
        times: The time of each row. They are at or after t0, and in any order.
        weights: The weight of each reading, with a row for each time.
        name, places, begins: As in `Experiment`.
    """

    t0: float
    signals: tuple[Signal | Impulses, ...]
    times: Array
    weights: Array
    name: str = ""
    places: Indices | None = None
    begins: float | None = None

    def with_rows(self, rows: Indices) -> "Design":
        """Gives the design with only those rows."""
        return replace(self, times=self.times[rows], weights=self.weights[rows])

    def at_times(self, times: Array) -> "Design":
        """Gives the design with rows at other times.

        Each has a reading in every column that has any, weighted as those around it are.
        """
        known = self.with_rows(np.argsort(self.times))
        weights = np.zeros((len(times), known.weights.shape[1]))
        for k, column in enumerate(known.weights.T):
            present = column > 0
            if present.any():
                weights[:, k] = np.interp(times, known.times[present], column[present])
        return replace(self, times=times, weights=weights)


def distinct_times(times: Array) -> Array:
    """Sorts times, and drops those that leave no room for a step, as 0.1 + 0.2 does after 0.3."""
    times = np.unique(times)
    return times[np.diff(times, prepend=-np.inf) > 4 * np.spacing(np.abs(times))]


def lay_out(design: Design, readings: Array | float = 0.0) -> Experiment:
    """Sorts the design's rows with their readings, and cuts its time into segments."""
    t0 = design.t0
    signals = design.signals
    order = np.argsort(design.times, kind="stable")
    times = design.times[order]
    weights = design.weights[order]
    readings = np.where(design.weights > 0, readings, 0.0)[order]
    switches = np.concatenate([np.empty(0), *(signal.switches() for signal in signals)])
    switches = switches[(switches > t0) & (switches < times[-1])]
    grid = distinct_times(np.concatenate([[t0], times, switches]))

    def place(t: Array) -> Indices:
        return np.searchsorted(grid, t, side="right") - 1

    edges = np.unique(np.concatenate([[0, len(grid) - 1], place(switches)]))
    starts = grid[edges[:-1]]
    middles = (starts + grid[edges[1:]]) / 2
    levels = np.zeros((len(starts), len(signals)))
    slopes = np.zeros_like(levels)
    inputs = np.zeros((len(grid), len(signals)))
    for k, signal in enumerate(signals):
        if isinstance(signal, Impulses):
            due = (signal.times >= t0) & (place(signal.times) < len(grid) - 1)
            levels[np.searchsorted(edges, place(signal.times[due])), k] = signal.values[due]
            continue
        # At a segment's start, rounding could put a time on the wrong side of the switch.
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
        impulses=tuple(k for k, signal in enumerate(signals) if isinstance(signal, Impulses)),
        begins=design.begins,
    )


def inputs_at(experiment: Experiment, times: Array) -> Array:
    """The inputs at any times, with a row for each. Those that carry events are always 0."""
    starts = experiment.times[experiment.edges[:-1]]
    segment = np.searchsorted(starts, times, side="right") - 1
    elapsed = (times - starts[segment])[:, None]
    inputs: Array = experiment.levels[segment] + experiment.slopes[segment] * elapsed
    inputs[:, list(experiment.impulses)] = 0
    return inputs


def resampled(experiment: Experiment, count: int, *, times_too: bool = False) -> Experiment:
    """The same start and inputs, with empty rows at `count` even times and at each switch.

    With `times_too`, it has rows at all of its own times as well. No row is before its `start`.
    """
    old = experiment.times
    kept = old if times_too else old[experiment.edges]
    times = np.union1d(np.linspace(experiment.start, old[-1], count), kept)
    rows = np.flatnonzero(times >= experiment.start)
    inputs = inputs_at(experiment, times)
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
    """How to make data like a problem's own.

    Attributes:
        designs: The design of each experiment.
        count: How many of the times to draw at random, or None for all of them.
        noise: Each column's standard deviation, or None for that of the real data.
        relative_noise: For each column, the share of its value that is added in quadrature.
        seed: The seed of the random numbers.
        grid: The settings that the robustness study varies, each with its values.
        replaces_data: Whether the problem has no data file, so that its data are simulated.
        refusal: The reason, if these times cannot be simulated with the data that were read.
    """

    designs: tuple[Design, ...]
    count: int | None
    noise: Array | None
    relative_noise: Array
    seed: int
    grid: tuple[tuple[str, tuple[float, ...]], ...]
    replaces_data: bool
    refusal: str = ""
