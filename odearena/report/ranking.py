"""Ranks the rows that answer one question. docs/method.md gives the rule."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from odearena.report.evidence import Row, grouped, having
from odearena.store.columns import ERROR_OF

# The standard deviation of log(median time) between fresh processes: scripts/process_noise.py.
PROCESS_NOISE = 0.24
_STANDARD_ERRORS = 3  # a run compares dozens of pairs, and at 2 some would differ by chance
_AS_ASKED = 100  # an error within this many times the tolerance is as good as was asked for
_CLEARLY = 10  # beyond that, a row loses to any other that is this many times as accurate


def ranked(rows: Sequence[Row], *, by_time: bool = False) -> list[Row]:
    """Best first, with a `rank`: "2", "2=" in a tie, "2–4", or "" for a row that is not ok."""
    ok = having(rows, status="ok")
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
    order = sorted(range(len(ok)), key=lambda k: (sum(spans[k]), ok[k]["median_s"]))
    rest = sorted((r for r in rows if r["status"] != "ok"), key=_time_if_scored)
    return [ok[k] | {"rank": labels[k]} for k in order] + [row | {"rank": ""} for row in rest]


def _time_if_scored(row: Row) -> float:
    """Unscored rows stay in the plan's order, since one by time would be a ranking."""
    return float(row["median_s"] or np.inf) if row["status"] != "unscored" else np.inf


def unbeaten(ok: Sequence[Row], time: str = "median_s") -> list[Row]:
    """By that time alone, the fastest first. More than one is a tie."""
    best = compress(ok, ~np.any(_slower(ok, time), axis=1))
    return sorted(best, key=lambda row: row[time])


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
    log_time = np.log(_column(ok, time))
    variance = np.fmax(_column(ok, "process_spread"), PROCESS_NOISE) ** 2 / _column(ok, "processes")
    margin = _STANDARD_ERRORS * np.sqrt(variance[:, None] + variance)
    return np.asarray(log_time[:, None] - log_time > margin)


def _less_accurate(ok: Sequence[Row]) -> NDArray[np.bool_]:
    allowed = np.maximum(_AS_ASKED * _column(ok, "tol"), _column(ok, "error_floor"))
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
