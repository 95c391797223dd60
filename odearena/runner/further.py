"""Chooses a further set of processes, for the verdicts that are still open."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from odearena.measures.task import Task, stages_of
from odearena.report.evidence import Row, gathered, having
from odearena.report.ranking import fastest_first, ratio, unresolved
from odearena.report.rivals import ONCE, Rivals, rivals_in
from odearena.report.tables.comparison import ranked_together
from odearena.stats.noise import FEWEST_PAIRS
from odearena.store.run import Run

_MOST_SETS = 8
# What a doubt is about, the most urgent first. A long shot is an answer that needs many sets.
_ANSWER, _LONG_SHOT, _TABLE, _UNPAIRED = range(4)


class _Doubt(NamedTuple):
    urgency: int
    sets: int  # so far
    rows: tuple[Row, Row]
    time: str

    @property
    def sets_left(self) -> int:
        """That should resolve it."""
        needed = ratio(*self.rows, self.time).sets_needed() if self.sets else FEWEST_PAIRS
        return (needed or 2 * _MOST_SETS) - self.sets

    @property
    def setting(self) -> tuple[object, ...]:
        """Doubts that share it can share a set. Rows of two tolerances need their own stage."""
        first, second = self.rows
        names = ("problem", "setup", "device", "dtype", "batch")
        return *(first[name] for name in names), first["tol"] == second["tol"]


def next_set(run: Run, tasks: dict[str, Task], seconds: float) -> dict[str, int]:
    """The keys of its rows, each with its stage. Empty if nothing is open that fits in time."""
    if seconds <= 0:
        return {}
    evidence = gathered([run])
    rows = {row["key"]: row for row in evidence.rows}
    firsts = {task.cell.process: key for key, task in reversed(tasks.items())}
    doubts = [
        each for rivals in rivals_in(evidence) for each in _doubts(rivals) if _is_hopeful(each)
    ]
    chosen: list[_Doubt] = []
    # The nearest to a verdict goes first. A short budget that is shared evenly resolves nothing.
    for doubt in sorted(doubts, key=lambda each: (each.urgency, each.sets_left)):
        # What is less urgent must not use up the time that an answer may need.
        is_alike = not chosen or (doubt.setting, doubt.urgency) == (
            chosen[0].setting,
            chosen[0].urgency,
        )
        if (
            is_alike
            and _cost([rows[key] for key in _keys([*chosen, doubt], tasks, firsts, rows)])
            <= seconds
        ):
            chosen.append(doubt)
    keys = _keys(chosen, tasks, firsts, rows)
    if chosen and not chosen[0].setting[-1]:
        compared = {row["key"] for doubt in chosen for row in doubt.rows}
        return {key: int(key in compared) for key in keys}
    return dict(zip(keys, stages_of([tasks[key] for key in keys]), strict=True))


def _doubts(rivals: Rivals) -> Iterator[_Doubt]:
    fields = [
        (field.entrants, field.time, _ANSWER)
        for field in (rivals.main, rivals.many, rivals.once, rivals.wide, rivals.training)
    ]
    fields += [
        (having(rows, status="ok"), "median_s", _TABLE) for rows in ranked_together(rivals.rows)
    ]
    for rows, time, urgency in fields:
        if len(rows := fastest_first(rows, time)) < 2:
            continue
        for pair in unresolved(rows, time):
            own = urgency if pair[0] is rows[0] else _TABLE
            if own == _ANSWER or time != ONCE:
                doubt = _Doubt(own, ratio(*pair, time).sets, pair, time)
                is_far = own == _ANSWER and doubt.sets + doubt.sets_left > _MOST_SETS
                yield doubt._replace(urgency=_LONG_SHOT) if is_far else doubt
        # As after an interruption. The verdict may be clear, but its interval is far too wide.
        for row in rows[1 : 2 if urgency == _ANSWER else None]:
            if not ratio(row, rows[0], time).sets:
                yield _Doubt(_UNPAIRED, 0, (rows[0], row), time)


def _is_hopeful(doubt: _Doubt) -> bool:
    if not doubt.sets:  # rows that further sets have not brought together may not fit together
        tried = (sum(each.is_further for each in row["outcomes"]) for row in doubt.rows)
        return min(tried) < FEWEST_PAIRS
    # Rows that are compared through a third gain processes, and may gain no sets.
    if min(row["processes"] for row in doubt.rows) >= 2 * _MOST_SETS:
        return False
    needed = ratio(*doubt.rows, doubt.time).sets_needed()
    return doubt.sets < FEWEST_PAIRS or (needed is not None and needed <= _MOST_SETS)


def _keys(
    doubts: list[_Doubt],
    tasks: Mapping[str, Task],
    firsts: Mapping[str, str],
    rows: Mapping[str, Row],
) -> list[str]:
    """A fit from cold begins with its process's first row, which is the cold gradient."""
    keys = {row["key"] for doubt in doubts for row in doubt.rows}
    from_cold = (row["key"] for doubt in doubts if doubt.time == ONCE for row in doubt.rows)
    opening = {firsts[tasks[key].cell.process] for key in from_cold}
    keys |= {key for key in opening if key in rows and rows[key]["median_s"]}
    return [key for key in tasks if key in keys]


def _cost(rows: list[Row]) -> float:
    """In seconds, as the rows' latest processes took. A first one did more than the others will."""
    latest = [(row["backend"], row["outcomes"][-1].details) for row in rows]
    starting = {backend: details.get("start_up_s", 0) for backend, details in latest}
    return float(sum(starting.values()) + sum(details.get("seconds", 0) for _, details in latest))
