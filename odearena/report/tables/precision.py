"""Work against precision: the time that each backend needs to reach one gradient error."""

from collections.abc import Iterator

from odearena.report.evidence import DEFAULT_TARGET, Row, distinct, grouped, having, measured
from odearena.report.ranking import at_target, ranked, shown_error
from odearena.report.tables import cells as text
from odearena.report.tables.table import Number, Table
from odearena.store.measurement import MEASURED


def sweeps(rows: list[Row], target: float | None) -> Iterator[list[Row]]:
    """The solvers' gradients at several tolerances, or at one if a target was asked for."""
    gradients = having(rows, measure="gradient", kind="solver")
    for sweep in grouped(gradients, "problem", "setup", "dtype", "batch"):
        has_no_errors = having(sweep, status="unscored") and not measured(sweep)
        if (len(distinct(sweep, "tol")) > 1 or target) and not has_no_errors:
            yield sweep


def precision_tables(sweep: list[Row], target: float | None) -> Iterator[Table]:
    target, first = target or DEFAULT_TARGET, sweep[0]
    setting = first["dtype"] + f", batch {first['batch']}" * (first["batch"] > 1)
    setting += first["on_setup"]
    best = ranked(at_target(sweep, target), by_time=True)
    title = f"time to a gradient error of {target:g}, {setting}"
    baseline = text.baseline_time(best)
    cells, optional = [_cells(row, baseline) for row in best], ["× baseline", "work", "memory"]
    yield Table(cells, text.WORDS, optional, title, text.reasons([], best))

    by_tolerance = sorted(sweep, key=lambda row: -row["tol"])
    blank = {f"{row['tol']:.3g}": "" for row in by_tolerance}
    grid = {row["backend"]: {"backend": row["backend"]} | blank for row in best}
    for row in by_tolerance:
        shown = text.main_error(row) + "!" * (row["status"] == "inaccurate")
        cell = Number(shown, shown_error(row), None) if row["status"] in MEASURED else row["status"]
        grid[row["backend"]][f"{row['tol']:.3g}"] = cell
    # Of a backend's inaccurate rows, the tightest one speaks for all.
    faults = {
        (row["backend"], row["status"] == "inaccurate" or row["reason"]): row
        for row in by_tolerance
    }
    title = f"gradient error by tolerance (! is inaccurate), {setting}"
    yield Table(list(grid.values()), text.WORDS, (), title, text.reasons(faults.values(), []))


def _cells(row: Row, baseline: float | None) -> dict[str, str]:
    return {name: row[name] for name in ("rank", "backend", "status")} | {
        "warm": text.seconds(row["median_s"]),
        "±": text.spread(row),
        "× baseline": text.multiple(row, baseline),
        "gradient error": text.main_error(row),
        "tol": Number(f"{row['tol']:g}", row["tol"]) if row["median_s"] else "",
        "work": text.work(row),
        "memory": text.memory(row),
    }
