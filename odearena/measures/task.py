"""A task is one row to measure: a cell, and the name of a measure."""

import hashlib
import importlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from odearena.measures.cell import DEFAULT_TOL, Cell
from odearena.measures.contract import Measure
from odearena.measures.of_scripts.task import ScriptTask, references_of
from odearena.measures.references import References, ReferenceWork
from odearena.store.columns import DEFINITION, MEASURES

# The last definition changed only how several experiments are judged. A row of one experiment keeps
# the number before it, and so the key under which it was stored.
_DEFINITION_OF_ONE_EXPERIMENT = 2


def measure_named(name: str, cell: Cell) -> Measure[Any]:
    """The measure in this package's file of that name, for that cell."""
    kind: type[Measure[Any]] = importlib.import_module(f"odearena.measures.{name}").MEASURE
    return kind(cell)


class Task(NamedTuple):
    """One row of a run."""

    cell: Cell
    measure: str

    def load_measure(self) -> Measure[Any]:
        """The task's measure, for its cell."""
        return measure_named(self.measure, self.cell)

    def obstacle(self) -> str:
        """Says why the row cannot be measured. It is empty if the measure applies to the cell."""
        if self.cell.backend.is_network and self.cell.batch > 1:
            return "a network has no batch of solves; use --batch 1"
        return self.load_measure().obstacle()

    def why_unscored(self, references: References) -> str:
        """Says which reference is missing and why. It is empty if the row can be scored."""
        return self.load_measure().why_unscored(references)

    @property
    def place(self) -> tuple[bool, float, int]:
        """Sorts a process's tasks: the tuned ones, the default tolerance, then loose to tight."""
        number = MEASURES.index(self.measure)
        if self.cell.target:
            return False, -math.inf, number
        return self.cell.tol != DEFAULT_TOL, -self.cell.tol, number

    @property
    def tuned_by(self) -> str:
        """The measure whose error decides its tolerance. A fit or a training takes gradients."""
        return "solve" if self.measure == "solve" else "gradient"

    def identity(self) -> dict[str, Any]:
        """The columns that say what was measured, with a key that covers all the settings.

        A run is resumed by these keys, so the order and the spelling of their parts must stay.
        """
        cell = self.cell
        problem = cell.problem
        is_network = cell.backend.is_network
        settings = self.load_measure().own_settings()
        has_several = len(problem.experiments) > 1
        columns: dict[str, Any] = {
            "problem": problem.name,
            "backend": cell.backend.name,
            "measure": self.measure,
            "device": cell.device,
            "dtype": cell.dtype,
            "tol": None if cell.target else cell.tol,
            "batch": cell.batch,
            "parameters": len(problem.parameters),
            "kind": "network" if is_network else "solver",
            "optimizer": settings.optimizer,
            "max_steps": None if is_network else cell.step_limit,
            "problem_digest": problem.digest()[:16],
            "definition": DEFINITION if has_several else _DEFINITION_OF_ONE_EXPERIMENT,
        }
        if cell.target:
            columns["target_error"] = cell.target
        if cell.threads:
            columns["threads"] = None if cell.threads == "all" else cell.threads
        if cell.is_variant:
            columns["variant"] = cell.variant
        columns.update(settings.columns)

        unlisted: list[object] = [cell.stock]
        unlisted.append(cell.config.changes() if is_network else settings.optimizer_settings)
        if cell.sweep:
            unlisted.append("sweep")
        unlisted.extend(settings.unlisted)
        key = hashlib.sha256(repr((columns, tuple(unlisted))).encode()).hexdigest()[:16]
        return columns | {
            "key": key,
            "experiments": len(problem.experiments),
            "states": len(problem.model.states),
        }


AnyTask = Task | ScriptTask


def with_cell(task: AnyTask, **changes: Any) -> AnyTask:
    """Returns a copy of the task in which those fields of its cell are changed."""
    if isinstance(task, Task):
        return Task(replace(task.cell, **changes), task.measure)
    return ScriptTask(replace(task.cell, **changes), task.measure)


def tasks_of(cell: Cell, asked: Sequence[str] = ()) -> list[Task]:
    """The cell's tasks for the measures that were asked for, or else for the default ones.

    Measures that do not apply are left out. If none applies, they all stay, so that their rows can
    say why.
    """
    names = asked or [name for name in MEASURES if measure_named(name, cell).is_default()]
    tasks = [Task(cell, name) for name in names]
    return [task for task in tasks if not task.obstacle()] or tasks


def stages_of(tasks: Sequence[AnyTask]) -> list[int]:
    """The stage of each task. Tasks of one stage take turns, and the lower stages go first."""
    problems = list(dict.fromkeys(task.cell.problem.name for task in tasks))
    places = [(problems.index(task.cell.problem.name), task.place) for task in tasks]
    in_order = sorted(set(places))
    return [in_order.index(place) for place in places]


def references_for(tasks: Sequence[AnyTask]) -> References:
    """Solves all that these tasks are scored against. They must be of one problem."""
    if isinstance(tasks[0], ScriptTask):
        return references_of(tasks[0].cell.problem)
    return reference_work_for(tasks, is_lazy=False).references


def reference_work_for(tasks: Sequence[AnyTask], *, is_lazy: bool) -> ReferenceWork:
    """Does the same for a problem's tasks. If it `is_lazy`, it leaves all that it can for later."""
    assert isinstance(tasks[0], Task)
    measurable = [task for task in tasks if isinstance(task, Task) and not task.obstacle()]
    largest_batch = max((task.cell.batch for task in measurable), default=1)
    measures = [task.load_measure() for task in measurable]
    measures += [measure_named(task.tuned_by, task.cell) for task in measurable if task.cell.target]
    needs = [need for measure in measures for need in measure.needs()]
    least_error = min(task.cell.target or task.cell.tol for task in tasks) if is_lazy else 0.0
    return ReferenceWork(tasks[0].cell.problem, largest_batch, needs, least_error)
