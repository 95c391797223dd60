"""What a history holds, whether it comes from tracked commits or from stored runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from odearena.gate.differences import Difference
from odearena.gate.verdict import Finding, severity
from odearena.store.measurement import RowKey


class Snapshot(NamedTuple):
    """A tracked commit or a stored run. A history refers to it by its place in their list."""

    date: datetime
    commit: str  # empty for a run outside a repository
    subject: str  # of a tracked commit
    folder: str | None  # of a stored run
    machine: str
    changed: list[Difference]  # since the snapshot before it

    @property
    def is_run(self) -> bool:
        return self.folder is not None


class TrackedRatio(NamedTuple):
    """A time over that of the snapshot `origin`, with the ends of its interval."""

    value: float
    low: float
    high: float
    origin: int


@dataclass
class Series:
    """One row at each snapshot that has it. The outer keys are the names of checks."""

    status: dict[int, str] = field(default_factory=dict)
    values: dict[str, dict[int, float]] = field(default_factory=dict)  # as they were measured
    ratios: dict[str, dict[int, TrackedRatio]] = field(default_factory=dict)  # of tracked times


class Change(NamedTuple):
    """A step or a creep in one check of one row."""

    since: int  # the last snapshot with the old value
    at: int  # the first snapshot with the new value
    row_key: RowKey
    finding: Finding
    changed: list[Difference]  # what else differs between the two
    commits: Sequence[tuple[str, str]] = ()  # the latest commits between them, with their subjects
    length: int = 0  # the number of all commits between them
    is_creep: bool = False  # whether it passes the threshold only over several snapshots

    @property
    def verdict(self) -> str:
        return "creep" if self.is_creep else self.finding.verdict


@dataclass
class History:
    """Stored runs in order of time, followed by tracked commits in the order of their branch."""

    snapshots: list[Snapshot] = field(default_factory=list)
    rows: dict[RowKey, Series] = field(default_factory=dict)
    steps: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def name(self, number: int) -> str:
        """The short name of a snapshot."""
        snapshot = self.snapshots[number]
        return f"run {number + 1}" if snapshot.is_run else snapshot.commit[:10]

    @property
    def worst_first(self) -> list[Change]:
        return sorted(self.steps, key=lambda step: (severity(step.finding), -step.at))

    @property
    def has_several_settings(self) -> bool:
        return len({row_key.setting for row_key in self.rows}) > 1
