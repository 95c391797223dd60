"""A row's values as text, and the table that holds them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from odearena.results.measurement import ERROR_OF

Row = Mapping[Any, Any]


@dataclass(frozen=True)
class Comparison:
    problem: str
    title: str
    cells: pd.DataFrame
    reasons: list[str]


def main_error(row: Row) -> str:
    value = row.get(ERROR_OF[row["measure"]])
    return "< floor" if pd.notna(value) and value < row["error_floor"] else error(value)


def error(value: Any) -> str:
    return f"{value:.1e}" if pd.notna(value) else ""


def seconds(value: Any) -> str:
    if pd.isna(value):
        return ""
    value = float(f"{value:.3g}")
    unit, factor = ("s", 1.0) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{value * factor:#.3g}".rstrip(".") + f" {unit}" if value < 1000 else f"{value:.0f} s"


def multiple(row: Row) -> str:
    """Of the floor's time."""
    if pd.isna(ratio := row["median_s"] / row["floor_s"]):
        return ""
    return f"{float(f'{ratio:.2g}'):,.0f}" if ratio >= 9.95 else f"{ratio:#.2g}"


def work(row: Row) -> str:
    if pd.notna(row["steps"]):
        return f"{row['steps']:,} steps"
    return f"{row['rate_evaluations']:,} evals" if pd.notna(row["rate_evaluations"]) else ""


def memory(row: Row) -> str:
    """What the call itself took, where it ran."""
    megabytes = row["device_memory_mb" if row["device"] == "gpu" else "call_memory_mb"]
    return "" if pd.isna(megabytes) else "< 1 MB" if megabytes < 1 else f"{megabytes:,.0f} MB"


def reasons(named: Iterable[tuple[str, str]]) -> list[str]:
    """From (who, reason), with those who share a reason on one line."""
    found: dict[str, list[str]] = {}
    for who, reason in named:
        if reason:
            found.setdefault(reason, []).append(who)
    return [f"{', '.join(dict.fromkeys(who))}: {reason}" for reason, who in found.items()]


def crowded(rows: pd.DataFrame) -> list[str]:
    shared = rows.loc[rows["alone"].eq(other=False), "backend"]
    return reasons((name, "it did not have its machine to itself") for name in shared)


def tidy(cells: list[dict[str, str]], optional: Iterable[str]) -> pd.DataFrame:
    """Without those of the optional columns that are empty."""
    table = pd.DataFrame(cells).fillna("")
    return table.drop(columns=[name for name in optional if name in table and not any(table[name])])
