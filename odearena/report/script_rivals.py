"""The rows of a script that compete with its own call. docs/scripts.md gives the rules."""

from collections.abc import Callable, Iterator
from typing import Any

from odearena.report.evidence import Evidence, Row, grouped, having
from odearena.report.ranking import fastest_first, shown_error
from odearena.report.recommendation import (
    DEFAULT_CALLS,
    Recommendation,
    calls_to_overtake,
    starts_sooner,
)
from odearena.store.columns import ROUNDING_ERRORS, YOURS

# A backend stands in for the script's call if its error is within this factor of that call's.
_ABOUT_AS_ACCURATE = 3
# Where the script's own call is wrong, an error within this many tolerances counts as right.
_AS_ASKED = 100


class ScriptRivals:
    """The rows of one measure of one script, on one machine and one number of cores.

    Attributes:
        yours: The row of the script's own call, unless the run was stopped before it.
        others: The other rows.
        accurate: Those of them that could take its place, one for each backend, with `TOTAL`.
            The first is the soonest done with `calls` calls. The baseline is not among them.
    """

    def __init__(self, rows: list[Row], target: float | None, calls: int | None = None) -> None:
        self.calls = calls or DEFAULT_CALLS
        self.rows = rows
        self.about: dict[str, Any] = rows[0]["about"]["script"]
        self.measure: str = rows[0]["measure"]
        self.yours = next(iter(having(rows, backend=YOURS)), None)
        self.others = [row for row in rows if row is not self.yours]
        self._target = target
        right = having(self.others, status="ok", is_baseline=False)
        within = [row for row in right if self._is_accurate(row)]
        best_of_each = [fastest_first(alike)[0] for alike in grouped(within, "backend")]
        self._colds = {row["backend"]: row for row in rows if row["cold"] and row["first_call_s"]}
        self.accurate = Recommendation(best_of_each, self._colds, self.calls).rows

    def totals(self, row: Row) -> tuple[Row, Row]:
        """The script's own call and that row, each with its time for all the calls."""
        assert self.yours is not None
        rows = Recommendation([self.yours, row], self._colds, self.calls).rows
        (yours,) = having(rows, backend=YOURS)
        (other,) = having(rows, key=row["key"])
        return yours, other

    def calls_to_pay(self, row: Row) -> int:
        """The number of calls after which that faster row has made up for its longer compiling."""
        yours, other = self.totals(row)
        is_later = starts_sooner(yours, other) and other["median_s"] < yours["median_s"]
        return calls_to_overtake(other, yours) if is_later else 0

    def _is_accurate(self, row: Row) -> bool:
        """Whether the row's error is small enough for it to take the place of the script's call."""
        if self._target:
            return shown_error(row) <= self._target
        return row["is_tuned"] or shown_error(row) <= self._allowed_error(row)

    def _allowed_error(self, row: Row) -> float:
        """The largest for a row with a fixed tolerance, which can only come near that call's."""
        yours = self.yours
        least = max(ROUNDING_ERRORS[row["dtype"]], row["error_floor"] or 0)
        if yours is None or yours["status"] != "ok":
            return float(max(_AS_ASKED * row["tol"], least))
        return float(max(_ABOUT_AS_ACCURATE * shown_error(yours), yours["tol"], least))

    def within_library(self, rows: list[Row]) -> list[Row]:
        libraries = self.about["libraries"]
        return [row for row in rows if libraries[row["backend"]] == self.about["library"]]

    def within_framework(self, rows: list[Row]) -> list[Row]:
        return having(rows, framework=self.about["framework"])

    @property
    def scopes(self) -> list[Callable[[list[Row]], list[Row]]]:
        """Each keeps the rows that one line of the answer chooses from."""
        if self.about["framework"] == "numpy":  # whose libraries share no function
            return [self.within_library, list]
        return [self.within_library, self.within_framework, list]

    @property
    def leaders(self) -> list[Row]:
        """The distinct rows that the answer names."""
        best = [row for within in self.scopes for row in within(self.accurate)[:1]]
        return list({row["key"]: row for row in best}.values())


def script_rivals_in(evidence: Evidence) -> Iterator[ScriptRivals]:
    of_scripts = having(evidence.rows, is_script=True)
    for rows in grouped(of_scripts, "problem", "hardware", "variant", "measure"):
        yield ScriptRivals(rows, evidence.target, evidence.calls)
