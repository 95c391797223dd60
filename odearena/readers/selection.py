"""The `where` of an observation or an event: the rows of a table that are its own."""

import re
from dataclasses import replace

import numpy as np

from odearena.base.errors import suggest
from odearena.model.arrays import Mask
from odearena.readers.expression import NAME
from odearena.readers.recording import Recording
from odearena.readers.section import Section
from odearena.readers.table.roles import FLAGS, NUMBERS, usual_name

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


def selected(entry: Section, derived: Section, recording: Recording) -> Mask:
    """A row in which the condition meets a gap is not among them.

    But in a column of flags or of doses, such as CENS or RATE, a gap stands for 0.
    """
    numeric, names = in_numbers(entry)
    matches = {
        name: np.nan_to_num(values)
        for name, values in recording.columns.items()
        if _is_zero_in_a_gap(name, recording)
    }
    for name, found in zip(names, _BY_LABEL.finditer(entry.text("where")), strict=True):
        column, label = _column(found[1], derived), (found[3] or found[4] or "").strip()
        if label not in (known := recording.known_labels[column]):
            advice = suggest(label, sorted(known - {""}))
            raise entry.error("where", f"column {column!r} never holds {label!r}; {advice}")
        texts = recording.texts[column]
        is_gap = (texts == "") & (not _is_zero_in_a_gap(column, recording))
        matches[name] = np.where(is_gap, np.nan, texts == label)
    return np.asarray(recording.evaluate(numeric, "where", matches, condition=True) == 1)


def _is_zero_in_a_gap(column: str, recording: Recording) -> bool:
    return usual_name(column) in recording.roles.keys() & {"AMT", "EVID", *NUMBERS, *FLAGS}


def _column(name: str, derived: Section) -> str:
    is_alias = name in derived and derived.is_table(name)
    return derived.table(name).text("column") if is_alias else name
