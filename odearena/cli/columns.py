"""A first look at a table: which column is the time, and which hold numbers."""

import re
from pathlib import Path
from typing import NamedTuple

from odearena.errors import InputError
from odearena.readers.table import clock
from odearena.readers.table.cells import NUMBER_START
from odearena.readers.table.dialect import Dialect
from odearena.readers.table.header import is_value
from odearena.readers.table.table import choose_sheet

_TIME = re.compile(
    r"(?i)(t|time\w*|zeit\w*|temps|tiempo|date\w*|elapsed\w*|year|day|hours?|sec\w*|millis|t_[mu]?s(ec)?)\b"
)
_GROUP = re.compile(r"(?i)(id|run|subject|patient|trial|experiment|batch|group)(_?id)?")
_INDEX = re.compile(r"(?i)(|#|n|no\.?|index|row|record|sample|unnamed.*)")


class Columns(NamedTuple):
    time: str
    numeric: list[str]
    group: str | None
    sheet: str | None


def survey(file: Path) -> Columns:
    sheet, header, _ = choose_sheet(file, (), Dialect())
    rows = [header.split(line) for line in sheet.lines[header.first_data_line - 1 :][:200]]
    rows = [row for row in rows if sum(map(is_value, row)) > 1]
    titles = header.names or [f"#{k + 1}" for k in range(header.width)]
    names = [t if t and len(header.matches(t)) == 1 else f"#{k + 1}" for k, t in enumerate(titles)]
    cells = [[row[k] for row in rows if k < len(row) and row[k]] for k in range(header.width)]
    valued = [
        k
        for k, own in enumerate(cells)
        if 2 * sum(bool(NUMBER_START.match(c)) for c in own) > len(own)
    ]
    group = next((k for k, title in enumerate(titles) if _GROUP.fullmatch(title)), None)
    if group is not None and not 1 <= len(set(cells[group])) < len(rows) / 2:  # it counts the rows
        valued, group = [k for k in valued if k != group], None
    valued = [k for k in valued if k != group and not _INDEX.fullmatch(titles[k])]
    of_day = [k for k in valued if clock.TIME_OF_DAY.fullmatch(cells[k][0])]
    timed = [k for k in valued if _names_a_time(titles[k])]
    time = next(iter(of_day + timed + valued), None)
    others = [k for k in valued if k != time and not clock.holds_timestamps(cells[k], Dialect())]
    numeric = [k for k in others if k not in timed] or others  # a reading may be a time too
    if time is None or not numeric:
        raise InputError(f"{sheet.name}: should have a column of times and one of readings")
    return Columns(
        names[time],
        [names[k] for k in numeric],
        None if group is None else names[group],
        sheet.title,
    )


def _names_a_time(title: str) -> bool:
    """A capital T, also with its unit, is a temperature."""
    return "time" in title.lower() or bool(_TIME.match(title) and not re.match(r"T\b", title))
