"""Symbolic first derivatives, so that the reference owes nothing to any library's autodiff."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce

import numpy as np

from odearena.model.graph import VARIABLES, Graph
from odearena.model.operations import CONDITIONS

_EXACT = ("take", "concatenate", "where", "negative", "abs", "minimum", "maximum")


def derivatives(graph: Graph, roots: Sequence[int], leaves: Sequence[int]) -> list[dict[int, int]]:
    """For each root, {k: ∂root/∂leaves[k]}. Derivatives that are always zero are left out."""
    if graph.has_arrays(roots):
        return [_in_reverse(graph, root, leaves) for root in roots]
    zero = graph.constant(0)
    found = {leaf: {column: graph.constant(1)} for column, leaf in enumerate(leaves)}
    for node in graph.needed(roots):
        op, args, *_ = graph.nodes[node]
        inner = [found.get(arg, {}) for arg in args]
        if not any(inner):
            continue
        total: dict[int, int] = {}
        if op == "where":
            for column in sorted(inner[1] | inner[2]):
                branches = (inner[1].get(column, zero), inner[2].get(column, zero))
                total[column] = graph.apply("where", args[0], *branches)
        else:
            for slope, tangents in zip(_slopes(graph, node), inner, strict=True):
                for column, tangent in tangents.items():
                    term = graph.apply("chain", slope, tangent)
                    total[column] = graph.apply("add", total.get(column, zero), term)
        found[node] = {column: entry for column, entry in total.items() if entry != zero}
    return [found.get(root, {}) for root in roots]


def _in_reverse(graph: Graph, root: int, leaves: Sequence[int]) -> dict[int, int]:
    columns = {(graph.nodes[leaf].op, graph.nodes[leaf].value): k for k, leaf in enumerate(leaves)}
    found: dict[int, int] = {}
    for variable, cotangent in pull_back(graph, root, graph.constant(1)).items():
        block = graph.nodes[variable]
        for k in range(block.size):
            if (column := columns.get((block.op, block.value + k))) is not None:
                earlier = found.get(column, graph.constant(0))
                found[column] = graph.apply("add", earlier, graph.take(cotangent, k))
    return found


def push_forward(
    graph: Graph,
    roots: Sequence[int],
    tangent: Callable[[int], int | None],
    *,
    rounding: bool = False,
    fixed: Collection[int] = (),  # nodes that count as constants
) -> list[int]:
    """Forward mode: each root's tangent, given each variable's, which is None for a fixed one.

    With `rounding` it is a running error bound, in units of the machine's epsilon: no terms
    cancel, and each operation adds the size of its result.
    """
    found: dict[int, int] = {}

    def size(node: int) -> int:
        return graph.apply("abs", node) if rounding else node

    def of(node: int) -> int:
        return found[node] if node in found else graph.array(np.zeros(graph.shape(node)))

    for node in graph.needed(roots):
        op, args, *_ = graph.nodes[node]
        if op in VARIABLES and (given := tangent(node)) is not None:
            found[node] = given
        if op in (*CONDITIONS, "sign") or found.keys().isdisjoint(args) or node in fixed:
            continue
        match op:
            case "take":
                terms = [graph.take(of(args[0]), graph.nodes[node].positions)]
            case "sum":
                terms = [graph.sum(of(args[0]))]
            case "concatenate":
                terms = [graph.concatenate(map(of, args))]
            case "where":
                terms = [graph.apply(op, args[0], *map(of, args[1:]))]
            case "matmul":
                a, b = args
                terms = [graph.matmul(found[a], size(b))] if a in found else []
                terms += [graph.matmul(size(a), found[b])] if b in found else []
            case _:
                terms = [
                    graph.apply(
                        "multiply" if graph.value(slope) else "chain", size(slope), found[arg]
                    )
                    for arg, slope in zip(args, _slopes(graph, node), strict=True)
                    if arg in found
                ]
        terms += [size(node)] if rounding and op not in _EXACT else []
        found[node] = graph.broadcast(reduce(partial(graph.apply, "add"), terms), graph.shape(node))
    return [*map(of, roots)]


def pull_back(graph: Graph, root: int, seed: int) -> dict[int, int]:
    """Reverse mode: {variable: ∂(seed · root)/∂variable}, at about the cost of the root itself."""
    needed = graph.needed([root])
    moving: set[int] = set()
    for node in needed:
        op, args, *_ = graph.nodes[node]
        if op in VARIABLES[:4] or (moving.intersection(args) and op not in (*CONDITIONS, "sign")):
            moving.add(node)
    found = {root: seed} if root in moving else {}
    for node in reversed(needed):
        if node in found and (args := graph.nodes[node].args):
            for arg, share in zip(args, _shares(graph, node, found[node]), strict=True):
                if arg in moving:
                    found[arg] = graph.apply("add", found.get(arg, graph.constant(0)), share)
    return {node: found[node] for node in sorted(found) if graph.nodes[node].op in VARIABLES}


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
            inner = graph.shape(args[1])[0]
            a, b = (
                graph.places(args[0]).reshape(-1, inner),
                graph.places(args[1]).reshape(inner, -1),
            )
            g = graph.reshape(cotangent, (len(a), b.shape[1]))
            products = (
                graph.matmul(g, graph.take(args[1], b.T)),
                graph.matmul(graph.take(args[0], a.T), g),
            )
            return [graph.reshape(x, graph.shape(y)) for x, y in zip(products, args, strict=True)]
        case "where":
            zero = graph.constant(0)
            taken = ((cotangent, zero), (zero, cotangent))
            shares = [zero, *(graph.apply("where", args[0], *sides) for sides in taken)]
        case _:
            shares = [graph.apply("chain", slope, cotangent) for slope in _slopes(graph, node)]
    return [
        share if graph.shape(arg) else graph.sum(graph.reshape(share, (-1,)))
        for arg, share in zip(args, shares, strict=True)
    ]


def cut_apart(graph: Graph, concatenation: int, cotangent: int) -> list[int]:
    """Each of the concatenation's arguments gets its own stretch."""
    ends = np.cumsum([graph.nodes[arg].size for arg in graph.nodes[concatenation].args])
    return [graph.take(cotangent, at) for at in np.split(np.arange(ends[-1]), ends[:-1])]


def put_back(graph: Graph, take: int, cotangent: int) -> int:
    """Each entry of the take's argument gets the sum over the places that it went to."""
    source, went = graph.nodes[graph.nodes[take].args[0]], graph.nodes[take].positions.ravel()
    order, counts = np.argsort(went, kind="stable"), np.bincount(went, minlength=source.size)
    table = np.full((source.size, counts.max()), len(went))  # past the end, where a zero is added
    table[went[order], np.arange(len(went)) - (counts.cumsum() - counts)[went[order]]] = order
    padded = graph.concatenate([cotangent, graph.constant(0)])
    return graph.sum(graph.take(padded, table.reshape(*source.shape, -1)))


def _slopes(graph: Graph, node: int) -> list[int]:
    """∂node/∂argument, for each of its arguments."""
    op, args, *_ = graph.nodes[node]
    a, b = args[0], args[-1]
    f, number = graph.apply, graph.constant
    one, half = number(1), number(0.5)

    def square(x: int) -> int:
        return f("multiply", x, x)

    match op:
        case "add":
            return [one, one]
        case "subtract":
            return [one, number(-1)]
        case "negative":
            return [number(-1)]
        case "multiply" | "chain":
            return [b, a]
        case "divide":
            return [f("divide", one, b), f("negative", f("divide", node, b))]
        case "power":
            lower = f("power", a, f("subtract", b, one))
            return [f("chain", b, lower), f("chain", node, f("log", a))]
        case "sin":
            return [f("cos", a)]
        case "cos":
            return [f("negative", f("sin", a))]
        case "tan":
            return [f("add", one, square(node))]
        case "asin" | "acos":
            root = f("sqrt", f("subtract", one, square(a)))
            return [f("divide", number(1 if op == "asin" else -1), root)]
        case "atan":
            return [f("divide", one, f("add", one, square(a)))]
        case "atan2":
            radius2 = f("add", square(a), square(b))
            return [f("divide", b, radius2), f("negative", f("divide", a, radius2))]
        case "sinh":
            return [f("cosh", a)]
        case "cosh":
            return [f("sinh", a)]
        case "tanh":
            return [f("subtract", one, square(node))]
        case "erf":
            return [
                f("multiply", number(2 / math.sqrt(math.pi)), f("exp", f("negative", square(a))))
            ]
        case "expit":
            return [f("multiply", node, f("expit", f("negative", a)))]
        case "softplus":
            return [f("expit", a)]
        case "exp":
            return [node]
        case "log":
            return [f("divide", one, a)]
        case "log10":
            return [f("divide", number(1 / math.log(10)), a)]
        case "sqrt":
            return [f("divide", half, node)]
        case "abs":
            return [f("sign", a)]
        case "maximum" | "minimum":  # a tie is shared evenly, as a central difference has it
            lead = f("multiply", half, f("sign", f("subtract", a, b)))
            shares = [f("add", half, lead), f("subtract", half, lead)]
            return shares if op == "maximum" else shares[::-1]
    return [number(0)] * len(args)  # sign, comparisons and logic are piecewise constant
