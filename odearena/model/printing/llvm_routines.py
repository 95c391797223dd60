"""Translates a module of numerical routines from Python to LLVM's assembly language.

Numba would do this too, but it takes seconds to compile and a quarter of a second even to load its
cache, which is longer than most references take. This takes milliseconds, because it knows only
the little that the reference's routines use, and because they say themselves what is a vector.

A routine is a function whose arguments are annotated with `int`, `float`, one of the four types
below, or a record, which is a NamedTuple of such. It may assign, index, branch and loop over a
`range`. It may call other routines, a `Kernel`, `abs`, `min`, `max`, `pow` and `ceil`. A variable
keeps the type of its first value, and no index is negative.
"""

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from odearena.model.arrays import Array, Indices
from odearena.model.printing.llvm import literal

LANES = 8

Floats = Array
Ints = Indices
Rows = Array  # of LANES numbers. `rows[i]` is a vector, and `rows[i, lane]` one number
Kernel = Callable[..., None]  # the function that `llvm.py` prints

_VECTOR = f"<{LANES} x double>"
_TYPES = {"int": "i64", "float": "double", "bool": "i1", "row": _VECTOR, "None": "void"}
_ELEMENTS = {"Floats": "float", "Ints": "int", "Rows": "row"}
_WIDENING = ["int", "float", "row"]
# For each operator, these are its instructions for whole numbers and for others.
_ARITHMETIC = {
    ast.Add: ("add nsw", "fadd"),
    ast.Sub: ("sub nsw", "fsub"),
    ast.Mult: ("mul nsw", "fmul"),
    ast.Div: ("", "fdiv"),
}
_COMPARISONS = {
    ast.Lt: ("icmp slt", "fcmp olt"),
    ast.LtE: ("icmp sle", "fcmp ole"),
    ast.Gt: ("icmp sgt", "fcmp ogt"),
    ast.GtE: ("icmp sge", "fcmp oge"),
    ast.Eq: ("icmp eq", "fcmp oeq"),
}
_DECLARATIONS = [
    "declare double @pow(double, double)",
    "declare double @ceil(double)",
    "declare double @llvm.fabs.f64(double)",
    f"declare {_VECTOR} @llvm.fabs.v{LANES}f64({_VECTOR})",
]


class _Value:
    """An operand. Its kind is as Python annotates it, and as text it has LLVM's type before it."""

    __slots__ = ("kind", "operand", "type")

    def __init__(self, operand: str, kind: str) -> None:
        self.operand = operand
        self.kind = kind
        self.type = _TYPES.get(kind, "ptr")

    def __str__(self) -> str:
        return f"{self.type} {self.operand}"


def translated(module: ModuleType) -> str:
    """Returns the text of an LLVM module that has a function for each of this module's."""
    statements = ast.parse(inspect.getsource(module)).body
    definitions = {s.name: s for s in statements if isinstance(s, ast.FunctionDef | ast.ClassDef)}
    functions = [
        _Routine(definition, definitions, vars(module)).text()
        for definition in definitions.values()
        if isinstance(definition, ast.FunctionDef)
    ]
    return "\n".join([*_DECLARATIONS, *functions])


def _kind(annotation: ast.expr | None) -> str:
    return annotation.id if isinstance(annotation, ast.Name) else "None"


@cache
def _fields(record: ast.ClassDef) -> dict[str, tuple[int, str]]:
    """Returns the number and the kind of each field."""
    fields = [field for field in record.body if isinstance(field, ast.AnnAssign)]
    return {
        getattr(field.target, "id", ""): (number, _kind(field.annotation))
        for number, field in enumerate(fields)
    }


def _assigned(statements: list[ast.stmt]) -> Iterator[str]:
    """Yields the name of a variable for each place at which it is set."""
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
                yield name
            case ast.If(_, body, otherwise):
                yield from _assigned(body + otherwise)
            case ast.For(ast.Name(name), _, body):
                yield from [name, name, *_assigned(body)]


class _Routine:
    """Translates one function. A variable that changes is on the stack, until LLVM moves it."""

    def __init__(
        self, function: ast.FunctionDef, definitions: dict[str, Any], constants: dict[str, Any]
    ) -> None:
        self._function = function
        self._definitions = definitions
        self._constants = constants
        self._variables: dict[str, str] = {}  # the kind of each that changes
        self._fixed: dict[str, _Value] = {}  # the others
        self._assignments = Counter(_assigned(function.body))
        self._lines: list[str] = []

    def text(self) -> str:
        function = self._function
        arguments = [_Value(f"%{a.arg}.given", _kind(a.annotation)) for a in function.args.args]
        for argument, value in zip(function.args.args, arguments, strict=True):
            self._assignments[argument.arg] += 1
            self._store(ast.Name(argument.arg), value)
        self._block(function.body)
        result = _TYPES[_kind(function.returns)]
        places = [f"%{name} = alloca {_Value('', k).type}" for name, k in self._variables.items()]
        linkage = "internal " if function.name.startswith("_") else ""
        listed = ", ".join(map(str, arguments))
        opening = f"define {linkage}{result} @{function.name}({listed}) nounwind {{"
        ending = "ret void" if result == "void" else "unreachable"
        return "\n".join([opening, "begin.0:", *places, *self._lines, ending, "}"])

    def _emit(self, kind: str, instruction: str) -> _Value:
        name = f"%v.{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return _Value(name, kind)

    # Statements.

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        number = len(self._lines)
        match statement:
            case ast.Expr(ast.Constant()):  # a docstring
                pass
            case ast.Expr(call):
                self._value(call)
            case ast.Assign([target], value):
                self._store(target, self._value(value))
            case ast.AugAssign(target, operator, value):
                self._store(target, self._value(ast.BinOp(target, operator, value)))
            case ast.Return(ast.expr() as value):
                self._lines += [f"ret {self._value(value)}", f"returned.{number}:"]
            case ast.If(test, body, otherwise):
                self._branch(test, f"then.{number}", f"else.{number}")
                self._block(body)
                self._lines += [f"br label %after.{number}", f"else.{number}:"]
                self._block(otherwise)
                self._lines += [f"br label %after.{number}", f"after.{number}:"]
            case ast.For(ast.Name() as counter, ast.Call(ast.Name("range"), [stop]), body):
                self._store(counter, _Value("0", "int"))
                step = ast.AugAssign(counter, ast.Add(), ast.Constant(1))
                self._loop(ast.Compare(counter, [ast.Lt()], [stop]), [*body, step])
            case _:
                raise self._unknown(statement)

    def _loop(self, test: ast.expr, body: list[ast.stmt]) -> None:
        number = len(self._lines)
        self._lines += [f"br label %loop.{number}", f"loop.{number}:"]
        self._branch(test, f"body.{number}", f"done.{number}")
        self._block(body)
        self._lines += [f"br label %loop.{number}", f"done.{number}:"]

    def _branch(self, test: ast.expr, if_true: str, if_false: str) -> None:
        condition = self._value(test)
        self._lines += [f"br {condition}, label %{if_true}, label %{if_false}", f"{if_true}:"]

    def _store(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            if self._assignments[target.id] == 1:
                self._fixed[target.id] = value
                return
            self._variables.setdefault(target.id, value.kind)
        place, kind = self._place(target)
        self._lines.append(f"store {self._widened(value, kind)}, ptr {place}, align 8")

    # Expressions.

    def _place(self, expression: ast.expr) -> tuple[str, str]:
        """Returns the address of a variable, a field or an entry, and the kind of what is there."""
        match expression:
            case ast.Name(name):
                return f"%{name}", self._variables[name]
            case ast.Attribute(owner, name):
                record = self._value(owner)
                number, kind = _fields(self._definitions[record.kind])[name]
                return self._offset(record, "int", _constant(number)).operand, kind
            case ast.Subscript(array, ast.Tuple([row, lane])):
                first = self._offset(self._value(array), "row", self._value(row))
                return self._offset(first, "float", self._value(lane)).operand, "float"
            case ast.Subscript(array, index):
                first = self._value(array)
                kind = _ELEMENTS[first.kind]
                return self._offset(first, kind, self._value(index)).operand, kind
        raise self._unknown(expression)

    def _offset(self, first: _Value, kind: str, index: _Value) -> _Value:
        return self._emit(first.kind, f"getelementptr {_TYPES[kind]}, {first}, {index}")

    def _value(self, expression: ast.expr) -> _Value:
        match expression:
            case ast.Name(name) if name not in self._variables:
                return self._fixed.get(name) or _constant(self._constants[name])
            case ast.Constant(value):
                return _constant(value)
            case ast.BinOp(left, operator, right):
                a, b = self._alike(self._value(left), self._value(right))
                instruction = _ARITHMETIC[type(operator)][a.kind != "int"]
                return self._emit(a.kind, f"{instruction} {a}, {b.operand}")
            case ast.Subscript(array, ast.Slice(ast.expr() as start, None, None)):
                first = self._value(array)
                return self._offset(first, _ELEMENTS[first.kind], self._value(start))
            case ast.UnaryOp(ast.USub(), operand):
                return self._value(ast.BinOp(ast.Constant(-1), ast.Mult(), operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self._emit("bool", f"xor {self._value(operand)}, true")
            case ast.BoolOp(operator, [first_test, *tests]):  # all are evaluated
                result = self._value(first_test)
                word = "and" if isinstance(operator, ast.And) else "or"
                for test in tests:
                    result = self._emit("bool", f"{word} {result}, {self._value(test).operand}")
                return result
            case ast.Compare(left, [comparison], [right]):
                a, b = self._alike(self._value(left), self._value(right))
                instruction = _COMPARISONS[type(comparison)][a.kind != "int"]
                return self._emit("bool", f"{instruction} {a}, {b.operand}")
            case ast.Call(function, args):
                return self._call(function, [*map(self._value, args)])
        place, kind = self._place(expression)
        return self._emit(kind, f"load {_Value('', kind).type}, ptr {place}, align 8")

    def _call(self, function: ast.expr, args: list[_Value]) -> _Value:
        listed = ", ".join(map(str, args))
        name = function.id if isinstance(function, ast.Name) else ""
        if name in ("max", "maximum", "min"):
            a, b = self._alike(*args)
            order = "olt" if name == "min" else "ogt"
            test = self._emit("bool", f"fcmp {order} {a}, {b.operand}")
            of_test = f"<{LANES} x i1>" if a.kind == "row" else "i1"
            return self._emit(a.kind, f"select {of_test} {test.operand}, {a}, {b}")
        if name == "abs":
            suffix = f"v{LANES}f64" if args[0].kind == "row" else "f64"
            return self._emit(args[0].kind, f"call {args[0].type} @llvm.fabs.{suffix}({listed})")
        if name in ("pow", "ceil"):
            return self._emit("float", f"call double @{name}({listed})")
        callee = f"@{name}" if name else self._value(function).operand
        kind = _kind(self._definitions[name].returns) if name else "None"
        if kind != "None":
            return self._emit(kind, f"call {_TYPES[kind]} {callee}({listed})")
        self._lines.append(f"call void {callee}({listed})")
        return _Value("", kind)

    def _alike(self, a: _Value, b: _Value) -> tuple[_Value, _Value]:
        if a.kind == b.kind:
            return a, b
        kind = max(a.kind, b.kind, key=_WIDENING.index)
        return self._widened(a, kind), self._widened(b, kind)

    def _widened(self, value: _Value, kind: str) -> _Value:
        """Makes a float of an int, and a row of a float, as far as the kind asks for."""
        if value.kind == "int" and kind != "int":
            value = self._emit("float", f"sitofp {value} to double")
        if value.kind == "float" and kind == "row":
            first = self._emit("row", f"insertelement {_VECTOR} poison, {value}, i64 0")
            everywhere = f"<{LANES} x i32> zeroinitializer"
            value = self._emit("row", f"shufflevector {first}, {_VECTOR} poison, {everywhere}")
        if value.kind != kind:
            raise TypeError(f"{self._function.name} gives {value.kind} where {kind} is needed")
        return value

    def _unknown(self, node: ast.AST) -> NotImplementedError:
        return NotImplementedError(f"{self._function.name}: cannot translate {ast.unparse(node)}")


def _constant(value: object) -> _Value:
    if isinstance(value, bool):
        return _Value(str(value).lower(), "bool")
    if isinstance(value, int):
        return _Value(str(value), "int")
    assert isinstance(value, float)
    return _Value(literal(value), "float")
