"""Rebuilds a trace so that it does no more work than the user's code.

The rules of tracing broadcast freely, keep axes of length 1, and spell a batch of products as a sum
of terms. Here each operation loses the axes along which nothing varies, and a sum of products
becomes a product of matrices where it is one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Graph
from odearena.model.operations import OPERATIONS
from odearena.model.xp import Traced


def lean(results: Sequence[Any], arguments: Sequence[Traced]) -> list[Any]:
    """The same results, rebuilt back to the arguments. Constants are left as they are."""
    traced = [result for result in results if isinstance(result, Traced)]
    if not traced:
        return list(results)
    graph = traced[0].graph
    given = set(graph.needed(argument.node for argument in arguments))
    rebuilt: dict[int, int] = {}
    for node in graph.needed([result.node for result in traced], given):
        rebuilt[node] = _rebuilt(graph, node, [rebuilt.get(k, k) for k in graph.nodes[node].args])
    return [
        Traced(graph, rebuilt.get(x.node, x.node), x.stand_in.copy())
        if isinstance(x, Traced)
        else x
        for x in results
    ]


def _rebuilt(graph: Graph, node: int, args: list[int]) -> int:
    op = graph.nodes[node].op
    shape = graph.shape(node)
    mask = _constant_mask(graph, args[0]) if op == "where" else None
    if mask is not None:  # as of an assignment to some entries
        options = [_origins(graph, graph.broadcast(arg, shape)) for arg in args[1:]]
        return _gathered(graph, np.where(mask, *options))
    if op in OPERATIONS:
        return _elementwise(graph, op, args, shape)
    match op:
        case "take":
            if _is_joined(graph, args[0]):
                origins = _origins(graph, args[0]).reshape(2, -1)
                return _gathered(graph, origins[:, graph.positions(node)])
            return graph.take(args[0], graph.positions(node))
        case "sum":
            return _sum(graph, args[0])
        case "matmul":
            return graph.reshape(_product(graph, *args), shape)
        case "concatenate":
            return _gathered(graph, np.concatenate([_origins(graph, arg) for arg in args], axis=1))
    return node


def _constant_mask(graph: Graph, condition: int) -> Any:
    """The condition's values, if it only compares constants."""
    node = graph.nodes[condition]
    if node.op == "take":
        source = _constant_mask(graph, node.args[0])
        return None if source is None else np.ravel(source)[graph.positions(condition)]
    values = [graph.values(arg) for arg in node.args]
    if node.op != "not_equal" or any(value is None for value in values):
        return None
    return values[0] != values[1]


def _is_joined(graph: Graph, node: int) -> bool:
    op, args, *_ = graph.nodes[node]
    return op == "concatenate" or (op == "take" and _is_joined(graph, args[0]))


def _origins(graph: Graph, node: int) -> Indices:
    """For each entry, the node that computes it and its position there, on a new first axis."""
    op, args, *_ = graph.nodes[node]
    if op == "take":
        return _origins(graph, args[0]).reshape(2, -1)[:, graph.positions(node)]
    if op == "concatenate":
        return np.concatenate([_origins(graph, arg) for arg in args], axis=1)
    return np.stack([np.full(graph.shape(node), node), graph.places(node)])


def _gathered(graph: Graph, origins: Indices) -> int:
    """The array of those entries, by one concatenation of only what it needs."""
    sources, positions = origins.reshape(2, -1)
    shape = origins.shape[1:]
    distinct, firsts = np.unique(sources, return_index=True)
    if len(distinct) == 1:
        return graph.take(int(distinct[0]), positions.reshape(shape))
    # An axis of repeats stays a broadcast, which costs nothing.
    axes = [k for k in range(len(shape)) if np.diff(origins, axis=k + 1).any()]
    if len(axes) < len(shape):
        core = origins[(slice(None), *(slice(None) if k in axes else 0 for k in range(len(shape))))]
        return _spread(graph, _gathered(graph, core), axes, shape)
    starts = np.flatnonzero(np.diff(sources)) + 1
    if len(starts) <= 2 * len(distinct):  # then joining the runs costs less than a gather
        groups = np.split(np.arange(len(sources)), starts)
    else:
        groups = [np.flatnonzero(sources == source) for source in sources[np.sort(firsts)]]
    parts = [graph.take(graph.as_number(int(sources[x[0]])), positions[x]) for x in groups]
    places = np.argsort(np.concatenate(groups))
    return graph.take(graph.concatenate(parts), places.reshape(shape))


def _varying_axes(graph: Graph, node: int) -> set[int]:
    """The axes along which the node's entries may differ."""
    axes = {axis for axis, length in enumerate(graph.shape(node)) if length > 1}
    entries = graph.positions(node) if graph.nodes[node].op == "take" else graph.values(node)
    if entries is None:
        return axes
    return {axis for axis in axes if (entries != entries.take([0], axis)).any()}


def _along(graph: Graph, node: int, axes: Sequence[int]) -> int:
    """The node with only these axes, in this order. Of the others it keeps the first entry."""
    rank = len(graph.shape(node))
    others = [axis for axis in range(rank) if axis not in axes]
    places = graph.places(node).transpose([*others, *axes])
    return graph.take(node, places[(0,) * len(others)])


def _spread(graph: Graph, node: int, axes: Sequence[int], shape: Sequence[int]) -> int:
    """Undoes `_along`: the node's entries go along these axes of the shape, and are repeated."""
    places = graph.places(node).reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    lengths = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    return graph.take(node, np.broadcast_to(places.reshape(lengths), shape))


def _elementwise(graph: Graph, op: str, args: list[int], shape: Sequence[int]) -> int:
    if op in ("equal", "not_equal") and args[0] == args[1]:  # a library's test for NaN
        return graph.broadcast(graph.constant(op == "equal"), tuple(shape))
    varying = [_varying_axes(graph, arg) for arg in args]
    axes = sorted(set().union(*varying))
    cores = [
        _along(graph, arg, axes if of_arg else [])
        for arg, of_arg in zip(args, varying, strict=True)
    ]
    core = graph.broadcast(graph.apply(op, *cores), tuple(shape[axis] for axis in axes))
    return _spread(graph, core, axes, shape)


def _sum(graph: Graph, terms: int) -> int:
    *shape, _ = graph.shape(terms)
    last = len(shape)
    factors = _factors(graph, terms)
    if factors:
        rows, columns = (sorted(_varying_axes(graph, factor) - {last}) for factor in factors)
        if (rows or columns) and set(rows).isdisjoint(columns):
            count = graph.shape(terms)[-1]
            a = graph.reshape(_along(graph, factors[0], [*rows, last]), (-1, count))
            b = graph.reshape(_along(graph, factors[1], [last, *columns]), (count, -1))
            return _spread(graph, _product(graph, a, b), [*rows, *columns], shape)
    axes = sorted(_varying_axes(graph, terms) - {last})
    return _spread(graph, graph.sum(_along(graph, terms, [*axes, last])), axes, shape)


def _factors(graph: Graph, node: int) -> list[int]:
    """Two arrays of the node's shape whose product it is, if there are such."""
    is_take = graph.nodes[node].op == "take"
    source = graph.nodes[graph.nodes[node].args[0] if is_take else node]
    if source.op != "multiply" or not all(map(graph.shape, source.args)):
        return []
    places = graph.positions(node) if is_take else graph.places(node)
    return [graph.take(factor, places) for factor in source.args]


def _product(graph: Graph, a: int, b: int) -> int:
    """The entries of a @ b in their order, in a shape without axes of length 1."""
    count = graph.shape(b)[0]
    rows = graph.nodes[a].size // count
    columns = graph.nodes[b].size // count
    shape = tuple(length for length in (rows, columns) if length > 1)
    if count == 1:
        sides = [graph.reshape(a, (rows, 1)), graph.reshape(b, (1, columns))]
        spread = [graph.broadcast(side, (rows, columns)) for side in sides]
        return graph.reshape(_elementwise(graph, "multiply", spread, (rows, columns)), shape)
    a = graph.reshape(a, (rows, count) if rows > 1 else (count,))
    b = graph.reshape(b, (count, columns) if columns > 1 else (count,))
    # Between a vector and a matrix, a change of sides saves transposing the matrix.
    if rows == 1 and _is_transposed(graph, b):
        return graph.matmul(_along(graph, b, [1, 0]), a)
    if columns == 1 and _is_transposed(graph, a):
        return graph.matmul(b, _along(graph, a, [1, 0]))
    return graph.matmul(a, b)


def _is_transposed(graph: Graph, node: int) -> bool:
    """Whether it is a matrix whose columns lie one after the other in its source."""
    if graph.nodes[node].op != "take" or len(graph.shape(node)) != 2:
        return False
    return bool((np.diff(graph.positions(node).T.ravel()) == 1).all())
