"""The comparison tables as text cells, for the terminal and for Markdown alike."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from odearena.report.ranking import PROCESS_NOISE, ranked
from odearena.results.measurement import ERROR_OF
from odearena.results.store import Run

TEXT_COLUMNS = ("rank", "backend", "device", "dtype", "status")
LEGEND = (
    "warm: the median, ± half the interquartile range, over n rounds. first call: building, "
    "compiling and the first run. Errors are relative; < floor means below the reference's own. "
    "Only ok rows are ranked, by time; but one whose error is over 100 × tol loses to any that is "
    "ten times as accurate. = marks a tie, given a noise between processes of at least "
    f"{PROCESS_NOISE:.0%}."
)


@dataclass(frozen=True)
class Comparison:
    problem: str
    title: str
    cells: pd.DataFrame
    reasons: list[str]


def comparisons(run: Run) -> Iterator[Comparison]:
    table = run.table()
    show_device = set(table["device"]) != {"cpu"}
    # A network's gradient is of another loss, so only its fit competes with the solvers'.
    table["apart"] = (table["kind"] == "network") & (table["measure"] != "fit")
    for _, of_problem in table.groupby("problem", sort=False):
        for _, rows in of_problem.groupby(["apart", "measure", "dtype", "tol"], sort=False):
            yield _comparison(ranked(rows), show_device=show_device)
        if len(trained := of_problem.dropna(subset="epoch_s")):
            yield _training(trained)


def _training(rows: pd.DataFrame) -> Comparison:
    cells = [
        {
            **{name: row[name] for name in ("backend", "device", "dtype", "status")},
            "epochs": str(row["evaluations"]),
            "per epoch": seconds(row["epoch_s"]),
            "trajectory RMSE": _error(row["trajectory_rmse"]),
            "energy drift": _error(row["energy_drift"]),
        }
        for row in rows.to_dict("records")
    ]
    return Comparison(rows["problem"].iloc[0], "the networks' training", pd.DataFrame(cells), [])


def _title(rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    if first["apart"]:
        return f"{first['measure']} of the networks' own loss, {first['dtype']}"
    methods = rows.sort_values("kind", ascending=False)["optimizer"].dropna().unique()
    measure = f"fit ({'; networks: '.join(methods)})" if len(methods) else first["measure"]
    return f"{measure}, {first['dtype']}, tol {first['tol']:g}"


def _comparison(rows: pd.DataFrame, *, show_device: bool) -> Comparison:
    records: list[dict[Any, Any]] = rows.to_dict("records")
    cells = pd.DataFrame([_cells(row) for row in records])
    reasons: dict[str, list[str]] = {}
    for row in records:
        if row["reason"]:
            who = f"{row['backend']} on {row['device']}" if show_device else row["backend"]
            reasons.setdefault(row["reason"], []).append(who)
    return Comparison(
        problem=records[0]["problem"],
        title=_title(rows),
        cells=cells if show_device else cells.drop(columns="device"),
        reasons=[f"{', '.join(who)}: {reason}" for reason, who in reasons.items()],
    )


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    measured = pd.notna(row["median_s"])
    has_spread = measured and row["rounds"] > 1
    cells = {name: row[name] for name in ("rank", "backend", "device", "status")} | {
        "warm": seconds(row["median_s"]),
        "±": f"{row['iqr_s'] / 2 / row['median_s']:.0%}" if has_spread else "",
        "n": str(row["rounds"]) if measured else "",
        "first call": seconds(row["first_call_s"]),
        ERROR_OF[row["measure"]].replace("_", " "): main_error(row),
    }
    if row["measure"] == "fit":
        cells["recovery error"] = _error(row["recovery_error"])
        cells["evals"] = str(row["evaluations"]) if measured else ""
    return cells


def main_error(row: Mapping[str, Any]) -> str:
    error = row.get(ERROR_OF[row["measure"]])
    return "< floor" if pd.notna(error) and error < row["error_floor"] else _error(error)


def _error(value: Any) -> str:
    return f"{value:.1e}" if pd.notna(value) else ""


def seconds(value: Any) -> str:
    if pd.isna(value):
        return ""
    value = float(f"{value:.3g}")
    unit, factor = ("s", 1.0) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{value * factor:#.3g}".rstrip(".") + f" {unit}" if value < 1000 else f"{value:.0f} s"


def setting(run: Run) -> list[str]:
    """Where and how the run was made, in a few lines."""
    about, table = run.about, run.table()
    machine = about["machine"]
    gpus = table.loc[table["device"] == "gpu", "device_name"].dropna().unique()
    hardware = [f"{machine['cpu_name']} ({machine['usable_cores']} cores)", *gpus]
    flagged = table.loc[table["loop_flag"].eq(other=True), "backend"].unique()
    versions = (f"{name} {version}" for name, version in about["versions"].items())
    return [
        f"Machine: {', '.join(hardware)}, {machine['system']}, Python {machine['python_version']}",
        f"Versions: {', '.join(versions)}",
        f"XLA loop flag: {'on for ' + ', '.join(flagged) if len(flagged) else 'off'}",
    ]
