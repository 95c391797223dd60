"""A ratio of times, and how sure it is. Each process, or each pair of them, is one observation.

A variance from two or three observations is often far too small by chance. So it is pooled with a
measured prior, which counts as a few observations more (a moderated t test).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from odearena.report.ranking import PROCESS_NOISE
from odearena.store.measurement import TURNS

LEVEL = 0.99  # of an interval
MOST_ROUNDS = 20  # of `regress`, which looks at the verdicts after each
# Standard deviations of log(ratio), at least those that scripts/gate_trials.py finds:
IN_TURNS = 0.05  # in a pair of processes, when the warm rounds take many short turns
IN_ONE_GO = 0.17  # in a pair, for a first call or a slow call
BETWEEN_RUNS = 0.12  # of a whole run against another, which no repeat within them shows
_PRIOR_WEIGHT = 6
# A process is now and then 30% off throughout, and with fewer pairs that cannot be told.
_FEWEST_PAIRS = 3


@dataclass(frozen=True)
class Estimate:
    """Of log(head / base)."""

    mean: float
    standard_error: float
    freedom: float

    @property
    def ratio(self) -> float:
        return math.exp(self.mean)

    @property
    def interval(self) -> tuple[float, float]:
        margin = stats.t.isf((1 - LEVEL) / 2, self.freedom) * self.standard_error
        return math.exp(self.mean - margin), math.exp(self.mean + margin)

    @property
    def p_value(self) -> float:
        """One-sided: the chance that noise alone goes as far in this direction."""
        if not self.standard_error:
            return float(self.mean == 0)
        return float(stats.t.sf(abs(self.mean) / self.standard_error, self.freedom))


def log_ratio(base: Sequence[float], head: Sequence[float]) -> float:
    """Of one pair's samples, turn against turn, so that a slow spell cancels."""
    turns = min(len(base), len(head), TURNS)
    before, after = (
        np.log([np.median(part) for part in np.array_split(samples, turns)])
        for samples in (base, head)
    )
    return float(np.median(after - before))


def paired(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Estimate:
    """From the samples of processes that took turns."""
    logs = [log_ratio(*pair) for pair in pairs]
    turns = min(len(samples) for pair in pairs for samples in pair)
    prior = max(IN_TURNS, IN_ONE_GO / math.sqrt(turns if len(logs) >= _FEWEST_PAIRS else 1))
    variance, freedom = _moderated([logs], prior)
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
