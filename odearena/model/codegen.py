"""Turns part of a graph into straight-line Python for one framework.

The source is put together from operation names and numbers alone: no text of the user's is in it.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from odearena.model.graph import VARIABLES, Graph, Node, meaning
from odearena.model.guard import guard_branches

Framework = Literal["numpy", "jax", "torch"]
Function = Callable[..., Any]

_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "logical_and": "{} & {}",
    "logical_or": "{} | {}",
}


def generate(
    graph: Graph, roots: Sequence[int], signature: str, framework: Framework, *, rows: bool = False
) -> Function:
    """A function of the variables in `signature` (such as "t, y, p") that returns the roots.

    With `rows`, every argument but `p` has a leading axis, and so has the result.
    """
    roots = guard_branches(graph, roots)
    if framework == "torch":
        return _Torch(graph, rows).compile(roots, signature)
    if framework == "jax":
        return _Jax(graph, rows).compile(roots, signature)
    arrays = _NumPy(graph, rows).compile(roots, signature)
    return arrays if rows else _Floats(graph, arrays).compile(roots, signature)


class _Dialect:
    """Writes for an array library that spells things as NumPy does."""

    module = "numpy"

    def __init__(self, graph: Graph, rows: bool) -> None:
        self.graph = graph
        self.rows = rows
        self.names: dict[str, Any] = {
            "xp": importlib.import_module(self.module),
            "inf": math.inf,
            "nan": math.nan,
        }

    def compile(self, roots: Sequence[int], signature: str) -> Function:
        needed = [(node, self.graph.nodes[node]) for node in self.graph.needed(roots)]
        vectors = sorted(self.graph.depends_on(roots))
        lines = [line for vector in vectors if (line := self.unpack(vector))]
        for position, node in needed:
            if node.op in VARIABLES:
                lines.append(f"v{position} = {self.variable(node)}")
            elif node.args:
                lines.append(f"v{position} = {self.operation(node)}")
        lines.append(f"return {self.stack(roots)}")
        body = "".join(f"\n    {line}" for line in self.enclose(lines, signature))
        exec(compile(f"def function({signature}):{body}", "<model>", "exec"), self.names)
        function: Function = self.names["function"]
        return function

    def enclose(self, lines: list[str], signature: str) -> list[str]:
        return lines

    def unpack(self, vector: str) -> str | None:
        return None

    def variable(self, node: Node) -> str:
        if node.op == "t":
            return "t"
        return f"{node.op}[{':, ' if self.rows and node.op != 'p' else ''}{node.value}]"

    def operand(self, node: int) -> str:
        value = self.graph.value(node)
        return f"v{node}" if value is None else f"({value!r})"

    def operation(self, node: Node) -> str:
        operands = [self.operand(arg) for arg in node.args]
        if node.op in _OPERATORS:
            return _OPERATORS[node.op].format(*operands)
        if node.op == "chain" and self.module in ("jax.numpy", "torch"):  # as in their own autodiff
            return " * ".join(operands)
        if node.op == "power":
            exponent = self.graph.value(node.args[1])
            if exponent is not None and exponent.is_integer() and abs(exponent) < 100:
                return f"{operands[0]} ** {int(exponent)}"  # multiplies; a float would call pow
        return self.call(node.op, node.args)

    def call(self, op: str, args: Sequence[int]) -> str:
        return f"xp.{op}({', '.join(map(self.operand, args))})"

    def stack(self, roots: Sequence[int]) -> str:
        entries = "".join(f"{self.operand(root)}, " for root in roots)
        if self.rows:
            return f"xp.stack(xp.broadcast_arrays({entries}t)[:-1], axis=-1)"
        return f"xp.array([{entries}], dtype=p.dtype)"


class _Jax(_Dialect):
    module = "jax.numpy"


class _NumPy(_Dialect):
    def enclose(self, lines: list[str], signature: str) -> list[str]:
        # As in the other frameworks, a domain error is a silent NaN.
        return ["with xp.errstate(all='ignore'):", *(f"    {line}" for line in lines)]

    def variable(self, node: Node) -> str:
        return "xp.asarray(t)" if node.op == "t" else super().variable(node)

    def call(self, op: str, args: Sequence[int]) -> str:
        self.names[op] = meaning(op)
        return super().call(op, args).removeprefix("xp.")


class _Floats(_Dialect):
    """Python floats and `math`, several times faster than NumPy on single numbers."""

    module = "math"
    _SPELLINGS = {  # noqa: RUF012
        "abs": "abs({0})",
        "power": "xp.pow({0}, {1})",
        "sign": "1.0 if {0} > 0 else -1.0 if {0} < 0 else {0}",
        "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
        "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
        "where": "{1} if {0} else {2}",
        "logical_not": "not {0}",
        "chain": "{0} * {1} if {0} and {1} else 0.0",
    }

    def __init__(self, graph: Graph, with_numpy: Function) -> None:
        super().__init__(graph, rows=False)
        self.names |= {"array": np.array, "with_numpy": with_numpy}

    def enclose(self, lines: list[str], signature: str) -> list[str]:
        # `math` raises where NumPy gives NaN or infinity, from which a solver can step back.
        return [
            "try:",
            *(f"    {line}" for line in lines),
            "except (ArithmeticError, ValueError):",
            f"    return with_numpy({signature})",
        ]

    def unpack(self, vector: str) -> str | None:
        return None if vector == "t" else f"{vector}_ = {vector}.tolist()"

    def variable(self, node: Node) -> str:
        return "float(t)" if node.op == "t" else f"{node.op}_[{node.value}]"

    def call(self, op: str, args: Sequence[int]) -> str:
        if op in self._SPELLINGS:
            return self._SPELLINGS[op].format(*map(self.operand, args))
        return super().call(op, args)

    def stack(self, roots: Sequence[int]) -> str:
        return f"array([{', '.join(map(self.operand, roots))}])"


class _Torch(_Dialect):
    module = "torch"

    def unpack(self, vector: str) -> str | None:
        # One unbind costs less than an index for each entry, forwards and backwards.
        return None if vector == "t" else f"{vector}_ = {vector}.unbind(-1)"

    def variable(self, node: Node) -> str:
        return "t" if node.op == "t" else f"{node.op}_[{node.value}]"

    def tensor(self, node: int) -> str:
        """Torch's functions refuse a plain float, or take it for float32 on the CPU."""
        if self.graph.value(node) is None:
            return self.operand(node)
        return f"p.new_full((), {self.operand(node)})"

    def call(self, op: str, args: Sequence[int]) -> str:
        if op == "power":
            return " ** ".join(map(self.operand, args))
        return f"xp.{op}({', '.join(map(self.tensor, args))})"

    def stack(self, roots: Sequence[int]) -> str:
        entries = "".join(f"{self.tensor(root)}, " for root in roots)
        if self.rows:
            return f"xp.stack(xp.broadcast_tensors({entries}t)[:-1], dim=-1)"
        return f"xp.stack([{entries}])"
