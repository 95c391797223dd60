"""A part of the model with its first derivatives, at many points at once.

A point is (t, y, u, p, …), where all but p have one leading axis. A further axis for several
tangents or cotangents comes before that one.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.derivative import derivatives, pull_back, push_forward
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.sparsity import colours, pattern
from odearena.model.vectorised import Vectorised, vectorised

Point = Sequence[Any]

_AT_ONCE = 2_000_000  # numbers, in all the nodes of one evaluation


class Linearised:
    """Each function is generated when it is first asked for."""

    def __init__(
        self,
        model: Model,
        roots: Sequence[int],
        signature: str = "t, y, u, p",
        graph: Graph | None = None,  # one that extends the model's
    ) -> None:
        self.graph, self.signature = graph or Graph(model.nodes), signature
        self._lengths = {"y": len(model.states), "p": len(model.parameters)}
        for name, length in self._lengths.items():  # generated code goes by the declared lengths
            self.graph.variable(f"d{name}", 0, (length,))
        self.has_arrays = self.graph.has_arrays(roots)
        self.roots = [self.graph.concatenate(roots)] if self.has_arrays else list(roots)
        self.size = sum(self.graph.nodes[root].size for root in self.roots)
        nodes = [self.graph.nodes[node] for node in self.graph.needed(self.roots)]
        # The numbers that one point takes. Constant arrays and p are there once for all.
        self.width = 1 + sum(node.size for node in nodes if node.op not in ("array", "p"))
        self._generated: dict[str, Any] = {}

    @cached_property
    def values(self) -> Vectorised:
        return vectorised(self.graph, self.roots, self.signature)

    @cached_property
    def roots_with_tangent(self) -> list[int]:
        return [*self.roots, *self._tangents("y", "p")]

    @cached_property
    def with_tangent(self) -> Vectorised:
        """Of a point, dy and dp: the values, and then their change."""
        return self._with_dy_and_dp(self.roots_with_tangent)

    @cached_property
    def rounding(self) -> Vectorised:
        """A running error bound on `with_tangent`, in units of the machine's epsilon."""
        graph = self.graph

        def error(leaf: int) -> int | None:
            return graph.apply("abs", leaf) if graph.nodes[leaf].op in ("t", "y", "dy") else None

        bounds = push_forward(graph, self.roots_with_tangent, error, rounding=True)
        return self._with_dy_and_dp(bounds)

    @cached_property
    def uncertainty(self) -> Vectorised:
        """Of a point and the error of y: that of the values. Both are in units of epsilon."""
        graph = self.graph

        def error(leaf: int) -> int | None:
            is_time = graph.nodes[leaf].op == "t"
            return graph.apply("abs", leaf) if is_time else self._tangent(leaf)

        errors = push_forward(graph, self.roots, error, rounding=True)
        return vectorised(graph, errors, f"{self.signature}, dy")

    @cached_property
    def along_time(self) -> Vectorised:
        """Of a point and dy/dt: the total derivative by t."""
        graph = self.graph

        def tangent(leaf: int) -> int | None:
            return graph.constant(1) if graph.nodes[leaf].op == "t" else self._tangent(leaf)

        return vectorised(graph, push_forward(graph, self.roots, tangent), f"{self.signature}, dy")

    def push(self, variable: str, at: Point, tangents: Array) -> Array:
        """The change of the values with "y" or "p". The tangents of p are alike at all points."""
        if (key := f"d{variable}") not in self._generated:
            signature = f"{self.signature}, {key}"
            self._generated[key] = vectorised(self.graph, self._tangents(variable), signature)
        function = self._generated[key]
        if variable == "p":
            return np.concatenate(self._in_parts(function, at, tangents[:, None]), axis=1)
        return np.concatenate(self._in_parts(function, at, tangents), axis=1)

    def pull(self, variable: str, at: Point, cotangents: Array) -> Array:
        """The transpose of `push`. For p, it is summed over the points."""
        if variable not in self._generated:
            self._generated[variable] = self._pulling(variable)
        function, positions = self._generated[variable]
        if variable == "p":
            parts = self._in_parts(lambda *a: function(*a).sum(1), at, cotangents, len(positions))
            found = sum(parts)
        else:
            found = np.concatenate(self._in_parts(function, at, cotangents), axis=1)
        whole = np.zeros((*np.shape(found)[:-1], self._lengths[variable]))
        np.add.at(whole.T, positions, np.transpose(found))
        return whole

    def total(self, at: Point, sensitivity: Array) -> Array:
        """The derivatives by each parameter, given those of y."""
        return self.push("y", at, sensitivity) + self.by_parameter(at)

    def by_parameter(self, at: Point) -> Array:
        """With y held fixed."""
        count = self._lengths["p"]
        if self.has_arrays:
            return self.push("p", at, np.eye(count))
        rows, columns, function = self._by_parameter
        slopes = np.zeros((count, len(at[0]), self.size))
        slopes[columns, :, rows] = function(*at).T
        return slopes

    @cached_property
    def by_state(self) -> tuple[Indices, Indices, Vectorised]:
        """The rows and columns of the Jacobian's entries, and a function that gives them.

        In a large model it lacks the couplings that `sparsity.pattern` leaves out.
        """
        if not self.has_arrays:
            return self._entries("y")
        graph, states = self.graph, self._lengths["y"]
        filled, dense = pattern(graph, self.roots[0], states)
        tangents = push_forward(graph, self.roots, self._tangent, fixed=dense)
        function = vectorised(graph, tangents, f"{self.signature}, dy")
        rows, columns = (each.astype(np.intp) for each in filled.nonzero())
        colour = colours(filled)
        seeds = (np.arange(colour.max() + 1)[:, None, None] == colour).astype(float)

        def entries(*at: Any) -> Array:
            found = np.concatenate(self._in_parts(function, at, seeds), axis=1)
            return np.asarray(found[colour[columns], :, rows].T)

        return rows, columns, entries

    def dense_by_state(self, at: Point) -> Array:
        rows, columns, function = self.by_state
        slopes = np.zeros((len(at[0]), self.size, self._lengths["y"]))
        slopes[:, rows, columns] = function(*at)
        return slopes

    @cached_property
    def _by_parameter(self) -> tuple[Indices, Indices, Vectorised]:
        return self._entries("p")

    def _entries(self, variable: str) -> tuple[Indices, Indices, Vectorised]:
        """One expression for each derivative that is not always zero."""
        graph = self.graph
        leaves = [node for node in graph.needed(self.roots) if graph.nodes[node].op == variable]
        found = [
            (row, graph.nodes[leaves[k]].value, node)
            for row, slopes in enumerate(derivatives(graph, self.roots, leaves))
            for k, node in slopes.items()
        ]
        rows, columns, nodes = np.array(found, dtype=np.intp).reshape(-1, 3).T
        return rows, columns, vectorised(graph, nodes.tolist(), self.signature)

    def _tangent(self, leaf: int, variables: Collection[str] = ("y",)) -> int | None:
        op, _, start, shape, _ = self.graph.nodes[leaf]
        return self.graph.variable(f"d{op}", int(start), shape) if op in variables else None

    def _tangents(self, *variables: str) -> list[int]:
        return push_forward(self.graph, self.roots, partial(self._tangent, variables=variables))

    def _with_dy_and_dp(self, roots: list[int]) -> Vectorised:
        return vectorised(self.graph, roots, f"{self.signature}, dy, dp", shared=("p", "dp"))

    def _pulling(self, variable: str) -> tuple[Vectorised, Indices]:
        graph = self.graph
        if self.has_arrays:
            root, seed = self.roots[0], graph.variable("seed", 0, (self.size,))
        else:
            seeds = (graph.variable("seed", k) for k in range(self.size))
            terms = map(partial(graph.apply, "multiply"), seeds, self.roots)
            root, seed = reduce(partial(graph.apply, "add"), terms), graph.constant(1)
        found = pull_back(graph, root, seed)
        blocks = [leaf for leaf in found if graph.nodes[leaf].op == variable]
        positions = [np.empty(0, np.intp), *(graph.nodes[b].positions.ravel() for b in blocks)]
        function = vectorised(graph, [found[b] for b in blocks], f"{self.signature}, seed")
        return function, np.concatenate(positions)

    def _in_parts(
        self, function: Callable[..., Array], at: Point, seeds: Array, extra: int = 0
    ) -> list[Array]:
        """A few points at a time, so that many tangents need little memory."""
        count = max(_AT_ONCE // (len(seeds) * (self.width + extra)), 1)
        if count >= len(at[0]):
            return [function(*at, seeds)]
        parts = (slice(start, start + count) for start in range(0, len(at[0]), count))
        return [
            function(*rows_of(at, part), seeds if seeds.shape[1] == 1 else seeds[:, part])
            for part in parts
        ]


def rows_of(at: Point, rows: Any) -> Point:
    return [each if k == 3 else each[rows] for k, each in enumerate(at)]
