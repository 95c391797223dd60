"""Modelica's operators and built-in functions, on arrays of scalar nodes.

The rules are those of chapter 10 of the language's specification. What breaks one raises
ValueError, and the translator adds the line.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Graph
from odearena.model.operations import FUNCTIONS
from odearena.model.xp import Traced, node_of
from odearena.readers.modelica.limits import ARRAY_ENTRIES

REDUCTIONS = {"sum": "add", "product": "multiply", "min": "minimum", "max": "maximum"}
_ARITHMETIC = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Exp": "power"}
_REFUSED = {
    "delay": "delay() is not supported",
    **dict.fromkeys(
        ("sample", "pre", "edge", "change", "initial", "terminal"), "{}() needs events"
    ),
    **dict.fromkeys(
        ("floor", "ceil", "integer", "mod", "rem", "div"),
        "{}() causes events, which are not supported",
    ),
}
_OF_CONSTANTS: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "integer": np.floor,
    "ceil": np.ceil,
    "mod": np.mod,
    "rem": np.fmod,
    "div": lambda a, b: np.trunc(a / b),
}


class Operations:
    """It does at most `most` operations on single numbers."""

    def __init__(self, graph: Graph, most: int) -> None:
        self._graph = graph
        self._most = most
        self._spent = 0

    def require_room(self, count: int) -> None:
        if self._spent + count > self._most:
            raise ValueError(
                f"with its loops and arrays written out, the model is over the limit of "
                f"{self._most:,} operations"
            )

    def spend(self, count: int) -> None:
        """Called before the work that it counts."""
        self.require_room(count)
        self._spent += count

    def constants(self, values: Any) -> Indices:
        self.spend(np.size(values))
        nodes = [self._graph.constant(value) for value in np.ravel(values)]
        return np.array(nodes, dtype=np.intp).reshape(np.shape(values))

    def numbers(self, nodes: Indices) -> Any:
        values = [self._graph.value(int(node)) for node in nodes.flat]
        if None in values:
            raise ValueError("a size, index or range should not depend on what varies")
        return np.array(values, dtype=float).reshape(nodes.shape)

    def integers(self, nodes: Indices) -> Indices:
        values = self.numbers(nodes)
        if not (np.abs(values) < 2**63).all() or (values % 1).any():
            raise ValueError("a size, an index or a matrix's power should be a whole number")
        return np.asarray(values, dtype=np.intp)

    def each(self, op: str, *values: Any) -> Indices:
        """Unlike NumPy, Modelica stretches only a scalar."""
        if len(shapes := {np.shape(each) for each in values} - {()}) > 1:
            raise ValueError(f"the sizes {' and '.join(str([*x]) for x in sorted(shapes))} differ")
        conditions = len(values) if op.startswith("logical") else op == "where"

        def one(*nodes: int) -> int:
            traced = (Traced(self._graph, int(node)) for node in nodes)
            args = (node_of(self._graph, x, condition=k < conditions) for k, x in enumerate(traced))
            return self._graph.apply(op, *args)

        shape = shapes.pop() if shapes else ()
        self.spend(math.prod(shape))
        if not shape:
            return np.array(one(*values), dtype=np.intp)
        return np.asarray(np.vectorize(one, otypes=[np.intp])(*values))

    def range(self, *nodes: Indices) -> Indices:
        """j:d:k is {j, j + d, ..., j + n d}, with n = floor((k − j) / d)."""
        start, step, end = (float(self.numbers(each)) for each in nodes)
        if not step:
            raise ValueError("a range's step should not be 0")
        # 0:0.1:0.3 reaches its end, though 0.3 / 0.1 rounds to just under 3.
        rounding = 4 * math.ulp(max(abs(start), abs(end))) / abs(step)
        if not math.isfinite(steps := (end - start) / step + rounding):
            raise ValueError("a range should be finite")
        count = max(math.floor(steps) + 1, 0)
        return self.constants(start + step * np.arange(checked_shape([count])[0]))

    def arithmetic(self, op: str, a: Indices, b: Indices) -> Indices:
        if op == "Mul" and a.ndim and b.ndim:
            return self._product(a, b)
        if op == "Exp" and a.ndim == 2 and not b.ndim and a.shape[0] == a.shape[1]:
            if (count := int(self.integers(b))) < 0:
                raise ValueError("a matrix's power should be 0 or more")
            return self._power(a, count)
        is_dotted_only = (op == "Exp" and (a.ndim or b.ndim)) or (op == "Div" and b.ndim)
        if is_dotted_only:
            sign = "^" if op == "Exp" else "/"
            raise ValueError(f"{sign} is not defined for these arrays; for each entry, use .{sign}")
        if op.removesuffix("Elem") not in _ARITHMETIC:
            raise ValueError(f"the operation {op} is not supported")
        return self.each(_ARITHMETIC[op.removesuffix("Elem")], a, b)

    def _power(self, matrix: Indices, count: int) -> Indices:
        """Raises the matrix to a power by repeated squaring, from the highest bit down."""
        if not count:
            return self.constants(np.eye(len(matrix)))
        power = matrix
        for bit in f"{count:b}"[1:]:
            power = self._product(power, power)
            if bit == "1":
                power = self._product(power, matrix)
        return power

    def _product(self, a: Indices, b: Indices) -> Indices:
        if max(a.ndim, b.ndim) > 2 or a.shape[-1] != len(b):
            raise ValueError(f"the sizes {[*a.shape]} and {[*b.shape]} cannot be multiplied")
        pairs = np.broadcast_arrays(a[..., None] if b.ndim == 2 else a, b)
        return self.reduced("sum", np.moveaxis(self.each("multiply", *pairs), -b.ndim, 0))

    def reduced(self, name: str, terms: Indices) -> Indices:
        """Over the first axis."""
        if name == "product" and terms.ndim > 1:
            raise ValueError("product() takes scalar terms only")
        if len(terms):
            self.require_room(terms.size)
            return np.asarray(reduce(partial(self.each, REDUCTIONS[name]), terms))
        if name in ("min", "max"):
            raise ValueError(f"{name}() of an empty array is not supported")
        return self.constants(np.full(terms.shape[1:], name == "product"))

    def builtin(self, name: str, args: list[Indices]) -> Indices:
        first = args[0] if args else np.array(0)
        match name:
            case "min" | "max" if len(args) == 2:
                return self.each(REDUCTIONS[name], *args)
            case "sum" | "product" | "min" | "max":
                return self.reduced(name, first.ravel())
            case "size":
                sizes = self.constants(first.shape)
                return np.asarray(sizes[self._axis(args[1], first)]) if args[1:] else sizes
            case "zeros" | "ones" | "fill":
                value = args.pop(0) if name == "fill" else self.constants(name == "ones")
                shape = checked_shape([*(int(self.integers(each)) for each in args), *value.shape])
                return np.broadcast_to(value, shape).copy()
            case "linspace" if (count := int(self.integers(args[2]))) >= 2:
                shares = self.constants(np.linspace(0, 1, checked_shape([count])[0]))
                span = self.each("subtract", args[1], first)
                return self.each("add", first, self.each("multiply", span, shares))
            case "transpose" if first.ndim >= 2:
                return first.swapaxes(0, 1)
            case "cat":
                return np.concatenate(args[1:], axis=self._axis(first, args[1]))
            case "identity":
                return self.constants(np.eye(checked_shape([int(self.integers(first))] * 2)[0]))
            case "diagonal" if first.ndim == 1:
                is_diagonal = np.identity(checked_shape([len(first)] * 2)[0], bool)
                return np.where(is_diagonal, first, self._graph.constant(0))
            case "outerproduct" if first.ndim == args[1].ndim == 1:
                return self._product(first[:, None], args[1][None])
            case "cross" if first.shape == args[1].shape == (3,):
                a, b = ([np.roll(each, -k) for k in (1, 2)] for each in args)
                terms = (self.each("multiply", a[k], b[1 - k]) for k in (0, 1))
                return self.each("subtract", *terms)
            case "linspace" | "transpose" | "diagonal" | "outerproduct" | "cross":
                raise ValueError(f"{name}() is not defined for these sizes")
        if name in FUNCTIONS:
            return self.each(name, *args)
        if name in _OF_CONSTANTS:
            nodes = [int(node) for each in args for node in each.flat]
            if not self._graph.depends_on(nodes):
                with np.errstate(all="ignore"):
                    return self.constants(_OF_CONSTANTS[name](*map(self.numbers, args)))
        raise ValueError(_REFUSED.get(name, "{}() is not supported").format(name))

    def _axis(self, number: Indices, array: Indices) -> int:
        if not 1 <= (axis := int(self.integers(number))) <= array.ndim:
            raise ValueError(f"the array has no dimension {axis}")
        return axis - 1


def joined(elements: list[Indices], kind: str) -> Indices:
    """{a, b} adds an axis. [a, b; c, d] joins arrays, each promoted to two axes or more."""
    if kind == "Array":
        if len({each.shape for each in elements}) > 1:
            raise ValueError("the elements of an array differ in size")
        return np.array(elements, dtype=np.intp)
    axes = max(2, *(each.ndim for each in elements))
    promoted = [each.reshape(*each.shape, *[1] * (axes - each.ndim)) for each in elements]
    return np.concatenate(promoted, axis=int(kind == "Horizontal"))


def checked_shape(shape: list[int]) -> list[int]:
    if min(shape, default=0) < 0 or math.prod(shape) > ARRAY_ENTRIES:
        raise ValueError(
            f"an array should have 0 to {ARRAY_ENTRIES:,} entries, not the size {shape}"
        )
    return shape
