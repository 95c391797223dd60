"""One row's time over another's, as a report gives it. docs/method.md describes the method."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from odearena.stats.noise import (
    FEWEST_PAIRS,
    IN_ONE_GO,
    IN_TURNS,
    PRIOR_WEIGHT,
    WIDE_LEVEL,
    LogTimes,
    Pair,
    RatioEstimate,
    paired,
    unpaired,
    unpaired_error,
)

LEVEL = 0.95  # of the interval of rows that took turns
EQUAL_WITHIN = 0.1
_BEYOND_ONE_PROCESS = 1.5  # a ratio that no single odd process accounts for
_MOST_FORESEEN = 100  # sets of processes


class Ratio(NamedTuple):
    """One time over another, with its interval."""

    log: float
    margin: float  # half the width of the logarithm's interval
    sets: int  # the number of sets of processes that measured both; 0 if they took no turns
    deviation: float = IN_TURNS  # the standard deviation of the logarithm between sets

    @property
    def values(self) -> tuple[float, float, float]:
        """The ratio, and the lower and upper ends of its interval."""
        ratio = math.exp(self.log)
        factor = math.exp(self.margin)
        return ratio, ratio / factor, ratio * factor

    @property
    def inverse(self) -> "Ratio":
        return self._replace(log=-self.log)

    @property
    def is_equal(self) -> bool:
        """Whether the whole interval lies within EQUAL_WITHIN of 1."""
        return abs(self.log) + self.margin <= math.log1p(EQUAL_WITHIN)

    @property
    def is_slower(self) -> bool:
        """Whether the first time is longer beyond the noise, and by enough to matter."""
        least = self.margin
        if 0 < self.sets < FEWEST_PAIRS:
            least = max(least, math.log(_BEYOND_ONE_PROCESS))
        return self.log > least and not self.is_equal

    @property
    def is_resolved(self) -> bool:
        return self.is_equal or self.is_slower or self.inverse.is_slower

    def sets_needed(self) -> int | None:
        """The total number of sets that would resolve it if the ratio and its noise stayed.

        It is None if that would take more than _MOST_FORESEEN sets.
        """
        for sets in range(self.sets + 1, _MOST_FORESEEN + 1):
            error = self.deviation / math.sqrt(sets)
            estimate = RatioEstimate(self.log, error, PRIOR_WEIGHT + sets - 1)
            if Ratio(self.log, estimate.margin(LEVEL), sets).is_resolved:
                return sets
        return None


@dataclass(eq=False)
class Timing:
    """One time of one row, such as its warm time or its first call.

    Attributes:
        seconds: The time that the row shows.
        by_process: The same time in each of the row's processes.
        samples: Its timed rounds, under the name of each occasion on which it took turns.
        one_sample: The noise of a ratio of two such times, if each has only one sample.
        partners: The timings that share one of those occasions, in order. `introduce` sets them.
    """

    seconds: float
    by_process: Sequence[float]
    samples: Mapping[Hashable, Sequence[float]] = field(default_factory=dict)
    one_sample: float = IN_ONE_GO
    partners: dict["Timing", None] = field(default_factory=dict, repr=False)
    _estimates: dict["Timing", RatioEstimate] = field(default_factory=dict, repr=False)

    @cached_property
    def log_times(self) -> LogTimes:
        return LogTimes.of(self.by_process)

    def over(self, other: "Timing") -> Ratio:
        """This time over the other, from the best evidence that there is.

        That is the turns that the two took together, or else the turns that each took with a
        third. Without either, the ratio is unpaired and its interval is far wider.
        """
        if other is self:
            return Ratio(0.0, 0.0, len(self.samples))
        if other in self.partners:
            return _ratio_in_turns(self._paired_with(other), self._sets_with(other))
        common_partners = [partner for partner in self.partners if partner in other.partners]
        if common_partners:
            return self._over_by_way_of(common_partners, other)
        estimate = unpaired(other.log_times, self.log_times)
        return Ratio(estimate.mean, estimate.margin(WIDE_LEVEL), sets=0)

    def _over_by_way_of(self, common_partners: Sequence["Timing"], other: "Timing") -> Ratio:
        """Divides the two timings' ratios to the partner that took the most turns with both."""

        def sets_with_both(partner: Timing) -> int:
            return min(partner._sets_with(self), partner._sets_with(other))

        third = max(common_partners, key=sets_with_both)
        numerator = self._paired_with(third)
        denominator = other._paired_with(third)
        estimate = RatioEstimate(
            numerator.mean - denominator.mean,
            math.hypot(numerator.standard_error, denominator.standard_error),
            min(numerator.freedom, denominator.freedom),
        )
        return _ratio_in_turns(estimate, sets_with_both(third))

    def _sets_with(self, other: "Timing") -> int:
        return len(self.samples.keys() & other.samples.keys())

    def _paired_with(self, other: "Timing") -> RatioEstimate:
        if other not in self._estimates:
            pairs = [
                Pair(base=other.samples[occasion], head=samples)
                for occasion, samples in self.samples.items()
                if occasion in other.samples
            ]
            self._estimates[other] = paired(
                pairs, one_sample=max(self.one_sample, other.one_sample)
            )
        return self._estimates[other]


def _ratio_in_turns(estimate: RatioEstimate, sets: int) -> Ratio:
    deviation = estimate.standard_error * math.sqrt(sets)
    return Ratio(estimate.mean, estimate.margin(LEVEL), sets, deviation)


def introduce(timings: Iterable[Timing]) -> None:
    """Tells each timing which of the others it took turns with."""
    by_occasion: dict[Hashable, dict[Timing, None]] = {}
    for timing in timings:
        timing.partners = {}
        for occasion in timing.samples:
            by_occasion.setdefault(occasion, {})[timing] = None
    for members in by_occasion.values():
        for timing in members:
            timing.partners |= members
            del timing.partners[timing]


def over_the_fastest(timings: Sequence[Timing]) -> list[Ratio]:
    """Each time over the fastest one.

    The fastest is found by the ratios, which can disagree with the medians of close times.
    """
    if not timings:
        return []
    fastest = min(timings, key=lambda timing: timing.seconds)
    # The search is bounded, because three rows can each seem faster than the next.
    for _ in timings:
        challenger = min(timings, key=lambda timing: timing.over(fastest).log)
        if challenger.over(fastest).log >= 0:
            break
        fastest = challenger
    return [timing.over(fastest) for timing in timings]


def which_are_slower(timings: Sequence[Timing]) -> NDArray[np.bool_]:
    """The matrix that has `timings[i].over(timings[j]).is_slower` at [i, j].

    Pairs that took no turns are worked out all at once, since a report can have 100,000 of them.
    """
    means = np.array([timing.log_times.mean for timing in timings])
    squares = np.array([timing.log_times.squares for timing in timings])
    processes = np.array([timing.log_times.processes for timing in timings])
    errors = unpaired_error(squares[:, None] + squares, processes[:, None], processes)
    # The drift alone makes these margins too wide for two such rows to count as equal.
    margins = ndtri((1 + WIDE_LEVEL) / 2) * errors
    is_slower = np.asarray(means[:, None] - means > margins)

    took_turns = [index for index, timing in enumerate(timings) if timing.partners]
    for i, j in combinations(took_turns, 2):
        ratio = timings[i].over(timings[j])
        is_slower[i, j] = ratio.is_slower
        is_slower[j, i] = ratio.inverse.is_slower
    return is_slower
