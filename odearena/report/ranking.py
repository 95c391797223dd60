"""Ranks the rows that answer one question. docs/method.md gives the rule."""

import numpy as np
import pandas as pd

from odearena.results.measurement import ERROR_OF

# The standard deviation of log(median time) between fresh processes: scripts/process_noise.py.
PROCESS_NOISE = 0.24
_AS_ASKED = 100  # an error within this many times the tolerance is as good as was asked for
_CLEARLY = 10  # beyond that, a row loses to any other that is this many times as accurate


def ranked(rows: pd.DataFrame) -> pd.DataFrame:
    """Best first, with a `rank`: "2", or "2=" in a tie, or "" for a row that is not ok."""
    ok = rows[rows["status"] == "ok"]
    error = ok[ERROR_OF[rows["measure"].iloc[0]]].astype(float).fillna(0).to_numpy()
    allowed = np.asarray(np.maximum(_AS_ASKED * ok["tol"], ok["error_floor"]), dtype=float)
    shortfall = np.maximum(error, allowed / _CLEARLY)
    less_accurate = shortfall[:, None] > _CLEARLY * shortfall

    log_time = np.log(ok["median_s"].to_numpy(dtype=float))
    spread = np.fmax(ok["process_spread"].to_numpy(dtype=float), PROCESS_NOISE)
    variance = spread**2 / ok["processes"].to_numpy(dtype=float)
    slower = log_time[:, None] - log_time > 2 * np.sqrt(variance[:, None] + variance)
    defeats = (less_accurate | (slower & ~less_accurate.T)).sum(axis=1)

    place = pd.Series(defeats, index=ok.index).rank(method="min").astype(int)
    labels = place.astype(str).mask(place.duplicated(keep=False), place.astype(str) + "=")
    table = rows.assign(place=place, rank=labels).fillna({"rank": ""})
    return table.sort_values(["place", "median_s"], kind="stable").drop(columns="place")
