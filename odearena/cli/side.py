"""One side of `odearena regress`. It runs in that side's Python, with that side's odearena.

So the driver may be of another release, and these messages must keep their meaning. Each is a line
of JSON. The argument is the request: the `words` of an `odearena run`, the `problems`, `backends`
and `network` that take the place of those in it, a folder for `logs`, and the `core_file`.
It may name the `definition` of a row to use, at most, and the `first_core` to start workers on.
A message that names no definition is of a release that knows only the first. `inputs` are the
files that it has read, and an earlier release names none.

    out: {about, rows, refused, unsolved, definition, inputs}, or {error}
    in:  {definition}            an earlier one, for which it sends its plan again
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
from contextlib import closing
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError
from odearena.base.inputs import Inputs, collected_inputs
from odearena.catalog.backends import find_backends
from odearena.catalog.problems import load_problems
from odearena.cli.arguments import given, parser
from odearena.execution.connection import Connection
from odearena.execution.limits import Limits
from odearena.execution.turns import LiveWorkers
from odearena.executors.executor import LocalExecutor
from odearena.measures.task import Task
from odearena.reference.time_limit import limited_to
from odearena.runner.cell_runner import CellRunner
from odearena.runner.options import RunOptions
from odearena.runner.plan import Plan
from odearena.store.columns import DEFINITION
from odearena.store.provenance import provenance
from odearena.timing.process import Finished, Waiting


class _Side:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._driver = Connection(pickled=False)
        self._tasks: list[Task] = []
        self._runners: dict[str, CellRunner] = {}

    def serve(self, request: dict[str, Any]) -> None:
        try:
            self._plan(request)
        except InputError as error:
            self._driver.send({"error": str(error)})
            return
        live = LiveWorkers(Path(request["core_file"]), request.get("first_core", 0))
        while True:
            if "definition" in (order := self._driver.receive()):
                self._plan(request | order)
                continue
            if rows := order["rows"]:
                self._measure(rows, live, with_costs=order["with_costs"])
            self._driver.send({})

    def _measure(self, rows: list[int], live: LiveWorkers, *, with_costs: bool) -> None:
        tasks = [self._tasks[row] for row in rows]
        runner = self._runners[tasks[0].cell.problem.name]
        with closing(runner.events(tasks, live, with_costs=with_costs)) as events:
            for event in events:
                if isinstance(event, Waiting):
                    self._driver.send({"row": rows[event.number], "progress": event.progress})
                    self._driver.receive()
                elif isinstance(event, Finished):
                    self._driver.send({"row": rows[event.number], "outcome": event.outcome.sent()})

    def _plan(self, request: dict[str, Any]) -> None:
        args, _ = parser().parse_known_args(["run", *request["words"]])
        refused: list[tuple[int, str]] = []
        problems, backends = request["problems"], request["backends"]
        args.problems = _loadable(problems, load_problems, refused, 0)
        args.backend = _loadable(backends, find_backends, refused, len(problems))
        options = RunOptions.of(**given(args, RunOptions) | {"network": request["network"]})
        definition = min(request.get("definition", 1), DEFINITION)
        about = provenance([])
        about |= {"command": [], "options": {}, "problems": {}, "backends": {}}
        if bool(args.problems) == bool(problems) and bool(args.backend) == bool(backends):
            plan = Plan(args.problems, args.backend, options)
            about = plan.about(["odearena", "run", *request["words"]])
            self._tasks = plan.tasks(LocalExecutor())
        limits = Limits(options.timeout, options.memory)
        for name in dict.fromkeys(task.cell.problem.name for task in self._tasks):
            own = [task for task in self._tasks if task.cell.problem.name == name]
            with limited_to(options.reference_timeout):
                self._runners[name] = CellRunner(own, limits, Path(request["logs"]))
        rows = [task.identity() for task in self._tasks]
        unsolved = [line for runner in self._runners.values() for line in runner.unsolved]
        found = {"about": about, "rows": rows, "refused": refused, "unsolved": unsolved}
        inputs = [str(file) for file in self._inputs.values()]
        self._driver.send(found | {"definition": definition, "inputs": inputs})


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
    with collected_inputs() as _inputs:
        _Side(_inputs).serve(json.loads(sys.argv[1]))
