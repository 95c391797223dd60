"""How many warm rounds a row gets, and when it lets the other processes have their turns."""

import math
from collections.abc import Iterator
from time import perf_counter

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
# A process that is only there for its warm times gets this share, since more processes resolve a
# ratio sooner than more rounds do.
_WARM_ONLY_SHARE = 0.4
# A round that makes several calls gives way between them, once its turn has lasted this long.
LONGEST_TURN_S = 0.1


class WarmRounds:
    """The rounds of one row.

    Attributes:
        news: What the user is told of long work, whenever the process gives way.
        waited_s: The seconds for which it has given way so far.
    """

    def __init__(self, bench: Bench, points: OwnPoints, *, is_first_tolerance: bool) -> None:
        self._bench = bench
        self._points = points
        self._seconds_to_fill = bench.warm_s
        if not is_first_tolerance:
            self._seconds_to_fill *= _LATER_SHARE
        if bench.is_warm_only:
            self._seconds_to_fill = bench.warm_s * _WARM_ONLY_SHARE
        self.news = ""
        self.waited_s = 0.0
        self._progress = 0.0
        self._turn_began = perf_counter()

    def clock(self) -> float:
        """The seconds on a clock that stands still while other processes have their turns."""
        return perf_counter() - self.waited_s

    def may_repeat(self, round_s: float) -> bool:
        """Whether a search of that length is made more than once, or a round of several calls."""
        return round_s <= SLOW_S * (_WARM_ONLY_SHARE if self._bench.is_warm_only else 1)

    def count(self, round_s: float) -> int:
        """The number of rounds of that length that fill the row's time."""
        filling = math.ceil(self._seconds_to_fill / round_s)
        return min(max(filling, _FEWEST_ROUNDS), self._points.most_rounds or _MOST_ROUNDS)

    def count_after_pilot(self, pilot_s: float, calls: int) -> int:
        """The number of rounds to follow a pilot round of that many calls, which counts as one."""
        is_slow = calls > 1 and pilot_s > SLOW_S / 2
        return 1 if is_slow else self.count(pilot_s) - 1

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
            began = perf_counter()
            self._bench.give_way(progress, self.news)
            self._turn_began = perf_counter()
            self.waited_s += self._turn_began - began
            self._progress = progress

    def give_way_within_round(self) -> None:
        """Gives way if the turn has been long. Whoever times the round must take `waited_s` off.

        Two rounds of several seconds would meet the machine in different states, unless they take
        turns with each other as quick rounds do.
        """
        if self._bench.give_way and perf_counter() - self._turn_began > LONGEST_TURN_S:
            self.give_way(min(self._progress + 1 / TURNS, 1 - 0.5 / TURNS))


def require_nothing_compiled(compilations: int) -> None:
    """Raises SolverError if there were any during the warm rounds."""
    if compilations:
        raise SolverError(
            "it traced or compiled inside a timed round, so its warm time would be false; "
            "jit its functions once, in build"
        )
