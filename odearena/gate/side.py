"""The driver's end of a side, whose other end is cli/side.py; and what each side imported."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError
from odearena.base.inputs import note_inputs
from odearena.execution.log import add_to_log
from odearena.execution.worker import Program, Worker, WorkerFailure
from odearena.gate.version import SIDE_MODULE, Version
from odearena.store.columns import DEFINITION
from odearena.store.measurement import Outcome, RowKey
from odearena.store.run import Run


class Side:
    run: Run

    def __init__(self, version: Version, worker: Worker, folder: Path, log: Path) -> None:
        self.version, self._worker, self._folder, self._log = version, worker, folder, log
        self.row_keys: dict[RowKey, dict[str, Any]] = {}  # with each one's identity
        self.refused: dict[int, str] = {}  # by the place of the problem or backend in the request
        self.unsolved: list[str] = []
        self._plan: dict[str, Any] = {}
        self._round: Sequence[RowKey] = ()
        self.waiting: tuple[int, float] | None = None  # a place in the round, and the progress

    def await_plan(self) -> int:
        """Gives the latest definition of a row that it knows."""
        self._plan = self._plan or self._next_event()
        if "error" in self._plan:
            raise InputError(self._plan["error"])
        return int(self._plan.get("definition", 1))

    def open(self, pairing: str, definition: int) -> None:
        if self._plan.get("definition", 1) > definition:
            self._worker.send({"definition": definition})
            self._plan = {}
            self.await_plan()
        plan = self._plan
        for identity in plan["rows"]:
            self.row_keys[RowKey.of(identity)] = identity
        self.refused, self.unsolved = dict(plan["refused"]), plan["unsolved"]
        facts = {"id": pairing, "side": self.version.side, "version": str(self.version)}
        # None stands until the rounds are over, so that an interrupted gate cannot be compared.
        about = plan["about"] | {"regress": facts, "planned": None}
        self.run = Run.create(self._folder, about)
        note_inputs(self.version.original(Path(file)) for file in plan.get("inputs", []))

    @property
    def imported(self) -> dict[str, Path]:
        """Where its backends have imported each package from, so far."""
        return {name: Path(x["path"]) for name, x in self.run.about.get("imported", {}).items()}

    def begin(self, row_keys: Sequence[RowKey], *, with_costs: bool) -> None:
        """Starts a fresh process for those of the rows that this side has."""
        rows = [k for k, row_key in enumerate(self.row_keys) if row_key in row_keys]
        self._round = row_keys
        self._worker.send({"rows": rows, "with_costs": with_costs})

    def take_turn(self) -> None:
        self._worker.send({})
        self.settle()

    def settle(self) -> None:
        """Returns when the side is at rest."""
        while "outcome" in (event := self._next_event()):
            identity = list(self.row_keys.values())[event["row"]]
            self.run.add(identity, Outcome.received(event["outcome"]))
        self.waiting = None
        if "progress" in event:
            self.waiting = self._round.index(list(self.row_keys)[event["row"]]), event["progress"]

    def finish(self) -> None:
        self.run.note(planned=self.run.planned_found)
        self.run.write_summaries()

    def _next_event(self) -> dict[str, Any]:
        try:
            event: dict[str, Any] = self._worker.receive()  # the side keeps the time limits
        except WorkerFailure as failure:
            cause = failure.explained
            advice = "; install odearena's dependencies there" * ("ModuleNotFound" in cause)
            raise InputError(
                f"the {self.version.side}, {self.version}, cannot be measured: {cause}{advice} "
                f"(see {self._log})"
            ) from None
        return event


@contextmanager
def started(version: Version, request: dict[str, Any], out: Path) -> Iterator[Side]:
    folder, log = out / version.side, out / "logs" / f"{version.side}.log"
    # The side may be of a release that leaves secrets in its logs, so they are written apart.
    drafts = Path(tempfile.mkdtemp(prefix=".logs-", dir=version.scratch))
    own = {"logs": str(drafts), "first_core": int(version.side == "head")}
    argument = json.dumps(request | own | {"definition": DEFINITION})
    program = Program(version.python, SIDE_MODULE, argument, version.folder)
    try:
        with Worker(program, variables=version.variables, log=log) as worker:
            yield Side(version, worker, folder, log)
    finally:
        for draft in drafts.glob("*.log"):
            add_to_log(folder / "logs" / draft.name, draft.read_bytes())


def imported_lines(base: Side, head: Side) -> Iterator[str]:
    """For the packages that came from different places. run.json has all of them."""
    before, after = (side.run.about.get("imported", {}) for side in (base, head))
    brought = (base.version.provides | head.version.provides) - {"odearena"}  # the refs say that
    for name in sorted(before.keys() & after.keys()):
        old, new = before[name], after[name]
        if old["version"] != new["version"] or (name in brought and old != new):
            yield f"Imported {name}: base {_shown(old)}; head {_shown(new)}"


def sameness_warnings(base: Side, head: Side, *, installs: bool) -> Iterator[str]:
    """`installs`: the user meant the sides to differ in what is installed."""
    before, after = (side.run.about.get("imported", {}) for side in (base, head))
    same = {name for name in before.keys() & after.keys() if before[name] == after[name]}
    if installs and before and (before.keys() | after.keys()) - {"odearena"} <= same:
        yield "No backend imported anything that differs between the sides' environments."
    commits = [side.run.about["commit"] for side in (base, head)]
    unchanged = commits[0].get("id") == commits[1].get("id")
    alike = all(
        before[name]["version"] == after[name]["version"] for name in before.keys() & after.keys()
    )
    if base.version.root and unchanged and alike and not any(each.get("dirty") for each in commits):
        yield "Both sides are the same commit; name another with --base."


def _shown(origin: dict[str, str]) -> str:
    return f"{origin['version'] or 'no version'} from {origin['path']}"
