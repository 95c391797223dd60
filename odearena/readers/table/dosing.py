"""The columns of the usual pharmacokinetic layout: which a table has, and what they hold."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from odearena.model.arrays import Array, Mask
from odearena.readers.table.body import Body
from odearena.readers.table.cells import GAPS, NUMBER_START
from odearena.readers.table.header import Header, fold

CENSORED = ("CENS", "CENSORED", "CENSORING", "BLQ", "BQL", "BLOQ")
STRUCK = ("C", "IGNORE", "EXCL", "EXCLUDE", "EXCLUDED", "OMIT")
LAGS = ("LAG", "TLAG", "ALAG", *(f"ALAG{k}" for k in range(1, 10)))
OF_READINGS = ("DVID", "YTYPE", "CMT")  # which say what is read
OF_DOSES = ("CMT", "ADM", "ID")  # which say where a dose goes
NUMBERS = ("ADDL", "II", "RATE", "DUR", "TINF")
FLAGS = ("MDV", "SS", *CENSORED, *STRUCK, *LAGS)

_IN_ANY_TABLE = ("MDV", "EVID", "DVID", *CENSORED)
_IN_A_DOSING_TABLE = ("EVID", *NUMBERS, *FLAGS, *OF_READINGS, *OF_DOSES)
_AMOUNT = re.compile(r"(amt|amount|dose)\b")
_UNIT = re.compile(r" ?[(\[].*")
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


def layout_of(header: Header, uses: Uses, ignored: Collection[str]) -> Layout:
    """A table is a dosing table if it has a column of amounts, or EVID."""

    def places(names: Collection[str]) -> list[int]:
        return [k for name in names for k in header.matches(name)]

    names = {k: _UNIT.sub("", fold(name)).upper() for k, name in enumerate(header.names)}
    for k in places([*uses.observed, *ignored]):
        names.pop(k, None)
    known = {name: k for k, name in names.items() if name == "AMT" or k not in places(uses.inputs)}
    if known.get("C"):  # further right, that is more likely a concentration
        del known["C"]
    has_dv = "dv" in map(fold, uses.observed + uses.measured)
    is_marked = has_dv or not known.keys().isdisjoint(("EVID", "MDV", "ADDL"))
    amounts = [k for k in places(uses.events) if k in names]
    read = amounts + places(uses.amounts)
    named = [k for k in read if k in known.values() and _AMOUNT.match(fold(names[k]))]
    if "AMT" in known and (is_marked or known["AMT"] in read):
        amounts = [known["AMT"]]
    elif named or not is_marked:
        amounts = named
    roles = _IN_A_DOSING_TABLE if amounts or "EVID" in known else _IN_ANY_TABLE
    found = {name: k for name, k in known.items() if name in roles and k not in amounts}
    return Layout(
        amounts={f"\0{header.names[k]}": k for k in amounts},
        numbers={f"\0{name}": k for name, k in found.items() if name in NUMBERS},
        labels={f"\0{name}": k for name, k in found.items() if name not in NUMBERS},
    )


def roles_of(
    body: Body, layout: Layout, numbers: Mapping[str, Array], missing: Collection[str]
) -> Roles:
    """The columns by their usual names, with 0 in a gap. A dosing table always has an AMT."""
    roles: Roles = {key[1:]: np.nan_to_num(numbers[key]) for key in layout.numbers}
    for key in layout.labels:
        labels = _labels(body, key, missing)
        roles[key[1:]] = labels != "0" if key[1:] in FLAGS else labels
    if layout.amounts or "EVID" in roles:
        amounts = [np.nan_to_num(numbers[key]) for key in layout.amounts]
        roles["AMT"] = sum(amounts, np.zeros(len(body.lines)))
    return roles


def _labels(body: Body, key: str, missing: Collection[str]) -> NDArray[np.object_]:
    plain = {text: _plain(text, missing) for text in set(body.texts[key])}
    return np.array([plain[text] for text in body.texts[key]], dtype=object)


def _plain(text: str, missing: Collection[str]) -> str:
    """One spelling for each value, so that 1, 1.0 and TRUE are the same."""
    if text in missing or text.casefold() in GAPS | _UNSET:
        return "0"
    with suppress(ValueError):
        return f"{float(text.replace(',', '.')) + 0.0:.15g}"
    return "1" if text.casefold() in _SET else text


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
            doses |= [bool(_NOT_ZERO.match(x)) and x not in missing for x in body.texts[key]]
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
    if not measured or fold(name) != "dv" or has_mdv or not all(cells.values()):
        return bool(measured)
    if len(set(cells.values())) == 1:
        return False
    raise body.error(
        name,
        int(measured[0]),
        "stands on a dose row, and may or may not be a reading; add a column MDV that is 1 where "
        "it is none, and 0 where it was taken just before the dose",
    )
