"""Evaluates part of a graph at many points at once, with NumPy.

A model written in single numbers can have thousands of nodes, and a NumPy call for each would cost
far more than the arithmetic. So all nodes of one operation and depth are done in one call.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.graph import VARIABLES, Graph, meaning

Vectorised = Callable[..., Array]


def vectorised(
    graph: Graph, roots: Sequence[int], signature: str, shared: Sequence[str] = ("p",)
) -> Vectorised:
    """A function of the variables in `signature` that gives all the roots' entries.

    All but the `shared` variables have leading axes, which broadcast. So has the result.
    """
    names = signature.split(", ")
    leading = [k for k, name in enumerate(names) if name not in shared]
    ends = [None if names[k] == "t" else -1 for k in leading]

    def lead(args: Sequence[Any]) -> tuple[int, ...]:
        shapes = {np.shape(args[k])[:end] for k, end in zip(leading, ends, strict=True)}
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)

    if not graph.has_arrays(roots):
        by_depth = _ByDepth(graph, roots, names)
        return lambda *args: by_depth(lead(args), args)
    function = generate(graph, roots, signature, "numpy", leading=[names[k] for k in leading])

    def with_arrays(*args: Any) -> Array:
        found: Array = function(*args)
        shape = (*lead(args), found.shape[-1])
        return found if found.shape == shape else np.broadcast_to(found, shape).copy()

    return with_arrays


class _ByDepth:
    """Each node has a row of one table, and the nodes of one call have adjacent rows."""

    def __init__(self, graph: Graph, roots: Sequence[int], names: Sequence[str]) -> None:
        keys: dict[int, tuple[int, str]] = {}
        for node in graph.needed(roots):
            op, args, *_ = graph.nodes[node]
            keys[node] = (max((keys[arg][0] + 1 for arg in args), default=0), op)
        order = sorted(keys, key=keys.__getitem__)
        row = {node: k for k, node in enumerate(order)}
        self._size, self._roots = len(order), np.array([row[root] for root in roots], dtype=np.intp)
        self._constants: tuple[slice, Array] = (slice(0), np.empty(0))
        self._variables: list[tuple[slice, int, Any]] = []
        self._calls: list[tuple[slice | int, Callable[..., Any], list[Any]]] = []
        for (_, op), group in groupby(order, keys.__getitem__):
            nodes = list(group)
            rows = slice(row[nodes[0]], row[nodes[-1]] + 1)
            values = np.array([graph.nodes[node].value for node in nodes])
            if op == "constant":
                self._constants = (rows, values)
            elif op in VARIABLES:
                self._variables.append((rows, names.index(op), None if op == "t" else values))
            else:
                rows_in = np.array([[row[arg] for arg in graph.nodes[n].args] for n in nodes])
                single = len(nodes) == 1  # then a view will do
                picks = rows_in[0].tolist() if single else list(rows_in.T)
                self._calls.append((rows.start if single else rows, meaning(op), picks))

    def __call__(self, lead: tuple[int, ...], args: Sequence[Any]) -> Array:
        table = np.empty((self._size, *lead))
        axes = (*range(1, table.ndim), 0)
        by_point = table.transpose(axes)
        by_point[..., self._constants[0]] = self._constants[1]
        for rows, argument, positions in self._variables:
            by_point[..., rows] = np.asarray(args[argument])[..., positions]
        with np.errstate(all="ignore"):  # a domain error is a silent NaN
            for target, function, picks in self._calls:
                table[target] = function(*[table[pick] for pick in picks])
        return table[self._roots].transpose(axes)
