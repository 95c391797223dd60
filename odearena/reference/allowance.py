"""The time that the reference may take, and word of how far it has got."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

from odearena.base.errors import ReferenceTimeoutError
from odearena.base.terminal import tell

DEFAULT_SECONDS = 300.0
_FIRST_WORD_S, _TELL_EVERY_S = 2.0, 5.0


@dataclass
class Allowance:
    """Only the time inside the reference's solves counts, and none of a backend's between them."""

    seconds: float = DEFAULT_SECONDS
    tell: Callable[[str], None] | None = None
    goal: str = ""  # what the solves are for, if not the values at the guess
    _spent: float = 0.0
    _next_word: float = _FIRST_WORD_S
    _since: float = 0.0
    _doing: str = ""

    def tick(self, share: float) -> None:
        """`share` is how much of the solve in hand is done."""
        now = monotonic()
        self._spent, self._since = self._spent + now - self._since, now
        if self._spent < min(self.seconds, self._next_word):
            return
        place = ", ".join(filter(None, [self.goal, f"{share:.0%} through {self._doing}"]))
        if self._spent >= self.seconds:
            raise ReferenceTimeoutError(
                f"it was stopped after {self.seconds:g} s, {place}; raise --reference-timeout"
            )
        self._next_word = self._spent + _TELL_EVERY_S
        if self.tell:
            self.tell(f"the reference is {place} ({self._spent:.0f} s of at most {self.seconds:g})")


_current: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def allowing(seconds: float, tell: Callable[[str], None] | None = None) -> Iterator[None]:
    """One limit for all the solves within. Without this, each has the default to itself."""
    token = _current.set(Allowance(seconds, tell))
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def aiming(goal: str) -> Iterator[None]:
    allowance = _current.get() or Allowance()
    before, allowance.goal = allowance.goal, goal
    try:
        yield
    finally:
        allowance.goal = before


def ticker(doing: str) -> Callable[[float], None]:
    """For a solve that begins now, to call as it goes."""
    allowance = _current.get() or Allowance()
    allowance._since, allowance._doing = monotonic(), doing
    return allowance.tick


def reference_limit(seconds: float, problem: object) -> AbstractContextManager[None]:
    """Within it, the reference tells how far it has got, and is stopped after that long."""
    return allowing(seconds, lambda progress: tell(f"{problem}: {progress}"))
