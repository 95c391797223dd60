"""Hands a plan's missing rows to an executor, set by set, and stores each outcome."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import cast

from odearena.base.hardware import here
from odearena.base.terminal import tell
from odearena.calls.script import Script
from odearena.execution.limits import Limits
from odearena.execution.worker import WorkerFailure
from odearena.executors.executor import Executor, Handler, Job
from odearena.measures.task import AnyTask, stages_of
from odearena.model.problem import Problem
from odearena.reference.time_limit import reference_limit, with_goal
from odearena.report.compose import Caller, answers_in
from odearena.report.evidence import gathered
from odearena.runner.cell_runner import CellRunner, Reuse
from odearena.runner.curves import curves, fitted
from odearena.runner.entrant import Tried
from odearena.runner.further import has_open_answer, next_set
from odearena.runner.plan import Plan
from odearena.runner.process_set import SetHandler
from odearena.runner.row_progress import RowProgress
from odearena.runner.tolerances import Tolerances, own_calls_to_follow
from odearena.runner.tuner import TuningHandler
from odearena.store.folder import safe_name
from odearena.store.measurement import MEASURED, TIMED, Outcome, RowKey
from odearena.store.output import Output
from odearena.store.run import Run
from odearena.timing.process import Finished

_NO_SCORE = ("failed", "unscored")


class RunSchedule:
    """Measures the tasks that the run still lacks, and tells the caller each answer.

    `works` is what `works_of` returns for the tasks. Further sets keep their compiled code in the
    folder `compiled`.

    Attributes:
        reference_s: The seconds that the references have taken.
    """

    def __init__(
        self,
        plan: Plan,
        tasks: Sequence[AnyTask],
        works: Mapping[str, str],
        run: Run,
        output: Output,
        caller: Caller,
        compiled: Path,
    ) -> None:
        self._compiled = compiled
        self._plan = plan
        self._tasks = tasks
        self._works = works
        self._options = plan.options
        self._run = run
        self._output = output
        self._caller = caller
        self._by_key = dict(zip(works, tasks, strict=True))
        self._keys = {_label(task): key for key, task in self._by_key.items()}
        self._orders = {key: order for order, key in enumerate(works)}

        self._first_of_process: dict[str, AnyTask] = {}
        first_of_measure: dict[tuple[str, str], AnyTask] = {}
        for task in tasks:
            self._first_of_process.setdefault(task.cell.process, task)
            first_of_measure.setdefault((task.cell.process, task.measure), task)
        # Only a measure's first tolerance is cold, also if a later one begins a resumed process.
        self._cold_labels = {_label(task) for task in first_of_measure.values()}

        self._runners: dict[str, CellRunner] = {}
        self.reference_s = 0.0
        self.progress = RowProgress(self.missing, is_verbose=self._options.verbose)
        self._tolerances = Tolerances(run, self._keys)
        self._unannounced: list[str] = []  # the problems that are measured, and not yet answered

    @property
    def missing(self) -> int:
        """This is the number of planned measurements that are not stored yet."""
        return sum(self._options.repeats - len(self._outcomes(task)) for task in self._tasks)

    @property
    def unsolved(self) -> list[str]:
        """This has a message for each reference that could not be solved."""
        return [message for runner in self._runners.values() for message in runner.unsolved]

    @property
    def further_s(self) -> float:
        """These are the seconds that further sets have taken."""
        return float(self._run.about.get("further_s", 0))

    @property
    def unreached(self) -> list[RowKey]:
        """These are the rows that nothing has been stored for."""
        return [RowKey.of(task.identity()) for task in self._tasks if not self._outcomes(task)]

    def measure(self, executor: Executor) -> None:
        """Measures the planned sets, and draws each problem's fits.

        A problem with a close answer gets a few further sets at once, so that it need not wait for
        all the others.
        """
        self._run.note(planned=len(self._tasks) * self._options.repeats)
        if self.missing:  # new rows bring new verdicts, and so a new budget for them
            self._run.note(further_s=0)
        grouped = groupby(self._tasks, lambda task: task.cell.problem.name)
        by_problem = [list(tasks) for _, tasks in grouped]
        if executor.is_local:
            for tasks in by_problem:
                self._measure_problems([tasks], executor)
                if tasks is not by_problem[-1]:
                    budget = self.further_s + self._options.early_further_s(len(by_problem))
                    self._resolve(executor, budget, tasks[0].cell.problem.name)
        else:  # a cluster is given all at once, and this process then stays quiet until it is done
            self._measure_problems(by_problem, executor)

    def _measure_problems(
        self, by_problem: Sequence[Sequence[AnyTask]], executor: Executor
    ) -> None:
        incomplete = [tasks for tasks in by_problem if self._prepare(tasks, executor)]
        self._tune([job for tasks in incomplete for job in self._tuning_jobs(tasks)], executor)
        for tasks in incomplete:
            self._store_unmeasured(tasks, is_local=executor.is_local)
        self._carry_out((job for tasks in incomplete for job in self._jobs(tasks)), executor)
        self._unannounced += [tasks[0].cell.problem.name for tasks in by_problem]
        self._announce()
        for tasks in by_problem:
            self._draw(tasks[0].cell.problem)

    def _announce(self) -> None:
        """Tells the caller the answer of each measured problem that no further set will change."""
        for name in list(self._unannounced):
            evidence = gathered([self._run], problem=name)
            if not has_open_answer(evidence):
                self._unannounced.remove(name)
                with self.progress.hidden():
                    self._caller.announce(answers_in(evidence))

    def resolve(self, executor: Executor, budget: float) -> None:
        """Measures further sets for the verdicts that are open.

        The budget is in seconds for the whole run, so a resumed run has only what is left of it.
        """
        self._resolve(executor, budget, None)

    def _resolve(self, executor: Executor, budget: float, problem: str | None) -> None:
        """Measures further sets for that problem's answer, or else for all that is open."""
        with_tables = self._options.resolves_tables and problem is None
        while (spent := self.further_s) < budget:
            evidence = gathered([self._run], problem=problem)
            further = next_set(evidence, self._by_key, budget - spent, with_tables=with_tables)
            if not further:
                return
            began = time.monotonic()
            tasks = [self._tolerances.tuned(self._by_key[key]) for key in further.stages]
            self.progress.further_set(tasks)
            # A cluster's workers would not find a folder of this machine.
            folder = self._compiled if executor.is_local else None
            reuse = Reuse(folder) if further.is_warm_only else None
            job = self._job(tasks, list(further.stages.values()), further=True, reuse=reuse)
            self._carry_out([job], executor)
            self._run.note(further_s=spent + time.monotonic() - began)
            self._announce()

    def _prepare(self, tasks: Sequence[AnyTask], executor: Executor) -> bool:
        """Solves one problem's references if need be, and tells whether it has rows to measure."""
        stored = [self._outcomes(task) for task in tasks]
        is_incomplete = any(len(outcomes) < self._options.repeats for outcomes in stored)
        statuses = {outcome.status for outcomes in stored for outcome in outcomes}
        # A reference that failed is tried again, so that the command still says so.
        may_have_failed = bool(statuses.intersection(_NO_SCORE))
        if is_incomplete or may_have_failed:
            # A cluster's workers could not ask for more.
            self._runner(tasks[0].cell.problem, is_lazy=executor.is_local and not may_have_failed)
        return is_incomplete

    def _tuning_jobs(self, tasks: Sequence[AnyTask]) -> Iterator[Job]:
        """Yields a job for each group of one problem's tasks whose tolerances are still unknown."""
        problem = tasks[0].cell.problem
        runner = self._runner(problem)
        for group in self._tolerances.untuned(tasks):
            race = self._plan.race_on(problem)
            handler = TuningHandler(runner, group, race, own_calls_to_follow(tasks))
            yield self._job_of(handler, group)

    def _tune(self, jobs: Sequence[Job], executor: Executor) -> None:
        """Has those jobs done, and keeps what they find."""
        for job in jobs:
            self.progress.tuning(cast("TuningHandler", job.handler).tasks)
        with closing(executor.run(jobs)) as replies:
            for reply in replies:
                handler = cast("TuningHandler", reply.job.handler)
                problem = handler.tasks[0].cell.problem
                if isinstance(reply.answer, Tried):
                    self.progress.tried(problem.name, reply.answer)
                    reply.job.numbers.append(0)
                elif not isinstance(reply.answer, WorkerFailure):  # of which the set will tell
                    self._tolerances.add(handler.tasks, reply.answer, reply.place or here())

    def _store_unmeasured(self, tasks: Sequence[AnyTask], *, is_local: bool) -> None:
        """Stores the outcomes of the rows that tuning has shown to need no measuring."""
        for task in tasks:
            for _ in range(self._options.repeats - len(self._outcomes(task))):
                if outcome := self._tolerances.outcome_for(task):
                    self._store(task, outcome, is_local=is_local)

    def _carry_out(self, jobs: Iterable[Job], executor: Executor) -> None:
        """Stores each outcome as it comes, and asks its job for more while tasks are pending."""
        with closing(executor.run(jobs)) as replies:
            for reply in replies:
                handler = cast("SetHandler", reply.job.handler)
                answer = reply.answer
                if isinstance(answer, WorkerFailure):
                    if handler.further:
                        continue  # the rows stand as they were
                    answer = [Finished(reply.number, Outcome.lost(answer.status, answer.reason))]
                for number, outcome in answer:
                    task = handler.tasks[number]
                    self._tolerances.complete(task, outcome)
                    if handler.further or number not in handler.pending:
                        outcome.details["further"] = True
                        if not self._begins_as_planned(task.cell.process, handler):
                            outcome.first_call_s = None  # nothing had paid for a part of it
                    if reply.shared and "alone" in outcome.values:
                        outcome.values["alone"] = False
                    outcome.values |= (reply.place or here())._asdict()
                    self._store(task, outcome, is_local=executor.is_local)
                    handler.pending.discard(number)
                if handler.pending:
                    reply.job.numbers.append(min(handler.pending))

    def _begins_as_planned(self, process: str, handler: SetHandler) -> bool:
        """Tells whether the set has the task with which that process begins in the plan."""
        return _label(self._first_of_process[process]) in map(_label, handler.tasks)

    def _jobs(self, tasks: Sequence[AnyTask]) -> Iterator[Job]:
        """Yields a job for each set that is missing among one problem's tasks."""
        repeats = self._options.repeats
        stored = {_label(task): self._outcomes(task) for task in tasks}
        for repeat in range(repeats):
            sets: dict[object, list[AnyTask]] = {}
            for task in tasks:
                if len(stored[_label(task)]) <= repeat:
                    cell = task.cell
                    setting: object = (cell.device, cell.dtype, cell.batch, cell.threads)
                    if isinstance(cell.problem, Script):  # all take turns with its own call
                        setting = cell.threads
                    sets.setdefault(setting, []).append(self._tolerances.tuned(task))
            for of_set in sets.values():
                self.progress.timing(of_set)
                yield self._job(of_set, stages_of(of_set), further=False)

    def _job(
        self,
        tasks: Sequence[AnyTask],
        stages: Sequence[int],
        *,
        further: bool,
        reuse: Reuse | None = None,
    ) -> Job:
        """Returns the job that measures these tasks as one set."""
        runner, *others = dict.fromkeys(self._runner(task.cell.problem) for task in tasks)
        handler = SetHandler(runner.joined(others), tasks, stages, further=further, reuse=reuse)
        return self._job_of(handler, tasks)

    def _job_of(self, handler: Handler, tasks: Sequence[AnyTask]) -> Job:
        problem = tasks[0].cell.problem
        device = tasks[0].cell.device
        # The set must be timed on the same hardware as the rows that it will be compared with.
        hardware_so_far = (
            outcome.values.get("hardware")
            for task in self._tasks
            if task.cell.problem is problem and task.cell.device == device
            for outcome in self._outcomes(task)
            if outcome.status in TIMED
        )
        on_gpu = any(task.cell.backend.device_for(task.cell.device) == "gpu" for task in tasks)
        return Job(
            handler,
            deque([0]),
            self._output.logs / f"{safe_name(problem.name)}.log",
            "gpu" if on_gpu else "cpu",
            timed=True,
            rivals=(problem.name.partition(":")[0], device),
            hardware=next(hardware_so_far, None),
        )

    def _runner(self, problem: Problem | Script, *, is_lazy: bool = False) -> CellRunner:
        """Returns the problem's runner. The first call solves the references, or begins to."""
        if problem.name not in self._runners:
            tasks = [task for task in self._tasks if task.cell.problem is problem]
            limits = Limits(self._options.timeout, self._options.memory)
            solving = partial(self._solving, problem.name)
            with solving():
                runner = CellRunner(tasks, limits, self._output.logs, solving if is_lazy else None)
            self._runners[problem.name] = runner
            for note in runner.notes:
                tell(f"note: {note}")
                self._run.note(notes=[*self._run.about["notes"], note])
        return self._runners[problem.name]

    @contextmanager
    def _solving(self, problem: str) -> Iterator[None]:
        """Shows, limits and counts the time that the problem's reference takes within."""
        began = time.monotonic()
        with (
            self.progress.meanwhile(f"{problem}: solving the reference"),
            reference_limit(self._options.reference_timeout, problem),
        ):
            yield
        self.reference_s += time.monotonic() - began

    def _store(self, task: AnyTask, outcome: Outcome, *, is_local: bool) -> None:
        """Completes the outcome with what only the runner knows, and writes it to the run."""
        if is_local:  # a cluster is sent the files as they were
            task.cell.backend.require_unchanged()
        if "cold" in outcome.values and _label(task) not in self._cold_labels:
            outcome.values["cold"] = False
        key = self._keys[_label(task)]
        measurement = self._run.add(task.identity(), outcome, self._orders[key], self._works[key])
        if outcome.status in MEASURED:
            self._output.take_over()
            self._run.folder = self._output.current
        if not outcome.is_further:
            self.progress.show(measurement)

    def _outcomes(self, task: AnyTask) -> list[Outcome]:
        """Returns the task's stored outcomes, without those of further sets."""
        stored = self._run.measurements.get(self._keys[_label(task)])
        return stored.planned if stored else []

    def _draw(self, problem: Problem | Script) -> None:
        if isinstance(problem, Script):
            return
        if fits := fitted(problem, self._run.measurements.values()):
            with (
                reference_limit(self._options.reference_timeout, problem.name),
                with_goal("drawing the fits"),
            ):
                self._run.add_curves(curves(problem, fits))


def _label(task: AnyTask) -> tuple[str, str]:
    """Names a task within its run, at less cost than its key does."""
    return task.cell.label, task.measure
