"""A serial monitor's text: a time before each line, and cells of the form label:value."""

import re
from collections import Counter

from odearena.errors import InputError
from odearena.readers.table.cells import COMMENT, LINES_SEARCHED, NUMBER_START
from odearena.readers.table.sheet import Sheet, check_size

_TIME = r"(?:\d{4}-\d\d-\d\d[ T])?\d\d?:\d\d:\d\d(?:[.,]\d+)?"
# As "14:02:07.250 -> ", "14:02:07.250 > " or "[14:02:07.250] ". A spreadsheet may add a quote.
_PREFIX = re.compile(rf'("?)(?:({_TIME})\s+-?>|\[({_TIME})\]) ?')
_LABEL = r"[^\W\d][^:=,;|\t]{0,60}"
# A value runs up to the next label, so it may have a decimal comma or a unit.
_CELL = re.compile(rf"({_LABEL})[:=] *(.*?)(?:[\s,;|]+(?={_LABEL}[:=])|[\s,;|]*$)")
_LONGEST = 10_000  # characters of a line that is searched for labels


def from_monitor(sheet: Sheet, lines: list[str]) -> Sheet:
    """The sheet without the times before its lines, and with its labels as columns."""
    if any(map(_PREFIX.match, lines[:LINES_SEARCHED])):
        prefixes = [*map(_PREFIX.match, lines)]
        stamps = [found[2] or found[3] if found else "" for found in prefixes]
        lines = [
            found[1] + line[found.end() :] if found else line
            for found, line in zip(prefixes, lines, strict=True)
        ]
        sheet = sheet._replace(lines=lines, stamps=stamps)
    return _by_labels(sheet, lines) if _has_labels(lines[:LINES_SEARCHED]) else sheet


def _labelled(line: str) -> list[tuple[str, str]]:
    if COMMENT.match(line) or len(line) > _LONGEST or not re.search("[:=]", line):
        return []
    return [(label.strip(), value) for label, value in _CELL.findall(line.replace('"', ""))]


def _has_labels(lines: list[str]) -> bool:
    """Settings above a table have labels too, but fewer lines than the table share one."""
    starts = Counter[str]()
    plain_rows = 0
    for line in lines:
        first = _CELL.match(line[:_LONGEST].lstrip(' ">'))
        if first and NUMBER_START.match(first[2].lstrip('"')):
            starts[first[1]] += 1
        else:
            plain_rows += bool(re.search(r"\d", line)) and not COMMENT.match(line)
    return max(starts.values(), default=0) > max(plain_rows, 1)


def _by_labels(sheet: Sheet, lines: list[str]) -> Sheet:
    rows = []
    for number, line in enumerate(lines, 1):
        cells = _labelled(line)
        if len(dict(cells)) < len(cells):
            raise InputError(f"{sheet.name}, line {number}: has a label twice; split the line")
        if not cells and NUMBER_START.match(line):
            raise InputError(f"{sheet.name}, line {number}: has no labels, as the other lines do")
        rows.append(dict(cells))
    # A line without a number, such as "Warning: low battery", is a message.
    rows = [row if any(map(NUMBER_START.match, row.values())) else {} for row in rows]
    labels = [*dict.fromkeys(label for row in rows for label in row)]
    check_size(sheet.name, cells=len(labels) * len(rows))
    table = [[row.get(label, "") for label in labels] if row else [] for row in rows]
    if sheet.is_unfinished:  # so that a last line which is cut short is shorter than the others
        table[-1] = table[-1][: max(map(labels.index, rows[-1]), default=0) + 1]
    return sheet._replace(lines=table, delimiter="\t", names=labels)
