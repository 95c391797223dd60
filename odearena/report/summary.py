"""Counts how many problems of a collection each backend solved, and how fast.

The times are shown as a performance profile (Dolan and Moré, 2002).
"""

from collections import Counter

from odearena.report.document import Summary, Table
from odearena.report.evidence import Evidence, Row, distinct, grouped, having
from odearena.report.ranking import with_ratios
from odearena.stats.ratios import EQUAL_WITHIN

_USUAL_TOL = 1e-6
_FACTORS = {"fastest": 1 + EQUAL_WITHIN, "within 2×": 2.0, "within 10×": 10.0}
_OTHERS = ("dropped", "inaccurate", "failed", "timeout", "unsupported", "unavailable", "unscored")


def summary(evidence: Evidence) -> Summary | None:
    """Summarises the setting with the most problems, and prefers the gradient among equals."""
    collections = [run.about["collection"] for run in evidence.runs if run.about.get("collection")]
    solvers = having(evidence.rows, kind="solver", is_baseline=False)
    if not collections or not solvers:
        return None
    rows = max(
        grouped(solvers, "setup", "measure", "dtype", "accuracy", "batch", "search"), key=_worth
    )
    first = rows[0]
    count = len(distinct(rows, "problem"))
    ratios: dict[str, list[float]] = {name: [] for name in distinct(rows, "backend")}
    for own in grouped(having(rows, status="ok"), "problem"):
        for row in with_ratios(own):
            ratios[row["backend"]].append(max(row["versus"].values[0], 1.0))
    ratios = dict(
        sorted(ratios.items(), key=lambda each: (-len(each[1]), -sum(1 / x for x in each[1])))
    )
    notes = [
        "A backend has solved a problem if its row is ok. The next three columns count the "
        f"problems on which it was within {EQUAL_WITHIN:.0%}, 2× and 10× of the shortest warm "
        "time. Compiling is left out here, so the fastest may not be the one that is recommended."
    ]
    if having(rows, status="dropped"):
        notes.append("A dropped backend was not timed or scored, so it does not count as solving.")
    unread = {name: cause for each in collections for name, cause in each["unread"].items()}
    notes += [
        f"{name} could not be read, and is not counted: {why}" for name, why in unread.items()
    ]
    title = f"The {first['measure']} over {count} problem{'s' * (count > 1)}, {first['dtype']}"
    table = Table(
        [_row(having(rows, backend=name), own, count) for name, own in ratios.items()],
        left=["backend"],
        optional=(*_OTHERS, "not run"),
        title=f"{title}, {first['accuracy']}{first['on_setup']}",
        notes=notes,
    )
    return Summary(table, ratios, count)


def _worth(rows: list[Row]) -> tuple[int, bool, bool]:
    first = rows[0]
    return (
        len(distinct(rows, "problem")),
        first["measure"] == "gradient",
        first["is_tuned"] or first["tol"] == _USUAL_TOL,
    )


def _row(rows: list[Row], ratios: list[float], count: int) -> dict[str, str]:
    statuses = Counter(row["status"] for row in rows)
    return {
        "backend": rows[0]["backend"],
        "solved correctly": f"{len(ratios)} of {count}",
        **{name: str(sum(x <= factor for x in ratios)) for name, factor in _FACTORS.items()},
        **{status: str(statuses[status] or "") for status in _OTHERS},
        "not run": str(count - len(rows) or ""),
    }
