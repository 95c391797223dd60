"""The variables of an exported program. A user's name is kept as far as Python allows."""

import keyword
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

_TAKEN = (
    *("t", "y", "u", "p", "readings", "weights", "shape"),
    *("np", "jax", "jnp", "torch", "math", "ca", "abs", "min", "max"),
    *("ArithmeticError", "ValueError", "rate_in_numpy"),
)


class Names:
    def __init__(self, given: Iterable[tuple[str, int]]) -> None:
        self._taken = {*_TAKEN, *keyword.kwlist}
        self.users = {node: name for name, node in reversed([*given])}
        self._of_node = {node: self.fresh(name) for node, name in reversed(self.users.items())}
        self.constants: dict[str, Any] = {}  # arrays, which stand with the data

    def of(self, node: int, otherwise: str = "") -> str:
        if node not in self._of_node:
            self._of_node[node] = self.fresh(
                otherwise or f"v{len(self._of_node) - len(self.users) + 1}"
            )
        return self._of_node[node]

    def constant(self, value: Any) -> str:
        self.constants[name := self.fresh(f"ARRAY_{len(self.constants) + 1}")] = value
        return name

    def fresh(self, wanted: str) -> str:
        # Python takes two spellings with one normal form for one name.
        letters = (
            c if f"x{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", wanted)
        )
        name = re.sub("_+", "_", "".join(letters)).strip("_")
        name = name if name.isidentifier() else f"x{name}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
