"""Several tables in one sheet, one under the other, as a plate reader writes them."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from odearena.base.errors import InputError
from odearena.readers.table.cells import is_blank, is_comment, uncommented
from odearena.readers.table.header import Header, fold, is_value
from odearena.readers.table.sheet import Sheet

_NEAR = 3  # lines after an empty one, among which a header may stand


@dataclass
class _Below:
    header: Header
    start: int  # the line of its title, or else of its header
    is_repeat: bool  # of the header before
    has_columns: bool
    is_new_reading: bool  # it has a title of its own, and its time starts again


def chosen_table(
    sheet: Sheet,
    first: Header,
    wanted: Collection[str],
    time: str | None,
    number: int | None,
    *,
    may_restart: bool = False,
) -> tuple[Header, list[str]]:
    """Its header, which says where it ends, and notes.

    A repeated header continues a table. If it has a title and its time starts again, it may be of
    another quantity, so it does that only with `may_restart`.
    """
    is_searched = first.names and first.names != sheet.names
    below = list(_headers_below(sheet, first, wanted, time)) if is_searched else []
    if number is None:
        for each in (each for each in below if not each.is_repeat):
            how = "other headings" if each.has_columns else "other columns"
            raise InputError(
                f"{sheet.name}, line {each.header.first_data_line - 1}: another table starts here, "
                f"with {how}; say which to read, as [data] table = 1 does for the first"
            )
        for each in (each for each in below if each.is_new_reading and not may_restart):
            raise InputError(
                f"{sheet.name}, line {each.start}: another table starts here, with the same "
                "header; read one with [data] table = N, or join them with sort = true"
            )
        return first, []
    others = [each for each in below if not each.is_repeat or each.is_new_reading]
    ends = [*(each.start - 1 for each in others), None]
    headers = [first, *(each.header if each.has_columns else None for each in others)]
    tables = [replace(x, last_line=end) for x, end in zip(headers, ends, strict=True) if x]
    if number > len(tables):
        raise InputError(
            f"{sheet.name}: has {len(tables)} table(s) with these columns, so there is no "
            f"[data] table = {number}"
        )
    return tables[number - 1], [f"skipped {len(others)} other table(s)"] * bool(others)


def _headers_below(
    sheet: Sheet, first: Header, wanted: Collection[str], time: str | None
) -> Iterator[_Below]:
    places = {name: first.matches(name)[0] for name in wanted}
    titles = {fold(first.names[k]) for k in places.values() if k < len(first.names)} - {""}
    words = "|".join(re.escape(each).replace(r"\ ", r"[\s_]+") for each in titles) or "$^"
    mention = re.compile(rf"(?<![^\W_])(?:{words})(?![^\W_])", re.I)
    clock = None if time is None else places[time]
    lead = min(places.values()) if clock is None else clock  # a column that each row fills
    latest, blank_at, values = first, 0, sum(map(is_value, first.names))
    for number, line in enumerate(
        islice(sheet.lines, first.first_data_line - 1, None), first.first_data_line
    ):
        if is_blank(line):
            blank_at = number
            continue
        # The line under a header may be one of units.
        is_apart = latest.first_data_line < blank_at and number - blank_at <= _NEAR
        if not is_apart and not any(map(mention.search, [line] if isinstance(line, str) else line)):
            continue
        names = first.split(uncommented(line))
        header = Header(names, len(names), first.delimiter, number + 1, spans=first.spans)
        is_repeat = _headings(header) == _headings(latest)
        filled = {fold(each) for each in names if each}
        has_columns = all(header.matches(name) for name in wanted)
        has_titles = has_columns and filled >= titles
        if _is_timed(names, clock) and not is_repeat:
            continue
        if not is_repeat and not has_titles:
            if is_comment(line) or sum(map(is_value, names)) > values or len(filled) < 2:
                continue
            # Without a name in common, it matters only if its rows would pass for ours.
            is_wide = is_apart and len(filled) > max(places.values())
            rows = _rows_from(sheet, header, number, 1)
            if not (filled & titles or (is_wide and any(_is_timed(x, lead) for x in rows[:2]))):
                continue
            if not any(is_value(cell) for row in rows for cell in row):
                continue
        start = _title_line(sheet, latest, number, lead)
        restarts = is_repeat and start < number and _restarts(sheet, latest, header, time, start)
        yield _Below(header, start, is_repeat, has_columns, restarts)
        latest = header
        if time is not None and has_columns:
            clock = lead = header.matches(time)[0]


def _headings(header: Header) -> list[str]:
    names = [*map(fold, header.names)]
    return names[: max((k + 1 for k, name in enumerate(names) if name), default=0)]


def _rows_from(sheet: Sheet, header: Header, index: int, step: int) -> list[list[str]]:
    """The next few that are not empty, from that index of the lines."""
    places = range(index, len(sheet.lines) if step > 0 else -1, step)
    lines = (sheet.lines[k] for k in places if not is_blank(sheet.lines[k]))
    return [*map(header.split, islice(lines, _NEAR))]


def _is_timed(row: list[str], place: int | None) -> bool:
    return place is not None and place < len(row) and is_value(row[place])


def _title_line(sheet: Sheet, above: Header, number: int, lead: int) -> int:
    """Where the lines over a header begin that are no rows of the table above, if any do."""
    start = number
    for k in range(number - 1, above.first_data_line - 1, -1):
        if not is_blank(line := sheet.lines[k - 1]):
            row = above.split(line)
            # A plate reader's title may be its wavelengths, as in 485,528.
            stands_alone = is_blank(sheet.lines[k - 2]) and sum(map(bool, row)) < len(
                _headings(above)
            )
            if _is_timed(row, lead) and not (stands_alone and start == number):
                break
            start = k
    return start


def _restarts(sheet: Sheet, above: Header, header: Header, time: str | None, start: int) -> bool:
    if time is None or not header.matches(time):
        return True
    k = header.matches(time)[0]

    def clock(rows: list[list[str]]) -> list[float]:
        text = next((row[k] for row in rows if k < len(row) and is_value(row[k])), "")
        return [float(x.replace(",", ".")) for x in re.findall(r"\d+(?:[.,]\d+)?", text)]

    before = _rows_from(sheet, above, start - 2, -1)
    return clock(_rows_from(sheet, header, header.first_data_line - 1, 1)) < clock(before)
