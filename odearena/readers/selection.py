"""An observation's `where`: the rows of a long table that hold its kind of reading."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from odearena.errors import suggest
from odearena.readers.expression import NAME
from odearena.readers.recording import Recording
from odearena.readers.section import Section

_BY_LABEL = re.compile(rf"""({NAME.pattern})\s*([=!]=)\s*(?:"([^"]*)"|'([^']*)')""")
_STAND_IN = "_label"


def labels_in(entry: Section, derived: Section) -> dict[str, str]:
    """The table's columns that are compared with text, each with the place that asks for it."""
    found = _BY_LABEL.finditer(entry.text("where"))
    return {_column(each[1], derived): entry.place("where") for each in found}


def in_numbers(entry: Section) -> tuple[Section, list[str]]:
    """With a name in the place of each comparison with text, and those names."""
    names: list[str] = []

    def stand_in(found: re.Match[str]) -> str:
        names.append(f"{_STAND_IN}{len(names)}")
        return f"{names[-1]} {found[2]} 1"

    text = _BY_LABEL.sub(stand_in, entry.text("where"))
    return replace(entry, entries=entry.entries | {"where": text}), names


def selected(entry: Section, derived: Section, recording: Recording) -> NDArray[np.bool_]:
    """A row in which the condition meets a gap is not among them."""
    numeric, names = in_numbers(entry)
    matches = {}
    for name, found in zip(names, _BY_LABEL.finditer(entry.text("where")), strict=True):
        column, label = _column(found[1], derived), (found[3] or found[4] or "").strip()
        if label not in (known := recording.known_labels[column]):
            advice = suggest(label, sorted(known - {""}))
            raise entry.error("where", f"column {column!r} never holds {label!r}; {advice}")
        matches[name] = np.where(
            recording.texts[column] == "", np.nan, recording.texts[column] == label
        )
    return np.asarray(recording.evaluate(numeric, "where", matches, condition=True) == 1)


def _column(name: str, derived: Section) -> str:
    is_alias = name in derived and derived.is_table(name)
    return derived.table(name).text("column") if is_alias else name
