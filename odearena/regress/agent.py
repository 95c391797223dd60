"""The driver's end of a side's process. odearena/cli/side.py is the other, and has the protocol."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from odearena.errors import InputError
from odearena.regress.environment import AGENT
from odearena.regress.version import Version
from odearena.results.measurement import Outcome, Question
from odearena.results.store import Run
from odearena.workers.child import Child
from odearena.workers.log import last_line


class Agent:
    run: Run

    def __init__(self, version: Version, child: Child, folder: Path, log: Path) -> None:
        self.version, self._child, self._folder, self._log = version, child, folder, log
        self.questions: dict[Question, dict[str, Any]] = {}  # with each one's identity
        self.refused: dict[int, str] = {}  # by the place of the problem or backend in the request
        self.unsolved: list[str] = []
        self.waiting: tuple[Question, float] | None = None  # and its progress; None when idle

    def await_plan(self, pairing: str) -> None:
        plan = self._next_event()
        if "error" in plan:
            raise InputError(plan["error"])
        for identity in plan["rows"]:
            self.questions[Question(*(identity[name] for name in Question._fields))] = identity
        self.refused, self.unsolved = dict(plan["refused"]), plan["unsolved"]
        facts = {"id": pairing, "side": self.version.side, "version": str(self.version)}
        # None stands until the rounds are over, so that an interrupted gate cannot be compared.
        about = plan["about"] | {"regress": facts, "planned": None}
        self.run = Run.create(self._folder, about, overwrite=False)
        (self._folder / "logs").mkdir(exist_ok=True)  # an older side counts on it

    def begin(self, questions: Sequence[Question], *, with_costs: bool) -> None:
        """Starts a fresh process for those of the rows that this side has."""
        rows = [k for k, question in enumerate(self.questions) if question in questions]
        self._child.tell(json.dumps({"rows": rows, "with_costs": with_costs}))

    def take_turn(self) -> None:
        self._child.tell("{}")
        self.settle()

    def settle(self) -> None:
        """Returns when the side is at rest."""
        while "outcome" in (event := self._next_event()):
            identity = list(self.questions.values())[event["row"]]
            self.run.add(identity, Outcome.received(event["outcome"]))
        waits = "progress" in event
        self.waiting = (list(self.questions)[event["row"]], event["progress"]) if waits else None

    def finish(self) -> None:
        self.run.note(planned=sum(len(each.outcomes) for each in self.run.measurements.values()))
        self.run.write_summaries()

    def _next_event(self) -> dict[str, Any]:
        if (event := self._child.next_event(math.inf)) is None:  # the side keeps the time limits
            ending, cause = self._child.ending(), last_line(self._log)
            advice = "; install odearena's dependencies there" * ("ModuleNotFound" in cause)
            raise InputError(
                f"the {self.version.side}, {self.version}, cannot be measured: its process "
                f"{ending}: {cause}{advice} (see {self._log})"
            )
        return event


@contextmanager
def started(version: Version, request: dict[str, Any], out: Path) -> Iterator[Agent]:
    folder, log = out / version.side, out / "logs" / f"{version.side}.log"
    argument = json.dumps(request | {"logs": str(folder.resolve() / "logs")})
    where: dict[str, Any] = {"python": version.python, "folder": version.folder}
    with Child(AGENT, argument, version.variables, log, **where) as child:
        try:
            yield Agent(version, child, folder, log)
        finally:
            child.ask_to_end(patience=3)
