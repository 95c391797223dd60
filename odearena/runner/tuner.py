"""Tunes the tolerances of one problem's backends, and in a race drops those that are far behind.

Nothing here is timed for the record, so each core has a backend of its own at work.
"""

import math
import queue
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from odearena.base.hardware import own_cores, usable_cores
from odearena.calls.script import Script
from odearena.execution.cores import cores_from, count_of, thread_variables
from odearena.execution.limits import Limits, default_memory
from odearena.execution.worker import START_UP_S, Worker, WorkerFailure
from odearena.measures.of_scripts.target import target_after
from odearena.measures.task import AnyTask, with_cell
from odearena.measures.tuning import Attempt
from odearena.runner.cell_runner import CellRunner, outcome_of_lost, says_out_of_memory
from odearena.runner.entrant import MAY_GAIN, Entrant, Tried, Tuned
from odearena.runner.race import Race, Showing
from odearena.store.measurement import Outcome
from odearena.timing.attempts import Attempts, Request

_MOST_AT_ONCE = 8
_LOOK_EVERY_S = 0.25
# Once a race has a leader, a backend gets these seconds, and the time of this many of the leader's
# calls. A close rival needs about as many calls for its attempts.
_PATIENCE_S = 20.0
_PATIENCE_CALLS = 50
# A first try that is this many times as slow as the leader is not scored, unless that is cheap.
_HOPELESS = 30
_CHEAP_S = 0.3


class TuningHandler:
    """Answers each request with a backend that is done, and the last with all results.

    Those are a `Tuned` for each of `tasks`, which share a device, a dtype and a batch. `yours` has
    the tasks of a script's own call, if its errors are to be the targets.
    """

    def __init__(
        self,
        runner: CellRunner,
        tasks: Sequence[AnyTask],
        race: Race | None,
        yours: Sequence[AnyTask] = (),
    ) -> None:
        self.tasks = tasks
        self._runner = runner
        self._race = race
        self._yours = yours
        self._steps: Iterator[Tried | list[Tuned]] | None = None
        self._workers: dict[Entrant | None, Worker] = {}
        self._is_closed = False

    def __call__(self, _: int) -> Tried | list[Tuned]:
        if self._steps is None:
            self._steps = self._tune()
        return next(self._steps)

    def close(self) -> None:
        self._is_closed = True
        for worker in list(self._workers.values()):
            worker.kill()
        if self._steps:
            self._threads.shutdown(cancel_futures=True)

    def _tune(self) -> Iterator[Tried | list[Tuned]]:
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE)
        self._cores = own_cores()
        self._memory = self._runner.limits.memory or default_memory()
        tasks = self._with_targets_of_yours()
        by_process: dict[str, list[AnyTask]] = {}
        for task in tasks:
            by_process.setdefault(task.cell.process, []).append(task)
        is_race = self._race is not None
        self._entrants = [
            Entrant(own, self._runner, is_race=is_race) for own in by_process.values()
        ]

        cell = tasks[0].cell
        at_once = min(usable_cores() // count_of(cell.threads), _MOST_AT_ONCE)
        if any(task.cell.device != "cpu" for task in tasks):  # a card may admit only one process
            at_once = 1
        entrants = [each for each in self._entrants if each.measures]
        if not is_race:  # torch's calls are the slowest, and no core should be left alone with them
            entrants.sort(key=lambda entrant: entrant.backend.framework != "torch")
        yield from self._tune_together(entrants, at_once)
        if at_once > 1:
            crowded_out = [each for each in self._entrants if each.has_lost(_lacked_memory)]
            for entrant in crowded_out:
                entrant.start_again()
            yield from self._tune_together(crowded_out, 1)

        showings = self._showings()
        for entrant in self._entrants if self._race else ():
            # One that was dropped early is set against the last leader too, for its row's reason.
            own = entrant.at_best if entrant.is_behind else entrant.showing
            entrant.stand_against(self._leader_over(own, showings))
        if self._race:
            finalists = self._race.finalists(self._showings())
            for entrant in self._entrants:
                entrant.is_finalist = entrant.backend in finalists
        results = {
            (task.cell.label, task.measure): entrant.result(task)
            for entrant in self._entrants
            for task in entrant.tasks
        }
        yield [results[task.cell.label, task.measure] for task in tasks]

    def _tune_together(self, entrants: Sequence[Entrant], at_once: int) -> Iterator[Tried]:
        """Tunes that many at a time, in their order, and yields each that is done."""
        waiting: queue.SimpleQueue[Entrant] = queue.SimpleQueue()
        for entrant in entrants:
            waiting.put(entrant)
        done: queue.SimpleQueue[Entrant | BaseException] = queue.SimpleQueue()

        def work(slot: int) -> None:
            with suppress(queue.Empty):
                while not self._is_closed:
                    entrant = waiting.get_nowait()
                    try:
                        self._tune_one(entrant, slot, self._memory / at_once)
                    except BaseException as error:  # which the command must hear of
                        done.put(error)
                        return
                    done.put(entrant)

        for slot in range(at_once):
            self._threads.submit(work, slot)
        for _ in entrants:
            finished = self._next_done(done)
            if isinstance(finished, BaseException):
                raise finished
            yield finished.tried

    def _next_done(
        self, done: queue.SimpleQueue[Entrant | BaseException]
    ) -> Entrant | BaseException:
        """Waits for it, and meanwhile stops those for which a race has no more patience."""
        while True:
            with suppress(queue.Empty):
                return done.get(timeout=_LOOK_EVERY_S)
            libraries = [each for each in self._showings() if not each.backend.is_baseline]
            if not self._race or not libraries:
                continue
            leader = min(libraries, key=lambda showing: showing.warm_s)
            patience = _PATIENCE_S + _PATIENCE_CALLS * leader.warm_s
            for entrant, worker in list(self._workers.items()):
                if entrant and entrant.seconds_spent > patience:
                    entrant.stop_after(patience, leader)
                    worker.kill()

    def _tune_one(self, entrant: Entrant, slot: int, memory: float) -> None:
        """A worker that is lost costs only the measure in hand."""
        unfinished = list(entrant.measures)
        while unfinished and not entrant.is_out and not self._is_closed:
            try:
                with self._started(entrant.tasks[0], slot, memory) as worker:
                    self._workers[entrant] = worker
                    self._tune_in(worker, entrant, unfinished)
            except WorkerFailure as failure:
                if unfinished:
                    entrant.lose(unfinished.pop(0), self._outcome_of(failure, entrant.tasks[0]))
            finally:
                self._workers.pop(entrant, None)

    def _tune_in(self, worker: Worker, entrant: Entrant, unfinished: list[str]) -> None:
        """Makes the attempts at those measures, and strikes each off the list once it is done."""
        if self._is_closed:  # since this worker was started
            return
        if failure := worker.receive(max(self._runner.limits.timeout, START_UP_S)):
            while unfinished:
                entrant.refuse(unfinished.pop(), failure)
        entrant.begin()
        while unfinished and not entrant.is_out:
            self._tune_measure(worker, entrant, unfinished[0])
            del unfinished[0]

    def _tune_measure(self, worker: Worker, entrant: Entrant, measure: str) -> None:
        tuning = entrant.tunings[measure]
        deadline = time.monotonic() + self._limit(entrant.tasks[0])
        while tol := tuning.next_tolerance():
            began = time.monotonic()
            worker.send(Request(measure, tol, tuning.target, self._hopeless_s(entrant, measure)))
            attempt: Attempt = worker.receive(deadline - began)
            tuning.add(attempt)
            if self._race and measure == entrant.measures[0] and not entrant.may_be_wrong:
                entrant.stand_against(self._leader_over(entrant.at_best, self._showings()))
            now = time.monotonic()
            if entrant.is_out or now + (now - began) > deadline:
                return

    def _hopeless_s(self, entrant: Entrant, measure: str) -> float:
        """The time of a call beyond which the entrant would be dropped at any tolerance."""
        showings = self._showings()
        if not showings or measure != entrant.measures[0] or entrant.tunings[measure].attempts:
            return math.inf
        seconds = max(_HOPELESS * min(each.warm_s for each in showings), _CHEAP_S)
        at_best = Showing(entrant.backend, 0.0, seconds / MAY_GAIN)
        return seconds if self._leader_over(at_best, showings) else math.inf

    def _showings(self) -> list[Showing]:
        return [showing for entrant in self._entrants if (showing := entrant.showing)]

    def _leader_over(self, own: Showing | None, showings: Sequence[Showing]) -> Showing | None:
        return self._race.leader_over(own, showings) if self._race and own else None

    def _with_targets_of_yours(self) -> list[AnyTask]:
        """Gives the tasks, each with the error of the script's own call if that is right."""
        targets: dict[str, float] = {}
        if self._yours:
            # If it crashes, so will its own row, and the others keep the default target.
            with suppress(WorkerFailure), self._started(self._yours[0], 0, self._memory) as worker:
                self._workers[None] = worker
                if not worker.receive(START_UP_S):
                    for task in self._yours:
                        targets |= self._target_of(task, worker)
            self._workers.pop(None, None)
        return [
            with_cell(task, target=targets.get(task.measure, task.cell.target))
            for task in self.tasks
        ]

    def _target_of(self, yours: AnyTask, worker: Worker) -> dict[str, float]:
        def attempt_at(tol: float) -> Attempt:
            worker.send(Request(yours.measure, tol, None))
            attempt: Attempt = worker.receive(self._limit(yours))
            return attempt

        assert isinstance(yours.cell.problem, Script)
        target = target_after(yours.cell, yours.cell.problem, attempt_at)
        return {yours.measure: target} if target else {}

    def _started(self, task: AnyTask, slot: int, memory: float) -> Worker:
        cell = task.cell
        count = count_of(cell.threads)
        return Worker(
            Attempts(cell, self._runner.references_of(task)),
            Limits(math.inf, memory),
            variables={**cell.variables, **thread_variables(cell.threads)},
            cores=cores_from(slot * count, count, self._cores),
            log=self._runner.log_of(task),
        )

    def _limit(self, task: AnyTask) -> float:
        return min(self._runner.limits.timeout, task.cell.budget)

    def _outcome_of(self, failure: WorkerFailure, task: AnyTask) -> Outcome:
        if failure.status == "timeout":
            limit = self._limit(task)
            flag = "--budget" if limit == task.cell.budget else "--timeout"
            return Outcome("timeout", f"it was stopped after {limit:g} s; raise {flag}")
        return outcome_of_lost(failure, self._runner.log_of(task))


def _lacked_memory(reason: str) -> bool:
    """Workers that are tuned together each have only a share of --memory."""
    return says_out_of_memory(reason) or "--memory" in reason
