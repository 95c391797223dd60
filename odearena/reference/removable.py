"""Takes the 0/0 out of x / (exp(x) − 1), the form of Hodgkin and Huxley's rates and of ion fluxes.

As written, its derivative has a rounding error of ε / x², which grows without bound as a solver
shortens its steps towards x = 0. With exp(x) − 1 = tanh(x/2) (exp(x) + 1), nothing cancels.
"""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import product

import numpy as np

from odearena.model.features import depending
from odearena.model.graph import Graph

_ARITHMETIC = ("add", "subtract", "negative", "multiply", "divide", "take", "constant", "array")


def without_cancellation(graph: Graph, roots: Sequence[int]) -> list[int]:
    f, number = graph.apply, graph.constant

    def mend(node: int, args: list[int]) -> int | None:
        if graph.nodes[node].op != "divide":
            return None
        above, below = _factors(graph, f("divide", *args))
        for own, other in ((below, above), (above, below)):
            for difference, factor in product(own, other):
                if not (found := _exponential_less_one(graph, difference)):
                    continue
                sign, x = found
                if (slope := _constant_ratio(graph, factor, x)) is None:
                    continue
                half = f("multiply", number(0.5), x)
                ratio = f("divide", half, f("tanh", half))
                ratio = f("where", f("equal", half, number(0)), number(1), ratio)
                mean = f("multiply", number(sign / 2), f("add", f("exp", x), number(1)))
                own[own.index(difference)] = mean
                other[other.index(factor)] = f("multiply", slope, ratio)
                return f("divide", *(reduce(partial(f, "multiply"), e) for e in (above, below)))
        return None

    is_needed = any(_exponential_less_one(graph, node) for node in graph.needed(roots))
    return graph.rewrite(roots, mend) if is_needed else list(roots)


def _factors(graph: Graph, node: int) -> tuple[list[int], list[int]]:
    """Of the numerator and of the denominator."""
    op, args, *_ = graph.nodes[node]
    if op not in ("negative", "multiply", "divide"):
        return [node], []
    above, below = _factors(graph, args[0])
    up, down = ([graph.constant(-1)], []) if op == "negative" else _factors(graph, args[1])
    return (above + down, below + up) if op == "divide" else (above + up, below + down)


def _exponential_less_one(graph: Graph, node: int) -> tuple[int, int] | None:
    """The sign and x, if the node is ±(exp(x) − 1)."""
    op, args, *_ = graph.nodes[node]
    if op not in ("add", "subtract"):
        return None
    for sign, (power, other) in ((1, args), (1 if op == "add" else -1, args[::-1])):
        if graph.nodes[power].op == "exp" and graph.value(other) == (-1 if op == "add" else 1):
            return sign, graph.nodes[power].args[0]
    return None


def _constant_ratio(graph: Graph, a: int, b: int) -> int | None:
    """a / b, if both vary with time and that does not, as in (0.1 − 0.01 V) / (1 − 0.1 V).

    With all but arithmetic taken as unknowns, it is rational, so random points decide that.
    """
    varying = set(depending(graph, [a, b], {"t", "y", "u"}))
    if not varying >= {a, b}:
        return None
    ratio, random = graph.apply("divide", a, b), np.random.default_rng(0)
    unknowns = {node for node in graph.needed([a, b]) if graph.nodes[node].op not in _ARITHMETIC}

    def drawn(nodes: Collection[int], size: float = 1.0) -> dict[int, int]:
        return {n: graph.array(size * random.uniform(0.1, 0.9, graph.shape(n))) for n in nodes}

    def at(values: dict[int, int]) -> int:
        return graph.rewrite([ratio], lambda node, _: values.get(node))[0]

    steady = drawn(unknowns - varying)
    points = (steady | drawn(unknowns & varying, size) for size in np.logspace(-30, 30, 13))
    found = np.array([graph.values(at(point)) for point in points], float)
    is_constant = np.allclose(found, found[0], rtol=1e-12, atol=0)
    return at(drawn(unknowns & varying)) if is_constant else None
