"""The comparison tables as text cells, for the terminal and for Markdown alike."""

from collections.abc import Iterator

import pandas as pd

from odearena.report import cells as text
from odearena.report.cells import Comparison, Row
from odearena.report.precision import precision_tables, sweeps
from odearena.report.ranking import PROCESS_NOISE, ranked
from odearena.report.scaling import scaling_table, scalings
from odearena.report.series import annotated, on_setup, with_floor
from odearena.results.measurement import ERROR_OF
from odearena.results.store import Run

TEXT_COLUMNS = ("rank", "backend", "device", "dtype", "status")
LEGEND = (
    "warm: the median, ± half the interquartile range, over n rounds. first call: building, "
    "compiling and the first run. Errors are relative; < floor means below the reference's own. "
    "Only ok rows are ranked, by time; but one whose error is over 100 × tol loses to any that is "
    "ten times as accurate. = marks a tie, and 2–4 the places that a row could have, given a noise "
    f"between processes of at least {PROCESS_NOISE:.0%}. work: steps of the forward solve, or all "
    "evaluations of the rate. memory: what one warm call adds."
)
_MOST_TOLERANCES = 3  # with more, the sweep's tables stand for all but the first


def comparisons(run: Run) -> Iterator[Comparison]:
    """Family by family, and within one problem by problem."""
    table, target = annotated(run), run.about["options"].get("target_error")
    # A network's gradient is of another loss, so only its fit competes with the solvers'.
    table["apart"] = (table["kind"] == "network") & (table["measure"] != "fit")
    for _, family in table.groupby("family", sort=False):
        for _, of_problem in family.groupby("problem", sort=False):
            questions = ["setup", "apart", "measure", "dtype", "batch"]
            for _, rows in of_problem.groupby(questions, sort=False):
                tables = [each for _, each in rows.groupby("tol", sort=False)]
                swept = rows["measure"].iloc[0] == "gradient" and len(tables) > _MOST_TOLERANCES
                yield from map(_comparison, tables[:1] if swept else tables)
            if len(trained := of_problem.dropna(subset="epoch_s")):
                yield _training(trained)
            for sweep in sweeps(of_problem, target):
                yield from precision_tables(sweep, target)
        yield from map(scaling_table, scalings(family))


def _training(rows: pd.DataFrame) -> Comparison:
    cells = [
        {
            **{name: row[name] for name in ("backend", "device", "dtype", "status")},
            "epochs": str(row["evaluations"]),
            "per epoch": text.seconds(row["epoch_s"]),
            "trajectory RMSE": text.error(row["trajectory_rmse"]),
            "energy drift": text.error(row["energy_drift"]),
        }
        for row in rows.to_dict("records")
    ]
    return Comparison(rows["problem"].iloc[0], "the networks' training", pd.DataFrame(cells), [])


def _title(rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    if first["apart"]:
        return f"{first['measure']} of the networks' own loss, {first['dtype']}{on_setup(rows)}"
    methods = rows.sort_values("kind", ascending=False)["optimizer"].dropna().unique()
    measure = f"fit ({'; networks: '.join(methods)})" if len(methods) else first["measure"]
    batch = f", batch {first['batch']}" if first["batch"] > 1 else ""
    return f"{measure}, {first['dtype']}, tol {first['tol']:g}{batch}{on_setup(rows)}"


def _comparison(rows: pd.DataFrame) -> Comparison:
    records = ranked(with_floor(rows)).to_dict("records")
    cells = text.tidy(
        [_cells(row) for row in records], ["× floor", "work", "memory", "validation RMSE"]
    )
    return Comparison(
        problem=records[0]["problem"],
        title=_title(rows),
        cells=cells,
        reasons=text.reasons((row["backend"], row["reason"]) for row in records)
        + text.crowded(rows),
    )


def _cells(row: Row) -> dict[str, str]:
    measured = pd.notna(row["median_s"])
    has_spread = bool(measured and row["rounds"] > 1)
    cells = {name: row[name] for name in ("rank", "backend", "status")} | {
        "warm": text.seconds(row["median_s"]),
        "±": f"{row['iqr_s'] / 2 / row['median_s']:.0%}" if has_spread else "",
        "n": str(row["rounds"]) if measured else "",
        "× floor": text.multiple(row),
        "first call": text.seconds(row["first_call_s"]) if row["cold"] else "",
        ERROR_OF[row["measure"]].replace("_", " "): text.main_error(row),
    }
    if row["measure"] != "fit":
        return cells | {"work": text.work(row), "memory": text.memory(row)}
    return cells | {
        "recovery error": text.error(row["recovery_error"]),
        "validation RMSE": text.error(row["validation_rmse"]),
        "evals": str(row["evaluations"]) if measured else "",
    }


def setting(run: Run) -> list[str]:
    """Where and how the run was made, in a few lines."""
    about, table = run.about, annotated(run)
    machine = about["machine"]
    hosts = table.groupby("setup", sort=False)["host"].unique()
    flagged = table.loc[table["loop_flag"].eq(other=True), "backend"].unique()
    floors = [name for name, each in about["backends"].items() if each.get("floor")]
    versions = (f"{name} {version}" for name, version in about["versions"].items())
    return [
        *(f"Machine: {setup}, as {', '.join(names)}" for setup, names in hosts.items()),
        f"System: {machine['system']}, Python {machine['python_version']}",
        f"Versions: {', '.join(versions)}",
        f"XLA loop flag: {'on for ' + ', '.join(flagged) if len(flagged) else 'off'}",
        *(f"× floor: the time as a multiple of that of {name}" for name in floors),
    ]
