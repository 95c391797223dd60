"""Finds a text table's separator and header, by looking for the columns that are wanted."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from odearena.errors import InputError

_DELIMITERS = ("\t", ";", ",", "|", " ")
_LINES_SEARCHED = 1000
_NUMERIC = re.compile(r"[+\-−]?[.,]?[0-9][0-9.,]*(?:[eE][+-]?[0-9]+)?")
COMMENT = re.compile(r" *#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #N/A or #DIV/0!


class Row(NamedTuple):
    line: int  # counted from 1
    cells: list[str]


@dataclass(frozen=True)
class Header:
    names: list[str]  # empty for a table without a header
    width: int
    delimiter: str
    first_data_line: int
    skipped: int  # lines above it that are neither blank nor comments

    def matches(self, name: str) -> list[int]:
        """The columns that `name` could mean: as spelt, by position, or in any letter case."""
        if name in self.names:
            return [k for k, other in enumerate(self.names) if other == name]
        if (position := position_of(name)) is not None:
            return [position] if position < self.width else []
        return [k for k, other in enumerate(self.names) if _fold(other) == _fold(name)]


def position_of(name: str) -> int | None:
    """2 for "#3"."""
    return int(name[1:]) - 1 if re.fullmatch(r"#[1-9][0-9]{0,8}", name) else None


def split(lines: list[str], delimiter: str, first_line: int = 1) -> Iterator[Row]:
    """The rows from `first_line` on, with comment lines as empty rows."""
    kept = ("" if COMMENT.match(line) else line for line in lines[first_line - 1 :])
    if delimiter == " ":
        kept = (line.replace("\t", " ").strip() for line in kept)
    reader = csv.reader(kept, delimiter=delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        yield Row(first_line + reader.line_num - 1, [cell.strip() for cell in cells])


def find_header(path: Path, lines: list[str], wanted: Collection[str]) -> Header:
    """The line that names the most wanted columns; failing that, the one above the numbers."""
    named = [name for name in wanted if position_of(name) is None]
    top = lines[:_LINES_SEARCHED]
    candidates = []
    for number, line in enumerate(top, start=1):
        # A header may stand in a comment, where "#" is a mark or a column's name.
        for text in dict.fromkeys([line.lstrip("#% \t"), line.replace("#", "", 1)]):
            for delimiter in _DELIMITERS:
                names = _cells(text, delimiter)
                header = Header(names, len(names), delimiter, number + 1, 0)
                if found := sum(bool(header.matches(name)) for name in named):
                    fits = _fits_numbers_below(header, top)
                    candidates.append(((found, fits, not COMMENT.match(line)), number, header))
    if not candidates:
        return _above_the_numbers(path, top)
    _, number, best = max(candidates, key=lambda candidate: candidate[0])
    skipped = _count_text(lines[: number - 1])
    return Header(best.names, best.width, best.delimiter, best.first_data_line, skipped)


def _fits_numbers_below(header: Header, top: list[str]) -> bool:
    below = top[header.first_data_line - 1 :][:5]
    rows = (_cells(line, header.delimiter) for line in below)
    return any(len(cells) == header.width and _count_numbers(cells) > 1 for cells in rows)


def _above_the_numbers(path: Path, top: list[str]) -> Header:
    for index, line in enumerate(top):
        for delimiter in _DELIMITERS:
            cells = _cells(line, delimiter)
            filled = [cell for cell in cells if cell]
            if len(cells) > 1 and filled and 2 * _count_numbers(cells) >= len(filled):
                above = [text for text in top[:index] if _count_text([text])]
                names = _cells(above[-1], delimiter) if above else []
                if len(names) < 2:
                    return Header([], len(cells), delimiter, index + 1, len(above))
                return Header(names, len(names), delimiter, index + 1, len(above) - 1)
    raise InputError(f"{path}: has no rows of numbers")


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(split([line], delimiter)).cells
    return []


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells)


def _count_text(lines: list[str]) -> int:
    return sum(bool(line.strip(" \t,;")) and not COMMENT.match(line) for line in lines)


def _fold(name: str) -> str:
    return " ".join(name.casefold().split())
