"""Hands a plan's missing rows to an executor, set by set, and stores each outcome."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from typing import cast

from odearena.base.hardware import here
from odearena.base.terminal import tell
from odearena.execution.limits import Limits
from odearena.execution.worker import WorkerFailure
from odearena.executors.executor import Executor, Job, Reply
from odearena.measures.task import Task, stages_of
from odearena.model.problem import Problem
from odearena.reference.time_limit import reference_limit, with_goal
from odearena.runner.cell_runner import CellRunner
from odearena.runner.curves import curves, fitted
from odearena.runner.further import next_set
from odearena.runner.options import RunOptions
from odearena.runner.process_set import SetHandler
from odearena.runner.row_progress import RowProgress
from odearena.store.folder import safe_name
from odearena.store.measurement import MEASURED, TIMED, Outcome, RowKey
from odearena.store.output import Output
from odearena.store.run import Run
from odearena.timing.process import Finished

_NO_SCORE = ("failed", "unscored")


class Schedule:
    """`works` has the work of each task's key."""

    def __init__(
        self,
        tasks: Sequence[Task],
        works: Mapping[str, str],
        options: RunOptions,
        run: Run,
        output: Output,
    ) -> None:
        self._output = output
        self._tasks, self._works, self._options, self._run = tasks, works, options, run
        self._keys = dict(zip(map(_label, tasks), works, strict=True))
        self._orders = {key: order for order, key in enumerate(works)}
        # Only a measure's first tolerance is cold, also if a later one begins a resumed process.
        firsts = {(task.cell.process, task.measure): _label(task) for task in reversed(tasks)}
        self._cold = set(firsts.values())
        self._openers = {task.cell.process: task for task in reversed(tasks)}
        self._runners: dict[str, CellRunner] = {}
        self.unsolved: list[str] = []  # a message for each reference that could not be solved
        self.progress = RowProgress(self.missing)

    @property
    def missing(self) -> int:
        return sum(self._options.repeats - len(self._outcomes(task)) for task in self._tasks)

    @property
    def unreached(self) -> list[RowKey]:
        """The rows that nothing has been stored for."""
        return [RowKey.of(t.identity()) for t in self._tasks if not self._outcomes(t)]

    def measure(self, executor: Executor) -> None:
        self._run.note(planned=len(self._tasks) * self._options.repeats)
        if self.missing:  # new rows bring new verdicts, and so a new budget for them
            self._run.note(further_s=0)
        stretches = [list(own) for _, own in groupby(self._tasks, lambda t: t.cell.problem.name)]
        # A cluster is given all at once, and this process then stays quiet until it is done.
        for given in [[each] for each in stretches] if executor.is_local else [stretches]:
            self._carry_out((job for each in given for job in self._jobs(each)), executor)
            for tasks in given:
                self._draw(tasks[0].cell.problem)

    def resolve(self, executor: Executor, budget: float) -> None:
        """Further sets for the verdicts that are open. The budget is the run's, also if resumed."""
        tasks = dict(zip(self._works, self._tasks, strict=True))
        while chosen := next_set(self._run, tasks, budget - self._run.about.get("further_s", 0)):
            own, began = [tasks[key] for key in chosen], time.monotonic()
            backends = ", ".join(dict.fromkeys(task.cell.backend.name for task in own))
            spent = self._run.about.get("further_s", 0)
            self.progress.tell(
                f"{own[0].cell.problem.name}: a further set for {backends} "
                f"({spent:.0f} s of at most {budget:.0f} are spent)"
            )
            self._carry_out([self._job(own, [*chosen.values()], further=True)], executor)
            self._run.note(further_s=spent + time.monotonic() - began)

    def _carry_out(self, jobs: Iterable[Job], executor: Executor) -> None:
        with closing(executor.run(jobs)) as replies:
            for reply in replies:
                handler, answer = cast("SetHandler", reply.job.handler), reply.answer
                if isinstance(answer, WorkerFailure) and handler.further:
                    continue  # the rows stand as they were
                if isinstance(answer, WorkerFailure):
                    answer = [Finished(reply.number, Outcome.lost(answer.status, answer.reason))]
                for number, outcome in answer:
                    if handler.further or number not in handler.pending:
                        outcome.details["further"] = True
                        if handler.tasks[number].cell.process not in self._opened_by(handler):
                            outcome.first_call_s = None  # nothing had paid for a part of it
                    self._store(handler.tasks[number], outcome, reply, is_local=executor.is_local)
                    handler.pending.discard(number)
                reply.job.numbers.extend(sorted(handler.pending)[:1])

    def _opened_by(self, handler: SetHandler) -> set[str]:
        """The processes that begin with the task with which they begin in the plan."""
        return {t.cell.process for t in handler.tasks if t is self._openers[t.cell.process]}

    def _jobs(self, tasks: Sequence[Task]) -> Iterator[Job]:
        """Of one problem."""
        repeats, known = self._options.repeats, {_label(t): self._outcomes(t) for t in tasks}
        # A reference that failed is tried again, so that the command still says so.
        if any(len(o) < repeats or any(x.status in _NO_SCORE for x in o) for o in known.values()):
            self._runner(tasks[0].cell.problem)
        for repeat in range(repeats):
            sets: dict[object, list[Task]] = {}
            for task in (each for each in tasks if len(known[_label(each)]) <= repeat):
                cell = task.cell
                sets.setdefault((cell.device, cell.dtype, cell.batch, cell.threads), []).append(
                    task
                )
            yield from (self._job(own, stages_of(own), further=False) for own in sets.values())

    def _job(self, tasks: Sequence[Task], stages: Sequence[int], *, further: bool) -> Job:
        problem, device = tasks[0].cell.problem, tasks[0].cell.device
        runner = self._runner(problem)
        self.progress.working_on(f"{problem.name}: the backends take turns")
        settled = (
            outcome.values.get("hardware")
            for task in self._tasks
            if task.cell.problem is problem and task.cell.device == device
            for outcome in self._outcomes(task)
            if outcome.status in TIMED
        )
        on_gpu = any(task.cell.backend.device_for(device) == "gpu" for task in tasks)
        return Job(
            SetHandler(runner, tasks, stages, further=further),
            deque([0]),
            runner.logs / f"{safe_name(problem.name)}.log",
            "gpu" if on_gpu else "cpu",
            timed=True,
            rivals=(problem.name.partition(":")[0], device),
            hardware=next(settled, None),
        )

    def _runner(self, problem: Problem) -> CellRunner:
        if problem.name not in self._runners:
            self.progress.working_on(f"{problem.name}: reference")
            own = [task for task in self._tasks if task.cell.problem is problem]
            limits = Limits(self._options.timeout, self._options.memory)
            with reference_limit(self._options.reference_timeout, problem.name):
                runner = CellRunner(own, limits, self._output.logs)
            self._runners[problem.name] = runner
            self.unsolved += runner.unsolved
            for note in runner.notes:
                tell(f"note: {note}")
                self._run.note(notes=[*self._run.about["notes"], note])
        return self._runners[problem.name]

    def _store(self, task: Task, outcome: Outcome, reply: Reply, *, is_local: bool) -> None:
        if is_local:  # a cluster is sent the files as they were
            task.cell.backend.require_unchanged()
        if reply.shared and "alone" in outcome.values:
            outcome.values["alone"] = False
        if "cold" in outcome.values and _label(task) not in self._cold:
            outcome.values["cold"] = False
        outcome.values |= (reply.place or here())._asdict()
        key, identity = self._keys[_label(task)], task.identity()
        measurement = self._run.add(identity, outcome, self._orders[key], self._works[key])
        if outcome.status in MEASURED:
            self._output.take_over()
            self._run.folder = self._output.current
        if not outcome.is_further:
            self.progress.show(measurement)

    def _outcomes(self, task: Task) -> list[Outcome]:
        stored = self._run.measurements.get(self._keys[_label(task)])
        return stored.planned if stored else []

    def _draw(self, problem: Problem) -> None:
        if fits := fitted(problem, self._run.measurements.values()):
            with (
                reference_limit(self._options.reference_timeout, problem.name),
                with_goal("drawing the fits"),
            ):
                self._run.add_curves(curves(problem, fits))


def _label(task: Task) -> tuple[str, str]:
    return task.cell.label, task.measure
