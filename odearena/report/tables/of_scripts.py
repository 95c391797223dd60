"""The table of a script, in which every row is set against the script's own call."""

import math

from odearena.report.document import Table
from odearena.report.evidence import Row
from odearena.report.ranking import ratio
from odearena.report.script_rivals import ScriptRivals
from odearena.report.tables import cells as text
from odearena.store.columns import ERROR_OF, YOURS

SCRIPT_LEGEND = (
    "In a script's table, yours is the script's own call with its own settings. The warm time is "
    "the median of n rounds on the cores that each worker had. The next column is that time over "
    "yours, with its 95% interval, from turns that the rows took on the machine. Errors are "
    "relative, and an error of < floor is smaller than the reference's own."
)
_MOST_IN_BRIEF = 3
_OPTIONAL = ("× yours", "by the start", "disagreement", "work")


def script_table(rivals: ScriptRivals) -> Table:
    first = rivals.rows[0]
    others = sorted(
        rivals.others,
        key=lambda row: (row["status"] != "ok", row["median_s"] or row["rough_s"] or math.inf),
    )
    rows = [rivals.yours, *others] if rivals.yours else others
    notes = text.reasons(rows, rows)
    if sampled := max(row["scored_members"] or 0 for row in rows):
        notes.insert(
            0,
            f"The times are of all {first['experiments']:,} members. The errors are of {sampled} "
            "of them, solved among the others.",
        )
    cells = [_cells(row, rivals) for row in rows]
    title = ", ".join(filter(None, [rivals.measure, first["variant"]]))
    return Table(cells, text.WORDS, _OPTIONAL, title, notes)


def brief_script_table(rivals: ScriptRivals) -> Table | None:
    """The script's own call, and the leaders among those that could take its place."""
    leaders = {row["key"] for row in [*rivals.accurate[:_MOST_IN_BRIEF], *rivals.leaders]}
    rows = [row for row in rivals.accurate if row["key"] in leaders]
    if not rows:
        return None
    yours = rivals.yours
    columns = ("backend", "rtol", ERROR_OF[rivals.measure].replace("_", " "), "warm", "first call")
    lines = []
    for row in [*rows, yours] if yours else rows:
        cells = _cells(row, rivals)
        line = {name: cells[name] for name in columns}
        if yours and yours["median_s"]:
            line["speed-up"] = text.with_interval(ratio(yours, row))
        lines.append(line)
    return Table(lines, text.WORDS, _OPTIONAL)


def _cells(row: Row, rivals: ScriptRivals) -> dict[str, str]:
    yours = rivals.yours
    is_compared = yours and yours["median_s"] and row["median_s"]
    has_no_tolerance = rivals.about["has_fixed_steps"] and row["backend"].startswith(YOURS)
    return {
        "backend": row["backend"],
        "status": row["status"],
        "warm": text.warm(row),
        "n": text.count(row["rounds"]),
        "× yours": text.with_interval(ratio(row, yours)) if yours and is_compared else "",
        "first call": text.seconds(row["first_call_s"]) if row["cold"] else "",
        ERROR_OF[row["measure"]].replace("_", " "): text.main_error(row),
        "by the start": text.error(row["start_gradient_error"]),
        "disagreement": text.error(row["disagreement"]),
        "rtol": "fixed" if has_no_tolerance else text.tolerance(row),
        "dtype": row["dtype"],
        "work": text.work(row),
    }
