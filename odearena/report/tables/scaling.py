"""How the time grows with the number of parameters, and with the batch."""

from collections.abc import Iterator
from typing import NamedTuple

from odearena.report.evidence import Row, distinct, grouped, having
from odearena.report.ranking import shown_error
from odearena.report.tables import cells as text
from odearena.report.tables.table import Number, Table
from odearena.store.measurement import MEASURED

AXES = {"parameters": "number of parameters", "batch": "batch size"}


class Scaling(NamedTuple):
    subject: str  # a problem, or a family of them
    axis: str
    rows: list[Row]  # which differ only in their backend and along the axis

    @property
    def title(self) -> str:
        first = self.rows[0]
        batch = f", batch {first['batch']}" * (self.axis != "batch" and first["batch"] > 1)
        setting = f"{first['dtype']}, tol {first['tol']:g}{batch}{first['on_setup']}"
        return f"{first['measure']} by {AXES[self.axis]}, {setting}"


def scalings(rows: list[Row]) -> Iterator[Scaling]:
    rows = [row for row in having(rows, kind="solver") if row["measure"] != "fit"]
    for axis, keys in (("parameters", ["family", "batch"]), ("batch", ["problem"])):
        for alike in grouped(rows, *keys, "setup", "measure", "dtype", "tol"):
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
    return Table(list(grid.values()), text.WORDS, (), title, reasons)


def _cell(row: Row) -> str:
    if row["status"] == "unscored":
        return Number(f"{text.seconds(row['median_s'])} (unscored)", row["median_s"], None)
    if row["status"] not in MEASURED:
        return str(row["status"])
    error = f"{shown_error(row):.0e}{'!' * (row['status'] != 'ok')}"
    return Number(f"{text.seconds(row['median_s'])} ({error})", row["median_s"], None)
