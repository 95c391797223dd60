"""Sees one cell through, so that a hang or a crash costs only the measurement in hand."""

import json
import pickle
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from odearena.files import write_atomically
from odearena.frameworks import runtime
from odearena.measure.cell import Task
from odearena.measure.plugin import Job
from odearena.results.measurement import TIMED, Outcome
from odearena.workers.child import START_UP_S, Child, OverMemoryError
from odearena.workers.log import where
from odearena.workers.usage import default_memory
from odearena.workers.warm import Limits

_WORKER = "odearena.runner.worker"
_QUIET = 0.5  # cores that other processes may keep busy, for a cell to count as alone


class Turns(NamedTuple):
    """How a cell shares the machine with another."""

    # Returns when the task may go on. Its progress is −1 before its first call, then 0 to 1.
    wait: Callable[[Task, float], None]
    core_file: Path


class Supervisor:
    """`limits` are for each of the job's tasks, and `budget` for all of them together."""

    def __init__(
        self, job: Job, limits: Limits, budget: float, log: Path, turns: Turns | None = None
    ) -> None:
        self._job, self._timeout, self._budget, self._log = job, limits.timeout, budget, log
        self._turns, self._memory = turns, limits.memory or default_memory()
        self._pending = list(job.tasks)
        self._spent = 0.0

    def outcomes(self) -> Iterator[tuple[Task, Outcome]]:
        """One for each task, as it finishes."""
        while self._pending:
            for task, outcome in self._one_process():
                self._pending.remove(task)
                yield task, outcome

    def _one_process(self) -> Iterator[tuple[Task, Outcome]]:
        core_file = self._turns.core_file if self._turns else None
        job = replace(self._job, tasks=tuple(self._pending), core_file=core_file)
        cell, log = job.tasks[0].cell, self._log
        framework = cell.backend.load().framework
        variables = runtime.environment(framework, cell.device, stock=cell.stock)
        with tempfile.TemporaryDirectory(prefix="odearena-") as scratch:
            write_atomically(job_file := Path(scratch, "job.pickle"), pickle.dumps(job))
            with Child(_WORKER, str(job_file), variables, log, scratch=scratch) as child:
                lost = yield from self._listen(child, job)
        yield from lost

    def _listen(
        self, child: Child, job: Job
    ) -> Generator[tuple[Task, Outcome], None, list[tuple[Task, Outcome]]]:
        """Yields what the process finishes, and returns what is lost with it."""
        running, progress, used, before = False, -1.0, 0.0, child.usage.spent()
        while self._pending:
            left = self._budget - self._spent
            limit = min(self._timeout - used, left) if running else max(self._timeout, START_UP_S)
            if running:
                if self._turns:
                    self._turns.wait(self._pending[0], progress)
                before = child.usage.spent() if progress < 0 else before
                child.tell(json.dumps(limit))
            began = time.monotonic()
            try:
                event = child.next_event(limit, self._memory)
                cause = "" if event else f"its process {child.ending()}; {where(self._log)}"
            except OverMemoryError as error:
                event, cause = None, str(error)
            except TimeoutError:
                if running:
                    self._spent += limit
                    return self._out_of_time(by_budget=left <= self._timeout - used)
                return self._lost(job, Outcome("timeout", f"it had not started after {limit:g} s"))
            took = (time.monotonic() - began) * running
            self._spent, used = self._spent + took, used + took
            if event is None:
                crash = Outcome.lost("failed", cause)
                return [(self._pending[0], crash)] if running else self._lost(job, crash)
            running, progress = "finished" not in event, event.get("paused", -1.0)
            if not running:
                outcome = Outcome(**event["outcome"])
                share, used = max(used / self._timeout, self._spent / self._budget), 0.0
                outcome.details["share_of_time_limit"] = share
                if outcome.status in TIMED:
                    load = child.usage.spent().other_load(before)
                    outcome.values |= {"alone": load < _QUIET, "other_load": load}
                yield job.tasks[event["finished"]], outcome
        child.ending(patience=2)  # lets pytest finish the log
        return []

    def _lost(self, job: Job, outcome: Outcome) -> list[tuple[Task, Outcome]]:
        """A process that cannot even import its library will fare no better with the next task."""
        never_started = len(self._pending) == len(job.tasks)
        return [(task, outcome) for task in self._pending[: None if never_started else 1]]

    def _out_of_time(self, *, by_budget: bool) -> list[tuple[Task, Outcome]]:
        stopped, *rest = self._pending
        if by_budget:
            cut = f"the cell's budget of {self._budget:g} s ran out; raise --budget"
            return [(task, Outcome("timeout", cut)) for task in self._pending]
        late = f"it was stopped after {self._timeout:g} s; raise --timeout or loosen --tol"
        untried = f"not tried, since it ran past --timeout at tol {stopped.cell.tol:g}"
        return [(stopped, Outcome("timeout", late))] + [
            (task, Outcome("timeout", untried))
            for task in rest
            if task.measure == stopped.measure and task.cell.tol < stopped.cell.tol
        ]
