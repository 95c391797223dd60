"""Our own derivatives, so that the reference owes nothing to any library's autodiff."""

from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce

import numpy as np

from odearena.model.graph import VARIABLES, Graph
from odearena.model.operations import OPERATIONS, PIECEWISE_CONSTANT, names_where
from odearena.model.terms import Term, node_in

# The operations that add no rounding error.
_EXACT = ("take", "concatenate", *names_where(lambda operation: operation.is_exact))
# The variables that `pull_back` differentiates by.
_INDEPENDENT = ("t", "y", "u", "p")


def derivatives(graph: Graph, roots: Sequence[int], leaves: Sequence[int]) -> list[dict[int, int]]:
    """The sparse Jacobian of some numbers by some single variables.

    Returns:
        For each root, {k: the node of ∂root/∂leaves[k]}. A derivative that is always zero is left
        out.
    """
    if graph.has_arrays(roots):
        return [_gradient_in_reverse(graph, root, leaves) for root in roots]
    zero = graph.constant(0)
    gradients = {leaf: {column: graph.constant(1)} for column, leaf in enumerate(leaves)}
    for node in graph.needed(roots):
        op, args, *_ = graph.nodes[node]
        of_args = [gradients.get(arg, {}) for arg in args]
        if not any(of_args):
            continue
        gradient: dict[int, int] = {}
        if op == "where":
            _, if_true, if_false = of_args
            for column in sorted(if_true | if_false):
                branches = (if_true.get(column, zero), if_false.get(column, zero))
                gradient[column] = graph.apply("where", args[0], *branches)
        else:
            for slope, of_arg in zip(slopes(graph, node), of_args, strict=True):
                for column, tangent in of_arg.items():
                    term = graph.apply("chain", slope, tangent)
                    gradient[column] = graph.apply("add", gradient.get(column, zero), term)
        gradients[node] = {column: entry for column, entry in gradient.items() if entry != zero}
    return [gradients.get(root, {}) for root in roots]


def _gradient_in_reverse(graph: Graph, root: int, leaves: Sequence[int]) -> dict[int, int]:
    """One row of `derivatives`, for a graph whose variables may be arrays."""
    columns = {(graph.nodes[leaf].op, graph.nodes[leaf].value): k for k, leaf in enumerate(leaves)}
    gradient: dict[int, int] = {}
    for variable, cotangent in pull_back(graph, root, graph.constant(1)).items():
        block = graph.nodes[variable]
        for k in range(block.size):
            column = columns.get((block.op, block.value + k))
            if column is not None:
                earlier = gradient.get(column, graph.constant(0))
                gradient[column] = graph.apply("add", earlier, graph.take(cotangent, k))
    return gradient


def slopes(graph: Graph, node: int) -> list[int]:
    """The derivative of an elementwise node by each of its arguments."""
    op, args, *_ = graph.nodes[node]
    rule = OPERATIONS[op].slopes
    if rule is None:
        return [graph.constant(0) for _ in args]
    terms = [Term(graph, arg) for arg in args]
    return [node_in(graph, slope) for slope in rule(Term(graph, node), *terms)]


def push_forward(
    graph: Graph,
    roots: Sequence[int],
    tangent: Callable[[int], int | None],
    *,
    rounding: bool = False,
    fixed: Collection[int] = (),
) -> list[int]:
    """Differentiates in forward mode, and gives the node of each root's tangent.

    Args:
        graph: The graph that has the roots, and that gains the tangents.
        roots: The nodes to differentiate.
        tangent: Gives the tangent of a variable's node, or None if that variable is held fixed.
        rounding: Whether to give a running error bound instead, in units of the machine's epsilon.
            Then no terms cancel, and each operation adds the size of its result.
        fixed: Further nodes that count as constants.
    """
    tangents: dict[int, int] = {}

    def magnitude(node: int) -> int:
        if not rounding:
            return node
        value = graph.value(node)
        return graph.apply("abs", node) if value is None else graph.constant(abs(value))

    def tangent_of(node: int) -> int:
        return tangents[node] if node in tangents else graph.array(np.zeros(graph.shape(node)))

    def terms_of(node: int) -> list[int]:
        op, args, *_ = graph.nodes[node]
        match op:
            case "take":
                return [graph.take(tangent_of(args[0]), graph.nodes[node].positions)]
            case "sum":
                return [graph.sum(tangent_of(args[0]))]
            case "concatenate":
                return [graph.concatenate(map(tangent_of, args))]
            case "where":
                return [graph.apply(op, args[0], tangent_of(args[1]), tangent_of(args[2]))]
        terms = []
        if op == "matmul":
            a, b = args
            if a in tangents:
                terms.append(graph.matmul(tangents[a], magnitude(b)))
            if b in tangents:
                terms.append(graph.matmul(magnitude(a), tangents[b]))
            return terms
        for arg, slope in zip(args, slopes(graph, node), strict=True):
            if arg in tangents:
                # A constant slope that is not 0 needs none of the chain rule's care for 0 × ∞.
                product = "multiply" if graph.value(slope) else "chain"
                terms.append(graph.apply(product, magnitude(slope), tangents[arg]))
        return terms

    for node in graph.needed(roots):
        op, args, *_ = graph.nodes[node]
        if op in VARIABLES:
            given = tangent(node)
            if given is not None:
                tangents[node] = given
        if op in PIECEWISE_CONSTANT or tangents.keys().isdisjoint(args) or node in fixed:
            continue
        terms = terms_of(node)
        if rounding and op not in _EXACT:
            terms.append(magnitude(node))
        total = reduce(partial(graph.apply, "add"), terms)
        tangents[node] = graph.broadcast(total, graph.shape(node))
    return [tangent_of(root) for root in roots]


def pull_back(graph: Graph, root: int, seed: int) -> dict[int, int]:
    """Differentiates in reverse mode, which costs about as much as the root itself.

    Returns:
        For each node of t, y, u or p that the root uses, the node of ∂(seed · root)/∂variable.
    """
    needed = graph.needed([root])
    varying: set[int] = set()
    for node in needed:
        op, args, *_ = graph.nodes[node]
        if op in _INDEPENDENT or (varying.intersection(args) and op not in PIECEWISE_CONSTANT):
            varying.add(node)
    cotangents = {root: seed} if root in varying else {}
    for node in reversed(needed):
        args = graph.nodes[node].args
        if node not in cotangents or not args:
            continue
        for arg, share in zip(args, _shares(graph, node, cotangents[node]), strict=True):
            if arg in varying:
                earlier = cotangents.get(arg, graph.constant(0))
                cotangents[arg] = graph.apply("add", earlier, share)
    variables = [node for node in sorted(cotangents) if graph.nodes[node].op in VARIABLES]
    return {variable: cotangents[variable] for variable in variables}


def _shares(graph: Graph, node: int, cotangent: int) -> list[int]:
    """What each argument gets of the node's cotangent."""
    op, args, *_ = graph.nodes[node]
    match op:
        case "take":
            return [put_back(graph, node, cotangent)]
        case "sum":
            spread = np.broadcast_to(graph.places(cotangent)[..., None], graph.shape(args[0]))
            return [graph.take(cotangent, spread)]
        case "concatenate":
            return cut_apart(graph, node, cotangent)
        case "matmul":
            return _shares_of_factors(graph, args[0], args[1], cotangent)
        case "where":
            zero = graph.constant(0)
            if_true = graph.apply("where", args[0], cotangent, zero)
            if_false = graph.apply("where", args[0], zero, cotangent)
            shares = [zero, if_true, if_false]
        case _:
            shares = [graph.apply("chain", slope, cotangent) for slope in slopes(graph, node)]
    # A single number that was broadcast gets the sum over all entries.
    return [
        share if graph.shape(arg) else graph.sum(graph.reshape(share, (-1,)))
        for arg, share in zip(args, shares, strict=True)
    ]


def _shares_of_factors(graph: Graph, a: int, b: int, cotangent: int) -> list[int]:
    """If AB has the cotangent G, then A gets GBᵀ and B gets AᵀG. A vector counts as a matrix."""
    inner = graph.shape(b)[0]
    places_of_a = graph.places(a).reshape(-1, inner)
    places_of_b = graph.places(b).reshape(inner, -1)
    matrix = graph.reshape(cotangent, (len(places_of_a), places_of_b.shape[1]))
    share_of_a = graph.matmul(matrix, graph.take(b, places_of_b.T))
    share_of_b = graph.matmul(graph.take(a, places_of_a.T), matrix)
    return [graph.reshape(share_of_a, graph.shape(a)), graph.reshape(share_of_b, graph.shape(b))]


def cut_apart(graph: Graph, concatenation: int, cotangent: int) -> list[int]:
    """Gives each argument of a concatenation its own stretch of the cotangent."""
    ends = np.cumsum([graph.nodes[arg].size for arg in graph.nodes[concatenation].args])
    stretches = np.split(np.arange(ends[-1]), ends[:-1])
    return [graph.take(cotangent, stretch) for stretch in stretches]


def put_back(graph: Graph, take: int, cotangent: int) -> int:
    """Gives each entry of a take's argument the sum of the cotangent over the places it went to.

    The graph has no scatter. So a table lists those places for each entry, and its rows are
    gathered and summed.
    """
    source = graph.nodes[graph.nodes[take].args[0]]
    origins = graph.nodes[take].positions.ravel()  # for each place, the entry that went there
    order = np.argsort(origins, kind="stable")
    counts = np.bincount(origins, minlength=source.size)
    rows = origins[order]
    row_starts = counts.cumsum() - counts
    # A row that is not full points past the end of the cotangent, where a zero is added.
    table = np.full((source.size, counts.max()), len(origins))
    table[rows, np.arange(len(origins)) - row_starts[rows]] = order
    padded = graph.concatenate([cotangent, graph.constant(0)])
    return graph.sum(graph.take(padded, table.reshape(*source.shape, -1)))
