"""Measures both sides in turns, and then again wherever a verdict is still open."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from odearena.execution.turns import in_turns
from odearena.gate.judge import MEMORY_ROUNDS, MOST_ROUNDS, Judge
from odearena.gate.rules import CHECKS, Rules
from odearena.gate.side import Side
from odearena.gate.verdict import RowVerdict
from odearena.store.measurement import RowKey

# A row that looks clearly slower gets up to this many rounds, whatever the budget.
_OWED_ROUNDS = 12


def inconclusive_checks(_: Judge, row: RowVerdict) -> list[str]:
    """The row's inconclusive checks that more rounds could settle, which are times and memory."""
    return [
        finding.check
        for finding in row.inconclusive
        if finding.interval or finding.check.endswith("memory")
    ]


def until_regressed(judge: Judge, row: RowVerdict) -> list[str]:
    """Gives the row's inconclusive checks, or none once the row has regressed."""
    return [] if row.verdict == "regressed" else inconclusive_checks(judge, row)


class Goal(NamedTuple):
    """What a comparison is to find out."""

    # It names the checks of a row that need another round.
    open_checks: Callable[[Judge, RowVerdict], list[str]] = until_regressed
    rows: Collection[RowKey] | None = None  # the rows to measure, or None for all
    is_head_alone: bool = False  # whether the base measures nothing


class _OpenRow(NamedTuple):
    """A row that needs another round, and how urgently it does."""

    row_key: RowKey
    is_owed: bool  # whether it gets the round whatever the budget
    excess: float  # the logarithm of its worst time's ratio over that time's threshold
    chance: float  # the chance that one of its times is beyond its threshold
    needs_costs: bool  # whether the round must measure memory too


@dataclass
class _RowGroup:
    """Rows that a side measures in one process, and how long their latest round took."""

    rows: list[RowKey] = field(default_factory=list)
    rounds: int = 0
    start_up_s: float = 0.0
    seconds: dict[RowKey, float] = field(default_factory=dict)

    def cost(self, open_rows: Sequence[_OpenRow]) -> float:
        """The seconds that a round of those rows should take."""
        return self.start_up_s + sum(self.seconds.get(row.row_key, 0) for row in open_rows)


class Rounds:
    """Decides which rows to measure next. A round is one fresh process on each side."""

    def __init__(
        self,
        base: Side,
        head: Side,
        rules: Rules,
        core_file: Path,
        tell: Callable[[str], None],
        goal: Goal,
    ) -> None:
        self._base = base
        self._head = head
        self._rules = rules
        self._core_file = core_file
        self._tell = tell
        self._goal = goal
        groups: dict[tuple[object, ...], _RowGroup] = {}
        for row_key in base.row_keys | head.row_keys:
            if goal.rows is None or row_key in goal.rows:
                groups.setdefault(row_key.process, _RowGroup()).rows.append(row_key)
        self._groups = list(groups.values())

    def measure(self, budget: float, check_sides: Callable[[], None] = lambda: None) -> int:
        """Measures every row once, and the open ones again within `budget` seconds in all.

        `check_sides` is called after the first round of each group of rows, and may raise.
        The result is the number of rows that are still open.
        """
        deadline = time.monotonic() + budget
        for group in self._groups:
            self._round(group, group.rows, with_costs=True)
            check_sides()
        while chosen := self._most_urgent(deadline - time.monotonic()):
            group, open_rows = chosen
            with_costs = any(row.needs_costs for row in open_rows)
            self._round(group, [row.row_key for row in open_rows], with_costs=with_costs)
        return sum(len(open_rows) for _, open_rows in self._open_rows())

    def _most_urgent(self, seconds_left: float) -> tuple[_RowGroup, list[_OpenRow]] | None:
        """The group and the rows for the next round, or None if no round is owed or affordable."""
        candidates = []
        for group, open_rows in self._open_rows():
            if affordable := _affordable(group, open_rows, seconds_left):
                candidates.append((group, affordable))
        return max(candidates, key=lambda candidate: _urgency(*candidate), default=None)

    def _open_rows(self) -> Iterator[tuple[_RowGroup, list[_OpenRow]]]:
        judge = Judge(self._base.run, self._head.run, self._rules)
        for group in self._groups:
            open_rows = []
            for row in map(judge.row, group.rows):
                if max(row.processes) >= MOST_ROUNDS:
                    continue
                if checks := self._goal.open_checks(judge, row):
                    open_rows.append(_open_row(judge, row, checks))
            yield group, open_rows

    def _round(self, group: _RowGroup, rows: list[RowKey], *, with_costs: bool) -> None:
        """The two processes start together, and after that only one of them runs at a time."""
        group.rounds += 1
        measures = ", ".join(dict.fromkeys(row.measure for row in rows))
        self._tell(f"{rows[0].problem} {rows[0].backend}: round {group.rounds} ({measures})")
        sides = (self._base, self._head)
        began = time.monotonic()
        for side in sides:
            side.begin(rows, with_costs=with_costs)
        for side in sides:
            side.settle()
        group.start_up_s = time.monotonic() - began

        group.seconds |= dict.fromkeys(rows, 0.0)
        for side in in_turns(sides, self._core_file):
            assert side.waiting
            place, progress = side.waiting
            turn_began = time.monotonic()
            side.take_turn()
            # A row's last turn measures its costs, which later rounds leave out.
            measured_costs = with_costs and progress >= 1
            if not measured_costs:
                group.seconds[rows[place]] += time.monotonic() - turn_began


def _affordable(group: _RowGroup, open_rows: list[_OpenRow], seconds: float) -> list[_OpenRow]:
    """The rows that are owed a round, and as many of the others as fit into the time."""
    kept = list(open_rows)
    optional = [row for row in open_rows if not row.is_owed]
    # The first to be dropped is the dearest of those that look no worse than their threshold.
    optional.sort(key=lambda row: (row.excess <= 0, group.cost([row])))
    while optional and group.cost(kept) > seconds:
        kept.remove(optional.pop())
    return kept


def _urgency(group: _RowGroup, open_rows: list[_OpenRow]) -> tuple[float, float]:
    """A key that is largest for the group whose row looks furthest beyond its threshold.

    If no row looks beyond it, it is largest where a second is likeliest to turn up a slowdown.
    """
    worst_excess = max(0, *(row.excess for row in open_rows))
    chances = sum(row.chance for row in open_rows)
    return worst_excess, chances / max(group.cost(open_rows), 1e-3)


def _open_row(judge: Judge, row: RowVerdict, check_names: list[str]) -> _OpenRow:
    checks = [CHECKS[name] for name in check_names]
    rounds_done = min(row.processes)
    needs_costs = any(check.group == "memory" for check in checks)
    is_owed = needs_costs and rounds_done < 2 * MEMORY_ROUNDS
    worst_excess = math.inf if needs_costs else -math.inf
    largest_chance = 0.0
    for check in checks:
        if check.group != "time":
            continue
        estimate = judge.estimate(check, row.row_key)
        excess = estimate.mean - math.log(judge.time_limit(check, row.row_key))
        tail = replace(estimate, mean=excess).p_value
        worst_excess = max(worst_excess, excess)
        largest_chance = max(largest_chance, tail if excess < 0 else 1 - tail)

        # A time looks clearly slower if the owed rounds would prove the slowdown, should it hold.
        so_far = judge.estimate(check, row.row_key, wary=False)
        is_clear = so_far.projected(rounds_done, _OWED_ROUNDS).p_value < judge.risk
        # One round is too few to call a slowdown beyond the threshold unclear.
        if excess > 0 and rounds_done < _OWED_ROUNDS and (is_clear or rounds_done == 1):
            is_owed = True
    return _OpenRow(row.row_key, is_owed, worst_excess, largest_chance, needs_costs)
