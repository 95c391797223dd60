"""Takes the 0/0 out of x / (exp(x) − 1), the form of Hodgkin and Huxley's rates and of ion fluxes.

As written, its derivative has a rounding error of ε / x², which grows without bound as a solver
shortens its steps towards x = 0. With exp(x) − 1 = tanh(x/2) (exp(x) + 1), nothing cancels:

    c x / (exp(x) − 1) = c [(x/2) / tanh(x/2)] / [(exp(x) + 1) / 2].
"""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import product

import numpy as np

from odearena.model.features import depending
from odearena.model.graph import Graph

_ARITHMETIC = ("add", "subtract", "negative", "multiply", "divide", "take", "constant", "array")


def without_cancellation(graph: Graph, roots: Sequence[int]) -> list[int]:
    """Returns the roots with every quotient of that form, or of its inverse, rewritten."""

    def mend(node: int, args: list[int]) -> int | None:
        if graph.nodes[node].op != "divide":
            return None
        numerator, denominator = _factors(graph, graph.apply("divide", *args))
        if _cancel(graph, denominator, numerator) or _cancel(graph, numerator, denominator):
            multiply = partial(graph.apply, "multiply")
            return graph.apply("divide", reduce(multiply, numerator), reduce(multiply, denominator))
        return None

    is_needed = any(_exponential_less_one(graph, node) for node in graph.needed(roots))
    return graph.rewrite(roots, mend) if is_needed else list(roots)


def _cancel(graph: Graph, factors: list[int], opposite: list[int]) -> bool:
    """Looks for ±(exp(x) − 1) in `factors` and c x in `opposite`, and tells whether it found them.

    If so, it replaces the two in their lists by factors with the same ratio that do not vanish.
    """
    f = graph.apply
    number = graph.constant
    for difference, multiple in product(factors, opposite):
        form = _exponential_less_one(graph, difference)
        if form is None:
            continue
        sign, x = form
        c = _constant_ratio(graph, multiple, x)
        if c is None:
            continue
        half = f("multiply", number(0.5), x)
        ratio = f("divide", half, f("tanh", half))
        ratio = f("where", f("equal", half, number(0)), number(1), ratio)
        mean = f("multiply", number(sign / 2), f("add", f("exp", x), number(1)))
        factors[factors.index(difference)] = mean
        opposite[opposite.index(multiple)] = f("multiply", c, ratio)
        return True
    return False


def _factors(graph: Graph, node: int) -> tuple[list[int], list[int]]:
    """Returns the factors of the node's numerator and those of its denominator."""
    op, args, *_ = graph.nodes[node]
    if op not in ("negative", "multiply", "divide"):
        return [node], []
    numerator, denominator = _factors(graph, args[0])
    if op == "negative":
        return [*numerator, graph.constant(-1)], denominator
    other_numerator, other_denominator = _factors(graph, args[1])
    if op == "divide":
        return numerator + other_denominator, denominator + other_numerator
    return numerator + other_numerator, denominator + other_denominator


def _exponential_less_one(graph: Graph, node: int) -> tuple[int, int] | None:
    """Returns the sign and x if the node is ±(exp(x) − 1), and otherwise None."""
    op, args, *_ = graph.nodes[node]
    if op not in ("add", "subtract"):
        return None
    first, second = args
    constant = -1 if op == "add" else 1
    if graph.nodes[first].op == "exp" and graph.value(second) == constant:
        return 1, graph.nodes[first].args[0]
    if graph.nodes[second].op == "exp" and graph.value(first) == constant:
        sign = 1 if op == "add" else -1
        return sign, graph.nodes[second].args[0]
    return None


def _constant_ratio(graph: Graph, a: int, b: int) -> int | None:
    """Returns a / b if both vary with time and it does not, as in (0.1 − 0.01 V) / (1 − 0.1 V).

    With all but arithmetic taken as unknowns, the ratio is rational, so random points decide that.
    """
    varying = set(depending(graph, [a, b], {"t", "y", "u"}))
    if a not in varying or b not in varying:
        return None
    ratio = graph.apply("divide", a, b)
    rng = np.random.default_rng(0)
    unknowns = {node for node in graph.needed([a, b]) if graph.nodes[node].op not in _ARITHMETIC}

    def random_values(nodes: Collection[int], size: float = 1.0) -> dict[int, int]:
        return {n: graph.array(size * rng.uniform(0.1, 0.9, graph.shape(n))) for n in nodes}

    def ratio_at(values: dict[int, int]) -> int:
        return graph.rewrite([ratio], lambda node, _: values.get(node))[0]

    steady = random_values(unknowns - varying)
    points = (steady | random_values(unknowns & varying, size) for size in np.logspace(-30, 30, 13))
    ratios = np.array([graph.values(ratio_at(point)) for point in points], float)
    if not np.allclose(ratios, ratios[0], rtol=1e-12, atol=0):
        return None
    return ratio_at(random_values(unknowns & varying))
