"""The columns of the usual pharmacokinetic layout: which a table has, and what they hold."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from odearena.base.errors import InputError
from odearena.model.arrays import Array, Mask
from odearena.readers.table.body import Body
from odearena.readers.table.cells import GAPS, NUMBER_START
from odearena.readers.table.dialect import SECONDS, Dialect
from odearena.readers.table.header import Header
from odearena.readers.table.roles import (
    AMOUNT_UNITS,
    CENSORED,
    FLAGS,
    NUMBERS,
    ROLES,
    TIME_UNITS,
    units_in,
    usual_name,
)

AMOUNT = re.compile(r"(?i)amt|amount|dose")  # in the name of a column of doses
_IN_ANY_TABLE = ("MDV", "EVID", "DVID", "C", *CENSORED)
_NOT_ZERO = re.compile(r"[-−+(0.,]*[1-9]")
_UNSET = {"false", "falsch", "faux", "f", "no", "n", "nein", "non"}
_SET = {"true", "wahr", "vrai"}

Roles = dict[str, NDArray[Any]]


class Uses(NamedTuple):
    """What a problem takes a table's columns for."""

    observed: tuple[str, ...] = ()
    measured: tuple[str, ...] = ()  # from which an observed column is derived
    inputs: tuple[str, ...] = ()  # and constants; such a column means what the problem makes of it
    events: tuple[str, ...] = ()
    amounts: tuple[str, ...] = ()  # from which an event's column is derived


class Layout(NamedTuple):
    """The places of the columns, each under a key that is no user's column."""

    amounts: dict[str, int]
    numbers: dict[str, int]
    labels: dict[str, int]
    strikes: int | None = None  # the column in which a C strikes its row out


def layout_of(header: Header, uses: Uses, ignored: Collection[str]) -> Layout:
    """A table is a dosing table if it has a column of amounts, or EVID."""

    def places(names: Collection[str]) -> list[int]:
        return [k for name in names for k in header.matches(name)]

    taken = places([*uses.observed, *ignored])
    names = {k: usual_name(name) for k, name in enumerate(header.names) if k not in taken}
    inputs = places(uses.inputs)
    # A column that has the usual name itself comes before one with another spelling of it.
    known = {
        name: min(header.matches(name) or [k])
        for k, name in names.items()
        if name in ROLES and name not in ignored
    }
    known = {x: k for x, k in known.items() if k in names and (x == "AMT" or k not in inputs)}
    has_dv = "DV" in map(usual_name, uses.observed + uses.measured)
    is_marked = has_dv or not known.keys().isdisjoint(("EVID", "MDV", "ADDL"))
    of_events = [k for k in places(uses.events) if k in names]
    read = of_events + [k for k in places(uses.amounts) if k in names]
    named = [k for k in read if k not in inputs and AMOUNT.search(names[k])]
    if "AMT" in known and (is_marked or known["AMT"] in read):
        amounts = [known["AMT"], *(k for k in of_events if names[k].startswith("AMT"))]
    else:
        amounts = of_events if is_marked and not named else named
    is_dosing = bool(amounts) or "EVID" in known
    strikes = known.get("C") if is_dosing or is_marked else None
    # Further right, or where it is read, a number in it is a concentration and no mark.
    if known.get("C") or known.get("C") in places(uses.measured):
        del known["C"]
    roles = set(ROLES) - {"AMT"} if is_dosing else _IN_ANY_TABLE
    found = {name: k for name, k in known.items() if name in roles and k not in amounts}
    return Layout(
        amounts={f"\0{header.names[k]}": k for k in amounts},
        numbers={f"\0{name}": k for name, k in found.items() if name in NUMBERS},
        labels={f"\0{name}": k for name, k in found.items() if name not in NUMBERS},
        strikes=strikes,
    )


def require_one_unit(
    body: Body, layout: Layout, headings: list[str], time: int | None, dialect: Dialect
) -> None:
    """Durations and rates are in the units of the times and amounts, unless a heading says not."""
    of_times = units_in(headings[time], TIME_UNITS) if time is not None and headings else set()
    amounts = " ".join(headings[k] for k in layout.amounts.values())
    expected = [
        ("times", TIME_UNITS, {dialect.time_unit} if dialect.time_unit else of_times),
        ("amounts", AMOUNT_UNITS, units_in(amounts, AMOUNT_UNITS)),
    ]
    for (key, k), (what, known, units) in product(layout.numbers.items(), expected):
        own = units_in(headings[k], known)
        if own and units and own != units:
            raise InputError(
                f"{body.name}, column {headings[k]!r}: is in {'/'.join(sorted(own))}, and the "
                f"{what} are in {'/'.join(sorted(units))}; convert it to that. If it means "
                f'something else, set [data] ignore = ["{key[1:]}"]'
            )


def flags_as_numbers(
    body: Body, layout: Layout, wanted: Mapping[str, int], dialect: Dialect
) -> None:
    """So that a condition such as BLQ == 0 also serves a column of Y and N."""
    keys = {k: key for key, k in layout.labels.items() if key[1:] in FLAGS}
    for name in (name for name, k in wanted.items() if k in keys):
        labels = _labels(body, keys[wanted[name]], dialect.missing)
        if not all(map(NUMBER_START.match, filter(None, body.texts[name]))):
            body.texts[name] = [x if NUMBER_START.match(x) else "1" for x in labels]


def roles_of(body: Body, layout: Layout, numbers: Mapping[str, Array], dialect: Dialect) -> Roles:
    """The columns by their usual names, with 0 in a gap. A dosing table always has an AMT."""
    roles: Roles = {}
    for key in layout.numbers:
        roles[key[1:]] = np.nan_to_num(numbers[key]) / _seconds_in_unit(body, key, dialect)
    for key in layout.labels:
        is_code = key[1:] in (*FLAGS, "EVID")
        labels = _labels(body, key, dialect.missing, is_code=is_code)
        roles[key[1:]] = labels != "0" if key[1:] in FLAGS else labels
        if key == "\0C" and layout.strikes is None:  # in such a table it may hold anything else
            roles["C"] = labels == "C"
    if layout.amounts or "EVID" in roles:
        amounts = [np.nan_to_num(numbers[key]) for key in layout.amounts]
        roles["AMT"] = sum(amounts, np.zeros(len(body.lines)))
    return roles


def _seconds_in_unit(body: Body, key: str, dialect: Dialect) -> Array | float:
    """Gives each cell's divisor, which is 1 unless it is a duration that was read as seconds."""
    is_typed = np.array([isinstance(cell, timedelta) for cell in body.typed.get(key, ())])
    if not is_typed.any():
        return 1.0
    if not dialect.time_unit:
        cause = "is a duration, and the unit of the times is not known; give [data] time_unit"
        raise body.error(key, int(is_typed.argmax()), cause)
    return np.where(is_typed, SECONDS[dialect.time_unit], 1.0)


def _labels(
    body: Body, key: str, missing: Collection[str], *, is_code: bool = True
) -> NDArray[np.object_]:
    """One spelling for each value, so that 1 and 1.0 are the same.

    In a code, a gap and a word for no are 0. In a name, such as an ID, a gap stays empty.
    """
    gaps = {*GAPS, *(_plain(text).casefold() for text in missing)}
    spellings = {}
    for text in set(body.texts[key]):
        plain = "" if _plain(text).casefold() in gaps else _plain(text)
        if is_code and plain.casefold() in ("", *_UNSET, *_SET):
            plain = "1" if plain.casefold() in _SET else "0"
        spellings[text] = plain
    return np.array([spellings[text] for text in body.texts[key]], dtype=object)


def _plain(text: str) -> str:
    with suppress(ValueError):
        return f"{float(text.replace(',', '.')) + 0.0:.15g}"
    return text


def without_reading(body: Body, layout: Layout, uses: Uses, missing: Collection[str]) -> Mask:
    """Which rows hold no reading. A word in the place of one, such as BLQ, becomes a gap."""
    marks: list[str] = [key for key in ("\0MDV", "\0EVID") if key in layout.labels]
    marked = np.zeros(len(body.lines), bool)
    for key in marks:
        marked |= _labels(body, key, missing) != "0"
    columns = [name for name in uses.observed if name in body.texts]
    if layout.amounts and "\0EVID" not in marks:
        doses = np.zeros(len(body.lines), bool)
        for key in layout.amounts:
            doses |= [bool(_NOT_ZERO.match(x)) for x in _labels(body, key, missing)]
        has_troughs = partial(_has_troughs, body, doses=doses, marked=marked, has_mdv=bool(marks))
        fillers = [name for name in columns if not has_troughs(name)]
        is_derived_from_troughs = uses.measured and all(map(has_troughs, uses.measured))
        if fillers == columns and not is_derived_from_troughs:
            marked |= doses
            marks += layout.amounts
        else:
            for name, row in product(fillers, np.flatnonzero(doses)):
                body.texts[name][row] = ""
    left_out = 0
    for texts in (body.texts[name] for name in columns):
        for row in np.flatnonzero(marked):
            left_out += bool(texts[row])
            texts[row] = texts[row] if NUMBER_START.match(texts[row]) else ""
    if left_out or (marked.any() and not columns):
        names = " or ".join(key[1:] for key in marks)
        body.notes.append(
            f"{marked.sum():,} row(s) hold no reading, since their {names} is not 0; the first is "
            f"on line {body.lines[int(marked.argmax())]}"
        )
    return marked


def _has_troughs(body: Body, name: str, doses: Mask, marked: Mask, has_mdv: bool) -> bool:
    """Whether the column holds samples on dose rows, where most tables hold a mere filler."""
    cells = {row: "" if marked[row] else body.texts[name][row] for row in np.flatnonzero(doses)}
    measured = [row for row, text in cells.items() if _NOT_ZERO.match(text)]
    if not measured or usual_name(name) != "DV" or has_mdv or not all(cells.values()):
        return bool(measured)
    if len(set(cells.values())) == 1:
        return False
    raise body.error(
        name,
        int(measured[0]),
        "stands on a dose row, and may or may not be a reading; add a column MDV that is 1 where "
        "it is none, and 0 where it was taken just before the dose",
    )
