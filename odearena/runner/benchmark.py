"""A run from start to end: hands the plan's missing cells to an executor, and stores each row."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from odearena.backend_ref import libraries
from odearena.errors import StoppedError
from odearena.execution.executor import Executor, Job, LocalExecutor, Reply
from odearena.execution.limits import Deadline, Limits
from odearena.execution.worker import WorkerFailure
from odearena.frameworks.runtime import modules_of
from odearena.hardware import here
from odearena.measure.cell import Task
from odearena.measure.plugin import Finished
from odearena.model.problem import Problem
from odearena.progress import RowProgress, reference_limit, tell, tell_notes
from odearena.reference.allowance import aiming
from odearena.report.compose import Caller, write_report
from odearena.requirements import shortfall
from odearena.runner.cell_runner import CellRunner, Events
from odearena.runner.curves import curves, fitted
from odearena.runner.options import TIME_LIMITS, RunOptions
from odearena.runner.plan import Plan, works_of
from odearena.store.measurement import TIMED, Outcome, RowKey
from odearena.store.opening import resumed
from odearena.store.provenance import as_installed
from odearena.store.run import Run

_NO_SCORE = ("failed", "unscored")


def run_benchmark(
    problems: Sequence[str | Problem], backends: Sequence[str], options: RunOptions, caller: Caller
) -> tuple[Run, list[str]]:
    """The run, and a message for each reference that could not be solved."""
    deadline = Deadline(options.time_limit or TIME_LIMITS.get(options.profile))
    options.check_long_work()
    with reference_limit(options.reference_timeout, "simulating"):
        plan = Plan(problems, backends, options)
    _tell_of(plan)
    chosen = options.executor(plan.backends, options.device, share_hosts=options.share_hosts)
    with chosen as executor, options.folder("run") as folder:
        installed = executor.installation(libraries(plan.backends))
        about = as_installed(plan.about(caller.command), installed, cluster=not executor.is_local)
        tasks = plan.tasks(executor)
        # Local workers declare a card only if a framework can use it, so the cause lies here.
        notes = (executor if options.scheduler else LocalExecutor()).unused_gpus(plan.seeking_gpu)
        for note in notes:
            tell(f"note: {note}")
        works = works_of(tasks, installed)
        opened = _opened(folder, about | {"notes": notes, "cut_short": None}, works, options)
        schedule = _Schedule(tasks, works, options, opened)
        try:
            with schedule.progress, deadline.kept():
                schedule.measure(executor)
        except (KeyboardInterrupt, StoppedError):
            _reported(folder, caller)
            raise
        if is_cut := deadline.has_passed and schedule.missing:
            unreached = [each._asdict() for each in schedule.unreached]
            opened.note(cut_short={"time_limit": deadline.seconds, "unreached": unreached})
        run = _reported(folder, caller)
        if is_cut:
            tell(f"the time limit of {deadline.seconds:g} s is up; {options.how_to_resume(folder)}")
    return run, schedule.unsolved


def _tell_of(plan: Plan) -> None:
    """An old library is measured all the same, since comparing it may be the point."""
    options = plan.options
    for problem in plan.problems.values():
        tell_notes(problem)
    users: dict[str, list[str]] = {}
    for ref in [] if options.scheduler else plan.backends:  # else the workers' libraries count
        for package in dict.fromkeys(name.partition(".")[0] for name in modules_of(ref)):
            users.setdefault(package, []).append(ref.name)
    for package, names in users.items():
        if cause := shortfall(package):
            tell(f"note: {cause}; that concerns {', '.join(names)}")
    if (options.workers or 1) > 1 and not options.share_hosts:
        tell("note: timed cells take turns on one machine; --share-hosts lets them run at once")


def _opened(
    folder: Path, about: dict[str, Any], works: Mapping[str, str], options: RunOptions
) -> Run:
    if not options.resume:
        return Run.create(folder, about, overwrite=options.overwrite)
    run, set_aside = resumed(folder, about, works, options.repeats, retry=options.retry)
    outcomes = [outcome for each in run.measurements.values() for outcome in each.outcomes]
    tell(f"{len(outcomes)} of {len(works) * options.repeats} measurements are done already")
    if set_aside:
        tell(f"{set_aside} row(s) of other content, settings or versions moved to {folder}/stale")
    if lost := sum(each.may_go_better for each in outcomes):
        causes = "timed out, crashed, were unavailable or are unscored"
        tell(f"{lost} {causes}; --retry would measure them again")
    return run


def _reported(folder: Path, caller: Caller) -> Run:
    """From what is on disk, so that a stored run is known to hold all that its report needs."""
    run = Run.load(folder)
    run.write_summaries()
    caller.show(write_report(folder, [run]), folder)
    return run


class _CellHandler:
    """Answers with the outcome of one process's tasks, from the first that it is asked for."""

    def __init__(self, runner: CellRunner, tasks: Sequence[Task]) -> None:
        self.tasks, self._runner = tasks, runner
        self._events: Events | None = None
        self._first, self._early = 0, dict[int, Outcome]()

    def __call__(self, number: int) -> Outcome:
        if self._events is None:
            self._first, self._events = number, self._runner.events(self.tasks[number:])
        while number not in self._early:
            if isinstance(event := next(self._events), Finished):
                self._early[self._first + event.number] = event.outcome
        if number == len(self.tasks) - 1:
            list(self._events)  # lets the process end in its own way
        return self._early.pop(number)

    def close(self) -> None:
        if self._events:
            self._events.close()


class _Schedule:
    """Whose turn it is. `works` has the work of each task's key."""

    def __init__(
        self, tasks: Sequence[Task], works: Mapping[str, str], options: RunOptions, run: Run
    ) -> None:
        self._tasks, self._works, self._options, self._run = tasks, works, options, run
        self._keys = dict(zip(map(_label, tasks), works, strict=True))
        self._orders = {key: order for order, key in enumerate(works)}
        # Only a measure's first tolerance is cold, also if a later one begins a resumed process.
        firsts = {(task.cell.process, task.measure): _label(task) for task in reversed(tasks)}
        self._cold = set(firsts.values())
        self.unsolved: list[str] = []  # a message for each reference that could not be solved
        self.progress = RowProgress(self.missing)

    @property
    def missing(self) -> int:
        return sum(self._options.repeats - len(self._outcomes(task)) for task in self._tasks)

    @property
    def unreached(self) -> list[RowKey]:
        """The rows that nothing has been stored for."""
        return [RowKey.of(t.cell.identity(t.measure)) for t in self._tasks if not self._outcomes(t)]

    def measure(self, executor: Executor) -> None:
        self._run.note(planned=len(self._tasks) * self._options.repeats)
        stretches = [list(own) for _, own in groupby(self._tasks, lambda t: t.cell.problem.name)]
        # A cluster is given all at once, and this process then stays quiet until it is done.
        for given in [[each] for each in stretches] if executor.is_local else [stretches]:
            with closing(
                executor.run(job for each in given for job in self._jobs(each))
            ) as replies:
                for reply in replies:
                    self._store(reply, executor)
            for tasks in given:
                self._draw(tasks[0].cell.problem)

    def _jobs(self, tasks: Sequence[Task]) -> Iterator[Job]:
        """Of one problem."""
        options, problem = self._options, tasks[0].cell.problem
        known = {_label(task): self._outcomes(task) for task in tasks}
        counts = {label: len(outcomes) for label, outcomes in known.items()}
        sound = {k for k, found in known.items() if all(o.status not in _NO_SCORE for o in found)}
        # A reference that failed is tried again, so that the command still says so.
        open_ = [t for t in tasks if counts[_label(t)] < options.repeats or _label(t) not in sound]
        if not open_:
            return
        self.progress.working_on(f"{problem.name}: reference")
        limits = Limits(options.timeout, options.memory)
        with reference_limit(self._options.reference_timeout, problem.name):
            runner = CellRunner(open_, limits, self._run.folder / "logs")
        self.unsolved += [each for each in runner.unsolved if each not in self.unsolved]
        settled = {
            task.cell.device: outcome.values.get("hardware")
            for task in tasks
            for outcome in known[_label(task)]
            if outcome.status in TIMED
        }
        # Repeats take turns, so that a slow spell of the machine is shared among the backends.
        for repeat in range(options.repeats):
            for together in _by_process(t for t in tasks if counts[_label(t)] <= repeat):
                cell = together[0].cell
                self.progress.working_on(f"{problem.name}: {cell.backend.name}")
                yield Job(
                    _CellHandler(runner, together),
                    deque(range(len(together))),
                    runner.log_of(together[0]),
                    cell.backend.device_for(cell.device),
                    timed=True,
                    rivals=(problem.name.partition(":")[0], cell.device),
                    hardware=settled.get(cell.device),
                )

    def _store(self, reply: Reply, executor: Executor) -> None:
        task, outcome = cast("_CellHandler", reply.job.handler).tasks[reply.number], reply.answer
        if executor.is_local:  # a cluster is sent the files as they were
            task.cell.backend.require_unchanged()
        if isinstance(outcome, WorkerFailure):
            outcome = Outcome.lost(outcome.status, outcome.reason)
        if reply.shared and "alone" in outcome.values:
            outcome.values["alone"] = False
        if "cold" in outcome.values and _label(task) not in self._cold:
            outcome.values["cold"] = False
        outcome.values |= (reply.place or here())._asdict()
        key, identity = self._keys[_label(task)], task.cell.identity(task.measure)
        self.progress.show(self._run.add(identity, outcome, self._orders[key], self._works[key]))

    def _outcomes(self, task: Task) -> list[Outcome]:
        stored = self._run.measurements.get(self._keys[_label(task)])
        return list(stored.outcomes) if stored else []

    def _draw(self, problem: Problem) -> None:
        if fits := fitted(problem, self._run.measurements.values()):
            with (
                reference_limit(self._options.reference_timeout, problem.name),
                aiming("drawing the fits"),
            ):
                self._run.add_curves(curves(problem, fits))


def _by_process(tasks: Iterable[Task]) -> list[list[Task]]:
    processes: dict[str, list[Task]] = {}
    for task in tasks:
        processes.setdefault(task.cell.process, []).append(task)
    return list(processes.values())


def _label(task: Task) -> tuple[str, str]:
    return task.cell.label, task.measure
