"""Chooses a further set of processes, for the verdicts that are still open."""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from odearena.measures.task import AnyTask, stages_of
from odearena.report.evidence import Row, gathered, having
from odearena.report.ranking import fastest_first, ratio, unresolved
from odearena.report.rivals import ONCE, Rivals, rivals_in
from odearena.report.script_rivals import ScriptRivals, script_rivals_in
from odearena.report.tables.comparison import ranked_together
from odearena.runner.tighter import tighter_keys
from odearena.stats.noise import FEWEST_PAIRS
from odearena.store.run import Run

_MOST_SETS = 8


class _Urgency(IntEnum):
    """What an unresolved pair is about, the most urgent first."""

    ANSWER = 0
    LONG_SHOT = 1  # an answer that needs many sets
    TABLE = 2
    UNPAIRED = 3  # rows that have not yet taken turns


class _OpenPair(NamedTuple):
    """Two rows of which the report cannot yet say which is faster, or by how much."""

    urgency: _Urgency
    sets: int  # in which they have taken turns so far
    rows: tuple[Row, Row]
    time: str  # the column that they are compared by

    @property
    def sets_left(self) -> int:
        """This is the number of further sets that should resolve the pair."""
        needed = ratio(*self.rows, self.time).sets_needed() if self.sets else FEWEST_PAIRS
        return (needed or 2 * _MOST_SETS) - self.sets

    @property
    def has_one_tolerance(self) -> bool:
        first, second = self.rows
        return bool(first["tol"] == second["tol"])

    @property
    def kind(self) -> tuple[object, ...]:
        """Pairs of one kind can share a set.

        Rows of two tolerances need their own stage. What is less urgent must not use up the time
        that an answer may need.
        """
        first, _ = self.rows
        setting = [first[name] for name in ("problem", "setup", "device", "dtype", "batch")]
        return *setting, self.has_one_tolerance, self.urgency


def next_set(run: Run, tasks: dict[str, AnyTask], seconds: float) -> dict[str, int]:
    """Returns the keys of the rows for a further set, each with its stage.

    The result is empty if no open verdict can be measured again within those seconds.
    """
    if seconds <= 0:
        return {}
    evidence = gathered([run])
    for rivals_of_script in script_rivals_in(evidence):
        if keys := _tighter_set(rivals_of_script, tasks, seconds):
            return dict.fromkeys(keys, 0)
    rows = {row["key"]: row for row in evidence.rows}
    first_keys: dict[str, str] = {}  # by the process
    for key, task in tasks.items():
        first_keys.setdefault(task.cell.process, key)
    pairs = [pair for rivals in rivals_in(evidence) for pair in _open_pairs(rivals)]
    pairs += [pair for rivals in script_rivals_in(evidence) for pair in _open_with_yours(rivals)]
    pairs = [pair for pair in pairs if _is_hopeful(pair)]
    # The nearest to a verdict goes first. A short budget that is shared evenly resolves nothing.
    pairs.sort(key=lambda pair: (pair.urgency, pair.sets_left))

    chosen: list[_OpenPair] = []
    for pair in pairs:
        if chosen and pair.kind != chosen[0].kind:
            continue
        keys = _keys([*chosen, pair], tasks, first_keys, rows)
        if _seconds_for([rows[key] for key in keys]) <= seconds:
            chosen.append(pair)

    keys = _keys(chosen, tasks, first_keys, rows)
    if chosen and not chosen[0].has_one_tolerance:
        # The compared rows share a stage, which follows the rows that only open their processes.
        compared = {row["key"] for pair in chosen for row in pair.rows}
        return {key: 1 if key in compared else 0 for key in keys}
    return dict(zip(keys, stages_of([tasks[key] for key in keys]), strict=True))


def _tighter_set(rivals: ScriptRivals, tasks: Mapping[str, AnyTask], seconds: float) -> list[str]:
    """Returns the keys of a script's own call and of tighter rows to take turns with it, if any."""
    if rivals.yours is None:
        return []
    chosen = {rivals.yours["key"]: rivals.yours}
    for row, key in tighter_keys(rivals, tasks):
        if _seconds_for([*(chosen | {key: row}).values()]) <= seconds:
            chosen[key] = row
    return list(chosen) if len(chosen) > 1 else []


def _open_pairs(rivals: Rivals) -> Iterator[_OpenPair]:
    """Yields the open pairs of the report's answers, and then those of its tables."""
    for field in (rivals.main, rivals.many, rivals.once, rivals.wide, rivals.training):
        yield from _open_among(field.entrants, field.time, is_answer=True)
    for rows in ranked_together(rivals.rows):
        yield from _open_among(having(rows, status="ok"), "median_s", is_answer=False)


def _open_with_yours(rivals: ScriptRivals) -> Iterator[_OpenPair]:
    """Yields a pair for each change of which a script's answer cannot yet say whether it pays."""
    yours = rivals.yours
    for row in rivals.leaders if yours and yours["status"] == "ok" else ():
        assert yours is not None
        gain = ratio(yours, row)
        if gain.log > 0 and not (gain.sets and gain.is_resolved):
            yield _OpenPair(_Urgency.ANSWER, gain.sets, (yours, row), "median_s")


def _open_among(rows: Sequence[Row], time: str, *, is_answer: bool) -> Iterator[_OpenPair]:
    """Yields the open pairs among rows that are ranked together by that time."""
    rows = fastest_first(rows, time)
    if len(rows) < 2:
        return
    fastest = rows[0]
    for two_rows in unresolved(rows, time):
        pair = _OpenPair(_Urgency.TABLE, ratio(*two_rows, time).sets, two_rows, time)
        if is_answer and two_rows[0] is fastest:
            is_long_shot = pair.sets + pair.sets_left > _MOST_SETS
            yield pair._replace(urgency=_Urgency.LONG_SHOT if is_long_shot else _Urgency.ANSWER)
        elif time != ONCE:
            yield pair
    # Rows may have taken no turns, as after an interruption. The verdict may then be clear, but its
    # interval is far too wide. An answer shows only the runner-up.
    for row in rows[1:2] if is_answer else rows[1:]:
        if not ratio(row, fastest, time).sets:
            yield _OpenPair(_Urgency.UNPAIRED, 0, (fastest, row), time)


def _is_hopeful(pair: _OpenPair) -> bool:
    """Tells whether further sets can be expected to resolve the pair."""
    if not pair.sets:  # rows that further sets have not brought together may not fit together
        tried = (sum(outcome.is_further for outcome in row["outcomes"]) for row in pair.rows)
        return min(tried) < FEWEST_PAIRS
    # Rows that are compared through a third gain processes, and may gain no sets.
    if min(row["processes"] for row in pair.rows) >= 2 * _MOST_SETS:
        return False
    needed = ratio(*pair.rows, pair.time).sets_needed()
    return pair.sets < FEWEST_PAIRS or (needed is not None and needed <= _MOST_SETS)


def _keys(
    pairs: list[_OpenPair],
    tasks: Mapping[str, AnyTask],
    first_keys: Mapping[str, str],
    rows: Mapping[str, Row],
) -> list[str]:
    """Returns the keys of the rows that these pairs need, in the plan's order.

    A fit from cold also needs its process's first row, which is the cold gradient.
    """
    keys = {row["key"] for pair in pairs for row in pair.rows}
    from_cold = (row["key"] for pair in pairs if pair.time == ONCE for row in pair.rows)
    opening = {first_keys[tasks[key].cell.process] for key in from_cold}
    keys |= {key for key in opening if key in rows and rows[key]["median_s"]}
    return [key for key in tasks if key in keys]


def _seconds_for(rows: list[Row]) -> float:
    """Estimates the time for a set of these rows.

    It goes by their latest processes, since a first one did more than the others will.
    """
    latest = [(row["backend"], row["outcomes"][-1].details) for row in rows]
    start_ups = {backend: details.get("start_up_s", 0) for backend, details in latest}
    measuring = sum(details.get("seconds", 0) for _, details in latest)
    return float(sum(start_ups.values()) + measuring)
