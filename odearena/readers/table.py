"""Reads the wanted columns of a text table as numbers, and says what it passed over."""

import csv
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from odearena.errors import InputError, suggest
from odearena.model.arrays import Array
from odearena.readers.header import COMMENT, Header, Row, find_header, position_of, split
from odearena.readers.text import read_text

_GAPS = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none"})
_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


@dataclass(frozen=True)
class Table:
    columns: dict[str, Array]  # NaN for a gap; the time column has none
    notes: list[str]


class _Cell(NamedTuple):
    line: int
    column: str
    text: str


def read_table(path: Path, time: str, wanted: Mapping[str, str]) -> Table:
    """`wanted` maps each column, `time` among them, to the place that asks for it."""
    lines = read_text(path).split("\n")
    header = find_header(path, lines, wanted)
    positions = {name: _locate(path, header, name, place) for name, place in wanted.items()}
    _check_distinct(path, header, positions, wanted)
    notes = [f"skipped {header.skipped} line(s) above the header"] if header.skipped else []

    body = enumerate(lines[header.first_data_line - 1 :], start=header.first_data_line)
    if comments := [number for number, line in body if COMMENT.match(line)]:
        notes.append(f"skipped {len(comments)} comment line(s), the first on line {comments[0]}")

    rows: list[list[_Cell]] = []
    for row in _body(path, lines, header):
        _check_width(path, header, row, max(positions.values()))
        cells = [
            _Cell(row.line, name, row.cells[k].replace("−", "-") if k < len(row.cells) else "")
            for name, k in positions.items()
        ]
        filled = {cell.column: cell for cell in cells if cell.text.casefold() not in _GAPS}
        if not filled:
            continue
        if not rows and not any(re.match(r"[+-]?[.,]?[0-9](?!/)", cell.text) for cell in cells):
            notes.append(f"skipped line {row.line}, which holds no number (units?)")
        elif time in filled:
            rows.append(cells)
        else:
            raise InputError(f"{path}, line {row.line}: has values but no time in {time!r}")
    if not rows:
        raise InputError(f"{path}: has no rows of numbers")

    values = np.array([[_number(path, cell) for cell in row] for row in rows])
    _check_decimal_marks(path, [cell for row in rows for cell in row])
    return Table(dict(zip(positions, values.T, strict=True)), [f"{path}: {n}" for n in notes])


def _locate(path: Path, header: Header, name: str, place: str) -> int:
    matches = header.matches(name)
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(f'"#{k + 1}"' for k in matches)
        raise InputError(f"{place}: {path} has several columns named {name!r}; say {choices}")
    if position_of(name) is not None:
        raise InputError(f"{place}: {path} has {header.width} column(s), so there is no {name!r}")
    advice = suggest(name, header.names) if header.names else 'with no header, write "#1", "#2"...'
    raise InputError(f"{place}: {path} has no column {name!r}; {advice}")


def _check_distinct(
    path: Path, header: Header, positions: Mapping[str, int], wanted: Mapping[str, str]
) -> None:
    """Whoever asks for both t and T means two columns, so the one cannot stand for the other."""
    for name, k in positions.items():
        if position_of(name) is None and name not in header.names:
            for other, taken in positions.items():
                if taken == k and other != name:
                    raise InputError(
                        f"{wanted[name]}: {path} has no column {name!r}, and {header.names[k]!r} "
                        f"is already read as {other!r}; name the column as its header spells it"
                    )


def _body(path: Path, lines: list[str], header: Header) -> Iterator[Row]:
    line = header.first_data_line
    try:
        for row in split(lines, header.delimiter, header.first_data_line):
            line = row.line + 1
            if any(row.cells):
                yield row
    except csv.Error as error:
        raise InputError(f"{path}, from line {line}: {error}; is a quote left open?") from None


def _check_width(path: Path, header: Header, row: Row, last_wanted: int) -> None:
    if any(row.cells[header.width :]):
        advice = "does a cell hold the separator, as a decimal comma would?"
    elif header.delimiter == " " and len(row.cells) < header.width:
        advice = "between spaces a gap cannot be seen, so write NaN in it"
    elif len(row.cells) == 1 <= last_wanted and re.search(r"[0-9][,;\t]", row.cells[0]):
        advice = "does it use another separator?"
    else:
        return
    raise InputError(
        f"{path}, line {row.line}: {len(row.cells)} cell(s) for {header.width} columns; {advice}"
    )


def _number(path: Path, cell: _Cell) -> float:
    if cell.text.casefold() in _GAPS:
        return math.nan
    if _NUMBER.fullmatch(cell.text) and math.isfinite(value := float(cell.text.replace(",", "."))):
        return value
    raise _bad_cell(path, cell, "is not a finite number; leave a missing reading empty")


def _check_decimal_marks(path: Path, cells: list[_Cell]) -> None:
    commas = [cell for cell in cells if "," in cell.text]
    if not commas:
        return
    if point := next((cell for cell in cells if "." in cell.text), None):
        cause = f"has a comma, but {point.text!r} on line {point.line} has a point"
    elif all(_COULD_BE_THOUSANDS.fullmatch(cell.text) for cell in commas):
        cause = "could have a decimal comma or a thousands separator"
    else:
        return
    raise _bad_cell(path, commas[0], f"{cause}; save the numbers with points and no grouping")


def _bad_cell(path: Path, cell: _Cell, cause: str) -> InputError:
    return InputError(
        f"{path}, line {cell.line}, column {cell.column!r}: {cell.text!r:.60} {cause}"
    )
