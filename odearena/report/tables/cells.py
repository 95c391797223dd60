"""A row's values as text."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from odearena.report.document import Number
from odearena.report.evidence import Row, having
from odearena.report.ranking import fastest_first, ratio, unresolved
from odearena.stats.ratios import EQUAL_WITHIN, Ratio
from odearena.store.columns import ERROR_OF

WORDS = ("rank", "backend", "device", "dtype", "status", "batched by")  # which are no numbers
EQUAL = f"as fast, to within {EQUAL_WITHIN:.0%}"
BESIDE_OTHER_WORK = "Other programs were running, so some times may be too long."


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


def warm(row: Row) -> str:
    """The row's warm time, or else the rough one for which it was dropped."""
    if row["median_s"] or not row["rough_s"]:
        return seconds(row["median_s"])
    number, unit = seconds(row["rough_s"]).split()
    return Number(f"≈ {times(float(number))} {unit}", row["rough_s"], "s")


def duration(value: float) -> str:
    """A time that may be long, to two digits."""
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if value >= 2 * length:
            return Number(f"{times(value / length)} {unit}", value, "s")
    return Number(f"{times(value)} s", value, "s") if value >= 1 else seconds(value)


def tolerance(row: Row) -> str:
    has_one = row["kind"] != "network" and (row["median_s"] or row["rough_s"])
    return Number(f"{row['tol']:g}", row["tol"]) if has_one else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:].rstrip('.')}."


def spread(row: Row) -> str:
    if (row["rounds"] or 0) < 2:
        return ""
    share = row["iqr_s"] / 2 / row["median_s"]
    return Number(f"{share:.0%}", 100 * share, "%")


def baseline_of(rows: Sequence[Row]) -> Row | None:
    """The fastest right row that may be the baseline, if there is one."""
    return next(iter(fastest_first(having(rows, is_baseline=True, status="ok"))), None)


def multiple(row: Row, baseline: Row | None) -> str:
    if baseline is None or row["status"] != "ok":
        return ""
    return with_interval(ratio(row, baseline))


def over_the_fastest(row: Row) -> str:
    return with_interval(row["versus"]) if "versus" in row else ""


def with_interval(found: Ratio, unit: str = "") -> str:
    """As "3.1 (2.9–3.3)". Near 1, where the verdict lies, it has three digits."""
    value, low, high = found.values
    if not found.margin:
        return Number("1", 1.0)
    show = "{:.2f}".format if 0.1 <= value < 2 else times
    return Number(f"{show(value)}{unit} ({show(low)}–{show(high)})", value)


def times(value: float) -> str:
    return Number(f"{float(f'{value:.2g}'):,.0f}" if value >= 9.95 else f"{value:#.2g}", value)


def work(row: Row) -> str:
    for column, unit in (("steps", "steps"), ("rate_evaluations", "evals")):
        if row[column] is not None:
            return Number(f"{row[column]:,} {unit}", row[column], None)
    return ""


def memory(row: Row) -> str:
    """What the call itself took, where it ran."""
    return megabytes(row["device_memory_mb" if row["device"] == "gpu" else "call_memory_mb"])


def megabytes(size: float | None) -> str:
    if size is None:
        return ""
    return Number("< 1 MB" if size < 1 else f"{size:,.0f} MB", size, "MB")


def reasons(rows: Iterable[Row], among: Sequence[Row]) -> list[str]:
    """Those of the rows, and who `among` the table's had company. One line for each reason."""
    found: dict[str, list[str]] = {}
    crowded = [
        (row, "other programs were running, so its time may be too long")
        for row in having(among, alone=False)
    ]
    own = [(row, each) for row in rows for each in (row["reason"], _caveat(row))]
    for row, reason in [*own, *crowded]:
        if reason:
            found.setdefault(reason, []).append(row["backend"])
    return [f"{', '.join(dict.fromkeys(who))}: {reason}" for reason, who in found.items()]


def _caveat(row: Row) -> str:
    caveat = row["details"].get("caveat")
    return f"the cause may be a known limit of this backend: {caveat}" if caveat else ""


def what_resolves(found: Ratio) -> str:
    """A sentence for a difference that is too small to measure so far."""
    if not found.sets:
        return "They were not timed together, so only a new run can settle it."
    if sets := found.sets_needed():
        return f"`--repeats {sets}` should settle it."
    return "More measuring is unlikely to settle it."


def listing(names: Sequence[str], word: str = "and") -> str:
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else names[0]


def ties(rows: Sequence[Row]) -> list[str]:
    """For neighbours in a ranking: which are equal, and which are not resolved."""
    ok, notes = having(rows, status="ok"), []
    for ahead, behind in pairwise(ok):
        found, names = ratio(behind, ahead), f"{ahead['backend']} and {behind['backend']}"
        if found.is_equal:
            notes.append(f"{names} are equally fast, to within {EQUAL_WITHIN:.0%}.")
        elif found.sets and unresolved([ahead, behind]):
            notes.append(f"{names} are too close to call. {what_resolves(found)}")
    return notes
