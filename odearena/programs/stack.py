"""Several experiments in one layout, so that a library can solve them in one call.

Padding never makes an empty step. An experiment with too few segments has one cut in two, and
one with too few times gets more in its longest gap. Its solution stays the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from odearena.model.arrays import Array, Indices, slice_of
from odearena.model.experiment import Experiment, distinct_times

ONE_STATE = "one batched state"

_MOST_SHARED = 2  # times the longest experiment's times, for all of theirs together


@dataclass(frozen=True, eq=False)
class Stack(Experiment):
    """B experiments that share their `rows` and `edges`. The members are the arrays' second axis.

    `readings`, `weights`, `inputs`, `levels` and `slopes` have that axis. So has `times`, unless
    the stack `is_aligned`. A row that a member lacks is a gap. If some parameters are each member's
    own, `places` is (B, P), and so are a solver's p and its gradient.

    Attributes:
        origins: For each row and member, (R, B), the row in the member's own data, or −1.
    """

    origins: Any = None

    @property
    def size(self) -> int:
        """The number of members."""
        return int(self.readings.shape[1])

    @property
    def is_aligned(self) -> bool:
        """Whether the members have the same times, so that one batched state can take them all."""
        return self.times.ndim == 1

    @property
    def by_member(self) -> dict[str, Any]:
        """The arrays that have the members on their second axis, by their names."""
        names = ["readings", "weights", "inputs", "levels", "slopes", "origins"]
        if not self.is_aligned:
            names.append("times")
        return {name: getattr(self, name) for name in names}

    def among(self, slopes: Array, count: int) -> Array:
        """Turns a gradient by the stack's p into one by all `count` of the problem's parameters."""
        if self.places is None:
            return slopes
        whole = np.zeros((*slopes.shape[:-2], count))
        np.add.at(whole.T, self.places.T, slopes.T)
        return whole

    def take(self, members: Any) -> Self:
        """Gives a stack of those members. Its arrays may be of any library, or traced."""
        chosen = {name: array[:, members] for name, array in self.by_member.items()}
        return replace(self, **chosen, places=None if self.places is None else self.places[members])

    def member(self, number: int) -> Experiment:
        """Gives one member as an experiment, in the stack's layout."""
        fields = vars(self.take(number)).copy()
        del fields["origins"]
        return Experiment(**fields)

    def at_rows(self, states: Any) -> tuple[Any, Any, Any]:
        """Gives t, y and u at each row, from the states at all times, (T, B, N)."""
        picked = as_slice(self.rows)
        times = self.times[picked]
        return times[:, None] if self.is_aligned else times, states[picked], self.inputs[picked]


def as_slice(rows: Indices) -> Any:
    """Gives a slice for rows that rise evenly, since it spares a gather and a scatter."""
    return slice_of(rows) or rows


def stacked(experiments: Sequence[Experiment]) -> Stack:
    """Lays the experiments out on the same times if they nearly have them, and else pads them."""
    first = experiments[0]
    times = common_times(experiments)
    if times is None:
        grids, edges = _padded_times(experiments)
    else:
        grids = [times] * len(experiments)
        edges = np.searchsorted(times, first.times[first.edges])
    pairs = list(zip(experiments, grids, strict=True))
    rows_on_grid = [np.searchsorted(grid, each.times)[each.rows] for each, grid in pairs]

    # Each time gets as many rows as the member with the most replicates there has.
    counts = np.max([np.bincount(rows, minlength=edges[-1] + 1) for rows in rows_on_grid], axis=0)
    first_rows = counts.cumsum() - counts
    shape = (counts.sum(), len(experiments))
    origins = np.full(shape, -1)
    readings, weights = np.zeros((2, *shape, first.readings.shape[1]))
    for member, (experiment, rows) in enumerate(zip(experiments, rows_on_grid, strict=True)):
        numbers = np.arange(len(rows))
        replicate = numbers - np.searchsorted(rows, rows)
        at = first_rows[rows] + replicate
        origins[at, member] = numbers
        readings[at, member] = experiment.readings
        weights[at, member] = experiment.weights

    tables = [_inputs(experiment, grid, edges) for experiment, grid in pairs]
    inputs, levels, slopes = (np.stack(table, axis=1) for table in zip(*tables, strict=True))
    places = [each.places for each in experiments if each.places is not None]
    return Stack(
        times=np.column_stack(grids) if times is None else times,
        rows=np.repeat(np.arange(len(counts)), counts),
        readings=readings,
        weights=weights,
        inputs=inputs,
        edges=edges,
        levels=levels,
        slopes=slopes,
        places=np.array(places) if places else None,
        impulses=first.impulses,
        origins=origins,
    )


def common_times(experiments: Sequence[Experiment]) -> Array | None:
    """Gives all their times, if they switch together and that adds few times to any of them."""
    if len({each.times[each.edges].tobytes() for each in experiments}) > 1:
        return None
    times = np.unique(np.concatenate([each.times for each in experiments]))
    most = _MOST_SHARED * max(len(each.times) for each in experiments)
    has_room = len(distinct_times(times)) == len(times)  # for a step between any two
    return times if len(times) <= most and has_room else None


def _padded_times(experiments: Sequence[Experiment]) -> tuple[list[Array], Indices]:
    """Gives each experiment's times after padding, and the edges that they then all have."""
    count = max(len(each.levels) for each in experiments)
    cut = [_cut([segment.times for segment in each.segments], count) for each in experiments]
    lengths = np.max([[len(times) for times in segments] for segments in cut], axis=0)
    grids = []
    for segments in cut:
        later = [_filled(times, n)[1:] for times, n in zip(segments, lengths, strict=True)]
        grids.append(np.concatenate([segments[0][:1], *later]))
    return grids, np.append(0, np.cumsum(lengths - 1))


def _cut(segments: list[Array], count: int) -> list[Array]:
    """Gives `count` segments, by cutting the one with the most times evenly."""
    missing = count - len(segments)
    if not missing:
        return segments
    k = max(range(len(segments)), key=lambda k: (len(segments[k]), np.ptp(segments[k])))
    times = _filled(segments[k], missing + 2)
    ends = np.linspace(0, len(times) - 1, missing + 2).round().astype(int)
    return [*segments[:k], *(times[a : b + 1] for a, b in pairwise(ends)), *segments[k + 1 :]]


def _filled(times: Array, count: int) -> Array:
    """Gives at least `count` times, by adding some in the longest gap."""
    if len(times) >= count:
        return times
    k = int(np.diff(times).argmax())
    inside = np.linspace(times[k], times[k + 1], count - len(times) + 2)[1:-1]
    return np.insert(times, k + 1, inside)


def _inputs(experiment: Experiment, times: Array, edges: Indices) -> tuple[Array, Array, Array]:
    """Gives its inputs, levels and slopes in the new layout. A cut in a segment is no event."""
    starts = experiment.times[experiment.edges[:-1]]
    segment = np.searchsorted(starts, times, side="right") - 1
    elapsed = times - starts[segment]
    slopes = experiment.slopes[segment]
    values = experiment.levels[segment] + slopes * elapsed[:, None]
    values[np.ix_(elapsed > 0, np.array(experiment.impulses, dtype=np.intp))] = 0
    levels = values[edges[:-1]]
    values[np.searchsorted(times, experiment.times)] = experiment.inputs
    return values, levels, slopes[edges[:-1]]
