"""The model as CasADi functions. Every array is a column of its entries, in NumPy's order."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from odearena.model.graph import VARIABLES, Graph, Node
from odearena.model.guard import guard_branches
from odearena.model.problem import Model, ModelFunctions

_MOST_EXPANDED = 2000  # entries of all nodes; up to here, single numbers beat matrix operations
CASADI_NAMES = {
    "abs": "fabs",
    "minimum": "fmin",
    "maximum": "fmax",
    "where": "if_else",
    "logical_and": "logic_and",
    "logical_or": "logic_or",
    "logical_not": "logic_not",
}
_OPERATORS: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


def symbol_kind(model: Model) -> str:
    return "MX" if sum(node.size for node in model.nodes if node.shape) > _MOST_EXPANDED else "SX"


def casadi_functions(model: Model) -> ModelFunctions:
    """Each is a `casadi.Function` for one row, on columns."""
    import casadi

    graph = Graph(model.nodes)
    kind = getattr(casadi, symbol_kind(model))
    symbols = {name: kind.sym(name, graph.length(name)) for name in VARIABLES}
    symbols["t"] = kind.sym("t")

    def function(name: str, roots: Sequence[int], signature: str) -> Any:
        (root,) = guard_branches(graph, [graph.concatenate(roots)])
        found: dict[int, Any] = {}
        for node in graph.needed([root]):
            each = graph.nodes[node]
            args = [(found[arg], graph.shape(arg)) for arg in each.args]
            found[node] = kind(_evaluate(casadi, each, args, symbols))
        return casadi.Function(name, [symbols[v] for v in signature.split(", ")], [found[root]])

    return ModelFunctions(
        initial=function("initial", model.initial_nodes, "t, u, p"),
        rate=function("rate", model.rate_nodes, "t, y, u, p"),
        outputs=function("outputs", model.output_nodes, "t, y, u, p"),
        residuals=function("residuals", model.residual_nodes, "t, y, u, p, readings, weights"),
    )


def _evaluate(casadi: Any, node: Node, args: list[tuple[Any, Any]], symbols: dict[str, Any]) -> Any:
    values = [value for value, _ in args]
    match node.op:
        case "constant" | "array":
            return casadi.DM(np.ravel(node.entries or node.value))
        case "take":
            return values[0][node.positions.ravel().tolist(), 0]
        case "concatenate":
            return casadi.vertcat(*values)
        case "sum":
            return casadi.sum1(casadi.reshape(values[0], args[0][1][-1], node.size)).T
        case "matmul":  # CasADi fills by columns, so these are the transposes: (AB)ᵀ = BᵀAᵀ
            inner, *columns = args[1][1]
            b = casadi.reshape(values[1], math.prod(columns), inner)
            return casadi.vec(b @ casadi.reshape(values[0], inner, -1))
        case "expit":
            return (1 + casadi.tanh(values[0] / 2)) / 2
        case "softplus":
            return casadi.fmax(values[0], 0) + casadi.log1p(casadi.exp(-casadi.fabs(values[0])))
    if node.op in VARIABLES:
        return symbols[node.op][int(node.value) : int(node.value) + node.size]
    return (_OPERATORS.get(node.op) or getattr(casadi, CASADI_NAMES.get(node.op, node.op)))(*values)
