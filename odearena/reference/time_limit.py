"""Limits the time that the reference may take, and reports how far it has got."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic

from odearena.base.errors import ReferenceTimeoutError
from odearena.base.terminal import tell
from odearena.execution.worker import Worker

DEFAULT_SECONDS = 300.0
_FIRST_REPORT_S = 2.0
_REPORT_EVERY_S = 5.0

# A solve calls this as it goes, with the share of its work that is done.
Tick = Callable[[float], None]


@dataclass
class TimeLimit:
    """Counts the time inside the reference's solves, and none of a backend's between them."""

    seconds: float = DEFAULT_SECONDS
    report: Callable[[str], None] | None = None
    goal: str = ""  # what the solves are for, if not the values at the guess
    # These are for `helpers.py`. What is `held` ends with the limit's block.
    helpers: list[Worker] = field(default_factory=list)
    held: ExitStack = field(default_factory=ExitStack)
    on_tick: Callable[[], None] | None = None
    _spent: float = 0.0
    _next_report: float = _FIRST_REPORT_S
    _last_tick: float = 0.0
    _solve: str = ""

    def begin(self, solve: str) -> None:
        """Starts the clock for a solve, which the messages call by this name."""
        self._last_tick = monotonic()
        self._solve = solve

    def tick(self, share: float) -> None:
        """Notes that this share of the solve is done, and stops the solve if the time is up."""
        if self.on_tick:
            self.on_tick()
        now = monotonic()
        self._spent = self._spent + now - self._last_tick
        self._last_tick = now
        if self._spent < min(self.seconds, self._next_report):
            return
        place = f"{share:.0%} through {self._solve}"
        if self.goal:
            place = f"{self.goal}, {place}"
        if self._spent >= self.seconds:
            raise ReferenceTimeoutError(
                f"it was stopped after {self.seconds:g} s, {place}; raise --reference-timeout"
            )
        self._next_report = self._spent + _REPORT_EVERY_S
        if self.report:
            self.report(
                f"the reference is {place} ({self._spent:.0f} s of at most {self.seconds:g})"
            )

    def dismiss_helpers(self) -> None:
        """Ends the processes that have shared the work."""
        for helper in self.helpers:
            helper.kill()
        self.helpers.clear()
        self.held.close()


_current: ContextVar[TimeLimit | None] = ContextVar("time_limit", default=None)


def current_limit() -> TimeLimit | None:
    """Returns the limit of the innermost block that sets one."""
    return _current.get()


@contextmanager
def limited_to(seconds: float, report: Callable[[str], None] | None = None) -> Iterator[None]:
    """Sets one limit for all the solves within. Without it, each solve has the default limit."""
    limit = TimeLimit(seconds, report)
    token = _current.set(limit)
    try:
        yield
    finally:
        _current.reset(token)
        limit.dismiss_helpers()


def reference_limit(seconds: float, problem: object) -> AbstractContextManager[None]:
    """Sets such a limit, and prints the reference's progress under the problem's name."""
    return limited_to(seconds, lambda progress: tell(f"{problem}: {progress}"))


@contextmanager
def with_goal(goal: str) -> Iterator[None]:
    """Makes the messages say what the solves within are for, such as "seeking the optimum"."""
    limit = _current.get() or TimeLimit()
    earlier_goal = limit.goal
    limit.goal = goal
    try:
        yield
    finally:
        limit.goal = earlier_goal


def ticker(solve: str) -> Tick:
    """Returns the function that a solve which begins now should call as it goes."""
    limit = _current.get() or TimeLimit()
    limit.begin(solve)
    return limit.tick


def report(news: str) -> None:
    """Tells the user of a change of plan, wherever the progress is told."""
    limit = _current.get()
    if limit and limit.report:
        limit.report(news)
