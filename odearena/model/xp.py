"""Traced values, and the few array functions on which all others are built.

odearena calls a model's functions with traced values, on which each call of a function here adds
to the graph. On plain numbers and NumPy arrays these functions are NumPy's own, so the same model
can be called by hand. A result is traced if any argument is, and has the shape that NumPy gives.

NumPy's own functions work on traced values too, by the rules in the package `numpy_rules`.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from odearena.model.arrays import Indices, read_only
from odearena.model.graph import Graph, Shape
from odearena.model.masked import Masked, NoRuleError, Positions, under_mask
from odearena.model.memory import Memory
from odearena.model.operations import COMPARISONS, OPERATIONS, meaning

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

# What each function of NumPy, SciPy or `math` does on traced values. numpy_rules/table.py fills it.
RULES: dict[Any, Callable[..., Any]] = {}
# While the branches of a function are visited, this says whether a traced condition holds.
DECIDER: ContextVar[Callable[["Traced"], bool]] = ContextVar("decider")

# The methods of an array that mean the same as NumPy's function of that name.
_METHODS = {
    *("all", "any", "argmax", "argmin", "clip", "conj", "conjugate", "cumprod", "cumsum"),
    *("diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round"),
    *("squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
}


def elementwise(op: str, *, swap: bool = False) -> Callable[..., Any]:
    """The function of one operation in the table. With `swap`, it reverses its arguments."""
    arity = OPERATIONS[op].arity

    def function(*args: Value) -> Any:
        for arg in args:
            if isinstance(arg, Masked):
                return arg.applied(function, args)
            if _takes_over(arg):
                return NotImplemented
        if swap:
            args = args[::-1]
        graph = graph_in(args)
        if graph is None:
            return _on_numbers(op, args)
        if len(args) != arity:
            raise TypeError(f"{op} takes {arity} argument(s), not {len(args)}")
        operands = [_finite_bound(op, as_operand(arg)) for arg in args]
        stand_ins = [stand_in_of(operand) for operand in operands]
        if not all(map(np.size, stand_ins)):
            return _on_numbers(op, stand_ins)
        node = _applied(graph, op, operands)
        with np.errstate(all="ignore"):
            return _result(graph, node, _on_numbers(op, stand_ins))

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"NumPy's `{op}`, entry by entry, for traced values and plain numbers."
    return function


def _takes_over(operand: Any) -> bool:
    """Whether it asks, in NumPy's way, that an array leaves the operators to it."""
    return getattr(type(operand), "__array_ufunc__", True) is None


def _finite_bound(op: str, operand: Any) -> Any:
    """The graph has no infinity, so a huge number takes its place as a bound."""
    if op not in ("minimum", "maximum", *COMPARISONS) or not is_constant(operand):
        return operand
    values = np.asarray(as_plain(operand))
    if values.dtype.kind != "f" or not np.isinf(values).any():
        return operand
    return np.clip(values, -1e150, 1e150, dtype=float)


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


def _bitwise(op: str, on_numbers: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """The method for `&` or `|`. NumPy refuses a real number there, but here any but 0 holds."""
    logical = elementwise(op)

    def method(self: "Traced", other: Any) -> Any:
        other = as_operand(other)
        if np.result_type(self.dtype, np.asarray(stand_in_of(other))).kind not in "iu":
            return logical(self, other)
        if isinstance(other, Traced) or not is_mask(self):
            raise TypeError("in NumPy, & and | of whole numbers go bit by bit; use them on masks")
        return where(self, on_numbers(np.True_, other), on_numbers(np.False_, other))[()]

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

    def __init__(self, graph: Graph, node: int, stand_in: Any = None) -> None:
        self.graph = graph
        self.stand_in = np.zeros(graph.shape(node))[()] if stand_in is None else stand_in
        self._node = node
        self._memory = Memory(graph, node)
        self._view: Indices | None = None  # its places in the memory, unless it owns that
        self._writes = 0  # to the memory, when `_node` was read from it

    __add__ = elementwise("add")
    __radd__ = elementwise("add", swap=True)
    __sub__ = elementwise("subtract")
    __rsub__ = elementwise("subtract", swap=True)
    __mul__ = elementwise("multiply")
    __rmul__ = elementwise("multiply", swap=True)
    __truediv__ = elementwise("divide")
    __rtruediv__ = elementwise("divide", swap=True)
    __pow__ = elementwise("power")
    __rpow__ = elementwise("power", swap=True)
    __lt__ = elementwise("less")
    __gt__ = elementwise("less", swap=True)
    __le__ = elementwise("less_equal")
    __ge__ = elementwise("less_equal", swap=True)
    __eq__ = elementwise("equal")
    __ne__ = elementwise("not_equal")
    __and__ = __rand__ = _bitwise("logical_and", operator.and_)
    __or__ = __ror__ = _bitwise("logical_or", operator.or_)
    __neg__ = elementwise("negative")
    __abs__ = elementwise("abs")

    __imod__ = _in_place(operator.mod)
    __ifloordiv__ = _in_place(operator.floordiv)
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

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(arg, Masked) for arg in args):
            return NotImplemented
        return by_rule(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return by_rule(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(by_rule, getattr(np, name), self)
        if not name.startswith("_") and hasattr(np.ndarray, name) and is_constant(self):
            return getattr(read_only(np.asarray(self)), name)
        raise AttributeError(f"a traced value has no attribute {name!r}", name=name, obj=self)

    def __mod__(self, other: Any) -> Any:
        return by_rule(np.remainder, self, other)

    def __rmod__(self, other: Any) -> Any:
        return by_rule(np.remainder, other, self)

    def __floordiv__(self, other: Any) -> Any:
        return by_rule(np.floor_divide, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return by_rule(np.floor_divide, other, self)

    def __divmod__(self, other: Any) -> Any:
        return by_rule(np.divmod, self, other)

    def __xor__(self, other: Any) -> Any:
        return by_rule(np.bitwise_xor, self, other)

    def __round__(self, digits: int | None = None) -> Any:
        rounded = by_rule(np.round, self, digits or 0)
        return rounded.astype(int) if digits is None else rounded

    def __pos__(self) -> "Traced":
        return Traced(self.graph, self.node, +self.stand_in)

    def __matmul__(self, other: Any) -> Any:
        return NotImplemented if _takes_over(other) else matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __getitem__(self, key: Any) -> Any:
        key = key.mask if isinstance(key, Positions) else key
        if isinstance(key, Traced) and not is_constant(key):
            if key.dtype.kind == "i":
                return by_rule(np.take, self, key, axis=0)
            if is_mask(key) and key.shape == self.shape:
                return Masked(self.copy(), key.copy())
        key = _constant_key(key)
        return self.rearranged(lambda entries: entries[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(self.stand_in, np.ndarray):
            raise TypeError("a single number has no entries to assign to")
        key = key.mask if isinstance(key, Positions) else key
        is_varying_mask = isinstance(key, Traced) and is_mask(key) and not is_constant(key)
        if is_varying_mask and key.shape == self.shape:
            value = where(key, converted(under_mask(as_operand(value), key), self.dtype), self)
            key = ...
        value = converted(as_operand(value), self.dtype)
        key = _constant_key(key)
        self.stand_in[key] = stand_in_of(value)  # so that NumPy refuses what does not fit
        if not np.size(self._places[key]):
            return
        node = value.node if isinstance(value, Traced) else node_of(self.graph, value)
        self._memory.write(self._places[key], node)

    def __len__(self) -> int:
        return len(self.stand_in)

    def __iter__(self) -> Iterator["Traced"]:
        return (self[k] for k in range(len(self)))

    def __bool__(self) -> bool:
        bool(self.stand_in)  # so that NumPy refuses an array of several entries
        decide = DECIDER.get(None)
        return bool(as_plain(self)) if decide is None or is_constant(self) else decide(self)

    # Only a constant has a plain value.
    def __float__(self) -> float:
        return float(as_plain(self))

    def __int__(self) -> int:
        return int(as_plain(self))

    def __index__(self) -> int:
        return operator.index(as_plain(self))

    def __hash__(self) -> int:
        return hash(as_plain(self))

    def __complex__(self) -> complex:
        return complex(as_plain(self))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        return np.asarray(as_plain(self), dtype)

    def __format__(self, spec: str) -> str:
        return format(as_plain(self), spec) if is_constant(self) else "(a traced value)"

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
    def is_written(self) -> bool:
        """Whether anything was assigned to it or to one of its views."""
        return bool(self._memory.writes)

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
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def real(self) -> "Traced":
        return self

    @property
    def T(self) -> Any:
        return self.rearranged(np.transpose)

    @property
    def mT(self) -> Any:
        return self.rearranged(np.matrix_transpose)

    def copy(self, order: Any = "C") -> "Traced":
        return Traced(self.graph, self.node, self.stand_in.copy(order))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        is_cut = np.dtype(dtype).kind in "iu" and self.dtype.kind == "f"
        if is_cut:
            whole = by_rule(np.trunc, self)
            return Traced(self.graph, whole.node, np.zeros_like(self.stand_in, dtype)[()])
        return converted(self.copy("K") if copy else self, dtype)

    def reshape(self, *shape: Any, order: Any = "C") -> Any:
        return self.rearranged(lambda entries: entries.reshape(*shape, order=order))

    def transpose(self, *axes: Any) -> Any:
        return self.rearranged(lambda entries: entries.transpose(*axes))

    def flatten(self, order: Any = "C") -> Any:
        return self.ravel(order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self, *index: int) -> Any:
        return self.rearranged(lambda entries: np.array(entries.item(*index), entries.dtype)[()])

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.shape else self

    def rearranged(self, how: Callable[[Any], Any]) -> Any:
        """The entries that `how` would pick from a NumPy array. If that is a view, so is this.

        The graph has no empty arrays, so a result without entries is NumPy's own.
        """
        graph = self.graph
        places = how(self._places)
        if not np.size(places):
            return np.empty(np.shape(places), self.dtype)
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


def by_rule(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a library's function on traced values. Without a rule, they must all be constants."""
    out = kwargs.pop("out", None)
    if isinstance(function, np.ufunc) and len(args) == function.nin + 1:
        out = args[-1]
        args = args[:-1]
    mask = kwargs.pop("where", True) if isinstance(function, np.ufunc) else True
    dtype = kwargs.pop("dtype", None) if isinstance(function, np.ufunc) else None
    if dtype is not None:
        args = tuple(converted(as_operand(arg), dtype) for arg in args)
    result = _result_of(function, args, kwargs)
    if out is None:
        return result if mask is True else where(mask, result, 0)
    (target,) = out if isinstance(out, tuple) else [out]
    target[...] = result if mask is True else where(mask, result, target)
    return target


def _result_of(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = [*args, *kwargs.values()]
    if function in RULES:
        try:
            return RULES[function](*args, **kwargs)
        except TypeError:  # such as a keyword that the rule lacks
            if not is_constant(given):
                raise
    elif not is_constant(given):
        raise NoRuleError
    return on_constants(function, args, kwargs)


def on_constants(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The library's own result for traced values that are all constants."""

    def plain(value: Any) -> Any:
        """It is a copy, so a function that writes to it must fail."""
        is_array = isinstance(value, Traced) and value.shape
        return read_only(as_plain(value)) if is_array else as_plain(value)

    result = function(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})
    graph = graph_in([*args, *kwargs.values()])
    return held(graph, result) if graph else result


def held(graph: Graph, value: Any) -> Any:
    """A NumPy array as a traced constant, to which traced values can be assigned.

    Any other value is given as it is.
    """
    if type(value) is not np.ndarray or value.dtype.kind not in "bif" or not value.size:
        return value
    return Traced(graph, graph.array(value), np.zeros_like(value))


def is_constant(value: Any) -> bool:
    """Whether the value, or each one in a list, is the same for all states and parameters."""
    if isinstance(value, list | tuple):
        return all(map(is_constant, value))
    return not isinstance(value, Traced) or not value.graph.depends_on([value.node])


def as_plain(value: Any) -> Any:
    """The value with NumPy's own in place of each traced one, which must be a constant."""
    if type(value) in (list, tuple):
        return type(value)(map(as_plain, value))
    if not isinstance(value, Traced):
        return value
    if not is_constant(value):
        raise NoRuleError("that needs a plain number where the model has one that varies")
    graph = value.graph

    def folded(node: int, args: list[int]) -> int | None:
        op = graph.nodes[node].op
        return graph.array(meaning(op)(*map(graph.values, args))) if op in OPERATIONS else None

    (node,) = graph.rewrite([value.node], folded)
    return np.array(graph.values(node), value.dtype)[()]


def graph_in(value: object) -> Graph | None:
    """The graph of a traced value, or of the first one in a list. A constant has none."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return next(filter(None, map(graph_in, value)), None)
    return value.graph if isinstance(value, Traced) else None


def as_operand(value: Any) -> Any:
    """A list with traced values in it is stacked, as NumPy makes an array of a list."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    return stack(value) if isinstance(value, list | tuple) and graph_in(value) else value


def stand_in_of(operand: Any) -> Any:
    """A Python number is left as it is, since NumPy gives it the other operand's type."""
    if isinstance(operand, Traced):
        return operand.stand_in
    return operand if isinstance(operand, int | float | np.generic) else np.asarray(operand)


def _result(graph: Graph, node: int, stand_in: Any) -> Traced:
    """The traced value of a node, in the shape and the type that NumPy gave its stand-in."""
    if stand_in.dtype.kind == "i":  # NumPy refuses a whole number's power if that is negative
        stand_in *= 0
    return Traced(graph, graph.broadcast(node, stand_in.shape), stand_in)


def _constant_key(key: Any) -> Any:
    if not is_constant(key):
        raise NoRuleError("an index should be a constant; to choose by a mask, use np.where")
    return as_plain(key)


def is_mask(value: Any) -> bool:
    """Whether a traced value or a constant holds truth values."""
    return np.asarray(stand_in_of(as_operand(value))).dtype.kind == "b"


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
    value = as_operand(value)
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


def rearranged(x: Any, how: Callable[[Any], Any]) -> Any:
    """The entries of a traced or plain value that `how` picks from a NumPy array."""
    x = as_operand(x)
    return x.rearranged(how) if isinstance(x, Traced) else how(np.asarray(x))


def joined(arrays: Sequence[Value], how: Callable[[list[Any]], Any]) -> Any:
    """Joins the arrays as `how` joins a list of NumPy's. It is shown the entries' places."""
    graph = graph_in(arrays)
    operands = [as_operand(array) for array in arrays]
    if graph is None:
        return how(operands)
    stand_ins = [stand_in_of(operand) for operand in operands]
    nodes = [node_of(graph, operand) for operand in operands if np.size(stand_in_of(operand))]
    whole = graph.concatenate(nodes)
    places = []
    start = 0
    for stand_in in stand_ins:
        places.append(np.arange(start, start + np.size(stand_in)).reshape(np.shape(stand_in)))
        start += np.size(stand_in)
    return _result(graph, graph.take(whole, how(places)), how(stand_ins))


def stack(arrays: Sequence[Value], axis: int = 0) -> Any:
    """Joins numbers or arrays of one shape along a new axis, as `numpy.stack` does.

    Args:
        arrays: The n values, each of the same shape.
        axis: The place of the new axis, whose length is n, in the result's shape.
    """
    return joined(arrays, lambda parts: np.stack(parts, axis))


def concatenate(arrays: Sequence[Value], axis: int = 0) -> Any:
    """Joins arrays along an axis that they have, as `numpy.concatenate` does.

    Args:
        arrays: The arrays, whose shapes agree in all other axes.
        axis: The axis whose lengths add up.
    """
    return joined(arrays, lambda parts: np.concatenate(parts, axis))


def reshape(x: Value, shape: Shape) -> Any:
    """Gives the entries of x another shape, in which one length may be −1 for all the rest."""
    return rearranged(x, lambda entries: entries.reshape(shape))


def roll(x: Value, shift: int, axis: int | None = None) -> Any:
    """Moves the entries of x onwards, and those that pass the end round to the start.

    Args:
        x: The array, whose shape the result has.
        shift: By how many places the entries move. It must be a constant.
        axis: The axis along which they move. With None, they move through the flattened array.
    """
    return rearranged(x, lambda entries: np.roll(entries, shift, axis))


def sum(x: Value, axis: int | None = None) -> Any:
    """The sum of x along one axis, which the result lacks, or of all entries if `axis` is None."""
    operand = as_operand(x)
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
    operand = as_operand(x)
    shape = np.shape(operand)
    return sum(operand, axis) / (math.prod(shape) if axis is None else shape[axis])


def matmul(a: Value, b: Value) -> Any:
    """The product a @ b of vectors or matrices, or of stacks of matrices.

    Args:
        a: A vector of shape (n,), or a matrix of shape (m, n).
        b: A vector of shape (n,), or a matrix of shape (n, k).

    Returns:
        A number, or an array of shape (m,), (k,) or (m, k).
    """
    graph = graph_in([a, b])
    operands = [as_operand(a), as_operand(b)]
    if graph is None:
        return np.matmul(*operands)
    nodes = [node_of(graph, operand) for operand in operands]
    left, right = map(graph.shape, nodes)
    if left and right and max(len(left), len(right)) > 2:
        np.matmul(*map(stand_in_of, operands))  # so that NumPy refuses what does not fit
        rows = "i" if len(left) > 1 else ""
        columns = "k" if len(right) > 1 else ""
        return by_rule(np.einsum, f"...{rows}j,...j{columns}->...{rows}{columns}", *operands)
    if not left or not right or left[-1] != right[0]:
        raise ValueError(f"@ takes vectors and matrices that fit, not shapes {left} and {right}")
    node = graph.matmul(*nodes)
    dtype = np.result_type(*(np.asarray(stand_in_of(operand)) for operand in operands))
    if dtype.kind == "b":  # a sum of masks holds if any of them does
        node = graph.apply("less", graph.constant(0.5), node)
    return Traced(graph, node, np.zeros(graph.shape(node), dtype)[()])


_logical_not = elementwise("logical_not")

sin = elementwise("sin")
cos = elementwise("cos")
tan = elementwise("tan")
asin = elementwise("asin")
acos = elementwise("acos")
atan = elementwise("atan")
atan2 = elementwise("atan2")
sinh = elementwise("sinh")
cosh = elementwise("cosh")
tanh = elementwise("tanh")
exp = elementwise("exp")
log = elementwise("log")
log10 = elementwise("log10")
sqrt = elementwise("sqrt")
abs = elementwise("abs")
sign = elementwise("sign")
minimum = elementwise("minimum")
maximum = elementwise("maximum")
where = elementwise("where")
