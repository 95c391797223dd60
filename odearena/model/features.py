"""Finds what error control cannot see: a window or a pulse that falls between a step's stages.

Sums and products of smooth things are smooth, so a brief feature must come from a switch, or from
a function whose argument sweeps past that function's own scale: the 1 of exp or tanh, a period of
sin, or the distance to a pole. Such an argument is itself smooth once those inside it are, so a few
samples bound it. A cell of time in which no argument travels further than that hides nothing.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.vectorised import vectorised

JUMPS = ("less", "less_equal", "sign", "atan2")
SWITCHES = (*JUMPS, "abs", "minimum", "maximum")
SAMPLES = np.linspace(0, 1, 9)  # of a cell. Values at them are along the first axis
ROUNDING = 8 * np.finfo(float).eps  # times a running error bound, what may be rounding alone

_KINDS = ("exp", "tanh", "atan", "sin", "pole")
_SATURATION = {"exp": 745.0, "tanh": 20.0, "atan": 1e17}  # beyond it, float64 shows no change
_STEEP = 8  # a higher power is an exponential in all but name
_BEND = 0.15  # in the log of a denominator; passing near zero always bends it by over 0.4
_PARTS = np.linspace(0, 1, 5)


def depending(graph: Graph, roots: Sequence[int], variables: Collection[str]) -> list[int]:
    """The nodes beneath the roots that use one of the variables, in order."""
    found: dict[int, None] = {}
    for node in graph.needed(roots):
        op, args, *_ = graph.nodes[node]
        if op in variables or not found.keys().isdisjoint(args):
            found[node] = None
    return list(found)


def surface(graph: Graph, switch: int, args: Sequence[int] = ()) -> int:
    """The function whose sign decides the switch, or would with other arguments."""
    op, args = graph.nodes[switch].op, args or graph.nodes[switch].args
    g = args[0] if op in ("sign", "abs", "atan2") else graph.apply("subtract", *args)
    return graph.broadcast(g, graph.shape(switch))


class Features:
    """The arguments of the nonlinear functions among the nodes that vary with time."""

    def __init__(self, graph: Graph, varying: Sequence[int], signature: str) -> None:
        moving = set(varying)
        found = dict.fromkeys(each for node in varying for each in _watched(graph, node, moving))
        self.nodes = {kind: [node for its, node in found if its == kind] for kind in _KINDS}
        self._sizes = [sum(graph.nodes[n].size for n in nodes) for nodes in self.nodes.values()]
        self.count = sum(self._sizes)
        roots = [node for nodes in self.nodes.values() for node in nodes]
        self._arguments = vectorised(graph, roots, signature)

    def travel(self, *samples: Any, blur: Array | float = 0.0) -> Array:
        """For each cell, how far the arguments go, in units of what is safe in one step.

        The last axis has that of the poles, and then that of all the others. A denominator that
        is within `blur` of zero counts as that far from it.
        """
        values = self._arguments(*samples)
        values = np.where(np.abs(values) < 1e300, values, np.nan)  # or their bends would overflow
        found = np.zeros((values.shape[1], 2))
        parts = np.split(values, np.cumsum(self._sizes)[:-1], axis=-1)
        with np.errstate(all="ignore"):
            for kind, part in zip(_KINDS, parts, strict=True):
                if not part.size:
                    continue
                if kind == "pole":
                    bend = _bends(np.log(np.abs(part) + blur + 1e-300))
                    found[:, 0] = np.fmax.reduce(np.sqrt(bend / _BEND), axis=(0, 2), initial=0)
                    continue
                ends = np.array(extent(part))
                if limit := _SATURATION.get(kind):
                    ends = 2 * np.arcsinh(ends.clip(-limit, limit))
                far = np.fmax.reduce(ends[1] - ends[0], axis=-1) / 4
                found[:, 1] = np.fmax(found[:, 1], far)
        return found


def _watched(graph: Graph, node: int, varying: Collection[int]) -> Iterator[tuple[str, int]]:
    op, args, *_ = graph.nodes[node]
    f, number = graph.apply, graph.constant
    match op, args:
        case "exp" | "sinh" | "cosh", [a]:
            yield "exp", a
        case "tanh" | "atan", [a]:
            yield op, a
        case "erf" | "expit" | "softplus", [a]:
            yield "tanh", a
        case "sin" | "cos", [a]:
            yield "sin", a
        case "tan", [a]:
            yield from [("sin", a), ("pole", f("cos", a))]
        case "sqrt" | "log" | "log10", [a]:
            yield "pole", a
        case "asin" | "acos", [a]:
            yield "pole", f("subtract", number(1), f("abs", a))
        case "atan2", [a, b]:
            yield "pole", f("add", f("multiply", a, a), f("multiply", b, b))
        case "divide", [a, b] if b in varying and graph.nodes[b][:2] != ("tanh", (a,)):
            yield "pole", b
        case "power", [a, b] if b in varying:
            yield from [("pole", a), ("exp", f("multiply", b, f("log", f("abs", a))))]
        case "power", [a, b]:
            exponent = graph.value(b)
            if exponent is None or exponent < 0 or not exponent.is_integer():
                yield "pole", a
            if exponent is None or abs(exponent) > _STEEP:
                # Near |a| = 1, where a^b changes most, this is b log|a|.
                steep = f("where", f("less", number(_STEEP), f("abs", b)), b, number(0))
                half = f("multiply", number(0.5), f("subtract", f("multiply", a, a), number(1)))
                yield "exp", f("multiply", steep, half)


def _bends(values: Array) -> Array:
    return np.asarray(np.abs(values[2:] - 2 * values[1:-1] + values[:-2]))


def overshoot(values: Array) -> Array:
    """For each gap between samples, how far a smooth function may go beyond the two.

    It is 0 where the function is monotone. A parabola would go a quarter as far.
    """
    bends = _bends(values)
    near = np.fmax(np.concatenate([bends[:1], bends]), np.concatenate([bends, bends[-1:]]))
    return np.where(np.abs(values[1:] - values[:-1]) < near, near / 2, 0.0)


def extent(values: Array) -> tuple[Array, Array]:
    """Bounds on the function over each cell."""
    beyond, pairs = overshoot(values), (values[:-1], values[1:])
    return np.fmin.reduce(np.fmin(*pairs) - beyond), np.fmax.reduce(np.fmax(*pairs) + beyond)


def shortest(t: Any, least: float) -> Any:
    """The shortest cell or step at t: `least`, or what floating point can still divide."""
    return np.maximum(8 * np.spacing(np.abs(t)), least)


def subdivide(
    edges: Array, is_rough: Callable[[Array, Array], NDArray[np.bool_]], least: float, most: int
) -> Array:
    """More edges, until no cell is rough. Of the rough ones, the first `most` are followed up."""
    found, left, right = [edges], edges[:-1], edges[1:]
    while len(left):
        rough = np.flatnonzero(is_rough(left, right) & (right - left > shortest(left, least)))
        left, right = left[rough[:most]], right[rough[:most]]
        cuts = left[:, None] + (right - left)[:, None] * _PARTS
        cuts[:, -1] = right
        found.append(cuts[:, 1:-1].ravel())
        left, right = cuts[:, :-1].ravel(), cuts[:, 1:].ravel()
    return np.unique(np.concatenate(found))
