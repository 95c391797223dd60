"""A part of the model with its first derivatives, evaluated at many points at once.

A `Point` is the arguments (t, y, u, p, …), where all but p have one leading axis for the points.
If there are several tangents or cotangents, their axis comes before that one.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.derivative import derivatives, pull_back, push_forward
from odearena.model.graph import Graph
from odearena.model.machine_code import for_many_points
from odearena.model.model import Model
from odearena.model.sparsity import colours, pattern
from odearena.model.vectorised import Vectorised, vectorised

Point = Sequence[Any]

_NUMBERS_AT_ONCE = 2_000_000  # in all the nodes of one evaluation
_PLACE_OF_P = 3  # in a point


class SparseJacobian(NamedTuple):
    """The entries of a Jacobian that are not always zero."""

    rows: Indices
    columns: Indices
    entries: Vectorised  # takes a point, and returns their values by point and entry


class JacobianKernel(NamedTuple):
    """A function of a point, and of a seed if the model has arrays, that gives a Jacobian."""

    function: Vectorised
    seeds: Array
    picks: Indices  # of the Jacobian's entries among the results for all the seeds


class _Colouring(NamedTuple):
    """Columns of one colour share no row, so one tangent gives the entries of them all."""

    rows: Indices
    columns: Indices
    colour: Indices  # of each column
    left_out: set[int]  # nodes


class Linearised:
    """Functions that evaluate some nodes of the graph, and their derivatives by y and p.

    Each function is generated when it is first asked for.
    """

    def __init__(
        self,
        model: Model,
        roots: Sequence[int],
        signature: str = "t, y, u, p",
        graph: Graph | None = None,  # one that extends the model's
        *,
        is_busy: bool = False,  # it is called so often that machine code repays its compiling
    ) -> None:
        self._evaluator = for_many_points if is_busy else vectorised
        self.graph = graph or Graph(model.nodes)
        self.signature = signature
        self._lengths = {"y": len(model.states), "p": len(model.parameters)}
        for name, length in self._lengths.items():  # generated code goes by the declared lengths
            self.graph.variable(f"d{name}", 0, (length,))
        self.has_arrays = self.graph.has_arrays(roots)
        self.roots = [self.graph.concatenate(roots)] if self.has_arrays else list(roots)
        self.size = sum(self.graph.nodes[root].size for root in self.roots)
        nodes = [self.graph.nodes[node] for node in self.graph.needed(self.roots)]
        # Constant arrays and p are there once for all points.
        self.numbers_per_point = 1 + sum(
            node.size for node in nodes if node.op not in ("array", "p")
        )
        self._pushes: dict[str, Vectorised] = {}
        self._pulls: dict[str, tuple[Vectorised, Indices]] = {}
        self.home: tuple[object, str] | None = None  # what has it, and under which name

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets it from its own copy of the home, with its own machine code."""
        return getattr, self.home

    @cached_property
    def values(self) -> Vectorised:
        """Takes a point, and returns the values."""
        return self._evaluator(self.graph, self.roots, self.signature)

    @cached_property
    def roots_with_tangent(self) -> list[int]:
        return [*self.roots, *self._tangents("y", "p")]

    @cached_property
    def with_tangent(self) -> Vectorised:
        """Takes a point, dy and dp, and returns the values followed by their change."""
        return self._with_dy_and_dp(self.roots_with_tangent)

    @cached_property
    def rounding(self) -> Vectorised:
        """Returns a running error bound on `with_tangent`, in units of the machine's epsilon."""
        graph = self.graph

        def error(leaf: int) -> int | None:
            return graph.apply("abs", leaf) if graph.nodes[leaf].op in ("t", "y", "dy") else None

        bounds = push_forward(graph, self.roots_with_tangent, error, rounding=True)
        return self._with_dy_and_dp(bounds)

    @cached_property
    def uncertainty(self) -> Vectorised:
        """Takes a point and the error of y, and returns that of the values, in units of epsilon."""
        graph = self.graph

        def error(leaf: int) -> int | None:
            is_time = graph.nodes[leaf].op == "t"
            return graph.apply("abs", leaf) if is_time else self._tangent(leaf)

        errors = push_forward(graph, self.roots, error, rounding=True)
        return self._evaluator(graph, errors, f"{self.signature}, dy")

    @cached_property
    def along_time(self) -> Vectorised:
        """Takes a point and dy/dt, and returns the total derivative of the values by t."""
        graph = self.graph

        def tangent(leaf: int) -> int | None:
            return graph.constant(1) if graph.nodes[leaf].op == "t" else self._tangent(leaf)

        return self._evaluator(
            graph, push_forward(graph, self.roots, tangent), f"{self.signature}, dy"
        )

    def push(self, variable: str, at: Point, tangents: Array) -> Array:
        """Returns the Jacobian by "y" or "p" times each tangent, by tangent, point and value.

        A tangent of p is the same at all points, and so has no axis for them.
        """
        if variable not in self._pushes:
            signature = f"{self.signature}, d{variable}"
            self._pushes[variable] = self._evaluator(
                self.graph, self._tangents(variable), signature
            )
        if variable == "p":
            tangents = tangents[:, None]
        return np.concatenate(self._in_parts(self._pushes[variable], at, tangents), axis=1)

    def pull(self, variable: str, at: Point, cotangents: Array) -> Array:
        """Applies the transpose of `push`. For "p", the result is summed over the points."""
        if variable not in self._pulls:
            self._pulls[variable] = self._generate_pull(variable)
        function, positions = self._pulls[variable]

        def summed(*arguments: Any) -> Array:
            return np.asarray(function(*arguments).sum(1))

        if variable == "p":
            entries = sum(self._in_parts(summed, at, cotangents, len(positions)))
        else:
            entries = np.concatenate(self._in_parts(function, at, cotangents), axis=1)
        whole = np.zeros((*np.shape(entries)[:-1], self._lengths[variable]))
        np.add.at(whole.T, positions, np.transpose(entries))
        return whole

    def total(self, at: Point, sensitivity: Array) -> Array:
        """Returns the total derivatives by each parameter, given the sensitivity ∂y/∂p."""
        return self.push("y", at, sensitivity) + self.by_parameter(at)

    def by_parameter(self, at: Point, among: Indices | None = None) -> Array:
        """Returns the derivatives by p with y held fixed, by parameter, point and value.

        They may be wanted only for the parameters `among` some, which must have all that occur.
        """
        count = self._lengths["p"]
        if among is None:
            among = np.arange(count)
        if self.has_arrays and len(among):
            return self.push("p", at, (among[:, None] == np.arange(count)).astype(float))
        slopes = np.zeros((len(among), len(at[0]), self.size))
        if len(among):
            rows, columns, entries = self._by_parameter
            slopes[among.searchsorted(columns), :, rows] = entries(*at).T
        return slopes

    @cached_property
    def by_state(self) -> SparseJacobian:
        """This is the Jacobian by y.

        In a large model it lacks the couplings that `sparsity.pattern` leaves out.
        """
        if not self.has_arrays:
            return self._entry_by_entry("y")
        rows, columns, colour, _ = self._colouring
        function, seeds, _ = self.jacobian_kernel

        def entries(*at: Any) -> Array:
            by_colour = np.concatenate(self._in_parts(function, at, seeds[:, None]), axis=1)
            return np.asarray(by_colour[colour[columns], :, rows].T)

        return SparseJacobian(rows, columns, entries)

    @property
    def has_whole_jacobian(self) -> bool:
        """Whether `by_state` leaves nothing out."""
        return not (self.has_arrays and self._colouring.left_out)

    @cached_property
    def jacobian_kernel(self) -> JacobianKernel:
        """This is what the entries of `by_state` come from."""
        states = self._lengths["y"]
        if not self.has_arrays:
            rows, _, entries = self.by_state
            return JacobianKernel(entries, np.zeros((1, states)), np.arange(len(rows)))
        rows, columns, colour, left_out = self._colouring
        tangents = push_forward(self.graph, self.roots, self._tangent, fixed=left_out)
        function = self._evaluator(self.graph, tangents, f"{self.signature}, dy")
        seeds = (np.arange(colour.max() + 1)[:, None] == colour).astype(float)
        return JacobianKernel(function, seeds, colour[columns] * self.size + rows)

    @cached_property
    def _colouring(self) -> _Colouring:
        filled, left_out = pattern(self.graph, self.roots[0], self._lengths["y"])
        rows, columns = (indices.astype(np.intp) for indices in filled.nonzero())
        return _Colouring(rows, columns, colours(filled), left_out)

    def dense_by_state(self, at: Point) -> Array:
        """Returns the Jacobian by y as a full matrix for each point."""
        rows, columns, entries = self.by_state
        slopes = np.zeros((len(at[0]), self.size, self._lengths["y"]))
        slopes[:, rows, columns] = entries(*at)
        return slopes

    @cached_property
    def _by_parameter(self) -> SparseJacobian:
        return self._entry_by_entry("p")

    def _entry_by_entry(self, variable: str) -> SparseJacobian:
        """Builds one expression for each derivative that is not always zero."""
        graph = self.graph
        leaves = [node for node in graph.needed(self.roots) if graph.nodes[node].op == variable]
        entries = [
            (row, graph.nodes[leaves[k]].value, node)
            for row, slopes in enumerate(derivatives(graph, self.roots, leaves))
            for k, node in slopes.items()
        ]
        rows, columns, nodes = np.array(entries, dtype=np.intp).reshape(-1, 3).T
        return SparseJacobian(rows, columns, self._evaluator(graph, nodes.tolist(), self.signature))

    def _tangent(self, leaf: int, variables: Collection[str] = ("y",)) -> int | None:
        """Returns the part of dy or dp that belongs to a leaf, or None if the leaf is fixed."""
        node = self.graph.nodes[leaf]
        if node.op not in variables:
            return None
        return self.graph.variable(f"d{node.op}", int(node.value), node.shape)

    def _tangents(self, *variables: str) -> list[int]:
        return push_forward(self.graph, self.roots, partial(self._tangent, variables=variables))

    def _with_dy_and_dp(self, roots: list[int]) -> Vectorised:
        return self._evaluator(self.graph, roots, f"{self.signature}, dy, dp", shared=("p", "dp"))

    def _generate_pull(self, variable: str) -> tuple[Vectorised, Indices]:
        """Returns a function for the cotangents of the variable's leaves, and where those lie."""
        graph = self.graph
        if self.has_arrays:
            root = self.roots[0]
            seed = graph.variable("seed", 0, (self.size,))
        else:  # the gradient of the one number Σ seed · root
            seeds = (graph.variable("seed", k) for k in range(self.size))
            terms = map(partial(graph.apply, "multiply"), seeds, self.roots)
            root = reduce(partial(graph.apply, "add"), terms)
            seed = graph.constant(1)
        cotangents = pull_back(graph, root, seed)
        leaves = [leaf for leaf in cotangents if graph.nodes[leaf].op == variable]
        positions = [graph.nodes[leaf].positions.ravel() for leaf in leaves]
        roots = [cotangents[leaf] for leaf in leaves]
        function = self._evaluator(graph, roots, f"{self.signature}, seed")
        return function, np.concatenate([np.empty(0, np.intp), *positions])

    def _in_parts(
        self, function: Callable[..., Array], at: Point, seeds: Array, extra_per_point: int = 0
    ) -> list[Array]:
        """Calls the function on a few points at a time, so that many seeds need little memory."""
        per_point = len(seeds) * (self.numbers_per_point + extra_per_point)
        at_once = max(_NUMBERS_AT_ONCE // per_point, 1)
        points = len(at[0])
        if at_once >= points:
            return [function(*at, seeds)]
        are_shared = seeds.shape[1] == 1
        parts = (slice(start, start + at_once) for start in range(0, points, at_once))
        return [
            function(*rows_of(at, part), seeds if are_shared else seeds[:, part]) for part in parts
        ]


def rows_of(at: Point, rows: slice | Indices | list[int]) -> Point:
    """Selects some of the points. They all share p."""
    return [argument if k == _PLACE_OF_P else argument[rows] for k, argument in enumerate(at)]
