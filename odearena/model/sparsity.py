"""Which entries of an array model's Jacobian can differ from zero, and how to get them together."""

from typing import Any

import numpy as np
from scipy import sparse

from odearena.model.arrays import Indices
from odearena.model.graph import Graph
from odearena.model.operations import CONDITIONS

WIDEST = 500  # states that one entry of a sum or a product may depend on


def pattern(graph: Graph, root: int, states: int) -> tuple[Any, set[int]]:
    """Of ∂root/∂y, as a sparse array, without what passes through the nodes that it also gives.

    Those are sums over much of a large state, such as a mean field, which would fill it up.
    """
    found: dict[int, Any] = {}
    dense: set[int] = set()

    def of(node: int) -> Any:
        return found.get(node, sparse.csr_array((graph.nodes[node].size, states)))

    for node in graph.needed([root]):
        each = graph.nodes[node]
        if each.op == "y":
            found[node] = sparse.eye_array(each.size, states, k=int(each.value), format="csr")
        if each.op in (*CONDITIONS, "sign") or found.keys().isdisjoint(each.args):
            continue
        if each.op == "take":
            found[node] = of(each.args[0])[each.positions.ravel()]
        elif each.op == "concatenate":
            found[node] = sparse.vstack([*map(of, each.args)], format="csr")
        elif each.op in ("sum", "matmul"):
            mixes = [
                (_mixing(graph, node, k), arg) for k, arg in enumerate(each.args) if arg in found
            ]
            filled: Any = sum(mix @ found[arg] for mix, arg in mixes)
            if np.diff(filled.tocsr().indptr).max() > WIDEST:
                dense.add(node)
            else:
                found[node] = filled.tocsr().sign()
        else:
            spread = np.zeros(each.size, dtype=np.intp)
            terms = (of(arg) if graph.shape(arg) else of(arg)[spread] for arg in each.args)
            filled = sum(terms)
            found[node] = filled.sign()
    return of(root), dense


def band(graph: Graph, root: int, states: int) -> tuple[int, int]:
    """How many diagonals of ∂root/∂y can differ from zero, below the main one and above it."""
    filled, dense = pattern(graph, root, states)
    rows, columns = filled.nonzero()
    offsets = np.array([1 - states, states - 1]) if dense else columns - rows.astype(int)
    return int(-offsets.min(initial=0)), int(offsets.max(initial=0))


def _mixing(graph: Graph, node: int, argument: int) -> Any:
    """Which entries of that argument each entry of the sum or the product uses."""
    op, args, *_ = graph.nodes[node]
    if op == "sum":
        terms = np.ones((1, graph.shape(args[0])[-1]))
        return sparse.kron(sparse.eye_array(graph.nodes[node].size), terms, format="csr")
    inner, other = graph.shape(args[1])[0], args[1 - argument]
    values = graph.values(other)
    filled = np.ones(graph.nodes[other].size) if values is None else (values != 0).astype(float)
    others = sparse.eye_array(graph.nodes[args[argument]].size // inner)
    if argument == 0:
        return sparse.kron(others, sparse.csr_array(filled.reshape(inner, -1).T), format="csr")
    return sparse.kron(sparse.csr_array(filled.reshape(-1, inner)), others, format="csr")


def colours(filled: Any) -> Indices:
    """Columns of one colour share no row, so one tangent gives them all (Curtis, Powell, Reid)."""
    by_column = filled.tocsc()
    rows, starts = by_column.indices.tolist(), by_column.indptr.tolist()
    used, found = [0] * filled.shape[0], []  # for each row, a bit for each colour
    for column in range(filled.shape[1]):
        own, taken = rows[starts[column] : starts[column + 1]], 0
        for row in own:
            taken |= used[row]
        free = ~taken & (taken + 1)
        for row in own:
            used[row] |= free
        found.append(free.bit_length() - 1)
    return np.array(found, dtype=np.intp)
