"""The wanted cells of the rows below the header, and an account of every line that is no row."""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from odearena.errors import InputError
from odearena.readers.table import cells
from odearena.readers.table.cells import COMMENT, GAPS, NUMBER_START, Row
from odearena.readers.table.header import Header, fold, is_blank, is_value
from odearena.readers.table.source import Sheet

_MEANT_AS_A_TIME = re.compile(r"(?i)\d|^#|^[+-]?inf(inity)?$")
_SUMMARY = re.compile(r"(?i)\b(totals?|sum|summe|mean|average|avg|median|std|min|max|count)\b")


@dataclass
class Body:
    name: str
    texts: dict[str, list[str]]  # by column; a gap is empty
    lines: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    typed: dict[str, list[Any]] = field(default_factory=dict)  # None for a cell of text, or a gap

    def error(self, column: str, row: int, cause: str) -> InputError:
        text = self.texts[column][row]
        return InputError(
            f"{self.name}, line {self.lines[row]}, column {column!r}: {text!r:.60} {cause}"
        )


def read_body(
    sheet: Sheet,
    header: Header,
    numeric: Mapping[str, int],
    labels: Mapping[str, int],
    time: str | None,
    missing: tuple[str, ...],
    *,
    counts_rows: bool = False,
) -> Body:
    """`numeric` and `labels` give the positions of the columns. `time` is among the first.

    With `counts_rows`, a row's place gives its time, so none may be passed over in doubt.
    """
    body = Body(sheet.name, {name: [] for name in (*numeric, *labels)})
    # Marks that are numbers are found by their value, later, and never among the times.
    gaps = {*GAPS, *(text.casefold() for text in missing if not re.fullmatch(r"[-+.0-9e]+", text))}
    clock = None if time is None else list(numeric).index(time)
    skipped: dict[str, list[int]] = {}
    doubtful: list[tuple[int, InputError]] = []  # a footer, unless more rows follow
    first_row: list[str] = []
    remarked, headings = 0, [*map(fold, header.names)]
    for line, row in _rows(sheet, header, skipped, with_empty=counts_rows):
        texts = [
            row[k] if k < len(row) and row[k].casefold() not in gaps else ""
            for k in numeric.values()
        ]
        misshapen = None if sheet.title else _width_complaint(header, row, max(numeric.values()))
        remarked += any(row[header.width :]) and not sheet.title
        if not misshapen and not any(texts) and not counts_rows:
            continue
        numeric_looking = any(map(NUMBER_START.match, row if misshapen else texts))
        dated = not misshapen and re.search(r"\d:\d\d|\d{4}", texts[clock or 0])
        is_heading = row == header.names or (not numeric_looking and [*map(fold, row)] == headings)
        if counts_rows and not misshapen and not is_heading:
            is_row, cause = _as_counted(row, first_row, gaps, sheet)
            if cause:
                doubtful.append((line, InputError(f"{sheet.name}, line {line}: {cause}")))
                continue
            numeric_looking = is_row
        if is_heading or not (numeric_looking or dated):
            skipped.setdefault("hold no number" + " (units?)" * (not body.lines), []).append(line)
            continue
        timed = clock is None or bool(_MEANT_AS_A_TIME.search(texts[clock]))
        if timed and not misshapen:
            if doubtful and body.lines:
                raise doubtful[0][1]
            for above, _ in doubtful:
                is_spacer = header.width > 1 and is_blank(sheet.lines[above - 1])
                if counts_rows and not is_spacer:  # it may be the first reading's gap
                    raise doubtful[0][1]
                skipped.setdefault("have no time (units?)", []).append(above)
            doubtful.clear()
            if len(row) <= max(numeric.values()) and sheet.title is None:
                skipped.setdefault("", []).append(line)
            body.lines.append(line)
            first_row = first_row or row
            texts += [row[k] if k < len(row) else "" for k in labels.values()]
            for column, text in zip(body.texts.values(), texts, strict=True):
                column.append(text)
            continue
        cause = misshapen or f"has values but no time in {time!r}"
        error = InputError(f"{sheet.name}, line {line}: {cause}")
        worded = row[0] and not is_value(row[0]) if misshapen else texts[clock or 0]
        if not _SUMMARY.search(" ".join(row)) and (
            not worded or (misshapen and NUMBER_START.match(row[0]))
        ):
            raise error
        doubtful.append((line, error))
    if not body.lines:
        raise doubtful[0][1] if doubtful else InputError(f"{sheet.name}: has no rows of numbers")
    if remarked >= len(body.lines) > 1:
        raise InputError(
            f"{sheet.name}, line {body.lines[0]}: every row has more cells than the header has "
            "names, so it is unclear which is which; name them all"
        )
    if following := [line for line, _ in doubtful if not is_blank(sheet.lines[line - 1])]:
        skipped["follow the table and have no time (totals?)"] = following
    for name, k in numeric.items() if sheet.cells else ():
        own = (sheet.cells[line - 1][k : k + 1] for line in body.lines)
        body.typed[name] = [
            cell[0] if text and cell and not isinstance(cell[0], str) else None
            for cell, text in zip(own, body.texts[name], strict=True)
        ]
    body.notes += [_account(what, lines) for what, lines in skipped.items()]
    return body


def _as_counted(row: list[str], first: list[str], gaps: set[str], sheet: Sheet) -> tuple[bool, str]:
    """Whether a line is a row that takes its interval; or why that is in doubt, if more follow.

    `first` is the table's first row, if there has been one.
    """
    if not any(row):
        if sheet.cells and sheet.title is None:  # a DataFrame has no empty lines
            return True, ""
        return False, "is empty, and may or may not be a row; write NaN in it, or remove it"
    if not first and set("".join(row)) <= set("-–—"):
        return False, "may hold units or gaps; write NaN in it, or remove it"
    words = [k for k, x in enumerate(row) if x.casefold() not in gaps and not NUMBER_START.match(x)]
    if not first or not words:
        return not words or any(map(NUMBER_START.match, row)), ""
    is_unlike = len(row) < len(first) or any(
        NUMBER_START.match(x) for k in words for x in first[k : k + 1]
    )
    if not any(map(NUMBER_START.match, row)) and is_unlike:
        return False, "holds no number, and may or may not be a row; write NaN in it, or remove it"
    if _SUMMARY.search(" ".join(row)) or (0 in words and NUMBER_START.match(first[0])):
        return False, f"may be a row or a remark, since it holds {row[words[0]]!r:.60}; remove it"
    return True, ""


def _account(what: str, lines: list[int]) -> str:
    where = (
        f"line {lines[0]}" if len(lines) == 1 else f"{len(lines)} lines, from line {lines[0]} on"
    )
    if not what:
        return f"cells are missing at the end of {where}, and count as gaps"
    return f"skipped lines that {what}: {where}"


def _rows(
    sheet: Sheet, header: Header, skipped: dict[str, list[int]], *, with_empty: bool
) -> Iterator[Row]:
    """`with_empty`: also an empty line that could be a row of gaps, as it can in one column."""
    first = header.first_data_line
    lines = sheet.lines[first - 1 : header.last_line]

    def counts(row: Row) -> bool:
        if any(row.cells) or not with_empty:
            return any(row.cells)
        could_be_row = len(row.cells) > 1 or header.width == 1 or bool(sheet.cells)
        return could_be_row and is_blank(sheet.lines[row.line - 1])

    for k, line in enumerate(lines):
        if "#" in line or COMMENT.match(line):
            lines[k] = cells.without_comment(line, header.delimiter)
            if not lines[k]:
                skipped.setdefault("are comments", []).append(first + k)
    if header.delimiter == " ":
        rows = (Row(number, header.split(line)) for number, line in enumerate(lines, first))
        yield from filter(counts, rows)
        return
    try:
        for row in cells.delimited(lines, header.delimiter, first):
            if counts(row):
                yield row
            first = row.line + 1
    except csv.Error as error:
        raise InputError(
            f"{sheet.name}, from line {first}: {error}; is a quote left open?"
        ) from None


def _width_complaint(header: Header, row: list[str], last_wanted: int) -> str | None:
    beyond = [cell for cell in row[header.width :] if cell]
    # A remark beside the table shifts nothing, but a number there may be half of one.
    if beyond and (header.delimiter == " " or any(map(is_value, beyond))):
        advice = "does a cell hold the separator, as a decimal comma would?"
    elif header.delimiter == " " and len(row) < header.width:
        advice = (
            "between spaces a gap cannot be seen unless the columns are aligned, so write NaN in it"
        )
    elif len(row) == 1 <= last_wanted and re.search(r"[0-9][,;\t]", row[0]):
        advice = "does it use another separator? Name it in [data] delimiter"
    else:
        return None
    return f"{len(row)} cell(s) for {header.width} columns; {advice}"
