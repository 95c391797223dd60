"""When a node has an effect on the rate, as far as that is settled for a whole step.

A branch that is not taken has none, and neither has a term that an input switches off. Solvers
need not follow such a node, however fast it changes.
"""

from collections.abc import Collection, Sequence

from odearena.model.graph import Graph


def conditions_of_use(
    graph: Graph, roots: Sequence[int], varying: Collection[int], wanted: Collection[int]
) -> dict[int, int]:
    """Returns a condition for each `wanted` node, which holds wherever that node affects a root.

    No condition uses one of the `varying` nodes, so each holds for a whole step or not at all.
    """
    needed = graph.needed(roots)
    on_the_way = set(wanted)
    for node in needed:
        if not on_the_way.isdisjoint(graph.nodes[node].args):
            on_the_way.add(node)
    vanishes = _Vanishing(graph, varying)
    in_use = dict.fromkeys(roots, graph.constant(1))
    for node in sorted(on_the_way, reverse=True):
        for k, arg in enumerate(graph.nodes[node].args):
            if arg in on_the_way:
                condition = graph.apply("logical_and", in_use[node], vanishes.lets_through(node, k))
                in_use[arg] = graph.apply("logical_or", in_use.get(arg, condition), condition)
    return {node: in_use[node] for node in wanted}


class _Vanishing:
    """Tells when the inputs make a node vanish, together with all its derivatives."""

    def __init__(self, graph: Graph, varying: Collection[int]) -> None:
        self._graph = graph
        self._varying = varying
        self._conditions: dict[int, int] = {}

    def lets_through(self, node: int, argument: int) -> int:
        """Returns the condition under which the node's argument with that number affects it."""
        graph = self._graph
        op, args, *_ = graph.nodes[node]
        if op == "where" and argument and self._is_settled(args[0]):
            return args[0] if argument == 1 else graph.apply("logical_not", args[0])
        if op == "multiply" or (op == "divide" and argument):
            return graph.apply("logical_not", self._condition(args[1 - argument]))
        return graph.constant(1)

    def _is_settled(self, node: int) -> bool:
        return node not in self._varying and not self._graph.shape(node)

    def _condition(self, root: int) -> int:
        for node in self._graph.needed([root], self._conditions):
            self._conditions[node] = self._of_node(node)
        return self._conditions[root]

    def _of_node(self, node: int) -> int:
        graph = self._graph
        op, args, *_ = graph.nodes[node]
        # A fitted factor that happens to be 0 switches nothing off, since the gradient feels it.
        if self._is_settled(node) and "p" not in graph.depends_on([node]):
            return graph.apply("equal", graph.as_number(node), graph.constant(0))
        of_args = [self._conditions[arg] for arg in args]
        match op:
            case "negative" | "divide":
                return of_args[0]
            case "multiply":
                return graph.apply("logical_or", *of_args)
            case "add" | "subtract":
                return graph.apply("logical_and", *of_args)
            case "where" if self._is_settled(args[0]):
                return graph.apply("where", args[0], *of_args[1:])
        return graph.constant(0)
