"""Tells a column that was meant to be one of PEtab's from one that a user has added."""

import re
from collections.abc import Collection
from difflib import get_close_matches

_LIKENESS = 0.8  # `noiseDistrib` has 0.83 of `noiseDistribution`
_SAME = 0.9
_FAINT_LIKENESS = 0.5  # as of `obsTrafo`
CHOICES = {
    "observableTransformation": {"lin", "log", "log10"},
    "noiseDistribution": {"normal", "laplace", "log-normal", "log-laplace"},
}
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


def meant_by(column: str, cells: Collection[str], defined: Collection[str]) -> str | None:
    """The defined column of which this one is a near miss, if there is one.

    For a column that takes only a few words, the cells tell more than the name does.
    """
    values = {cell.casefold() for cell in cells}
    for name in (name for name in defined if name in CHOICES):
        if values <= CHOICES[name] and _closest(column, [name], _FAINT_LIKENESS):
            return name
    is_free_text = all(values.isdisjoint(choices) for choices in CHOICES.values())
    candidates = [name for name in defined if not (is_free_text and name in CHOICES)]
    # With such a name, even a value that PEtab does not know was meant for it.
    found = _closest(column, defined, _SAME) or _closest(column, candidates, _LIKENESS)
    return found or next((name for name in candidates if _abbreviates(column, name)), None)


def _closest(column: str, names: Collection[str], likeness: float) -> str | None:
    spellings = {
        _plain(spelling): name for name in names for spelling in (name, *_OTHER_NAMES.get(name, ()))
    }
    close = get_close_matches(_plain(column), spellings, n=1, cutoff=likeness)
    return spellings[close[0]] if close else None


def _abbreviates(column: str, name: str) -> bool:
    """Whether it has the starts of the name's words, as `preeqId` and `obsParams` have."""
    first, *others = (word.casefold() for word in re.findall("[A-Z]?[a-z]+", name))
    starts = [_starts(first, 3), *(f"({_starts(word, 2)})?" for word in others[:-1])]
    return bool(
        others and re.fullmatch(f"{''.join(starts)}{_starts(others[-1], 2)}s?", _plain(column))
    )


def _starts(word: str, shortest: int) -> str:
    return f"({'|'.join(word[:end] for end in range(shortest, len(word) + 1))})"


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
