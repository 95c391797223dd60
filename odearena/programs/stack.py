"""Several experiments in one layout, so that a library can solve them in one call.

Padding never makes an empty step. An experiment with too few segments has one cut in two, and
one with too few times gets more in its longest gap. Its solution stays the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from odearena.model.arrays import Array, Indices, slice_of
from odearena.model.experiment import Experiment

ONE_STATE = "one batched state"

MOST_PADDING = 4  # times an experiment's own times, or its own segments
_MOST_SHARED = 2  # times the longest experiment's times, for all of theirs together
_LARGE, _MOST_LARGE = 16, 6  # members of a group, and such groups, since each is compiled


@dataclass(frozen=True, eq=False)
class Stack(Experiment):
    """B experiments that share their `rows` and `edges`. A row that one of them lacks is a gap.

    `readings`, `weights`, `inputs`, `levels` and `slopes` have a second axis, for the members.
    So has `times`, unless the stack `is_aligned`. If some parameters are each member's own,
    `places` is (B, P), and so are a solver's p and its gradient.
    """

    origins: Any = None  # (R, B) the row in the member's own data, or −1

    @property
    def size(self) -> int:
        return int(self.readings.shape[1])

    @property
    def is_aligned(self) -> bool:
        """The members have the same times, so one batched state can take them all."""
        return self.times.ndim == 1

    @property
    def by_member(self) -> dict[str, Any]:
        """The arrays that have the members on their second axis."""
        names = ["readings", "weights", "inputs", "levels", "slopes", "origins"]
        return {name: getattr(self, name) for name in names + ["times"] * (not self.is_aligned)}

    def among(self, slopes: Array, count: int) -> Array:
        """A gradient by the stack's p, as one by all `count` of the problem's parameters."""
        if self.places is None:
            return slopes
        whole = np.zeros((*slopes.shape[:-2], count))
        np.add.at(whole.T, self.places.T, slopes.T)
        return whole

    def take(self, members: Any) -> "Stack":
        """A stack of those members. Its arrays may be of any library that indexes as NumPy does."""
        chosen = {name: array[:, members] for name, array in self.by_member.items()}
        return replace(self, **chosen, places=None if self.places is None else self.places[members])

    def member(self, number: int) -> Experiment:
        own = vars(self.take(number)).copy()
        del own["origins"]
        return Experiment(**own)

    def at_rows(self, states: Any) -> tuple[Any, Any, Any]:
        """From the states, (T, B, N), to t, y and u at each row."""
        picked = as_slice(self.rows)
        times = self.times[picked]
        return times[:, None] if self.is_aligned else times, states[picked], self.inputs[picked]


def as_slice(rows: Indices) -> Any:
    """If one will do, since it spares a gather, and a scatter on the way back."""
    return slice_of(rows) or rows


def aligned_groups(experiments: Sequence[Experiment]) -> Iterator[list[int]]:
    """Those that start, switch and end together, and are read at much the same times."""
    for group in _grouped([each.times[each.edges].tobytes() for each in experiments]):
        if _common_times([experiments[k] for k in group]) is not None:
            yield group
        else:
            alike = _grouped([experiments[k].times.tobytes() for k in group])
            yield from ([group[k] for k in each] for each in alike)


def large_groups(experiments: Sequence[Experiment]) -> Iterator[list[int]]:
    """The aligned ones that are worth a solve of their own, beside a stack of the rest."""
    least = max(_LARGE, len(experiments) / _MOST_LARGE)
    return (group for group in aligned_groups(experiments) if len(group) >= least)


def padded_groups(experiments: Sequence[Experiment]) -> Iterator[list[int]]:
    """Those whose numbers of times and of segments are near enough to be padded to one."""
    left = np.arange(len(experiments))
    sizes = np.array([(len(each.times), len(each.levels)) for each in experiments])
    while len(left):
        shares = sizes[left] / sizes[left[sizes[left].sum(axis=1).argmax()]]
        is_near = (np.maximum(shares, 1 / shares) <= MOST_PADDING).all(axis=1)
        yield left[is_near].tolist()
        left = left[~is_near]


def stacked(experiments: Sequence[Experiment]) -> Stack:
    if (times := _common_times(experiments)) is not None:
        edges = np.searchsorted(times, experiments[0].times[experiments[0].edges])
        grids = [times] * len(experiments)
    else:
        grids, edges = _padded_times(experiments)
    own_rows = [
        np.searchsorted(grid, each.times)[each.rows]
        for each, grid in zip(experiments, grids, strict=True)
    ]
    # As many rows at each time as the member with the most replicates there has.
    counts = np.max([np.bincount(rows, minlength=edges[-1] + 1) for rows in own_rows], axis=0)
    shape = (counts.sum(), len(experiments))
    origins = np.full(shape, -1)
    readings, weights = np.zeros((2, *shape, experiments[0].readings.shape[1]))
    for b, (each, rows) in enumerate(zip(experiments, own_rows, strict=True)):
        numbers = np.arange(len(rows))
        at = (counts.cumsum() - counts)[rows] + numbers - np.searchsorted(rows, rows)
        origins[at, b], readings[at, b], weights[at, b] = numbers, each.readings, each.weights
    tables = [_inputs(each, grid, edges) for each, grid in zip(experiments, grids, strict=True)]
    inputs, levels, slopes = (np.stack(each, axis=1) for each in zip(*tables, strict=True))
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
        impulses=experiments[0].impulses,
        origins=origins,
    )


def _grouped(keys: Sequence[bytes]) -> list[list[int]]:
    groups: dict[bytes, list[int]] = {}
    for number, key in enumerate(keys):
        groups.setdefault(key, []).append(number)
    return list(groups.values())


def _common_times(experiments: Sequence[Experiment]) -> Array | None:
    if len({each.times[each.edges].tobytes() for each in experiments}) > 1:
        return None
    times = np.unique(np.concatenate([each.times for each in experiments]))
    most = _MOST_SHARED * max(len(each.times) for each in experiments)
    has_room = np.diff(times) > 4 * np.spacing(np.abs(times[1:]))  # for a step between two
    return times if len(times) <= most and has_room.all() else None


def _padded_times(experiments: Sequence[Experiment]) -> tuple[list[Array], Indices]:
    """Each experiment's times, and the edges that they all have."""
    count = max(len(each.levels) for each in experiments)
    cut = [_cut([segment.times for segment in each.segments], count) for each in experiments]
    lengths = np.max([[len(times) for times in own] for own in cut], axis=0)
    grids = [
        np.concatenate(
            [own[0][:1], *(_filled(*each)[1:] for each in zip(own, lengths, strict=True))]
        )
        for own in cut
    ]
    return grids, np.append(0, np.cumsum(lengths - 1))


def _cut(segments: list[Array], count: int) -> list[Array]:
    """The one with the most times is cut evenly, into as many as are missing."""
    if not (missing := count - len(segments)):
        return segments
    k = max(range(len(segments)), key=lambda k: (len(segments[k]), np.ptp(segments[k])))
    times = _filled(segments[k], missing + 2)
    ends = np.linspace(0, len(times) - 1, missing + 2).round().astype(int)
    return [*segments[:k], *(times[a : b + 1] for a, b in pairwise(ends)), *segments[k + 1 :]]


def _filled(times: Array, count: int) -> Array:
    if len(times) >= count:
        return times
    k = int(np.diff(times).argmax())
    inside = np.linspace(times[k], times[k + 1], count - len(times) + 2)[1:-1]
    return np.insert(times, k + 1, inside)


def _inputs(experiment: Experiment, times: Array, edges: Indices) -> tuple[Array, Array, Array]:
    """Its inputs, levels and slopes in the new layout. Where a segment is cut, no event happens."""
    starts = experiment.times[experiment.edges[:-1]]
    segment = np.searchsorted(starts, times, side="right") - 1
    elapsed, slopes = times - starts[segment], experiment.slopes[segment]
    values = experiment.levels[segment] + slopes * elapsed[:, None]
    values[np.ix_(elapsed > 0, np.array(experiment.impulses, dtype=np.intp))] = 0
    levels = values[edges[:-1]]
    values[np.searchsorted(times, experiment.times)] = experiment.inputs
    return values, levels, slopes[edges[:-1]]
