"""Shares the experiments of a long solve among the cores.

A helper is a process, which takes about a second to start. So none is started until the work in
hand has taken that long, and it then stays until the time limit's block ends. Whatever a helper
fails at is done again here, where any error has its usual course.
"""

import math
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any, Generic, TypeVar

from odearena.base.errors import NoReferenceError
from odearena.base.hardware import usable_cores
from odearena.execution.connection import Connection
from odearena.execution.cores import thread_variables
from odearena.execution.worker import Worker, WorkerFailure
from odearena.reference.time_limit import TimeLimit, current_limit, limited_to, ticker

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_ALONE_S = 1.5
_ALONE_WITH_HELPERS_S = 0.1  # since even sending them the work takes time
_MOST_HELPERS = 7
_LOOK_EVERY_S = 0.05

_is_alone = ContextVar("is_alone", default=False)


@contextmanager
def without_helpers() -> Iterator[None]:
    """Keeps the work within to this process, where its last digits do not depend on the timing."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def on_all_cores(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Returns the result of the work for each item. All three must be picklable."""
    limit = current_limit()
    if limit is None or limit.on_tick or _is_alone.get() or min(len(items), usable_cores()) < 2:
        return [work(item) for item in items]
    return _Shared(work, items, limit).results()


class _Shared(Generic[_Item, _Result]):
    """This process takes the items from the front, and the helpers take them from the back."""

    def __init__(
        self, work: Callable[[_Item], _Result], items: Sequence[_Item], limit: TimeLimit
    ) -> None:
        self._work = work
        self._items = items
        self._limit = limit
        self._waiting = deque(range(len(items)))
        self._results: dict[int, _Result] = {}
        self._threads: list[threading.Thread] = []
        self._asks_at = monotonic() + (_ALONE_WITH_HELPERS_S if limit.helpers else _ALONE_S)

    def results(self) -> list[_Result]:
        self._limit.on_tick = self._ask_when_due
        try:
            while (number := _taken(self._waiting.popleft)) is not None:
                self._results[number] = self._work(self._items[number])
            self._wait()
        except BaseException:
            self._waiting.clear()
            if self._threads:
                self._limit.dismiss_helpers()
            raise
        finally:
            self._limit.on_tick = None
        return [
            self._results[number] if number in self._results else self._work(item)
            for number, item in enumerate(self._items)
        ]

    def _wait(self) -> None:
        tick = ticker("the experiments")
        for thread in self._threads:
            while thread.is_alive():
                thread.join(_LOOK_EVERY_S)
                tick(len(self._results) / len(self._items))

    def _ask_when_due(self) -> None:
        if self._threads or monotonic() < self._asks_at or not self._waiting:
            return
        helpers = self._limit.helpers
        wanted = min(usable_cores() - 1, len(self._waiting), _MOST_HELPERS)
        if not helpers:  # each process has one core from now on
            from threadpoolctl import threadpool_limits  # only now, since it sets a variable

            self._limit.held.enter_context(threadpool_limits(1))
        while len(helpers) < wanted:
            helper = Worker(_serve, variables=thread_variables(1))
            helpers.append(self._limit.held.enter_context(helper))
        work = pickle.dumps(self._work)
        for helper in helpers:
            self._threads.append(threading.Thread(target=self._feed, args=(helper, work)))
            self._threads[-1].start()

    def _feed(self, helper: Worker, work: bytes) -> None:
        with suppress(WorkerFailure, ValueError):  # the latter once its pipe is closed
            helper.send(("work", work))
            helper.receive(math.inf)
            while (number := _taken(self._waiting.pop)) is not None:
                helper.send(("item", self._items[number]))
                for result in helper.receive(math.inf):
                    self._results[number] = result


def _taken(pop: Callable[[], int]) -> int | None:
    """Another thread may take the last item between a look and a pop."""
    try:
        return pop()
    except IndexError:
        return None


def _serve(connection: Connection) -> None:
    """Answers each item with a list of its result, or with an empty one if there is none."""
    work: Any = None
    with limited_to(math.inf), without_helpers():
        while True:
            kind, content = connection.receive()
            results = []
            if kind == "work":
                work = pickle.loads(content)
            else:
                with suppress(NoReferenceError):
                    results.append(work(content))
            connection.send(results)
