"""The dialect of Python floats and `math`, which is several times faster than NumPy on numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odearena.model.graph import Graph
from odearena.model.printing.names import NO_LABELS, Labels
from odearena.model.printing.printer import Printer
from odearena.model.printing.syntax import indented, listed


class FloatsPrinter(Printer):
    """Prints a function of NumPy vectors that gives a NumPy vector. Its graph has no arrays.

    Args:
        in_numpy: The same function in NumPy. It takes over where `math` raises an error, since
            NumPy then gives NaN or infinity, from which a solver can step back.
    """

    dialect = "floats"

    def __init__(
        self,
        graph: Graph,
        signature: str,
        in_numpy: Callable[..., Any],
        *,
        name: str = "function",
        labels: Labels = NO_LABELS,
    ) -> None:
        self.in_numpy = in_numpy
        super().__init__(graph, signature, name=name, labels=labels)

    def global_names(self) -> dict[str, object]:
        return super().global_names() | {"np": np, self.in_numpy.__name__: self.in_numpy}

    def read_time(self) -> None:
        self.statements.append("t = float(t)")

    def as_sequence(self, vector: str, used: int) -> str:
        return f"{vector}.tolist()"

    def result(self, roots: Sequence[int]) -> str:
        return listed("np.array([", [self.codes[root].text for root in roots], "])")

    def enclosed(self, statements: list[str]) -> list[str]:
        if not any(self.graph.nodes[node].args for node in self.codes):
            return statements
        return [
            "try:",
            *indented(statements),
            "except (ArithmeticError, ValueError):  # NumPy goes on, with infinity or NaN",
            f"    return {self.fallback()}",
        ]

    def fallback(self) -> str:
        """The expression that the function returns after an error."""
        return f"{self.in_numpy.__name__}({', '.join(self.arguments)})"


class ListsPrinter(FloatsPrinter):
    """Prints a rate for a solver's inner loop. It takes p as a list, and gives a list.

    y is an array, and u is a list or an array.
    """

    def as_sequence(self, vector: str, used: int) -> str:
        if vector == "p":
            return "p"
        if vector == "u":
            return "u if type(u) is list else u.tolist()"
        return super().as_sequence(vector, used)

    def result(self, roots: Sequence[int]) -> str:
        return listed("[", [self.codes[root].text for root in roots], "]")

    def fallback(self) -> str:
        arrays = [f"np.array({name})" if name in ("u", "p") else name for name in self.arguments]
        return f"{self.in_numpy.__name__}({', '.join(arrays)})"
