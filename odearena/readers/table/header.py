"""Finds a table's separator and header, by looking for the columns that are wanted."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from odearena.base.errors import InputError
from odearena.readers.table import cells
from odearena.readers.table.cells import (
    LINES_SEARCHED,
    WORDS,
    Line,
    Span,
    is_blank,
    is_comment,
    start_of,
)
from odearena.readers.table.dialect import Dialect
from odearena.readers.table.roles import ROLES, usual_name
from odearena.readers.table.sheet import Sheet

DELIMITERS = ("\t", ";", ",", "|", " ")
_VALUE = re.compile(
    r"[(+\-−]?[.,]?\d[\d.,']*(?:[eEdD][+-]?\d+)?[-)]?"
    r"|[\d./-]*[ T]?\d+:\d\d[^,;\t]*|\d{1,4}[./-]\w{1,3}[./-]\d{1,4}"
)


@dataclass(frozen=True)
class Header:
    names: list[str]  # empty for a table without a header
    width: int
    delimiter: str
    first_data_line: int
    skipped: int = 0  # lines above it that are neither blank nor comments
    spans: Sequence[Span] = ()  # of columns that are aligned by spaces
    last_line: int | None = None  # if another table follows

    def matches(self, name: str) -> list[int]:
        """The columns that `name` could mean: as spelt, by position, or in any letter case.

        Failing those, the usual name of a dosing column also means its other spellings.
        """
        if name in self.names:
            return [k for k, other in enumerate(self.names) if other == name]
        if (position := position_of(name)) is not None:
            return [position] if position < self.width else []
        found = [k for k, other in enumerate(self.names) if fold(other) == fold(name)]
        if found or name not in ROLES:
            return found
        return [k for k, other in enumerate(self.names) if usual_name(other) == name]

    def split(self, line: Line) -> list[str]:
        if self.delimiter == " " and isinstance(line, str):
            return cells.spaced(line, self.width, self.spans)
        return cells.cells_of(line, self.delimiter)


def position_of(name: str) -> int | None:
    """2 for "#3"."""
    return int(name[1:]) - 1 if re.fullmatch(r"#[1-9][0-9]{0,8}", name) else None


def is_value(cell: str) -> bool:
    """A number, a date or a time of day."""
    return bool(_VALUE.fullmatch(cell))


def find_header(sheet: Sheet, wanted: Collection[str], dialect: Dialect) -> Header:
    """The line that names the most wanted columns; failing that, the one above the numbers."""
    given = Header([*sheet.names], len(sheet.names), "\t", 1 + max(dialect.skip, sheet.is_frame))
    # Only a DataFrame that was read from an untidy file has its names further down.
    if sheet.names and (not sheet.is_frame or (wanted and all(map(given.matches, wanted)))):
        return given
    top: list[Line] = [""] * min(dialect.skip, len(sheet.lines))
    top += sheet.lines[dialect.skip : dialect.skip + LINES_SEARCHED]
    delimiters = [sheet.delimiter] if sheet.delimiter else DELIMITERS
    named = [name for name in wanted if position_of(name) is None]
    header = _by_names(top, named, delimiters) if named and dialect.header is not False else None
    if header is None:
        header = _above_the_numbers(sheet.name, top, wanted, delimiters, dialect)
    header = _with_row_names(header, top)
    return replace(header, spans=_spans(header, top)) if header.delimiter == " " else header


def _with_row_names(header: Header, top: list[Line]) -> Header:
    """R writes each row's name in quotes, and gives that column no heading."""
    below = [line for line in top[header.first_data_line - 1 :][:5] if line]
    if not all(isinstance(line, str) for line in below):
        return header
    rows = [cells.cells_of(line, header.delimiter) for line in below]
    named = all(x.startswith('"') and not x.endswith('"' * 2) for x in map(start_of, below))
    longer = all(len(row) == header.width + 1 and row[-1] for row in rows)
    counted = (
        [row[0] for row in rows] == [str(k + 1) for k in range(len(rows))] if longer else False
    )
    if (
        header.names
        and rows
        and named
        and longer
        and (counted or not any(is_value(r[0]) for r in rows))
    ):
        return replace(header, names=["", *header.names], width=header.width + 1)
    return header


def _by_names(top: list[Line], named: list[str], delimiters: Sequence[str]) -> Header | None:
    best, best_score = None, (0, False, False)
    for number, line in enumerate(top, start=1):
        for names, delimiter in _readings(line, delimiters):
            header = Header(names, len(names), delimiter, number + 1)
            if found := sum(bool(header.matches(name)) for name in named):
                score = (found, _fits_numbers_below(header, top), not is_comment(line))
                if score > best_score:
                    best, best_score = (
                        replace(header, skipped=_count_text(top[: number - 1])),
                        score,
                    )
        if best_score == (len(named), True, True):
            break
    return best


def _readings(line: Line, delimiters: Sequence[str]) -> Iterator[tuple[list[str], str]]:
    # A header may stand in a comment, where "#" is a mark or a column's name.
    bare = cells.uncommented(line)
    for text in [line] if bare == line else [bare, line]:
        for delimiter in delimiters:
            if delimiter == " ":
                yield from ((cells.words_of(text, word), " ") for word in WORDS)
            else:
                yield cells.cells_of(text, delimiter), delimiter


def _fits_numbers_below(header: Header, top: list[Line]) -> bool:
    rows = map(header.split, top[header.first_data_line - 1 :][:8])
    return any(len(row) == header.width and sum(map(is_value, row)) > 1 for row in rows)


def _above_the_numbers(
    name: str, top: list[Line], wanted: Collection[str], delimiters: Sequence[str], dialect: Dialect
) -> Header:
    """Of the lines that could start the numbers, the first that the lines below it are like."""
    has, decimal = dialect.header, dialect.decimal
    positions = [k for k in map(position_of, wanted) if k is not None]
    first = next(_starts(top, positions, delimiters), None) if positions else None
    is_one_column = len(wanted) == 1 and positions == [0]
    if is_one_column and (lone := _single_column(top, first, decimal)):
        return lone
    if (first := first or _longest_block(top, delimiters)) is None:
        raise InputError(f"{name}: has no rows of numbers")
    index, delimiter, width = first
    while (
        index and not has and _is_timed(top[index - 1], delimiter, min(positions, default=0), width)
    ):
        index -= 1  # a first row whose reading is a gap
    above = [k for k, x in enumerate(top[:index]) if _count_text([x]) or start_of(x)[:1] == "#"]
    # Rows of units may lie between the names and the numbers. A row of settings has values.
    alike: list[tuple[int, list[str]]] = []
    for k in reversed(above[-3:]):
        names = next(_alike(top[k], delimiter, width), None) or []
        filled = {each for each in names if each}
        if alike and (
            any(map(is_value, filled)) or len(filled) < max(sum(map(bool, alike[0][1])), 2)
        ):
            break
        if len(filled) > 1 or (len(names) == width and above[-2:-1] and k == above[-1]):
            alike.insert(0, (k, names))
    alike = [each for each in alike if sum(map(bool, each[1])) > 1]
    if has and not alike:  # the names are numbers
        names = cells.cells_of(top[index], delimiter)
        return Header(names, width, delimiter, index + 2, _count_text(top[:index]))
    if not alike or has is False:
        return Header([], width, delimiter, index + 1, _count_text(top[:index]))
    at, names = alike[0] if not positions else alike[-1]
    return Header(names, len(names), delimiter, at + 2, _count_text(top[:at]))


def _single_column(
    top: list[Line], first: tuple[int, str, int] | None, decimal: str | None
) -> Header | None:
    """Of readings at a known interval. `first` is where rows of several cells seem to start."""
    texts = [x.strip(' "') if isinstance(x, str) else "\t".join(x).rstrip() for x in top]
    numbers = [k for k, text in enumerate(texts) if is_value(text)]
    if not numbers or (first and not (first[0] in numbers and decimal == ",")):
        return None
    start = numbers[0]
    while start and texts[start - 1].casefold() in cells.GAPS - {""}:
        start -= 1
    return Header([], 1, "\t", start + 1, _count_text(top[:start]))


def _longest_block(top: list[Line], delimiters: Sequence[str]) -> tuple[int, str, int] | None:
    """Settings above a table may hold numbers too, but not on as many lines in a row."""
    blocks: list[list[tuple[int, str, int]]] = []
    for start in _starts(top, [], delimiters):
        last = blocks[-1][-1] if blocks else None
        between = (
            (line for line in top[last[0] + 1 : start[0]] if _count_text([line])) if last else ()
        )
        if last and last[1] == start[1] and all(_is_timed(line, start[1], 0) for line in between):
            blocks[-1].append(start)
        else:
            blocks.append([start])
    return max(blocks, key=len)[0] if blocks else None


def _is_timed(line: Line, delimiter: str, position: int, width: int | None = None) -> bool:
    row = cells.cells_of(line, delimiter)
    return width in (None, len(row)) and position < len(row) and is_value(row[position])


def _starts(
    top: list[Line], positions: list[int], delimiters: Sequence[str]
) -> Iterator[tuple[int, str, int]]:
    for index, line in enumerate(top):
        for delimiter in () if is_comment(line) else delimiters:
            row = (
                cells.words_of(line, WORDS[1])
                if delimiter == " "
                else cells.cells_of(line, delimiter)
            )
            asked = [row[k] if k < len(row) else "" for k in positions] or row
            filled = [cell for cell in asked if cell and cell.casefold() not in ("nan", "#n/a")]
            values = sum(map(is_value, filled))
            enough = values == len(filled) if positions else values > 1 or values == len(filled)
            if len(row) > 1 and values and enough and not _is_outgrown(top[index:], delimiter):
                yield index, delimiter, len(row)
                break


def _is_outgrown(lines: list[Line], delimiter: str) -> bool:
    """Whether the first line is a setting: a line of names follows it, and then more numbers."""
    rows = [cells.cells_of(line, delimiter) for line in lines[:4] if _count_text([line])]
    counts = [sum(map(is_value, row)) for row in rows]
    return len(rows) > 2 and counts[1] == 0 and sum(map(bool, rows[1])) > 1 and any(counts[2:])


def _alike(line: Line, delimiter: str, width: int) -> Iterator[list[str]]:
    """The line as names for that many columns. A row may stop short of the last ones."""
    for names, _ in _readings(line, [delimiter]):
        if len(names) == width - 1 and start_of(line).startswith('"'):  # perhaps R's
            yield names
        elif len(names) == width or (delimiter != " " and len(names) >= width - 1):
            yield names + [""] * (width - len(names))


def _spans(header: Header, top: list[Line]) -> list[Span]:
    """Where the columns stand, if the rows near the top stand under them, and one is full."""
    lines = [*map(start_of, top)]
    body = [line for line in lines[header.first_data_line - 1 :] if _count_text([line])][:50]
    title = lines[header.first_data_line - 2] if header.names else next(iter(body), "")
    spans, at = [], 0
    for text in header.names or header.split(title):
        at = title.find(text, at) + len(text)
        spans.append((at - len(text), at))
    rows = [line for line in body if sum(map(is_value, line.split())) > 1]
    placed = [
        next(filter(None, (cells.under(r, word, spans) for word in WORDS[::-1])), None)
        for r in rows
    ]
    padded = all("\t" not in line for line in body) and any("  " in line for line in [title, *rows])
    return spans if padded and all(placed) and any(all(row or [""]) for row in placed) else []


def _count_text(lines: list[Line]) -> int:
    return sum(not is_blank(line) and not is_comment(line) for line in lines)


def fold(name: str) -> str:
    return " ".join(
        unicodedata.normalize("NFKC", name)
        .casefold()
        .strip("'“”‘’ \"")
        .replace('"', "")
        .replace("_", " ")
        .split()
    )
