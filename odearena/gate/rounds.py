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
    is_about_warm: bool  # whether its warm time is among what is open


@dataclass
class _RowGroup:
    """Rows that a side measures in one process, and how long their latest round took.

    A cold group has one problem's rows, and times their first calls too. Any other has a backend's
    rows on all problems, and uses the code that its earlier rounds have compiled.
    """

    is_cold: bool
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
        cold: dict[tuple[object, ...], _RowGroup] = {}
        warm: dict[tuple[object, ...], _RowGroup] = {}
        self._can_reuse = base.can_reuse and head.can_reuse
        identities = base.row_keys | head.row_keys
        for row_key in identities:
            if goal.rows is None or row_key in goal.rows:
                _, *backend_and_setting = row_key.process
                cold.setdefault(row_key.process, _RowGroup(is_cold=True)).rows.append(row_key)
                identity = identities[row_key]
                shared = (*backend_and_setting, identity.get("threads"), identity.get("is_script"))
                warm.setdefault(shared, _RowGroup(is_cold=False)).rows.append(row_key)
        self._cold_groups = list(cold.values())
        self._warm_groups = list(warm.values()) if self._can_reuse else []

    def measure(self, budget: float, check_sides: Callable[[], None] = lambda: None) -> int:
        """Measures every row once, and the open ones again within `budget` seconds in all.

        `check_sides` is called after the first round of each group of rows, and may raise.
        The result is the number of rows that are still open.
        """
        deadline = time.monotonic() + budget
        for group in self._cold_groups:
            self._round(group, group.rows, with_costs=True)
            check_sides()
            for warm in self._warm_groups:  # whose first round takes no longer than these did
                if group.rows[0] in warm.rows:
                    warm.start_up_s = group.start_up_s
                    warm.seconds |= group.seconds
        while chosen := self._most_urgent(deadline - time.monotonic()):
            group, open_rows = chosen
            with_costs = any(row.needs_costs for row in open_rows)
            self._round(group, [row.row_key for row in open_rows], with_costs=with_costs)
        return len({row.row_key for _, open_rows in self._open_rows() for row in open_rows})

    def _most_urgent(self, seconds_left: float) -> tuple[_RowGroup, list[_OpenRow]] | None:
        """The group and the rows for the next round, or None if no round is owed or affordable."""
        candidates = []
        for group, open_rows in self._open_rows():
            if affordable := _affordable(group, open_rows, seconds_left):
                candidates.append((group, affordable))
        return max(candidates, key=lambda candidate: _urgency(*candidate), default=None)

    def _open_rows(self) -> Iterator[tuple[_RowGroup, list[_OpenRow]]]:
        judge = Judge(self._base.run, self._head.run, self._rules)
        verdicts = {key: judge.row(key) for group in self._cold_groups for key in group.rows}
        for group in [*self._cold_groups, *self._warm_groups]:
            open_rows = []
            for row in map(verdicts.__getitem__, group.rows):
                if max(row.processes) >= MOST_ROUNDS:
                    continue
                checks = self._goal.open_checks(judge, row)
                if self._can_reuse:
                    checks = [name for name in checks if (name != "warm") == group.is_cold]
                if checks:
                    open_rows.append(_open_row(judge, row, checks))
            yield group, open_rows

    def _round(self, group: _RowGroup, rows: list[RowKey], *, with_costs: bool) -> None:
        """The two processes start together. After that, only one runs while anything is timed."""
        group.rounds += 1
        self._tell(_about_round(group, rows))
        sides = (self._base, self._head)
        began = time.monotonic()
        for side in sides:
            side.begin(rows, with_costs=with_costs, is_cold=group.is_cold)
        for side in sides:
            side.settle()
        group.start_up_s = time.monotonic() - began

        group.seconds |= dict.fromkeys(rows, 0.0)
        for side in in_turns(sides, self._core_file):
            assert side.waiting
            place, progress = side.waiting
            at_work = [side]
            if not group.is_cold and progress < 0:  # both build at once
                at_work = [each for each in sides if each.waiting == side.waiting]
            turn_began = time.monotonic()
            for each in at_work:
                each.begin_turn()
            for each in at_work:
                each.settle()
            # A row's last turn measures its costs, which later rounds leave out.
            measured_costs = with_costs and progress >= 1
            if not measured_costs:
                group.seconds[rows[place]] += time.monotonic() - turn_began


def _about_round(group: _RowGroup, rows: list[RowKey]) -> str:
    problems = ", ".join(dict.fromkeys(row.problem for row in rows))
    measures = ", ".join(dict.fromkeys(row.measure for row in rows))
    kind = "round" if group.is_cold else "warm round"
    return f"{problems} {rows[0].backend}: {kind} {group.rounds} ({measures})"


def _affordable(group: _RowGroup, open_rows: list[_OpenRow], seconds: float) -> list[_OpenRow]:
    """The rows that are owed a round, and as many of the others as fit into the time."""
    kept = list(open_rows)
    optional = [row for row in open_rows if not row.is_owed]
    # The first to be dropped is the dearest of those that look no worse than their threshold.
    optional.sort(key=lambda row: (row.excess <= 0, group.cost([row])))
    while optional and group.cost(kept) > seconds:
        kept.remove(optional.pop())
    return kept


def _urgency(group: _RowGroup, open_rows: list[_OpenRow]) -> tuple[float, bool, float]:
    """A key that is largest for the group whose row looks furthest beyond its threshold.

    If no row looks beyond it, warm times go before first calls. Among them, it is largest where a
    second is likeliest to turn up a slowdown.
    """
    worst_excess = max(0, *(row.excess for row in open_rows))
    is_about_warm = any(row.is_about_warm for row in open_rows)
    chances = sum(row.chance for row in open_rows)
    return worst_excess, is_about_warm, chances / max(group.cost(open_rows), 1e-3)


def _open_row(judge: Judge, row: RowVerdict, check_names: list[str]) -> _OpenRow:
    checks = [CHECKS[name] for name in check_names]
    of_memory = [check for check in checks if check.group == "memory"]
    needs_costs = bool(of_memory)
    is_owed = any(judge.rounds_of(check, row.row_key) < 2 * MEMORY_ROUNDS for check in of_memory)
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
        rounds_done = judge.rounds_of(check, row.row_key)
        so_far = judge.estimate(check, row.row_key, wary=False)
        is_clear = so_far.projected(rounds_done, _OWED_ROUNDS).p_value < judge.risk
        # One round is too few to call a slowdown beyond the threshold unclear.
        if excess > 0 and rounds_done < _OWED_ROUNDS and (is_clear or rounds_done == 1):
            is_owed = True
    is_about_warm = "warm" in check_names
    return _OpenRow(row.row_key, is_owed, worst_excess, largest_chance, needs_costs, is_about_warm)
