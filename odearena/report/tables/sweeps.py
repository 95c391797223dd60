"""The tables of sweeps: time against the error, the number of parameters, and the batch."""

from collections.abc import Iterator
from typing import NamedTuple

from odearena.report.document import Number, Table
from odearena.report.evidence import Row, distinct, grouped, having, measured
from odearena.report.ranking import at_target, fastest_first, ranked, shown_error
from odearena.report.tables import cells as text
from odearena.store.columns import DEFAULT_TARGETS
from odearena.store.measurement import MEASURED

AXES = {
    "experiments": "number of experiments",
    "parameters": "number of parameters",
    "states": "number of states",
    "batch": "batch size",
}
# What the rows along each axis have in common. The parameters may grow with the states.
ALONG = {
    "experiments": ("family", "batch", "parameters", "states"),
    "parameters": ("family", "batch", "experiments"),
    "states": ("family", "batch", "experiments", "parameters"),
    "batch": ("problem",),
}


def sweeps(rows: list[Row], target: float | None) -> Iterator[list[Row]]:
    """The solvers' gradients at several tolerances, or at one if a target was asked for."""
    gradients = having(rows, measure="gradient", kind="solver", is_tuned=False)
    for sweep in grouped(gradients, "problem", "setup", "dtype", "batch"):
        has_no_errors = having(sweep, status="unscored") and not measured(sweep)
        if (len(distinct(sweep, "tol")) > 1 or target) and not has_no_errors:
            yield sweep


def precision_tables(sweep: list[Row], target: float | None) -> Iterator[Table]:
    first = sweep[0]
    target = target or DEFAULT_TARGETS[first["dtype"]]
    setting = first["dtype"] + f", batch {first['batch']}" * (first["batch"] > 1)
    setting += first["on_setup"]
    best = ranked(at_target(sweep, target), by_time=True)
    title = f"time to a gradient error of {target:g}, {setting}"
    baseline = text.baseline_of(best)
    cells, optional = (
        [_cells(row, baseline) for row in best],
        ["ratio", "× baseline", "work", "memory"],
    )
    yield Table(cells, text.WORDS, optional, title, [*text.ties(best), *text.reasons([], best)])

    by_tolerance = sorted(sweep, key=lambda row: -row["tol"])
    blank = {f"{row['tol']:.3g}": "" for row in by_tolerance}
    grid = {row["backend"]: {"backend": row["backend"]} | blank for row in best}
    for row in by_tolerance:
        shown = text.main_error(row) + "!" * (row["status"] == "inaccurate")
        cell = Number(shown, shown_error(row), None) if row["status"] in MEASURED else row["status"]
        grid[row["backend"]][f"{row['tol']:.3g}"] = cell
    # Of a backend's rows with too large an error, the tightest one speaks for all.
    faults = {
        (row["backend"], row["status"] in MEASURED or row["reason"]): row
        for row in by_tolerance
        if row["reason"]
    }
    title = f"gradient error by tolerance (! is inaccurate), {setting}"
    yield Table(list(grid.values()), text.WORDS, (), title, text.reasons(faults.values(), []))


def _cells(row: Row, baseline: Row | None) -> dict[str, str]:
    return {name: row[name] for name in ("rank", "backend", "status")} | {
        "warm": text.seconds(row["median_s"]),
        "±": text.spread(row),
        "ratio": text.over_the_fastest(row),
        "× baseline": text.multiple(row, baseline),
        "gradient error": text.main_error(row),
        "tol": text.tolerance(row),
        "work": text.work(row),
        "memory": text.memory(row),
    }


class Scaling(NamedTuple):
    subject: str  # a problem, or a family of them
    axis: str
    rows: list[Row]  # which differ only in their backend and along the axis

    @property
    def title(self) -> str:
        first = self.rows[0]
        batch = f", batch {first['batch']}" * (self.axis != "batch" and first["batch"] > 1)
        setting = f"{first['dtype']}, {first['accuracy']}{batch}{first['on_setup']}"
        return f"{first['measure']} by {AXES[self.axis]}, {setting}"


def scalings(rows: list[Row]) -> Iterator[Scaling]:
    rows = [row for row in having(rows, kind="solver") if row["measure"] != "fit"]
    for axis, keys in ALONG.items():
        known = (row for row in rows if row[axis])  # an early run has no count of the states
        for alike in grouped(known, *keys, "setup", "measure", "search", "dtype", "accuracy"):
            sizes = grouped(alike, axis)
            # Two problems of one size, as with a second option, would share a cell.
            if len(sizes) > 1 and all(len(distinct(own, "problem_digest")) == 1 for own in sizes):
                once = [own[0] for own in grouped(alike, "backend", axis)]
                yield Scaling(alike[0][keys[0]], axis, sorted(once, key=lambda row: row[axis]))


def scaling_table(scaling: Scaling) -> Table:
    rows = scaling.rows
    blank = {f"{row[scaling.axis]:,}": "" for row in rows}
    grid = {row["backend"]: {"backend": row["backend"]} | blank for row in rows}
    for row in rows:
        grid[row["backend"]][f"{row[scaling.axis]:,}"] = _cell(row)
    looping = {"reason": "it has no batching, so it loops"}
    reasons = text.reasons([*(row | looping for row in having(rows, batching="loop")), *rows], rows)
    title = f"{scaling.title}: warm time (error; ! is inaccurate)"
    orders = [_order(own, scaling.axis) for own in grouped(having(rows, status="ok"), scaling.axis)]
    return Table(list(grid.values()), text.WORDS, (), title, [*filter(None, orders), *reasons])


def _order(rows: list[Row], axis: str) -> str:
    """The ranking by time at one size."""
    first, *others = fastest_first(rows)
    behind = (f"{row['backend']} {text.with_interval(row['versus'], '×')}" for row in others)
    return (
        f"at {first[axis]:,}, {first['backend']} is the fastest; then {', '.join(behind)}"
        * bool(others)
    )


def _cell(row: Row) -> str:
    if row["status"] == "unscored":
        return Number(f"{text.seconds(row['median_s'])} (unscored)", row["median_s"], None)
    if row["status"] not in MEASURED:
        return str(row["status"])
    error = f"{shown_error(row):.0e}{'!' * (row['status'] != 'ok')}"
    return Number(f"{text.seconds(row['median_s'])} ({error})", row["median_s"], None)
