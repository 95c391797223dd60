"""Carries a plan out, one process at a time, and stores each measurement as it comes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from odearena.errors import NoReferenceError, SolverError, UnavailableError, UnsupportedError
from odearena.frameworks import runtime
from odearena.measure.cell import Task
from odearena.measure.plugin import Job
from odearena.measure.scoring import outcome_of
from odearena.measure.trial import Bench
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess
from odearena.reference.batch import references
from odearena.reference.cache import cached_optimum
from odearena.reference.optimum import Optimum
from odearena.results.folder import safe_name
from odearena.results.measurement import Measurement, Outcome
from odearena.results.store import Run
from odearena.runner.curves import curves
from odearena.runner.plan import Options
from odearena.runner.supervise import Supervisor


class Watcher(Protocol):
    def working_on(self, what: str) -> None: ...

    def finished(self, measurement: Measurement) -> None: ...


@dataclass
class _References:
    members: tuple[AtGuess, ...] = ()  # the first is at the guess
    optimum: Optimum | None = None
    failures: dict[str, NoReferenceError] = field(default_factory=dict)  # guess, batch or optimum

    def failure(self, task: Task) -> NoReferenceError | None:
        needs = "optimum" if task.measure == "fit" else "batch" if task.cell.batch > 1 else "guess"
        return self.failures.get("guess") or self.failures.get(needs)


def execute(tasks: Sequence[Task], options: Options, run: Run, watcher: Watcher) -> list[str]:
    """Gives a message for each problem whose reference could not be solved."""
    unsolved = []
    for problem in dict.fromkeys(task.cell.problem for task in tasks):
        processes: dict[str, list[Task]] = {}
        for task in filter(lambda task: task.cell.problem is problem, tasks):
            processes.setdefault(task.cell.process, []).append(task)
        watcher.working_on(f"{problem.name}: reference")
        right = _solve_references(problem, [task for each in processes.values() for task in each])
        unsolved += [
            f"{problem.name}: the reference cannot be solved: {failure}"
            for failure in right.failures.values()
        ]
        # Repeats take turns, so that a slow spell of the machine is shared among the backends.
        for together in list(processes.values()) * options.repeats:
            watcher.working_on(f"{problem.name}: {together[0].cell.backend.name}")
            for (cell, measure), outcome in _outcomes(together, options, right, run):
                watcher.finished(run.add(cell.identity(measure), outcome))
        if right.optimum:
            run.add_curves(curves(problem, run.measurements.values()))
    return unsolved


def _solve_references(problem: Problem, tasks: Sequence[Task]) -> _References:
    found = _References()
    tasks = [task for task in tasks if not task.cell.lacks(task.measure)]
    largest = max((task.cell.batch for task in tasks), default=1)
    for what in ("guess", "batch", "optimum"):
        try:
            if what != "optimum":
                found.members = references(problem, largest if what == "batch" else 1)
            elif any(task.measure == "fit" for task in tasks):
                found.optimum = cached_optimum(problem)
        except (NoReferenceError, SolverError) as error:
            where = "for a member of the batch, within 10% of the guess, " * (what == "batch")
            found.failures[what] = NoReferenceError(f"{where}{error}")
            if what == "guess":
                break
    return found


def _outcomes(
    tasks: Sequence[Task], options: Options, right: _References, run: Run
) -> Iterator[tuple[Task, Outcome]]:
    obstacles = [_obstacle(task, right) for task in tasks]
    if possible := tuple(t for t, obstacle in zip(tasks, obstacles, strict=True) if not obstacle):
        cell = possible[0].cell
        job = Job(possible, Bench(right.members[: cell.batch], right.optimum, fresh_process=True))
        budget = max(task.cell.budget for task in possible)
        log = run.folder / "logs" / f"{safe_name(cell.process)}.log"
        hint = right.members[0].method == "Radau" and not getattr(cell.backend.load(), "stiff", 0)
        for task, outcome in Supervisor(job, options.timeout, budget, log).outcomes():
            if hint and outcome.status in ("inaccurate", "failed", "timeout"):
                advice = "a stiff problem wants an implicit method"
                outcome = replace(outcome, reason=f"{outcome.reason} ({advice})")
            yield task, outcome
    for task, obstacle in zip(tasks, obstacles, strict=True):
        if obstacle:
            yield task, outcome_of(obstacle)


def _obstacle(task: Task, right: _References) -> Exception | None:
    cell = task.cell
    try:
        runtime.require_usable(cell.backend.load(), cell.device, cell.dtype)
    except (UnavailableError, UnsupportedError) as error:
        return error
    return UnsupportedError(cause) if (cause := cell.lacks(task.measure)) else right.failure(task)
