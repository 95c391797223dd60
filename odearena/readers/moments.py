"""Rows that share a time happen in their order, each a moment after the one that it depends on.

A solver gives one state and one set of inputs for each time. So a reading that follows a dose, or
that has an input of its own, needs a time of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices, Mask

_OF_THE_RECORD = 1e-12  # a moment's share of it, which is far below any solver's error
_ROUNDINGS = 64  # of the time, at least, so that every solver can take the step


class Happening(NamedTuple):
    """An event of a dosing table."""

    rows: Mask
    adds: bool  # an amount that does not depend on the state, so that its order does not matter
    is_seen: bool  # it changes at once what a reading sees


def moment(times: Array) -> float:
    return max(_OF_THE_RECORD * (np.ptp(times) or 1), _ROUNDINGS * np.spacing(np.abs(times).max()))


def moments(
    times: Array,
    is_reading: Mask,
    inputs: Sequence[Array],
    events: Sequence[Happening],
) -> Indices:
    """For each row, how many moments after its time it happens. Most often that is 0.

    Within one moment the readings come first, and then the events in the problem's order.
    """
    counts = np.zeros(len(times), np.intp)
    if not inputs and not events:
        return counts
    order = np.argsort(times, kind="stable")
    tied = np.flatnonzero(np.diff(times[order]) == 0)
    for run in np.split(tied, np.flatnonzero(np.diff(tied) > 1) + 1) if len(tied) else ():
        count = 0
        held: dict[int, float] = {}
        happened: list[int] = []
        for row in order[run[0] : run[-1] + 2]:
            given = {k: each[row] for k, each in enumerate(inputs) if not np.isnan(each[row])}
            due = [k for k, each in enumerate(events) if each.rows[row]]
            has_new_input = any(held.get(k, value) != value for k, value in given.items())
            sees_an_event = is_reading[row] and any(events[k].is_seen for k in happened)
            is_out_of_turn = any(
                first >= then and not (events[first].adds and events[then].adds)
                for first in happened
                for then in due
            )
            if has_new_input or sees_an_event or is_out_of_turn:
                count += 1
                happened = []
            held |= given
            happened += due
            counts[row] = count
    return counts
