"""Carries a plan out, one process at a time, and stores each measurement as it comes."""

from collections.abc import Sequence
from typing import Protocol

from odearena.measure.cell import Task
from odearena.results.measurement import Measurement
from odearena.results.store import Run
from odearena.runner.curves import curves
from odearena.runner.plan import Options
from odearena.runner.proctor import Proctor


class Watcher(Protocol):
    def working_on(self, what: str) -> None: ...

    def finished(self, measurement: Measurement) -> None: ...


def execute(tasks: Sequence[Task], options: Options, run: Run, watcher: Watcher) -> list[str]:
    """Gives a message for each problem whose reference could not be solved."""
    unsolved = []
    run.note(planned=len(tasks) * options.repeats)
    for problem in dict.fromkeys(task.cell.problem for task in tasks):
        own = [task for task in tasks if task.cell.problem is problem]
        processes: dict[str, list[Task]] = {}
        for task in own:
            processes.setdefault(task.cell.process, []).append(task)
        watcher.working_on(f"{problem.name}: reference")
        proctor = Proctor(own, options.timeout, run.folder / "logs")
        unsolved += proctor.unsolved
        # Repeats take turns, so that a slow spell of the machine is shared among the backends.
        for together in list(processes.values()) * options.repeats:
            watcher.working_on(f"{problem.name}: {together[0].cell.backend.name}")
            for (cell, measure), outcome in proctor.outcomes(together):
                watcher.finished(run.add(cell.identity(measure), outcome))
        if proctor.optimum:
            run.add_curves(curves(problem, run.measurements.values()))
    return unsolved
