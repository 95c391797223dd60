"""From cells to numbers, whichever way decimals, thousands and signs are written."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from numbers import Real
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.readers.table.body import Body
from odearena.readers.table.dialect import Dialect

# Not NFKC, which would make 102 of 10².
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "−–’\u00a0\u2009\u202f", "--'   "
)
_PLAIN = re.compile(r"[0-9eE+\-.\n]*")
_FORM = re.compile(
    r"(?P<bracket>\()?(?P<sign>[+-])?(?P<digits>[.,]?[0-9](?:[0-9.,']| (?=[0-9]))*)"
    r"(?:[eEdD](?P<power>[+-]?[0-9]+))?(?(bracket)\)|(?P<minus>-)?) ?(?P<unit>(?:[^\W\d_]|[°%]).*)?"
)
_WITH_MARK = {
    mark: re.compile(rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{other} '][0-9]{{3}})+)(?:[{mark}][0-9]*)?")
    for mark, other in (".,", ",.")
}
_SETTLE = 'say which mark is the decimal one with [data] decimal = "," or "."'


class _Column(NamedTuple):
    forms: dict[int, re.Match[str]]  # by row
    marks: set[str]  # that occur
    possible: set[str]  # as the decimal mark
    grouped: bool  # some cell proves that thousands are marked


def read_numbers(
    body: Body, names: Collection[str], dialect: Dialect, quoted: bool
) -> dict[str, Array]:
    """`quoted`: the cells are between commas, so one with a comma in it was put in quotes."""
    typed = {name: _take_typed(body, name) for name in names}
    found = {name: _plain(body.texts[name]) for name in names} if dialect.decimal != "," else {}
    if all(found.get(name) is not None for name in names):
        values = {name: array for name, array in found.items() if array is not None}
    else:
        columns = {name: _survey(body, name) for name in names}
        values = {}
        for name, column in columns.items():
            mark = dialect.decimal or _mark(body, name, columns, quoted)
            values[name] = _convert(body, name, column, mark)
    for name, array in values.items():
        for row, (number, text) in typed[name].items():
            array[row], body.texts[name][row] = number, text
        if np.isinf(array).any():
            raise body.error(name, int(np.isinf(array).argmax()), "is not a finite number")
    return values


def _take_typed(body: Body, name: str) -> dict[int, tuple[float, str]]:
    """The cells that are numbers already, with their texts. Meanwhile those count as gaps."""
    found = {}
    for row, cell in enumerate(body.typed.get(name, ())):
        if isinstance(cell, Real | Decimal | timedelta):
            number = cell.total_seconds() if isinstance(cell, timedelta) else float(cell)
            found[row], body.texts[name][row] = (number, body.texts[name][row]), ""
    return found


def _plain(texts: list[str]) -> Array | None:
    with suppress(ValueError):
        if _PLAIN.fullmatch("\n".join(texts)):
            return np.array([float(text) if text else math.nan for text in texts])
    return None


def _survey(body: Body, name: str) -> _Column:
    forms, possible = {}, {".", ","}
    for row, text in enumerate(body.texts[name]):
        if not text:
            continue
        form = _FORM.fullmatch(text.translate(_TO_ASCII))
        own = {mark for mark in ".," if form and _WITH_MARK[mark].fullmatch(form["digits"])}
        if not form or not own or sum(map(bool, form.group("bracket", "sign", "minus"))) > 1:
            raise _no_number(body, name, row)
        if form["power"] and len(own) == 2:
            own = own & set(form["digits"]) or own
        if not (possible := possible & own):
            cause = "has another decimal mark than the cells above it; use one throughout"
            raise body.error(name, row, cause)
        forms[row] = form
    units = [form["unit"] for form in forms.values()]
    has_typed = any(cell is not None for cell in body.typed.get(name, ()))  # and so has no unit
    if any(units) and (len(set(units)) > 1 or len(units) < 2 or has_typed):
        usual = None if None in units else units[0]
        odd = next((row for row, form in forms.items() if form["unit"] != usual), next(iter(forms)))
        raise _no_number(body, name, odd)
    if any(units):
        body.notes.append(f"column {name!r} has {units[0]!r} after every number, which is left out")
    if bracketed := [row for row, form in forms.items() if form["bracket"]]:
        if has_typed or any(form["sign"] == "-" for form in forms.values()):
            cause = (
                "may be negative or in doubt; write it with a minus, or list it in [data] missing"
            )
            raise body.error(name, bracketed[0], cause)
        body.applied.append(f"brackets in {name!r} stand for a minus")
    marks = [re.sub("[^.,]", "", form["digits"]) for form in forms.values()]
    return _Column(forms, set("".join(marks)), possible, any(len(each) > 1 for each in marks))


def _mark(body: Body, name: str, columns: dict[str, _Column], quoted: bool) -> str:
    """The column's own cells decide, or else those of the other columns."""
    column = columns[name]
    clear = [each for each in columns.values() if len(each.possible) == 1]
    shown = {mark for each in clear for mark in each.possible}
    if not column.marks:
        return "."
    if len(column.possible) == 1:
        (mark,) = column.possible
    elif len(shown) == 1:
        (mark,) = shown
    else:
        mark = "."
    other = "," if mark == "." else "."
    if other not in column.marks:
        return mark
    row = next(row for row, form in column.forms.items() if other in form["digits"])
    if any(each.grouped and each.possible == {mark} for each in clear) or (
        quoted and shown == {"."}
    ):
        text = body.texts[name][row]
        body.applied.append(f"{other!r} marks thousands in {name!r}, as in {text}")
        return mark
    what = "comma" if other == "," else "point"
    raise body.error(name, row, f"could have a decimal {what} or a thousands separator; {_SETTLE}")


def _convert(body: Body, name: str, column: _Column, mark: str) -> Array:
    values = np.full(len(body.lines), np.nan)
    for row, form in column.forms.items():
        if not _WITH_MARK[mark].fullmatch(form["digits"]):
            raise body.error(name, row, f"is no number with {mark!r} as its decimal mark")
        digits = re.sub(f"[^0-9{mark}]", "", form["digits"]).replace(",", ".")
        negative = form["bracket"] or form["minus"] or form["sign"] == "-"
        body.texts[name][row] = f"{'-' * bool(negative)}{digits}e{form['power'] or 0}"
        values[row] = float(body.texts[name][row])
    return values


def _no_number(body: Body, name: str, row: int) -> Exception:
    advice = "leave a missing reading empty, or list its text in [data] missing"
    return body.error(name, row, f"is not a finite number; {advice}")
