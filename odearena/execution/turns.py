"""Live workers that take turns, so that a slow spell of the machine falls on all of them alike.

Runs and the gate both take their order of turns from here.
"""

import math
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Protocol, TypeVar

from odearena.base.files import writing
from odearena.base.hardware import own_cores
from odearena.execution.cores import Threads, cores_from, count_of, idlest_core, thread_variables
from odearena.execution.limits import Limits, Spent
from odearena.execution.worker import Worker
from odearena.stats.noise import TURNS


class Participant(Protocol):
    @property
    def waiting(self) -> tuple[int, float] | None:
        """Its stage, which is the row in hand, and its progress in that. None once it is done.

        The progress is −1 before the first call, and then the share of the warm rounds.
        """


_Participant = TypeVar("_Participant", bound=Participant)


def in_turns(participants: Sequence[_Participant], core_file: Path) -> Iterator[_Participant]:
    """Whose turn it is: one of those that are furthest behind, by lot, until all are done."""
    stage = None
    while waiting := [(each.waiting, each) for each in participants if each.waiting]:
        places = [(at, math.floor(progress * TURNS)) for (at, progress), _ in waiting]
        if stage != (last := min(places))[0]:
            with writing(core_file):
                core_file.write_text(str(idlest_core()))
            stage = last[0]
        behind = [each for (_, each), place in zip(waiting, places, strict=True) if place == last]
        yield random.SystemRandom().choice(behind)


class LiveWorkers:
    """The timed workers of one runner. `on_weighed` is called as one at work is weighed."""

    def __init__(
        self, core_file: Path, first_core: int, on_weighed: Callable[[], None] | None = None
    ) -> None:
        self.core_file, self._on_weighed = core_file, on_weighed
        self.workers: list[Worker] = []
        self._starts = count(first_core)

    @contextmanager
    def started(
        self,
        target: Any,
        limits: Limits,
        threads: Threads | None,
        variables: Mapping[str, str],
        log: Path,
    ) -> Iterator[Worker]:
        """Each starts on the next cores, so that several can import their libraries at once."""
        with Worker(
            target,
            limits,
            variables={**variables, **thread_variables(threads)},
            cores=cores_from(next(self._starts), count_of(threads), own_cores()),
            log=log,
            on_weighed=self._on_weighed,
        ) as worker:
            self.workers.append(worker)
            try:
                yield worker
            finally:
                self.workers.remove(worker)

    @property
    def memory(self) -> int:
        return sum(each.memory for each in self.workers)

    def spent(self) -> Spent:
        ended = os.times()
        own = sum(each.usage.seconds() for each in self.workers)
        return Spent.now(own + ended.children_user + ended.children_system)
