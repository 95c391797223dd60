"""Timing calls against each other, so that a slow spell of the machine falls on all alike."""

from collections.abc import Callable, Sequence
from itertools import cycle
from time import perf_counter

import numpy as np
from scipy.stats import median_abs_deviation

from odearena import Array

_LONGEST = 30  # times the seconds that were asked for, for a ratio that is near its limit


def at_each(call: Callable[[Array], object], points: list[Array]) -> Callable[[], object]:
    """Gives a function that makes the call at the next of the points each time."""
    following = cycle(points).__next__
    return lambda: call(following())


def in_turns(calls: Sequence[Callable[[], object]], seconds: float, fewest: int) -> Array:
    """One row of times for each round. Who goes first changes."""
    rounds: list[list[float]] = []
    end = perf_counter() + seconds
    while perf_counter() < end or len(rounds) < fewest:
        times = [0.0] * len(calls)
        for k in np.roll(range(len(calls)), len(rounds)).tolist():
            began = perf_counter()
            calls[k]()
            times[k] = perf_counter() - began
        rounds.append(times)
    return np.array(rounds)


def until_clear(calls: Sequence[Callable[[], object]], seconds: float, limit: float) -> Array:
    """Goes on while the median ratio is within three standard errors of the limit, either way."""
    end, times = perf_counter() + _LONGEST * seconds, in_turns(calls, seconds, fewest=10)
    while perf_counter() < end:
        ratios = np.log(times[:, 0] / times[:, 1] / limit)
        error = 1.25 * median_abs_deviation(ratios, scale="normal") / np.sqrt(len(ratios))
        if abs(np.median(ratios)) > 3 * error:
            break
        times = np.concatenate([times, in_turns(calls, seconds, fewest=2)])
    return times
