"""Work against precision: the time that each backend needs to reach one gradient error."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from odearena.report import cells as text
from odearena.report.cells import Comparison, Row
from odearena.report.ranking import ranked
from odearena.report.series import DEFAULT_TARGET, on_setup, with_floor
from odearena.results.measurement import MEASURED


def sweeps(rows: pd.DataFrame, target: float | None) -> Iterator[pd.DataFrame]:
    """The solvers' gradients at several tolerances, or at one if a target was asked for."""
    gradients = rows[(rows["measure"] == "gradient") & (rows["kind"] == "solver")]
    for _, sweep in gradients.groupby(["problem", "setup", "dtype", "batch"], sort=False):
        if sweep["tol"].nunique() > 1 or target:
            yield sweep


def at_target(sweep: pd.DataFrame, target: float) -> pd.DataFrame:
    """For each backend, its fastest ok row within the target, or else its most accurate. Ranked.

    Nothing is interpolated, and an error counts as no smaller than the reference's own.
    """
    error = np.maximum(sweep["gradient_error"].astype(float), sweep["error_floor"].astype(float))
    reached = (sweep["status"] == "ok") & (error <= target)
    order = sweep.assign(missed=~reached, by=sweep["median_s"].where(reached, error))
    best = (
        order.sort_values(["missed", "by"], kind="stable").drop_duplicates("backend").sort_index()
    )
    short = best["missed"] & (best["status"] == "ok")
    return ranked(
        with_floor(best.assign(status=best["status"].mask(short, "not reached"))), by_time=True
    )


def precision_tables(sweep: pd.DataFrame, target: float | None) -> Iterator[Comparison]:
    target, first = target or DEFAULT_TARGET, sweep.iloc[0]
    setting = first["dtype"] + f", batch {first['batch']}" * bool(first["batch"] > 1)
    setting += on_setup(sweep)
    best = at_target(sweep, target).to_dict("records")
    cells = text.tidy([_cells(row) for row in best], ["× floor", "work", "memory"])
    title = f"time to a gradient error of {target:g}, {setting}"
    yield Comparison(first["problem"], title, cells, text.crowded(sweep))

    grid = {row["backend"]: {"backend": row["backend"]} for row in best}
    by_tolerance = sweep.sort_values("tol", ascending=False, kind="stable").to_dict("records")
    for row in by_tolerance:
        shown = text.main_error(row) + "!" * (row["status"] == "inaccurate")
        grid[row["backend"]][f"{row['tol']:.3g}"] = (
            shown if row["status"] in MEASURED else row["status"]
        )
    # Of a backend's inaccurate rows, the tightest one speaks for all.
    faults = {
        (row["backend"], row["status"] == "inaccurate" or row["reason"]): row
        for row in by_tolerance
    }
    reasons = text.reasons((row["backend"], row["reason"]) for row in faults.values())
    title = f"gradient error by tolerance (! is inaccurate), {setting}"
    yield Comparison(first["problem"], title, text.tidy(list(grid.values()), []), reasons)


def _cells(row: Row) -> dict[str, str]:
    measured = pd.notna(row["median_s"])
    return {
        "rank": row["rank"],
        "backend": row["backend"],
        "status": row["status"],
        "warm": text.seconds(row["median_s"]),
        "× floor": text.multiple(row) if row["status"] == "ok" else "",
        "gradient error": text.main_error(row),
        "tol": f"{row['tol']:g}" if measured else "",
        "work": text.work(row),
        "memory": text.memory(row),
    }
