"""What is compared in each row, and the user's thresholds and accepted changes."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from odearena.base.errors import InputError, suggest
from odearena.readers.section import Section, read_toml
from odearena.report.tables import cells
from odearena.store.columns import COLUMNS, DEVICES, DTYPES, ERRORS, MEASURES
from odearena.store.measurement import RowKey

Group = Literal["time", "error", "work", "memory"]
GATE_FILE = "odearena-gate.toml"
_CHOICES = {"measure": tuple(MEASURES), "device": DEVICES, "dtype": DTYPES}
_FORMS = 'a growth such as "10%", a factor such as "2x", or "off"'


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


CHECKS = {
    check.name: check
    for check in (
        Check("warm", "time", "median_s", 1.10),
        Check("cold", "time", "first_call_s", 1.5, slack=0.02),
        *(Check(name, "error", name, 2.0) for name in ERRORS),
        Check("steps", "work", "steps", 1.05),
        Check("rate_evaluations", "work", "rate_evaluations", 1.05),
        Check("evaluations", "work", "evaluations", 1.05, slack=1),
        Check("call_memory", "memory", "call_memory_mb", 1.25, slack=5),
        Check("peak_memory", "memory", "peak_memory_mb", 1.25, slack=50),
        Check("device_memory", "memory", "device_memory_mb", 1.25, slack=5),
    )
}
NAMES = (*dict.fromkeys(check.group for check in CHECKS.values()), *CHECKS)  # groups come first


def negligible_error(check: Check, row: RowKey, reference_error: float) -> float:
    """An error below this is as good as was asked for, and its size is chance."""
    if check.group != "error":
        return 0.0
    # float32's rounding adds up to 1e-5.
    asked = min(row.tol, 1e-5) if row.dtype == "float64" else 1e-5
    stopping = 10 if COLUMNS[check.column] == "fit error" else 1
    return max(stopping * asked, reference_error)


@dataclass(frozen=True)
class _Selection:
    place: str
    wanted: Mapping[str, Any]

    def matches(self, row: RowKey) -> bool:
        def fits(value: Any, wanted: Any) -> bool:
            return value == wanted or (isinstance(wanted, str) and fnmatchcase(value, wanted))

        return all(fits(getattr(row, name), wanted) for name, wanted in self.wanted.items())


@dataclass(frozen=True)
class Threshold(_Selection):
    limits: Mapping[str, float]  # by the name of a check or a group


@dataclass(frozen=True)
class Acceptance(_Selection):
    checks: tuple[str, ...]  # or groups, or "status"
    reason: str
    up_to: float
    base: str  # the start of the base's commit, or empty for any


@dataclass(frozen=True)
class Rules:
    thresholds: tuple[Threshold, ...] = ()  # the last that matches holds
    acceptances: tuple[Acceptance, ...] = ()

    def limit(self, check: Check, row: RowKey) -> float:
        for rule in reversed(self.thresholds):
            limit = rule.limits.get(check.name, rule.limits.get(check.group))
            if limit is not None and rule.matches(row):
                return limit
        return check.limit

    def time_limit(self, check: Check, row: RowKey, seconds: float) -> float:
        """With the check's slack, for a time of about that length."""
        return max(self.limit(check, row), 1 + check.slack / seconds)

    def acceptance(
        self, check: str, row: RowKey, ratio: float | None, base_commit: str
    ) -> Acceptance | None:
        names = {check, CHECKS[check].group if check in CHECKS else check}
        for rule in self.acceptances:
            applies = rule.matches(row) and base_commit.startswith(rule.base)
            if applies and names & set(rule.checks) and (ratio or 0) <= rule.up_to:
                return rule
        return None


def read_rules(file: Path | None, flags: Sequence[str]) -> Rules:
    """Flags come after the file's [thresholds], and before its rules for single rows."""
    section = read_toml(file) if file else Section(Path(), {})
    section.allow("thresholds", "row", "accept")
    general = section.table("thresholds")
    general.allow(*NAMES)
    thresholds = [Threshold(general.place(), {}, _limits(general)), *map(_flag, flags)]
    for entry in _entries(section, "row"):
        entry.allow(*RowKey._fields, *NAMES)
        if not (limits := _limits(entry)):
            raise entry.error(None, 'sets no threshold; add one, as in warm = "30%"')
        thresholds.append(Threshold(entry.place(), _wanted(entry), limits))
    return Rules(tuple(thresholds), tuple(map(_acceptance, _entries(section, "accept"))))


def find_gate_file() -> Path | None:
    """In the current folder, or in one above it within the repository."""
    folders = [Path.cwd(), *Path.cwd().parents]
    top = next((k for k, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    files = (Path(*[".."] * k, GATE_FILE) for k in range(top + 1))
    return next((file for file in files if file.exists()), None)


def _entries(section: Section, key: str) -> Iterator[Section]:
    wanted = f"tables, each headed [[{key}]]"
    for number, entry in enumerate(section.get(key, (list,), wanted) if key in section else [], 1):
        if not isinstance(entry, dict):
            raise section.error(key, f"should be {wanted}")
        yield Section(section.file, entry, (f"{key} {number}",))


def _wanted(entry: Section) -> dict[str, Any]:
    def read(key: str) -> Any:
        if key in _CHOICES:
            return entry.choice(key, _CHOICES[key])
        return entry.number(key) if key in ("tol", "batch") else entry.text(key)

    return {key: read(key) for key in RowKey._fields if key in entry}


def _limits(entry: Section) -> dict[str, float]:
    return {key: _factor_in(entry, key) for key in NAMES if key in entry}


def _factor_in(entry: Section, key: str) -> float:
    return _factor(entry.get(key, (str,), _FORMS), entry.place(key))


def _factor(text: str, place: str) -> float:
    """A bare number is refused, since 1.5 could mean 50% or 150% more."""
    if text.strip().lower() == "off":
        return math.inf
    if found := re.fullmatch(r"\s*\+?([0-9]+\.?[0-9]*|\.[0-9]+)\s*([%xX×])\s*", text):
        factor = 1 + float(found[1]) / 100 if found[2] == "%" else float(found[1])
        if factor >= 1:
            return factor
    raise InputError(f"{place}: should be {_FORMS}, not {text!r}")


def _flag(text: str) -> Threshold:
    name, _, amount = text.rpartition("=")
    name, place = name.strip() or "time", f"--threshold {text}"
    if name not in NAMES:
        raise InputError(f"{place}: unknown check {name!r}; {suggest(name, NAMES)}")
    return Threshold(place, {}, {name: _factor(amount, place)})


def _acceptance(entry: Section) -> Acceptance:
    entry.allow(*RowKey._fields, "check", "reason", "up_to", "base")
    given = entry.get("check", (str, list), 'a check such as "warm", or a list of them')
    checks, valid = [given] if isinstance(given, str) else given, ("status", *NAMES)
    for check in checks or [""]:
        if check not in valid:
            raise entry.error("check", f"unknown check {check!r}; {suggest(str(check), valid)}")
    if not (reason := entry.text("reason").strip()):
        raise entry.error("reason", "is empty; say why the change is intended")
    base = entry.text("base").strip().lower() if "base" in entry else ""
    if "base" in entry and not re.fullmatch("[0-9a-f]{7,64}", base):
        raise entry.error("base", "should be a commit's hash, or its first 7 digits or more")
    up_to = _factor_in(entry, "up_to") if "up_to" in entry else math.inf
    return Acceptance(entry.place(), _wanted(entry), tuple(checks), reason, up_to, base)
