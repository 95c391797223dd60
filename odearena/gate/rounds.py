"""Measures both sides in turns, and then again where a verdict is still in doubt."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from odearena.execution.turns import in_turns
from odearena.gate.judge import MOST_ROUNDS, Judge
from odearena.gate.rules import CHECKS, Rules
from odearena.gate.side import Side
from odearena.gate.verdict import Finding, RowVerdict
from odearena.store.measurement import RowKey

# A row that seems this much slower gets this many rounds, whatever the budget.
_ALARMING, _OWED_ROUNDS = 1.5, 4


@dataclass
class _Process:
    rows: list[RowKey] = field(default_factory=list)
    rounds: int = 0
    spent: float = 0.0
    start_up: float = 0.0
    seconds: dict[RowKey, float] = field(default_factory=dict)  # of each row's latest round

    def cost(self, rows: Sequence[RowKey]) -> float:
        return self.start_up + sum(self.seconds.get(row, 0) for row in rows)


class Rounds:
    def __init__(
        self, base: Side, head: Side, rules: Rules, core_file: Path, tell: Callable[[str], None]
    ) -> None:
        self._core_file = core_file
        self._sides, self._rules, self._tell = (base, head), rules, tell
        self._processes: dict[tuple[object, ...], _Process] = {}
        for row_key in base.row_keys | head.row_keys:
            self._processes.setdefault(row_key.process, _Process()).rows.append(row_key)

    def measure(self, budget: float) -> int:
        """Every row is measured once, whatever the budget. Gives how many it left in doubt."""
        deadline = time.monotonic() + budget
        for process in self._processes.values():
            self._round(process, process.rows, with_costs=True)
        while chosen := self._most_in_doubt(deadline - time.monotonic()):
            process, rows = chosen
            costs = any(_needs_costs(row) for row in rows)
            self._round(process, [row.row_key for row in rows], with_costs=costs)
        judged = Judge(self._sides[0].run, self._sides[1].run, self._rules).judgement()
        return sum(map(_in_doubt, judged.rows))

    def _most_in_doubt(self, left: float) -> tuple[_Process, list[RowVerdict]] | None:
        """Rows that look worse come first. Among equals, each process gets the same time."""
        judge = Judge(self._sides[0].run, self._sides[1].run, self._rules)
        candidates = []
        for process in self._processes.values():
            rows = [row for row in map(judge.row, process.rows) if _in_doubt(row)]
            optional = [row for row in rows if not self._is_owed(row)]
            optional.sort(key=lambda row: process.cost([row.row_key]))
            while optional and process.cost([row.row_key for row in rows]) > left:
                rows.remove(optional.pop())
            if rows:
                weight = 8 if any(map(self._looks_worse, rows)) else 1
                after = process.spent + process.cost([row.row_key for row in rows])
                candidates.append((after / weight, process, rows))
        return min(candidates, key=lambda each: each[0])[1:] if candidates else None

    def _looks_worse(self, row: RowVerdict, at_least: float = 1.0) -> bool:
        return _needs_costs(row) or any(
            (each.ratio or 0) > max(at_least, self._rules.limit(CHECKS[each.check], row.row_key))
            for each in _open_times(row)
        )

    def _is_owed(self, row: RowVerdict) -> bool:
        return min(row.processes) < _OWED_ROUNDS and self._looks_worse(row, _ALARMING)

    def _round(self, process: _Process, rows: list[RowKey], *, with_costs: bool) -> None:
        """A fresh process on each side. They start together, and then only one runs at a time."""
        process.rounds += 1
        measures = ", ".join(dict.fromkeys(row.measure for row in rows))
        self._tell(f"{rows[0].problem} {rows[0].backend}: round {process.rounds} ({measures})")
        began = time.monotonic()
        sides = self._sides
        for side in sides:
            side.begin(rows, with_costs=with_costs)
        for side in sides:
            side.settle()
        process.start_up = time.monotonic() - began
        process.seconds |= dict.fromkeys(rows, 0.0)
        for side in in_turns(sides, self._core_file):
            assert side.waiting
            row, turn_began = rows[side.waiting[0]], time.monotonic()
            side.take_turn()
            process.seconds[row] += time.monotonic() - turn_began
        process.spent += time.monotonic() - began


def _open_times(row: RowVerdict) -> list[Finding]:
    return [each for each in row.doubts if each.interval]


def _needs_costs(row: RowVerdict) -> bool:
    return any(each.check.endswith("memory") for each in row.doubts)


def _in_doubt(row: RowVerdict) -> bool:
    settled = row.verdict == "regressed" or max(row.processes) >= MOST_ROUNDS
    return not settled and (_needs_costs(row) or bool(_open_times(row)))
