"""Evaluates part of a graph at many points at once, with NumPy.

A model written in single numbers can have thousands of nodes, and a NumPy call for each would cost
far more than the arithmetic. So all nodes of one operation and depth are done in one call.

The evaluators are dataclasses of plain data, so that an exported program can hold them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.graph import VARIABLES, Graph
from odearena.model.operations import meaning

Vectorised = Callable[..., Array]


def vectorised(
    graph: Graph,
    roots: Sequence[int],
    signature: str,
    shared: Sequence[str] = ("p",),
    *,
    name: str = "function",
) -> Vectorised:
    """Makes a function of the variables in `signature` that gives the entries of all the roots.

    All but the `shared` variables have leading axes. These broadcast, and the result has them all.
    If a function is printed for the roots, it gets that `name`.
    """
    variables = signature.split(", ")
    leading = [variable for variable in variables if variable not in shared]
    ends = [(variables.index(variable), None if variable == "t" else -1) for variable in leading]
    if graph.has_arrays(roots):
        function = generate(graph, roots, signature, "numpy", leading=leading, name=name)
        return AtAllPoints(function, ends)
    return _by_depth(graph, roots, variables, ends)


def shape_of_points(args: Sequence[Any], ends: list[tuple[int, int | None]]) -> tuple[int, ...]:
    """The leading axes of all arguments, broadcast against each other.

    `ends` has the number of each argument with leading axes, and where in its shape they end.
    """
    shapes = {np.shape(args[argument])[:end] for argument, end in ends}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


@dataclass(frozen=True, eq=False)
class AtAllPoints:
    """Calls a function, and gives its result the leading axes of the arguments that it ignores."""

    function: Callable[..., np.ndarray]
    ends: list[tuple[int, int | None]]

    def __call__(self, *args: Any) -> np.ndarray:
        values = self.function(*args)
        shape = (*shape_of_points(args, self.ends), values.shape[-1])
        return values if values.shape == shape else np.broadcast_to(values, shape).copy()


@dataclass(frozen=True, eq=False)
class ByDepth:
    """Fills a table that has a row for each node, with one call for each run of adjacent rows.

    Attributes:
        ends: The arguments that have leading axes, as `shape_of_points` takes them.
        size: The number of rows.
        constant_rows: The rows of the constants.
        constants: Their values.
        variables: For each argument that is used, its rows, its number, and the entries of it
            that go there. The time has no entries, and so it has None.
        calls: For each call, the rows of its results, its function, and the rows of each operand.
        roots: The rows that make the result.
    """

    ends: list[tuple[int, int | None]]
    size: int
    constant_rows: slice
    constants: np.ndarray
    variables: list[tuple[slice, int, np.ndarray | None]]
    calls: list[tuple[slice | int, Callable[..., Any], list[Any]]]
    roots: np.ndarray

    def __call__(self, *args: Any) -> np.ndarray:
        table = np.empty((self.size, *shape_of_points(args, self.ends)))
        rows_last = (*range(1, table.ndim), 0)
        by_point = table.transpose(rows_last)
        by_point[..., self.constant_rows] = self.constants
        for rows, argument, entries in self.variables:
            by_point[..., rows] = np.asarray(args[argument])[..., entries]
        with np.errstate(all="ignore"):  # a domain error is a silent NaN
            for target, function, operands in self.calls:
                table[target] = function(*[table[operand] for operand in operands])
        results: np.ndarray = table[self.roots]
        return results.transpose(rows_last)


def _by_depth(
    graph: Graph, roots: Sequence[int], names: Sequence[str], ends: list[tuple[int, int | None]]
) -> ByDepth:
    depth_and_op: dict[int, tuple[int, str]] = {}
    for position in graph.needed(roots):
        node = graph.nodes[position]
        depth = max((depth_and_op[arg][0] + 1 for arg in node.args), default=0)
        depth_and_op[position] = (depth, node.op)
    order = sorted(depth_and_op, key=depth_and_op.__getitem__)
    row_of = {position: row for row, position in enumerate(order)}

    constant_rows = slice(0)
    constants = np.empty(0)
    variables: list[tuple[slice, int, np.ndarray | None]] = []
    calls: list[tuple[slice | int, Callable[..., Any], list[Any]]] = []
    for (_, op), group in groupby(order, depth_and_op.__getitem__):
        positions = list(group)
        nodes = [graph.nodes[position] for position in positions]
        rows = slice(row_of[positions[0]], row_of[positions[-1]] + 1)
        if op == "constant":
            constant_rows = rows
            constants = np.array([node.value for node in nodes])
        elif op in VARIABLES:
            entries = None if op == "t" else np.array([node.value for node in nodes])
            variables.append((rows, names.index(op), entries))
        elif len(nodes) == 1:  # then each operand is a view of one row
            calls.append((rows.start, meaning(op), [row_of[arg] for arg in nodes[0].args]))
        else:
            operands = np.array([[row_of[arg] for arg in node.args] for node in nodes])
            calls.append((rows, meaning(op), list(operands.T)))
    root_rows = np.array([row_of[root] for root in roots], dtype=np.intp)
    return ByDepth(ends, len(order), constant_rows, constants, variables, calls, root_rows)
