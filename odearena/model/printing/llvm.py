"""Prints part of a graph in LLVM's assembly language, as a loop over points.

Arrays are taken apart into single numbers. An operation's instructions are translated from its
spelling for Numba, so the table of operations needs no further column. A condition is 1 or 0.
"""

import ast
import math
import struct
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from odearena.model.graph import VARIABLES, Graph, Node
from odearena.model.operations import OPERATIONS, names_where

FUNCTION = "at_points"

_ARITHMETIC = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_COMPARISONS = {ast.Lt: "olt", ast.LtE: "ole", ast.Gt: "ogt", ast.Eq: "oeq", ast.NotEq: "une"}
# Python's own functions, and the one that is a single instruction. Any other is the C library's.
_INTRINSICS = {"min": "llvm.minimum.f64", "max": "llvm.maximum.f64", "sqrt": "llvm.sqrt.f64"}
_ALL_BUT_THE_SIGN = 2**63 - 1
# A `select` takes several times as long to compile as a product does. So `chain` has only as many
# as it needs, and these are its spellings by whether a and b are sure to be finite.
_CHAINS = {
    (True, True): "a * b",
    (True, False): "a * b if a else 0.0",
    (False, True): "a * b if b else 0.0",
    (False, False): "a * b if a and b else 0.0",
}
# These stay finite if their arguments do.
_FINITE = {
    *names_where(lambda operation: operation.is_regular or operation.is_exact),
    *VARIABLES,
    "chain",
    "constant",
    "take",
}


def literal(value: float) -> str:
    """LLVM takes a double's bits in hexadecimal."""
    return f"0x{struct.pack('>d', value).hex()}"


_ZERO = literal(0)
_ONE = literal(1)


class _Template:
    """The instructions of one spelling, with the fields {a}, {b} and {c}, and {n} for the result.

    Attributes:
        text: The instructions.
        callees: The number of arguments of each function that they call.
    """

    def __init__(self, spelling: str) -> None:
        self._lines: list[str] = []
        self.callees: dict[str, int] = {}
        last = self._value(ast.parse(spelling, mode="eval").body)
        self.text = "\n".join(self._lines).replace(last, "{n}")

    def _emit(self, instruction: str) -> str:
        name = f"{{n}}.{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _value(self, expression: ast.expr) -> str:
        match expression:
            case ast.Name(id=name):
                return f"{{{name}}}"
            case ast.Constant(value=float() | int() as number):
                return literal(number)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._emit(f"fneg double {self._value(operand)}")
            case ast.BinOp(left=a, op=ast.FloorDiv(), right=b):
                return self._call("floor", [self._value(ast.BinOp(a, ast.Div(), b))])
            case ast.BinOp(left=a, op=op, right=b) if type(op) in _ARITHMETIC:
                instruction = _ARITHMETIC[type(op)]
                return self._emit(f"{instruction} double {self._value(a)}, {self._value(b)}")
            case ast.Call(func=ast.Name(id="abs"), args=[a]):  # a call takes far longer to compile
                bits = self._emit(f"bitcast double {self._value(a)} to i64")
                bits = self._emit(f"and i64 {bits}, {_ALL_BUT_THE_SIGN}")
                return self._emit(f"bitcast i64 {bits} to double")
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args):
                return self._call(_INTRINSICS.get(name, name), [*map(self._value, args)])
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return self._select(test, self._value(body), self._value(otherwise))
        return self._select(expression, _ONE, _ZERO)

    def _call(self, callee: str, args: list[str]) -> str:
        self.callees[callee] = len(args)
        return self._emit(f"call double @{callee}({', '.join(f'double {arg}' for arg in args)})")

    def _select(self, test: ast.expr, if_true: str, if_false: str) -> str:
        """Each `select` follows one comparison, which then needs no branch in the machine code."""
        match test:
            case ast.BoolOp(ast.And(), [a, b]) | ast.BinOp(a, ast.BitAnd(), b):
                return self._select(a, self._select(b, if_true, if_false), if_false)
            case ast.BoolOp(ast.Or(), [a, b]) | ast.BinOp(a, ast.BitOr(), b):
                return self._select(a, if_true, self._select(b, if_true, if_false))
            case ast.UnaryOp(ast.Not(), a):
                return self._select(a, if_false, if_true)
            case ast.Compare(a, [op], [b]):
                comparison = f"{_COMPARISONS[type(op)]} double {self._value(a)}, {self._value(b)}"
            case ast.Name(name):
                comparison = f"une double {{{name}}}, {_ZERO}"
            case _:
                raise NotImplementedError(f"{ast.unparse(test)} has no translation for LLVM")
        holds = self._emit(f"fcmp {comparison}")
        return self._emit(f"select i1 {holds}, double {if_true}, double {if_false}")


_template = cache(_Template)
_SPELLINGS = {name: operation.spelling("numba") for name, operation in OPERATIONS.items()}


def operation_count(graph: Graph, nodes: Sequence[int]) -> int:
    """The number of operations on single numbers that the nodes come to."""
    count = 0
    for position in nodes:
        op, args, _, shape, _ = node = graph.nodes[position]
        if op in ("sum", "matmul"):
            count += node.size * graph.shape(args[0])[-1]
        else:
            count += node.size if shape else 1
    return count


class LlvmPrinter:
    """Prints `at_points(count, out, a, a_step, b, b_step, …)` for the variables a, b and so on.

    Each variable is a pointer to its entries at the first point, and its step is the number of
    doubles from one point to the next. The entries of the roots are written to `out`, point after
    point. `count` must be at least 1.

    Attributes:
        lengths: How many entries of each variable the function reads at a point.
        size: How many it writes.
    """

    def __init__(self, graph: Graph, variables: Sequence[str]) -> None:
        self._graph = graph
        self._variables = variables
        self._lines: list[str] = []
        self._callees: dict[str, int] = {}
        self._loaded: dict[tuple[str, int], str] = {}
        self._finite: set[int] = set()  # nodes
        self.lengths = dict.fromkeys(variables, 0)
        self.size = 0

    def module(self, roots: Sequence[int], needed: Sequence[int]) -> str:
        """The text of a module with the function. `needed` is what `Graph.needed` gives."""
        values: dict[int, Any] = {}  # an operand, or an array of them
        for position in needed:
            node = self._graph.nodes[position]
            is_regular = node.op in _FINITE and abs(node.value) < math.inf
            if is_regular and self._finite.issuperset(node.args):
                self._finite.add(position)
            values[position] = self._value(position, [values[arg] for arg in node.args])
        for root in roots:
            for operand in values[root].flat if self._graph.shape(root) else [values[root]]:
                place = f"%out.{self.size}"
                self._lines.append(f"{place} = getelementptr double, ptr %out.at, i64 {self.size}")
                self._lines.append(f"store double {operand}, ptr {place}")
                self.size += 1
        return "\n".join([*self._declarations(), *self._opening(), *self._lines, *_CLOSING])

    def _declarations(self) -> list[str]:
        return [
            f"declare double @{callee}({', '.join(['double'] * arity)})"
            for callee, arity in self._callees.items()
        ]

    def _opening(self) -> list[str]:
        arguments = "".join(f", ptr %{name}, i64 %{name}.step" for name in self._variables)
        lines = [
            f"define void @{FUNCTION}(i64 %count, ptr %out{arguments}) nounwind {{",
            "entry:",
            "br label %loop",
            "loop:",
            "%point = phi i64 [0, %entry], [%next, %loop]",
        ]
        steps = {name: f"%{name}.step" for name in self._variables} | {"out": str(self.size)}
        for name, step in steps.items():
            lines.append(f"%{name}.offset = mul i64 %point, {step}")
            lines.append(f"%{name}.at = getelementptr double, ptr %{name}, i64 %{name}.offset")
        return lines

    def _value(self, position: int, args: list[Any]) -> Any:
        node = self._graph.nodes[position]
        op = node.op
        if op in OPERATIONS:
            return self._elementwise(node, args)
        if op in VARIABLES and not node.shape:
            return self._load(op, int(node.value))
        match op:
            case "constant":
                return literal(node.value)
            case "array":
                return _operands([*map(literal, node.entries)], node)
            case "take":
                return _operands(np.ravel(args[0])[self._graph.positions(position)], node)
            case "concatenate":
                return np.concatenate(args)
            case "sum":
                rows = args[0].reshape(node.size, -1)
                return _operands([self._total(row) for row in rows], node)
            case "matmul":
                return self._product(node, *args)
        return _operands([self._load(op, int(place)) for place in node.positions.flat], node)

    def _elementwise(self, node: Node, args: list[Any]) -> Any:
        spelling = _SPELLINGS[node.op]
        if node.op == "chain":
            spelling = _CHAINS[node.args[0] in self._finite, node.args[1] in self._finite]
        elif node.op == "power" and self._graph.value(node.args[1]) == 2:
            spelling = "a * a"
        if not node.shape:
            return self._apply(spelling, *args)
        return _operands([self._apply(spelling, *entry) for entry in np.broadcast(*args)], node)

    def _apply(self, spelling: str, a: str, b: str = "", c: str = "") -> str:
        template = _template(spelling)
        if template.callees:
            self._callees |= template.callees
        name = f"%v{len(self._lines)}"
        self._lines.append(template.text.format(n=name, a=a, b=b, c=c))
        return name

    def _total(self, terms: Sequence[str]) -> str:
        return reduce(lambda a, b: self._apply("a + b", a, b), terms)

    def _product(self, node: Node, left: Any, right: Any) -> Any:
        inner = len(right)
        entries = [
            self._total([self._apply("a * b", a, b) for a, b in zip(row, column, strict=True)])
            for row in left.reshape(-1, inner)
            for column in right.reshape(inner, -1).T
        ]
        return _operands(entries, node)

    def _load(self, variable: str, place: int) -> str:
        if (variable, place) not in self._loaded:
            name = f"%{variable}{place}"
            self._lines.append(f"{name}.at = getelementptr double, ptr %{variable}.at, i64 {place}")
            self._lines.append(f"{name} = load double, ptr {name}.at")
            self._loaded[variable, place] = name
            self.lengths[variable] = max(self.lengths[variable], place + 1)
        return self._loaded[variable, place]


_CLOSING = (
    "%next = add i64 %point, 1",
    "%goes_on = icmp slt i64 %next, %count",
    "br i1 %goes_on, label %loop, label %exit",
    "exit:",
    "ret void",
    "}",
)


def _operands(entries: Any, node: Node) -> Any:
    """Lays operands out in the node's shape. A single one is returned as it is."""
    return np.array(entries, dtype=object).reshape(node.shape)[()]
