"""A serial monitor's text: a time before each line, and cells of the form label:value."""

import re
from collections import Counter
from collections.abc import Collection

from odearena.base.errors import InputError
from odearena.readers.table.cells import COMMENT, GAPS, LINES_SEARCHED, NUMBER_START, is_blank
from odearena.readers.table.header import fold, position_of
from odearena.readers.table.sheet import Sheet, check_size

_TIME = r"(?:\d{4}-\d\d-\d\d[ T])?\d\d?:\d\d:\d\d(?:[.,]\d+)?"
# As "14:02:07.250 -> ", "14:02:07.250 > " or "[14:02:07.250] ". A spreadsheet may add a quote.
_PREFIX = re.compile(rf'("?)(?:({_TIME})\s+-?>|\[({_TIME})\]) ?')
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\[[A-Z]+\] ")  # a colour, or a log's level
_LABEL = r"[^\W\d][^:=,;|\t]{0,60}+"
_BETWEEN = r"(?<![\s,;|])[\s,;|]++"  # a whole run, so that a long one is tried only once
# A value runs up to the next label, so it may have a decimal comma or a unit.
_CELL = re.compile(rf"({_LABEL})[:=] *(.*?)(?:{_BETWEEN}(?={_LABEL}[:=]|$)|$)")
# Signs that a value is really the rest of an ordinary row, as after "dil 1:" or "Jan 5 14:".
_SEVERAL = re.compile(r"[;|\t]|[,.:][^,]*,|,[^,]*\.| [-+]?[\d.]+(?: |$)")
_LONGEST = 10_000  # characters of a line that is searched for labels
_MESSAGE = "(words)"  # stands for a line such as "Warning: low battery"

_Cells = list[tuple[str, str]]


def from_monitor(
    sheet: Sheet, lines: list[str], wanted: Collection[str], *, counts_rows: bool
) -> Sheet:
    """The sheet without the times before its lines, and with its labels as columns."""
    if any(map(_PREFIX.match, lines[:LINES_SEARCHED])):
        prefixes = [*map(_PREFIX.match, lines)]
        stamps = [found[2] or found[3] if found else "" for found in prefixes]
        lines = [
            found[1] + line[found.end() :] if found else line
            for found, line in zip(prefixes, lines, strict=True)
        ]
        sheet = sheet._replace(lines=lines, stamps=stamps)
    names = {fold(name) for name in wanted if position_of(name) is None}
    if not _has_labels(lines[:LINES_SEARCHED], names):
        return sheet
    rows = [_row(sheet, number, line) for number, line in enumerate(lines, 1)]
    labels = [*dict.fromkeys(label for row in rows for label in row or ())]
    check_size(sheet.name, cells=len(labels) * len(rows))
    own = {label for label in labels if fold(label) in names}
    if counts_rows and own:
        rows = _of_one_kind(sheet, rows, own)
    table = [_cells(row, labels) for row in rows]
    if sheet.is_unfinished and rows[-1]:  # so that a line which is cut short has fewer cells
        table[-1] = table[-1][: max(map(labels.index, rows[-1])) + 1]
    return sheet._replace(lines=table, delimiter="\t", names=labels)


def _labelled(line: str) -> _Cells:
    if COMMENT.match(line) or len(line) > _LONGEST or not re.search("[:=]", line):
        return []
    plain = _DECORATION.sub("", line).replace('"', "")
    return [(label.strip(), value.strip()) for label, value in _CELL.findall(plain)]


def _has_labels(lines: list[str], wanted: set[str]) -> bool:
    """Settings above a table have labels too, and so may a cell of an ordinary table."""
    cells = [cell for line in lines for cell in _labelled(line)]
    counts = Counter(fold(label) for label, value in cells if NUMBER_START.match(value))
    plain_rows = sum(bool(NUMBER_START.match(line)) for line in lines)
    repeated = {label for label, count in counts.items() if count > max(plain_rows, 1)}
    if wanted and wanted <= repeated:
        return True
    values = (value for label, value in cells if fold(label) in repeated)
    return bool(repeated) and not plain_rows and not any(map(_SEVERAL.search, values))


def _row(sheet: Sheet, number: int, line: str) -> dict[str, str] | None:
    """The values by their labels. It is None for a message, and empty for an empty line."""
    cells = _labelled(line)
    if len(dict(cells)) < len(cells):
        raise InputError(f"{sheet.name}, line {number}: has a label twice; split the line")
    if not cells and NUMBER_START.match(line):
        raise InputError(f"{sheet.name}, line {number}: has no labels, as the other lines do")
    if any(NUMBER_START.match(value) or value.casefold() in GAPS for _, value in cells):
        return dict(cells)
    return {} if is_blank(line) or COMMENT.match(line) else None


def _of_one_kind(
    sheet: Sheet, rows: list[dict[str, str] | None], wanted: set[str]
) -> list[dict[str, str] | None]:
    """Only lines like those with the wanted labels take an interval. The others are emptied."""
    together = {label for row in rows if row and wanted <= row.keys() for label in row}
    if not together:
        raise InputError(
            f"{sheet.name}: no line has all of {', '.join(map(repr, sorted(wanted)))}, so it is "
            "unclear which lines take an interval; print them on one line"
        )
    return [{} if row and together.isdisjoint(row) else row for row in rows]


def _cells(row: dict[str, str] | None, labels: list[str]) -> list[str]:
    if row is None:
        return [_MESSAGE]
    return [row.get(label, "") for label in labels] if row else []
