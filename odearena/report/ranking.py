"""Ranks the rows that answer one question. docs/method.md gives the rule."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from odearena.results.measurement import ERROR_OF

# The standard deviation of log(median time) between fresh processes: scripts/process_noise.py.
PROCESS_NOISE = 0.24
_STANDARD_ERRORS = 3  # a run compares dozens of pairs, and at 2 some would differ by chance
_AS_ASKED = 100  # an error within this many times the tolerance is as good as was asked for
_CLEARLY = 10  # beyond that, a row loses to any other that is this many times as accurate


def ranked(rows: pd.DataFrame, *, by_time: bool = False) -> pd.DataFrame:
    """Best first, with a `rank`: "2", "2=" in a tie, "2–4", or "" for a row that is not ok."""
    ok = rows[rows["status"] == "ok"]
    loses = defeats(ok, by_time=by_time)
    # From behind all that beat it, to ahead of all that it beats. Rows that the noise does not
    # separate always have a place in common, also when only one of them beats a third.
    spans = list(zip(1 + loses.sum(axis=1), len(ok) - loses.sum(axis=0), strict=True))
    labels = [
        f"{best}"
        if worst <= best
        else f"{best}="
        if spans.count((best, worst)) == worst - best + 1
        else f"{best}–{worst}"
        for best, worst in spans
    ]
    place = pd.Series([sum(span) for span in spans], index=ok.index, dtype=float)
    table = rows.assign(place=place, rank=pd.Series(labels, index=ok.index, dtype=object))
    return (
        table.fillna({"rank": ""})
        .sort_values(["place", "median_s"], kind="stable")
        .drop(columns="place")
    )


def defeats(ok: pd.DataFrame, *, by_time: bool = False) -> NDArray[np.bool_]:
    """At [i, j], whether row i loses to row j."""
    log_time = np.log(ok["median_s"].to_numpy(dtype=float))
    spread = np.fmax(ok["process_spread"].to_numpy(dtype=float), PROCESS_NOISE)
    variance = spread**2 / ok["processes"].to_numpy(dtype=float)
    slower: NDArray[np.bool_] = log_time[:, None] - log_time > _STANDARD_ERRORS * np.sqrt(
        variance[:, None] + variance
    )
    if by_time or ok.empty:
        return slower
    error = ok[ERROR_OF[ok["measure"].iloc[0]]].astype(float).fillna(0).to_numpy()
    allowed = np.asarray(np.maximum(_AS_ASKED * ok["tol"], ok["error_floor"]), dtype=float)
    shortfall = np.maximum(error, allowed / _CLEARLY)
    less_accurate: NDArray[np.bool_] = shortfall[:, None] > _CLEARLY * shortfall
    return less_accurate | (slower & ~less_accurate.T)
