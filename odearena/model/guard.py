"""Keeps the branch that a `where` does not take from spoiling a reverse-mode gradient.

In where(y > 0, sqrt(y), 0), JAX and PyTorch send a zero back through sqrt(y) even when y < 0, and
0 × NaN is NaN. The cure is a second `where`, which hands sqrt a harmless number there. A root of a
clipped value, as in sqrt(max(y, 0)), meets 0 × ∞ instead, and is first given such a branch.
"""

from collections.abc import Sequence

from odearena.model.derivative import cut_apart, put_back
from odearena.model.graph import STRUCTURAL, Graph

_HARMLESS = 0.5  # inside the domain of every operation below
_RISKY_ARGUMENTS = {
    "divide": (1,),
    "power": (0, 1),
    "atan2": (1,),
    **dict.fromkeys(("sqrt", "log", "log10", "asin", "acos", "exp", "sinh", "cosh"), (0,)),
}
_CLIPS = ("maximum", "minimum", "where", "abs")


def guard_branches(graph: Graph, roots: Sequence[int]) -> list[int]:
    roots = _branch_at_clipped_zeros(graph, roots)
    in_use = _conditions_of_use(graph, roots)

    def guard(node: int, args: list[int]) -> int | None:
        op = graph.nodes[node].op
        if op == "where":
            return graph.apply(op, graph.nodes[node].args[0], *args[1:])
        if op not in _RISKY_ARGUMENTS or node not in in_use:
            return None
        for position in _RISKY_ARGUMENTS[op]:
            if graph.value(args[position]) is None:
                harmless = graph.constant(_HARMLESS)
                args[position] = graph.apply("where", in_use[node], args[position], harmless)
        return graph.apply(op, *args)

    return graph.rewrite(roots, guard)


def _branch_at_clipped_zeros(graph: Graph, roots: Sequence[int]) -> list[int]:
    """√x becomes where(x == 0, 0, √x) if x is clipped, and so does any power between 0 and 1."""
    clipped: set[int] = set()

    def branch(node: int, args: list[int]) -> int | None:
        op, old_args, *_ = graph.nodes[node]
        if op in _CLIPS or clipped.intersection(old_args):
            clipped.add(node)
        if op not in ("sqrt", "power") or old_args[0] not in clipped:
            return None
        f, zero, one = graph.apply, graph.constant(0), graph.constant(1)
        exponent = args[1] if op == "power" else graph.constant(0.5)
        steep = f("logical_and", f("less", zero, exponent), f("less", exponent, one))
        return f("where", f("logical_and", steep, f("equal", args[0], zero)), zero, f(op, *args))

    return graph.rewrite(roots, branch)


def _conditions_of_use(graph: Graph, roots: Sequence[int]) -> dict[int, int]:
    """For each node, the condition under which its value reaches a root."""
    in_use, zero = dict.fromkeys(roots, graph.constant(1)), graph.constant(0)
    for node in reversed(graph.needed(roots)):
        if node not in in_use:  # it serves only conditions, and they pass no gradient
            continue
        op, args, *_ = graph.nodes[node]
        uses = [(arg, in_use[node]) for arg in args]
        if op == "where":
            sides = (args[0], graph.apply("logical_not", args[0]))
            uses = [
                (branch, graph.apply("logical_and", in_use[node], side))
                for branch, side in zip(args[1:], sides, strict=True)
            ]
        elif graph.shape(in_use[node]):
            uses = list(zip(args, _by_entry(graph, node, in_use[node]), strict=True))
        for arg, condition in uses:
            if graph.shape(condition) and not graph.shape(arg):  # one number serves every entry
                condition = graph.apply("less", zero, graph.sum(_flat_numbers(graph, condition)))
            in_use[arg] = graph.apply("logical_or", in_use.get(arg, condition), condition)
    return in_use


def _by_entry(graph: Graph, node: int, condition: int) -> list[int]:
    """For each argument, which of its entries reach the node's where the condition holds."""
    op, args, *_ = graph.nodes[node]
    if op not in STRUCTURAL:
        return [condition] * len(args)
    numbers = _flat_numbers(graph, condition)
    if op == "take":
        counts = [put_back(graph, node, numbers)]
    elif op == "concatenate":
        counts = cut_apart(graph, node, numbers)
    else:  # a sum or a product mixes the entries
        return [graph.constant(1)] * len(args)
    return [graph.apply("less", graph.constant(0), count) for count in counts]


def _flat_numbers(graph: Graph, condition: int) -> int:
    return graph.reshape(
        graph.apply("where", condition, graph.constant(1), graph.constant(0)), (-1,)
    )
