"""What a report says, whatever its format. All of it is plain text."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self


class Number(str):
    """Its value sorts it. With a `unit`, which may be "", the value also stands for it in CSV."""

    value: float
    unit: str | None

    def __new__(cls, text: str, value: float, unit: str | None = "") -> Self:
        number = super().__new__(cls, text)
        number.value, number.unit = float(value), unit
        return number

    def __reduce__(self) -> tuple[type[Self], tuple[str, float, str | None]]:
        return type(self), (str(self), self.value, self.unit)


@dataclass(frozen=True)
class Table:
    rows: Sequence[Mapping[str, str]]  # by column; a cell that is missing is empty
    left: Collection[str] | None = None  # the columns of words, if not all; numbers stand right
    optional: Collection[str] = ()  # columns that are left out if they are empty
    title: str = ""
    notes: Sequence[str] = ()

    @cached_property
    def columns(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [n for n in names if n not in self.optional or any(row.get(n) for row in self.rows)]

    @cached_property
    def cells(self) -> list[list[str]]:
        return [[row.get(name, "") for name in self.columns] for row in self.rows]

    def is_left(self, column: str) -> bool:
        return self.left is None or column in self.left


class Pick(NamedTuple):
    backend: str
    detail: str
    role: str = ""  # words before it, as "then"

    def __str__(self) -> str:
        return f"{self.role} {self.backend} ({self.detail})".lstrip()


class AnswerLine(NamedTuple):
    label: str
    remark: str
    picks: Sequence[Pick] = ()
    is_brief: bool = False  # it belongs to the short form of the answer too

    @property
    def text(self) -> str:
        named = "; ".join(map(str, self.picks))
        return f"{named}{'.' * bool(named)} {self.remark}".strip()


class Picture(NamedTuple):
    caption: str
    file: Path


class Interval(NamedTuple):
    """A backend's time over the fastest's."""

    backend: str
    ratio: float
    low: float
    high: float
    text: str


@dataclass
class Answer:
    problem: str
    setup: str  # if the report has several
    verdicts: list[AnswerLine]
    advice: str = ""  # a few sentences, to be read aloud
    subject: str = ""  # of the intervals, as "1,000 gradients"
    intervals: Sequence[Interval] = ()
    picture: Picture | None = None  # of those
    choice: str = ""  # the backend that is recommended
    table: Table | None = None  # of the leaders
    aside: str = ""  # the short form, if another setup of the same machine has the answer

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.problem, self.setup]))


@dataclass
class Summary:
    """Of a collection of problems."""

    table: Table
    ratios: dict[str, list[float]]  # each backend's time over the fastest's, where it is ok
    problems: int
    picture: Picture | None = None


@dataclass
class Section:
    """A problem, a family of problems, or a study."""

    title: str
    description: str = ""
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_study: bool = False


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
    summary: Summary | None = None
