"""How the time grows with the number of parameters, and with the batch."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from odearena.report import cells as text
from odearena.report.cells import Comparison, Row
from odearena.report.series import on_setup
from odearena.results.measurement import ERROR_OF, MEASURED

AXES = {"parameters": "number of parameters", "batch": "batch size"}


class Scaling(NamedTuple):
    subject: str  # a problem, or a family of them
    axis: str
    rows: pd.DataFrame  # which differ only in their backend and along the axis

    @property
    def title(self) -> str:
        first = self.rows.iloc[0]
        batch = f", batch {first['batch']}" * bool(self.axis != "batch" and first["batch"] > 1)
        setting = f"{first['dtype']}, tol {first['tol']:g}{batch}{on_setup(self.rows)}"
        return f"{first['measure']} by {AXES[self.axis]}, {setting}"


def scalings(table: pd.DataFrame) -> Iterator[Scaling]:
    rows = table[(table["kind"] == "solver") & (table["measure"] != "fit")]
    for axis, keys in (("parameters", ["family", "batch"]), ("batch", ["problem"])):
        question = [*keys, "setup", "measure", "dtype", "tol"]
        for (subject, *_), alike in rows.groupby(question, sort=False):
            # Two problems of one size, as with a second option, would share a cell.
            ambiguous = (alike.groupby(axis)["problem_digest"].nunique() > 1).any()
            if alike[axis].nunique() > 1 and not ambiguous:
                once = alike.drop_duplicates(["backend", axis])
                yield Scaling(str(subject), axis, once.sort_values(axis, kind="stable"))


def scaling_table(scaling: Scaling) -> Comparison:
    grid: dict[str, dict[str, str]] = {}
    rows = scaling.rows.to_dict("records")
    for row in rows:
        cells = grid.setdefault(row["backend"], {"backend": row["backend"]})
        cells[f"{row[scaling.axis]:,}"] = _cell(row)
    loops = [
        (row["backend"], "it has no batching, so it loops")
        for row in rows
        if row["batching"] == "loop"
    ]
    reasons = text.reasons([*loops, *((row["backend"], row["reason"]) for row in rows)])
    title = f"{scaling.title}: warm time (error; ! is inaccurate)"
    return Comparison(
        scaling.subject,
        title,
        text.tidy(list(grid.values()), []),
        reasons + text.crowded(scaling.rows),
    )


def _cell(row: Row) -> str:
    if row["status"] not in MEASURED:
        return str(row["status"])
    error = max(row[ERROR_OF[row["measure"]]], row["error_floor"])
    return f"{text.seconds(row['median_s'])} ({error:.0e}{'!' * (row['status'] != 'ok')})"
