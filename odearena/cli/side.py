"""One side of the gate. It runs in that side's Python, with that side's odearena.

gate/protocol.py describes its messages, and gate/side.py is their other end.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from odearena.base.errors import InputError
from odearena.base.inputs import Inputs, collected_inputs
from odearena.calls.script import Script
from odearena.catalog.backends import find_backends
from odearena.catalog.problems import load_problems
from odearena.cli.arguments import given, parser
from odearena.execution.connection import Connection
from odearena.execution.limits import Limits
from odearena.execution.processes import SCRATCH_VARIABLE
from odearena.execution.turns import LiveWorkers
from odearena.executors.executor import LocalExecutor
from odearena.gate.protocol import PROTOCOL, SidePlan, SideRequest, refusal
from odearena.measures.task import AnyTask
from odearena.reference.time_limit import limited_to
from odearena.runner.cell_runner import CellRunner, Reuse
from odearena.runner.options import RunOptions
from odearena.runner.plan import Plan
from odearena.store.provenance import provenance
from odearena.timing.process import Finished, Waiting

_PLACE_OF_SCRIPT = -1  # among the problems and backends that a side refuses


class SideServer:
    """Plans the rows that the gate asks for, and measures them when it is told to."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._gate = Connection(pickled=False)
        self._tasks: list[AnyTask] = []
        self._runners: dict[str, CellRunner] = {}  # by the name of their problem

    def serve(self, request: SideRequest) -> None:
        """Answers the gate's orders until the gate ends this process."""
        try:
            self._gate.send(self._plan(request))
        except InputError as error:
            self._gate.send({"error": str(error)})
            return
        live = LiveWorkers(Path(request["core_file"]), request["first_core"])
        # A side keeps its compiled code to itself, since the other's compiler may be another.
        reuse = Reuse(Path(os.environ[SCRATCH_VARIABLE], "compiled"))
        while True:
            order = self._gate.receive()
            if order["rows"]:
                order_reuse = None if order.get("is_cold", True) else reuse
                self._measure(order["rows"], live, order_reuse, with_costs=order["with_costs"])
            self._gate.send({})

    def _measure(
        self, rows: list[int], live: LiveWorkers, reuse: Reuse | None, *, with_costs: bool
    ) -> None:
        tasks = [self._tasks[row] for row in rows]
        runner = self._runners[tasks[0].cell.problem.name].joined(self._runners.values())
        with closing(runner.events(tasks, live, with_costs=with_costs, reuse=reuse)) as events:
            for event in events:
                if isinstance(event, Waiting):
                    self._gate.send({"row": rows[event.number], "progress": event.progress})
                    self._gate.receive()
                elif isinstance(event, Finished):
                    self._gate.send({"row": rows[event.number], "outcome": asdict(event.outcome)})

    def _plan(self, request: SideRequest) -> SidePlan:
        if request.get("definition") != PROTOCOL:
            raise refusal(request.get("name", "a side"), PROTOCOL, request.get("definition"))
        args, _ = parser().parse_known_args(["run", *request["words"]])
        problems, refused_problems = _loadable(request["problems"], load_problems, 0)
        first_backend = len(request["problems"])
        backends, refused_backends = _loadable(request["backends"], find_backends, first_backend)
        options = RunOptions.of(**given(args, RunOptions) | {"network": request["network"]})
        subjects: list[str | Script] = [*problems]
        try:
            subjects += options.scripts()
        except InputError as error:
            refused_problems.append((_PLACE_OF_SCRIPT, str(error)))

        # An empty list would stand for the profile's problems or backends, which nobody asked for.
        has_nothing = (refused_problems and not subjects) or (refused_backends and not backends)
        if has_nothing:
            about = provenance([])
            about |= {"command": [], "options": {}, "problems": {}, "backends": {}}
        else:
            plan = Plan(subjects, backends, options, is_for_gate=True)
            about = plan.about(["odearena", "run", *request["words"]])
            self._tasks = plan.tasks(LocalExecutor())
        self._prepare_runners(options, Path(request["logs"]))
        return SidePlan(
            definition=PROTOCOL,
            about=about,
            rows=[task.identity() for task in self._tasks],
            refused=[*refused_problems, *refused_backends],
            unsolved=[message for runner in self._runners.values() for message in runner.unsolved],
            inputs=[str(file) for file in self._inputs.values()],
            reuse=True,
        )

    def _prepare_runners(self, options: RunOptions, logs: Path) -> None:
        """Makes a runner for each problem, which solves that problem's references."""
        limits = Limits(options.timeout, options.memory)
        for name in dict.fromkeys(task.cell.problem.name for task in self._tasks):
            tasks = [task for task in self._tasks if task.cell.problem.name == name]
            with limited_to(options.reference_timeout):
                self._runners[name] = CellRunner(tasks, limits, logs)


def _loadable(
    words: list[str], load: Callable[[list[str]], object], first_place: int
) -> tuple[list[str], list[tuple[int, str]]]:
    """The problems or backends that load, and the place and the cause of each that does not.

    One that this version lacks or has broken then costs only its own rows.
    """
    loaded = []
    refused = []
    for place, word in enumerate(words, first_place):
        try:
            load([word])
        except InputError as error:
            refused.append((place, str(error)))
        else:
            loaded.append(word)
    return loaded, refused


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with collected_inputs() as _inputs:
        SideServer(_inputs).serve(json.loads(sys.argv[1]))
