"""Ranks the rows that answer one question. docs/method.md gives the rule."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, compress

import numpy as np
from numpy.typing import NDArray

from odearena.report.evidence import Row, grouped, having
from odearena.stats.ratios import Ratio, Timing, over_the_fastest, which_are_slower
from odearena.store.columns import ERROR_OF

_AS_ASKED = 100  # an error within this many times the tolerance is as good as was asked for
_CLEARLY = 10  # beyond that, a row loses to any other that is this many times as accurate


def ranked(rows: Sequence[Row], *, by_time: bool = False) -> list[Row]:
    """Best first, with a `rank`: "2", "2=" in a tie, "2–4", or "" for a row that is not ok.

    `versus` is an ok row's time over that of the fastest.
    """
    ok = with_ratios(having(rows, status="ok"))
    loses = defeats(ok, by_time=by_time)
    # From behind all that beat it, to ahead of all that it beats. Rows that the noise does not
    # separate always have a place in common, also when only one of them beats a third.
    spans = list(zip(1 + loses.sum(axis=1), len(ok) - loses.sum(axis=0), strict=True))
    sharing = Counter(spans)
    labels = [
        f"{best}"
        if worst <= best
        else f"{best}="
        if sharing[best, worst] == worst - best + 1
        else f"{best}–{worst}"
        for best, worst in spans
    ]
    order = sorted(range(len(ok)), key=lambda k: (sum(spans[k]), ok[k]["versus"].log))
    rest = sorted((r for r in rows if r["status"] != "ok"), key=_time_if_scored)
    return [ok[k] | {"rank": labels[k]} for k in order] + [row | {"rank": ""} for row in rest]


def with_ratios(ok: Sequence[Row], time: str = "median_s") -> list[Row]:
    """Each with `versus`, which is that time over the fastest's."""
    ratios = over_the_fastest(_timings(ok, time))
    return [row | {"versus": each} for row, each in zip(ok, ratios, strict=True)]


def fastest_first(ok: Sequence[Row], time: str = "median_s") -> list[Row]:
    return sorted(with_ratios(ok, time), key=lambda row: (row["versus"].log, row["versus"].margin))


def ratio(row: Row, other: Row, time: str = "median_s") -> Ratio:
    own, others = _timings([row, other], time)
    return own.over(others)


def _timings(rows: Sequence[Row], time: str) -> list[Timing]:
    return [row["timings"][time] for row in rows]


def unresolved(ok: Sequence[Row], time: str = "median_s") -> list[tuple[Row, Row]]:
    """The pairs that neither their errors nor their times have settled."""
    by_error = _less_accurate(ok) if ok else np.zeros((0, 0), bool)
    return [
        (ok[i], ok[j])
        for i, j in combinations(range(len(ok)), 2)
        if not (by_error[i, j] or by_error[j, i] or ratio(ok[i], ok[j], time).is_resolved)
    ]


def _time_if_scored(row: Row) -> float:
    """Unscored rows stay in the plan's order, since one by time would be a ranking."""
    if row["status"] == "unscored":
        return np.inf
    return float(row["median_s"] or row["rough_s"] or np.inf)


def unbeaten(ok: Sequence[Row], time: str = "median_s") -> list[Row]:
    """By that time alone, the fastest first. More than one is a tie."""
    ok = fastest_first(ok, time)
    # The first stays also if three rows each seem faster than the next.
    return [
        row
        for k, (row, loses) in enumerate(zip(ok, _slower(ok, time), strict=True))
        if not k or not loses.any()
    ]


def accurate_enough(ok: Sequence[Row]) -> list[Row]:
    return list(compress(ok, ~np.any(_less_accurate(ok), axis=1)))


def defeats(ok: Sequence[Row], *, by_time: bool = False) -> NDArray[np.bool_]:
    """At [i, j], whether row i loses to row j."""
    slower = _slower(ok, "median_s")
    if by_time or not ok:
        return slower
    less_accurate = _less_accurate(ok)
    return less_accurate | (slower & ~less_accurate.T)


def _slower(ok: Sequence[Row], time: str) -> NDArray[np.bool_]:
    return which_are_slower(_timings(ok, time))


def _less_accurate(ok: Sequence[Row]) -> NDArray[np.bool_]:
    allowed = np.maximum(_AS_ASKED * _column(ok, "judged_tol"), _column(ok, "error_floor"))
    shortfall = np.maximum(_column(ok, ERROR_OF[ok[0]["measure"]]), allowed / _CLEARLY)
    return np.asarray(shortfall[:, None] > _CLEARLY * shortfall)


def _column(rows: Sequence[Row], name: str) -> NDArray[np.float64]:
    return np.array([row[name] or 0 for row in rows], dtype=float)


def shown_error(row: Row) -> float:
    """No error counts as smaller than the reference's own."""
    return float(max(row[ERROR_OF[row["measure"]]] or 0, row["error_floor"] or 0))


def at_target(sweep: Sequence[Row], target: float) -> list[Row]:
    """For each backend, its fastest ok row within the target, or else its most accurate.

    Nothing is interpolated.
    """
    best = []
    for rows in grouped(sweep, "backend"):
        if reached := [row for row in having(rows, status="ok") if shown_error(row) <= target]:
            best.append(min(reached, key=lambda row: row["median_s"]))
        else:
            row = min(rows, key=lambda row: shown_error(row) if row["median_s"] else np.inf)
            best.append(row | {"status": "not reached"} if row["status"] == "ok" else row)
    return best
