"""Turns part of a graph into straight-line Python for one framework.

The source is put together from operation names and numbers alone: no text of the user's is in it.
"""

import importlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import numpy as np

from odearena.model import array_ops
from odearena.model.graph import STRUCTURAL, VARIABLES, Graph, Node, meaning
from odearena.model.guard import guard_branches

Framework = Literal["numpy", "jax", "torch"]
Function = Callable[..., Any]

OPERATORS = {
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
# On single numbers, where `xp` is `math`.
SCALAR_SPELLINGS = {
    "abs": "abs({0})",
    "power": "xp.pow({0}, {1})",
    "sign": "1.0 if {0} > 0 else -1.0 if {0} < 0 else {0}",
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
    "where": "{1} if {0} else {2}",
    "logical_not": "not {0}",
    "chain": "{0} * {1} if {0} and {1} else 0.0",
    "expit": "xp.exp(min({0}, 0.0)) / (1 + xp.exp(-abs({0})))",
    "softplus": "max({0}, 0.0) + xp.log1p(xp.exp(-abs({0})))",
}
# Each from the package's top.
ACTIVATION_NAMES = {
    "jax": {"erf": "jax.lax.erf", "expit": "jax.nn.sigmoid", "softplus": "jax.nn.softplus"},
    "torch": {
        "erf": "torch.erf",
        "expit": "torch.sigmoid",
        "softplus": "torch.nn.functional.softplus",
    },
}


def array_module(framework: Framework) -> Any:
    return importlib.import_module(_DIALECTS[framework].module)


def generate(
    graph: Graph,
    roots: Sequence[int],
    signature: str,
    framework: Framework,
    *,
    rows: bool = False,
    leading: Collection[str] = (),
    parts: Sequence[int] | None = None,
) -> Function:
    """A function of the variables in `signature` (such as "t, y, p") that returns the roots.

    The variables in `leading` have leading axes that broadcast, and so has the result. With `rows`,
    all but `p` do. With `parts`, `p` is a tuple that holds the values of those nodes.
    """
    leading = {*leading, *(set(VARIABLES) - {"p"} if rows else ())}
    arrays = graph.has_arrays(roots)
    roots = guard_branches(graph, [graph.concatenate(roots)] if arrays else roots)
    function = _DIALECTS[framework](graph, signature, leading, parts).compile(roots)
    if framework != "numpy" or leading or arrays:
        return function
    return FloatsDialect(graph, signature, function).compile(roots)


def generate_for_lists(graph: Graph, roots: Sequence[int], signature: str) -> Function:
    """For a graph without arrays. It takes p, and u if it comes so, as a list, and gives one."""
    with_numpy = generate(graph, roots, signature, "numpy")
    return _Lists(graph, signature, with_numpy).compile(guard_branches(graph, roots))


class _Dialect:
    """Writes for an array library that spells things as NumPy does."""

    module = "numpy"

    def __init__(
        self,
        graph: Graph,
        signature: str,
        leading: Collection[str] = (),
        parts: Sequence[int] | None = None,
    ) -> None:
        self.graph, self.signature, self.parts = graph, signature, parts
        arguments = signature.split(", ")
        self.leading = [name for name in arguments if name in leading]
        # Whose dtype and device a constant gets, and whose leading axes the result has.
        self.like = next(name for name in ("y", "p", "t") if name in arguments)
        self.anchor = next((name for name in ("y", "p", "t") if name in self.leading), None)
        self.uses: dict[int, set[str]] = {}
        self.xp = importlib.import_module(self.module)
        self.names: dict[str, Any] = {"xp": self.xp, "inf": math.inf, "nan": math.nan}

    def compile(self, roots: Sequence[int]) -> Function:
        needed = [(node, self.graph.nodes[node]) for node in self.graph.needed(roots)]
        self.indexed = Counter(
            n.op for k, n in needed if n.op in VARIABLES[1:] and self.is_indexed(k)
        )
        lines = [line for vector in sorted(self.indexed) if (line := self.unpack(vector))]
        for position, node in needed:
            self.uses[position] = {node.op}.intersection(VARIABLES).union(
                *(self.uses[arg] for arg in node.args)
            )
            if node.op != "constant":
                lines.append(f"v{position} = {self.expression(position)}")
        whole = self.graph.shape(roots[0]) if roots else ()
        lines.append(f"return {self.vector(roots[0]) if whole else self.stack(roots)}")
        body = "".join(f"\n    {line}" for line in self.enclose(lines))
        exec(compile(f"def function({self.signature}):{body}", "<model>", "exec"), self.names)
        function: Function = self.names["function"]
        return function

    def is_indexed(self, variable: int) -> bool:
        return not self.graph.shape(variable) and variable not in (self.parts or ())

    def leads(self, node: int) -> bool:
        return not self.uses[node].isdisjoint(self.leading)

    def expression(self, position: int) -> str:
        node = self.graph.nodes[position]
        if self.parts and position in self.parts:
            return f"p[{self.parts.index(position)}]"
        if node.op in VARIABLES and not node.shape:
            return self.variable(node)
        if node.op == "matmul" and not self.leads(node.args[1]):
            return " @ ".join(map(self.operand, node.args))
        if node.op in VARIABLES:
            if node.shape == (length := self.graph.length(node.op),):
                return node.op
            function, operands = array_ops.take(self.xp, (length,), node.positions), [node.op]
        elif node.op == "array":
            function, operands = array_ops.constant(self.xp, node), [self.like]
        elif node.op in STRUCTURAL:
            args = [self.graph.nodes[arg] for arg in node.args]
            function = array_ops.structural(self.xp, node, args, [*map(self.leads, node.args)])
            operands = [*map(self.operand, node.args)]
        else:
            return self.operation(node)
        self.names[f"f{position}"] = function
        return f"f{position}({', '.join(operands)})"

    def enclose(self, lines: list[str]) -> list[str]:
        return lines

    def unpack(self, vector: str) -> str | None:
        return None

    def variable(self, node: Node) -> str:
        if node.op == "t":
            return "t"
        return f"{node.op}[{'..., ' if node.op in self.leading else ''}{node.value}]"

    def operand(self, node: int) -> str:
        value = self.graph.value(node)
        return f"v{node}" if value is None else f"({value!r})"

    def operands(self, node: Node, spell: Callable[[int], str] | None = None) -> list[str]:
        """A number with leading axes gets further ones, so as to broadcast against an array."""
        further = f"[...{', None' * len(node.shape)}]" if node.shape else ""
        return [
            (spell or self.operand)(arg) + further * (self.leads(arg) and not self.graph.shape(arg))
            for arg in node.args
        ]

    def operation(self, node: Node) -> str:
        operands = self.operands(node)
        if node.op in OPERATORS:
            return OPERATORS[node.op].format(*operands)
        if node.op == "chain" and self.module in ("jax.numpy", "torch"):  # as in their own autodiff
            return " * ".join(operands)
        if node.op == "power":
            exponent = self.graph.value(node.args[1])
            if exponent is not None and exponent.is_integer() and abs(exponent) < 100:
                return f"{operands[0]} ** {int(exponent)}"  # multiplies; a float would call pow
        return self.call(node)

    def call(self, node: Node) -> str:
        return f"{self.function(node.op)}({', '.join(self.operands(node))})"

    def function(self, op: str) -> str:
        package = self.module.partition(".")[0]
        self.names[package] = sys.modules[package]
        return ACTIVATION_NAMES.get(package, {}).get(op, f"xp.{op}")

    def vector(self, root: int) -> str:
        if self.anchor is None or self.anchor in self.uses[root]:
            return f"v{root}"
        self.names["with_lead"] = array_ops.with_lead
        return f"with_lead(xp, v{root}, {self.one_entry()}.shape)"

    def one_entry(self) -> str:
        return "t" if self.anchor == "t" else f"{self.anchor}[..., 0]"

    def stack(self, roots: Sequence[int]) -> str:
        entries = "".join(f"{self.operand(root)}, " for root in roots)
        nodes = [self.graph.nodes[root] for root in roots]
        if self.leading and nodes == [Node("y", value=k) for k in range(len(roots))]:
            return f"y[..., :{len(roots)}]"
        leading = {frozenset(self.uses[root].intersection(self.leading)) for root in roots}
        if len(leading) == 1 and self.anchor in leading.pop():  # so they have the result's shape
            return f"xp.stack(({entries}), axis=-1)"
        if self.leading:
            return f"xp.stack(xp.broadcast_arrays({entries}{self.one_entry()})[:-1], axis=-1)"
        return f"xp.array([{entries}], dtype={self.like}.dtype)"


class _Jax(_Dialect):
    module = "jax.numpy"


class NumPyDialect(_Dialect):
    def enclose(self, lines: list[str]) -> list[str]:
        # As in the other frameworks, a domain error is a silent NaN. In a solver's inner loop, the
        # caller sees to that once, and a function that only picks entries can make none.
        if self.parts is not None or not any(self.graph.nodes[node].args for node in self.uses):
            return lines
        return ["with xp.errstate(all='ignore'):", *(f"    {line}" for line in lines)]

    def variable(self, node: Node) -> str:
        return "xp.asarray(t)" if node.op == "t" else super().variable(node)

    def call(self, node: Node) -> str:
        self.names[node.op] = meaning(node.op)
        return super().call(node).removeprefix("xp.")


class FloatsDialect(_Dialect):
    """Python floats and `math`, several times faster than NumPy on single numbers."""

    module = "math"

    def __init__(self, graph: Graph, signature: str, with_numpy: Function) -> None:
        super().__init__(graph, signature)
        self.names |= {"array": np.array, "with_numpy": with_numpy}

    def enclose(self, lines: list[str]) -> list[str]:
        # `math` raises where NumPy gives NaN or infinity, from which a solver can step back.
        return [
            "try:",
            *(f"    {line}" for line in lines),
            "except (ArithmeticError, ValueError):",
            f"    return with_numpy({self.signature})",
        ]

    def unpack(self, vector: str) -> str | None:
        return f"{vector}_ = {vector}.tolist()"

    def variable(self, node: Node) -> str:
        return "float(t)" if node.op == "t" else f"{node.op}_[{node.value}]"

    def call(self, node: Node) -> str:
        if node.op in SCALAR_SPELLINGS:
            return SCALAR_SPELLINGS[node.op].format(*self.operands(node))
        return super().call(node)

    def stack(self, roots: Sequence[int]) -> str:
        return f"array([{', '.join(map(self.operand, roots))}])"


class _Lists(FloatsDialect):
    def enclose(self, lines: list[str]) -> list[str]:
        *attempt, fallback = super().enclose(lines)
        return [*attempt, "    u, p = array(u), array(p)", fallback]

    def unpack(self, vector: str) -> str | None:
        if vector == "u":
            return "u_ = u if type(u) is list else u.tolist()"
        return "p_ = p" if vector == "p" else super().unpack(vector)

    def stack(self, roots: Sequence[int]) -> str:
        return f"[{', '.join(map(self.operand, roots))}]"


class _Torch(_Dialect):
    module = "torch"

    def unpack(self, vector: str) -> str | None:
        # One unbind costs less than an index for each entry, unless few of many are used.
        is_sparse = self.graph.length(vector) > 16 + 4 * self.indexed[vector]
        apart = "movedim(-1, 0)" if is_sparse else "unbind(-1)"
        return f"{vector}_ = {vector} if type({vector}) is tuple else {vector}.{apart}"

    def variable(self, node: Node) -> str:
        return "t" if node.op == "t" else f"{node.op}_[{node.value}]"

    def tensor(self, node: int) -> str:
        """Torch's functions refuse a plain float, or take it for float32 on the CPU."""
        if self.graph.value(node) is None:
            return self.operand(node)
        return f"{self.like}.new_full((), {self.operand(node)})"

    def call(self, node: Node) -> str:
        if node.op == "power":
            return " ** ".join(self.operands(node))
        return f"{self.function(node.op)}({', '.join(self.operands(node, self.tensor))})"

    def stack(self, roots: Sequence[int]) -> str:
        entries = [
            self.tensor(root) + f".expand({self.like}.shape[:-1])" * self.falls_short(root)
            for root in roots
        ]
        return f"xp.stack([{', '.join(entries)}], dim=-1)"

    def falls_short(self, root: int) -> bool:
        """Of the result's leading axes, perhaps."""
        return self.anchor is not None and self.anchor not in self.uses[root]


_DIALECTS: dict[Framework, type[_Dialect]] = {"numpy": NumPyDialect, "jax": _Jax, "torch": _Torch}
