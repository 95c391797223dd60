"""The rows of a script that compete with its own call. docs/scripts.md gives the rules."""

from collections.abc import Iterator
from typing import Any

from odearena.report.evidence import Evidence, Row, grouped, having
from odearena.report.ranking import fastest_first, shown_error
from odearena.store.columns import YOURS

# A backend stands in for the script's call if its error is within this factor of that call's.
_ABOUT_AS_ACCURATE = 3
_ROUNDING = {"float32": 1e-5, "float64": 1e-12}
# Where the script's own call is wrong, an error within this many tolerances counts as right.
_AS_ASKED = 100


class ScriptRivals:
    """The rows of one measure of one script, on one machine and one number of cores.

    Attributes:
        yours: The row of the script's own call, unless the run was stopped before it.
        others: The other rows.
        accurate: Those of them that could take its place, one for each backend, the fastest first.
    """

    def __init__(self, rows: list[Row], target: float | None) -> None:
        self.rows = rows
        self.about: dict[str, Any] = rows[0]["about"]["script"]
        self.measure: str = rows[0]["measure"]
        self.yours = next(iter(having(rows, backend=YOURS)), None)
        self.others = [row for row in rows if row is not self.yours]
        right = having(self.others, status="ok")
        within = [row for row in right if shown_error(row) <= (target or self._allowed_error(row))]
        best_of_each = [fastest_first(alike)[0] for alike in grouped(within, "backend")]
        self.accurate = fastest_first(best_of_each)

    def _allowed_error(self, row: Row) -> float:
        yours = self.yours
        least = max(_ROUNDING[row["dtype"]], row["error_floor"] or 0)
        if yours is None or yours["status"] != "ok":
            return float(max(_AS_ASKED * row["tol"], least))
        return float(max(_ABOUT_AS_ACCURATE * shown_error(yours), yours["tol"], least))

    @property
    def within_library(self) -> list[Row]:
        libraries = self.about["libraries"]
        return [row for row in self.accurate if libraries[row["backend"]] == self.about["library"]]

    @property
    def within_framework(self) -> list[Row]:
        return having(self.accurate, framework=self.about["framework"])

    @property
    def leaders(self) -> list[Row]:
        """The distinct rows that the answer names."""
        scopes = (self.within_library, self.within_framework, self.accurate)
        return list({rows[0]["key"]: rows[0] for rows in scopes if rows}.values())


def script_rivals_in(evidence: Evidence) -> Iterator[ScriptRivals]:
    of_scripts = having(evidence.rows, is_script=True)
    for rows in grouped(of_scripts, "problem", "hardware", "variant", "measure"):
        yield ScriptRivals(rows, evidence.target)
