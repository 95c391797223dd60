"""Keeps the tolerance that tuning has given each of a run's tasks."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

from odearena.base.hardware import Place
from odearena.measures.of_scripts.task import ScriptTask
from odearena.measures.scoring import joined
from odearena.measures.task import AnyTask
from odearena.runner.entrant import NO_FINALIST, Tuned
from odearena.store.columns import YOURS
from odearena.store.measurement import Outcome
from odearena.store.run import Run


class Tolerances:
    """`keys` has the key of each task's row, by its cell's label and its measure.

    A stored row keeps its tolerance, so that all its processes measure the same thing.
    """

    def __init__(self, run: Run, keys: Mapping[tuple[str, str], str]) -> None:
        self._run = run
        self._keys = keys
        self._found: dict[tuple[str, str], Tuned] = {}
        self._places: dict[tuple[str, str], Place] = {}

    def untuned(self, tasks: Sequence[AnyTask]) -> Iterator[list[AnyTask]]:
        """Yields the groups of one problem's tasks that are to be tuned together.

        The number of cores changes no error, so a task on other cores takes the first's result.
        """
        self._recall(tasks)
        groups: dict[object, list[AnyTask]] = {}
        for task in tasks:
            cell = task.cell
            if cell.target and not cell.is_variant and _name(task) not in self._found:
                setting = () if isinstance(task, ScriptTask) else (cell.device, cell.dtype)
                groups.setdefault((*setting, cell.batch), []).append(task)
        yield from groups.values()

    def _recall(self, tasks: Sequence[AnyTask]) -> None:
        """Takes what the stored rows know. A timed gradient gives a fit its tolerance too."""
        firsts = (task for task in tasks if not task.cell.is_variant)
        stored = {_name(task): found for task in firsts if (found := self._stored(task))}
        for task in tasks:
            label, _ = _name(task)
            leading = stored.get((label, task.tuned_by))
            if found := stored.get(_name(task)):
                self._found[_name(task)] = found
            elif leading and not leading.outcome:
                self._found[_name(task)] = leading

    def add(self, tasks: Sequence[AnyTask], results: Sequence[Tuned], place: Place) -> None:
        """Keeps what tuning has found for those tasks, in that place."""
        for task, result in zip(tasks, results, strict=True):
            self._found[_name(task)] = result
            self._places[_name(task)] = place

    def tuned(self, task: AnyTask) -> AnyTask:
        """Returns the task at its tolerance."""
        result = self._result(task)
        return result.applied_to(task) if result else task

    def outcome_for(self, task: AnyTask) -> Outcome | None:
        """Returns the task's outcome, if tuning has shown that it need not be measured."""
        result = self._result(task)
        if not result:
            return None
        outcome = deepcopy(result.outcome)
        if task.cell.is_variant and not outcome and not result.is_finalist:
            values = {"tol": result.tol, "target_error": result.target}
            outcome = Outcome("dropped", NO_FINALIST, values=values)
        if outcome and (place := self._places.get(_name(task))):
            outcome.values |= place._asdict()
        if task.cell.is_variant and outcome:
            outcome.values["threads"] = None if task.cell.threads == "all" else task.cell.threads
        return outcome

    def complete(self, task: AnyTask, outcome: Outcome) -> None:
        """Adds what tuning has to say to the reason of a row that has missed its target."""
        result = self._result(task)
        if result and outcome.status == "inaccurate" and task.measure == task.tuned_by:
            outcome.reason = joined(outcome.reason, result.remark)

    def _result(self, task: AnyTask) -> Tuned | None:
        if not task.cell.target:
            return None
        return self._found.get(_name(task)) or self._stored(task)

    def _stored(self, task: AnyTask) -> Tuned | None:
        row = self._run.measurements.get(self._keys[task.cell.label, task.measure])
        if not row or not row.is_tuned or "tol" not in row.worst.values:
            return None
        outcome = row.worst
        is_from_tuning = "set" not in outcome.details
        values = outcome.values
        return Tuned(values["tol"], values["target_error"], outcome if is_from_tuning else None)


def _name(task: AnyTask) -> tuple[str, str]:
    """Names a task whatever its cores."""
    return replace(task.cell, is_variant=False).label, task.measure


def own_calls_to_follow(tasks: Sequence[AnyTask]) -> list[AnyTask]:
    """Returns the tasks of a script's own call, if its errors are the others' targets."""
    of_script = [task for task in tasks if isinstance(task, ScriptTask)]
    if not any(task.cell.follows_yours for task in of_script):
        return []
    own_calls = (task for task in of_script if task.cell.is_own_call and not task.cell.is_variant)
    return [task for task in own_calls if task.cell.backend.name == YOURS]
