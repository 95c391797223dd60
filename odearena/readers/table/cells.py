"""Splits lines into cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

LINES_SEARCHED = 1000  # for a header
# But not a spreadsheet's #N/A or #DIV/0!
COMMENT = re.compile(r" *(?:#(?!N/A|[A-Z/0]+[!?])|//|% )")
GAPS = {
    "",
    "nan",
    "-nan",
    "na",
    "n/a",
    "#n/a",
    "#nv",
    "<na>",
    "null",
    "none",
    ".",
    "-",
    "--",
    "–",
    "—",
}
NUMBER_START = re.compile(r"[(+\-−]? ?[.,]?\d(?!/\D)")
_TRAILING_COMMENT = re.compile(r"\s+#\s[^\"]*$")
_ONLY_NUMBERS = re.compile(r"[-+0-9.,eE\s]*")
_QUOTED = r'"[^"]*"'
# A cell between spaces: a word; a word with its unit or its time of day; or up to a double space.
WORDS = tuple(
    re.compile(rf"{_QUOTED}|{form}")
    for form in (r"\S+", r"\S+(?: [(\[][^)\]]*[)\]]| \d+:\d\d\S*(?: [AP]M)?)?", r"\S+(?: \S+)*")
)

Span = tuple[int, int]
Line = str | list[str]  # as it stands in a text file, or else the texts of its cells


class Row(NamedTuple):
    line: int  # counted from 1
    cells: list[str]


def start_of(line: Line) -> str:
    """The whole of a line of text, or else the first cell."""
    return line if isinstance(line, str) else "".join(line[:1])


def is_comment(line: Line) -> bool:
    return bool(COMMENT.match(start_of(line)))


def is_blank(line: Line) -> bool:
    return not line.strip(' \t,;|"\f') if isinstance(line, str) else not any(line)


def uncommented(line: Line) -> Line:
    """The line without the mark of a comment, in which a header may stand."""
    start = re.sub(r"^ *(?:#+|%+|//)\s*", "", start_of(line))
    return start if isinstance(line, str) else [start, *line[1:]]


def cells_of(line: Line, delimiter: str) -> list[str]:
    if not isinstance(line, str):
        return line
    if delimiter == " ":
        return words_of(line, WORDS[0])
    with suppress(csv.Error):
        return next(delimited([line], delimiter, 1)).cells
    return []


def delimited(lines: Sequence[str], delimiter: str, first_line: int) -> Iterator[Row]:
    """A quoted word may have more text after it. But a quote that is left open raises csv.Error."""
    reader, done = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    for cells in reader:
        if reader.line_num > done + 1 or (
            reader.line_num == len(lines) and lines[done].count('"') % 2
        ):
            own = lines[done : reader.line_num]
            list(csv.reader(own, delimiter=delimiter, skipinitialspace=True, strict=True))
        done = reader.line_num
        yield Row(first_line + reader.line_num - 1, [cell.strip() for cell in cells])


def without_remark(line: str, delimiter: str) -> str:
    found = _TRAILING_COMMENT.search(line)
    # In the middle of a row it is the text of a cell.
    return line[: found.start()] if found and delimiter not in found[0].replace(" ", "") else line


def words_of(line: Line, word: re.Pattern[str]) -> list[str]:
    if not isinstance(line, str):
        return line
    return [text.strip('"').strip() for text in word.findall(line)]


def spaced(line: str, width: int, spans: Sequence[Span]) -> list[str]:
    """`spans` are where the columns stand, if they are aligned. Only then can a gap be seen."""
    plain = line.split()
    if len(plain) == width and _ONLY_NUMBERS.fullmatch(line):
        return plain
    for word in WORDS[::-1] if spans else ():
        if (placed := under(line, word, spans)) is not None:
            return placed
    readings = (words_of(line, word) for word in WORDS)
    return next((cells for cells in readings if len(cells) == width), plain)


def under(line: str, word: re.Pattern[str], spans: Sequence[Span]) -> list[str] | None:
    """The cells, if each word stands under one column of its own."""
    cells = [""] * len(spans)
    for found in word.finditer(line):
        left, right = found.span()
        over = [k for k, (start, end) in enumerate(spans) if start < right and left < end]
        if len(over) != 1 or cells[over[0]]:
            return None
        cells[over[0]] = found[0].strip('"')
    return cells
