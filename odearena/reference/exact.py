"""Evaluates a graph in decimals of 60 digits, so that a tiny term survives beside large ones.

A number with a short decimal form is taken as it was written, so that 0.1 + 0.2 is 0.3. Any other
has been rounded, and so has the result of any function but arithmetic.
"""

import decimal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import Graph, Node
from odearena.model.operations import meaning

_CONTEXT = decimal.Context(prec=60, traps=[])
_WRITTEN = decimal.Context(prec=12)  # a number with more digits is the result of a calculation
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "matmul")
_LAST_PLACE = float(np.finfo(float).eps)

_exactly = np.vectorize(decimal.Decimal, otypes=[object])
_shortest = np.vectorize(lambda x: decimal.Decimal(repr(float(x))), otypes=[object])
_is_rounded = np.vectorize(lambda x: x.is_finite() and _WRITTEN.plus(x) != x, otypes=[bool])


def exact_values(
    graph: Graph,
    roots: Sequence[int],
    given: Mapping[str, Any],
    sums: Mapping[str, tuple[Array, Array]],
    rng: np.random.Generator | None = None,
) -> Array:
    """Evaluates the roots in decimals, and returns all their entries as one vector of floats.

    Each variable is `given`, or is the unrounded sum of the two vectors that `sums` has for it.
    With `rng`, each number that has been rounded is changed at random in its last place.
    """

    def to_decimals(values: Any) -> Any:
        decimals = _shortest(values)
        if rng is None:
            return decimals
        errors = _LAST_PLACE * rng.normal(size=decimals.shape) * _is_rounded(decimals)
        return decimals * (1 + _exactly(errors))

    with decimal.localcontext(_CONTEXT):
        vectors = {name: np.ravel(to_decimals(values)) for name, values in given.items()}
        vectors |= {name: _exactly(a) + _exactly(b) for name, (a, b) in sums.items()}
        values: dict[int, Any] = {}
        for number in graph.needed(roots):
            node = graph.nodes[number]
            if node.op in vectors:
                values[number] = vectors[node.op][node.positions]
            elif not node.args:
                values[number] = to_decimals(graph.values(number))
            else:
                values[number] = _applied(node, [values[arg] for arg in node.args], to_decimals)
    return np.concatenate([np.ravel(values[root]) for root in roots]).astype(float)


def _applied(node: Node, args: list[Any], to_decimals: Callable[[Any], Any]) -> Any:
    """Applies the node's operation to decimals. A function that they lack goes through floats."""
    match node.op:
        case op if op in _ARITHMETIC:
            return meaning(op)(*args)
        case "chain":
            is_zero = (args[0] == 0) | (args[1] == 0)
            return np.where(is_zero, _exactly(0), args[0] * args[1])
        case "where":
            return np.where(args[0] != 0, args[1], args[2])
        case "take":
            return np.ravel(args[0])[node.positions]
        case "sum":
            return args[0].sum(axis=-1)
        case "concatenate":
            return np.concatenate(args)
    return to_decimals(meaning(node.op)(*(np.asarray(arg, dtype=float) for arg in args)))
