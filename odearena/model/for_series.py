"""Rewrites a rate for a solver that expands it in Taylor series.

A series runs straight past a kink, so each switch becomes the sign of a surface, which the solver
holds. The product of two series is a convolution, while that of a series and a parameter is as
cheap as a sum, so products are put in the order that takes the fewest convolutions.
"""

from collections.abc import Sequence
from typing import NamedTuple

from odearena.model.graph import Graph
from odearena.model.guard import guard_branches
from odearena.model.operations import OPERATIONS
from odearena.model.terms import Term, call

_HIGHEST_MULTIPLIED = 16  # exponent


def for_series(graph: Graph, roots: Sequence[int]) -> list[int]:
    """Gives roots with the same values, in which `sign` is the only switch.

    A condition becomes a number, which is 1 where it holds and else 0.
    """
    roots = _with_signs(graph, guard_branches(graph, roots))
    roots = graph.rewrite(roots, lambda node, args: _with_shifts_joined(graph, node, args))
    return graph.rewrite(roots, _Products(graph).rewritten)


class _Terms:
    """The `Symbols` with which the table of operations writes a switch into a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def call(self, function: str, *args: Term) -> Term:
        return call(function, *args)

    def side(self, surface: Term) -> Term:
        """A surface and its negative share one sign, so that both flip at once."""
        op, args, *_ = self._graph.nodes[surface.node]
        if op == "negative":
            return -self.side(Term(self._graph, args[0]))
        if op == "subtract":
            a, b = (Term(self._graph, arg) for arg in args)
            if self._graph.value(a.node) == 0:
                return -self.side(b)
            if a.node > b.node:
                return -call("sign", b - a)
        return call("sign", surface)

    def where(self, condition: Term, a: Term, b: Term) -> Term:
        return call("where", condition, a, b)


def _with_signs(graph: Graph, roots: Sequence[int]) -> list[int]:
    terms = _Terms(graph)

    def rewritten(node: int, args: list[int]) -> int | None:
        operation = OPERATIONS.get(graph.nodes[node].op)
        if operation is None or operation.sympy is None:
            return None
        result: Term = operation.sympy(terms, *(Term(graph, arg) for arg in args))
        return result.node

    return graph.rewrite(roots, rewritten)


def _with_shifts_joined(graph: Graph, node: int, args: list[int]) -> int | None:
    """Adds two constants before their variable, since (1.7e9 + t) − 1.7e9 loses t's digits."""
    outer = _as_shift(graph, graph.nodes[node].op, args)
    if outer is None:
        return None
    inner = _as_shift(graph, *graph.nodes[outer.rest][:2])
    if inner is None:
        return None
    constant = outer.constant + outer.sign * inner.constant
    op = "add" if outer.sign == inner.sign else "subtract"
    return graph.apply(op, graph.constant(constant), inner.rest)


class _Shift(NamedTuple):
    """The value constant + sign × rest."""

    constant: float
    sign: int
    rest: int


def _as_shift(graph: Graph, op: str, args: Sequence[int]) -> _Shift | None:
    if op not in ("add", "subtract"):
        return None
    sign = 1 if op == "add" else -1
    left, right = map(graph.value, args)
    if left is not None:
        return _Shift(left, sign, args[1])
    if right is not None:
        return _Shift(sign * right, 1, args[0])
    return None


class _Product(NamedTuple):
    """A series, with the factors that stay the same along a step.

    Attributes:
        series: The node of the part that depends on t or y, or that of 1.
        steady: Each node of parameters and inputs, with "multiply" or "divide".
        constant: The node of a constant.
    """

    series: int
    steady: tuple[tuple[int, str], ...]
    constant: int


class _Products:
    """Turns a product such as (−k x) x into −(x² k)."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._one = graph.constant(1)
        self._products: dict[int, _Product] = {}

    def rewritten(self, node: int, args: list[int]) -> int | None:
        graph = self._graph
        op = graph.nodes[node].op
        if op == "power":
            return self._power(*args)
        if op == "negative":
            op = "multiply"
            args = [*args, graph.constant(-1)]
        if op not in ("multiply", "divide"):
            return None
        a, b = map(self._product_of, args)
        inverse = {"multiply": "divide", "divide": "multiply"}
        steady = b.steady if op == "multiply" else [(x, inverse[how]) for x, how in b.steady]
        product = _Product(
            series=self._of_series(op, a.series, b.series),
            steady=tuple(sorted([*a.steady, *steady])),
            constant=graph.apply(op, a.constant, b.constant),
        )
        result = graph.broadcast(self._node_of(product), graph.shape(node))
        self._products[result] = product
        return result

    def _product_of(self, node: int) -> _Product:
        if node in self._products:
            return self._products[node]
        variables = self._graph.depends_on([node])
        if not variables:
            return _Product(self._one, (), node)
        if variables.isdisjoint({"t", "y"}):
            return _Product(self._one, ((node, "multiply"),), self._one)
        return _Product(node, (), self._one)

    def _node_of(self, product: _Product) -> int:
        graph = self._graph
        node = product.series
        for factor, op in product.steady:
            node = graph.apply(op, node, factor)
        if graph.value(product.constant) == -1:
            return graph.apply("negative", node)
        return graph.apply("multiply", product.constant, node)

    def _of_series(self, op: str, a: int, b: int) -> int:
        """A square takes half a convolution, and a b shares its node with b a."""
        if op == "divide":
            return self._graph.apply(op, a, b)
        if a == b:
            return self._graph.apply("power", a, self._graph.constant(2))
        return self._graph.apply(op, min(a, b), max(a, b))

    def _power(self, base: int, exponent: int) -> int | None:
        """Multiplies a whole power out, since the series of any other divides by its base."""
        value = self._graph.value(exponent)
        if value is None or not value.is_integer() or not 2 < value <= _HIGHEST_MULTIPLIED:
            return None
        result = base
        for bit in f"{int(value):b}"[1:]:
            result = self._of_series("multiply", result, result)
            if bit == "1":
                result = self._of_series("multiply", result, base)
        return result
