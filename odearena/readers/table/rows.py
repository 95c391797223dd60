"""The lines below a header as cells, without those that are commented, struck out or cut off."""

import csv
import re
from collections.abc import Iterator, Mapping

from odearena.base.errors import InputError
from odearena.readers.table import cells
from odearena.readers.table.cells import NUMBER_START, Row, is_blank, is_comment
from odearena.readers.table.header import Header, is_value
from odearena.readers.table.sheet import Sheet

_DECIMALS = re.compile(r"[.,](\d+)$")
_COMPARED = 8  # rows above the last one


def rows_below(
    sheet: Sheet,
    header: Header,
    skipped: dict[str, list[int]],
    strikes: int | None,
    *,
    with_empty: bool,
) -> Iterator[Row]:
    """`with_empty`: also an empty line that could be a row of gaps, as it can in one column."""

    def could_be_a_row(row: Row) -> bool:
        has_cells = header.width == 1 or len(row.cells) > 1 or bool(sheet.values)
        return has_cells and is_blank(sheet.lines[row.line - 1])

    for row in _split(sheet, header, skipped):
        if strikes is not None and row.cells[strikes : strikes + 1] in (["C"], ["c"]):
            skipped.setdefault("are struck out by a C", []).append(row.line)
        elif any(row.cells) or (with_empty and could_be_a_row(row)):
            yield row


def _split(sheet: Sheet, header: Header, skipped: dict[str, list[int]]) -> Iterator[Row]:
    """The cells of each line below the header. A comment has none."""
    first = header.first_data_line
    lines = [*sheet.lines[first - 1 : header.last_line]]
    for k, line in enumerate(() if sheet.is_frame else lines):
        if is_comment(line):
            lines[k] = ""
            skipped.setdefault("are comments", []).append(first + k)
        elif isinstance(line, str) and "# " in line:
            lines[k] = cells.without_remark(line, header.delimiter)
    texts = [line for line in lines if isinstance(line, str)]
    if header.delimiter == " " or len(texts) < len(lines):
        yield from (Row(number, header.split(line)) for number, line in enumerate(lines, first))
        return
    try:
        for row in cells.delimited(texts, header.delimiter, first):
            yield row
            first = row.line + 1
    except csv.Error as error:
        raise InputError(
            f"{sheet.name}, from line {first}: {error}; is a quote left open?"
        ) from None


def without_a_cut_end(
    sheet: Sheet,
    rows: Iterator[Row],
    numeric: Mapping[str, int],
    time: str | None,
    skipped: dict[str, list[int]],
) -> Iterator[Row]:
    """The rows, but for a last one that was cut off before any reading.

    One that was cut off within a reading is refused. Its line has no end, and it lacks the
    further cells or the digits that the rows above it have.
    """
    latest: list[Row] = []
    for row in rows:
        yield from latest[-1:]
        latest = [*latest[-_COMPARED:], row]
    above = [row.cells for row in latest[:-1] if any(map(is_value, row.cells))]
    if len(above) < 2 or sheet.values:
        yield from latest[-1:]
        return
    line, last = latest[-1]
    end = len(last) - 1
    is_short = all(any(row[end + 1 :]) for row in above)
    readings = [k for name, k in numeric.items() if name != time]
    if is_short and time and end < min(readings, default=0) and any(map(is_value, last)):
        skipped["are cut short before any reading"] = [line]
        return
    is_open = sheet.is_unfinished and line == len(sheet.lines) and NUMBER_START.match(last[end])
    column = ["".join(row[end : end + 1]) for row in above]
    if is_open and end in numeric.values() and _lacks_digits(last[end], column, is_short=is_short):
        raise InputError(
            f"{sheet.name}, line {line}: seems to be cut off in {last[end]!r:.60}; remove the "
            "line, or end it with a line break if it is whole"
        )
    yield latest[-1]


def _lacks_digits(cell: str, above: list[str], *, is_short: bool) -> bool:
    """Whether the file's last cell seems cut, by the cells above it and by what its line lacks."""
    places = {_decimal_places(each) for each in above}
    own = _decimal_places(cell)
    is_fixed = len(places) == 1 and 0 not in places
    if is_short:
        return not (is_fixed and own in places)
    if own:
        return False
    if 0 not in places:  # in a short table that was typed, a whole number is no surprise
        return len(above) == _COMPARED or (is_fixed and 1 not in places)
    if not all(map(str.isdecimal, [cell, *above])):
        return False
    # A cut divides a whole number by ten or more.
    numbers = [*map(float, above)]
    return max(5 * float(cell), max(numbers) / 5) < min(numbers)


def _decimal_places(cell: str) -> int:
    found = _DECIMALS.search(cell)
    return len(found[1]) if found else 0
