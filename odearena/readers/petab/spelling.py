"""Tells a column that was meant to be one of PEtab's from one that a user has added."""

import re
from collections.abc import Collection
from difflib import get_close_matches

_LIKENESS = 0.8  # `noiseDistrib` has 0.83 of `noiseDistribution`
# Columns that only label or describe.
_LABELS = re.compile(r"\w*name|datasetid|replicateid")
# What a column is called in the other version, in the format's drafts, or for short.
_OTHER_NAMES = {
    "experimentId": ("simulationConditionId", "preequilibrationConditionId", "conditionId"),
    "preequilibrationConditionId": ("preequilibration", "preeqConditionId"),
    "observableTransformation": ("transformation", "observableScale"),
    "noiseDistribution": ("distribution", "noiseModel"),
    "parameterScale": ("scale",),
    "nominalValue": ("nominal", "value"),
    "objectivePriorType": ("priorDistribution", "priorType"),
    "objectivePriorParameters": ("priorParameters",),
    "priorDistribution": ("objectivePriorType", "priorType"),
    "priorParameters": ("objectivePriorParameters",),
}


def is_label(column: str) -> bool:
    return bool(_LABELS.fullmatch(_plain(column)))


def meant_by(column: str, defined: Collection[str]) -> str | None:
    """The defined column of which this one is a near miss, if there is one."""
    spellings = {
        _plain(spelling): name
        for name in defined
        for spelling in (name, *_OTHER_NAMES.get(name, ()))
    }
    close = get_close_matches(_plain(column), spellings, n=1, cutoff=_LIKENESS)
    return spellings[close[0]] if close else None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
