"""One row's time over another's, with its interval. docs/method.md gives the method."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from odearena.stats.noise import FEWEST_PAIRS, IN_TURNS, PROCESS_NOISE, Estimate, paired

LEVEL = 0.95
EQUAL_WITHIN = 0.1
# Of rows that took no turns. A run compares dozens of pairs, and at 2 some would differ by chance.
STANDARD_ERRORS_APART = 3
_BEYOND_ONE_PROCESS = 1.5  # a ratio that no single odd process accounts for
_MOST_FORESEEN = 100


class Ratio(NamedTuple):
    log: float
    margin: float  # of the logarithm
    sets: int  # in which both were measured; 0 if they took no turns
    deviation: float = IN_TURNS  # of the logarithm, between sets

    @property
    def values(self) -> tuple[float, float, float]:
        """The ratio, and the ends of its interval."""
        ratio, factor = math.exp(self.log), math.exp(self.margin)
        return ratio, ratio / factor, ratio * factor

    @property
    def inverse(self) -> "Ratio":
        return self._replace(log=-self.log)

    @property
    def is_equal(self) -> bool:
        return abs(self.log) + self.margin <= math.log1p(EQUAL_WITHIN)

    @property
    def is_slower(self) -> bool:
        is_early = 0 < self.sets < FEWEST_PAIRS
        least = max(self.margin, math.log(_BEYOND_ONE_PROCESS) * is_early)
        return self.log > least and not self.is_equal

    @property
    def is_resolved(self) -> bool:
        return self.is_equal or self.is_slower or self.inverse.is_slower

    def sets_needed(self) -> int | None:
        """In all, to resolve it if the ratio and its noise stay as they are. None if very many."""
        for sets in range(self.sets + 1, _MOST_FORESEEN + 1):
            margin = Estimate(self.log, self.deviation / math.sqrt(sets), sets + 5).margin(LEVEL)
            if Ratio(self.log, margin, sets).is_resolved:
                return sets
        return None


@dataclass(eq=False)
class Timing:
    """One time of one row: the warm one, say."""

    seconds: float
    spread: float  # of its logarithm, between processes
    processes: int
    samples: Mapping[Any, Sequence[float]] = field(default_factory=dict)  # by turns taken
    partners: dict["Timing", None] = field(default_factory=dict, repr=False)  # in any of those
    _known: dict["Timing", Estimate] = field(default_factory=dict, repr=False)

    @property
    def variance_apart(self) -> float:
        return max(self.spread, PROCESS_NOISE) ** 2 / self.processes

    def over(self, other: "Timing") -> Ratio:
        """From the turns that the two took together, or else with a third; or else from none."""
        if other is self:
            return Ratio(0.0, 0.0, len(self.samples))
        if other in self.partners:
            estimate, sets = self._paired_with(other), self._sets_with(other)
        elif common := [each for each in self.partners if each in other.partners]:
            third = max(common, key=lambda each: min(map(each._sets_with, (self, other))))
            own, others = self._paired_with(third), other._paired_with(third)
            error = math.hypot(own.standard_error, others.standard_error)
            estimate = Estimate(own.mean - others.mean, error, min(own.freedom, others.freedom))
            sets = min(map(third._sets_with, (self, other)))
        else:
            margin = STANDARD_ERRORS_APART * math.sqrt(self.variance_apart + other.variance_apart)
            return Ratio(math.log(self.seconds / other.seconds), margin, 0)
        deviation = estimate.standard_error * math.sqrt(sets)
        return Ratio(estimate.mean, estimate.margin(LEVEL), sets, deviation)

    def _sets_with(self, other: "Timing") -> int:
        return len(self.samples.keys() & other.samples.keys())

    def _paired_with(self, other: "Timing") -> Estimate:
        if other not in self._known:
            shared = (turns for turns in self.samples if turns in other.samples)
            self._known[other] = paired([(other.samples[k], self.samples[k]) for k in shared])
        return self._known[other]


def introduce(timings: Iterable[Timing]) -> None:
    """Tells each which of the others it took turns with."""
    together: dict[Hashable, dict[Timing, None]] = {}
    for timing in timings:
        timing.partners = {}
        for turns in timing.samples:
            together.setdefault(turns, {})[timing] = None
    for members in together.values():
        for timing in members:
            timing.partners |= members
            del timing.partners[timing]


def over_the_fastest(timings: Sequence[Timing]) -> list[Ratio]:
    """The fastest is found by the ratios, which can disagree with the medians of close times."""
    if not timings:
        return []
    best = min(timings, key=lambda each: each.seconds)
    for _ in timings:  # three rows can each seem faster than the next
        ahead = min(timings, key=lambda each: each.over(best).log)
        if ahead.over(best).log >= 0:
            break
        best = ahead
    return [each.over(best) for each in timings]
