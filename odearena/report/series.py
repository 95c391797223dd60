"""A run's rows, with what tables and figures need to know of them besides."""

import pandas as pd

from odearena.results.store import Run

DEFAULT_TARGET = 1e-6


def annotated(run: Run) -> pd.DataFrame:
    """With `who` (the backend, and its device if there are several), `family` and `is_floor`.

    The problems of a family come from one file, with different options.
    """
    table = run.table()
    who = table["backend"].astype(str)
    if set(table["device"]) - {"cpu"}:
        who = who + " on " + table["device"]
    floors = [name for name, each in run.about["backends"].items() if each.get("floor")]
    return table.assign(
        who=who,
        family=table["problem"].astype(str).str.replace(r"(:\w+=[^:]*)+$", "", regex=True),
        is_floor=table["backend"].isin(floors),
        cold=table["cold"].ne(other=False),
    )


def with_floor(rows: pd.DataFrame) -> pd.DataFrame:
    """With `floor_s`: the floor's time among these rows, if it has a right answer there."""
    floors = rows.loc[rows["is_floor"] & (rows["status"] == "ok"), "median_s"]
    return rows.assign(floor_s=floors.astype(float).min())
