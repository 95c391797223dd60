"""Finds what error control cannot see: a window or a pulse that falls between a step's stages.

Sums and products of smooth things are smooth, so a brief feature must come from a switch, or from
a function whose argument sweeps past that function's own scale: the 1 of exp or tanh, a period of
sin, or the distance to a pole. Such an argument is itself smooth once those inside it are, so a few
samples bound it. A cell of time in which no argument travels further than that hides nothing.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from odearena.model.arrays import Array, Mask
from odearena.model.graph import Graph
from odearena.model.operations import OPERATIONS, Scale, names_where
from odearena.model.terms import Term, call
from odearena.model.usage import conditions_of_use
from odearena.model.vectorised import vectorised

# The operations whose value can jump, and those whose value or slope can.
JUMPS = names_where(lambda operation: operation.switch == "jump")
SWITCHES = names_where(lambda operation: operation.switch)
# Where a cell is sampled, as fractions of it. Values at these points lie along the first axis.
SAMPLES = np.linspace(0, 1, 9)
# A value that is smaller than this times its running error bound may be rounding alone.
ROUNDING = 8 * np.finfo(float).eps

_KINDS: tuple[str, ...] = get_args(Scale)
_SATURATION = {"exp": 745.0, "tanh": 20.0, "atan": 1e17}  # beyond it, float64 shows no change
_STEEP = 8  # a higher power is an exponential in all but name
_BEND = 0.15  # in the log of a denominator; passing near zero always bends it by over 0.4
_PARTS = np.linspace(0, 1, 5)  # where a rough cell is cut, as fractions of it

# A node, and one of the quantities that decide how fast it can change, with the kind of that.
_Watched = tuple[int, Scale, Term]


def depending(graph: Graph, roots: Sequence[int], variables: Collection[str]) -> list[int]:
    """The roots and the nodes beneath them that use one of the variables, in the graph's order."""
    dependents: set[int] = set()
    for node in graph.needed(roots):
        op, args, *_ = graph.nodes[node]
        if op in variables or not dependents.isdisjoint(args):
            dependents.add(node)
    return sorted(dependents)


def surface(graph: Graph, switch: int, args: Sequence[int] = ()) -> int:
    """The node whose sign decides the switch, or would if the switch had these other arguments."""
    op = graph.nodes[switch].op
    args = args or graph.nodes[switch].args
    if op == "floor":
        return _at_whole_numbers(Term(graph, args[0])).node
    decided_by_first = len(args) == 1 or op == "atan2"
    deciding = args[0] if decided_by_first else graph.apply("subtract", *args)
    return graph.broadcast(deciding, graph.shape(switch))


def _at_whole_numbers(a: Term) -> Term:
    """It is sin(πa), which is positive where floor(a) is even, and exactly 0 at a whole number."""
    past_even = a - 2 * call("floor", (a + 0.5) / 2)  # from −0.5 to 1.5
    is_nearer_even = call("less", past_even, 0.5)
    return call("sin", math.pi * call("where", is_nearer_even, past_even, 1 - past_even))


class Features:
    """The arguments of the nonlinear functions among the nodes that vary with time.

    If `affecting` has the roots of those nodes, a function is watched only while it affects one.

    Attributes:
        nodes: Those arguments, by the kind of their scale.
        count: The number of all their entries.
    """

    def __init__(
        self,
        graph: Graph,
        varying: Sequence[int],
        signature: str,
        affecting: Sequence[int] = (),
    ) -> None:
        varying_set = set(varying)
        scales = [
            (node, kind, term)
            for node in varying
            for kind, term in _scales(graph, node, varying_set)
        ]
        if affecting:
            scales = _where_in_use(graph, scales, affecting, varying_set)
        watched = dict.fromkeys((kind, term.node) for _, kind, term in scales)
        self.nodes: dict[str, list[int]] = {kind: [] for kind in _KINDS}
        for kind, node in watched:
            self.nodes[kind].append(node)
        self._sizes = [sum(graph.nodes[n].size for n in nodes) for nodes in self.nodes.values()]
        self.count = sum(self._sizes)
        roots = [node for nodes in self.nodes.values() for node in nodes]
        self._arguments = vectorised(graph, roots, signature)

    def argument_ranges(self, *samples: ArrayLike, blur: Array | float = 0.0) -> Array:
        """How far the arguments go in each cell, in units of what is safe in one step.

        Args:
            samples: The variables of the signature, with leading axes for SAMPLES and the cells.
            blur: A denominator that is nearer than this to zero counts as that far from it.

        Returns:
            A row for each cell, with the furthest that a denominator goes, and then the furthest
            that any other argument does.
        """
        values = self._arguments(*samples)
        values = np.where(np.abs(values) < 1e300, values, np.nan)  # or their bends would overflow
        distances = np.zeros((values.shape[1], 2))
        parts = np.split(values, np.cumsum(self._sizes)[:-1], axis=-1)
        with np.errstate(all="ignore"):
            for kind, part in zip(_KINDS, parts, strict=True):
                if not part.size:
                    continue
                if kind == "pole":
                    bend = _bends(np.log(np.abs(part) + blur + 1e-300))
                    distances[:, 0] = np.fmax.reduce(np.sqrt(bend / _BEND), axis=(0, 2), initial=0)
                    continue
                ends = np.array(extent(part))
                if kind in _SATURATION:
                    # Such a function changes only near 0, so far from there a long way counts less.
                    limit = _SATURATION[kind]
                    ends = 2 * np.arcsinh(ends.clip(-limit, limit))
                furthest = np.fmax.reduce(ends[1] - ends[0], axis=-1) / 4
                distances[:, 1] = np.fmax(distances[:, 1], furthest)
        return distances


def _where_in_use(
    graph: Graph, scales: list[_Watched], roots: Sequence[int], varying: Collection[int]
) -> list[_Watched]:
    """Holds each argument at 0 while its function is not in use. The poles stay as they are."""
    in_use = conditions_of_use(
        graph, roots, varying, {node for node, kind, _ in scales if kind != "pole"}
    )
    return [
        (node, kind, term if kind == "pole" else call("where", Term(graph, in_use[node]), term, 0))
        for node, kind, term in scales
    ]


def _scales(graph: Graph, node: int, varying: Collection[int]) -> Iterator[tuple[Scale, Term]]:
    """The quantities that decide how fast the node can change, each with its kind."""
    op, args, *_ = graph.nodes[node]
    if op not in OPERATIONS:
        return
    terms = [Term(graph, arg) for arg in args]
    rule = OPERATIONS[op].scales
    if rule is not None:
        yield from rule(*terms)
    elif op == "divide":
        numerator, denominator = args
        divisor = graph.nodes[denominator]
        is_removable = divisor.op == "tanh" and divisor.args == (numerator,)  # x / tanh(x)
        if denominator in varying and not is_removable:
            yield "pole", terms[1]
    elif op == "power" and args[1] in varying:
        base, exponent = terms
        yield "pole", base
        yield "exp", exponent * call("log", call("abs", base))
    elif op == "power":
        yield from _scales_of_a_fixed_power(terms[0], terms[1], graph.value(args[1]))


def _scales_of_a_fixed_power(
    base: Term, exponent: Term, known: float | None
) -> Iterator[tuple[Scale, Term]]:
    """The exponent does not vary with time. `known` is its value, unless it is fitted."""
    if known is None or known < 0 or not known.is_integer():
        yield "pole", base
    if known is None or abs(known) > _STEEP:
        # Near |a| = 1, where a^b changes most, b (a² − 1) / 2 is b log|a|.
        steep = call("where", call("less", _STEEP, call("abs", exponent)), exponent, 0)
        yield "exp", steep * (0.5 * (base * base - 1))


def _bends(values: Array) -> Array:
    """The sizes of the second differences along the first axis."""
    return np.asarray(np.abs(values[2:] - 2 * values[1:-1] + values[:-2]))


def overshoot(values: Array) -> Array:
    """For each gap between two samples, how far a smooth function may go beyond both.

    It is 0 where the function is monotone. A parabola would go a quarter as far.
    """
    bends = _bends(values)
    at_left = np.concatenate([bends[:1], bends])
    at_right = np.concatenate([bends, bends[-1:]])
    nearby = np.fmax(at_left, at_right)
    return np.where(np.abs(values[1:] - values[:-1]) < nearby, nearby / 2, 0.0)


def extent(values: Array) -> tuple[Array, Array]:
    """A lower and an upper bound on a smooth function over each cell, from its samples."""
    beyond = overshoot(values)
    lowest = np.fmin(values[:-1], values[1:]) - beyond
    highest = np.fmax(values[:-1], values[1:]) + beyond
    return np.fmin.reduce(lowest), np.fmax.reduce(highest)


def shortest(t: ArrayLike, least: float) -> Any:
    """The shortest cell or step at each t: `least`, or what floating point can still divide."""
    return np.maximum(8 * np.spacing(np.abs(t)), least)


def subdivide(
    edges: Array, is_rough: Callable[[Array, Array], Mask], least: float, most: int
) -> Array:
    """Cuts the cells between the edges until none is rough, and gives all the edges.

    Args:
        edges: The ends of the cells to start from.
        is_rough: Given the left and the right ends of some cells, says which must be cut.
        least: The length of a cell that is not cut any further.
        most: How many of the rough cells are followed up in each round, from the left.
    """
    all_edges = [edges]
    left = edges[:-1]
    right = edges[1:]
    while len(left):
        can_be_cut = right - left > shortest(left, least)
        rough = np.flatnonzero(is_rough(left, right) & can_be_cut)[:most]
        left = left[rough]
        right = right[rough]
        cuts = left[:, None] + (right - left)[:, None] * _PARTS
        cuts[:, -1] = right
        all_edges.append(cuts[:, 1:-1].ravel())
        left = cuts[:, :-1].ravel()
        right = cuts[:, 1:].ravel()
    return np.unique(np.concatenate(all_edges))
