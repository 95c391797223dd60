"""Array code for a model written in Python. On traced values, each call adds to the graph.

It is a subset of NumPy. A model cannot branch on a value with `if`; it uses `where`.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from odearena.model.arrays import Indices
from odearena.model.graph import Graph, Shape
from odearena.model.memory import Memory
from odearena.model.operations import meaning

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
            return _on_numbers(op, args)
        if len(args) != (expected := getattr(meaning(op), "nin", 3)):
            raise TypeError(f"{op} takes {expected} argument(s), not {len(args)}")
        operands = [*map(_operand, args)]
        own = op
        if op in ("add", "subtract", "negative", "sign") and all(map(is_mask, operands)):
            if op != "add":
                raise TypeError(f"NumPy has no {op} for masks; make a number of one, as 1.0 * mask")
            own = "logical_or"
        conditions = len(args) if own.startswith("logical") else own == "where"
        nodes = [node_of(graph, x, condition=k < conditions) for k, x in enumerate(operands)]
        node = graph.apply(own, *nodes)
        with np.errstate(all="ignore"):
            return _result(graph, node, _on_numbers(op, [*map(_stand_in, operands)]))

    return function


def _on_numbers(op: str, args: Sequence[Any]) -> Any:
    found = meaning(op)(*args)
    if getattr(found, "dtype", None) == np.float16 and op != "where":  # as for the sine of a mask
        return meaning(op)(*args, dtype=float)
    return found


def _bitwise(op: str, on_constants: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """NumPy refuses `&` and `|` for real numbers. Here such a number holds unless it is 0."""
    logical = _elementwise(op)

    def method(self: "Traced", other: Any) -> Any:
        other = _operand(other)
        if np.result_type(self.dtype, np.asarray(_stand_in(other))).kind not in "iu":
            return logical(self, other)
        if isinstance(other, Traced) or not is_mask(self):
            raise TypeError("in NumPy, & and | of whole numbers go bit by bit; use them on masks")
        return where(self, on_constants(np.True_, other), on_constants(np.False_, other))[()]

    return method


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Traced", other: Any) -> Any:
        found = function(self, other)
        if not isinstance(self.stand_in, np.ndarray):  # a single number is replaced, not changed
            return found
        if found.shape != self.shape:
            raise ValueError(f"NumPy cannot put the shape {found.shape} in place of {self.shape}")
        if not np.can_cast(found.dtype, self.dtype, "same_kind"):
            cause = f"NumPy cannot put {found.dtype} in place of {self.dtype}"
            raise TypeError(f"{cause}; make the array real first, as 1.0 * x does")
        self[...] = found
        return self

    return method


class Traced:
    """A state, an input, a parameter or the time, or what is computed from them.

    Each operation is also done on `stand_in`, a NumPy value of the same shape whose entries mean
    nothing. So NumPy itself decides a result's type, and whether it is a view or a copy.
    """

    __array_ufunc__ = None  # so that a NumPy array on the left defers to the methods below

    def __init__(self, graph: Graph, node: int, stand_in: Any = None) -> None:
        self.graph = graph
        self.stand_in = np.zeros(graph.shape(node))[()] if stand_in is None else stand_in
        self._node = node
        self._memory = Memory(graph, node)
        self._view: Indices | None = None  # its places in the memory, unless it owns that
        self._writes = 0  # to the memory, when `_node` was read from it

    __add__, __radd__ = _elementwise("add"), _elementwise("add", swap=True)
    __sub__, __rsub__ = _elementwise("subtract"), _elementwise("subtract", swap=True)
    __mul__, __rmul__ = _elementwise("multiply"), _elementwise("multiply", swap=True)
    __truediv__, __rtruediv__ = _elementwise("divide"), _elementwise("divide", swap=True)
    __pow__, __rpow__ = _elementwise("power"), _elementwise("power", swap=True)
    __lt__, __gt__ = _elementwise("less"), _elementwise("less", swap=True)
    __le__, __ge__ = _elementwise("less_equal"), _elementwise("less_equal", swap=True)
    __eq__, __ne__ = _elementwise("equal"), _elementwise("not_equal")
    __and__ = __rand__ = _bitwise("logical_and", operator.and_)
    __or__ = __ror__ = _bitwise("logical_or", operator.or_)
    __neg__, __abs__ = _elementwise("negative"), _elementwise("abs")

    __iadd__ = _in_place(operator.add)
    __isub__ = _in_place(operator.sub)
    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ipow__ = _in_place(operator.pow)
    __imatmul__ = _in_place(operator.matmul)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)

    def __invert__(self) -> Any:
        if self.dtype.kind in "iu":  # all its bits are flipped
            return ~self.dtype.type(0) - self
        return _logical_not(self)

    def __pos__(self) -> "Traced":
        return Traced(self.graph, self.node, +self.stand_in)

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __getitem__(self, key: Any) -> "Traced":
        _require_constant(key)
        return self.rearranged(lambda entries: entries[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(self.stand_in, np.ndarray):
            raise TypeError("a single number has no entries to assign to")
        value = converted(_operand(value), self.dtype)
        if isinstance(key, Traced) and is_mask(key) and key.shape == self.shape:
            if np.shape(value):
                raise TypeError("through a mask, only one number can be assigned; use xp.where")
            value = where(key, value, self)
            key = ...
        _require_constant(key)
        node = value.node if isinstance(value, Traced) else node_of(self.graph, value)
        self.stand_in[key] = _stand_in(value)  # so that NumPy refuses what does not fit
        self._memory.write(self._places[key], node)

    def __len__(self) -> int:
        return len(self.stand_in)

    def __iter__(self) -> Iterator["Traced"]:
        return (self[k] for k in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("a model cannot branch on a value; use xp.where(condition, x, y)")

    def __float__(self) -> float:
        raise TypeError("this is no plain number; use the functions of odearena.xp on it")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("this is no NumPy array; use the functions of odearena.xp on it")

    def __copy__(self) -> "Traced":
        return Traced(self.graph, self.node, self.stand_in.copy("K"))

    def __deepcopy__(self, _: Any) -> "Traced":
        return self.__copy__()

    @property
    def node(self) -> int:
        """This node holds the array's value after all assignments so far."""
        if self._writes != self._memory.writes:
            self._node = self._memory.read(self._places)
            self._writes = self._memory.writes
        return self._node

    @property
    def _places(self) -> Indices:
        return self._memory.places if self._view is None else self._view

    @property
    def shape(self) -> Shape:
        return self.graph.shape(self._node)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.stand_in.dtype
        return dtype

    @property
    def T(self) -> "Traced":
        return self.rearranged(np.transpose)

    def copy(self) -> "Traced":
        return Traced(self.graph, self.node, self.stand_in.copy())

    def reshape(self, *shape: Any) -> "Traced":
        return self.rearranged(lambda entries: entries.reshape(*shape))

    def sum(self, axis: int | None = None) -> Any:
        return sum(self, axis)

    def mean(self, axis: int | None = None) -> Any:
        return mean(self, axis)

    def rearranged(self, how: Callable[[Any], Any]) -> "Traced":
        """`how` picks entries out of a NumPy array. Where it gives a view, so does this."""
        graph = self.graph
        if not np.size(places := how(self._places)):
            raise ValueError("the result would have no entries")
        if self._memory.writes or self._view is None:
            node = self._memory.read(places)
        else:
            node = graph.take(self._node, how(graph.places(self._node)))
        found = Traced(graph, node, how(self.stand_in))
        if np.may_share_memory(found.stand_in, self.stand_in):
            found._memory = self._memory
            found._view = places
            found._writes = self._memory.writes
        return found


def _graph_in(value: Any) -> Graph | None:
    if isinstance(value, list | tuple):
        return next(filter(None, map(_graph_in, value)), None)
    return value.graph if isinstance(value, Traced) else None


def _operand(value: Any) -> Any:
    """A list with traced values in it is stacked, as NumPy makes an array of a list."""
    return stack(value) if isinstance(value, list | tuple) and _graph_in(value) else value


def _stand_in(operand: Any) -> Any:
    """A Python number is left as it is, since NumPy gives it the other operand's type."""
    if isinstance(operand, Traced):
        return operand.stand_in
    return operand if isinstance(operand, int | float | np.generic) else np.asarray(operand)


def _result(graph: Graph, node: int, stand_in: Any) -> Traced:
    if stand_in.dtype.kind == "i":  # NumPy refuses a whole number's power if that is negative
        stand_in *= 0
    return Traced(graph, graph.broadcast(node, stand_in.shape), stand_in)


def _require_constant(key: Any) -> None:
    if _graph_in(key):
        raise TypeError("an index should be a constant; to choose by a mask, use xp.where")


def is_mask(value: Any) -> bool:
    """Whether a traced value or a constant holds truth values."""
    return np.asarray(_stand_in(_operand(value))).dtype.kind == "b"


def converted(value: Any, dtype: DTypeLike) -> Any:
    """A traced value or a constant in that type, which is a copy unless it has the type already."""
    if not isinstance(value, Traced):
        return np.asarray(value, dtype)
    kind = np.dtype(dtype).kind
    if value.dtype == dtype:
        return value
    if kind in "iu" and value.dtype.kind == "f":
        raise TypeError("NumPy would cut this down to a whole number; make the array real first")
    node = value.graph.as_condition(value.node) if kind == "b" else value.node
    return Traced(value.graph, node, np.zeros_like(value.stand_in, dtype)[()])


def node_of(graph: Graph, value: Any, *, condition: bool = False) -> int:
    """For a traced value, a constant, or a list of those. As a number, a condition is 1 or 0."""
    value = _operand(value)
    if isinstance(value, Traced) and value.graph is not graph:
        raise TypeError("this value is left over from another problem; compute it afresh")
    node = value.node if isinstance(value, Traced) else _constant(graph, value)
    return graph.as_condition(node) if condition else graph.as_number(node)


def _constant(graph: Graph, value: Any) -> int:
    numbers = np.asarray(value)
    if numbers.dtype.kind in "biuf" and numbers.size:
        node = graph.array(numbers)  # first, since a graph may refuse so large an array
        if np.isfinite(numbers).all():
            return node
    raise TypeError(f"expected finite numbers, not {value!r:.60}")


def _rearranged(x: Any, how: Callable[[Any], Any]) -> Any:
    x = _operand(x)
    return x.rearranged(how) if isinstance(x, Traced) else how(np.asarray(x))


def _joined(arrays: Sequence[Any], how: Callable[..., Any], axis: int) -> Any:
    if (graph := _graph_in(arrays)) is None:
        return how(arrays, axis)
    operands = [*map(_operand, arrays)]
    nodes = [node_of(graph, each) for each in operands]
    whole = graph.concatenate(nodes)
    starts = np.cumsum([0, *(graph.nodes[node].size for node in nodes)])
    places = [graph.places(node) + start for node, start in zip(nodes, starts, strict=False)]
    node = graph.take(whole, how(places, axis))
    return _result(graph, node, how([*map(_stand_in, operands)], axis))


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _joined(arrays, np.stack, axis)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _joined(arrays, np.concatenate, axis)


def reshape(x: Any, shape: Shape) -> Any:
    return _rearranged(x, lambda entries: entries.reshape(shape))


def roll(x: Any, shift: int, axis: int | None = None) -> Any:
    return _rearranged(x, lambda entries: np.roll(entries, shift, axis))


def sum(x: Any, axis: int | None = None) -> Any:
    if not isinstance(x := _operand(x), Traced):
        return np.sum(x, axis)
    along = axis if x.shape else None
    last = x.rearranged(np.ravel if along is None else lambda a: np.moveaxis(a, along, -1))
    with np.errstate(all="ignore"):
        return _result(x.graph, x.graph.sum(node_of(x.graph, last)), x.stand_in.sum(axis))


def mean(x: Any, axis: int | None = None) -> Any:
    shape = np.shape(x := _operand(x))
    return sum(x, axis) / (math.prod(shape) if axis is None else shape[axis])


def matmul(a: Any, b: Any) -> Any:
    if (graph := _graph_in([a, b])) is None:
        return np.matmul(a, b)
    operands = [_operand(a), _operand(b)]
    nodes = [node_of(graph, each) for each in operands]
    left, right = map(graph.shape, nodes)
    if not {len(left), len(right)} <= {1, 2} or left[-1] != right[0]:
        raise ValueError(f"@ takes vectors and matrices that fit, not shapes {left} and {right}")
    node = graph.matmul(*nodes)
    dtype = np.result_type(*(np.asarray(_stand_in(each)) for each in operands))
    if dtype.kind == "b":  # a sum of masks holds if any of them does
        node = graph.apply("less", graph.constant(0.5), node)
    return Traced(graph, node, np.zeros(graph.shape(node), dtype)[()])


_logical_not = _elementwise("logical_not")
sin, cos, tan = map(_elementwise, ("sin", "cos", "tan"))
asin, acos, atan, atan2 = map(_elementwise, ("asin", "acos", "atan", "atan2"))
sinh, cosh, tanh = map(_elementwise, ("sinh", "cosh", "tanh"))
exp, log, log10, sqrt = map(_elementwise, ("exp", "log", "log10", "sqrt"))
abs, sign, where = map(_elementwise, ("abs", "sign", "where"))
minimum, maximum = map(_elementwise, ("minimum", "maximum"))
