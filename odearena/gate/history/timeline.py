"""What a history holds, whether it comes from tracked commits or from stored runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from odearena.gate.differences import Difference
from odearena.gate.verdict import Finding, severity
from odearena.store.measurement import RowKey


class Point(NamedTuple):
    """A tracked commit, or a stored run."""

    date: datetime
    commit: str  # empty for a run outside a repository
    subject: str
    folder: str | None  # of a run
    machine: str
    changed: list[Difference]  # since the point before


class Ratio(NamedTuple):
    """A time over that at the point `origin`."""

    value: float
    low: float
    high: float
    origin: int


@dataclass
class Series:
    """One row, by the numbers of the points."""

    status: dict[int, str] = field(default_factory=dict)
    values: dict[str, dict[int, float]] = field(default_factory=dict)  # by check, as measured
    ratios: dict[str, dict[int, Ratio]] = field(default_factory=dict)  # of tracked times


class Step(NamedTuple):
    since: int  # the last point with the old value
    at: int  # the first with the new one
    row_key: RowKey
    finding: Finding
    changed: list[Difference]
    commits: Sequence[tuple[str, str]] = ()  # the latest of those between, with their subjects
    length: int = 0  # the number of all those
    is_creep: bool = False  # no single point has a change beyond the threshold

    @property
    def verdict(self) -> str:
        return "creep" if self.is_creep else self.finding.verdict


@dataclass
class History:
    points: list[Point] = field(default_factory=list)
    rows: dict[RowKey, Series] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def name(self, number: int) -> str:
        point = self.points[number]
        return point.commit[:10] if point.folder is None else f"run {number + 1}"

    @property
    def worst_first(self) -> list[Step]:
        return sorted(self.steps, key=lambda step: (severity(step.finding), -step.at))
