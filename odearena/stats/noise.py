"""Estimates of a ratio of times, with their standard errors.

Rounds within one process agree far better than processes do. So each process counts as one
observation, and so does each pair of processes that took turns.

A variance from two or three observations is often far too small by chance. It is therefore pooled
with a measured prior, which counts as a few more observations (a moderated t test).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtr, stdtrit

# The most turns in which a process takes its warm rounds.
TURNS = 40

# These are standard deviations of a logarithm, from the measurements in docs/figures.md.
PROCESS_NOISE = 0.24  # of the times of processes that ran one after another
IN_TURNS = 0.05  # of the ratio in a pair of processes, when the warm rounds take many short turns
IN_ONE_GO = 0.17  # of the same ratio for one call, where nothing better is known
ONE_ROUND = 0.05  # of the same for one warm round, if a slow one gives way between its calls
FIRST_CALL = 0.10  # of the same for first calls, in processes that time their rounds in that way
DRIFT = 0.12  # of the machine's speed between two runs, which no repeat within them shows

# Now and then a process is 30% off from start to end, and fewer pairs than this cannot show that.
FEWEST_PAIRS = 3
# The number of observations that the prior counts as.
PRIOR_WEIGHT = 6
# The level of the gate's intervals, and of the report's for rows that took no turns. Both compare
# dozens of pairs, of which some would differ by chance at 95%.
WIDE_LEVEL = 0.99


class Pair(NamedTuple):
    """The timed rounds of two processes that took turns, in seconds."""

    base: Sequence[float]
    head: Sequence[float]


@dataclass(frozen=True)
class RatioEstimate:
    """An estimate of log(head / base), with Student's t distribution around it."""

    mean: float
    standard_error: float
    freedom: float  # the degrees of freedom, which are infinite for a normal distribution

    @property
    def ratio(self) -> float:
        return math.exp(self.mean)

    def margin(self, level: float) -> float:
        """Half the width of the logarithm's confidence interval at that level."""
        return float(stdtrit(self.freedom, (1 + level) / 2)) * self.standard_error

    def interval(self, level: float) -> tuple[float, float]:
        """The ends of the ratio's confidence interval at that level."""
        margin = self.margin(level)
        return math.exp(self.mean - margin), math.exp(self.mean + margin)

    def projected(self, pairs_now: int, pairs_later: int) -> "RatioEstimate":
        """The estimate that more pairs would give if the mean and the spread stayed the same."""
        error = self.standard_error * math.sqrt(pairs_now / pairs_later)
        return RatioEstimate(self.mean, error, self.freedom + pairs_later - pairs_now)

    @property
    def p_value(self) -> float:
        """The chance that noise alone would go as far from 0 in this direction (one-sided)."""
        if not self.standard_error:
            return 1.0 if self.mean == 0 else 0.0
        return float(stdtr(self.freedom, -abs(self.mean) / self.standard_error))


def log_ratio(base: Sequence[float], head: Sequence[float]) -> float:
    """The logarithm of head over base in one pair of processes.

    It is the median over their turns. Each turn is compared with the other process's turn at about
    the same moment, so that a slow spell of the machine cancels.
    """
    turns = min(len(base), len(head), TURNS)

    def time_in(turn: int, samples: Sequence[float]) -> float:
        start = turn * len(samples) // turns
        stop = (turn + 1) * len(samples) // turns
        return median(samples[start:stop])

    return median(math.log(time_in(turn, head) / time_in(turn, base)) for turn in range(turns))


def paired(
    pairs: Sequence[Pair], *, wary: bool = False, one_sample: float = IN_ONE_GO
) -> RatioEstimate:
    """Estimates the ratio from pairs of processes that took turns.

    `one_sample` is the noise of a pair whose processes have one sample each. With `wary`, fewer
    than FEWEST_PAIRS pairs are trusted no more than IN_ONE_GO allows.
    """
    log_ratios = [log_ratio(base, head) for base, head in pairs]
    count = len(log_ratios)
    turns = min(len(samples) for pair in pairs for samples in pair)
    prior = max(IN_TURNS, one_sample / math.sqrt(turns))
    if wary and count < FEWEST_PAIRS:
        prior = IN_ONE_GO
    squares = count * float(np.var(log_ratios))
    freedom = PRIOR_WEIGHT + count - 1
    variance = (PRIOR_WEIGHT * prior**2 + squares) / freedom
    return RatioEstimate(float(np.mean(log_ratios)), math.sqrt(variance / count), freedom)


class LogTimes(NamedTuple):
    """All that an unpaired estimate needs to know of the log times of one row's processes."""

    mean: float
    squares: float  # the sum of their squared distances from that mean
    processes: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "LogTimes":
        """Summarises one time for each process, such as the median of its rounds."""
        logs = np.log(seconds)
        return cls(float(np.mean(logs)), len(logs) * float(np.var(logs)), len(logs))


def unpaired(base: LogTimes, head: LogTimes) -> RatioEstimate:
    """Estimates the ratio of two rows that took no turns. The report and the gate both use it."""
    error = unpaired_error(base.squares + head.squares, base.processes, head.processes)
    # The prior and the drift were measured and set high, so the variance is taken as known.
    return RatioEstimate(head.mean - base.mean, float(error), math.inf)


def unpaired_error(
    squares: ArrayLike, base_processes: ArrayLike, head_processes: ArrayLike
) -> NDArray[np.float64]:
    """The standard error of an unpaired estimate, for one pair of rows or for arrays of them.

    `squares` is the sum of both rows' LogTimes.squares. The noise between processes averages out
    as they become more. The drift does not, since all processes of a row share it.
    """
    n = np.asarray(base_processes)
    m = np.asarray(head_processes)
    freedom = PRIOR_WEIGHT + (n - 1) + (m - 1)
    variance = (PRIOR_WEIGHT * PROCESS_NOISE**2 + np.asarray(squares)) / freedom
    # With one process each, the variance is the prior alone, which was measured with drift in it.
    drift = np.where((n == 1) & (m == 1), 0.0, DRIFT)
    return np.asarray(np.sqrt(variance * (1 / n + 1 / m) + drift**2))
