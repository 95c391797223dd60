"""Chooses a further set of processes, for the verdicts that are still open."""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from odearena.measures.task import AnyTask, stages_of
from odearena.report.evidence import Evidence, Row, having
from odearena.report.ranking import fastest_first, ratio, unresolved
from odearena.report.recommendation import TOTAL
from odearena.report.rivals import Rivals, rivals_in
from odearena.report.script_rivals import ScriptRivals, script_rivals_in
from odearena.report.tables.comparison import ranked_together
from odearena.stats.noise import FEWEST_PAIRS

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
    needs_first_calls: bool = False

    @property
    def sets_left(self) -> int:
        """This is the number of further sets that should resolve the pair."""
        needed = ratio(*self.rows, self.time).sets_needed() if self.sets else FEWEST_PAIRS
        return (needed or 2 * _MOST_SETS) - self.sets

    @property
    def share_a_stage(self) -> bool:
        first, second = self.rows
        return bool(first["is_script"] or first["accuracy"] == second["accuracy"])

    @property
    def kind(self) -> tuple[object, ...]:
        """Pairs of one kind can share a set.

        Rows of two tolerances need their own stage. What is less urgent must not use up the time
        that an answer may need. Where only warm times are wanted, problems can share a set.
        """
        first, _ = self.rows
        setting = [first[name] for name in ("setup", "device", "dtype", "batch")]
        if self.needs_first_calls or first["is_script"] or not self.share_a_stage:
            setting.append(first["problem"])
        return *setting, self.share_a_stage, self.needs_first_calls, self.urgency


class FurtherSet(NamedTuple):
    """`stages` has the keys of its rows, each with its stage."""

    stages: dict[str, int]
    is_warm_only: bool


def has_open_answer(evidence: Evidence) -> bool:
    """Tells whether further sets could still change an answer."""
    return bool(_hopeful_pairs(evidence, with_tables=False))


def next_set(
    evidence: Evidence, tasks: dict[str, AnyTask], seconds: float, *, with_tables: bool
) -> FurtherSet | None:
    """Returns the set to measure next, or None if no open verdict can be within those seconds."""
    rows = {row["key"]: row for row in evidence.rows}
    first_keys: dict[str, str] = {}  # by the process
    for key, task in tasks.items():
        first_keys.setdefault(task.cell.process, key)
    pairs = _hopeful_pairs(evidence, with_tables=with_tables)
    # The nearest to a verdict goes first. A short budget that is shared evenly resolves nothing.
    pairs.sort(key=lambda pair: (pair.urgency, pair.sets_left))

    chosen: list[_OpenPair] = []
    for pair in pairs:
        if chosen and pair.kind != chosen[0].kind:
            continue
        keys = _keys([*chosen, pair], tasks, first_keys, rows)
        if _seconds_for([rows[key] for key in keys]) <= seconds:
            chosen.append(pair)
    if not chosen:
        return None

    keys = _keys(chosen, tasks, first_keys, rows)
    is_warm_only = not chosen[0].needs_first_calls
    if not chosen[0].share_a_stage:
        # The compared rows share a stage, which follows the rows that only open their processes.
        compared = {row["key"] for pair in chosen for row in pair.rows}
        return FurtherSet({key: 1 if key in compared else 0 for key in keys}, is_warm_only)
    return FurtherSet(
        dict(zip(keys, stages_of([tasks[key] for key in keys]), strict=True)), is_warm_only
    )


def _hopeful_pairs(evidence: Evidence, *, with_tables: bool) -> list[_OpenPair]:
    pairs: list[_OpenPair] = []
    for rivals in rivals_in(evidence):
        pairs += _open_in_answer(rivals)
        if with_tables:
            pairs += _open_in_tables(rivals)
    for of_script in script_rivals_in(evidence):
        pairs += _open_with_yours(of_script)
    return [pair for pair in pairs if _is_hopeful(pair)]


def _open_in_answer(rivals: Rivals) -> Iterator[_OpenPair]:
    """Yields the open pairs that have the recommended backend in them."""
    recommendation = rivals.recommendation
    for pair in _open_among(recommendation.rows, TOTAL, is_answer=True):
        yield pair._replace(needs_first_calls=recommendation.rests_on_first_calls)


def _open_in_tables(rivals: Rivals) -> Iterator[_OpenPair]:
    yield from _open_among(rivals.main.rows, "median_s", is_answer=False)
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
        elif not is_answer:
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

    A first call needs its process's first row, which is the cold one.
    """
    keys = {row["key"] for pair in pairs for row in pair.rows}
    from_cold = (row["key"] for pair in pairs if pair.needs_first_calls for row in pair.rows)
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
