"""Hands a plan's missing cells to a crew, and stores each measurement as it comes."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import groupby
from typing import Protocol, cast

from odearena.hardware import Place, here
from odearena.measure.cell import Task
from odearena.model.problem import Problem
from odearena.reference.allowance import aiming, allowing
from odearena.results.measurement import TIMED, Measurement, Outcome, Question
from odearena.results.store import Run
from odearena.runner.curves import curves, fitted
from odearena.runner.plan import Options
from odearena.runner.proctor import Proctor
from odearena.workers.crew import NO_GPU_WORKER, Crew, Errand, Reply
from odearena.workers.warm import Limits, Loss

_NO_SCORE = ("failed", "unscored")


class Watcher(Protocol):
    def working_on(self, what: str) -> None: ...

    def tell(self, progress: str) -> None: ...

    def finished(self, measurement: Measurement) -> None: ...


class _Sitting:
    """The servant for one process's tasks. It begins with the first that it is asked for."""

    def __init__(self, proctor: Proctor, tasks: Sequence[Task]) -> None:
        self.tasks, self._proctor = tasks, proctor
        self._coming: Iterator[tuple[Task, Outcome]] | None = None
        self._early: dict[int, Outcome] = {}

    def __call__(self, number: int) -> Outcome:
        self._coming = self._coming or self._proctor.outcomes(self.tasks[number:])
        while number not in self._early:
            task, outcome = next(self._coming)
            self._early[self.tasks.index(task)] = outcome
        if number == len(self.tasks) - 1:
            list(self._coming)  # lets the process end in its own way
        return self._early.pop(number)

    def close(self) -> None:
        if isinstance(self._coming, Generator):
            self._coming.close()


class Execution:
    """`works` has the work of each task's key."""

    def __init__(
        self, tasks: Sequence[Task], works: Mapping[str, str], options: Options, run: Run
    ) -> None:
        self._tasks, self._works, self._options, self._run = tasks, works, options, run
        self._keys = dict(zip(map(_label, tasks), works, strict=True))
        self._orders = {key: order for order, key in enumerate(works)}
        # Only a measure's first tolerance is cold, also if a later one begins a resumed process.
        firsts = {(task.cell.process, task.measure): _label(task) for task in reversed(tasks)}
        self._cold = set(firsts.values())
        self.unsolved: list[str] = []  # a message for each reference that could not be solved

    @property
    def missing(self) -> int:
        return sum(self._options.repeats - len(self._outcomes(task)) for task in self._tasks)

    @property
    def unreached(self) -> list[Question]:
        """The rows that nothing has been stored for."""
        identities = (t.cell.identity(t.measure) for t in self._tasks if not self._outcomes(t))
        return [Question(*(each[name] for name in Question._fields)) for each in identities]

    def carry_out(self, crew: Crew, watcher: Watcher) -> None:
        self._run.note(planned=len(self._tasks) * self._options.repeats)
        stretches = [list(own) for _, own in groupby(self._tasks, lambda t: t.cell.problem.name)]
        # A cluster is given all at once, and this process then stays quiet until it is done.
        for given in [[each] for each in stretches] if crew.is_here else [stretches]:
            errands = (errand for tasks in given for errand in self._errands(tasks, watcher))
            with closing(crew.carry_out(self._possible(errands, crew, watcher))) as replies:
                for reply in replies:
                    self._take(reply, crew, watcher)
            for tasks in given:
                self._draw(tasks[0].cell.problem, watcher)

    def _errands(self, tasks: Sequence[Task], watcher: Watcher) -> Iterator[Errand]:
        """Of one problem."""
        options, problem = self._options, tasks[0].cell.problem
        known = {_label(task): self._outcomes(task) for task in tasks}
        counts = {label: len(outcomes) for label, outcomes in known.items()}
        sound = {k for k, found in known.items() if all(o.status not in _NO_SCORE for o in found)}
        # A reference that failed is tried again, so that the command still says so.
        open_ = [t for t in tasks if counts[_label(t)] < options.repeats or _label(t) not in sound]
        if not open_:
            return
        watcher.working_on(f"{problem.name}: reference")
        limits = Limits(options.timeout, options.memory)
        with self._reference_limit(problem, watcher):
            proctor = Proctor(open_, limits, self._run.folder / "logs")
        self.unsolved += [each for each in proctor.unsolved if each not in self.unsolved]
        settled = {
            task.cell.device: outcome.values.get("hardware")
            for task in tasks
            for outcome in known[_label(task)]
            if outcome.status in TIMED
        }
        # Repeats take turns, so that a slow spell of the machine is shared among the backends.
        for repeat in range(options.repeats):
            for together in by_process(t for t in tasks if counts[_label(t)] <= repeat):
                cell = together[0].cell
                watcher.working_on(f"{problem.name}: {cell.backend.name}")
                yield Errand(
                    _Sitting(proctor, together),
                    deque(range(len(together))),
                    proctor.log_of(together[0]),
                    "cpu" if cell.backend.load().framework == "numpy" else cell.device,
                    timed=True,
                    rivals=(problem.name.partition(":")[0], cell.device),
                    hardware=settled.get(cell.device),
                )

    def _possible(
        self, errands: Iterable[Errand], crew: Crew, watcher: Watcher
    ) -> Iterator[Errand]:
        for errand in errands:
            if errand.device == "cpu" or crew.takes_gpu_errands():
                yield errand
                continue
            for task in cast("_Sitting", errand.servant).tasks:
                self._store(task, Outcome("unavailable", NO_GPU_WORKER), here(), watcher)

    def _take(self, reply: Reply, crew: Crew, watcher: Watcher) -> None:
        task, answer = cast("_Sitting", reply.errand.servant).tasks[reply.number], reply.answer
        if crew.is_here:  # a cluster is sent the files as they were
            task.cell.backend.require_unchanged()
        outcome: Outcome = Outcome.lost(*answer) if isinstance(answer, Loss) else answer
        if reply.shared and "alone" in outcome.values:
            outcome.values["alone"] = False
        if "cold" in outcome.values and _label(task) not in self._cold:
            outcome.values["cold"] = False
        self._store(task, outcome, reply.place, watcher)

    def _store(self, task: Task, outcome: Outcome, place: Place, watcher: Watcher) -> None:
        outcome.values |= place._asdict()
        key, identity = self._keys[_label(task)], task.cell.identity(task.measure)
        watcher.finished(self._run.add(identity, outcome, self._orders[key], self._works[key]))

    def _outcomes(self, task: Task) -> list[Outcome]:
        stored = self._run.measurements.get(self._keys[_label(task)])
        return list(stored.outcomes) if stored else []

    def _draw(self, problem: Problem, watcher: Watcher) -> None:
        if fits := fitted(problem, self._run.measurements.values()):
            with self._reference_limit(problem, watcher), aiming("drawing the fits"):
                self._run.add_curves(curves(problem, fits))

    def _reference_limit(self, problem: Problem, watcher: Watcher) -> AbstractContextManager[None]:
        seconds = self._options.reference_timeout
        return allowing(seconds, lambda progress: watcher.tell(f"{problem.name}: {progress}"))


def by_process(tasks: Iterable[Task]) -> list[list[Task]]:
    processes: dict[str, list[Task]] = {}
    for task in tasks:
        processes.setdefault(task.cell.process, []).append(task)
    return list(processes.values())


def _label(task: Task) -> tuple[str, str]:
    return task.cell.label, task.measure
