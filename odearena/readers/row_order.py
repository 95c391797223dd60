"""Tells rows that are merely out of order from a clock that steps back."""

from itertools import pairwise

import numpy as np

from odearena.model.arrays import Array

_SHORTEST_RUN = 3  # steps forward for each step back; shuffled rows have one


def clock_step(times: Array, values: Array, *, is_dated: bool) -> int | None:
    """The first row at which a running clock steps back, or None if the rows can be sorted.

    `values` has the readings, with a row for each time and no gap.
    """
    steps = np.diff(times)
    if (steps < 0).sum() > (steps > 0).sum():  # the newest row comes first
        row = clock_step(times[::-1], values[::-1], is_dated=is_dated)
        return None if row is None else len(times) - row
    backs = (np.flatnonzero(steps < 0) + 1).tolist()
    forward = steps[steps > 0]
    is_regular = len(forward) >= _SHORTEST_RUN and np.ptp(forward) <= 0.1 * forward.min()
    if len(forward) < _SHORTEST_RUN * (len(backs) + 1) and not is_regular:
        return None
    scaled = values / np.maximum(np.ptp(values, axis=0), 1e-300)
    for (start, row), (_, end) in pairwise(pairwise([0, *backs, len(times)])):
        goes_back = _readings_go_back(times[start : row + 1], scaled[start : row + 1])
        if row == 1:  # one row shows no trend, so it is set against those below it
            goes_back = _readings_go_back(-times[:end][::-1], scaled[:end][::-1])
        if goes_back is None:
            repeats = not is_dated and _share_times(times[start:row], times[row:end])
            goes_back = repeats or _is_displaced(times, row)
        if not goes_back:
            return int(row)
    return None


def _readings_go_back(times: Array, values: Array) -> bool | None:
    """Whether the last reading is like those of its time, or else carries on from the row above.

    It is None if they do not show which. The values are in units of their range.
    """
    earlier = [np.interp(times[-1], times[:-1], column) for column in values[:-1].T]
    from_its_time = np.abs(values[-1] - earlier).max()
    *before, from_above = np.abs(np.diff(values[-5:], axis=0)).max(axis=1)
    if from_its_time > max(0.25, 2 * from_above):
        return False
    if from_above > max(4 * from_its_time, 2 * max(before, default=0)):
        return True
    return None


def _share_times(first: Array, second: Array) -> bool:
    """Whether two runs start together and have mostly the same times, as replicates do."""
    shared = np.intersect1d(first, second)
    is_from_the_start = second[0] <= first[: 2 + len(first) // 10].max()
    return bool(is_from_the_start and 2 * len(shared) > min(len(set(first)), len(set(second))))


def _is_displaced(times: Array, row: int) -> bool:
    """Whether the clock runs on without this row or the one above it, and keeps its start."""
    above = times[row - 2] if row > 1 else times[0] - 2 * np.diff(times).max()
    below = times[row + 1] if row + 1 < len(times) else -np.inf
    return bool(above < times[row] or times[0] <= times[row] < times[row - 1] < below)
