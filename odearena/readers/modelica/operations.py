"""Modelica's operators and built-in functions, on arrays of scalar nodes.

The rules are those of chapter 10 of the language's specification. What breaks one raises
ValueError, and the translator adds the line.
"""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Graph
from odearena.model.xp import Traced, node_of
from odearena.readers import limits

ELEMENTWISE = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("exp", "log", "log10", "sqrt", "abs", "sign"),
)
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
_MOST_ENTRIES = 100 * limits.STATES


class Operations:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def constants(self, values: Any) -> Indices:
        return np.asarray(np.vectorize(self._graph.constant, otypes=[np.intp])(values))

    def numbers(self, nodes: Indices) -> Any:
        values = [self._graph.value(int(node)) for node in nodes.flat]
        if None in values:
            raise ValueError("a size, index or range should not depend on what varies")
        return np.array(values, dtype=float).reshape(nodes.shape)

    def integers(self, nodes: Indices) -> Indices:
        if ((values := self.numbers(nodes)) % 1).any():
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

        return np.asarray(np.vectorize(one, otypes=[np.intp])(*values))

    def range(self, *nodes: Indices) -> Indices:
        """j:d:k is {j, j + d, ..., j + n d}, with n = floor((k − j) / d)."""
        start, step, end = (float(self.numbers(each)) for each in nodes)
        if not step:
            raise ValueError("a range's step should not be 0")
        # 0:0.1:0.3 reaches its end, though 0.3 / 0.1 rounds to just under 3.
        rounding = 4 * math.ulp(max(abs(start), abs(end))) / abs(step)
        count = max(math.floor((end - start) / step + rounding) + 1, 0)
        return self.constants(start + step * np.arange(_checked([count])[0]))

    def arithmetic(self, op: str, a: Indices, b: Indices) -> Indices:
        if op == "Mul" and a.ndim and b.ndim:
            return self._product(a, b)
        if op == "Exp" and a.ndim == 2 and not b.ndim and a.shape[0] == a.shape[1]:
            if (count := int(self.integers(b))) < 0:
                raise ValueError("a matrix's power should be 0 or more")
            return reduce(self._product, [a] * count, self.constants(np.eye(len(a))))
        is_dotted_only = (op == "Exp" and (a.ndim or b.ndim)) or (op == "Div" and b.ndim)
        if is_dotted_only:
            sign = "^" if op == "Exp" else "/"
            raise ValueError(f"{sign} is not defined for these arrays; for each entry, use .{sign}")
        if op.removesuffix("Elem") not in _ARITHMETIC:
            raise ValueError(f"the operation {op} is not supported")
        return self.each(_ARITHMETIC[op.removesuffix("Elem")], a, b)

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
                shape = _checked([int(self.integers(each)) for each in args])
                return np.broadcast_to(value, (*shape, *value.shape)).copy()
            case "linspace" if (count := int(self.integers(args[2]))) >= 2:
                shares = self.constants(np.linspace(0, 1, _checked([count])[0]))
                span = self.each("subtract", args[1], first)
                return self.each("add", first, self.each("multiply", span, shares))
            case "transpose" if first.ndim >= 2:
                return first.swapaxes(0, 1)
            case "cat":
                return np.concatenate(args[1:], axis=self._axis(first, args[1]))
            case "identity":
                return self.constants(np.eye(_checked([int(self.integers(first))] * 2)[0]))
            case "diagonal" if first.ndim == 1:
                return np.where(np.eye(len(first), dtype=bool), first, self._graph.constant(0))
            case "outerproduct" if first.ndim == args[1].ndim == 1:
                return self._product(first[:, None], args[1][None])
            case "cross" if first.shape == args[1].shape == (3,):
                a, b = ([np.roll(each, -k) for k in (1, 2)] for each in args)
                terms = (self.each("multiply", a[k], b[1 - k]) for k in (0, 1))
                return self.each("subtract", *terms)
            case "linspace" | "transpose" | "diagonal" | "outerproduct" | "cross":
                raise ValueError(f"{name}() is not defined for these sizes")
        if name in ELEMENTWISE:
            return self.each(name, *args)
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


def _checked(shape: list[int]) -> list[int]:
    if min(shape, default=0) < 0 or math.prod(shape) > _MOST_ENTRIES:
        raise ValueError(
            f"an array should have 0 to {_MOST_ENTRIES:,} entries, not the size {shape}"
        )
    return shape
