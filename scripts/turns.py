"""Timing calls against each other, so that a slow spell of the machine falls on all alike."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from odearena import Array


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
