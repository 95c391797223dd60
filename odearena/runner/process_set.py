"""Measures a set: a fresh process for each of a problem's backends, all alive and taking turns.

If they do not fit in memory together, they go in groups. The later groups take along a backend of
the first, the common backend, so that the times of any two rows can still be compared. A process
that fails for want of memory, or of a card that another holds, is measured again alone.

A task is known by its number in the set, and a process by the list of its tasks' numbers.
"""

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
from odearena.measures.task import AnyTask
from odearena.runner.cell_runner import CellRunner, Events, Reuse, Started, says_out_of_memory
from odearena.timing.process import Finished, Waiting

_MOST_ALIVE = 32
_LARGEST_START = 4e9  # bytes that a process is assumed to need, before any has been weighed

Results = Generator[Finished, None, None]


class SetHandler:
    """Answers a request with the next outcomes, which need not be of the task that it names.

    `stages` has a number for each task. Tasks of one stage take turns, and the lower go first.
    The runner strikes what it has stored off `pending`, so that a new copy goes on from there.

    With `reuse`, a backend has one process for all the set's problems.
    """

    def __init__(
        self,
        runner: CellRunner,
        tasks: Sequence[AnyTask],
        stages: Sequence[int],
        *,
        further: bool,
        reuse: Reuse | None = None,
    ) -> None:
        self.tasks = tasks
        self._reuse = reuse
        self.further = further
        self.pending = set(range(len(tasks)))
        self._runner = runner
        self._stages = stages
        self._results: Results | None = None

    def __call__(self, _: int) -> list[Finished]:
        if self._results is None:
            self._unmeasured = set(self.pending)
            self._results = self._in_groups()
        results = [next(self._results)]
        if not self._unmeasured:
            results.extend(self._results)  # which lets the processes end in good order
        return results

    def close(self) -> None:
        if self._results:
            self._results.close()

    def _in_groups(self) -> Results:
        """Measures one group after another, until every task has an outcome."""
        # The limit is taken once, since less is free with each process that lives.
        runner = self._runner.with_memory(self._runner.limits.memory or default_memory())
        unmeasured = self._unmeasured
        needs_to_be_alone: set[int] = set()  # tasks
        ok_results: list[Finished] = []
        has_room_for_common = True
        while unmeasured:
            processes = self._by_process(unmeasured)
            members = {
                name: numbers
                for name, numbers in processes.items()
                if needs_to_be_alone.isdisjoint(numbers)
            }
            common: list[int] = []
            if not members:
                members = dict([processes.popitem()])
            elif has_room_for_common:
                common = self._common_process(ok_results, members)

            count_before = len(unmeasured)
            group = _Group(runner, self.tasks, self._stages, needs_to_be_alone, self._reuse)
            results = group.results(list(members.values()), common, further=self.further)
            with closing(results):
                for result in results:
                    if result.outcome.status == "ok":
                        ok_results.append(result)
                    unmeasured.discard(result.number)
                    yield result
            # If nothing new was measured, the common backend has left room for no other.
            has_room_for_common = len(unmeasured) < count_before

    def _by_process(self, numbers: set[int]) -> dict[object, list[int]]:
        """Sorts tasks into their processes, each in the order of its stages."""
        processes: dict[object, list[int]] = {}
        for number in sorted(numbers):
            cell = self.tasks[number].cell
            name = cell.shared_process if self._reuse else cell.process
            processes.setdefault(name, []).append(number)
        for of_process in processes.values():
            of_process.sort(key=lambda number: self._stages[number])
        return processes

    def _common_process(
        self, ok_results: list[Finished], members: Mapping[object, list[int]]
    ) -> list[int]:
        """Chooses the tasks of the common backend for a group with these members, if there is one.

        It is the backend of the first group that was right in most of the members' stages, and
        among those the quickest.
        """
        if not ok_results:
            return []
        wanted_stages = {self._stages[number] for numbers in members.values() for number in numbers}
        first_group = ok_results[0].outcome.details["set"]
        seconds = {
            number: outcome.details["seconds"]
            for number, outcome in ok_results
            if outcome.details["set"] == first_group
        }
        candidates = []
        for name, (first, *rest) in self._by_process(set(seconds)).items():
            later = [number for number in rest if self._stages[number] in wanted_stages]
            if name not in members and (later or self._stages[first] in wanted_stages):
                # Its first task always comes along, so that the first calls are as they were.
                candidates.append([first, *later])

        def merit(numbers: list[int]) -> tuple[int, float]:
            return len(numbers), -sum(seconds[number] for number in numbers)

        return max(candidates, key=merit, default=[])


class _CellProcess:
    """One of a group's processes, as `in_turns` sees it. `numbers` are those of its tasks."""

    def __init__(self, events: Events, numbers: list[int], stages: Sequence[int]) -> None:
        self._events = events
        self.numbers = numbers
        self._stages = stages
        self.waiting: tuple[int, float] | None = None  # its stage, and its progress in that
        self.is_alive = True
        self._seconds_on_task = 0.0

    def advance(self, *, only_start: bool = False) -> Iterator[Finished]:
        """Lets the process work until it waits again, and yields the tasks that it finishes.

        With `only_start`, it returns as soon as the worker is at something that is not timed.
        """
        self.waiting = None
        began = time.monotonic()
        for event in self._events:
            if isinstance(event, Finished):
                yield Finished(self.numbers[event.number], event.outcome)
            elif isinstance(event, Waiting):
                self._wait(event, time.monotonic() - began)
                return
            elif only_start and isinstance(event, Started):
                return
        self.is_alive = False

    def _wait(self, event: Waiting, seconds_of_turn: float) -> None:
        progress = event.progress
        if progress < 0:  # a new task begins
            self._seconds_on_task = 0.0
        else:
            self._seconds_on_task += seconds_of_turn
        # What follows the rounds is not timed. The quickest go first, to show a row sooner.
        if progress == 1:
            progress += self._seconds_on_task
        self.waiting = (self._stages[self.numbers[event.number]], progress)

    def close(self) -> None:
        self.waiting = None
        self.is_alive = False
        self._events.close()


class _Group:
    """Processes that are alive together.

    It adds to `needs_to_be_alone` the tasks of each that the others may have crowded out.
    """

    def __init__(
        self,
        runner: CellRunner,
        tasks: Sequence[AnyTask],
        stages: Sequence[int],
        needs_to_be_alone: set[int],
        reuse: Reuse | None,
    ) -> None:
        self._reuse = reuse
        self._runner = runner
        self._tasks = tasks
        self._stages = stages
        self._needs_to_be_alone = needs_to_be_alone
        self._name = uuid.uuid4().hex[:12]
        self._memory_limit = runner.limits.memory or 0
        self._processes: list[_CellProcess] = []
        self._at_work: _CellProcess | None = None
        self._start_up_s = 0.0  # for each process

    def results(self, members: list[list[int]], common: list[int], *, further: bool) -> Results:
        """Measures the members and any common backend, as far as there is room for them."""
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="odearena-")))
            core = own_cores().index(idlest_core())
            self._live = LiveWorkers(scratch / "core", core, self._make_room)
            yield from self._start(stack, members, common, further=further)

            common_process = self._processes[0] if common else None
            last_stage = -1  # that a member has reached
            for process in in_turns(self._processes, self._live.core_file):
                assert process.waiting
                stage, _ = process.waiting
                if process is not common_process:
                    last_stage = max(last_stage, stage)
                elif stage > last_stage and len(self._alive) == 1:
                    break  # no one is left to compare it with
                yield from self._turns_together(self._building_with(process))

    def _building_with(self, process: _CellProcess) -> list[_CellProcess]:
        """Returns the process, and those that can build meanwhile since none of that is timed."""
        assert process.waiting
        if not self._reuse or process.waiting[1] >= 0:
            return [process]
        alike = [each for each in self._processes if each.waiting == process.waiting]
        return alike[: usable_cores()]

    def _turns_together(self, processes: Sequence[_CellProcess]) -> Iterator[Finished]:
        """Sets all of them to work that is not timed, before any of them is waited for."""
        for process in processes if len(processes) > 1 else ():
            yield from self._turn(process, only_start=True)
        for process in processes:
            if process.is_alive and not (process.waiting and len(processes) > 1):
                yield from self._turn(process)

    def _start(
        self, stack: ExitStack, members: list[list[int]], common: list[int], *, further: bool
    ) -> Iterator[Finished]:
        """Starts the processes in waves, while there is room. `stack` will close them."""
        began = time.monotonic()
        unstarted = [common, *members] if common else list(members)
        at_least = 2 if common else 1
        while count := self._size_of_next_wave(len(unstarted), at_least):
            wave = []
            for numbers in unstarted[:count]:
                process = self._process(numbers, is_further=further or numbers is common)
                wave.append(stack.enter_context(closing(process)))
            self._processes += wave
            del unstarted[:count]
            yield from self._turns_together(wave)
        self._start_up_s = (time.monotonic() - began) / len(self._processes)

    def _process(self, numbers: list[int], *, is_further: bool) -> _CellProcess:
        tasks = [self._tasks[number] for number in numbers]
        events = self._runner.events(tasks, self._live, is_further=is_further, reuse=self._reuse)
        return _CellProcess(events, numbers, self._stages)

    @property
    def _alive(self) -> list[_CellProcess]:
        return [process for process in self._processes if process.is_alive]

    def _size_of_next_wave(self, unstarted: int, at_least: int) -> int:
        """Returns how many to start next: one for each core, if each can be as large as any so far.

        The group gets `at_least` processes in all, whether or not they seem to fit.
        """
        largest = max((worker.memory for worker in self._live.workers), default=0)
        if largest:
            fitting = int((self._memory_limit - self._live.memory) // largest)
        else:
            fitting = max(int(self._memory_limit // _LARGEST_START), 2)
        count = min(usable_cores(), fitting, _MOST_ALIVE - len(self._alive))
        return min(max(count, at_least - len(self._processes), 0), unstarted)

    def _turn(self, process: _CellProcess, *, only_start: bool = False) -> Iterator[Finished]:
        """Gives the process one turn, and yields what it finishes in that."""
        self._at_work = process
        for result in process.advance(only_start=only_start):
            if self._may_be_crowded_out(result):
                self._needs_to_be_alone.update(process.numbers)
                process.close()
                return
            result.outcome.details |= {
                "set": self._name,
                "stage": self._stages[result.number],
                "start_up_s": self._start_up_s,
            }
            yield result

    def _may_be_crowded_out(self, result: Finished) -> bool:
        """Tells whether the other processes may be the reason that this row has no answer."""
        outcome = result.outcome
        if outcome.status not in ("failed", "unavailable"):
            return False
        if outcome.status == "failed" and says_out_of_memory(outcome.reason):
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
        """Closes processes until the rest fit in memory, the last to start first.

        The one at work stays, since it has its own limit.
        """
        others = [process for process in self._alive if process is not self._at_work]
        while others and self._live.memory > self._memory_limit:
            others.pop().close()
