"""A first look at a table, for `new --data`: which column is the time, and which hold numbers."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError
from odearena.readers.table import clock
from odearena.readers.table.cells import GAPS, NUMBER_START
from odearena.readers.table.dialect import COUNTED, STAMPED, Dialect
from odearena.readers.table.header import Header, is_value
from odearena.readers.table.roles import usual_name
from odearena.readers.table.sheet import Sheet
from odearena.readers.table.source import read_sheets
from odearena.readers.table.stacked import chosen_table
from odearena.readers.table.table import choose_sheet
from odearena.readers.table.transposed import row_names

_TIME = re.compile(
    r"(?i)(t|time\w*|zeit\w*|temps|tiempo|date\w*|elapsed\w*|year|day|hours?|sec\w*|millis|t_[mu]?s(ec)?)\b"
)
_GROUP = re.compile(r"(?i)(run|trial|experiment|batch|group)(_?id)?")
_INDEX = re.compile(r"(?i)(|#|n|no\.?|index|row|record|sample|cycle n[ro]\.?|unnamed.*)")


class Columns(NamedTuple):
    time: str  # or COUNTED, or STAMPED
    numeric: list[str]
    group: str | None
    dialect: Dialect  # with the keys that the table needs
    dose: str | None = None  # in a dosing table


def survey(file: Path) -> Columns:
    for sheet in read_sheets(file, Dialect()):
        names = row_names(sheet)
        time = next(filter(_names_a_time, names), None)
        if time and len(names) > 1:
            for table in (None, 1):
                with suppress(InputError):
                    dialect = Dialect(transpose=True, sheet=sheet.title, table=table)
                    found = _columns(*choose_sheet(file, [time], dialect, time)[:2], dialect)
                    if found.time == time:
                        return found
    try:
        sheet, header, _ = choose_sheet(file, (), Dialect())
    except InputError:
        sheet, header, _ = choose_sheet(file, ["#1"], Dialect())
    found = _columns(sheet, header, Dialect(sheet=sheet.title))
    time = None if found.time in (COUNTED, STAMPED) else found.time
    try:
        chosen_table(sheet, header, [*filter(None, [time]), found.numeric[0]], time, None)
    except InputError:
        return found._replace(dialect=replace(found.dialect, table=1))
    return found


def _columns(sheet: Sheet, header: Header, dialect: Dialect) -> Columns:
    rows = [header.split(line) for line in sheet.lines[header.first_data_line - 1 :][:200]]
    counts = [sum(map(is_value, row)) for row in rows]
    least = 2 if sum(count > 1 for count in counts) > 1 else 1
    rows = [row for row, count in zip(rows, counts, strict=True) if count >= least]
    titles = header.names or [f"#{k + 1}" for k in range(header.width)]
    names = [t if t and len(header.matches(t)) == 1 else f"#{k + 1}" for k, t in enumerate(titles)]
    cells = [[row[k] for row in rows if k < len(row) and row[k]] for k in range(header.width)]
    cells = [[cell for cell in own if cell.casefold() not in GAPS] for own in cells]
    valued = [
        k
        for k, own in enumerate(cells)
        if 2 * sum(bool(NUMBER_START.match(c)) for c in own) > len(own)
    ]
    group = next((k for k, title in enumerate(titles) if _names_a_group(title)), None)
    if group is not None and not 1 <= len(set(cells[group])) < len(rows) / 2:  # it counts the rows
        valued, group = [k for k in valued if k != group], None
    valued = [k for k in valued if k != group and not _INDEX.fullmatch(titles[k])]
    of_day = [k for k in valued if clock.TIME_OF_DAY.fullmatch(cells[k][0])]
    timed = [k for k in valued if _names_a_time(titles[k])]
    unnamed = [k for k in valued[:1] if _rises(cells[k]) and any(cells[j][1:] for j in valued[1:])]
    time = next(iter(of_day + timed + unnamed), None)
    if dialect.transpose and (time is None or not _rises(cells[time])):
        raise InputError(f"{sheet.name}: has no row of times")  # but one of settings
    others = [k for k in valued if k != time and not clock.holds_timestamps(cells[k], Dialect())]
    numeric = [k for k in others if k not in timed] or others  # a reading may be a time too
    if not numeric:
        raise InputError(f"{sheet.name}: should have a column of readings")
    dose = next(iter(header.matches("AMT")), None) if header.matches("DV") else None
    if dose is not None:
        numeric = header.matches("DV")
    if time is None and not sheet.stamps:
        dialect = replace(dialect, interval=1.0)
    return Columns(
        time=(STAMPED if sheet.stamps else COUNTED) if time is None else names[time],
        numeric=[names[k] for k in numeric],
        group=None if group is None else names[group],
        dialect=dialect,
        dose=None if dose is None else names[dose],
    )


def _names_a_group(title: str) -> bool:
    return bool(_GROUP.fullmatch(title)) or usual_name(title) == "ID"


def _names_a_time(title: str) -> bool:
    """A capital T, also with its unit, is a temperature."""
    return "time" in title.lower() or bool(_TIME.match(title) and not re.match(r"T\b", title))


def _rises(cells: list[str]) -> bool:
    """Mostly, since it may start again with each experiment. What is no number may be a date."""
    try:
        steps = [b - a for a, b in pairwise(float(each.replace(",", ".")) for each in cells)]
    except ValueError:
        return True
    return sum(step > 0 for step in steps) >= 2.5 * sum(step < 0 for step in steps) and any(steps)
