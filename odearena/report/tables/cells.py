"""A row's values as text."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from odearena.report.document import Number
from odearena.report.evidence import Row, having
from odearena.store.columns import ERROR_OF

WORDS = ("rank", "backend", "device", "dtype", "status")  # the columns that are no numbers


def main_error(row: Row) -> str:
    value = row.get(ERROR_OF[row["measure"]])
    below = pd.notna(value) and value < (row["error_floor"] or 0)
    return Number("< floor", value or 0) if below else error(value)


def error(value: Any) -> str:
    return Number(f"{value:.1e}", value) if pd.notna(value) else ""


def count(value: int | None) -> str:
    return "" if value is None else Number(str(value), value)


def seconds(value: Any) -> str:
    if pd.isna(value):
        return ""
    short = float(f"{value:.3g}")
    unit, factor = ("s", 1.0) if short >= 1 else ("ms", 1e3) if short >= 1e-3 else ("µs", 1e6)
    digits = f"{short * factor:#.3g}".rstrip(".") if short < 1000 else f"{short:.0f}"
    return Number(f"{digits} {unit}", value, "s")


def spread(row: Row) -> str:
    if (row["rounds"] or 0) < 2:
        return ""
    share = row["iqr_s"] / 2 / row["median_s"]
    return Number(f"{share:.0%}", 100 * share, "%")


def baseline_time(rows: Sequence[Row]) -> float | None:
    """That of the fastest right row that may be the baseline, if there is one."""
    candidates = having(rows, is_baseline=True, status="ok")
    return min((row["median_s"] for row in candidates), default=None)


def multiple(row: Row, baseline: float | None) -> str:
    if baseline is None or row["status"] != "ok":
        return ""
    return times(row["median_s"] / baseline)


def times(ratio: float) -> str:
    return Number(f"{float(f'{ratio:.2g}'):,.0f}" if ratio >= 9.95 else f"{ratio:#.2g}", ratio)


def work(row: Row) -> str:
    for column, unit in (("steps", "steps"), ("rate_evaluations", "evals")):
        if row[column] is not None:
            return Number(f"{row[column]:,} {unit}", row[column], None)
    return ""


def memory(row: Row) -> str:
    """What the call itself took, where it ran."""
    if (size := row["device_memory_mb" if row["device"] == "gpu" else "call_memory_mb"]) is None:
        return ""
    return Number("< 1 MB" if size < 1 else f"{size:,.0f} MB", size, "MB")


def reasons(rows: Iterable[Row], among: Sequence[Row]) -> list[str]:
    """Those of the rows, and who `among` the table's had company. One line for each reason."""
    found: dict[str, list[str]] = {}
    crowded = [(row, "it did not have its machine to itself") for row in having(among, alone=False)]
    for row, reason in [*((row, row["reason"]) for row in rows), *crowded]:
        if reason:
            found.setdefault(reason, []).append(row["backend"])
    return [f"{', '.join(dict.fromkeys(who))}: {reason}" for reason, who in found.items()]
