"""The model as SymPy expressions, for a library that compiles its own equations.

The symbols are named y0, input0, p0 and so on, so no text of the user's is in an expression.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from odearena.base.errors import UnsupportedError
from odearena.model.graph import VARIABLES, Graph, Node
from odearena.model.guard import guard_branches
from odearena.model.model import Model
from odearena.model.operations import OPERATIONS, Symbolic


class SympyEquations(NamedTuple):
    """The initial value problem dy/dt = rate(t, y, u, p), y = initial(t, u, p), in SymPy.

    A branch is `Function("where")(c, a, b)`, which is a if c is 1 and b if c is 0. It is no
    Piecewise, since SymPy would try to solve the condition. The branch that is not taken stays
    finite.

    Attributes:
        t: The symbol of the time.
        y: A symbol for each state.
        u: A symbol for each input.
        p: A symbol for each parameter.
        initial: An expression for each state's value at the start.
        rate: An expression for each state's derivative.
        switches: A symbol for each comparison, `abs`, `min`, `max` and `sign` in those
            expressions. It stands for the sign (−1, 0 or 1) of the expression that it maps to,
            which may use the earlier ones. While all are held, the rate is smooth.
    """

    t: Symbolic
    y: list[Symbolic]
    u: list[Symbolic]
    p: list[Symbolic]
    initial: list[Symbolic]
    rate: list[Symbolic]
    switches: dict[Symbolic, Symbolic]


def sympy_equations(model: Model) -> SympyEquations:
    """Gives the model's initial state and rate as SymPy expressions, with arrays written out.

    Args:
        model: The model, or one that is derived from it, such as `model.events`.

    Returns:
        The symbols `t`, `y`, `u` and `p`, the lists `initial` and `rate` with an expression for
        each state, and the `switches`. Those map a symbol in the expressions to the expression
        whose sign it stands for. A branch is `Function("where")(c, a, b)`, with c either 1 or 0.

    Raises:
        UnsupportedError: If a constant in the model is not a finite real number, or if the model
            rounds a value that is not the time.
    """
    import sympy

    graph = Graph(model.nodes)
    symbols = _Symbols(len(model.states), graph.length("u"), len(model.parameters))
    roots = guard_branches(graph, [*model.initial_nodes, *model.rate_nodes])
    arrays: dict[int, NDArray[np.object_]] = {}
    # Multiplied out, 1e3 (t − 1.7e9) would lose its digits.
    with sympy.core.parameters.distribute(False):
        for position in graph.needed(roots):
            node = graph.nodes[position]
            entries = _evaluate(node, [arrays[arg] for arg in node.args], symbols)
            arrays[position] = np.asarray(entries, object).reshape(node.shape)
    expressions = [sympy.sympify(arrays[root].item()) for root in roots]
    not_finite = (sympy.I, sympy.nan, sympy.zoo, sympy.oo, -sympy.oo)
    if any(expression.has(*not_finite) for expression in [*expressions, *symbols.sides]):
        raise UnsupportedError("the model has a constant that is not finite")
    return SympyEquations(
        t=symbols.variables["t"][0],
        y=symbols.variables["y"],
        u=symbols.variables["u"],
        p=symbols.variables["p"],
        initial=expressions[: len(model.states)],
        rate=expressions[len(model.states) :],
        switches={symbol: surface for surface, symbol in symbols.sides.items()},
    )


class _Symbols:
    """The symbols of one model's equations. The table of operations knows it as `Symbols`."""

    def __init__(self, states: int, inputs: int, parameters: int) -> None:
        import sympy

        self._sympy = sympy
        self.variables: dict[str, list[Symbolic]] = {
            "t": [sympy.Symbol("t")],
            "y": list(sympy.symbols(f"y:{states}")),
            "u": list(sympy.symbols(f"input:{inputs}")),
            "p": list(sympy.symbols(f"p:{parameters}")),
        }
        self.sides: dict[Symbolic, Symbolic] = {}  # the symbol of each switch, by its surface

    def call(self, function: str, *args: Symbolic) -> Symbolic:
        return getattr(self._sympy, function)(*args)

    def side(self, surface: Symbolic) -> Symbolic:
        return self.sides.setdefault(surface, self._sympy.Symbol(f"s{len(self.sides)}"))

    def where(self, condition: Symbolic, a: Symbolic, b: Symbolic) -> Symbolic:
        return self._sympy.Function("where")(condition, a, b)

    def number(self, value: float) -> Symbolic:
        """A small whole number is exact, so that a power of it becomes a product."""
        if value.is_integer() and abs(value) < 100:
            return self._sympy.Integer(int(value))
        return self._sympy.Float(value, 15)


def _evaluate(node: Node, args: list[NDArray[np.object_]], symbols: _Symbols) -> ArrayLike:
    """The expressions of the node's entries, given those of its arguments."""
    if node.op in VARIABLES:
        start = int(node.value)
        return symbols.variables[node.op][start : start + node.size]
    match node.op:
        case "constant" | "array":
            return [symbols.number(float(value)) for value in node.entries or [node.value]]
        case "take":
            return args[0].ravel()[node.positions]
        case "concatenate":
            return np.concatenate([arg.ravel() for arg in args])
        case "sum":
            return [symbols.call("Add", *row) for row in args[0].reshape(node.size, -1)]
        case "matmul":
            inner = len(args[1])
            rows = args[0].reshape(-1, inner)
            columns = args[1].reshape(inner, -1).T
            return [symbols.call("Add", *(row * column)) for row in rows for column in columns]
    rule = OPERATIONS[node.op].sympy
    function = partial(rule, symbols) if rule else partial(symbols.call, node.op)
    entries: ArrayLike = np.frompyfunc(function, len(args), 1)(*args)
    return entries
