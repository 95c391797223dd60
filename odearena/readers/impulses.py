"""When each event happens in one experiment, and with what amounts."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, Mask
from odearena.model.experiment import Impulses, Signal
from odearena.readers import doses
from odearena.readers.events import Jump
from odearena.readers.occasion import Occasion
from odearena.readers.recording import Constants
from odearena.readers.section import Section
from odearena.readers.simulate_section import read_numbers


class Schedule(NamedTuple):
    """One event's occurrences, in any order."""

    times: Array
    amounts: Array
    ends: Array  # later than the times where the amount is infused
    is_further: Mask  # ADDL gives it
    may_add: Mask  # to another at its time

    def boluses(self, entry: Section, where: str) -> Impulses:
        """Gives the boluses in the order of their times, and adds up those at one time."""
        order = np.argsort(self.times, kind="stable")
        order = order[(self.ends == self.times)[order]]
        times = self.times[order]
        may_add = self.may_add[order]
        is_again = np.diff(times, prepend=-np.inf) <= 4 * np.spacing(np.abs(times))
        if (twice := times[is_again & ~(may_add & np.roll(may_add, 1))]).size:
            advice = "give it once, or split the experiments with [data] group"
            raise entry.error(None, f"it happens twice at time {twice[0]:g}{where}; {advice}")
        sums = np.bincount(np.cumsum(~is_again) - 1, self.amounts[order])
        return Impulses(times[~is_again], sums.astype(float))

    def flow(self, t0: float) -> Signal:
        """The sum of the rates of the infusions that run at each time."""
        runs = self.ends > self.times
        starts = self.times[runs]
        ends = self.ends[runs]
        rates = self.amounts[runs] / (ends - starts)
        times = np.concatenate([[starts.min(initial=t0)], starts, ends])
        order = np.argsort(times, kind="stable")
        total = np.concatenate([[0], rates, -rates])[order].cumsum()
        running = np.repeat([0, 1, -1], [1, len(starts), len(ends)])[order].cumsum()
        # Rounding would leave a trickle after the last one has ended.
        return Signal(times[order], np.where(running > 0, total, 0.0), linear=False)


def listed(entry: Section, constants: Constants, occasion: Occasion | None) -> Schedule:
    """The schedule of an event that has `at`."""
    times = np.array(read_numbers(entry, "at", constants))
    amounts = entry.numbers("value") if "value" in entry else np.array(1.0)
    if amounts.shape not in ((), times.shape):
        raise entry.error("value", f"should be one number, or {len(times)} as `at` has")
    if occasion and (occasion.placed != occasion.recording.times).any():
        times = occasion.after_the_rows(times)
    never = np.zeros(len(times), bool)
    return Schedule(times, np.broadcast_to(amounts, times.shape), times, never, never)


def from_column(jump: Jump, occasion: Occasion, end: float) -> Schedule:
    """The schedule of an event that has a `column`, at least as far as the end."""
    recording = occasion.recording
    amounts = recording.columns[jump.column]
    rows = np.flatnonzero(~np.isnan(amounts))
    given = doses.expanded(recording, rows, end)
    # Only a dosing table's own dose rows have a place among the rows of their time.
    is_apart = ~occasion.is_reading[given.rows] & recording.is_dosing
    is_placed = is_apart & ~given.is_further
    times = np.where(is_placed, occasion.placed[given.rows], occasion.after_the_rows(given.times))
    ends = occasion.after_the_rows(given.times + given.durations)
    if recording.is_dosing:
        # Two doses at one time, in rows that are out of order, are more likely of two subjects.
        is_again = ~np.isnan(amounts)
        is_again[rows[np.unique(recording.times[rows], return_index=True)[1]]] = False
        occasion.require_order(np.ones(len(amounts), bool), is_again)
    return Schedule(
        times=times,
        amounts=amounts[given.rows],
        ends=np.where(given.durations > 0, ends, times),
        is_further=given.is_further,
        may_add=(is_apart | given.is_further) & (recording.is_dosing and jump.adds),
    )


def require_no_dose_twice(jumps: Sequence[Jump], schedules: Sequence[Schedule], where: str) -> None:
    """A problem may list by hand the very doses that ADDL gives."""
    pairs = list(zip(jumps, schedules, strict=True))
    for (jump, own), (other, others) in product(pairs, pairs):
        if "at" not in jump.entry or jump.values.keys().isdisjoint(other.values):
            continue
        further = others.times[others.is_further]
        if both := [t for t in own.times if np.isclose(further, t, 1e-12, 0).any()]:
            advice = 'remove this time, or set [data] ignore = ["ADDL"]'
            raise jump.entry.error("at", f"ADDL gives a dose at {both[0]:g}{where} too; {advice}")
