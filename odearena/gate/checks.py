"""What is compared in each row, and by how much it may grow unless the user says otherwise."""

from dataclasses import dataclass
from typing import Literal

from odearena.report.tables import cells
from odearena.store.columns import COLUMNS, columns_of

Group = Literal["time", "error", "work", "memory"]


@dataclass(frozen=True)
class Check:
    name: str
    group: Group
    column: str
    limit: float  # of head / base
    slack: float = 0.0  # a difference up to this never counts, in the column's unit

    def show(self, value: float | None) -> str:
        if value is None:
            return ""
        if self.group == "time":
            return cells.seconds(value)
        if self.group == "memory":
            return f"{value:,.1f} MB"
        return cells.error(value) if self.group == "error" else f"{value:,.0f}"


_ERRORS = (*columns_of("error"), *columns_of("fit error"))
CHECKS = {
    check.name: check
    for check in (
        Check("warm", "time", "median_s", 1.10),
        Check("cold", "time", "first_call_s", 1.5, slack=0.02),
        *(Check(name, "error", name, 2.0) for name in _ERRORS),
        Check("steps", "work", "steps", 1.05),
        Check("rate_evaluations", "work", "rate_evaluations", 1.05),
        Check("evaluations", "work", "evaluations", 1.05, slack=1),
        Check("call_memory", "memory", "call_memory_mb", 1.25, slack=5),
        Check("peak_memory", "memory", "peak_memory_mb", 1.25, slack=50),
        Check("device_memory", "memory", "device_memory_mb", 1.25, slack=5),
    )
}
NAMES = (*dict.fromkeys(check.group for check in CHECKS.values()), *CHECKS)  # groups come first


def negligible_error(check: Check, tol: float, dtype: str, reference_error: float) -> float:
    """An error below this is as good as was asked for, and its size is chance."""
    asked = min(tol, 1e-5) if dtype == "float64" else 1e-5  # float32's rounding adds up to that
    stopping = 10 if COLUMNS[check.column] == "fit error" else 1
    return max(stopping * asked, reference_error)
