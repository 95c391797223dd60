"""Nodes of a graph with Python's arithmetic, so that a rule can be written as a formula."""

from dataclasses import dataclass
from typing import Protocol


class Builder(Protocol):
    """The part of a graph that a formula needs."""

    def constant(self, value: float) -> int: ...

    def apply(self, op: str, *args: int) -> int: ...


@dataclass(frozen=True, slots=True)
class Term:
    """One node of a graph. Arithmetic on it adds the nodes that are written, in that order."""

    graph: Builder
    node: int

    def __add__(self, other: "Term | float") -> "Term":
        return call("add", self, other)

    def __radd__(self, other: float) -> "Term":
        return call("add", other, self)

    def __sub__(self, other: "Term | float") -> "Term":
        return call("subtract", self, other)

    def __rsub__(self, other: float) -> "Term":
        return call("subtract", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return call("multiply", self, other)

    def __rmul__(self, other: float) -> "Term":
        return call("multiply", other, self)

    def __truediv__(self, other: "Term | float") -> "Term":
        return call("divide", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return call("divide", other, self)

    def __pow__(self, other: "Term | float") -> "Term":
        return call("power", self, other)

    def __neg__(self) -> "Term":
        return call("negative", self)


def call(op: str, *args: Term | float) -> Term:
    """Applies the operation of that name. At least one argument must be a Term."""
    graph = next(arg.graph for arg in args if isinstance(arg, Term))
    nodes = [node_in(graph, arg) for arg in args]
    return Term(graph, graph.apply(op, *nodes))


def node_in(graph: Builder, value: Term | float) -> int:
    """The node of a Term, or that of a constant."""
    return value.node if isinstance(value, Term) else graph.constant(value)
