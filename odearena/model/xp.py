"""Array code for a model written in Python. Nothing is computed: each call adds to the graph.

It is a subset of NumPy. A model cannot branch on a value with `if`; it uses `where`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from odearena.model.graph import CONDITIONS, Graph, Shape, meaning

__all__ = [
    *("abs", "acos", "asin", "atan", "atan2", "concatenate", "cos", "cosh", "exp", "log", "log10"),
    *("matmul", "maximum", "mean", "minimum", "pi", "reshape", "roll", "sign", "sin", "sinh"),
    *("sqrt", "stack", "sum", "tan", "tanh", "where"),
]

pi = math.pi


def _elementwise(op: str, *, swap: bool = False) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        args = args[::-1] if swap else args
        if (graph := _graph_in(args)) is None:
            return meaning(op)(*args)
        if len(args) != (expected := getattr(meaning(op), "nin", 3)):
            raise TypeError(f"{op} takes {expected} argument(s), not {len(args)}")
        conditions = len(args) if op.startswith("logical") else op == "where"
        nodes = [node_of(graph, arg, condition=k < conditions) for k, arg in enumerate(args)]
        return Traced(graph, graph.apply(op, *nodes))

    return function


@dataclass(frozen=True, eq=False)
class Traced:
    """A state, an input, a parameter or the time, or what is computed from them."""

    graph: Graph
    node: int

    __array_ufunc__ = None  # so that a NumPy array on the left defers to the methods below

    __add__, __radd__ = _elementwise("add"), _elementwise("add", swap=True)
    __sub__, __rsub__ = _elementwise("subtract"), _elementwise("subtract", swap=True)
    __mul__, __rmul__ = _elementwise("multiply"), _elementwise("multiply", swap=True)
    __truediv__, __rtruediv__ = _elementwise("divide"), _elementwise("divide", swap=True)
    __pow__, __rpow__ = _elementwise("power"), _elementwise("power", swap=True)
    __lt__, __gt__ = _elementwise("less"), _elementwise("less", swap=True)
    __le__, __ge__ = _elementwise("less_equal"), _elementwise("less_equal", swap=True)
    __eq__, __ne__ = _elementwise("equal"), _elementwise("not_equal")
    __and__ = __rand__ = _elementwise("logical_and")
    __or__ = __ror__ = _elementwise("logical_or")
    __neg__, __abs__ = _elementwise("negative"), _elementwise("abs")
    __invert__ = _elementwise("logical_not")

    def __pos__(self) -> "Traced":
        return self

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __getitem__(self, key: Any) -> Any:
        return _rearranged(self, lambda places: places[key])

    def __len__(self) -> int:
        return len(self.graph.places(self.node))

    def __iter__(self) -> Iterator["Traced"]:
        return (self[k] for k in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("a model cannot branch on a value; use xp.where(condition, x, y)")

    def __float__(self) -> float:
        raise TypeError("this is no plain number; use the functions of odearena.xp on it")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("this is no NumPy array; use the functions of odearena.xp on it")

    @property
    def shape(self) -> Shape:
        return self.graph.shape(self.node)

    @property
    def T(self) -> Any:
        return _rearranged(self, np.transpose)

    def reshape(self, *shape: Any) -> Any:
        return _rearranged(self, lambda places: places.reshape(*shape))

    def sum(self, axis: int | None = None) -> Any:
        return sum(self, axis)

    def mean(self, axis: int | None = None) -> Any:
        return mean(self, axis)


def _graph_in(value: Any) -> Graph | None:
    if isinstance(value, list | tuple):
        return next(filter(None, map(_graph_in, value)), None)
    return value.graph if isinstance(value, Traced) else None


def node_of(graph: Graph, value: Any, *, condition: bool = False) -> int:
    """For a traced value, a constant, or a list of those. As a number, a condition is 1 or 0."""
    if isinstance(value, list | tuple) and _graph_in(value):
        value = stack(value)
    node = value.node if isinstance(value, Traced) else graph.array(_finite(value))
    source = graph.nodes[node].args[0] if graph.nodes[node].op == "take" else node
    if condition == (graph.nodes[source].op in CONDITIONS):
        return node
    zero, one = graph.constant(0), graph.constant(1)
    return graph.apply(*(("not_equal", node, zero) if condition else ("where", node, one, zero)))


def _finite(value: Any) -> Any:
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf" or not numbers.size or not np.isfinite(numbers).all():
        raise TypeError(f"expected finite numbers, not {value!r:.60}")
    return numbers


def _rearranged(x: Any, how: Callable[[Any], Any]) -> Any:
    if (graph := _graph_in(x)) is None:
        return how(np.asarray(x))
    node = x.node if isinstance(x, Traced) else node_of(graph, x)
    if not (positions := np.asarray(how(graph.places(node)))).size:
        raise ValueError("the result would have no entries")
    return Traced(graph, graph.take(node, positions))


def _joined(arrays: Sequence[Any], how: Callable[..., Any], axis: int) -> Any:
    if (graph := _graph_in(arrays)) is None:
        return how(arrays, axis)
    nodes = [node_of(graph, each) for each in arrays]
    starts = np.cumsum([0, *(graph.nodes[node].size for node in nodes)])
    places = [graph.places(node) + start for node, start in zip(nodes, starts, strict=False)]
    return Traced(graph, graph.take(graph.concatenate(nodes), how(places, axis)))


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _joined(arrays, np.stack, axis)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _joined(arrays, np.concatenate, axis)


def reshape(x: Any, shape: Shape) -> Any:
    return _rearranged(x, lambda places: places.reshape(shape))


def roll(x: Any, shift: int, axis: int | None = None) -> Any:
    return _rearranged(x, lambda places: np.roll(places, shift, axis))


def sum(x: Any, axis: int | None = None) -> Any:
    last = _rearranged(x, np.ravel if axis is None else lambda a: np.moveaxis(a, axis, -1))
    if (graph := _graph_in(last)) is None:
        return last.sum(-1)
    return Traced(graph, graph.sum(node_of(graph, last)))


def mean(x: Any, axis: int | None = None) -> Any:
    shape = _rearranged(x, lambda places: places).shape
    return sum(x, axis) / (math.prod(shape) if axis is None else shape[axis])


def matmul(a: Any, b: Any) -> Any:
    if (graph := _graph_in([a, b])) is None:
        return np.matmul(a, b)
    nodes = node_of(graph, a), node_of(graph, b)
    left, right = map(graph.shape, nodes)
    if not {len(left), len(right)} <= {1, 2} or left[-1] != right[0]:
        raise ValueError(f"@ takes vectors and matrices that fit, not shapes {left} and {right}")
    return Traced(graph, graph.matmul(*nodes))


sin, cos, tan = map(_elementwise, ("sin", "cos", "tan"))
asin, acos, atan, atan2 = map(_elementwise, ("asin", "acos", "atan", "atan2"))
sinh, cosh, tanh = map(_elementwise, ("sinh", "cosh", "tanh"))
exp, log, log10, sqrt = map(_elementwise, ("exp", "log", "log10", "sqrt"))
abs, sign, where = map(_elementwise, ("abs", "sign", "where"))
minimum, maximum = map(_elementwise, ("minimum", "maximum"))
