"""Calls one of our functions in a fresh process, so that no framework is set up in this one."""

import math
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

from odearena.workers.log import last_line
from odearena.workers.warm import Limits, Loss, Warm

_Item = TypeVar("_Item")


class CrashError(RuntimeError):
    """The process ended, or stayed silent, before its work was done."""


class _Items:
    """Answers with a list of the generator's next item, which is empty at the end."""

    def __init__(self, generator: Callable[..., Iterator[Any]], args: tuple[Any, ...]) -> None:
        self._generator, self._args = generator, args
        self._items: Iterator[Any] | None = None

    def __call__(self, number: int) -> list[Any] | Loss:
        if self._items is None and number:
            return Loss("failed", "its process was killed")
        self._items = self._items or self._generator(*self._args)
        return list(islice(self._items, 1))


def isolated(
    generator: Callable[..., Iterator[_Item]], *args: Any, timeout: float = math.inf
) -> Iterator[_Item]:
    """What the generator yields, each within the timeout."""
    servant = pickle.dumps(_Items(generator, args))
    with (
        tempfile.TemporaryDirectory(prefix="odearena-") as scratch,
        closing(Warm(servant, {}, Limits(timeout), log := Path(scratch, "log"))) as process,
    ):
        for answer in map(process.ask, count()):
            if isinstance(answer, Loss):
                said = f": {last_line(log)}" * (answer.status == "failed")
                raise CrashError(answer.reason + said)
            if not answer:
                return
            yield answer[0]
