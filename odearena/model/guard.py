"""Keeps the branch that a `where` does not take from spoiling a reverse-mode gradient.

In where(y > 0, sqrt(y), 0), JAX and PyTorch send a zero back through sqrt(y) even when y < 0, and
0 × NaN is NaN. The cure is a second `where`, which hands sqrt a harmless number there. A root of a
clipped value, as in sqrt(max(y, 0)), meets 0 × ∞ instead, and is first given such a branch.
"""

from collections.abc import Sequence

from odearena.model.derivative import cut_apart, put_back
from odearena.model.graph import STRUCTURAL, Graph
from odearena.model.operations import OPERATIONS, names_where

HARMLESS = 0.5  # inside the domain of every operation
_RISKY = names_where(lambda operation: operation.risky)
_CLIPS = names_where(lambda operation: operation.clips)


def guard_branches(graph: Graph, roots: Sequence[int]) -> list[int]:
    """Gives roots with the same values, in which no branch that is not taken makes a NaN."""
    roots = _branch_at_clipped_zeros(graph, roots)
    in_use = _conditions_of_use(graph, roots)

    def guard(node: int, args: list[int]) -> int | None:
        op = graph.nodes[node].op
        if op == "where":  # its condition passes no gradient, and stays as it was
            return graph.apply(op, graph.nodes[node].args[0], *args[1:])
        if op not in _RISKY or node not in in_use:
            return None
        for k in OPERATIONS[op].risky:
            if graph.value(args[k]) is None:
                args[k] = graph.apply("where", in_use[node], args[k], graph.constant(HARMLESS))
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
        zero = graph.constant(0)
        one = graph.constant(1)
        exponent = args[1] if op == "power" else graph.constant(0.5)
        is_positive = graph.apply("less", zero, exponent)
        is_root = graph.apply("logical_and", is_positive, graph.apply("less", exponent, one))
        is_root_of_zero = graph.apply("logical_and", is_root, graph.apply("equal", args[0], zero))
        return graph.apply("where", is_root_of_zero, zero, graph.apply(op, *args))

    return graph.rewrite(roots, branch)


def _conditions_of_use(graph: Graph, roots: Sequence[int]) -> dict[int, int]:
    """For each node, the condition under which its value reaches a root."""
    in_use = dict.fromkeys(roots, graph.constant(1))
    for node in reversed(graph.needed(roots)):
        if node not in in_use:  # it serves only conditions, and they pass no gradient
            continue
        for arg, condition in _uses_of_arguments(graph, node, in_use[node]):
            if graph.shape(condition) and not graph.shape(arg):  # one number serves every entry
                count = graph.sum(_flat_numbers(graph, condition))
                condition = graph.apply("less", graph.constant(0), count)
            in_use[arg] = graph.apply("logical_or", in_use.get(arg, condition), condition)
    return in_use


def _uses_of_arguments(graph: Graph, node: int, condition: int) -> list[tuple[int, int]]:
    """Pairs each argument with the condition of its use, given that of the node's own use."""
    op, args, *_ = graph.nodes[node]
    if op == "where":
        holds, if_true, if_false = args
        fails = graph.apply("logical_not", holds)
        return [
            (if_true, graph.apply("logical_and", condition, holds)),
            (if_false, graph.apply("logical_and", condition, fails)),
        ]
    if op not in STRUCTURAL or not graph.shape(condition):
        return [(arg, condition) for arg in args]
    # The condition differs between the node's entries, and each is traced back to its origin.
    numbers = _flat_numbers(graph, condition)
    if op == "take":
        counts = [put_back(graph, node, numbers)]
    elif op == "concatenate":
        counts = cut_apart(graph, node, numbers)
    else:  # a sum or a product mixes the entries
        return [(arg, graph.constant(1)) for arg in args]
    conditions = [graph.apply("less", graph.constant(0), count) for count in counts]
    return list(zip(args, conditions, strict=True))


def _flat_numbers(graph: Graph, condition: int) -> int:
    """A vector with 1 for each entry of the condition that holds, and 0 for the others."""
    numbers = graph.apply("where", condition, graph.constant(1), graph.constant(0))
    return graph.reshape(numbers, (-1,))
