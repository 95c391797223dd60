"""What a Modelica model asserts, in the words that a failure is reported with."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from odearena.model.problem import Assertion
from odearena.readers.modelica.flat import Flat, Tree
from odearena.readers.modelica.translate import Translator

_LONGEST_MESSAGE = 200
_STATEMENT = re.compile(rb"assert\b|for\b|\w+\s+in\b")


def described(flat: Flat, translate: Translator, source: Tree) -> str:
    """One from a library has no line in the model's own file. One in a loop has the loop's."""
    place = flat.place(source) if flat.is_own(source, _STATEMENT) else str(flat.file)
    component = source.get("origin", {}).get("ComponentEquation", {}).get("component")
    owner = f" of {component}" if component else ""
    message = " ".join(_message(translate, source["message"]).split())[:_LONGEST_MESSAGE]
    return f'{place}: the assertion "{message}"{owner} fails'


def _message(translate: Translator, tree: Tree) -> str:
    """With dots in place of what is computed."""
    if "Binary" in tree:
        return "".join(_message(translate, tree["Binary"][side]) for side in ("lhs", "rhs"))
    return translate.text(tree) or "..."


def within_limits(
    flat: Flat, translate: Translator, declared: Tree, entries: Mapping[str, int]
) -> Iterator[Assertion]:
    """The language defines the attributes min and max as assertions."""
    for key in (key for key in ("min", "max") if declared[key]):
        limits = np.broadcast_to(translate.value(declared[key], {}), declared["dims"])
        for (label, node), limit in zip(entries.items(), limits.flat, strict=True):
            sides = (limit, node) if key == "min" else (node, limit)
            holds = int(translate.each("less_equal", *sides))
            yield Assertion(
                holds, f"{flat.file}: the assertion that {label} keeps to its {key} fails"
            )
