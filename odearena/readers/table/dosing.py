"""The columns of the usual pharmacokinetic layout that say what a row is."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from odearena.readers.table.body import Body
from odearena.readers.table.cells import NUMBER_START
from odearena.readers.table.header import Header

_MARKS = ("MDV", "EVID")  # a row in which one is not 0 holds no reading
_UNAPPLIED = {
    "ADDL": "further doses",
    "SS": "doses at steady state",
    "RATE": "infusions",
}
_WORDS = {"true": 1.0, "false": 0.0, "": 0.0, ".": 0.0, "na": 0.0, "nan": 0.0, "#n/a": 0.0}


def dosing_columns(header: Header, read: Collection[int]) -> dict[str, int]:
    """By a key that is no user's column."""
    found = {name: k[0] for name in (*_MARKS, *_UNAPPLIED) if len(k := header.matches(name)) == 1}
    if found.keys().isdisjoint(_MARKS):
        return {}
    return {f"\0{name}": k for name, k in found.items() if name in _MARKS or k not in read}


def without_reading(body: Body, observed: Collection[str]) -> NDArray[np.bool_]:
    """For each row. A word in the place of its reading, such as BLQ, becomes a gap."""
    columns = {name: _numbers(body.texts.get(f"\0{name}", [])) for name in (*_MARKS, *_UNAPPLIED)}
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


def _numbers(texts: list[str]) -> NDArray[np.float64]:
    """Empty if the column holds other words, and so means something else."""
    try:
        known = {
            x: _WORDS[x.casefold()] if x.casefold() in _WORDS else float(x.replace(",", "."))
            for x in set(texts)
        }
    except ValueError:
        return np.empty(0)
    return np.array([known[text] for text in texts])
