"""The expression graph: a flat list of nodes, in which each refers only to earlier ones.

A node is a number or an array. The arguments of an elementwise operation are numbers or have its
shape; any other broadcasting, slicing, reshaping or transposing is a `take`.
"""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from odearena.model.arrays import Array, Indices, read_only
from odearena.model.operations import CONDITIONS, meaning

Shape = tuple[int, ...]


class Node(NamedTuple):
    """One number or array in a graph.

    Attributes:
        op: "constant", "array", or one of VARIABLES, STRUCTURAL or the table of operations.
        args: The positions of its arguments in the graph.
        value: A constant's value, or the place in its vector at which a variable starts.
        shape: Its shape, which is () for a number.
        entries: A constant array's flat entries, or the flat positions that a take picks.
    """

    op: str
    args: tuple[int, ...] = ()
    value: float = 0
    shape: Shape = ()
    entries: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        """The number of its entries."""
        return math.prod(self.shape)

    @property
    def positions(self) -> Indices:
        """Where a take's entries lie in its flattened argument, or a variable's in its vector."""
        flat = self.entries if self.op == "take" else self.value + np.arange(self.size)
        return np.array(flat, dtype=np.intp).reshape(self.shape)


# Time; the vectors of states, inputs, fitted parameters, readings and their weights; a cotangent;
# and the tangents of the states and of the parameters.
VARIABLES = ("t", "y", "u", "p", "readings", "weights", "seed", "dy", "dp")
_VECTORS = VARIABLES[1:]
# The operations that are not elementwise. `sum` is over the last axis, and `concatenate` joins
# vectors.
STRUCTURAL = ("take", "sum", "matmul", "concatenate")
# If the last two arguments of one of these are the same, so is its result.
_IDEMPOTENT = ("where", "logical_or", "logical_and")
_NO_VARIABLES: frozenset[str] = frozenset()


class Graph:
    """Builds nodes, and knows each by its position in `nodes`.

    Equal expressions share one node, and constants are folded.
    """

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        # A node never changes, so what is found out about it is kept. Without that, each step of
        # reading a model would cost as much as all the steps before it.
        self._arrays: dict[int, Any] = {}
        self._starts: dict[int, list[int]] = {}
        self._variables: dict[int, frozenset[str]] = {}
        self._finite: set[int] = set()
        self._lengths: dict[str, int] = {}
        self._measured = 0  # the number of nodes that `_lengths` has taken in
        self._counting: Indices = np.arange(0)

    @cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    def constant(self, value: float) -> int:
        """The node of a constant number."""
        return self._intern(Node("constant", value=float(value)))

    def array(self, values: ArrayLike) -> int:
        """The node of a constant of any shape."""
        numbers = np.asarray(values, dtype=float)
        if not numbers.shape:
            return self.constant(float(numbers))
        return self._with_entries("array", (), numbers)

    def variable(self, vector: str, position: int = 0, shape: Shape = ()) -> int:
        """The node of the entries of one of VARIABLES from that position on, in that shape."""
        return self._intern(Node(vector, (), position, shape))

    def shape(self, node: int) -> Shape:
        """The node's shape, which is () for a number."""
        return self.nodes[node].shape

    def length(self, vector: str) -> int:
        """The length of one of VARIABLES, as far as the graph has nodes for its entries."""
        for node in self.nodes[self._measured :]:
            if node.op in VARIABLES:
                end = int(node.value) + node.size
                self._lengths[node.op] = max(end, self._lengths.get(node.op, 0))
        self._measured = len(self.nodes)
        return self._lengths.get(vector, 0)

    def value(self, node: int) -> float | None:
        """The node's value if it is a constant number."""
        return self.nodes[node].value if self.nodes[node].op == "constant" else None

    def values(self, node: int) -> Array | None:
        """The node's value if it is a constant of any shape."""
        if self.nodes[node].op == "array":
            values: Array = self._entries_of(node, float)
            return values
        value = self.value(node)
        return None if value is None else np.array(value)

    def positions(self, take: int) -> Indices:
        """Where a take's entries lie in its flattened argument."""
        positions: Indices = self._entries_of(take, np.intp)
        return positions

    def _entries_of(self, node: int, dtype: type) -> Any:
        if node not in self._arrays:
            entries: NDArray[Any] = np.array(self.nodes[node].entries, dtype)
            self._arrays[node] = read_only(entries.reshape(self.shape(node)))
        return self._arrays[node]

    def apply(self, op: str, *args: int) -> int:
        """The node of an elementwise operation, whose arguments broadcast as in NumPy."""
        nodes = [self.nodes[arg] for arg in args]
        # Most nodes are single numbers that vary, and building them is much of a short solve.
        constants = 0
        for node in nodes:
            if node.shape:
                break
            constants += node.op == "constant"
        else:
            if constants < len(nodes):
                may_simplify = constants or op in _IDEMPOTENT
                simpler = self._simplified(op, args) if may_simplify else None
                return self._intern(Node(op, args)) if simpler is None else simpler
        shapes = {node.shape for node in nodes} - {()}
        shape = np.broadcast_shapes(*shapes) if shapes else ()
        is_constant = all(node.op in ("constant", "array") for node in nodes)
        # A constant array holds numbers, which PyTorch would refuse as a condition.
        if is_constant and not (shape and op in CONDITIONS):
            with np.errstate(all="ignore"):
                return self.array(meaning(op)(*map(self.values, args)))
        simpler = self._simplified(op, args)
        if simpler is not None:
            return simpler if op in CONDITIONS else self.broadcast(simpler, shape)
        alike = tuple(self.broadcast(arg, shape) if self.shape(arg) else arg for arg in args)
        return self._intern(Node(op, alike, shape=shape))

    def _simplified(self, op: str, args: Sequence[int]) -> int | None:
        """A node that the operation comes to without any work, as in x + 0, if there is one."""
        match op, [self.value(arg) for arg in args]:
            case ("add" | "logical_or", [0, _]) | ("multiply" | "chain" | "logical_and", [1, _]):
                return args[1]
            case ("add" | "subtract" | "logical_or", [_, 0]):
                return args[0]
            case ("multiply" | "chain" | "divide" | "power" | "logical_and", [_, 1]):
                return args[0]
            case ("multiply" | "chain" | "logical_and", [0, _] | [_, 0]):
                return self.constant(0)
            case ("logical_or", [1, _] | [_, 1]):
                return self.constant(1)
            case ("where", [float(holds), _, _]):
                return args[1] if holds else args[2]
        if op in _IDEMPOTENT and args[-1] == args[-2]:
            return args[-1]
        return None

    def as_number(self, node: int) -> int:
        """The node as a number. A condition becomes 1 where it holds, and else 0."""
        if not self._is_condition(node):
            return node
        zero = self.constant(0)
        one = self.constant(1)
        return self.apply("where", node, one, zero)

    def as_condition(self, node: int) -> int:
        """The node as a condition. A number holds where it is not 0."""
        return node if self._is_condition(node) else self.apply("not_equal", node, self.constant(0))

    def _is_condition(self, node: int) -> bool:
        op, args, *_ = self.nodes[node]
        if op == "take":
            op = self.nodes[args[0]].op
        return op in CONDITIONS

    def places(self, node: int) -> Indices:
        """The flat positions of the node's entries, in its shape. Rearrange them for `take`."""
        size = self.nodes[node].size
        if size > len(self._counting):
            self._counting = read_only(np.arange(size))
        return self._counting[:size].reshape(self.shape(node))

    def take(self, node: int, positions: ArrayLike) -> int:
        """The entries of the flattened node at those positions, in the shape of `positions`."""
        source = self.nodes[node]
        picked = np.asarray(positions, dtype=np.intp)
        in_a_row = picked.size == 1 or bool((np.diff(picked.ravel()) == 1).all())
        if in_a_row and picked.shape == source.shape:
            return node
        values = self.values(node)
        if values is not None:
            return self.array(values.ravel()[picked])
        if source.op == "take":
            return self.take(source.args[0], self.positions(node).ravel()[picked])
        if source.op in _VECTORS and in_a_row:
            return self.variable(source.op, int(source.value) + int(picked.flat[0]), picked.shape)
        if source.op == "concatenate":
            # If all positions lie in one of its parts, the others need not be computed.
            starts = self._starts_of_parts(node)
            part = bisect_right(starts, int(picked.min())) - 1
            if part >= 0 and picked.max() < starts[part + 1]:
                return self.take(source.args[part], picked - starts[part])
        return self._with_entries("take", (node,), picked)

    def _starts_of_parts(self, concatenation: int) -> list[int]:
        """Where in a concatenation each part starts, and then where the last one ends."""
        if concatenation not in self._starts:
            sizes = (self.nodes[part].size for part in self.nodes[concatenation].args)
            self._starts[concatenation] = [0, *accumulate(sizes)]
        return self._starts[concatenation]

    def reshape(self, node: int, shape: Shape) -> int:
        """The same entries in another shape, in which one length may be −1."""
        return self.take(node, self.places(node).reshape(shape))

    def broadcast(self, node: int, shape: Shape) -> int:
        """The node repeated to that shape, as NumPy would broadcast it."""
        if self.shape(node) == shape:
            return node
        return self.take(node, np.broadcast_to(self.places(node), shape))

    def entries(self, node: int) -> list[int]:
        """A node for each number in the node, in NumPy's order."""
        return [self.take(node, k) for k in range(self.nodes[node].size)]

    def sum(self, node: int) -> int:
        """The sum over the node's last axis."""
        *shape, terms = self.shape(node)
        values = self.values(node)
        if values is not None:
            return self.array(values.sum(axis=-1))
        if terms == 1:
            return self.reshape(node, tuple(shape))
        return self._intern(Node("sum", (node,), shape=tuple(shape)))

    def matmul(self, a: int, b: int) -> int:
        """The product a @ b of vectors or matrices whose inner sizes agree."""
        left = self.values(a)
        right = self.values(b)
        if left is not None and right is not None:
            return self.array(left @ right)
        return self._intern(Node("matmul", (a, b), shape=self.shape(a)[:-1] + self.shape(b)[1:]))

    def concatenate(self, nodes: Iterable[int]) -> int:
        """One vector of all the nodes' entries. Neighbours from one array are taken at once."""
        runs: list[tuple[int, list[int]]] = []  # each with its source, and the positions in that
        lengths = {vector: self.length(vector) for vector in _VECTORS}
        for position in nodes:
            node = self.nodes[position]
            source = position
            if node.op == "take":
                source = node.args[0]
            elif node.op in lengths:
                source = self.variable(node.op, 0, (lengths[node.op],))
            places = self.places(position) if source == position else node.positions
            picked = places.ravel().tolist()
            if runs and runs[-1][0] == source:
                runs[-1][1].extend(picked)
            else:
                runs.append((source, picked))
        parts = tuple(self.take(source, picked) for source, picked in runs)
        if all(self.nodes[part].op == "array" for part in parts):
            return self.array([entry for part in parts for entry in self.nodes[part].entries])
        size = sum(self.nodes[part].size for part in parts)
        return parts[0] if len(parts) == 1 else self._intern(Node("concatenate", parts, 0, (size,)))

    def parts(self, numbers: Sequence[int]) -> list[int]:
        """Nodes whose entries in turn are these numbers, with neighbours from one array joined."""
        if not self.has_arrays(numbers):
            return list(numbers)
        whole = self.concatenate(numbers)
        return list(self.nodes[whole].args) if self.nodes[whole].op == "concatenate" else [whole]

    def has_arrays(self, roots: Iterable[int]) -> bool:
        """Whether any root is an array, or is computed from one."""
        return any(self.shape(node) for node in self.needed(roots))

    def needed(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The roots and all that they are computed from, in an order fit for evaluation.

        The nodes in `known` are left out, and so is what serves only them.
        """
        seen = {root for root in roots if root not in known}
        waiting = list(seen)
        while waiting:
            for arg in self.nodes[waiting.pop()].args:
                if arg not in seen and arg not in known:
                    seen.add(arg)
                    waiting.append(arg)
        return sorted(seen)

    def depends_on(self, roots: Iterable[int]) -> set[str]:
        """Which of VARIABLES the roots use."""
        roots = list(roots)
        for node in self.needed(roots, self._variables):
            op, args, *_ = self.nodes[node]
            used = frozenset([op]) if op in VARIABLES else _NO_VARIABLES
            for arg in args:
                of_arg = self._variables[arg]
                used = of_arg if used <= of_arg else used | of_arg  # sharing a set saves memory
            self._variables[node] = used
        return {name for root in roots for name in self._variables[root]}

    def not_finite(self, root: int) -> float | None:
        """An infinite or undefined constant that the root is computed from, if there is one."""
        for node in self.needed([root], self._finite):
            if not math.isfinite(self.nodes[node].value):
                return self.nodes[node].value
            if self.nodes[node].op == "array":
                values = self._entries_of(node, float)
                offending = values[~np.isfinite(values)]
                if offending.size:
                    return float(offending[0])
            self._finite.add(node)
        return None

    def fingerprints(self, roots: Sequence[int]) -> list[str]:
        """Hashes of the roots' expressions, which do not depend on how the nodes are numbered."""
        hashes: dict[int, str] = {}
        for node in self.needed(roots):
            op, args, value, shape, entries = self.nodes[node]
            text = f"{op} {float(value)!r} {' '.join(hashes[arg] for arg in args)}"
            if shape or entries:
                text += f" {shape} {entries}"
            hashes[node] = hashlib.sha256(text.encode()).hexdigest()
        return [hashes[root] for root in roots]

    def rewrite(
        self, roots: Sequence[int], rule: Callable[[int, list[int]], int | None]
    ) -> list[int]:
        """Rebuilds the roots from the leaves up, and gives their new nodes.

        `rule(node, rebuilt arguments)` gives a node's replacement, or None to keep its operation.
        """
        rebuilt: dict[int, int] = {}
        for node in self.needed(roots):
            new_args = [rebuilt[arg] for arg in self.nodes[node].args]
            replacement = rule(node, new_args)
            rebuilt[node] = self._with_args(node, new_args) if replacement is None else replacement
        return [rebuilt[root] for root in roots]

    def copied(
        self, other: "Graph", roots: Sequence[int], leaf: Callable[[int], int | None]
    ) -> list[int]:
        """Copies another graph's roots into this one, and gives their nodes here.

        `leaf(node)` gives the replacement of a node without arguments, or None to copy it too.
        """
        rebuilt: dict[int, int] = {}
        for node in other.needed(roots):
            old = other.nodes[node]
            if old.args:
                rebuilt[node] = self.like(old, [rebuilt[arg] for arg in old.args])
            else:
                replacement = leaf(node)
                rebuilt[node] = self._intern(old) if replacement is None else replacement
        return [rebuilt[root] for root in roots]

    def _with_args(self, node: int, args: Sequence[int]) -> int:
        old = self.nodes[node]
        return node if tuple(args) == old.args else self.like(old, args)

    def like(self, old: Node, args: Sequence[int]) -> int:
        """The old node's operation on other arguments. The old node may be another graph's."""
        match old.op:
            case _ if not old.args:
                return self._intern(old)
            case "take":
                return self.take(args[0], old.positions)
            case "sum":
                return self.sum(*args)
            case "matmul":
                return self.matmul(*args)
            case "concatenate":
                return self.concatenate(args)
        return self.apply(old.op, *args)

    def _with_entries(self, op: str, args: tuple[int, ...], entries: NDArray[Any]) -> int:
        return self._intern(Node(op, args, 0, entries.shape, tuple(entries.ravel().tolist())))

    def _intern(self, node: Node) -> int:
        """The node's position. It is added unless the graph has it already."""
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        return position
