"""How many warm rounds a row gets, and when it lets the other processes have their turns."""

import math
from collections.abc import Iterator

from odearena.base.errors import SolverError
from odearena.stats.noise import TURNS
from odearena.timing.bench import Bench
from odearena.timing.points import OwnPoints

# A search that takes longer than this runs once, and so does a round of several points.
SLOW_S = 2.0
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 1000
# The later tolerances of a sweep get this share of the time for warm rounds.
_LATER_SHARE = 0.3
# From five rounds on, one set of processes gives an interval whose ends are within a factor of 1.5.
_ENOUGH_ROUNDS = 5
# Those five may take this many times the time for warm rounds.
_SLOW_ALLOWANCE = 8


class WarmRounds:
    """The rounds of one row.

    Attributes:
        news: What the user is told of long work, whenever the process gives way.
    """

    def __init__(self, bench: Bench, points: OwnPoints, *, is_first_tolerance: bool) -> None:
        self._bench = bench
        self._points = points
        self._seconds_to_fill = bench.warm_s
        if not is_first_tolerance:
            self._seconds_to_fill *= _LATER_SHARE
        self.news = ""

    def count(self, round_s: float) -> int:
        """The number of rounds of that length that fill the row's time."""
        filling = math.ceil(self._seconds_to_fill / round_s)
        return min(max(filling, _FEWEST_ROUNDS), self._points.most_rounds or _MOST_ROUNDS)

    def count_after_pilot(self, pilot_s: float, calls: int, began: float) -> int:
        """The number of rounds to follow a pilot round of that many calls, which counts as one.

        `began` is when the row began, by `perf_counter`.
        """
        is_slow = calls > 1 and pilot_s > SLOW_S / 2
        rounds = 2 if is_slow else self.count(pilot_s)
        affordable = min(_SLOW_ALLOWANCE * self._bench.warm_s, (self._bench.deadline - began) / 4)
        if _ENOUGH_ROUNDS * pilot_s <= affordable:
            rounds = max(rounds, _ENOUGH_ROUNDS)
        return rounds - 1

    def in_turns(self, rounds: int) -> Iterator[int]:
        """Yields before each round the number of rounds that follow it. It gives way in between."""
        for done in range(rounds):
            turn = done * TURNS // rounds
            turn_before = (done - 1) * TURNS // rounds
            if turn != turn_before:
                self.give_way((done + 0.5) / rounds)
            yield rounds - done - 1

    def give_way(self, progress: float) -> None:
        """Waits for the next turn, if there are other processes. `progress` is from 0 to 1."""
        if self._bench.give_way:
            self._bench.give_way(progress, self.news)


def require_nothing_compiled(compilations: int) -> None:
    """Raises SolverError if there were any during the warm rounds."""
    if compilations:
        raise SolverError(
            "it traced or compiled inside a timed round, so its warm time would be false; "
            "jit its functions once, in build"
        )
