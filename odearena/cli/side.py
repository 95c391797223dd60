"""One side of `odearena regress`. It runs in that side's Python, with that side's odearena.

So the driver may be of another release, and these messages must keep their meaning. Each is a line
of JSON. The argument is the request: the `words` of an `odearena run`, the `problems`, `backends`
and `network` that take the place of those in it, a folder for `logs`, and the `core_file`.

    out: {about, rows, refused, unsolved}, or {error}
    in:  {rows, with_costs}      numbers of rows that share a process
    out: {row, progress}         it waits for its turn, which any line gives it
    out: {row, outcome}
    out: {}                      those rows are done

An outcome has no status or field that the first release lacks. So `unscored` travels as `failed`,
with a mark in its details.
"""

import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from odearena.catalog import find_backends, load_problems
from odearena.cli.arguments import parser
from odearena.cli.planning import chosen_plan
from odearena.errors import InputError
from odearena.measure.cell import Task
from odearena.reference.allowance import allowing
from odearena.results.provenance import provenance
from odearena.runner.proctor import Proctor
from odearena.runner.supervise import Turns
from odearena.workers.child import Parent
from odearena.workers.crew import ThisMachine
from odearena.workers.warm import Limits


class _Side:
    def __init__(self) -> None:
        self._driver = Parent()
        self._tasks: list[Task] = []
        self._proctors: dict[str, Proctor] = {}

    def serve(self, request: dict[str, Any]) -> None:
        try:
            self._plan(request)
        except InputError as error:
            self._driver.send(error=str(error))
            return
        turns = Turns(self._await_turn, Path(request["core_file"]))
        while True:
            order = self._driver.listen()
            if tasks := [self._tasks[row] for row in order["rows"]]:
                proctor = self._proctors[tasks[0].cell.problem.name]
                found = proctor.outcomes(tasks, turns, with_costs=order["with_costs"])
                for task, outcome in found:
                    self._driver.send(row=self._tasks.index(task), outcome=outcome.sent())
            self._driver.send()

    def _plan(self, request: dict[str, Any]) -> None:
        args, _ = parser().parse_known_args(["run", *request["words"]])
        refused: list[tuple[int, str]] = []
        problems, backends = request["problems"], request["backends"]
        args.problems = _loadable(problems, load_problems, refused, 0)
        args.backend = _loadable(backends, find_backends, refused, len(problems))
        args.network = request["network"] and Path(request["network"])
        about = provenance([])
        about |= {"command": [], "options": {}, "problems": {}, "backends": {}}
        if bool(args.problems) == bool(problems) and bool(args.backend) == bool(backends):
            plan, options = chosen_plan(args)
            about = plan.about(options, ["odearena", "run", *request["words"]])
            self._tasks = plan.tasks(options, ThisMachine())
        limits = Limits(args.timeout, args.memory)
        for name in dict.fromkeys(task.cell.problem.name for task in self._tasks):
            own = [task for task in self._tasks if task.cell.problem.name == name]
            with allowing(args.reference_timeout):
                self._proctors[name] = Proctor(own, limits, Path(request["logs"]))
        self._driver.send(
            about=about,
            rows=[cell.identity(measure) for cell, measure in self._tasks],
            refused=refused,
            unsolved=[line for proctor in self._proctors.values() for line in proctor.unsolved],
        )

    def _await_turn(self, task: Task, progress: float) -> None:
        self._driver.send(row=self._tasks.index(task), progress=progress)
        self._driver.listen()


def _loadable(
    asked: list[str],
    load: Callable[[list[str]], object],
    refused: list[tuple[int, str]],
    first: int,
) -> list[str]:
    """One that this version lacks or has broken costs only its own rows."""
    good = []
    for place, word in enumerate(asked, first):
        try:
            load([word])
            good.append(word)
        except InputError as error:
            refused.append((place, str(error)))
    return good


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    _Side().serve(json.loads(sys.argv[1]))
