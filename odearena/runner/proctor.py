"""One problem's right answers, and the processes that are measured against them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from odearena.errors import UnavailableError, UnsupportedError
from odearena.frameworks import runtime
from odearena.hardware import here
from odearena.measure.cell import Task
from odearena.measure.plugin import Job
from odearena.measure.references import references_for
from odearena.measure.scoring import outcome_of
from odearena.measure.trial import Bench
from odearena.results.folder import safe_name
from odearena.results.measurement import Outcome
from odearena.runner.supervise import Supervisor, Turns
from odearena.workers.log import own_log
from odearena.workers.warm import Limits


class Proctor:
    """It solves the references that the tasks need. They are all of one problem."""

    def __init__(self, tasks: Sequence[Task], limits: Limits, logs: Path) -> None:
        self._problem, self._limits, self._logs = tasks[0].cell.problem, limits, logs
        self._references = references_for(tasks)

    @property
    def unsolved(self) -> list[str]:
        name, failures = self._problem.name, self._references.failures
        return [f"{name}: the reference cannot be solved: {why}" for why in failures.values()]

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
        references = replace(self._references, members=self._references.members[: cell.batch])
        bench = Bench(references, fresh_process=True, with_costs=with_costs)
        budget = max(task.cell.budget for task in possible)
        job, log = Job(tuple(possible), bench), own_log(self.log_of(possible[0]))
        hint = references.survey.stiff and not getattr(cell.backend.load(), "stiff", 0)
        for task, outcome in Supervisor(job, self._limits, budget, log, turns).outcomes():
            if hint and outcome.status in ("inaccurate", "failed", "timeout"):
                advice = "a stiff problem wants an implicit method"
                outcome = replace(outcome, reason=f"{outcome.reason} ({advice})")
            if outcome.status in ("failed", "timeout") and (why := references.why_unscored(task)):
                outcome = replace(outcome, reason=f"{outcome.reason}; and {why}")
            yield task, _placed(outcome)

    def _obstacle(self, task: Task) -> Exception | None:
        cell = task.cell
        try:
            runtime.require_usable(cell.backend.load(), cell.device, cell.dtype)
        except (UnavailableError, UnsupportedError) as error:
            return error
        return UnsupportedError(cause) if (cause := cell.lacks(task.measure)) else None


def _placed(outcome: Outcome) -> Outcome:
    """A copy, since one outcome can stand for several tasks."""
    return replace(outcome, values=outcome.values | here()._asdict(), details={**outcome.details})
