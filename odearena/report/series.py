"""A run's rows, with what tables and figures need to know of them besides."""

import pandas as pd

from odearena.results.store import Run

DEFAULT_TARGET = 1e-6


def annotated(run: Run) -> pd.DataFrame:
    """With `setup` (the hardware, within which rows are compared), `family` and `is_floor`.

    The problems of a family come from one file, with different options.
    """
    table = run.table()
    floors = [name for name, each in run.about["backends"].items() if each.get("floor")]
    return table.assign(
        setup=(setups := _setups(table)),
        among_others=setups.nunique() > 1,
        family=table["problem"].astype(str).str.replace(r"(:\w+=[^:]*)+$", "", regex=True),
        is_floor=table["backend"].isin(floors),
        cold=table["cold"].ne(other=False),
    )


def with_floor(rows: pd.DataFrame) -> pd.DataFrame:
    """With `floor_s`: the floor's time among these rows, if it has a right answer there."""
    floors = rows.loc[rows["is_floor"] & (rows["status"] == "ok"), "median_s"]
    return rows.assign(floor_s=floors.astype(float).min())


def _setups(table: pd.DataFrame) -> "pd.Series[str]":
    """A row that was stopped does not name its GPU, but its host's other rows do."""
    on_gpu, hardware = table["device"] == "gpu", table["hardware"].astype(str)
    cards = table["device_name"].astype(object).where(on_gpu)
    cards = cards.fillna(cards.groupby(table["host"]).transform("first")).fillna("a GPU")
    return hardware.mask(on_gpu, cards.astype(str) + " with " + hardware)


def on_setup(rows: pd.DataFrame) -> str:
    """The end of a title, if the run has several setups."""
    return f", on {rows['setup'].iloc[0]}" * bool(rows["among_others"].iloc[0])
