"""The records of `odearena track`. docs/history.md describes the format.

Each is a file with a name of its own, and none is ever changed. So jobs that share a folder or a
git branch cannot overwrite each other's.
"""

import math
import re
import uuid
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, get_args

from odearena.base.errors import InputError, one_line
from odearena.stats.noise import RatioEstimate
from odearena.store.formats import read_json, write_json
from odearena.store.measurement import RowKey
from odearena.store.variables import LOOP_FLAG

FORMAT = 1
# The base is the last commit that was recorded, the release, or one that the chain left in doubt.
Purpose = Literal["chain", "release", "check"]


@dataclass(frozen=True)
class Commit:
    id: str
    subject: str
    # The latest time of it and its ancestors, and their number. Neither falls along a branch.
    time: int
    depth: int
    facts: dict[str, dict[str, str]]  # the versions, flags and problems that it was measured with

    @property
    def date(self) -> datetime:
        return datetime.fromtimestamp(self.time, UTC)


@dataclass(frozen=True)
class Reading:
    """A row on one side."""

    status: str  # or "gone"
    values: dict[str, float] = field(default_factory=dict)  # by check
    reference_error: float = 0.0
    definition: str = ""  # values of different ones cannot be compared
    reason: str = ""


@dataclass(frozen=True)
class RecordedRow:
    base: Reading | None
    head: Reading
    ratios: dict[str, RatioEstimate]  # of the times that took turns
    verdicts: dict[str, str]  # of the other checks that were gated, unless they are `unchanged`
    ungated: list[str]
    # Of the same ratios, without the allowance for an odd process that few rounds need.
    usual_errors: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    purpose: Purpose
    recorded: str  # in ISO 8601 and UTC, so that it sorts
    machine: str
    risk: float  # at which a time was called slower or faster
    base: Commit | None  # None at the start of a history
    head: Commit
    commits: list[tuple[str, str]]  # the latest of those after the base, with their subjects
    count: int  # of all those
    rows: dict[RowKey, RecordedRow]
    added: list[str] = field(default_factory=list)  # flags that odearena set for the backends


def add_record(folder: Path, record: Record) -> Path:
    stamp = re.sub(r"\D", "", record.recorded)[:14]
    path = folder / "records" / f"{stamp}-{record.head.id[:10]}-{uuid.uuid4().hex[:8]}.json"
    rows = [{"row": key, **asdict(row)} for key, row in record.rows.items()]
    sides = {side: c and asdict(c) for side, c in (("base", record.base), ("head", record.head))}
    write_json(path, _rounded({"format": FORMAT, **vars(record), **sides, "rows": rows}))
    return path


def read_records(folder: Path) -> tuple[list[Record], list[str]]:
    """Those at any depth, as they were made; and why any other was skipped."""
    records, skipped = [], []
    paths = {path.name: path for path in folder.rglob("*.json") if path.parent.name == "records"}
    for _, path in sorted(paths.items()):
        try:
            records.append(_read(path))
        except InputError as error:
            skipped.append(str(error))
    return sorted(records, key=lambda each: each.recorded), skipped


def _rounded(value: Any) -> Any:
    """Five digits, since a branch keeps every record for good."""
    if isinstance(value, dict):
        return {k: each if k == "row" else _rounded(each) for k, each in value.items()}
    if isinstance(value, list):
        return [*map(_rounded, value)]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _read(path: Path) -> Record:
    found = read_json(path)
    try:
        if found["format"] != FORMAT:
            cause = f"has format {found['format']}, and this odearena reads {FORMAT}"
            raise InputError(f"{path}: {cause}; upgrade odearena")
        if found["purpose"] not in get_args(Purpose):
            raise ValueError(f"unknown purpose {found['purpose']!r}")
        base = found["base"] and _commit(found["base"])
        return Record(
            found["purpose"],
            str(found["recorded"]),
            str(found["machine"]),
            _number(found["risk"]),
            base or None,
            _commit(found["head"]),
            [(str(id), str(subject)) for id, subject in found["commits"]],
            int(found["count"]),
            {_row_key(*each["row"]): _row(each) for each in found["rows"]},
            [*map(str, found.get("added", _implied_flags(found["head"])))],
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, OSError) as error:
        raise InputError(f"{path}: is not a whole record ({one_line(error)})") from None


def _implied_flags(commit: dict[str, Any]) -> list[str]:
    """A record without `added` says only whether the loop flag was on."""
    is_on = commit["facts"].get("flag", {}).get("XLA loop flag") == "on"
    return [f"XLA_FLAGS={LOOP_FLAG}"] if is_on else []


def _commit(found: dict[str, Any]) -> Commit:
    facts = {kind: {k: str(v) for k, v in own.items()} for kind, own in found["facts"].items()}
    commit = Commit(
        str(found["id"]), str(found["subject"]), int(found["time"]), int(found["depth"]), facts
    )
    str(commit.date)  # raises if there is no such day
    return commit


def _row_key(*parts: Any) -> RowKey:
    kinds = (str, str, str, str, str, float, int, str)
    return RowKey._make(kind(part) for kind, part in zip(kinds, parts, strict=True))


def _row(found: dict[str, Any]) -> RecordedRow:
    ratios = {
        check: RatioEstimate(
            _number(each["mean"], least=-50),
            _number(each["standard_error"], least=1e-6),
            _number(each["freedom"], least=1),
        )
        for check, each in found["ratios"].items()
    }
    base, head = found["base"] and _reading(found["base"]), _reading(found["head"])
    if not all(side and side.values[check] > 0 for side in (base, head) for check in ratios):
        raise ValueError("a ratio has no times")
    usual = {check: _number(each) for check, each in found["usual_errors"].items()}
    rest = dict(found["verdicts"]), list(found["ungated"]), usual
    return RecordedRow(base or None, head, ratios, *rest)


def _reading(found: dict[str, Any]) -> Reading:
    values = {check: _number(x) for check, x in found["values"].items() if x is not None}
    texts = (str(found[name]) for name in ("definition", "reason"))
    return Reading(str(found["status"]), values, _number(found["reference_error"] or 0), *texts)


def _number(value: Any, least: float = 0.0) -> float:
    if not least <= (number := float(value)) < math.inf:
        raise ValueError(f"{value!r} is out of range")
    return number
