"""Has one problem's cells measured in workers. A hang or a crash costs only the task in hand."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import UnavailableError, UnsupportedError
from odearena.base.hardware import here, own_cores
from odearena.base.terminal import tell
from odearena.execution.cores import count_of
from odearena.execution.limits import Limits
from odearena.execution.log import own_log, where
from odearena.execution.turns import LiveWorkers
from odearena.execution.worker import START_UP_S, Worker, WorkerFailure
from odearena.measures.failures import outcome_of
from odearena.measures.task import Task, references_for
from odearena.programs import runtime
from odearena.store.folder import safe_name
from odearena.store.imports import Fingerprint
from odearena.store.measurement import TIMED, Outcome
from odearena.timing.bench import Bench
from odearena.timing.process import Benches, Finished, Provisional, Waiting


class Started(NamedTuple):
    """A worker is importing its libraries, and others can be started meanwhile."""


Events = Generator[Started | Waiting | Finished, None, None]

_QUIET = 0.5  # cores that other processes may keep busy, for a cell to count as alone
_TELL_EVERY_S = 5  # of a worker's own time


class CellRunner:
    """It solves the references that the tasks need. `limits` are for each task."""

    def __init__(self, tasks: Sequence[Task], limits: Limits, logs: Path) -> None:
        self._problem, self.limits, self.logs = tasks[0].cell.problem, limits, logs
        self._references = references_for(tasks)

    def with_memory(self, memory: float) -> "CellRunner":
        other = copy(self)
        other.limits = self.limits._replace(memory=memory)
        return other

    @property
    def unsolved(self) -> list[str]:
        name, failures = self._problem.name, self._references.failures
        return [f"{name}: the reference cannot be solved: {why}" for why in failures.values()]

    @property
    def notes(self) -> list[str]:
        return [f"{self._problem.name}: {note}" for note in self._references.notes]

    def events(
        self,
        tasks: Sequence[Task],
        live: LiveWorkers,
        *,
        with_costs: bool = True,
        is_further: bool = False,
    ) -> Events:
        """Measures tasks that share a process. Each gets one `Finished`, by its place in `tasks`.

        The worker is paused while this generator is at a `Waiting`, and `next` gives it its turn.
        So any number of cells take turns by being advanced in turns.
        """
        pending = {}
        for number, task in enumerate(tasks):
            if obstacle := _obstacle(task):
                yield Finished(number, _placed(task, outcome_of(obstacle)))
            else:
                pending[number] = task
        if not pending:
            return
        members = self._references.members[: tasks[0].cell.batch]
        bench = Bench(replace(self._references, members=members), fresh_process=True)
        bench.with_costs, bench.is_further = with_costs and not is_further, is_further
        benches = Benches(pending, bench, live.core_file, own_cores())
        log = own_log(self.logs / f"{safe_name(tasks[0].cell.process)}.log")
        started = time.time()
        paths: dict[str, str] = {}  # of the packages that its workers have imported so far
        code: list[Fingerprint] | None = None
        with closing(_Timing(benches, self.limits, live, log).events()) as events:
            for event in events:
                if isinstance(event, Finished):
                    details = event.outcome.details
                    own = {name: x["path"] for name, x in details.get("imported", {}).items()}
                    if code is None or not own.items() <= paths.items():
                        paths |= own
                        code = tasks[0].cell.backend.fingerprints(paths, started)
                    details["code"] = code
                    event = Finished(
                        event.number, self._explained(tasks[event.number], event.outcome)
                    )
                yield event

    def _explained(self, task: Task, outcome: Outcome) -> Outcome:
        reason, has_no_answer = outcome.reason, outcome.status in ("failed", "timeout")
        is_explicit = self._references.survey.stiff and not task.cell.backend.stiff
        if is_explicit and has_no_answer:
            reason += " (a stiff problem wants an implicit method)"
        if has_no_answer and (why := task.why_unscored(self._references)):
            reason += f"; and {why}"
        return _placed(task, replace(outcome, reason=reason))


class _Timing:
    """Starts workers until each task has an outcome. Only their own turns count against limits."""

    def __init__(self, benches: Benches, limits: Limits, live: LiveWorkers, log: Path) -> None:
        self._benches, self._limits, self._live, self._log = benches, limits, live, log
        self._pending = benches.tasks  # so that the next worker is given only those that are left
        self._budget, self._spent = max(task.cell.budget for task in self._pending.values()), 0.0

    def events(self) -> Events:
        cell = next(iter(self._pending.values())).cell
        variables = runtime.environment(cell.backend.framework, cell.device, stock=cell.stock)
        while self._pending:
            how = (self._limits, cell.threads, variables, self._log)
            with self._live.started(self._benches, *how) as worker:
                yield Started()
                lost = yield from self._of_one(worker)
            for event in lost:
                del self._pending[event.number]
                yield event

    def _of_one(self, worker: Worker) -> Generator[Waiting | Finished, None, list[Finished]]:
        """Yields what the worker does, and returns what is lost with it."""
        count = len(self._pending)
        while self._pending:
            limit = max(self._limits.timeout, START_UP_S)
            try:
                event = worker.receive(limit)
            except WorkerFailure as failure:
                # One that cannot even import its library will fare no better with the next task.
                numbers = [*self._pending][: None if len(self._pending) == count else 1]
                return [Finished(number, self._outcome_of(failure, limit)) for number in numbers]
            if isinstance(event, Waiting):
                event = yield from self._of_task(worker, event)
            if isinstance(event, list):
                return event
            del self._pending[event.number]
            yield event
        worker.wait(2)  # lets pytest finish the log
        return []

    def _of_task(
        self, worker: Worker, event: Waiting
    ) -> Generator[Waiting, None, Finished | list[Finished]]:
        """Gives the task its turns. It returns a list if the worker was lost."""
        timeout, used, number = self._limits.timeout, 0.0, event.number
        before, load, kept, is_lost, told_at = None, 0.0, None, False, 0.0
        news: Waiting | Provisional | Finished = event
        while not isinstance(news, Finished):
            if isinstance(news, Waiting):
                if before and news.progress == 1:
                    load = self._live.spent().other_load(before)
                if news.news and used >= told_at + _TELL_EVERY_S:
                    cell, measure = self._pending[number]
                    tell(f"{cell.problem.name} {cell.backend.name} {measure}: {news.news}")
                    told_at = used
                with worker.paused():
                    yield news
                before = before or self._live.spent()
            limit = min(timeout - used, left := self._budget - self._spent)
            if isinstance(news, Provisional):
                kept = news.outcome
            else:
                worker.send(limit)
            began = time.monotonic()
            try:
                news = worker.receive(limit)
            except WorkerFailure as failure:
                if not kept:
                    self._spent += time.monotonic() - began
                    if failure.status == "timeout":
                        return self._out_of_time(by_budget=left <= timeout - used)
                    return [Finished(number, self._outcome_of(failure, limit))]
                news, is_lost = Finished(number, _without_second_look(kept, failure)), True
            took = time.monotonic() - began
            self._spent, used = self._spent + took, used + took
        share = max(used / timeout, self._spent / self._budget)
        news.outcome.details |= {"share_of_time_limit": share, "seconds": used}
        if news.outcome.status in TIMED:
            news.outcome.values |= {"alone": load < _QUIET, "other_load": load}
        return [news] if is_lost else news

    def _outcome_of(self, failure: WorkerFailure, limit: float) -> Outcome:
        if failure.status == "timeout":
            return Outcome("timeout", f"it had not started after {limit:g} s")
        return Outcome.lost("failed", failure.reason + f"; {where(self._log)}" * failure.is_crash)

    def _out_of_time(self, *, by_budget: bool) -> list[Finished]:
        (first, stopped), *rest = self._pending.items()
        if by_budget:
            cut = f"the cell's budget of {self._budget:g} s ran out; raise --budget"
            return [Finished(number, Outcome("timeout", cut)) for number in self._pending]
        late = f"it was stopped after {self._limits.timeout:g} s; raise --timeout or loosen --tol"
        untried = f"not tried, since it ran past --timeout at tol {stopped.cell.tol:g}"
        return [Finished(first, Outcome("timeout", late))] + [
            Finished(number, Outcome("timeout", untried))
            for number, task in rest
            if task.measure == stopped.measure and task.cell.tol < stopped.cell.tol
        ]


def _obstacle(task: Task) -> Exception | None:
    cell, ref = task.cell, task.cell.backend
    try:  # a user's file may itself make what it requires importable
        ref = ref if ref.is_builtin else replace(ref, requires=())
        runtime.require_usable(ref, cell.device, cell.dtype)
    except (UnavailableError, UnsupportedError) as error:
        return error
    return UnsupportedError(cause) if (cause := task.obstacle()) else None


def _without_second_look(outcome: Outcome, failure: WorkerFailure) -> Outcome:
    ending = "it ran out of time" if failure.status == "timeout" else failure.reason
    parts = [
        outcome.reason or "its error is large for its tolerance",
        f"at a tighter one, {ending}",
    ]
    return replace(outcome, reason="; ".join(parts))


def _placed(task: Task, outcome: Outcome) -> Outcome:
    """A copy, since one outcome can stand for several tasks."""
    values = outcome.values | here()._asdict() | {"threads": count_of(task.cell.threads)}
    return replace(outcome, values=values, details={**outcome.details})
