"""Gives a backend a tighter tolerance, where it is faster than a script's call but less accurate.

One tolerance means another error in each library. Without this, a backend that is ten times as fast
would be passed over for an error that a little more work would remove.
"""

from collections.abc import Iterator, Mapping

from odearena.measures.task import AnyTask
from odearena.report.evidence import Row, grouped, measured
from odearena.report.ranking import fastest_first, shown_error
from odearena.report.script_rivals import ScriptRivals

# A backend must be faster by this factor to have a chance once it takes more steps.
_HEAD_START = 1.3
# An error shrinks about as the tolerance does. This factor allows for the scatter in that.
_MARGIN = 2


def tighter_keys(rivals: ScriptRivals, tasks: Mapping[str, AnyTask]) -> Iterator[tuple[Row, str]]:
    """For each line of the answer, the passed-over row that is likeliest to change it.

    It comes with the key of the same backend's task at the tolerance that it should need.
    """
    yours = rivals.yours
    if yours is None or yours["status"] != "ok":
        return
    entered = {row["backend"] for row in rivals.accurate}
    tried = [
        sorted(rows, key=lambda row: row["tol"])
        for rows in grouped(rivals.others, "backend", "device", "dtype")
    ]
    hopeful = [
        tightest
        for tightest, *looser in tried
        if tightest["backend"] not in entered and _may_improve(tightest, looser)
    ]
    for within in rivals.scopes:
        to_beat = min(row["median_s"] for row in [yours, *within(rivals.accurate)])
        for row in fastest_first(within(hopeful)):
            key = _tighter_key(row, rivals.allowed_error(row), tasks)
            if key and _HEAD_START * row["median_s"] < to_beat:
                yield row, key
                break


def _may_improve(row: Row, looser: list[Row]) -> bool:
    if not measured([row]) or not (row["status"] == "ok" or row["loose"]):
        return False
    return all(_MARGIN * shown_error(row) < shown_error(earlier) for earlier in measured(looser))


def _tighter_key(row: Row, allowed: float, tasks: Mapping[str, AnyTask]) -> str:
    """The loosest task that should be accurate enough, or else the tightest that there is."""
    task = tasks[row["key"]]
    tighter = {
        other.cell.tol: key
        for key, other in tasks.items()
        if (other.cell.process, other.measure) == (task.cell.process, task.measure)
        and other.cell.tol < row["tol"]
    }
    needed = row["tol"] * allowed / shown_error(row) / _MARGIN
    enough = [tol for tol in tighter if tol <= needed]
    return tighter[max(enough, default=min(tighter))] if tighter else ""
