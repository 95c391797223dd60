"""Array code for a model that is written in Python, as a subset of NumPy.

odearena calls a model's functions with traced values, on which each call of a function here adds
to the graph. On plain numbers and NumPy arrays these functions are NumPy's own, so the same model
can be called by hand. A result is traced if any argument is, and has the shape that NumPy gives.

A model cannot branch on a value with `if`. It uses `where`.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from odearena.model.arrays import Indices
from odearena.model.graph import Graph, Shape
from odearena.model.memory import Memory
from odearena.model.operations import OPERATIONS, meaning

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "atan2",
    "concatenate",
    "cos",
    "cosh",
    "exp",
    "log",
    "log10",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "pi",
    "reshape",
    "roll",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "stack",
    "sum",
    "tan",
    "tanh",
    "where",
]

# A traced value, a number, an array, or a list of any of these.
Value: TypeAlias = "Traced | ArrayLike | Sequence[Value]"

pi = math.pi


def _elementwise(op: str, *, swap: bool = False) -> Callable[..., Any]:
    """The function of one operation in the table. With `swap`, it reverses its arguments."""
    arity = OPERATIONS[op].arity

    def function(*args: Value) -> Any:
        if swap:
            args = args[::-1]
        graph = _graph_in(args)
        if graph is None:
            return _on_numbers(op, args)
        if len(args) != arity:
            raise TypeError(f"{op} takes {arity} argument(s), not {len(args)}")
        operands = [_operand(arg) for arg in args]
        node = _applied(graph, op, operands)
        with np.errstate(all="ignore"):
            stand_in = _on_numbers(op, [_stand_in(operand) for operand in operands])
            return _result(graph, node, stand_in)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"NumPy's `{op}`, entry by entry, for traced values and plain numbers."
    return function


def _applied(graph: Graph, op: str, operands: Sequence[Any]) -> int:
    """The node of the operation, with each operand as the number or condition that it must be."""
    if op in ("add", "subtract", "negative", "sign") and all(map(is_mask, operands)):
        if op != "add":
            raise TypeError(f"NumPy has no {op} for masks; make a number of one, as 1.0 * mask")
        op = "logical_or"
    nodes = []
    for k, operand in enumerate(operands):
        is_condition = op.startswith("logical") or (op == "where" and k == 0)
        nodes.append(node_of(graph, operand, condition=is_condition))
    return graph.apply(op, *nodes)


def _on_numbers(op: str, args: Sequence[Any]) -> Any:
    """NumPy's result, but never in the half precision that it takes for the sine of a mask."""
    result = meaning(op)(*args)
    if getattr(result, "dtype", None) == np.float16 and op != "where":
        return meaning(op)(*args, dtype=float)
    return result


def _bitwise(op: str, on_constants: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """The method for `&` or `|`. NumPy refuses a real number there, but here any but 0 holds."""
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
    """The method for an assignment such as `+=`, which changes an array and all its views."""

    def method(self: "Traced", other: Any) -> Any:
        result = function(self, other)
        if not isinstance(self.stand_in, np.ndarray):  # a single number is replaced, not changed
            return result
        if result.shape != self.shape:
            raise ValueError(f"NumPy cannot put the shape {result.shape} in place of {self.shape}")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            cause = f"NumPy cannot put {result.dtype} in place of {self.dtype}"
            raise TypeError(f"{cause}; make the array real first, as 1.0 * x does")
        self[...] = result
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

    __add__ = _elementwise("add")
    __radd__ = _elementwise("add", swap=True)
    __sub__ = _elementwise("subtract")
    __rsub__ = _elementwise("subtract", swap=True)
    __mul__ = _elementwise("multiply")
    __rmul__ = _elementwise("multiply", swap=True)
    __truediv__ = _elementwise("divide")
    __rtruediv__ = _elementwise("divide", swap=True)
    __pow__ = _elementwise("power")
    __rpow__ = _elementwise("power", swap=True)
    __lt__ = _elementwise("less")
    __gt__ = _elementwise("less", swap=True)
    __le__ = _elementwise("less_equal")
    __ge__ = _elementwise("less_equal", swap=True)
    __eq__ = _elementwise("equal")
    __ne__ = _elementwise("not_equal")
    __and__ = __rand__ = _bitwise("logical_and", operator.and_)
    __or__ = __ror__ = _bitwise("logical_or", operator.or_)
    __neg__ = _elementwise("negative")
    __abs__ = _elementwise("abs")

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
        """The node that has the array's value after all assignments so far."""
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
        """The entries that `how` would pick from a NumPy array. If that is a view, so is this."""
        graph = self.graph
        places = how(self._places)
        if not np.size(places):
            raise ValueError("the result would have no entries")
        if self._memory.writes or self._view is None:
            node = self._memory.read(places)
        else:
            node = graph.take(self._node, how(graph.places(self._node)))
        picked = Traced(graph, node, how(self.stand_in))
        if np.may_share_memory(picked.stand_in, self.stand_in):
            picked._memory = self._memory
            picked._view = places
            picked._writes = self._memory.writes
        return picked


def _graph_in(value: object) -> Graph | None:
    """The graph of a traced value, or of the first one in a list. A constant has none."""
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
    """The traced value of a node, in the shape and the type that NumPy gave its stand-in."""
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
    """The traced value or constant in that type. It is a copy unless it has the type already."""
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
    """The node of a traced value, a constant, or a list of those.

    With `condition` it is a condition, which holds unless the value is 0. Otherwise it is a number,
    and a mask becomes 1 or 0.
    """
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


def _joined(arrays: Sequence[Value], how: Callable[..., Any], axis: int) -> Any:
    """Joins the arrays as the NumPy function `how` does, which is shown the entries' places."""
    graph = _graph_in(arrays)
    if graph is None:
        return how(arrays, axis)
    operands = [_operand(array) for array in arrays]
    nodes = [node_of(graph, operand) for operand in operands]
    whole = graph.concatenate(nodes)
    places = []
    start = 0
    for node in nodes:
        places.append(graph.places(node) + start)
        start += graph.nodes[node].size
    joined = graph.take(whole, how(places, axis))
    return _result(graph, joined, how([_stand_in(operand) for operand in operands], axis))


def stack(arrays: Sequence[Value], axis: int = 0) -> Any:
    """Joins numbers or arrays of one shape along a new axis, as `numpy.stack` does.

    Args:
        arrays: The n values, each of the same shape.
        axis: The place of the new axis, whose length is n, in the result's shape.
    """
    return _joined(arrays, np.stack, axis)


def concatenate(arrays: Sequence[Value], axis: int = 0) -> Any:
    """Joins arrays along an axis that they have, as `numpy.concatenate` does.

    Args:
        arrays: The arrays, whose shapes agree in all other axes.
        axis: The axis whose lengths add up.
    """
    return _joined(arrays, np.concatenate, axis)


def reshape(x: Value, shape: Shape) -> Any:
    """Gives the entries of x another shape, in which one length may be −1 for all the rest."""
    return _rearranged(x, lambda entries: entries.reshape(shape))


def roll(x: Value, shift: int, axis: int | None = None) -> Any:
    """Moves the entries of x onwards, and those that pass the end round to the start.

    Args:
        x: The array, whose shape the result has.
        shift: By how many places the entries move. It must be a constant.
        axis: The axis along which they move. With None, they move through the flattened array.
    """
    return _rearranged(x, lambda entries: np.roll(entries, shift, axis))


def sum(x: Value, axis: int | None = None) -> Any:
    """The sum of x along one axis, which the result lacks, or of all entries if `axis` is None."""
    operand = _operand(x)
    if not isinstance(operand, Traced):
        return np.sum(operand, axis)
    # The graph sums only over the last axis.
    if axis is None or not operand.shape:
        terms = operand.rearranged(np.ravel)
    else:
        terms = operand.rearranged(lambda entries: np.moveaxis(entries, axis, -1))
    graph = operand.graph
    with np.errstate(all="ignore"):
        return _result(graph, graph.sum(node_of(graph, terms)), operand.stand_in.sum(axis))


def mean(x: Value, axis: int | None = None) -> Any:
    """The mean of x along one axis, which the result lacks, or of all entries if `axis` is None."""
    operand = _operand(x)
    shape = np.shape(operand)
    return sum(operand, axis) / (math.prod(shape) if axis is None else shape[axis])


def matmul(a: Value, b: Value) -> Any:
    """The product a @ b of vectors or matrices. A traced one has no further axes.

    Args:
        a: A vector of shape (n,), or a matrix of shape (m, n).
        b: A vector of shape (n,), or a matrix of shape (n, k).

    Returns:
        A number, or an array of shape (m,), (k,) or (m, k).
    """
    graph = _graph_in([a, b])
    operands = [_operand(a), _operand(b)]
    if graph is None:
        return np.matmul(*operands)
    nodes = [node_of(graph, operand) for operand in operands]
    left, right = map(graph.shape, nodes)
    if not {len(left), len(right)} <= {1, 2} or left[-1] != right[0]:
        raise ValueError(f"@ takes vectors and matrices that fit, not shapes {left} and {right}")
    node = graph.matmul(*nodes)
    dtype = np.result_type(*(np.asarray(_stand_in(operand)) for operand in operands))
    if dtype.kind == "b":  # a sum of masks holds if any of them does
        node = graph.apply("less", graph.constant(0.5), node)
    return Traced(graph, node, np.zeros(graph.shape(node), dtype)[()])


_logical_not = _elementwise("logical_not")

sin = _elementwise("sin")
cos = _elementwise("cos")
tan = _elementwise("tan")
asin = _elementwise("asin")
acos = _elementwise("acos")
atan = _elementwise("atan")
atan2 = _elementwise("atan2")
sinh = _elementwise("sinh")
cosh = _elementwise("cosh")
tanh = _elementwise("tanh")
exp = _elementwise("exp")
log = _elementwise("log")
log10 = _elementwise("log10")
sqrt = _elementwise("sqrt")
abs = _elementwise("abs")
sign = _elementwise("sign")
minimum = _elementwise("minimum")
maximum = _elementwise("maximum")
where = _elementwise("where")
