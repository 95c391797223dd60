"""The checks that the gate makes on each row, and the user's thresholds and accepted changes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from odearena.report.tables import cells
from odearena.store.columns import COLUMNS, ERRORS
from odearena.store.measurement import RowKey

CheckGroup = Literal["time", "error", "work", "memory"]


@dataclass(frozen=True)
class Check:
    """One value that is compared between the two sides."""

    name: str
    group: CheckGroup
    column: str  # of a row, which holds the value
    limit: float  # the default threshold, as head over base
    slack: float = 0.0  # a difference up to this never counts, in the column's unit

    def show(self, value: float) -> str:
        """The value as a summary writes it."""
        match self.group:
            case "time":
                return cells.seconds(value)
            case "error":
                return cells.error(value)
            case "work":
                return f"{value:,.0f}"
            case "memory":
                return f"{value:,.1f} MB"


# A script's tolerances hold for its whole training, though its first call may be too easy to show
# what a looser one costs. So they are checked themselves.
TOLERANCES = (Check("rtol", "error", "tol", 1.0), Check("atol", "error", "atol", 1.0))
CHECKS = {
    check.name: check
    for check in (
        Check("warm", "time", "median_s", 1.10),
        Check("cold", "time", "first_call_s", 1.5, slack=0.02),
        *(Check(name, "error", name, 2.0) for name in ERRORS),
        *TOLERANCES,
        Check("steps", "work", "steps", 1.05),
        Check("rate_evaluations", "work", "rate_evaluations", 1.05),
        Check("evaluations", "work", "evaluations", 1.05, slack=1),
        Check("call_memory", "memory", "call_memory_mb", 1.25, slack=5),
        Check("peak_memory", "memory", "peak_memory_mb", 1.25, slack=50),
        Check("device_memory", "memory", "device_memory_mb", 1.25, slack=5),
    )
}
# All that a threshold can name: the groups, and then the checks.
NAMES = (*dict.fromkeys(check.group for check in CHECKS.values()), *CHECKS)


def negligible_error(check: Check, row: RowKey, reference_error: float) -> float:
    """The error below which a row is as accurate as was asked for, and its size is only chance."""
    if check.group != "error" or check in TOLERANCES:
        return 0.0
    # In float32, rounding adds up to about 1e-5 whatever the tolerance.
    # The key of a script's own call has no tolerance, so it is held to a tight one.
    asked_for = min(row.tol or 1e-9, 1e-5) if row.dtype == "float64" else 1e-5
    if COLUMNS[check.column] == "fit error":  # it also depends on where the optimiser stops
        asked_for *= 10
    return max(asked_for, reference_error)


@dataclass(frozen=True)
class _RuleForRows:
    place: str  # where the user wrote it, for messages
    wanted: Mapping[str, str | float]  # by a field of RowKey; a string may have * and ?

    def matches(self, row: RowKey) -> bool:
        for name, wanted in self.wanted.items():
            value = getattr(row, name)
            is_pattern_match = isinstance(wanted, str) and fnmatchcase(value, wanted)
            if value != wanted and not is_pattern_match:
                return False
        return True


@dataclass(frozen=True)
class Threshold(_RuleForRows):
    """The user's thresholds for the rows that match."""

    limits: Mapping[str, float]  # by the name of a check or a group


@dataclass(frozen=True)
class Acceptance(_RuleForRows):
    """A change that the user intends in the rows that match."""

    checks: tuple[str, ...]  # the names of checks or groups, or "status"
    reason: str
    up_to: float = math.inf  # the largest ratio that it covers
    base: str = ""  # the start of the hash that the base must have


@dataclass(frozen=True)
class Rules:
    """All of the user's thresholds and accepted changes."""

    thresholds: tuple[Threshold, ...] = ()  # the last one that matches a row holds
    acceptances: tuple[Acceptance, ...] = ()

    def limit(self, check: Check, row: RowKey) -> float:
        """The check's threshold for that row, as a ratio. It is infinite if the check is off."""
        for rule in reversed(self.thresholds):
            limit = rule.limits.get(check.name, rule.limits.get(check.group))
            if limit is not None and rule.matches(row):
                return limit
        return check.limit

    def time_limit(self, check: Check, row: RowKey, seconds: float) -> float:
        """The threshold for a time of about that length, which takes the check's slack in."""
        return max(self.limit(check, row), 1 + check.slack / seconds)

    def acceptance(
        self, check: str, row: RowKey, ratio: float | None, base_commit: str
    ) -> Acceptance | None:
        """The first rule that accepts a change of that ratio in the row's check, if any does."""
        names = {check}
        if check in CHECKS:
            names.add(CHECKS[check].group)
        for rule in self.acceptances:
            applies = rule.matches(row) and base_commit.startswith(rule.base)
            if applies and not names.isdisjoint(rule.checks) and (ratio or 0) <= rule.up_to:
                return rule
        return None
