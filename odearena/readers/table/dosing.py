"""The columns of the usual pharmacokinetic layout that say what a row is."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from odearena.errors import InputError
from odearena.readers.table.body import Body
from odearena.readers.table.cells import GAPS, NUMBER_START
from odearena.readers.table.header import Header

_MARKS = ("MDV", "EVID")  # a row in which one is not 0 holds no reading
_UNAPPLIED = {
    "ADDL": "further doses",
    "SS": "doses at steady state",
    "RATE": "infusions",
}
_TRUTH = {"true": "1", "wahr": "1", "vrai": "1", "false": "0", "falsch": "0", "faux": "0"}


def dosing_columns(header: Header, read: Collection[int]) -> dict[str, int]:
    """By a key that is no user's column."""
    found = {name: k[0] for name in (*_MARKS, *_UNAPPLIED) if len(k := header.matches(name)) == 1}
    if found.keys().isdisjoint(_MARKS):
        return {}
    return {f"\0{name}": k for name, k in found.items() if name in _MARKS or k not in read}


def without_reading(
    body: Body, observed: Collection[str], missing: Collection[str]
) -> NDArray[np.bool_]:
    """For each row. A word in the place of its reading, such as BLQ, becomes a gap."""
    columns = {name: _numbers(body, name, missing) for name in (*_MARKS, *_UNAPPLIED)}
    marked = np.zeros(len(body.lines), bool)
    for name in (each for each in _MARKS if len(columns[each])):
        marked |= columns[name] != 0
    left_out = 0
    for texts in (body.texts[name] for name in observed if name in body.texts):
        for row in np.flatnonzero(marked):
            left_out += bool(texts[row])
            texts[row] = texts[row] if NUMBER_START.match(texts[row]) else ""
    if left_out or (marked.any() and body.texts.keys().isdisjoint(observed)):
        by = " or ".join(name for name in _MARKS if columns[name].any())
        body.notes.append(
            f"{marked.sum():,} row(s) hold no reading, since their {by} is not 0; the first is on "
            f"line {body.lines[int(marked.argmax())]}"
        )
    asked = [f"{what} ({name})" for name, what in _UNAPPLIED.items() if columns[name].any()]
    asked += ["resets (EVID 3 or 4)"] * bool(np.isin(columns["EVID"], (3, 4)).any())
    if asked:
        body.notes.append(
            f"it asks for {' and '.join(asked)}, which only the problem file can apply"
        )
    return marked


def _numbers(body: Body, name: str, missing: Collection[str]) -> NDArray[np.float64]:
    """A gap is 0. Empty if the column is absent, or holds only words and so means another thing."""
    texts = body.texts.get(f"\0{name}", [])
    known = dict.fromkeys(
        {each for each in texts if each.casefold() in GAPS or each in missing}, 0.0
    )
    gaps = len(known)
    for text in set(texts) - known.keys():
        with suppress(ValueError):
            known[text] = float(_TRUTH.get(text.casefold(), text.replace(",", ".")))
    odd = next((row for row, text in enumerate(texts) if text not in known), None)
    if odd is not None and name in _MARKS and len(known) > gaps:
        raise InputError(
            f"{body.name}, line {body.lines[odd]}, column {name!r}: {texts[odd]!r:.60} should be a "
            "number, since it says whether the row holds a reading"
        )
    return np.array([known[text] for text in texts] if odd is None else [])
