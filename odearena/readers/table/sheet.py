"""The lines in which a table is looked for, whatever they were read from."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from odearena.base.errors import InputError
from odearena.readers import limits
from odearena.readers.table.cells import Line

MOST_CELLS = 25_000_000  # with the empty ones to the left of each row's last


class Sheet(NamedTuple):
    name: str  # for messages
    lines: Sequence[Line]
    delimiter: str | None  # if it is known
    title: str | None = None  # in a workbook
    values: Sequence[Sequence[Any]] = ()  # of the cells, by line, where they have types
    names: Sequence[str] = ()  # of the columns, where they need not be looked for
    stamps: Sequence[str] = ()  # that a serial monitor put before each line
    is_unfinished: bool = False  # its last line has no line end

    @property
    def is_frame(self) -> bool:
        return bool(self.values) and self.title is None


class Unreadable(NamedTuple):
    """The value of a workbook's cell that is refused if its column is wanted."""

    text: str
    cause: str

    def __str__(self) -> str:
        return self.text


def of_values(name: str, rows: Sequence[Sequence[Any]], title: str | None = None) -> Sheet:
    """A sheet whose cells have types. Their texts serve to tell headings from rows."""
    return Sheet(name, [[*map(_text, row)] for row in rows], "\t", title, rows)


def check_size(name: str, *, rows: int = 0, cells: int = 0) -> None:
    if rows > limits.LINES:
        raise InputError(f"{name}: has over {limits.LINES:,} rows, which is the limit; thin it out")
    if cells > MOST_CELLS:
        raise InputError(
            f"{name}: spans over {MOST_CELLS:,} cells, which is the limit; remove unused columns"
        )


def duration_text(span: float) -> str:
    minutes, seconds = divmod(abs(span), 60)
    return f"{'-' * (span < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"


def _text(cell: Any) -> str:
    if isinstance(cell, timedelta):
        return duration_text(cell.total_seconds())
    if isinstance(cell, float):
        return repr(float(cell)).removesuffix(".0")
    if isinstance(cell, bool):
        return str(int(cell))
    return "" if cell is None else " ".join(str(cell).split())
