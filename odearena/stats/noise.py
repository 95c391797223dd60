"""A ratio of times, and how sure it is. Each process, or each pair of them, is one observation.

A variance from two or three observations is often far too small by chance. So it is pooled with a
measured prior, which counts as a few observations more (a moderated t test).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from scipy.special import stdtr, stdtrit

TURNS = 40  # at most, in which a process takes its warm rounds
# Standard deviations of a logarithm, from the measurements in docs/figures.md:
PROCESS_NOISE = 0.24  # of the times of processes that ran one after another
IN_TURNS = 0.05  # of the ratio in a pair of processes, when the warm rounds take many short turns
IN_ONE_GO = 0.17  # the same for a first call or a slow call
BETWEEN_RUNS = 0.12  # of a whole run against another, which no repeat within them shows
# A process is now and then 30% off throughout, and with fewer pairs that cannot be told.
FEWEST_PAIRS = 3
_PRIOR_WEIGHT = 6

Pair = tuple[Sequence[float], Sequence[float]]  # the samples of two processes that took turns


@dataclass(frozen=True)
class Estimate:
    """Of log(head / base)."""

    mean: float
    standard_error: float
    freedom: float

    @property
    def ratio(self) -> float:
        return math.exp(self.mean)

    def margin(self, level: float) -> float:
        return float(stdtrit(self.freedom, (1 + level) / 2)) * self.standard_error

    def interval(self, level: float) -> tuple[float, float]:
        return math.exp(self.mean - self.margin(level)), math.exp(self.mean + self.margin(level))

    def after(self, pairs: int, later: int) -> "Estimate":
        """What it would be with `later` pairs in place of its own, at the same mean and spread."""
        error = self.standard_error * math.sqrt(pairs / later)
        return Estimate(self.mean, error, self.freedom + later - pairs)

    @property
    def p_value(self) -> float:
        """One-sided: the chance that noise alone goes as far in this direction."""
        if not self.standard_error:
            return float(self.mean == 0)
        return float(stdtr(self.freedom, -abs(self.mean) / self.standard_error))


def log_ratio(base: Sequence[float], head: Sequence[float]) -> float:
    """Of one pair's samples, turn against turn, so that a slow spell cancels."""
    turns = min(len(base), len(head), TURNS)

    def in_turn(samples: Sequence[float], k: int) -> float:
        return median(samples[k * len(samples) // turns : (k + 1) * len(samples) // turns])

    return median(math.log(in_turn(head, k) / in_turn(base, k)) for k in range(turns))


def paired(pairs: Sequence[Pair], *, wary: bool = False) -> Estimate:
    """`wary` trusts the first few pairs no more than single calls."""
    logs = [log_ratio(*pair) for pair in pairs]
    turns = min(len(samples) for pair in pairs for samples in pair)
    turns = 1 if wary and len(logs) < FEWEST_PAIRS else turns
    variance, freedom = _moderated([logs], max(IN_TURNS, IN_ONE_GO / math.sqrt(turns)))
    return Estimate(float(np.mean(logs)), math.sqrt(variance / len(logs)), freedom)


def unpaired(base: Sequence[float], head: Sequence[float]) -> Estimate:
    """From each process's median, in runs made at different times."""
    if list(base) == list(head):  # one measurement, given twice
        return Estimate(0.0, 0.0, math.inf)
    before, after = np.log(base).tolist(), np.log(head).tolist()
    variance, _ = _moderated([before, after], PROCESS_NOISE)
    spread = variance * (1 / len(base) + 1 / len(head))
    # The least noise and the drift are measured and set high, so they are taken as known.
    alone = len(base) == len(head) == 1  # the least noise has the drift in it
    error = math.sqrt(spread + BETWEEN_RUNS**2 * (not alone))
    return Estimate(float(np.mean(after) - np.mean(before)), error, math.inf)


def _moderated(groups: Sequence[Sequence[float]], prior: float) -> tuple[float, int]:
    freedom = _PRIOR_WEIGHT + sum(len(group) - 1 for group in groups)
    squares = sum(len(group) * float(np.var(group)) for group in groups)
    return (_PRIOR_WEIGHT * prior**2 + squares) / freedom, freedom
