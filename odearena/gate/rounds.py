"""Measures both sides in turns, and then again where a verdict is still in doubt."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from odearena.execution.turns import in_turns
from odearena.gate.judge import MEMORY_ROUNDS, MOST_ROUNDS, Judge
from odearena.gate.rules import CHECKS, Rules
from odearena.gate.side import Side
from odearena.gate.verdict import RowVerdict
from odearena.store.measurement import RowKey

_OWED_ROUNDS = 12  # at most, to a row that looks clearly slower, whatever the budget


def doubtful(_: Judge, row: RowVerdict) -> list[str]:
    """The checks that more rounds could settle."""
    return [each.check for each in row.doubts if each.interval or each.check.endswith("memory")]


def undecided(judge: Judge, row: RowVerdict) -> list[str]:
    """The same, until one has regressed."""
    return [] if row.verdict == "regressed" else doubtful(judge, row)


class Goal(NamedTuple):
    """What a comparison is to find out."""

    open_checks: Callable[[Judge, RowVerdict], list[str]] = undecided
    rows: Collection[RowKey] | None = None  # None for all
    is_head_alone: bool = False


class _Doubt(NamedTuple):
    row_key: RowKey
    is_owed: bool  # a round, whatever the budget
    excess: float  # the log of its worst time over that time's threshold
    chance: float  # that a time is beyond its threshold
    needs_costs: bool


@dataclass
class _Process:
    rows: list[RowKey] = field(default_factory=list)
    rounds: int = 0
    start_up: float = 0.0
    seconds: dict[RowKey, float] = field(default_factory=dict)  # of each row's latest round

    def cost(self, rows: Sequence[RowKey]) -> float:
        return self.start_up + sum(self.seconds.get(row, 0) for row in rows)


class Rounds:
    def __init__(
        self,
        base: Side,
        head: Side,
        rules: Rules,
        core_file: Path,
        tell: Callable[[str], None],
        goal: Goal,
    ) -> None:
        self._core_file, self._goal = core_file, goal
        self._sides, self._rules, self._tell = (base, head), rules, tell
        self._processes: dict[tuple[object, ...], _Process] = {}
        for row_key in base.row_keys | head.row_keys:
            if goal.rows is None or row_key in goal.rows:
                self._processes.setdefault(row_key.process, _Process()).rows.append(row_key)

    def measure(self, budget: float, check: Callable[[], None] = lambda: None) -> int:
        """Every row is measured once, whatever the budget. Gives how many it left in doubt.

        `check` is called after the first round of each process, and may raise.
        """
        deadline = time.monotonic() + budget
        for process in self._processes.values():
            self._round(process, process.rows, with_costs=True)
            check()
        while chosen := self._most_in_doubt(deadline - time.monotonic()):
            process, doubts = chosen
            costs = any(each.needs_costs for each in doubts)
            self._round(process, [each.row_key for each in doubts], with_costs=costs)
        return sum(len(doubts) for _, doubts in self._doubts())

    def _most_in_doubt(self, left: float) -> tuple[_Process, list[_Doubt]] | None:
        """First the row that looks worst, if any looks worse than its threshold.

        Then the process in which a second is likeliest to turn up a slowdown.
        """
        candidates = []
        for process, doubts in self._doubts():
            optional = [each for each in doubts if not each.is_owed]
            optional.sort(key=lambda each: (each.excess <= 0, process.cost([each.row_key])))
            while optional and process.cost([each.row_key for each in doubts]) > left:
                doubts.remove(optional.pop())
            if doubts:
                worst = max(0, *(each.excess for each in doubts))
                cost = process.cost([each.row_key for each in doubts])
                urgency = worst, sum(each.chance for each in doubts) / max(cost, 1e-3)
                candidates.append((urgency, process, doubts))
        return max(candidates, key=lambda each: each[0])[1:] if candidates else None

    def _doubts(self) -> list[tuple[_Process, list[_Doubt]]]:
        judge = Judge(self._sides[0].run, self._sides[1].run, self._rules)
        found = []
        for process in self._processes.values():
            rows = [row for row in map(judge.row, process.rows) if max(row.processes) < MOST_ROUNDS]
            checks = [(row, self._goal.open_checks(judge, row)) for row in rows]
            found.append((process, [_doubt(judge, row, names) for row, names in checks if names]))
        return found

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
            # The last turn measures the costs, which later rounds leave out.
            recurs = not with_costs or side.waiting[1] < 1
            side.take_turn()
            process.seconds[row] += (time.monotonic() - turn_began) * recurs


def _doubt(judge: Judge, row: RowVerdict, names: list[str]) -> _Doubt:
    """A time looks clearly slower if the rounds that it is owed would prove it, should it hold."""
    checks = [CHECKS[name] for name in names]
    needs_costs = any(check.group == "memory" for check in checks)
    done = min(row.processes)
    excess, chance = math.inf if needs_costs else -math.inf, 0.0
    is_owed = needs_costs and done < 2 * MEMORY_ROUNDS
    for check in (each for each in checks if each.group == "time"):
        estimate = judge.estimate(check, row.row_key)
        over = estimate.mean - math.log(judge.limit(check, row.row_key))
        further = replace(estimate, mean=over).p_value
        excess, chance = max(excess, over), max(chance, further if over < 0 else 1 - further)
        so_far = judge.estimate(check, row.row_key, wary=False)
        is_clear = so_far.projected(done, _OWED_ROUNDS).p_value < judge.risk
        # One round is too few to call a slowdown beyond the threshold unclear.
        is_owed |= over > 0 and done < _OWED_ROUNDS and (is_clear or done == 1)
    return _Doubt(row.row_key, is_owed, excess, chance, needs_costs)
