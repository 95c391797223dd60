"""The gate's end of one side. cli/side.py is the other end, and protocol.py has their messages."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from odearena.base.errors import InputError
from odearena.base.inputs import note_inputs
from odearena.execution.log import add_to_log
from odearena.execution.worker import Program, Worker, WorkerFailure
from odearena.gate.protocol import PROTOCOL, SIDE_MODULE, SideJob, SidePlan, SideRequest, refusal
from odearena.gate.version import Version
from odearena.store.measurement import Outcome, RowKey
from odearena.store.run import Run


class NextTurn(NamedTuple):
    """Where a side is while it waits for its turn."""

    place: int  # of its row among those of the round
    progress: float  # through that row, from 0 to 1


class Side:
    """A running process that measures one version, and the run in which its outcomes are stored."""

    run: Run  # which `open` creates

    def __init__(self, version: Version, worker: Worker, folder: Path, log: Path) -> None:
        self.version = version
        self._worker = worker
        self._folder = folder
        self._log = log
        self.row_keys: dict[RowKey, dict[str, Any]] = {}  # with each one's identity
        self.refused: dict[int, str] = {}  # as in its plan
        self.unsolved: list[str] = []
        self.waiting: NextTurn | None = None
        self._round: Sequence[RowKey] = ()

    def await_plan(self) -> SidePlan:
        """Waits for the side's plan. It raises InputError if the side cannot be measured."""
        return self._plan

    @cached_property
    def _plan(self) -> SidePlan:
        message = self._next_message()
        if "error" in message:
            raise InputError(message["error"])
        if message.get("definition") != PROTOCOL:
            raise refusal(self.version.name, message.get("definition"), PROTOCOL)
        return cast(SidePlan, message)

    def open(self, comparison_id: str) -> None:
        """Creates the side's run. A judge knows from their one id that two runs took turns."""
        plan = self._plan
        self.row_keys = {RowKey.of(identity): identity for identity in plan["rows"]}
        self.refused = dict(plan["refused"])
        self.unsolved = plan["unsolved"]
        facts = {"id": comparison_id, "side": self.version.side, "version": str(self.version)}
        # `planned` is None until the rounds are over, so an interrupted gate cannot be compared.
        self.run = Run.create(self._folder, plan["about"] | {"regress": facts, "planned": None})
        note_inputs(self.version.original(Path(file)) for file in plan.get("inputs", []))

    @property
    def can_reuse(self) -> bool:
        """Whether it can measure warm times alone, with code that it has compiled before."""
        return self._plan.get("reuse", False)

    @property
    def imported(self) -> dict[str, Path]:
        """The place from which its backends have imported each package so far."""
        origins = self.run.about.get("imported", {})
        return {name: Path(origin["path"]) for name, origin in origins.items()}

    def begin(self, row_keys: Sequence[RowKey], *, with_costs: bool, is_cold: bool) -> None:
        """Starts a fresh process for those of the rows that this side has."""
        rows = [place for place, row_key in enumerate(self.row_keys) if row_key in row_keys]
        self._round = row_keys
        self._worker.send({"rows": rows, "with_costs": with_costs, "is_cold": is_cold})

    def begin_turn(self) -> None:
        """Lets the side work. `settle` waits for the end of that turn."""
        self._worker.send({})

    def settle(self) -> None:
        """Stores the outcomes that arrive, until the side waits for a turn or has finished."""
        row_keys = list(self.row_keys)
        message = self._next_message()
        while "outcome" in message:
            identity = self.row_keys[row_keys[message["row"]]]
            self.run.add(identity, Outcome(**message["outcome"]))
            message = self._next_message()
        self.waiting = None
        if "progress" in message:
            place = self._round.index(row_keys[message["row"]])
            self.waiting = NextTurn(place, message["progress"])

    def finish(self) -> None:
        """Marks its run as whole."""
        self.run.note(planned=self.run.planned_found)
        self.run.write_summaries()

    def _next_message(self) -> dict[str, Any]:
        try:
            message: dict[str, Any] = self._worker.receive()  # the side keeps the time limits
        except WorkerFailure as failure:
            cause = failure.explained
            if "ModuleNotFound" in cause:
                cause += "; install odearena's dependencies there"
            raise InputError(
                f"{self.version.name} cannot be measured: {cause} (see {self._log})"
            ) from None
        return message


@contextmanager
def started(version: Version, job: SideJob, out: Path) -> Iterator[Side]:
    """Starts a side, whose run and logs go under `out`, and ends it afterwards."""
    folder = out / version.side
    log = out / "logs" / f"{version.side}.log"
    # The side's odearena is not this one, so its logs reach `out` only through our own filter.
    unfiltered = Path(tempfile.mkdtemp(prefix=".logs-", dir=version.scratch))
    request = SideRequest(
        **job,
        definition=PROTOCOL,
        name=version.name,
        logs=str(unfiltered),
        first_core=0 if version.side == "base" else 1,
    )
    program = Program(version.python, SIDE_MODULE, json.dumps(request), version.folder)
    try:
        with Worker(program, variables=version.variables, log=log) as worker:
            yield Side(version, worker, folder, log)
    finally:
        for file in unfiltered.glob("*.log"):
            add_to_log(folder / "logs" / file.name, file.read_bytes())
