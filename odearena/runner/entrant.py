"""One backend while its tolerances are tuned, and what becomes of each of its tasks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from odearena.catalog.entrants import ONLY_IF_STIFF
from odearena.measures.of_scripts.task import ScriptTask
from odearena.measures.task import AnyTask, with_cell
from odearena.measures.tuning import Attempt, Tuning
from odearena.report.tables.cells import times
from odearena.runner.cell_runner import CellRunner, obstacle_to
from odearena.runner.race import Showing
from odearena.store.measurement import Outcome

# The factor by which a looser tolerance may yet shorten a call that has reached the target.
MAY_GAIN = 3
NO_FINALIST = "a race measures this only for the backends that may win it"


class Tuned(NamedTuple):
    """What tuning has found for one task.

    Attributes:
        tol: The tolerance at which to measure it.
        target: The error that it is held to.
        outcome: Its outcome, if there is no point in measuring it.
        remark: Something to add to its reason, should it miss the target.
        is_finalist: It is worth measuring on other numbers of cores too.
    """

    tol: float
    target: float | None
    outcome: Outcome | None = None
    remark: str = ""
    is_finalist: bool = True

    def applied_to(self, task: AnyTask) -> AnyTask:
        return with_cell(task, tol=self.tol, target=self.target)


class Tried(NamedTuple):
    """A backend whose tuning is done, and its attempt that has reached the target, if one has."""

    backend: str
    measure: str
    attempt: Attempt | None


class Entrant:
    """The tasks of one process.

    In a race, a backend that fails or misses the target gets its outcomes from its attempts. One
    that was asked for by name is measured in any case, unless it has hung or crashed.

    Attributes:
        measures: Those that need a tolerance. A race goes by the first.
        is_finalist: If it is timed, then in all its measures and not only in the first.
        is_behind: It was dropped for its time.
    """

    def __init__(self, tasks: Sequence[AnyTask], runner: CellRunner, *, is_race: bool) -> None:
        self.tasks = tasks
        self.backend = tasks[0].cell.backend
        self._runner = runner
        self._is_race = is_race
        self._is_of_script = isinstance(tasks[0], ScriptTask)
        self.is_finalist = True
        tunable = [task for task in tasks if not obstacle_to(task) and not self.backend.is_network]
        # Without a reference nothing tells one tolerance from another, and only a race needs times.
        if not is_race and runner.references_of(tasks[0]).why_missing(
            (), batch=tasks[0].cell.batch
        ):
            tunable = []
        self._cells = {task.tuned_by: task.cell for task in tunable}
        self.measures = sorted(self._cells)  # the gradient before the solve
        self.start_again()

    def start_again(self) -> None:
        """Forgets all its attempts."""
        self.tunings = {
            # A script's own tolerance is the best guess for its rivals.
            measure: Tuning(cell, cell.tol if self._is_of_script else None)
            for measure, cell in self._cells.items()
        }
        self._lost: dict[str, Outcome] = {}
        self._refused: dict[str, Outcome] = {}
        self._began: float | None = None
        self._is_stopped = False
        self.is_behind = False
        self._why_dropped = self._why_unsuited() if self._is_race and self.measures else ""

    def _why_unsuited(self) -> str:
        """Only the reference can tell whether a problem is stiff, if its file does not say."""
        if self._is_of_script:  # whose backends were chosen by its stiffness
            return ""
        is_stiff = self._runner.references_of(self.tasks[0]).survey.stiff
        if is_stiff and not self.backend.stiff:
            return "the problem is stiff, and its method is explicit"
        if not is_stiff and self.backend.name in ONLY_IF_STIFF:
            return "it is made for stiff problems, and this one is not stiff"
        return ""

    def begin(self) -> None:
        """Starts its clock, once its libraries are imported."""
        self._began = self._began or time.monotonic()

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self._began if self._began else 0.0

    @property
    def is_out(self) -> bool:
        """Whether it gets no more attempts."""
        return self._is_stopped or bool(self._why_dropped)

    def lose(self, measure: str, outcome: Outcome) -> None:
        """Notes that its worker has hung or crashed in an attempt at that measure."""
        if not self._is_stopped:
            self._lost[measure] = outcome

    def refuse(self, measure: str, outcome: Outcome) -> None:
        """Notes that its library or its device could not be started."""
        self._refused[measure] = outcome

    def has_lost(self, is_cause: Callable[[str], bool]) -> bool:
        return any(is_cause(outcome.reason) for outcome in self._lost.values())

    @property
    def _main(self) -> Tuning | None:
        return self.tunings[self.measures[0]] if self.measures else None

    @property
    def showing(self) -> Showing | None:
        """Its times at the loosest tolerance so far that reaches the target, if one does."""
        best = self._main.best if self._main else None
        if best is None or not best.is_reached or self._why_dropped:
            return None
        return Showing(self.backend, self._first_call_s, best.seconds)

    @property
    def tried(self) -> Tried:
        """What can be told of it before anything is timed."""
        best = self._main.best if self._main else None
        is_scored = best is not None and best.is_reached and bool(best.errors)
        return Tried(self.backend.name, self.measures[0], best if is_scored else None)

    @property
    def at_best(self) -> Showing | None:
        """The shortest times that further attempts could give it."""
        answered = self._answered
        if not answered or not self._main:
            return None
        if not self._main.next_tolerance() and self.showing:
            return self.showing
        seconds = min(attempt.seconds for attempt in answered)
        if all(attempt.is_reached for attempt in answered):
            seconds /= MAY_GAIN
        return Showing(self.backend, self._first_call_s, seconds)

    @property
    def may_be_wrong(self) -> bool:
        """Whether all its answers are far off. Its users need to know if they stay so."""
        answered = self._answered
        return bool(answered) and all(attempt.complaint for attempt in answered)

    @property
    def _answered(self) -> list[Attempt]:
        return [each for each in self._main.attempts if not each.failure] if self._main else []

    @property
    def _first_call_s(self) -> float:
        """Later attempts may use what the first has compiled."""
        return self._answered[0].first_call_s

    def stand_against(self, leader: Showing | None) -> None:
        """Drops it, if there is a backend that is well ahead."""
        best = self._main.best if self._main else None
        if leader is None or best is None:
            return
        self.is_behind = True
        name = leader.backend.name
        if best.seconds > 1.5 * leader.warm_s:
            slowdown = times(best.seconds / leader.warm_s)
            self._why_dropped = f"in a first try it took about {slowdown}× as long as {name}"
        else:
            self._why_dropped = f"in a first try it was behind {name}, with compiling counted"

    def stop_after(self, seconds: float, leader: Showing) -> None:
        """Ends its attempts. It stays in the race if one of them has reached the target."""
        self._is_stopped = True
        if not self.showing and not self._is_wrong:
            name = leader.backend.name
            self._why_dropped = (
                f"it had not reached the target after {seconds:.0f} s, as {name} had"
            )

    @property
    def _is_wrong(self) -> bool:
        main = self._main
        if not main or not main.best or main.best.is_reached:
            return False
        return not main.verdict_on_miss().columns["loose"]

    def result(self, task: AnyTask) -> Tuned:
        cell = task.cell
        tuning = self.tunings.get(task.tuned_by)
        if tuning is None or obstacle_to(task):
            return Tuned(cell.tol, cell.target)
        best = tuning.best
        is_unscored = best is not None and best.is_reached and not best.errors
        tuned = Tuned(best.tol if best and not is_unscored else cell.tol, cell.target)
        if best and not best.is_reached and tuning.next_tolerance():
            tuned = tuned._replace(remark="there was no time to try other tolerances")
        outcome = self._outcome_in_race(task) if self._is_race else None
        if not outcome and not best and task.measure == task.tuned_by:
            outcome = self._lost.get(task.measure)
        if outcome:
            outcome = self._runner.completed(tuned.applied_to(task), outcome)
        return tuned._replace(outcome=outcome, is_finalist=self.is_finalist)

    def _outcome_in_race(self, task: AnyTask) -> Outcome | None:
        """Gives None for a leader, which is to be timed."""
        if self.showing:
            is_wanted = self.is_finalist or task.measure == self.tasks[0].measure
            return None if is_wanted else Outcome("dropped", NO_FINALIST)
        main = self._main
        assert main is not None
        measure = self.measures[0]
        best = main.best
        is_main = task.measure == measure
        # Without a row for the gradient, the first row must say what was wrong with that.
        is_first = task is self.tasks[0]
        values: dict[str, Any] = {**best.errors} if best and is_main else {}
        if self._why_dropped:
            if best and is_main:
                values["rough_s"] = best.seconds
            return Outcome("dropped", self._why_dropped, values=values)
        if best:
            status, reason, columns = main.verdict_on_miss()
            if is_main:
                entry = {"benchmark": _entry_for(task)}
                return Outcome(status, reason, [best.seconds], None, values | columns, entry)
            if is_first:
                return Outcome("failed", f"its {measure} is inaccurate: {reason}")
            return Outcome("dropped", f"its {measure} does not reach the target")
        failures = [attempt.failure for attempt in main.attempts if attempt.failure]
        failure = self._refused.get(measure) or self._lost.get(measure) or failures[0]
        if is_first or failure.status in ("unavailable", "unsupported"):
            return replace(failure)
        details = {"lost": True} if failure.may_go_better else {}  # so that both are retried
        return Outcome("dropped", f"its {measure} gave no answer", details=details)


def _entry_for(task: AnyTask) -> dict[str, Any]:
    """What pytest-benchmark would have said of a row with one rough time."""
    name = f"test_{task.measure}[{task.cell.label}]"
    group = f"{task.cell.problem.name}: {task.measure} (inaccurate)"
    return {"group": group, "name": name, "fullname": name, "param": task.cell.label, "options": {}}
