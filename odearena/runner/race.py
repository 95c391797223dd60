"""Tells from rough times which backends are too far behind to be worth timing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from odearena.catalog.backend_ref import BackendRef
from odearena.report.recommendation import CALLS_IN_A_FIT

# Rough times can be off by half, so no backend within this factor of the leader is far behind.
_FAR = 2.5
# Of those that are not, only this many are timed.
_MOST_TIMED = 4
# Only these first few can become the answer, so only they get its other measures and cores.
_FINALISTS = 3
_ENDLESS = 10**12  # calls, beside which no compiling counts


class Showing(NamedTuple):
    """The rough times of a backend that has reached the target."""

    backend: BackendRef
    first_call_s: float
    warm_s: float

    def time_for(self, calls: int) -> float:
        """The seconds for that many calls, of which the first includes building and compiling."""
        return self.first_call_s + (calls - 1) * self.warm_s


class Contest(NamedTuple):
    """One question that the answer settles, and so one reason to time a backend.

    Attributes:
        admits: Tells which backends compete.
        calls: The work by which they compete, with compiling.
        is_main: Close rivals and the next best library are wanted too, and not only the leader.
    """

    admits: Callable[[BackendRef], bool]
    calls: int
    is_main: bool = False

    def leader_over(self, own: Showing, showings: Sequence[Showing]) -> Showing | None:
        """Gives the leader if this contest has no need of `own`, and otherwise None."""
        own_time = self._time(own)
        rivals = [each for each in showings if self.admits(each.backend)]
        ahead = [each for each in rivals if each.backend != own.backend]
        ahead = sorted((each for each in ahead if self._time(each) < own_time), key=self._time)
        if not ahead:
            return None
        if self.is_main:
            libraries = {each.backend.library for each in ahead}
            is_next_library = len(libraries) == 1 and own.backend.library not in libraries
            is_close = own_time <= _FAR * self._time(ahead[0]) and len(ahead) < _MOST_TIMED
            if is_next_library or is_close:
                return None
        return ahead[0]

    def _time(self, showing: Showing) -> float:
        return showing.time_for(self.calls)


class Race:
    """The contests of one problem or script.

    For a script, `library` and `framework` are its own, within which it wants a leader too.
    """

    def __init__(self, calls: int, library: str = "", framework: str = "") -> None:
        self._calls = calls
        self._library = library
        self._framework = framework

    @property
    def _contests(self) -> list[Contest]:
        contests = [
            Contest(_is_library, self._calls, is_main=True),
            Contest(lambda ref: ref.is_baseline, self._calls),
        ]
        if not self._library:
            # The answer says who leads with less work, and who with more.
            less = Contest(_is_library, min(self._calls, CALLS_IN_A_FIT))
            return [*contests, less, Contest(_is_library, _ENDLESS)]
        contests.append(Contest(lambda ref: self._library in ref.requires[:1], self._calls))
        if self._framework != "numpy":  # whose libraries share no function
            contests.append(Contest(lambda ref: ref.framework == self._framework, self._calls))
        return contests

    def finalists(self, showings: Sequence[Showing]) -> list[BackendRef]:
        """Gives the few libraries' backends that are soonest done with the work."""
        libraries = [each for each in showings if _is_library(each.backend)]
        libraries.sort(key=lambda each: each.time_for(self._calls))
        return [each.backend for each in libraries[:_FINALISTS]]

    def leader_over(self, own: Showing, showings: Sequence[Showing]) -> Showing | None:
        """Gives a backend that is well ahead of `own`, unless some contest needs `own` timed."""
        leaders = [
            contest.leader_over(own, showings)
            for contest in self._contests
            if contest.admits(own.backend)
        ]
        return leaders[0] if all(leaders) else None


def _is_library(backend: BackendRef) -> bool:
    return not backend.is_baseline
