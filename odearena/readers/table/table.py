"""Reads the wanted columns of a table as numbers, and says what it read and passed over."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from odearena.base.errors import InputError, suggest
from odearena.model.arrays import Array, Indices, Mask
from odearena.readers.table import clock, dosing
from odearena.readers.table.body import GROUP, Body, read_body
from odearena.readers.table.cells import is_blank
from odearena.readers.table.dialect import COUNTED, SECONDS, STAMPED, Dialect
from odearena.readers.table.dosing import Layout, Roles, Uses
from odearena.readers.table.header import Header, find_header, is_value, position_of
from odearena.readers.table.numbers import read_numbers
from odearena.readers.table.sheet import Sheet
from odearena.readers.table.source import Source, read_sheets
from odearena.readers.table.stacked import chosen_table
from odearena.readers.table.transposed import runs_along_rows, transposed

_PLAIN = Dialect()
_UNUSED = Uses()
_DATE, _HALF = "\0date", "\0half"  # no user's columns


@dataclass(frozen=True)
class Table:
    name: str
    lines: Indices  # of the rows, in the file
    columns: dict[str, Array]  # NaN for a gap; the time column has none
    labels: list[str] | None  # of the rows, from the group's column
    origin: clock.Origin | None  # if the times are counted from the first
    time_unit: float | None  # of a duration in another column, unless that is unknown
    summary: str
    notes: list[str]
    texts: dict[str, NDArray[np.object_]]  # of the columns that were wanted as text
    no_reading: Mask  # the rows that say that they hold none
    roles: Roles  # the columns that a dosing table has

    @cached_property
    def known_labels(self) -> dict[str, set[str]]:
        return {name: set(each) for name, each in self.texts.items()}


def read_table(
    source: Source,
    time: str | None,
    wanted: Mapping[str, str],
    dialect: Dialect = _PLAIN,
    group: tuple[str, str | None] | None = None,
    *,
    as_text: Mapping[str, str] | None = None,
    uses: Uses = _UNUSED,
) -> Table:
    """`wanted` maps each column, `time` among them, to the place that asks for it.

    So does `as_text`. `group` is a column of labels and its place, or with None if the table may
    lack it.
    """
    as_text = as_text or {}
    # Two kinds of time are in no column.
    column = None if time in (COUNTED, STAMPED) else time
    wanted = {name: place for name, place in wanted.items() if name != time or column}
    sheet, header, notes = choose_sheet(source, wanted, dialect, column)
    for name, place in wanted.items():
        _locate(sheet, header, name, place)
    if not dialect.transpose:
        may_restart = dialect.sort or group is not None
        header, remarks = chosen_table(
            sheet, header, wanted, column, dialect.table, may_restart=may_restart
        )
        notes += remarks
    positions = {name: _locate(sheet, header, name, place) for name, place in wanted.items()}
    _check_distinct(sheet, header, positions, wanted)
    labels = {f"\0={name}": _locate(sheet, header, name, place) for name, place in as_text.items()}
    if group and (group[1] or header.matches(group[0])):
        labels[GROUP] = _locate(sheet, header, group[0], group[1] or sheet.name)
    if column:
        labels |= _beside_the_time(sheet, header, positions[column])
    layout = Layout({}, {}, {})
    if uses is not _UNUSED:
        own = filter(None, [column, group[0] if group else None])
        layout = dosing.layout_of(header, uses, [*dialect.ignore, *own])
    positions |= layout.amounts | layout.numbers
    labels |= layout.labels
    body = read_body(
        sheet,
        header,
        positions,
        labels,
        column,
        dialect.missing,
        counts_rows=time == COUNTED,
        strikes=layout.strikes,
    )
    if header.delimiter == " " and not header.names:
        first = header.split(sheet.lines[body.lines[0] - 1])
        if any(" " in cell for cell in first):
            body.applied.append(f"its columns are counted as in {first}")

    headings = _with_units(sheet, header, body)
    dosing.require_one_unit(body, layout, headings, positions[column] if column else None, dialect)
    dosing.flags_as_numbers(body, layout, positions, dialect)
    no_reading = dosing.without_reading(body, layout, uses, dialect.missing)
    if time == STAMPED:
        _take_stamps(sheet, body)
        column = STAMPED
    names = [*dict.fromkeys([*positions, *filter(None, [column])])]
    is_quoted = header.delimiter == ","
    columns, origin, is_stamped = _as_numbers(body, names, column, labels, dialect, is_quoted)
    if time == COUNTED:
        columns[COUNTED] = clock.counted(body.groups, dialect)
    unit = None if is_stamped or origin else 1.0
    return Table(
        name=sheet.name,
        lines=np.array(body.lines),
        columns=columns,
        labels=body.texts.get(GROUP),
        origin=origin,
        time_unit=SECONDS[dialect.time_unit] if dialect.time_unit else unit,
        summary=_summary(sheet, header, body, {*positions.values(), *labels.values()}),
        notes=[f"{sheet.name}: {note}" for note in (*notes, *body.notes)],
        texts={name: np.array(body.texts[f"\0={name}"], dtype=object) for name in as_text},
        no_reading=no_reading,
        roles=dosing.roles_of(body, layout, columns, dialect),
    )


def _with_units(sheet: Sheet, header: Header, body: Body) -> list[str]:
    """Each column's name, and what a row of units below the header has for it."""
    below = header.split(sheet.lines[header.first_data_line - 1])
    if body.lines[0] == header.first_data_line or len(below) != len(header.names):
        return header.names
    return [f"{name} {unit}".strip() for name, unit in zip(header.names, below, strict=True)]


def _take_stamps(sheet: Sheet, body: Body) -> None:
    body.texts[STAMPED] = [sheet.stamps[line - 1] if sheet.stamps else "" for line in body.lines]
    if "" in body.texts[STAMPED]:
        line = body.lines[body.texts[STAMPED].index("")]
        raise InputError(
            f"{sheet.name}, line {line}: has no monitor's time before it, which {STAMPED!r} means"
        )


def _as_numbers(
    body: Body,
    names: list[str],
    time: str | None,
    labels: Mapping[str, int],
    dialect: Dialect,
    is_quoted: bool,
) -> tuple[dict[str, Array], clock.Origin | None, bool]:
    """The columns, the origin of their times, and whether those are written as on a clock."""
    if time and _HALF in labels:
        body.texts[time] = [*map(" ".join, zip(body.texts[time], body.texts[_HALF], strict=True))]
    if time and _DATE in labels:
        dialect = clock.join_dates(body, time, body.texts[_DATE], dialect)
        body.applied.append(f"the times take their dates from column {labels[_DATE] + 1}")
    is_whole = labels.keys().isdisjoint((_DATE, _HALF))
    found = clock.from_types(body, time, dialect) if time and is_whole else None
    is_stamped = bool(time and (found or clock.holds_timestamps(body.texts[time], dialect)))
    numeric = [name for name in names if not (name == time and is_stamped)]
    columns = read_numbers(body, numeric, dialect, is_quoted)
    origin = None
    for mark, name in product(dialect.missing, set(numeric) - {time}):
        with suppress(ValueError):
            columns[name][columns[name] == float(mark)] = np.nan
    if time and is_stamped:
        columns[time], origin = found or clock.from_timestamps(body, time, dialect)
    elif time:
        columns[time], origin = clock.from_numbers(body, time, columns[time], dialect)
    return {name: columns[name] for name in names}, origin, is_stamped


def choose_sheet(
    source: Source, wanted: Collection[str], dialect: Dialect, time: str | None = None
) -> tuple[Sheet, Header, list[str]]:
    """Of a workbook, the one that has the columns. With notes on what was passed over."""
    sheets = read_sheets(source, dialect, wanted)
    found = []
    causes = []
    for sheet in sheets:
        try:
            own = transposed(sheet, wanted, time, dialect) if dialect.transpose else sheet
            header = find_header(
                own, wanted, replace(dialect, skip=0) if own is not sheet else dialect
            )
            found.append((sum(bool(header.matches(name)) for name in wanted), own, header))
        except InputError as error:
            causes.append(error)
    count = max((each[0] for each in found), default=-1)
    if count < len(wanted):
        for sheet in (each for each in sheets if runs_along_rows(each, wanted, dialect)):
            if dialect.transpose and causes:
                raise next((each for each in causes if str(each).startswith(sheet.name)), causes[0])
            if not dialect.transpose:
                raise InputError(
                    f"{sheet.name}: has {', '.join(map(repr, wanted))} at the start of rows, and "
                    "not above columns; add [data] transpose = true"
                )
    if not found:
        raise causes[0] if len(sheets) == 1 else InputError(f"{source}: has no rows of numbers")
    _, sheet, header = max(found, key=lambda each: each[0])
    rivals = [each.title for other, each, _ in found if other == count == len(wanted)]
    if wanted and len(rivals) > 1:
        raise InputError(
            f"{source}: the sheets {', '.join(map(repr, rivals))} all have these columns; "
            "say which with [data] sheet"
        )
    notes = []
    if header.skipped:
        _require_no_rows_above(sheet, header, dialect.skip)
        notes.append(f"skipped {header.skipped} line(s) above the header")
    if len(sheets) > 1:
        notes.append(f"skipped {len(sheets) - 1} other sheet(s)")
    return sheet, header, notes


def _require_no_rows_above(sheet: Sheet, header: Header, skip: int) -> None:
    """A capture may begin in the middle of a log, whose header comes only with a restart."""
    above = [line for line in sheet.lines[skip : header.first_data_line - 2] if not is_blank(line)]
    rows = [header.split(line) for line in above]
    alike = [row for row in rows if len(row) == header.width and all(map(is_value, row))]
    if header.names and len(alike) > 2:
        line = header.first_data_line - 1
        raise InputError(
            f"{sheet.name}, line {line}: the header has rows of numbers above it; move it to the "
            f"top, or leave them out with [data] skip = {line - 1}"
        )


def _beside_the_time(sheet: Sheet, header: Header, position: int) -> dict[str, int]:
    """A logger may give the date, the time of day, and AM or PM a column each."""
    top = sheet.values[header.first_data_line - 1 :][:5]
    if any(isinstance(cell, timedelta) for row in top for cell in row[position : position + 1]):
        return {}  # a duration is no time of day
    for row in map(header.split, sheet.lines[header.first_data_line - 1 :][:5]):
        if position < len(row) and clock.TIME_OF_DAY.fullmatch(row[position]):
            dates = [k for k, cell in enumerate(row) if clock.is_date(cell)]
            found = {_DATE: min(dates, key=lambda k: abs(k - position))} if dates else {}
            halved = "".join(row[position + 1 : position + 2]).upper() in ("AM", "PM")
            return found | ({_HALF: position + 1} if halved else {})
    return {}


def _locate(sheet: Sheet, header: Header, name: str, place: str) -> int:
    matches, where = header.matches(name), f"{place}: {sheet.name}"
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(f'"#{k + 1}"' for k in matches)
        raise InputError(f"{where} has several columns named {name!r}; say {choices}")
    if position_of(name) is not None:
        raise InputError(f"{where} has {header.width} column(s), so there is no {name!r}")
    names = [each for each in header.names if each]
    longer = [each for each in names if each.casefold().startswith(f"{name.casefold()} ")]
    advice = f"did you mean {longer[0]!r}?" if longer else suggest(name, names)
    advice = advice if names else 'with no header, write "#1", "#2"...'
    raise InputError(f"{where} has no column {name!r}; {advice}")


def _check_distinct(
    sheet: Sheet, header: Header, positions: Mapping[str, int], wanted: Mapping[str, str]
) -> None:
    """Whoever asks for both t and T means two columns, so the one cannot stand for the other."""
    for name, k in positions.items():
        if position_of(name) is None and name not in header.names:
            for other, taken in positions.items():
                if taken == k and other != name:
                    raise InputError(
                        f"{wanted[name]}: {sheet.name} has no column {name!r}, and "
                        f"{header.names[k]!r} is already read as {other!r}; name the column as its "
                        "header spells it"
                    )


def _summary(sheet: Sheet, header: Header, body: Body, read: set[int]) -> str:
    def listed(columns: Collection[int]) -> str:
        names = [repr(header.names[k]) if header.names else f"#{k + 1}" for k in sorted(columns)]
        return ", ".join(names[:20]) + f" and {len(names) - 20} more" * (len(names) > 20)

    unused = [
        k for k in range(header.width) if k not in read and (not header.names or header.names[k])
    ]
    parts = [f"{len(body.lines):,} rows, on lines {body.lines[0]} to {body.lines[-1]}"]
    parts.append(f"read {listed(read)}")
    if unused:
        parts.append(f"left {listed(unused)}")
    return f"{sheet.name}: {'; '.join([*parts, *body.applied])}"
