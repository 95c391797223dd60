"""One problem's right answers, and the processes that are measured against them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from odearena.errors import NoReferenceError, SolverError, UnavailableError, UnsupportedError
from odearena.frameworks import runtime
from odearena.hardware import here
from odearena.measure.cell import Task
from odearena.measure.plugin import Job
from odearena.measure.scoring import outcome_of
from odearena.measure.trial import Bench
from odearena.reference.at_guess import AtGuess
from odearena.reference.batch import references
from odearena.reference.cache import cached_optimum
from odearena.reference.optimum import Optimum
from odearena.results.folder import safe_name
from odearena.results.measurement import Outcome
from odearena.runner.supervise import Supervisor, Turns
from odearena.workers.log import own_log
from odearena.workers.warm import Limits


class Proctor:
    """It solves the references that the tasks need. They are all of one problem."""

    def __init__(self, tasks: Sequence[Task], limits: Limits, logs: Path) -> None:
        self._problem, self._limits, self._logs = tasks[0].cell.problem, limits, logs
        self._members: tuple[AtGuess, ...] = ()  # the first is at the guess
        self._failures: dict[str, NoReferenceError] = {}  # at the guess, a batch or the optimum
        self.optimum: Optimum | None = None
        self._solve([task for task in tasks if not task.cell.lacks(task.measure)])

    @property
    def unsolved(self) -> list[str]:
        name = self._problem.name
        return [f"{name}: the reference cannot be solved: {why}" for why in self._failures.values()]

    def log_of(self, task: Task) -> Path:
        return self._logs / f"{safe_name(task.cell.process)}.log"

    def outcomes(
        self, tasks: Sequence[Task], turns: Turns | None = None, *, with_costs: bool = True
    ) -> Iterator[tuple[Task, Outcome]]:
        """Of tasks that share a process."""
        possible = []
        for task in tasks:
            if obstacle := self._obstacle(task):
                yield task, _placed(outcome_of(obstacle))
            else:
                possible.append(task)
        if not possible:
            return
        cell = possible[0].cell
        members = self._members[: cell.batch]
        bench = Bench(members, self.optimum, fresh_process=True, with_costs=with_costs)
        budget = max(task.cell.budget for task in possible)
        job, log = Job(tuple(possible), bench), own_log(self.log_of(possible[0]))
        hint = members[0].method == "Radau" and not getattr(cell.backend.load(), "stiff", 0)
        for task, outcome in Supervisor(job, self._limits, budget, log, turns).outcomes():
            if hint and outcome.status in ("inaccurate", "failed", "timeout"):
                advice = "a stiff problem wants an implicit method"
                outcome = replace(outcome, reason=f"{outcome.reason} ({advice})")
            yield task, _placed(outcome)

    def _solve(self, tasks: Sequence[Task]) -> None:
        largest = max((task.cell.batch for task in tasks), default=1)
        for what in ("guess", "batch", "optimum"):
            try:
                if what != "optimum":
                    self._members = references(self._problem, largest if what == "batch" else 1)
                elif any(task.measure == "fit" for task in tasks):
                    self.optimum = cached_optimum(self._problem)
            except (NoReferenceError, SolverError) as error:
                where = "for a member of the batch, within 10% of the guess, " * (what == "batch")
                self._failures[what] = NoReferenceError(f"{where}{error}")
                if what == "guess":
                    break

    def _obstacle(self, task: Task) -> Exception | None:
        cell = task.cell
        try:
            runtime.require_usable(cell.backend.load(), cell.device, cell.dtype)
        except (UnavailableError, UnsupportedError) as error:
            return error
        if cause := cell.lacks(task.measure):
            return UnsupportedError(cause)
        needs = "optimum" if task.measure == "fit" else "batch" if cell.batch > 1 else "guess"
        return self._failures.get("guess") or self._failures.get(needs)


def _placed(outcome: Outcome) -> Outcome:
    """A copy, since one outcome can stand for several tasks."""
    return replace(outcome, values=outcome.values | here()._asdict(), details={**outcome.details})
