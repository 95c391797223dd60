"""One experiment's rows from its start or from a reset, in the order in which they happen."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from odearena.base.errors import InputError
from odearena.model.arrays import Array, Mask
from odearena.readers.doses import is_dose
from odearena.readers.moments import moment
from odearena.readers.recording import Recording
from odearena.readers.row_order import clock_step
from odearena.readers.table.steps import Kind

SORT = "[data] sort = true takes the rows as they are"


@dataclass
class Occasion:
    subject: str  # the experiment's name in the problem file
    name: str
    recording: Recording
    may_sort: bool
    is_first: bool = True  # and so starts at the problem's t0
    observed: tuple[str, ...] = ()  # the columns of readings
    placed: Array = field(init=False)  # each row's time, or a few moments later

    def __post_init__(self) -> None:
        self.placed = self.recording.times

    @cached_property
    def is_reading(self) -> Mask:
        if not self.observed:  # a table of inputs, which asks for the model at its other rows
            return ~is_dose(self.recording)
        values = [self.recording.columns[name] for name in self.observed]
        return np.asarray(~np.isnan(values).all(axis=0))

    @cached_property
    def _instants(self) -> tuple[Array, Array]:
        """The distinct times, and the last moment of each."""
        times, which = np.unique(self.recording.times, return_inverse=True)
        last = times.copy()
        np.maximum.at(last, which, self.placed)
        return times, last

    def after_the_rows(self, times: Array) -> Array:
        """The times, each moved to the last moment of the rows that have it but for rounding."""
        instants, last = self._instants
        margin = moment(instants)
        nearest = np.minimum(np.searchsorted(instants, times - margin), len(instants) - 1)
        return np.where(np.abs(instants[nearest] - times) <= margin, last[nearest], times)

    def require_order(self, rows: Mask, tied: Mask) -> None:
        """The order of rows at one time means something only if all those `rows` are in order."""
        if not self.may_sort and (np.diff(self.recording.times[rows]) < 0).any():
            advice = "set [data] group"
            if self.recording.is_dosing:
                advice += ", or start each further one with an EVID of 3 or 4"
            self.recording.refuse(
                tied,
                None,
                "it matters which row comes first at this time, but the rows are not in the order "
                f"of their times. If they are of several experiments, {advice}; {SORT}",
            )


def require_running_clock(recording: Recording, columns: Iterable[str]) -> int | None:
    """Refuses a clock that steps back. Gives the first line that is only out of order, if any."""
    by_rows: dict[bytes, list[Array]] = {}
    for values in map(recording.columns.__getitem__, columns):
        by_rows.setdefault(np.isnan(values).tobytes(), []).append(values)
    is_dated = recording.origin is not None and recording.origin.kind is not Kind.UNDATED
    disordered = []
    for alike in by_rows.values():
        rows = np.flatnonzero(~np.isnan(alike[0]))
        times = recording.times[rows]
        steps = np.diff(times)
        if not ((steps < 0).any() and (steps > 0).any()):
            continue
        row = clock_step(times, np.column_stack(alike)[rows], is_dated=is_dated)
        if row is not None:
            advice = (
                "time_zone for summer time" if is_dated else "wrap for a counter that overflows"
            )
            raise InputError(
                f"{recording.name}, line {recording.lines[rows[row]]}: the clock steps back. Set "
                f"[data] group for several experiments, or {advice}. If the times are right, {SORT}"
            )
        disordered.append(int(recording.lines[rows[1 + np.argmax(steps < 0)]]))
    return min(disordered, default=None)


def require_no_stray_start(recording: Recording, columns: Collection[str]) -> None:
    """A line that was cut off within its time has no values, and must not become the start."""
    has_values = np.any([~np.isnan(recording.columns[name]) for name in columns], axis=0)
    has_values |= recording.no_reading
    times = recording.times[has_values]
    if len(times) > 1 and (np.diff(times) >= 0).all():
        is_late = np.arange(len(has_values)) > has_values.argmax()
        start = recording.times[~is_late].min()
        recording.refuse(
            is_late & (recording.times < start),
            None,
            "holds no value, and its time would move the start; remove it if it was cut off, or "
            "else set t0",
        )
