"""Those of a study's tables that are shown."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from odearena.report.tables.table import Number, Table
from odearena.store.study import Study

_WORDS = ("backend", "status", "quantity", "intervals", "varied")
_COUNTS = ("fits", "ok", "datasets", "lost", "inaccurate", "members")


def study_tables(study: Study) -> Iterator[Table]:
    for key, title in study.about["shown"].items():
        if key in study.tables:
            rows = study.tables[key].to_dict("records")
            cells = [
                {
                    _heading(str(k)): _cell(str(k), value)
                    for k, value in row.items()
                    if k != "reason"
                }
                for row in rows
            ]
            reasons = [f"{row['backend']}: {row['reason']}" for row in rows if row.get("reason")]
            yield Table(cells, _WORDS, (), title, reasons)


def _heading(column: str) -> str:
    """One with a space in it has a user's name, which stays as it is."""
    return column if " " in column else column.replace("_", " ")


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, str):
        return value
    if column.endswith("%") or column == "calibration_error":
        return Number(f"{value:.1%}", 100 * value, "%")
    if column.endswith("error"):
        return Number(f"{100 * value:.3g}%" if value < 10 else f"{value:.0%}", 100 * value, "%")
    exact = column in ("estimate", "lower", "upper", "truth", "value", *_COUNTS)
    return Number(f"{value:.6g}" if exact else f"{value:.3g}", value)
