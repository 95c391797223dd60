"""The lines of an answer that say what became of the backends which were not ranked."""

from collections.abc import Iterator, Sequence
from statistics import median

from odearena.report.document import AnswerLine, Pick
from odearena.report.evidence import (
    Row,
    distinct,
    grouped,
    having,
    is_wrong_or_loose,
    measured,
    silently_wrong,
)
from odearena.report.ranking import shown_error
from odearena.report.tables.cells import BESIDE_OTHER_WORK, counted, listing, sentence
from odearena.store.columns import ERROR_OF

_MOST_APART = 3


def faults(rows: list[Row]) -> Iterator[AnswerLine]:
    """Yields the lines for one problem's or one script's rows."""
    undecided = list(filter(is_wrong_or_loose, rows))
    lines = {
        "Silently wrong": _wrong(silently_wrong(rows), rows),
        "Too far off, with no time to try a tighter tolerance": _wrong(undecided, rows),
        "Short of the target": _short_of_target(rows),
        "Needs a tighter tolerance": _too_loose(rows),
        "No answer": _without_answer(rows),
    }
    for label, picks in lines.items():
        if picks:
            yield AnswerLine(label, "", _merged(picks), is_brief=True)
    if unscored := having(rows, status="unscored"):
        yield _unscored(unscored)
    if dropped := [own for own in grouped(rows, "backend") if own[0]["status"] == "dropped"]:
        remark = f"{counted(len(dropped), 'backend')} fell far behind or did not suit the model."
        yield AnswerLine(
            "Not timed", f"{remark} One that is named with -b is always timed.", is_brief=True
        )
    if having(rows, alone=False):
        yield AnswerLine("Caution", BESIDE_OTHER_WORK, is_brief=True)


def _merged(picks: list[Pick]) -> list[Pick]:
    """Makes one of those with the same detail, if they are many."""
    if len(picks) <= _MOST_APART:
        return picks
    by_detail: dict[str, list[str]] = {}
    for pick in picks:
        by_detail.setdefault(pick.detail, []).append(pick.backend)
    return [Pick(listing(backends), detail) for detail, backends in by_detail.items()]


def _wrong(wrong: list[Row], rows: list[Row]) -> list[Pick]:
    return [Pick(own[0]["backend"], _how_wrong(own, rows)) for own in grouped(wrong, "backend")]


def _how_wrong(wrong: Sequence[Row], rows: list[Row]) -> str:
    """Describes each measure by its tightest tolerance that is wrong."""
    parts = []
    for alike in grouped(wrong, "measure"):
        row = min(alike, key=_most_telling)
        words = [row["measure"]]
        # A row can be wrong for another cause than its main error, as by its loss.
        error = row[ERROR_OF[row["measure"]]]
        if error and error > 100 * row["judged_tol"]:
            words.append(f"off by {error:.0e}")
        if having(rows, backend=row["backend"], measure=row["measure"], status="ok"):
            words.append(f"at tol {row['tol']:g}")
            if row["dtype"] == "float32":
                words.append("in float32")
            if row["batch"] > 1:
                words.append(f"in a batch of {row['batch']:,}")
        parts.append(" ".join(words))
    return ", ".join(parts)


def _most_telling(row: Row) -> tuple[bool, int, float]:
    return row["dtype"] != "float64", row["batch"], row["tol"]


def _misses_target(row: Row) -> bool:
    return bool(row["is_tuned"] and row["measure"] in ("gradient", "solve"))


def _short_of_target(rows: list[Row]) -> list[Pick]:
    short = filter(_misses_target, having(rows, loose=True, status="inaccurate"))
    return [
        Pick(row["backend"], f"its {row['measure']} comes within {shown_error(row):.0e}")
        for row, *_ in grouped(short, "backend")
    ]


def _too_loose(rows: list[Row]) -> list[Pick]:
    picks = []
    loose = (row for row in having(rows, loose=True) if not _misses_target(row))
    for own in grouped(loose, "backend"):
        name = own[0]["backend"]
        tightest = min(distinct(having(rows, backend=name, measure=own[0]["measure"]), "tol"))
        if min(distinct(own, "tol")) > tightest:  # a sweep has its tighter rows already
            continue
        needed = [row["needed_tol"] for row in own]
        picks.append(
            Pick(
                name,
                f"{min(needed):g} is enough" if all(needed) else "none that was tried is enough",
            )
        )
    return picks


def _without_answer(rows: list[Row]) -> list[Pick]:
    """If no backend has an answer, the first few have their reasons too."""
    with_reasons = not measured(rows) and not having(rows, status="unscored")
    picks: list[Pick] = []
    for own in grouped(rows, "backend"):
        first = own[0]
        if measured(own) or having(own, status="unscored") or first["status"] == "dropped":
            continue
        detail = first["status"]
        if with_reasons and len(picks) < _MOST_APART:
            detail += f": {first['reason']}"
        picks.append(Pick(first["backend"], detail))
    return picks


def _unscored(rows: list[Row]) -> AnswerLine:
    """Says why, and for each measure how far the backends are apart at their tightest tolerance."""
    sentences = [sentence(rows[0]["own_reason"])]
    for alike in grouped((row for row in rows if row["disagreement"] is not None), "measure"):
        first = min(alike, key=_most_telling)
        rivals = having(alike, **{name: first[name] for name in ("dtype", "batch", "accuracy")})
        apart = median(row["disagreement"] for row in rivals)
        sentences.append(
            f"On the {first['measure']}, the backends typically differ by {apart:.0e}."
        )
    return AnswerLine("Unscored", " ".join(sentences), is_brief=True)
