"""Measures a set: a fresh process for each of a problem's backends, all alive and taking turns.

If they do not fit in memory together, they go in groups. The later groups take along a backend of
the first, so that the times of any two rows can still be compared. A process that fails for want of
memory, or of a card that another holds, is measured again alone.
"""

import re
import tempfile
import time
import uuid
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from odearena.base.hardware import own_cores, usable_cores
from odearena.execution.cores import idlest_core
from odearena.execution.limits import default_memory
from odearena.execution.turns import LiveWorkers, in_turns
from odearena.executors.devices import says_card_is_busy
from odearena.measures.task import Task
from odearena.runner.cell_runner import CellRunner, Events, Started
from odearena.timing.process import Finished, Waiting

_MOST_ALIVE = 32
# A card's memory cannot be watched from outside, and the system may act before we do.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|RESOURCE_EXHAUSTED|ALLOC_FAILED|MemoryError|signal 9 ", re.I
)

Results = Generator[Finished, None, None]


class SetHandler:
    """Answers a request with the next outcomes, which need not be of the task that it names.

    `stages` has a number for each task. Tasks of one stage take turns, and the lower go first.
    The runner strikes what it has stored off `pending`, so that a new copy goes on from there.
    """

    def __init__(
        self, runner: CellRunner, tasks: Sequence[Task], stages: Sequence[int], *, further: bool
    ) -> None:
        self.tasks, self.further, self.pending = tasks, further, set(range(len(tasks)))
        self._runner, self._stages = runner, stages
        self._results: Results | None = None

    def __call__(self, _: int) -> list[Finished]:
        if self._results is None:
            self._left, self._results = set(self.pending), self._in_groups()
        found = [next(self._results)]
        return found + ([] if self._left else [*self._results])  # the processes end in good order

    def close(self) -> None:
        if self._results:
            self._results.close()

    def _in_groups(self) -> Results:
        # Taken once, since less is free with each process that lives.
        runner = self._runner.with_memory(self._runner.limits.memory or default_memory())
        left, alone, right = self._left, set[str](), list[Finished]()
        may_share = True
        while left:
            processes = self._by_process(left)
            own = {name: numbers for name, numbers in processes.items() if name not in alone}
            own = own or dict([processes.popitem()])
            common = self._common(right, own) if may_share and not alone >= own.keys() else []
            group, before = _Group(runner, self.tasks, self._stages, alone), len(left)
            with closing(group.results([*own.values()], common, further=self.further)) as results:
                for result in results:
                    if result.outcome.status == "ok":
                        right.append(result)
                    left.discard(result.number)
                    yield result
            may_share = len(left) < before  # or else the common backend leaves room for no other

    def _by_process(self, numbers: set[int]) -> dict[str, list[int]]:
        processes: dict[str, list[int]] = {}
        for number in sorted(numbers):
            processes.setdefault(self.tasks[number].cell.process, []).append(number)
        return {name: sorted(own, key=self._stages.__getitem__) for name, own in processes.items()}

    def _common(self, right: list[Finished], others: Mapping[str, list[int]]) -> list[int]:
        """Tasks of the backend that was right in most of the others' stages; then the quickest."""
        wanted = {self._stages[number] for own in others.values() for number in own}
        first = right[0].outcome.details["set"] if right else None
        found = {each.number: each for each in right if each.outcome.details["set"] == first}
        candidates = [
            [own[0], *later]  # with its first task, so that the first calls are as they were
            for name, own in self._by_process(set(found)).items()
            if name not in others
            and (
                (later := [n for n in own[1:] if self._stages[n] in wanted])
                or self._stages[own[0]] in wanted
            )
        ]

        def merit(own: list[int]) -> tuple[int, float]:
            return len(own), -sum(found[number].outcome.details["seconds"] for number in own)

        return max(candidates, key=merit, default=[])


class _Process:
    def __init__(self, events: Events, numbers: list[int], stages: Sequence[int]) -> None:
        self.events, self.numbers, self._stages = events, numbers, stages
        self.waiting: tuple[int, float] | None = None
        self.is_alive, self._spent = True, 0.0

    def advance(self, *, only_start: bool = False) -> Iterator[Finished]:
        """Until it waits again. The numbers are those of the set."""
        self.waiting, began = None, time.monotonic()
        for event in self.events:
            if isinstance(event, Finished):
                yield Finished(self.numbers[event.number], event.outcome)
            elif isinstance(event, Waiting):
                self._spent = (self._spent + time.monotonic() - began) * (event.progress >= 0)
                # What follows the rounds is not timed. The quickest go first, to show a row sooner.
                progress = event.progress + self._spent * (event.progress == 1)
                self.waiting = self._stages[self.numbers[event.number]], progress
                return
            elif only_start and isinstance(event, Started):
                return
        self.is_alive = False

    def close(self) -> None:
        self.waiting, self.is_alive = None, False
        self.events.close()


class _Group:
    """Processes that are alive together. It adds to `alone` those that may need to be."""

    def __init__(
        self, runner: CellRunner, tasks: Sequence[Task], stages: Sequence[int], alone: set[str]
    ) -> None:
        self._runner, self._tasks, self._stages, self._alone = runner, tasks, stages, alone
        self._name, self._room = uuid.uuid4().hex[:12], runner.limits.memory or 0
        self._processes: list[_Process] = []
        self._at_work: _Process | None = None
        self._start_up_s = 0.0  # for each process

    def results(self, own: list[list[int]], common: list[int], *, further: bool) -> Results:
        """It leaves out what there is no room for."""
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="odearena-")))
            core = own_cores().index(idlest_core())
            self._live = LiveWorkers(scratch / "core", core, self._make_room)
            waiting, began = [common] * bool(common) + own, time.monotonic()
            while count := self._room_for(len(waiting), at_least=1 + bool(common)):
                wave = [self._process(each, further or each is common) for each in waiting[:count]]
                self._processes += [stack.enter_context(closing(each)) for each in wave]
                del waiting[:count]
                for only_start in (True, False):
                    for process in wave:
                        yield from self._turn(process, only_start=only_start)
            self._start_up_s = (time.monotonic() - began) / len(self._processes)
            first = self._processes[0] if common else None
            last_stage = -1
            for process in in_turns(self._processes, self._live.core_file):
                assert process.waiting
                if process is not first:
                    last_stage = max(last_stage, process.waiting[0])
                elif process.waiting[0] > last_stage and len(self._alive) == 1:
                    break  # no one is left to compare it with
                yield from self._turn(process)

    def _process(self, numbers: list[int], is_further: bool) -> _Process:
        tasks = [self._tasks[number] for number in numbers]
        events = self._runner.events(tasks, self._live, is_further=is_further)
        return _Process(events, numbers, self._stages)

    @property
    def _alive(self) -> list[_Process]:
        return [each for each in self._processes if each.is_alive]

    def _room_for(self, waiting: int, at_least: int) -> int:
        """How many to start next: one for each core, if they can be as large as the largest."""
        largest = max((each.memory for each in self._live.workers), default=0)
        fitting = int((self._room - self._live.memory) // largest) if largest else 2
        count = min(usable_cores(), fitting, _MOST_ALIVE - len(self._alive))
        return min(max(count, at_least - len(self._processes), 0), waiting)

    def _turn(self, process: _Process, *, only_start: bool = False) -> Iterator[Finished]:
        self._at_work = process
        for result in process.advance(only_start=only_start):
            if self._may_be_crowded_out(result):
                self._alone.add(self._tasks[result.number].cell.process)
                process.close()
                return
            result.outcome.details |= {
                "set": self._name,
                "stage": self._stages[result.number],
                "start_up_s": self._start_up_s,
            }
            yield result

    def _may_be_crowded_out(self, result: Finished) -> bool:
        """Whether the other processes may be the reason that this row has no answer."""
        outcome = result.outcome
        if outcome.status not in ("failed", "unavailable"):
            return False
        if outcome.status == "failed" and _OUT_OF_MEMORY.search(outcome.reason):
            return len(self._alive) > 1
        # A card in exclusive mode takes one context, and a paused worker keeps its own.
        # XLA may abort when it gets no context, and the row of a crash does not say why.
        is_on_gpu = self._tasks[result.number].cell.device == "gpu"
        has_crashed_on_gpu = is_on_gpu and "lost" in outcome.details
        if has_crashed_on_gpu or says_card_is_busy(outcome.reason):
            # Those that have ended count too, since one may have held the card until a moment ago.
            return len(self._processes) > 1
        return False

    def _make_room(self) -> None:
        """The last to start is the first to go. The one at work has its own limit."""
        others = [each for each in self._alive if each is not self._at_work]
        while others and self._live.memory > self._room:
            others.pop().close()
