"""What a report says, whatever its format. All of it is plain text."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self


class Number(str):
    """A cell that is sorted by its value. CSV has that value too, unless the `unit` is None."""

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

    @property
    def is_command(self) -> bool:
        return not self.picks and self.remark.startswith(("odearena ", "odearena.export("))


class Picture(NamedTuple):
    caption: str
    file: Path


class Interval(NamedTuple):
    """A backend's time as a multiple of the shortest, with the ends of its interval."""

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

    @property
    def brief_lines(self) -> list[AnswerLine]:
        """The lines of the short form."""
        return [line for line in self.verdicts if line.is_brief]

    @property
    def detail_lines(self) -> list[AnswerLine]:
        """The lines that the short form leaves out."""
        return [line for line in self.verdicts if not line.is_brief]


Tone = Literal["best", "near", "behind", "far", "wrong", "absent"]


class GridCell(NamedTuple):
    """How one library did on one problem."""

    text: str
    tone: Tone
    backend: str = ""  # the one that the text is about
    slowdown: float | None = None
    has_wrong_sibling: bool = False  # another backend of the library is silently wrong

    @property
    def marked(self) -> str:
        return f"{self.text} †" if self.has_wrong_sibling else self.text


class GridRow(NamedTuple):
    """One problem on one machine. `cells` has those libraries that were tried on it."""

    answer: Answer
    description: str
    size: str
    cells: dict[str, GridCell]

    def place_of(self, library: str) -> int:
        """The library's place in this row, from 0 for the best. Failures come last."""

        def order(name: str) -> tuple[bool, float]:
            cell = self.cells[name]
            return cell.tone != "best", cell.slowdown or math.inf

        return sorted(self.cells, key=order).index(library)


@dataclass
class Grid:
    """The problems by their kind of model, against the libraries."""

    libraries: list[str]
    kinds: dict[str, list[GridRow]]
    caption: str
    notes: list[str]


@dataclass
class Summary:
    """How many problems of a collection each backend solved, and how fast."""

    table: Table
    ratios: dict[str, list[float]]  # each backend's slowdowns, on the problems that it solved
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
    overview: Table | None  # the grid's short form, for a terminal
    answers: list[Answer]
    notes: list[str]  # that bear on the answers
    sections: list[Section]
    legend: list[str]
    sources: list[Source]
    backends: list[str]
    is_long: bool
    summary: Summary | None = None
    grid: Grid | None = None

    @property
    def answers_with_asides(self) -> list[tuple[Answer, list[Answer]]]:
        """Each main answer, with those for the other setups of its machine."""
        groups: list[tuple[Answer, list[Answer]]] = []
        for answer in self.answers:
            if answer.aside and groups:
                groups[-1][1].append(answer)
            else:
                groups.append((answer, []))
        return groups

    @cached_property
    def _anchors(self) -> dict[int, str]:
        return {id(answer): f"answer-{number}" for number, answer in enumerate(self.answers)}

    def anchor_of(self, answer: Answer) -> str:
        """The name by which a link leads to one of the answers."""
        return self._anchors[id(answer)]

    def description_of(self, answer: Answer) -> str:
        """What the problem's file says about it."""
        own = (section for section in self.sections if section.title == answer.problem)
        return next((section.description for section in own), "")
