"""The variables of a printed function. A user's name is kept as far as Python allows."""

import builtins
import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from odearena.model.graph import VARIABLES, Node

_RESERVED = frozenset([*keyword.kwlist, *dir(builtins), *VARIABLES])


@dataclass(frozen=True)
class Labels:
    """What the user calls things. A label is any text, and need not be a name in Python.

    Attributes:
        nodes: The labels of some nodes.
        entries: For a vector such as "y", the labels of all its entries. A printed function may
            then rely on the vector's having exactly that length.
    """

    nodes: Mapping[int, str] = field(default_factory=dict)
    entries: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def of(self, position: int, node: Node) -> str | None:
        """The label of the node at that position in its graph, if it has one."""
        if position in self.nodes:
            return self.nodes[position]
        if node.op not in self.entries or node.shape:
            return None
        entries = self.entries[node.op]
        return entries[int(node.value)] if node.value < len(entries) else None


NO_LABELS = Labels()


class Names:
    """Hands out the names of one function, none of which hides another or a reserved one."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*_RESERVED, *reserved}
        self._counts: Counter[str] = Counter()

    def like(self, label: str) -> str:
        """A new name that is as close to the label as Python allows."""
        name = _identifier(label)
        if name in self._taken:
            name += "_"
        if name in self._taken:
            return self.numbered(name)
        self._taken.add(name)
        return name

    def numbered(self, stem: str) -> str:
        """The next name that is free among v1, v2 and so on, if the stem is "v"."""
        while True:
            self._counts[stem] += 1
            name = f"{stem}{self._counts[stem]}"
            if name not in self._taken:
                self._taken.add(name)
                return name


def _identifier(label: str) -> str:
    """Nothing but letters, digits and underscores is left, so that no label can become code."""
    if label.isascii() and label.isalnum() and label.isidentifier():
        return label
    normal = unicodedata.normalize("NFKC", label)
    letters = (letter if f"x{letter}".isidentifier() else "_" for letter in normal)
    name = re.sub("_+", "_", "".join(letters)).strip("_")
    if not name.isidentifier():
        name = f"x{name}"
    # Python takes two spellings with one normal form for one name.
    return unicodedata.normalize("NFKC", name)
