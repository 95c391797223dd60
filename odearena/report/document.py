"""What a report says, whatever its format. All of it is plain text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from odearena.report.tables.table import Table


class Pick(NamedTuple):
    backend: str
    detail: str
    role: str = ""  # words before it, as "tied with"
    is_baseline: bool = False

    def __str__(self) -> str:
        return f"{self.role} {self.backend} ({self.detail})".lstrip()


class Verdict(NamedTuple):
    label: str
    remark: str
    picks: Sequence[Pick] = ()

    @property
    def text(self) -> str:
        named = "; ".join(map(str, self.picks))
        return f"{named}{'.' * bool(named)} {self.remark}".strip()


class Answer(NamedTuple):
    problem: str
    setup: str  # if the report has several
    verdicts: list[Verdict]

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.problem, self.setup]))


class Picture(NamedTuple):
    caption: str
    file: Path


@dataclass
class Section:
    """A problem, a family of problems, or a study."""

    title: str
    description: str = ""
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Source(NamedTuple):
    """How a run or a study was made."""

    title: str
    facts: list[tuple[str, str]]


@dataclass
class Document:
    title: str
    overview: Table | None  # of the last answers, which are by problem, if they are many
    answers: list[Answer]
    notes: list[str]  # that bear on the answers
    sections: list[Section]
    legend: list[str]
    sources: list[Source]
    backends: list[str]
    is_long: bool
