"""Symbolic first derivatives, so that the reference owes nothing to any library's autodiff."""

import math
from collections.abc import Sequence

from odearena.model.graph import Graph


def derivatives(graph: Graph, roots: Sequence[int], leaves: Sequence[int]) -> list[dict[int, int]]:
    """For each root, {k: ∂root/∂leaves[k]}. Derivatives that are always zero are left out."""
    zero = graph.constant(0)
    found = {leaf: {column: graph.constant(1)} for column, leaf in enumerate(leaves)}
    for node in graph.needed(roots):
        op, args, _ = graph.nodes[node]
        inner = [found.get(arg, {}) for arg in args]
        if not any(inner):
            continue
        total: dict[int, int] = {}
        if op == "where":
            for column in sorted(inner[1] | inner[2]):
                branches = (inner[1].get(column, zero), inner[2].get(column, zero))
                total[column] = graph.apply("where", args[0], *branches)
        else:
            for slope, tangents in zip(_slopes(graph, node), inner, strict=True):
                for column, tangent in tangents.items():
                    term = graph.apply("chain", slope, tangent)
                    total[column] = graph.apply("add", total.get(column, zero), term)
        found[node] = {column: entry for column, entry in total.items() if entry != zero}
    return [found.get(root, {}) for root in roots]


def _slopes(graph: Graph, node: int) -> list[int]:
    """∂node/∂argument, for each of its arguments."""
    op, args, _ = graph.nodes[node]
    a, b = args[0], args[-1]
    f, number = graph.apply, graph.constant
    one, half = number(1), number(0.5)

    def square(x: int) -> int:
        return f("multiply", x, x)

    match op:
        case "add":
            return [one, one]
        case "subtract":
            return [one, number(-1)]
        case "negative":
            return [number(-1)]
        case "multiply":
            return [b, a]
        case "divide":
            return [f("divide", one, b), f("negative", f("divide", node, b))]
        case "power":
            lower = f("power", a, f("subtract", b, one))
            return [f("chain", b, lower), f("chain", node, f("log", a))]
        case "sin":
            return [f("cos", a)]
        case "cos":
            return [f("negative", f("sin", a))]
        case "tan":
            return [f("add", one, square(node))]
        case "asin" | "acos":
            root = f("sqrt", f("subtract", one, square(a)))
            return [f("divide", number(1 if op == "asin" else -1), root)]
        case "atan":
            return [f("divide", one, f("add", one, square(a)))]
        case "atan2":
            radius2 = f("add", square(a), square(b))
            return [f("divide", b, radius2), f("negative", f("divide", a, radius2))]
        case "sinh":
            return [f("cosh", a)]
        case "cosh":
            return [f("sinh", a)]
        case "tanh":
            return [f("subtract", one, square(node))]
        case "exp":
            return [node]
        case "log":
            return [f("divide", one, a)]
        case "log10":
            return [f("divide", number(1 / math.log(10)), a)]
        case "sqrt":
            return [f("divide", half, node)]
        case "abs":
            return [f("sign", a)]
        case "maximum" | "minimum":  # a tie is shared evenly, as a central difference has it
            lead = f("multiply", half, f("sign", f("subtract", a, b)))
            shares = [f("add", half, lead), f("subtract", half, lead)]
            return shares if op == "maximum" else shares[::-1]
    return [number(0)] * len(args)  # sign, comparisons and logic are piecewise constant
