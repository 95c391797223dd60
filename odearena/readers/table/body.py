"""The wanted cells of the rows below the header, and an account of every line that is no row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from odearena.base.errors import InputError
from odearena.readers.table.cells import GAPS, NUMBER_START, is_blank
from odearena.readers.table.header import Header, fold, is_value
from odearena.readers.table.rows import rows_below, without_a_cut_end
from odearena.readers.table.sheet import Sheet, Unreadable

GROUP = "\0group"  # the column that splits the table into experiments
_MEANT_AS_A_TIME = re.compile(r"(?i)\d|^#|^[+-]?inf(inity)?$")
_TOTAL = re.compile(r"(?i)(totals?|sum|summe|gesamt|mean|average):?")
_SUMMARY = re.compile(
    r"(?i)\b((sub)?totals?|sum|summe|gesamt|mean|mittelwert|moyenne|average|avg|median|std|stdev"
    r"|sd|sem|min|max|minimum|maximum|count|rows|records|samples)\b"
)


@dataclass
class Body:
    name: str
    texts: dict[str, list[str]]  # by column; a gap is empty
    lines: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what cannot change an answer
    applied: list[str] = field(default_factory=list)  # conversions, for the account of the table
    typed: dict[str, list[Any]] = field(default_factory=dict)  # None for a cell of text, or a gap

    @property
    def groups(self) -> list[str]:
        return self.texts.get(GROUP) or [""] * len(self.lines)

    def error(self, column: str, row: int, cause: str) -> InputError:
        text = self.texts[column][row]
        name = column.removeprefix("\0")
        return InputError(
            f"{self.name}, line {self.lines[row]}, column {name!r}: {text!r:.60} {cause}"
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
    strikes: int | None = None,
) -> Body:
    """`numeric` and `labels` give the positions of the columns. `time` is among the first.

    With `counts_rows`, a row's place gives its time, so none may be passed over in doubt.
    A C in the column `strikes` strikes its row out.
    """
    body = Body(sheet.name, {name: [] for name in (*numeric, *labels)})
    # Marks that are numbers are found by their value, later, and never among the times.
    gaps = {*GAPS, *(text.casefold() for text in missing if not re.fullmatch(r"[-+.0-9e]+", text))}
    clock = None if time is None else list(numeric).index(time)
    last_wanted = max(numeric.values())
    skipped: dict[str, list[int]] = {}
    doubtful: list[tuple[int, InputError]] = []  # a footer, unless more rows follow
    first_row: list[str] = []
    remarked = 0
    headings = [*map(fold, header.names)]
    rows = rows_below(sheet, header, skipped, strikes, with_empty=counts_rows)
    for line, row in without_a_cut_end(sheet, rows, numeric, time, skipped):
        if sheet.title:
            _require_readable(sheet, line, {**numeric, **labels})
        texts = [
            row[k] if k < len(row) and row[k].casefold() not in gaps else ""
            for k in numeric.values()
        ]
        misshapen = None if sheet.title else _width_complaint(header, row, last_wanted)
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
        if first_row and _is_a_total(row, first_row):
            cause = f"may be a row or a total, since it holds {row[0]!r}; remove it"
            doubtful.append((line, InputError(f"{sheet.name}, line {line}: {cause}")))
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
            if len(row) <= last_wanted and sheet.title is None:
                skipped.setdefault("", []).append(line)
            body.lines.append(line)
            first_row = first_row or row
            texts += [row[k] if k < len(row) else "" for k in labels.values()]
            for column, text in zip(body.texts.values(), texts, strict=True):
                column.append(text)
            continue
        word = row[numeric[time]] if time and numeric[time] < len(row) else ""
        if word and word in missing:
            skipped.setdefault("have a time that is listed as missing", []).append(line)
            continue
        cause = misshapen or f"has values but no time in {time!r}"
        if word and not misshapen:
            cause += f"; give it one, or leave it out with [data] missing = [{word!r}]"
        error = InputError(f"{sheet.name}, line {line}: {cause}")
        adjoins = not body.lines or body.lines[-1] == line - 1
        if _may_be_a_reading(row, texts, clock, adjoins=adjoins, is_misshapen=bool(misshapen)):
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
    for name, k in numeric.items() if sheet.values else ():
        own = (sheet.values[line - 1][k : k + 1] for line in body.lines)
        body.typed[name] = [
            cell[0] if text and cell and not isinstance(cell[0], str) else None
            for cell, text in zip(own, body.texts[name], strict=True)
        ]
    body.notes += [_account(what, lines) for what, lines in skipped.items()]
    return body


def _is_a_total(row: list[str], first_row: list[str]) -> bool:
    """Whether a word such as Total opens it, in a column of numbers. Its time is then a sum."""
    if not row or not _TOTAL.fullmatch(row[0]):
        return False
    return is_value(first_row[0]) or first_row[0].casefold() in GAPS


def _may_be_a_reading(
    row: list[str], texts: list[str], clock: int | None, *, adjoins: bool, is_misshapen: bool
) -> bool:
    """Whether a line with numbers and no time is more likely a row than a total or a setting."""
    if _SUMMARY.search(" ".join(row)):
        return False
    if is_misshapen:
        return not row[0] or is_value(row[0]) or bool(NUMBER_START.match(row[0]))
    word = texts[clock or 0]
    return not word or (adjoins and not word.endswith(":") and any(map(is_value, texts)))


def _require_readable(sheet: Sheet, line: int, columns: Mapping[str, int]) -> None:
    """A total below the table is not read, so its formulas need no values."""
    if _SUMMARY.match(next(filter(None, sheet.lines[line - 1]), "")):
        return
    values = sheet.values[line - 1]
    for k in columns.values():
        if k < len(values) and isinstance(values[k], Unreadable):
            raise InputError(f"{sheet.name}, line {line}, column {k + 1}: {values[k].cause}")


def _as_counted(row: list[str], first: list[str], gaps: set[str], sheet: Sheet) -> tuple[bool, str]:
    """Whether a line is a row that takes its interval; or why that is in doubt, if more follow.

    `first` is the table's first row, if there has been one.
    """
    if not any(row):
        if sheet.is_frame:  # it has no empty lines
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
