"""Has one problem's cells measured in workers. A hang or a crash costs only the task in hand."""

import re
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import UnavailableError, UnsupportedError
from odearena.base.hardware import here, own_cores
from odearena.base.terminal import tell
from odearena.catalog.backend_ref import BackendRef
from odearena.execution.cores import count_of
from odearena.execution.limits import Limits
from odearena.execution.log import own_log, where
from odearena.execution.turns import LiveWorkers
from odearena.execution.worker import START_UP_S, Worker, WorkerFailure
from odearena.measures.failures import outcome_of
from odearena.measures.references import References, ReferenceWork
from odearena.measures.task import AnyTask, Task, reference_work_for, references_for
from odearena.programs import runtime
from odearena.store.folder import safe_name
from odearena.store.imports import Fingerprint
from odearena.store.measurement import TIMED, Outcome
from odearena.timing.bench import Bench, Wish
from odearena.timing.process import Benches, Finished, Provisional, Waiting, Wanting


class Started(NamedTuple):
    """A worker is at something that is not timed, and others can be set to work meanwhile."""


class Reuse(NamedTuple):
    """Asks for warm times alone. A process may then serve several problems.

    It keeps its compiled code in `folder`, and uses what earlier processes have left there.
    """

    folder: Path | None


_Block = Callable[[], AbstractContextManager[object]]
Events = Generator[Started | Waiting | Finished, None, None]

_QUIET = 0.5  # cores that other processes may keep busy, for a cell to count as alone
# A card's memory cannot be watched from outside, and the system may act before we do.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|RESOURCE_EXHAUSTED|ALLOC_FAILED|MemoryError|signal 9 ", re.I
)
_TELL_EVERY_S = 5  # of a worker's own time


class CellRunner:
    """Measures the tasks of one problem, each within `limits`.

    Making a runner solves the references that those tasks need. With `later`, it solves only what
    must precede the timing, and the rest within that block when a row asks for it.
    """

    def __init__(
        self,
        tasks: Sequence[AnyTask],
        limits: Limits,
        logs: Path,
        later: _Block | None = None,
    ) -> None:
        self.limits = limits
        self.logs = logs
        name = tasks[0].cell.problem.name
        self._unfinished: dict[str, tuple[ReferenceWork, _Block]] = {}
        if later and isinstance(tasks[0], Task):
            work = reference_work_for(tasks, is_lazy=True)
            self._unfinished[name] = (work, later)
            self._references = {name: work.references}
        else:
            self._references = {name: references_for(tasks)}

    def with_memory(self, memory: float) -> "CellRunner":
        """Returns a copy with this memory limit, which shares the references."""
        other = copy(self)
        other.limits = self.limits._replace(memory=memory)
        return other

    def joined(self, others: Iterable["CellRunner"]) -> "CellRunner":
        """Returns a copy that can measure the others' problems too."""
        both = copy(self)
        for other in others:
            both._references = both._references | other._references
            both._unfinished = both._unfinished | other._unfinished
        return both

    def grant(self, task: AnyTask, wish: Wish) -> References:
        """Does what a row has asked for, unless an earlier one has, and returns its references."""
        work, block = self._unfinished[task.cell.problem.name]
        with block():
            if wish == "waiting":
                work.solve_waiting()
            else:
                work.tighten()
        return self.references_of(task)

    def references_of(self, task: AnyTask) -> References:
        """Returns those of the task's problem, with as many members as its batch has."""
        references = self._references[task.cell.problem.name]
        return replace(references, members=references.members[: task.cell.batch])

    def log_of(self, task: AnyTask) -> Path:
        """Returns the file to which the task's workers print."""
        return own_log(self.logs / f"{safe_name(task.cell.process)}.log")

    @property
    def unsolved(self) -> list[str]:
        """This has a message for each reference that could not be solved."""
        return [
            f"{name}: the reference cannot be solved: {why}"
            for name, references in self._references.items()
            for why in references.failures.values()
        ]

    @property
    def notes(self) -> list[str]:
        return [f"{name}: {note}" for name, each in self._references.items() for note in each.notes]

    def events(
        self,
        tasks: Sequence[AnyTask],
        live: LiveWorkers,
        *,
        with_costs: bool = True,
        is_further: bool = False,
        reuse: Reuse | None = None,
    ) -> Events:
        """Measures tasks that share a process. Each gets one `Finished`, by its place in `tasks`.

        The worker is paused while this generator is at a `Waiting`, and `next` gives it its turn.
        So any number of cells take turns by being advanced in turns.
        """
        pending = {}
        for number, task in enumerate(tasks):
            if obstacle := obstacle_to(task):
                yield Finished(number, _with_setting(task, outcome_of(obstacle)))
            else:
                pending[number] = task
        if not pending:
            return
        is_cold = reuse is None
        is_further = is_further or not is_cold
        by_problem = {
            task.cell.problem.name: Bench(
                self.references_of(task),
                fresh_process=is_cold,
                with_costs=with_costs and not is_further,
                is_further=is_further,
                is_warm_only=not is_cold,
            )
            for task in pending.values()
        }
        benches = Benches(pending, by_problem, live.core_file, own_cores())
        cell = tasks[0].cell
        variables = cell.variables
        if reuse and reuse.folder:
            variables |= runtime.for_reuse(cell.backend.framework, cell.device, reuse.folder)
        code = _ImportedCode(cell.backend)
        log = self.log_of(tasks[0])
        supervisor = _Supervisor(benches, variables, self.limits, live, log, self.grant)
        with closing(supervisor.events()) as events:
            for event in events:
                if isinstance(event, Finished):
                    number, outcome = event
                    outcome.details["code"] = code.fingerprints_after(outcome)
                    yield Finished(number, self.completed(tasks[number], outcome))
                else:
                    yield event

    def completed(self, task: AnyTask, outcome: Outcome) -> Outcome:
        """Adds the row's setting, and what the reference knows about a row without an answer."""
        references = self.references_of(task)
        reason = outcome.reason
        if outcome.status in ("failed", "timeout"):
            if references.survey.stiff and not task.cell.backend.stiff:
                reason += " (a stiff problem wants an implicit method)"
            if why := task.why_unscored(references):
                reason += f"; and {why}"
        return _with_setting(task, replace(outcome, reason=reason))


def outcome_of_lost(failure: WorkerFailure, log: Path) -> Outcome:
    """Returns the outcome of a worker that has crashed or has been stopped for its memory."""
    reason = f"{failure.reason}; {where(log)}" if failure.is_crash else failure.reason
    return Outcome.lost("failed", reason)


def says_out_of_memory(reason: str) -> bool:
    """Whether a process may have failed for want of memory that others held."""
    return bool(_OUT_OF_MEMORY.search(reason))


class _ImportedCode:
    """Keeps the fingerprints of the packages that one process's workers have imported so far."""

    def __init__(self, backend: BackendRef) -> None:
        self._backend = backend
        self._started = time.time()
        self._paths: dict[str, str] = {}
        self._fingerprints: list[Fingerprint] | None = None

    def fingerprints_after(self, outcome: Outcome) -> list[Fingerprint]:
        """Returns the fingerprints, which are taken anew if the outcome names other packages."""
        imported = outcome.details.get("imported", {})
        paths = {name: package["path"] for name, package in imported.items()}
        are_known = paths.items() <= self._paths.items()
        if self._fingerprints is None or not are_known:
            self._paths |= paths
            self._fingerprints = self._backend.fingerprints(self._paths, self._started)
        return self._fingerprints


class _WorkerLost(NamedTuple):
    """A worker has crashed or run out of time, and these tasks end with it."""

    finished: list[Finished]


class _Supervisor:
    """Starts workers until each task has an outcome. Only their own turns count against limits."""

    def __init__(
        self,
        benches: Benches,
        variables: Mapping[str, str],
        limits: Limits,
        live: LiveWorkers,
        log: Path,
        grant: Callable[[AnyTask, Wish], References],
    ) -> None:
        self._grant = grant
        self._benches = benches
        self._variables = variables
        self._limits = limits
        self._live = live
        self._log = log
        self._pending = benches.tasks  # so that the next worker is given only those that are left
        self._budget = max(task.cell.budget for task in self._pending.values())
        self._budget *= len(benches.by_problem)
        self._is_warm_only = any(bench.is_warm_only for bench in benches.by_problem.values())
        self._spent = 0.0  # of that budget

    def events(self) -> Events:
        cell = next(iter(self._pending.values())).cell
        while self._pending:
            with self._live.started(
                self._benches, self._limits, cell.threads, self._variables, self._log
            ) as worker:
                yield Started()
                lost = yield from self._events_of_worker(worker)
            for event in lost:
                del self._pending[event.number]
                yield event

    def _events_of_worker(
        self, worker: Worker
    ) -> Generator[Started | Waiting | Finished, None, list[Finished]]:
        """Yields what the worker does, and returns the tasks that are lost with it."""
        count_at_start = len(self._pending)
        limit = max(self._limits.timeout, START_UP_S)
        while self._pending:
            try:
                event = worker.receive(limit)
            except WorkerFailure as failure:
                # One that cannot even import its library will fare no better with the next task.
                numbers = list(self._pending)
                has_finished_any = len(numbers) < count_at_start
                lost = numbers[:1] if has_finished_any else numbers
                return [Finished(number, self._outcome_of(failure, limit)) for number in lost]
            if isinstance(event, Waiting):
                event = yield from self._turns_of_task(worker, event)
            if isinstance(event, _WorkerLost):
                return event.finished
            del self._pending[event.number]
            yield event
        worker.wait(2)  # lets pytest finish the log
        return []

    def _turns_of_task(
        self, worker: Worker, first: Waiting
    ) -> Generator[Started | Waiting, None, Finished | _WorkerLost]:
        """Gives one task its turns, and returns how it ended."""
        number = first.number
        timeout = self._limits.timeout
        used = 0.0  # of that timeout
        used_when_told = 0.0
        at_first_turn = None  # the CPU time of the machine and of our workers
        other_load = 0.0  # the cores that other processes kept busy until the rounds were done
        provisional = None
        is_lost = False
        message: Waiting | Wanting | Provisional | Finished = first
        while not isinstance(message, Finished):
            if isinstance(message, Waiting):
                if at_first_turn and message.progress == 1:
                    other_load = self._live.spent().other_load(at_first_turn)
                if message.news and used >= used_when_told + _TELL_EVERY_S:
                    cell, measure = self._pending[number]
                    tell(f"{cell.problem.name} {cell.backend.name} {measure}: {message.news}")
                    used_when_told = used
                with worker.paused():
                    yield message
                if message.progress >= 0 or not self._is_warm_only:
                    at_first_turn = at_first_turn or self._live.spent()

            left_of_timeout = timeout - used
            left_of_budget = self._budget - self._spent
            limit = min(left_of_timeout, left_of_budget)
            if isinstance(message, Provisional):
                provisional = message.outcome
            elif isinstance(message, Wanting):
                with worker.paused():
                    references = self._grant(self._pending[number], message.wish)
                worker.send(references)
            else:
                worker.send(limit)  # which begins its turn
            if self._is_warm_only and message is first:
                yield Started()
            began = time.monotonic()
            try:
                message = worker.receive(limit)
            except WorkerFailure as failure:
                if not provisional:
                    self._spent += time.monotonic() - began
                    if failure.status == "timeout":
                        by_budget = left_of_budget <= left_of_timeout
                        return _WorkerLost(self._out_of_time(by_budget=by_budget))
                    return _WorkerLost([Finished(number, self._outcome_of(failure, limit))])
                message = Finished(number, _without_second_look(provisional, failure))
                is_lost = True
            seconds = time.monotonic() - began
            self._spent += seconds
            used += seconds

        outcome = message.outcome
        share = max(used / timeout, self._spent / self._budget)
        outcome.details |= {"share_of_time_limit": share, "seconds": used}
        if outcome.status in TIMED:
            outcome.values |= {"alone": other_load < _QUIET, "other_load": other_load}
        return _WorkerLost([message]) if is_lost else message

    def _outcome_of(self, failure: WorkerFailure, limit: float) -> Outcome:
        """Returns the outcome for a worker that has failed, or has not begun a task in time."""
        if failure.status == "timeout":
            return Outcome("timeout", f"it had not started after {limit:g} s")
        return outcome_of_lost(failure, self._log)

    def _out_of_time(self, *, by_budget: bool) -> list[Finished]:
        """Returns the tasks that end when the one in hand runs out of time.

        The budget ends them all. The timeout ends that one, and its measure at tighter tolerances.
        """
        if by_budget:
            reason = f"the cell's budget of {self._budget:g} s ran out; raise --budget"
            return [Finished(number, Outcome("timeout", reason)) for number in self._pending]
        (first, stopped), *rest = self._pending.items()
        flag = "--target-error" if stopped.cell.target else "--tol"
        late = f"it was stopped after {self._limits.timeout:g} s; raise --timeout or loosen {flag}"
        untried = f"not tried, since it ran past --timeout at tol {stopped.cell.tol:g}"
        ended = [Finished(first, Outcome("timeout", late))]
        for number, task in rest:
            is_alike = task.measure == stopped.measure and task.cell.problem is stopped.cell.problem
            if is_alike and task.cell.tol < stopped.cell.tol:
                ended.append(Finished(number, Outcome("timeout", untried)))
        return ended


def obstacle_to(task: AnyTask) -> Exception | None:
    """Returns the error that keeps the task from being measured here, if there is one."""
    cell = task.cell
    ref = cell.backend
    if not ref.is_builtin:  # a user's file may itself make what it requires importable
        ref = replace(ref, requires=())
    try:
        runtime.require_usable(ref, cell.device, cell.dtype)
    except (UnavailableError, UnsupportedError) as error:
        return error
    cause = task.obstacle()
    return UnsupportedError(cause) if cause else None


def _without_second_look(outcome: Outcome, failure: WorkerFailure) -> Outcome:
    """Completes a provisional outcome whose worker was lost while it tried a tighter tolerance."""
    reason = outcome.reason or "its error is large for its tolerance"
    ending = "it ran out of time" if failure.status == "timeout" else failure.reason
    return replace(outcome, reason=f"{reason}; at a tighter one, {ending}")


def _with_setting(task: AnyTask, outcome: Outcome) -> Outcome:
    """Adds where the task ran and what tuning gave it.

    The result is a copy, since one outcome can stand for several tasks.
    """
    cell = task.cell
    values = outcome.values | here()._asdict() | {"threads": count_of(cell.threads)}
    if cell.target:
        values |= {"tol": cell.tol, "target_error": cell.target}
        if not isinstance(task, Task):
            values["atol"] = task.cell.settings().atol
    return replace(outcome, values=values, details={**outcome.details})
