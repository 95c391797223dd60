"""The dialect of heyoka, in which an array is a NumPy array of heyoka's expressions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array
from odearena.model.for_series import for_series
from odearena.model.graph import Graph, Node
from odearena.model.operations import OPERATIONS
from odearena.model.printing.array_dialects import ArrayPrinter
from odearena.model.printing.names import Labels
from odearena.model.printing.syntax import Code, listed, parse_spelling

_FUNCTIONS = {"sign": "side", "where": "hy.select"}  # all others have the same name in heyoka


class HeyokaEquations(NamedTuple):
    """A model's rate, printed for heyoka.

    Attributes:
        rate: `rate(t, y, u, p, side)` gives an expression for each state's derivative. y, u and p
            are NumPy arrays of expressions. `side(surface)` must give an expression that stands
            for the surface's sign, which is −1, 0 or 1. While all are held, the rate is smooth.
        state_count: The length of y.
        input_count: The length of u.
        parameter_count: The length of p.
        operation_count: The operations on single numbers in the rate.
        has_switches: Whether the rate calls `side`.
    """

    rate: Callable[..., Any]
    state_count: int
    input_count: int
    parameter_count: int
    operation_count: int
    has_switches: bool


def heyoka_equations(
    graph: Graph, roots: Sequence[int], parameter_count: int, labels: Labels
) -> HeyokaEquations:
    """Prints the rate whose entries are the roots. That needs no heyoka."""
    state_count = len(roots)
    roots = for_series(graph, [graph.concatenate(roots)] if graph.has_arrays(roots) else roots)
    if any(graph.not_finite(root) is not None for root in roots):
        raise UnsupportedError("the model has a constant that is not finite")
    needed = [graph.nodes[position] for position in graph.needed(roots)]
    printer = HeyokaPrinter(graph, "t, y, u, p, side", name="rate", labels=labels)
    return HeyokaEquations(
        rate=printer.compile(roots),
        state_count=state_count,
        input_count=graph.length("u"),
        parameter_count=parameter_count,
        operation_count=sum(_operation_count(graph, node) for node in needed),
        has_switches=any(node.op == "sign" for node in needed),
    )


def _operation_count(graph: Graph, node: Node) -> int:
    if node.op == "matmul":
        return 2 * node.size * graph.shape(node.args[1])[0]
    if node.op == "sum":
        return graph.nodes[node.args[0]].size
    return node.size if node.op in OPERATIONS else 0


def heyoka_sum(terms: Any) -> Any:
    """Sums along the last axis. One sum of many terms is less work than a chain of additions."""
    import heyoka as hy

    sums = [hy.sum(row) for row in terms.reshape(-1, terms.shape[-1]).tolist()]
    return np.array(sums).reshape(terms.shape[:-1])[()]


def heyoka_matmul(a: Any, b: Any) -> Any:
    """Gives a @ b, with one sum for each entry."""
    return heyoka_sum(a * b if b.ndim == 1 else a[..., None, :] * b.T)


class HeyokaPrinter(ArrayPrinter):
    """Prints a function that builds heyoka's expressions, from a graph that is `for_series`."""

    dialect = "numpy"
    module = "numpy"
    xp = "np"
    reserved = ("hy", "side")

    def global_names(self) -> dict[str, object]:
        return super().global_names() | {"heyoka_sum": heyoka_sum, "heyoka_matmul": heyoka_matmul}

    def read_arguments(self, needed: Sequence[int]) -> None:
        self.statements.append("import heyoka as hy")
        super().read_arguments(needed)

    def as_sequence(self, vector: str, used: int) -> str:
        return vector

    def spelling(self, node: Node) -> str:
        operation = OPERATIONS[node.op]
        if operation.operator:
            return operation.operator
        if node.op == "power":
            return "a ** b" if self.graph.value(node.args[0]) is None else "hy.expression(a) ** b"
        function = _FUNCTIONS.get(node.op, f"hy.{node.op}")
        if node.shape:
            function = f"np.vectorize({function})"
        return f"{function}({', '.join('abc'[: operation.arity])})"

    def operands(self, node: Node, *, is_call: bool) -> list[Code]:
        if is_call:
            return [self._expression_of(arg) for arg in node.args]
        return super().operands(node, is_call=is_call)

    def _expression_of(self, position: int) -> Code:
        """Outside its operators, heyoka takes no plain number."""
        code = self.codes[position]
        return code if self.graph.value(position) is None else Code(f"hy.expression({code.text})")

    def constant(self, position: int, values: Array) -> Code:
        return Code(f"np.vectorize(hy.expression)({self.data(position, 'array', values)})")

    def array_expression(self, position: int) -> Code:
        node = self.graph.nodes[position]
        if node.op == "sum":
            spelling = "heyoka_sum(a)"
        elif node.op == "matmul":
            spelling = "heyoka_matmul(a, b)"
        elif node.op == "take" and not self.graph.shape(node.args[0]):
            spelling = f"np.full({node.shape}, a)"
        else:
            return super().array_expression(position)
        return parse_spelling(spelling).of([self.codes[arg] for arg in node.args])

    def stack(self, roots: Sequence[int]) -> str:
        return listed("[", [self._expression_of(root).text for root in roots], "]")
