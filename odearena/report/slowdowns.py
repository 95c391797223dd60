"""How each library did on one problem: its slowdown, or a word for why it has none."""

from odearena.report.document import GridCell, Tone
from odearena.report.evidence import Row, distinct, grouped, having, silently_wrong
from odearena.report.recommendation import TOTAL
from odearena.report.rivals import Rivals
from odearena.report.tables.cells import over_the_fastest, times

_NEAR = 2.0
_FAR = 10.0

# From the best outcome to the worst. A library gets the first that any of its backends has.
MEANINGS = {
    "poor fit": "its gradient was right, but its fit did not reach the optimum",
    "imprecise": "its error was too large at the tolerances tried, and a tighter one may do",
    "unscored": "there is no reference to check it against",
    "wrong": "it gave a wrong answer without any warning",
    "too slow": "it ran out of time",
    "failed": "it stopped with an error",
    "not timed": "it fell far behind in a first try, or does not suit the model",
    "n/a": "it does not support this model",
    "not run": "it is not installed, or had no device to run on",
}
_WORD_FOR_STATUS = {
    "ok": "imprecise",  # since it is not ranked
    "inaccurate": "imprecise",
    "unscored": "unscored",
    "timeout": "too slow",
    "failed": "failed",
    "dropped": "not timed",
    "unsupported": "n/a",
    "unavailable": "not run",
}


def by_library(rivals: Rivals) -> dict[str, GridCell]:
    """A cell for each library that was tried. The baseline and the networks are no libraries."""
    entered = having(rivals.plain, is_baseline=False, kind="solver")
    cells = {}
    for rows in grouped(entered, "library"):
        asked = having(rows, measure=rivals.measure)
        if not asked:
            continue
        wrong = distinct(silently_wrong(rows), "backend")
        cell = _ranked(asked, rivals) or _rough(asked, rivals) or _failure(asked, wrong, rivals)
        has_wrong_sibling = cell.tone != "wrong" and bool(set(wrong) - {cell.backend})
        cells[rows[0]["library"]] = cell._replace(has_wrong_sibling=has_wrong_sibling)
    return cells


def _ranked(rows: list[Row], rivals: Rivals) -> GridCell | None:
    """The library's first backend in the recommendation, with the ratio of the answer's table."""
    ranked = having(rivals.recommendation.rows, library=rows[0]["library"])
    if not ranked:
        return None
    best = ranked[0]
    if best is rivals.recommendation.choice:
        return GridCell("best", "best", best["backend"], 1.0)
    slowdown = best["versus"].values[0]
    ratio = over_the_fastest(best).partition(" ")[0]
    return GridCell(f"{ratio}×", _tone(slowdown), best["backend"], slowdown)


def _rough(rows: list[Row], rivals: Rivals) -> GridCell | None:
    """The slowdown of a dropped backend. Its time for compiling is not known."""
    choice = rivals.recommendation.choice
    tried = [row for row in having(rows, status="dropped") if row["rough_s"]]
    if not choice or not tried:
        return None
    best = min(tried, key=lambda row: row["rough_s"])
    slowdown = rivals.recommendation.calls * best["rough_s"] / choice[TOTAL]
    if slowdown <= 1:  # It lost by something that its rough time does not show.
        return None
    return GridCell(f"≈{times(slowdown)}×", _tone(slowdown), best["backend"], slowdown)


def _tone(slowdown: float) -> Tone:
    if slowdown < _NEAR:
        return "near"
    return "behind" if slowdown < _FAR else "far"


def _failure(rows: list[Row], wrong: list[str], rivals: Rivals) -> GridCell:
    unfit = distinct(rivals.unfit, "backend")

    def word_for(row: Row) -> str:
        if row["backend"] in unfit:
            return "poor fit"
        if row["backend"] in wrong:
            return "wrong"
        return _WORD_FOR_STATUS.get(row["status"], "failed")

    best = min(rows, key=lambda row: list(MEANINGS).index(word_for(row)))
    word = word_for(best)
    return GridCell(word, "wrong" if word == "wrong" else "absent", best["backend"])
