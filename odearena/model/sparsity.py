"""Which entries of an array model's Jacobian can differ from zero, and how to get them together."""

from typing import Any

import numpy as np
from scipy import sparse

from odearena.model.arrays import Indices
from odearena.model.graph import Graph
from odearena.model.operations import PIECEWISE_CONSTANT

# A sparse array of SciPy's, which has 1 where an entry can differ from zero.
Pattern = Any

WIDEST = 500  # the most states that one entry of a sum or a product may depend on


def pattern(graph: Graph, root: int, states: int) -> tuple[Pattern, set[int]]:
    """Finds which entries of ∂root/∂y can differ from zero.

    Returns:
        The pattern, and the nodes whose contribution is left out of it. Those are sums over much
        of a large state, such as a mean field, which would fill the pattern up.
    """
    patterns: dict[int, Pattern] = {}
    dense: set[int] = set()

    def pattern_of(position: int) -> Pattern:
        return patterns.get(position, sparse.csr_array((graph.nodes[position].size, states)))

    for position in graph.needed([root]):
        node = graph.nodes[position]
        if node.op == "y":
            patterns[position] = sparse.eye_array(
                node.size, states, k=int(node.value), format="csr"
            )
        if node.op in PIECEWISE_CONSTANT or patterns.keys().isdisjoint(node.args):
            continue
        if node.op == "take":
            patterns[position] = pattern_of(node.args[0])[node.positions.ravel()]
        elif node.op == "concatenate":
            patterns[position] = sparse.vstack([pattern_of(arg) for arg in node.args], format="csr")
        elif node.op in ("sum", "matmul"):
            filled: Pattern = sum(
                _mixing(graph, position, k) @ patterns[arg]
                for k, arg in enumerate(node.args)
                if arg in patterns
            )
            filled = filled.tocsr()
            if np.diff(filled.indptr).max() > WIDEST:
                dense.add(position)
            else:
                patterns[position] = filled.sign()
        else:
            # A single number among the arguments has one row, which stands for every entry.
            repeated = np.zeros(node.size, dtype=np.intp)
            filled = sum(
                pattern_of(arg) if graph.shape(arg) else pattern_of(arg)[repeated]
                for arg in node.args
            )
            patterns[position] = filled.sign()
    return pattern_of(root), dense


def band(graph: Graph, root: int, states: int) -> tuple[int, int]:
    """How many diagonals of ∂root/∂y can differ from zero, below the main one and above it."""
    filled, dense = pattern(graph, root, states)
    if dense:
        return states - 1, states - 1
    rows, columns = filled.nonzero()
    offsets = columns - rows.astype(int)
    return int(-offsets.min(initial=0)), int(offsets.max(initial=0))


def _mixing(graph: Graph, node: int, argument: int) -> Pattern:
    """Which entries of the argument with that number each entry of a sum or a product uses."""
    op, args, *_ = graph.nodes[node]
    if op == "sum":
        terms = np.ones((1, graph.shape(args[0])[-1]))
        return sparse.kron(sparse.eye_array(graph.nodes[node].size), terms, format="csr")
    inner = graph.shape(args[1])[0]
    other = args[1 - argument]
    values = graph.values(other)  # the zeros of a constant factor count
    filled = np.ones(graph.nodes[other].size) if values is None else (values != 0).astype(float)
    identity = sparse.eye_array(graph.nodes[args[argument]].size // inner)
    if argument == 0:
        return sparse.kron(identity, sparse.csr_array(filled.reshape(inner, -1).T), format="csr")
    return sparse.kron(sparse.csr_array(filled.reshape(-1, inner)), identity, format="csr")


def colours(filled: Pattern) -> Indices:
    """Gives each column a colour, so that no two columns of one colour share a row.

    One tangent then gives all the columns of a colour (Curtis, Powell and Reid).
    """
    by_column = filled.tocsc()
    row_numbers = by_column.indices.tolist()
    starts = by_column.indptr.tolist()
    used = [0] * filled.shape[0]  # for each row, a bit for each colour that is there
    chosen = []
    for column in range(filled.shape[1]):
        rows = row_numbers[starts[column] : starts[column + 1]]
        taken = 0
        for row in rows:
            taken |= used[row]
        lowest_free_bit = ~taken & (taken + 1)
        for row in rows:
            used[row] |= lowest_free_bit
        chosen.append(lowest_free_bit.bit_length() - 1)
    return np.array(chosen, dtype=np.intp)
