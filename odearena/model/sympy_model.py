"""The model as SymPy expressions, for a library that compiles its own equations.

The symbols are named y0, input0, p0 and so on, so no text of the user's is in an expression.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.graph import VARIABLES, Graph, Node
from odearena.model.guard import guard_branches
from odearena.model.model import Model


class SympyEquations(NamedTuple):
    """dy/dt = rate(t, y, u, p) from y = initial(t, u, p), in lists of single numbers.

    `switches` has a symbol for each comparison, `abs`, `min`, `max` and `sign` in these. It
    stands for the sign (−1, 0 or 1) of its expression, which may use the earlier ones. While they
    are held, the rate is smooth. A branch is `Function("where")(c, a, b)`, which is a if c is 1
    and b if c is 0. It is no Piecewise, since SymPy would try to solve the condition. The branch
    that is not taken stays finite.
    """

    t: Any
    y: list[Any]
    u: list[Any]
    p: list[Any]
    initial: list[Any]
    rate: list[Any]
    switches: dict[Any, Any]


def sympy_equations(model: Model) -> SympyEquations:
    import sympy

    graph = Graph(model.nodes)
    lengths = {"y": len(model.states), "u": graph.length("u"), "p": len(model.parameters)}
    stems = {"y": "y", "u": "input", "p": "p"}
    symbols = {name: [*sympy.symbols(f"{stems[name]}:{n}")] for name, n in lengths.items()}
    symbols["t"] = [sympy.Symbol("t")]
    signs: dict[Any, Any] = {}
    found: dict[int, Any] = {}
    roots = guard_branches(graph, [*model.initial_nodes, *model.rate_nodes])
    # Multiplied out, 1e3 (t − 1.7e9) would lose its digits.
    with sympy.core.parameters.distribute(False):
        for node in graph.needed(roots):
            each = graph.nodes[node]
            value = _evaluate(each, [found[arg] for arg in each.args], symbols, signs)
            found[node] = np.asarray(value, object).reshape(each.shape)
    both, n = [sympy.sympify(found[root].item()) for root in roots], lengths["y"]
    if any(x.has(sympy.I, sympy.nan, sympy.zoo, sympy.oo, -sympy.oo) for x in [*both, *signs]):
        raise UnsupportedError("the model has a constant that is not finite")
    switches = {symbol: surface for surface, symbol in signs.items()}
    y, u, p, (t,) = symbols.values()
    return SympyEquations(t, y, u, p, both[:n], both[n:], switches)


def _evaluate(node: Node, args: list[Any], symbols: dict[str, Any], signs: dict[Any, Any]) -> Any:
    import sympy

    def number(x: float) -> Any:
        return sympy.Integer(int(x)) if x.is_integer() and abs(x) < 100 else sympy.Float(x, 15)

    match node.op:
        case "constant" | "array":
            return [number(float(x)) for x in node.entries or [node.value]]
        case "take":
            return args[0].ravel()[node.positions]
        case "concatenate":
            return np.concatenate([arg.ravel() for arg in args])
        case "sum":
            return [sympy.Add(*row) for row in args[0].reshape(node.size, -1)]
        case "matmul":
            a, b = args[0].reshape(-1, len(args[1])), args[1].reshape(len(args[1]), -1)
            return [sympy.Add(*row * column) for row in a for column in b.T]
    if node.op in VARIABLES:
        return symbols[node.op][int(node.value) : int(node.value) + node.size]
    return np.frompyfunc(partial(_elementwise, node.op, signs), len(args), 1)(*args)


def _elementwise(op: str, signs: dict[Any, Any], *args: Any) -> Any:
    import sympy

    a, b = args[0], args[-1]

    def sign(surface: Any) -> Any:
        return signs.setdefault(surface, sympy.Symbol(f"s{len(signs)}"))

    match op:
        case "add" | "subtract" | "multiply" | "divide" | "power" | "negative":
            names = {"subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"}
            return getattr(operator, names.get(op, op[:3]))(*args)
        case "sign":
            return sign(a)
        case "abs":
            return sign(a) * a
        case "minimum" | "maximum":  # a tie is shared evenly
            lead = sign(a - b) if op == "maximum" else -sign(a - b)
            return (1 + lead) / 2 * a + (1 - lead) / 2 * b
        case "less" | "less_equal" | "equal" | "not_equal":
            s = sign(a - b)
            below, above = s * (s - 1) / 2, s * (s + 1) / 2
            return {"less": below, "less_equal": 1 - above, "equal": 1 - s * s}.get(op, s * s)
        case "logical_and":
            return a * b
        case "logical_or":
            return 1 - (1 - a) * (1 - b)
        case "logical_not":
            return 1 - a
        case "where":
            return sympy.Function("where")(*args)
        case "expit":
            return (1 + sympy.tanh(a / 2)) / 2
        case "softplus":
            return sympy.log(1 + sympy.exp(a))
        case "log10":
            return sympy.log(a) / np.log(10).item()
    return getattr(sympy, op)(*args)
