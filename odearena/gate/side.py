"""The driver's end of a side's process. odearena/cli/side.py is the other, and has the protocol."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from odearena.errors import InputError
from odearena.execution.worker import Program, Worker, WorkerFailure
from odearena.gate.environment import SIDE_MODULE
from odearena.gate.version import Version
from odearena.store.measurement import Outcome, RowKey
from odearena.store.run import Run


class Side:
    run: Run

    def __init__(self, version: Version, worker: Worker, folder: Path, log: Path) -> None:
        self.version, self._worker, self._folder, self._log = version, worker, folder, log
        self.row_keys: dict[RowKey, dict[str, Any]] = {}  # with each one's identity
        self.refused: dict[int, str] = {}  # by the place of the problem or backend in the request
        self.unsolved: list[str] = []
        self.waiting: tuple[RowKey, float] | None = None  # and its progress; None when idle

    def await_plan(self, pairing: str) -> None:
        plan = self._next_event()
        if "error" in plan:
            raise InputError(plan["error"])
        for identity in plan["rows"]:
            self.row_keys[RowKey.of(identity)] = identity
        self.refused, self.unsolved = dict(plan["refused"]), plan["unsolved"]
        facts = {"id": pairing, "side": self.version.side, "version": str(self.version)}
        # None stands until the rounds are over, so that an interrupted gate cannot be compared.
        about = plan["about"] | {"regress": facts, "planned": None}
        self.run = Run.create(self._folder, about, overwrite=False)
        (self._folder / "logs").mkdir(exist_ok=True)  # an older side counts on it

    def begin(self, row_keys: Sequence[RowKey], *, with_costs: bool) -> None:
        """Starts a fresh process for those of the rows that this side has."""
        rows = [k for k, row_key in enumerate(self.row_keys) if row_key in row_keys]
        self._worker.send({"rows": rows, "with_costs": with_costs})

    def take_turn(self) -> None:
        self._worker.send({})
        self.settle()

    def settle(self) -> None:
        """Returns when the side is at rest."""
        while "outcome" in (event := self._next_event()):
            identity = list(self.row_keys.values())[event["row"]]
            self.run.add(identity, Outcome.received(event["outcome"]))
        waits = "progress" in event
        self.waiting = (list(self.row_keys)[event["row"]], event["progress"]) if waits else None

    def finish(self) -> None:
        self.run.note(planned=sum(len(each.outcomes) for each in self.run.measurements.values()))
        self.run.write_summaries()

    def _next_event(self) -> dict[str, Any]:
        try:
            event: dict[str, Any] = self._worker.receive()  # the side keeps the time limits
        except WorkerFailure as failure:
            cause = self._worker.explain(failure)
            advice = "; install odearena's dependencies there" * ("ModuleNotFound" in cause)
            raise InputError(
                f"the {self.version.side}, {self.version}, cannot be measured: {cause}{advice} "
                f"(see {self._log})"
            ) from None
        return event


@contextmanager
def started(version: Version, request: dict[str, Any], out: Path) -> Iterator[Side]:
    folder, log = out / version.side, out / "logs" / f"{version.side}.log"
    argument = json.dumps(request | {"logs": str(folder.resolve() / "logs")})
    program = Program(version.python, SIDE_MODULE, argument, version.folder)
    with Worker(program, variables=version.variables, log=log) as worker:
        yield Side(version, worker, folder, log)
