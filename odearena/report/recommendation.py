"""The one backend to adopt: the library that is soonest done with the user's work, from cold."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from odearena.report.evidence import Row
from odearena.report.ranking import fastest_first, ratio
from odearena.stats.ratios import Ratio, Timing, introduce

# The work of a long training, of a sampler, or of a thousand fits. With much less, the choice of a
# library is a matter of seconds, unless each call is so slow that compiling counts for nothing.
DEFAULT_CALLS = 100_000
CALLS_IN_A_FIT = 100
TOTAL = "total_s"  # the time for all the calls, with compiling
# A first call is one noisy observation. Up to this share of a total, its noise may be left out.
_SMALL_SHARE = 0.25
# Only backends within this factor of the best can change the answer.
_CONTENDING = 2.0
# A first call is shorter than another only by more than this factor and these seconds.
_CLEARLY_SOONER = 1.5
_NOTICEABLE_S = 0.05


class Turn(NamedTuple):
    """A number of calls at which another backend takes the lead."""

    row: Row
    calls: int


class Recommendation:
    """Ranks rows, one for each backend, by their time for `calls` calls.

    `colds` has each backend's row with a cold first call, which in a sweep is another row.

    Attributes:
        rows: The rows with `TOTAL` and `building_s`, the soonest done first.
        rests_on_first_calls: Compiling is so large a share that only cold processes can settle it.
    """

    def __init__(self, rows: Sequence[Row], colds: Mapping[str, Row], calls: int) -> None:
        self.calls = calls
        self._colds = colds
        rows = [with_total(row, colds, calls) for row in rows]
        best = min((row[TOTAL] for row in rows), default=0)
        contenders = [row for row in rows if row[TOTAL] <= _CONTENDING * best]
        shares = (row["building_s"] / row[TOTAL] for row in contenders)
        self.rests_on_first_calls = max(shares, default=0) > _SMALL_SHARE
        rows = [row | {"timings": row["timings"] | {TOTAL: self._timing(row)}} for row in rows]
        introduce(row["timings"][TOTAL] for row in rows)
        self.rows = fastest_first(rows, TOTAL)

    def _timing(self, row: Row) -> Timing:
        """Each set of processes is one observation, as it is for a warm time."""
        warm = row["timings"]["median_s"]
        building_s = row["building_s"]
        by_process = [building_s + self.calls * seconds for seconds in warm.by_process]
        cold = self._colds.get(row["backend"])
        if not self.rests_on_first_calls or not cold:
            samples = {
                occasion: [building_s + self.calls * seconds for seconds in rounds]
                for occasion, rounds in warm.samples.items()
            }
            return Timing(row[TOTAL], by_process, samples, warm.one_sample)
        building_in = {
            outcome.details.get("set"): max(outcome.first_call_s - cold["median_s"], 0)
            for outcome in cold["outcomes"]
            if outcome.first_call_s
        }
        samples = {
            (name, stage): [building_in[name] + self.calls * median(rounds)]
            for (name, stage), rounds in warm.samples.items()
            if name in building_in
        }
        return Timing(row[TOTAL], by_process, samples, cold["timings"]["first_call_s"].one_sample)

    @property
    def choice(self) -> Row | None:
        return self.rows[0] if self.rows else None

    @property
    def equal(self) -> list[Row]:
        """The others that are shown to be within a tenth of the choice."""
        return [row for row in self._close if self.lead_over(row).is_equal]

    @property
    def open(self) -> list[Row]:
        """The others that are neither equal to the choice nor slower."""
        return [row for row in self._close if not self.lead_over(row).is_equal]

    @property
    def next_best(self) -> Row | None:
        """The first of the others that is slower beyond the noise."""
        return next((row for row in self.rows[1:] if self.lead_over(row).is_slower), None)

    @property
    def _close(self) -> list[Row]:
        others = self.rows[1:]
        return [row for row in others if not self.lead_over(row).is_slower]

    def lead_over(self, other: Row) -> Ratio:
        """The other's time over that of the choice."""
        return ratio(other, self.rows[0], TOTAL)

    @property
    def for_fewer(self) -> Turn | None:
        """The backend that leads below some number of calls, since it compiles less."""
        choice = self.rows[0]
        turns = [
            Turn(row, calls_to_overtake(choice, row))
            for row in self.rows[1:]
            if starts_sooner(row, choice) and row["median_s"] > choice["median_s"]
        ]
        turns = [turn for turn in turns if 1 < turn.calls <= self.calls]
        return max(turns, key=lambda turn: turn.calls, default=None)

    @property
    def for_more(self) -> Turn | None:
        """The backend that leads from some number of calls on, since its warm calls are faster."""
        choice = self.rows[0]
        turns = [
            Turn(row, calls_to_overtake(row, choice))
            for row in self.rows[1:]
            if ratio(choice, row).is_slower and row["median_s"] < choice["median_s"]
        ]
        turns = [turn for turn in turns if turn.calls >= self.calls]
        return min(turns, key=lambda turn: turn.calls, default=None)


def with_total(row: Row, colds: Mapping[str, Row], calls: int) -> Row:
    """The row with `building_s`, which includes compiling, and with its time for those calls."""
    cold = colds.get(row["backend"])
    building_s = max(cold["first_call_s"] - cold["median_s"], 0) if cold else 0.0
    return row | {"building_s": building_s, TOTAL: building_s + calls * row["median_s"]}


def starts_sooner(row: Row, other: Row) -> bool:
    """Whether the first of two rows with totals is clearly quicker to build and compile."""
    own = row["building_s"]
    return bool(other["building_s"] > max(_CLEARLY_SOONER * own, own + _NOTICEABLE_S))


def calls_to_overtake(faster: Row, slower: Row) -> int:
    """The number of calls, to two digits, in which faster warm calls make up for compiling."""
    lag = max(faster["building_s"] - slower["building_s"], 0)
    calls = math.ceil(lag / (slower["median_s"] - faster["median_s"]))
    return int(float(f"{calls:.2g}"))
