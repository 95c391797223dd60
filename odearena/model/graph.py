"""The expression graph: a flat list of nodes, in which each refers only to earlier ones."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Node(NamedTuple):
    op: str
    args: tuple[int, ...] = ()
    value: float = 0  # of a constant; for a variable, its position in its vector


# Time, and the vectors of states, inputs, fitted parameters, readings and their weights.
VARIABLES = ("t", "y", "u", "p", "readings", "weights")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")


def _chain(outer: Any, inner: Any) -> Any:
    """The chain rule's product, in which an exact zero beats an infinite slope (√y at y = 0)."""
    return np.where((outer == 0) | (inner == 0), 0.0, outer * inner)


def meaning(op: str) -> Callable[..., Any]:
    """An operation is named after the NumPy function that defines it."""
    return _chain if op == "chain" else getattr(np, op)


class Graph:
    """Builds nodes. Equal expressions share one node, and constants are folded."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._positions = {node: position for position, node in enumerate(self.nodes)}

    def constant(self, value: float) -> int:
        return self._intern(Node("constant", value=float(value)))

    def variable(self, vector: str, position: int = 0) -> int:
        return self._intern(Node(vector, value=position))

    def value(self, node: int) -> float | None:
        """The node's value if it is a constant."""
        return self.nodes[node].value if self.nodes[node].op == "constant" else None

    def apply(self, op: str, *args: int) -> int:
        values = [self.value(arg) for arg in args]
        if None not in values:
            with np.errstate(all="ignore"):
                return self.constant(meaning(op)(*np.array(values)))
        match op, values:
            case ("add" | "logical_or", [0, _]) | ("multiply" | "chain" | "logical_and", [1, _]):
                return args[1]
            case ("add" | "subtract" | "logical_or", [_, 0]):
                return args[0]
            case ("multiply" | "chain" | "divide" | "power" | "logical_and", [_, 1]):
                return args[0]
            case ("multiply" | "chain" | "logical_and", [0, _] | [_, 0]):
                return self.constant(0)
            case ("logical_or", [1, _] | [_, 1]):
                return self.constant(1)
            case ("where", [float(holds), _, _]):
                return args[1] if holds else args[2]
        if op in ("where", "logical_or", "logical_and") and args[-1] == args[-2]:
            return args[-1]
        return self._intern(Node(op, args))

    def needed(self, roots: Iterable[int]) -> list[int]:
        """The roots and all that they are computed from, in an order fit for evaluation."""
        seen = set(roots)
        waiting = list(seen)
        while waiting:
            fresh = set(self.nodes[waiting.pop()].args) - seen
            seen |= fresh
            waiting.extend(fresh)
        return sorted(seen)

    def depends_on(self, roots: Iterable[int]) -> set[str]:
        """Which of VARIABLES the roots use."""
        return {self.nodes[node].op for node in self.needed(roots)}.intersection(VARIABLES)

    def fingerprints(self, roots: Sequence[int]) -> list[str]:
        """Hashes of the roots' expressions, which do not depend on how the nodes are numbered."""
        found: dict[int, str] = {}
        for node in self.needed(roots):
            op, args, value = self.nodes[node]
            text = f"{op} {float(value)!r} {' '.join(found[arg] for arg in args)}"
            found[node] = hashlib.sha256(text.encode()).hexdigest()
        return [found[root] for root in roots]

    def rewrite(
        self, roots: Sequence[int], rule: Callable[[int, list[int]], int | None]
    ) -> list[int]:
        """Rebuild from the leaves up. `rule(node, rebuilt arguments)` may give a replacement."""
        rebuilt: dict[int, int] = {}
        for node in self.needed(roots):
            op, args, _ = self.nodes[node]
            new_args = [rebuilt[arg] for arg in args]
            replacement = rule(node, new_args)
            if replacement is None:
                replacement = self.apply(op, *new_args) if args else node
            rebuilt[node] = replacement
        return [rebuilt[root] for root in roots]

    def _intern(self, node: Node) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]
