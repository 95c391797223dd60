"""A few random points, and the values that a growing graph's nodes have there."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import VARIABLES, Graph
from odearena.model.operations import CONDITIONS, meaning

_MOST_KEPT = 5_000_000  # entries for each point


class Point:
    """Each variable lies between `low` and `high`, but p lies near a guess if one is given."""

    def __init__(
        self, graph: Graph, seed: int, low: float, high: float, guess: Array | None = None
    ) -> None:
        self._graph = graph
        self._rng = np.random.default_rng(seed)
        self._range = (low, high)
        self._vectors: dict[str, Array] = {}
        self._known: dict[int, Any] = {}
        self._kept = 0
        if guess is not None:
            sizes = np.where(guess == 0, 1.0, guess)
            self._vectors["p"] = guess + sizes * self._rng.uniform(0, 0.1, len(guess))

    def vector(self, name: str, length: int) -> Array:
        """Gives at least that many entries of a variable, and draws any that are missing."""
        drawn = self._vectors.get(name, np.empty(0))
        if len(drawn) < length:
            self._vectors[name] = np.append(drawn, self._rng.uniform(*self._range, length))
        return self._vectors[name]

    def values(self, roots: Sequence[int]) -> list[Any]:
        """They are kept, so that a chain of definitions is computed once in all."""
        if self._kept > _MOST_KEPT:
            self._known.clear()
            self._kept = 0
        self._kept += evaluate(self._graph, roots, self.vector, self._known)
        return [self._known[root] for root in roots]

    def rounding_error(self, root: int, inputs: Sequence[int], rounding: float) -> Array:
        """How far the root moves if the inputs and each result are off by that share.

        That is large where terms cancel and on a switch, and infinite at the edge of a domain.
        Each draw is also used with the opposite sign, so that a tie is broken both ways.
        """
        *given, exact = self.values([*inputs, root])
        error = np.zeros(np.shape(exact))
        for seed in range(3):
            for sign in (1, -1):
                disturb = _disturbance(seed, sign * rounding)
                known = dict(zip(inputs, map(disturb, given), strict=True))
                evaluate(self._graph, [root], self.vector, known, disturb)
                error = np.fmax(error, np.abs(known[root] - exact))
                error = np.where(np.isfinite(known[root]) == np.isfinite(exact), error, np.inf)
        return error


def _disturbance(seed: int, share: float) -> Callable[[Any], Any]:
    rng = np.random.default_rng(seed)
    return lambda value: value * (1 + share * rng.normal(size=np.shape(value)))


@np.errstate(all="ignore")
def evaluate(
    graph: Graph,
    roots: Sequence[int],
    vector: Callable[[str, int], Array],
    known: dict[int, Any],
    disturb: Callable[[Any], Any] | None = None,
) -> int:
    """Enters the roots' values in `known`, with those on the way as far as there is room.

    It gives the number of entries that it has added.
    """
    needed = graph.needed(roots, known)
    last_uses = {arg: node for node in needed for arg in graph.nodes[node].args}
    droppable = set(needed).difference(roots)
    kept = 0
    for node in needed:
        op, args, *_ = graph.nodes[node]
        value = _value(graph, node, [known[arg] for arg in args], vector)
        if disturb and op not in (*CONDITIONS, "constant"):
            value = disturb(value)
        known[node] = value
        kept += value.size if args else 0
        if kept > _MOST_KEPT:
            for arg in droppable.intersection(args):
                if last_uses[arg] == node and graph.nodes[arg].args:
                    kept -= known.pop(arg).size
    return kept


def _value(graph: Graph, node: int, args: list[Any], vector: Callable[[str, int], Array]) -> Any:
    each = graph.nodes[node]
    if each.op in VARIABLES:
        start = int(each.value)
        return vector(each.op, start + each.size)[start : start + each.size].reshape(each.shape)
    match each.op:
        case "constant" | "array":
            return graph.values(node)
        case "take":
            return np.take(args[0], graph.positions(node))
        case "sum":
            return args[0].sum(-1)
        case "concatenate":
            return np.concatenate(args)
    return meaning(each.op)(*args)
