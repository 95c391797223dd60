"""A table whose times run along a row, turned so that they run down a column."""

from collections.abc import Collection, Sequence
from itertools import pairwise, zip_longest

from odearena.base.errors import InputError
from odearena.readers import limits
from odearena.readers.table import cells
from odearena.readers.table.cells import LINES_SEARCHED, WORDS, Line, is_comment
from odearena.readers.table.dialect import Dialect
from odearena.readers.table.header import DELIMITERS, fold, is_value, position_of
from odearena.readers.table.sheet import Sheet, check_size

_LABELS = 4  # cells at the start of a row, among which its name may stand
_START = 500  # characters that hold those


def runs_along_rows(sheet: Sheet, wanted: Collection[str], dialect: Dialect) -> bool:
    """Whether each wanted name starts a row of numbers."""
    named = {fold(name) for name in wanted if position_of(name) is None}
    return bool(named) and _delimiter(sheet, named, dialect)[1] == named


def row_names(sheet: Sheet) -> list[str]:
    """Of the lines that have a name and then three numbers or more."""
    delimiter, _ = _delimiter(sheet, set(), Dialect())
    rows = (_split(_start(line, delimiter), delimiter) for line in sheet.lines[:LINES_SEARCHED])
    names = (_name(row) for row in rows if sum(map(is_value, row)) > 2)
    return [*filter(None, names)]


def _name(row: list[str]) -> str:
    first = next(k for k, cell in enumerate(row) if is_value(cell))
    return next(filter(None, reversed(row[: min(first, _LABELS)])), "")


def _start(line: Line, delimiter: str) -> Line:
    if not isinstance(line, str):
        return line[:_START]
    return line if len(line) < _START else line[:_START].rpartition(delimiter)[0]


def transposed(sheet: Sheet, wanted: Collection[str], time: str | None, dialect: Dialect) -> Sheet:
    """Of several tables, the one that `dialect` chooses. Each has a row of times."""
    named = {fold(name) for name in wanted if position_of(name) is None}
    delimiter, _ = _delimiter(sheet, named, dialect)
    lines = {k: x for k, x in enumerate(sheet.lines) if k >= dialect.skip and not is_comment(x)}
    if delimiter != " " and any(x.count(delimiter) > limits.LINES for x in lines.values()):
        raise _too_large(sheet)
    rows = {k: _split(line, delimiter) for k, line in lines.items()}
    rows = {k: row for k, row in rows.items() if sum(map(bool, row)) > 1 or _names(row) & named}
    rows = {k: rows[k] for k in _chosen(sheet, rows, named, time, dialect.table)}
    if (width := max(map(len, rows.values()), default=0)) > limits.LINES:
        raise _too_large(sheet)
    check_size(sheet.name, cells=width * len(rows))
    lengths = {k: len(row) for k, row in rows.items() if _names(row) & named}
    if delimiter == " " and len({*lengths.values()}) > 1:
        raise InputError(
            f"{sheet.name}, line {min(lengths, key=lengths.__getitem__) + 1}: has fewer cells than "
            "another row; between spaces a gap cannot be seen, so write NaN in it"
        )
    return Sheet(
        name=f"{sheet.name} (transposed, so a line is one of its columns)",
        lines=[[*column] for column in zip_longest(*rows.values(), fillvalue="")],
        delimiter=delimiter.replace(" ", "\t"),
        title=sheet.title,
        values=sheet.values and [*zip_longest(*(sheet.values[k] for k in rows))],
    )


def _too_large(sheet: Sheet) -> InputError:
    return InputError(f"{sheet.name}: has over {limits.LINES:,} columns, which is the limit")


def _split(line: Line, delimiter: str) -> list[str]:
    return cells.words_of(line, WORDS[1]) if delimiter == " " else cells.cells_of(line, delimiter)


def _names(row: Sequence[str]) -> set[str]:
    return {fold(each) for each in row[:_LABELS]}


def _delimiter(sheet: Sheet, named: set[str], dialect: Dialect) -> tuple[str, set[str]]:
    """The one by which the most names start rows of numbers, and those names."""
    top = sheet.lines[dialect.skip : dialect.skip + LINES_SEARCHED]
    found = []
    for delimiter in [sheet.delimiter] if sheet.delimiter else DELIMITERS:
        starts = (_start(line, delimiter) for line in top)
        rows = [row for x in starts if sum(map(is_value, (row := _split(x, delimiter))[1:])) > 1]
        found.append((delimiter, named & set().union(*map(_names, rows)), bool(rows)))
    return max(found, key=lambda each: (len(each[1]), each[2]))[:2]


def _chosen(
    sheet: Sheet, rows: dict[int, list[str]], named: set[str], time: str | None, number: int | None
) -> list[int]:
    """The places of one table's rows. It starts at the last break above its times."""
    mark = fold(time) if time and fold(time) in named else min(named, default=None)
    marked = [k for k, row in rows.items() if mark in _names(row)]
    # A later block may call its times by a longer name.
    longer = (k for k, row in rows.items() if any(x.startswith(f"{mark} ") for x in _names(row)))
    marked = sorted(
        {*marked, *(k for k in longer if marked and k > marked[0] and k - 1 not in rows)}
    )
    starts = [
        next((k for k in range(at, above + 1, -1) if k - 1 not in rows), at)
        for above, at in pairwise([-2, *marked])
    ]
    bounds = list(pairwise([*starts, len(sheet.lines)]))
    tables = [[k for k in range(start, end) if k in rows] for start, end in bounds]
    whole = [own for own in tables if named <= set().union(*(_names(rows[k]) for k in own))]
    places = [k for k in rows if not bounds or k < bounds[0][1]]
    if number is None and len(whole) > 1:
        raise InputError(
            f"{sheet.name}, line {whole[1][0] + 1}: another table starts here; say which to read, "
            "as [data] table = 1 does for the first"
        )
    if whole and (number or 1) > len(whole):
        raise InputError(
            f"{sheet.name}: has {len(whole)} table(s) with these rows, so there is no "
            f"[data] table = {number}"
        )
    return whole[(number or 1) - 1] if whole else places
