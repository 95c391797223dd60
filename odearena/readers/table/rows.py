"""The lines below a header as cells, without those that are commented, struck out or cut off."""

import csv
import re
from collections.abc import Iterator, Mapping

from odearena.errors import InputError
from odearena.readers.table import cells
from odearena.readers.table.cells import NUMBER_START, Row, is_blank, is_comment
from odearena.readers.table.header import Header, fold, is_value
from odearena.readers.table.sheet import Sheet

_DECIMALS = re.compile(r"[.,]\d+$")
_COMPARED = 8  # rows above the last one


def rows_below(
    sheet: Sheet, header: Header, skipped: dict[str, list[int]], *, with_empty: bool
) -> Iterator[Row]:
    """`with_empty`: also an empty line that could be a row of gaps, as it can in one column."""

    def could_be_a_row(row: Row) -> bool:
        has_cells = header.width == 1 or len(row.cells) > 1 or bool(sheet.values)
        return has_cells and is_blank(sheet.lines[row.line - 1])

    # A dosing table has a column named C for striking rows out.
    strikes = [k for k, name in enumerate(header.names) if fold(name) == "c"]
    for row in _split(sheet, header, skipped):
        if any(row.cells[k : k + 1] in (["C"], ["c"]) for k in strikes):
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
    further cells or the decimals that the rows above it have.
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
    has_decimals = len(above) == _COMPARED and all(
        _DECIMALS.search("".join(row[end:])) for row in above
    )
    readings = [k for name, k in numeric.items() if name != time]
    if is_short and time and end < min(readings, default=0) and any(map(is_value, last)):
        skipped["are cut short before any reading"] = [line]
        return
    is_open = sheet.is_unfinished and line == len(sheet.lines) and NUMBER_START.match(last[end])
    is_cut = is_short or (has_decimals and not _DECIMALS.search(last[end]))
    if is_open and is_cut and end in numeric.values():
        raise InputError(
            f"{sheet.name}, line {line}: seems to be cut off in {last[end]!r:.60}; remove the "
            "line, or end it with a line break if it is whole"
        )
    yield latest[-1]
