"""Has one problem's cells measured in workers. A hang or a crash costs only the task in hand."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from odearena.errors import UnavailableError, UnsupportedError
from odearena.execution.limits import Limits
from odearena.execution.log import own_log, where
from odearena.execution.worker import START_UP_S, Worker, WorkerFailure
from odearena.frameworks import runtime
from odearena.hardware import here
from odearena.measure.cell import Task
from odearena.measure.plugin import Benches, Finished, Waiting
from odearena.measure.references import references_for
from odearena.measure.scoring import outcome_of
from odearena.measure.trial import Bench
from odearena.store.folder import safe_name
from odearena.store.measurement import TIMED, Outcome

Events = Generator[Waiting | Finished, None, None]

_QUIET = 0.5  # cores that other processes may keep busy, for a cell to count as alone


class CellRunner:
    """It solves the references that the tasks need. `limits` are for each task."""

    def __init__(self, tasks: Sequence[Task], limits: Limits, logs: Path) -> None:
        self._problem, self._limits, self._logs = tasks[0].cell.problem, limits, logs
        self._references = references_for(tasks)

    @property
    def unsolved(self) -> list[str]:
        name, failures = self._problem.name, self._references.failures
        return [f"{name}: the reference cannot be solved: {why}" for why in failures.values()]

    def log_of(self, task: Task) -> Path:
        return self._logs / f"{safe_name(task.cell.process)}.log"

    def events(
        self, tasks: Sequence[Task], core_file: Path | None = None, *, with_costs: bool = True
    ) -> Events:
        """Measures tasks that share a process. Each gets one `Finished`, by its place in `tasks`.

        The worker is at rest while this generator is, and `next` gives it its turn. So any number
        of cells take turns by being advanced in turns. Those that do share a `core_file`, and then
        wait between their warm rounds too.
        """
        pending = {}
        for number, task in enumerate(tasks):
            if obstacle := _obstacle(task):
                yield Finished(number, _placed(outcome_of(obstacle)))
            else:
                pending[number] = task
        if not pending:
            return
        members = self._references.members[: tasks[0].cell.batch]
        bench = Bench(replace(self._references, members=members), fresh_process=True)
        bench.with_costs = with_costs
        benches, log = Benches(pending, bench, core_file), own_log(self.log_of(tasks[0]))
        with closing(_Timing(benches, self._limits, log).events()) as events:
            for event in events:
                if isinstance(event, Finished):
                    event = Finished(
                        event.number, self._explained(tasks[event.number], event.outcome)
                    )
                yield event

    def _explained(self, task: Task, outcome: Outcome) -> Outcome:
        reason, has_no_answer = outcome.reason, outcome.status in ("failed", "timeout")
        is_explicit = self._references.survey.stiff and not task.cell.backend.stiff
        if is_explicit and (has_no_answer or outcome.status == "inaccurate"):
            reason += " (a stiff problem wants an implicit method)"
        if has_no_answer and (why := self._references.why_unscored(task)):
            reason += f"; and {why}"
        return _placed(replace(outcome, reason=reason))


class _Timing:
    """Starts workers until each task has an outcome. Only their own turns count against limits."""

    def __init__(self, benches: Benches, limits: Limits, log: Path) -> None:
        self._benches, self._limits, self._log = benches, limits, log
        self._pending = benches.tasks  # so that the next worker is given only those that are left
        self._budget, self._spent = max(task.cell.budget for task in self._pending.values()), 0.0

    def events(self) -> Events:
        cell = next(iter(self._pending.values())).cell
        variables = runtime.environment(cell.backend.framework, cell.device, stock=cell.stock)
        while self._pending:
            with Worker(self._benches, self._limits, variables=variables, log=self._log) as worker:
                lost = yield from self._of_one(worker)
            for event in lost:
                del self._pending[event.number]
                yield event

    def _of_one(self, worker: Worker) -> Generator[Waiting | Finished, None, list[Finished]]:
        """Yields what the worker does, and returns what is lost with it."""
        timeout, count = self._limits.timeout, len(self._pending)
        running, used, before = False, 0.0, worker.usage.spent()
        while self._pending:
            left = self._budget - self._spent
            limit = min(timeout - used, left) if running else max(timeout, START_UP_S)
            if running:
                before = before if used else worker.usage.spent()
                worker.send(limit)
            began = time.monotonic()
            try:
                event = worker.receive(limit)
            except WorkerFailure as failure:
                self._spent += (time.monotonic() - began) * running
                if running and failure.status == "timeout":
                    return self._out_of_time(by_budget=left <= timeout - used)
                # One that cannot even import its library will fare no better with the next task.
                never_started = not running and len(self._pending) == count
                outcome = self._outcome_of(failure, limit)
                return [
                    Finished(n, outcome) for n in [*self._pending][: None if never_started else 1]
                ]
            took = (time.monotonic() - began) * running
            self._spent, used, running = self._spent + took, used + took, isinstance(event, Waiting)
            if not running:
                share, used = max(used / timeout, self._spent / self._budget), 0.0
                event.outcome.details["share_of_time_limit"] = share
                if event.outcome.status in TIMED:
                    load = worker.usage.spent().other_load(before)
                    event.outcome.values |= {"alone": load < _QUIET, "other_load": load}
                del self._pending[event.number]
            yield event
        worker.wait(2)  # lets pytest finish the log
        return []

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
    return UnsupportedError(cause) if (cause := cell.lacks(task.measure)) else None


def _placed(outcome: Outcome) -> Outcome:
    """A copy, since one outcome can stand for several tasks."""
    return replace(outcome, values=outcome.values | here()._asdict(), details={**outcome.details})
