"""A formula of a table or of the model: a small graph whose leaves are identifiers."""

import math
from collections.abc import Callable, Collection
from functools import partial, reduce
from itertools import pairwise

from odearena.base.errors import InputError, suggest
from odearena.model.graph import Graph
from odearena.model.operations import CONDITIONS, FUNCTIONS, OPERATIONS

TIME = " time"  # no identifier has a space, and a model may have its own `time`
Lookup = Callable[[str], int]

# In MathML, `log` has a base, and the natural logarithm is `ln`.
_PLAIN = tuple(name for name in FUNCTIONS if OPERATIONS[name].arity == 1 and name != "log")
_RENAMED = {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "ln": "log"}
_RECIPROCALS = {"sec": "cos", "csc": "sin", "cot": "tan", "sech": "cosh", "csch": "sinh"}
_RECIPROCALS |= {"coth": "tanh"}
_FOLDED = {"plus": ("add", 0), "times": ("multiply", 1)}
_BINARY = {"minus": "subtract", "divide": "divide", "power": "power"}
_COMPARED = {"lt": "less", "leq": "less_equal", "eq": "equal", "neq": "not_equal"}
_ON_CONSTANTS: dict[str, Callable[..., float]] = {
    "floor": math.floor,
    "ceiling": math.ceil,
    "factorial": lambda x: math.gamma(x + 1),
    "rem": math.fmod,
    "quotient": lambda a, b: math.trunc(a / b),
}


class Formula:
    """Its functions have MathML's names."""

    def __init__(self, place: str) -> None:
        self.place, self.graph = place, Graph()
        self.names: list[str] = []
        self._leaves: dict[str, int] = {}
        self.root = self.graph.constant(0)

    @classmethod
    def of(cls, place: str, build: Callable[["Formula"], int]) -> "Formula":
        formula = cls(place)
        try:
            formula.root = build(formula)
        except RecursionError:
            raise formula.error("the formula is nested too deeply, or calls itself") from None
        return formula

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")

    def require_known(self, known: Collection[str]) -> None:
        for name in (name for name in self.names if name != TIME and name not in known):
            raise self.error(f"unknown identifier {name!r}; {suggest(name, known)}")

    def into(self, graph: Graph, lookup: Lookup) -> int:
        def leaf(node: int) -> int | None:
            each = self.graph.nodes[node]
            return lookup(self.names[int(each.value)]) if each.op == "p" else None

        return graph.copied(self.graph, [self.root], leaf)[0]

    def symbol(self, name: str) -> int:
        if name not in self._leaves:
            self._leaves[name] = self.graph.variable("p", len(self.names))
            self.names.append(name)
        return self._leaves[name]

    def constant(self, value: float) -> int:
        return self.graph.constant(value)

    def as_number(self, node: int) -> int:
        if self.graph.nodes[node].op not in CONDITIONS:
            return node
        return self.graph.apply("where", node, self.constant(1), self.constant(0))

    def as_condition(self, node: int) -> int:
        if self.graph.nodes[node].op in CONDITIONS:
            return node
        return self.graph.apply("not_equal", node, self.constant(0))

    def call(self, name: str, *args: int) -> int:
        if name == "piecewise":  # a value and its condition in turn, and then what holds otherwise
            found = self.as_number(args[-1]) if len(args) % 2 else self.constant(math.nan)
            for value, holds in reversed([*zip(args[::2], args[1::2], strict=False)]):
                branches = self.as_number(value), found
                condition = self.as_condition(holds)
                if not len(args) % 2:
                    (condition,) = self.graph.rewrite([condition], self._as_strict)
                found = self.graph.apply("where", condition, *branches)
            return found
        if name in ("and", "or", "xor", "not", "implies"):
            return self._logic(name, [*map(self.as_condition, args)])
        return self._arithmetic(name, [*map(self.as_number, args)])

    def _as_strict(self, node: int, args: list[int]) -> int | None:
        """So `a < b` and `a >= b` are one switch, and no solver lands between two pieces."""
        if self.graph.nodes[node].op != "less_equal":
            return None
        return self.graph.apply("logical_not", self.graph.apply("less", *args[::-1]))

    def _logic(self, name: str, args: list[int]) -> int:
        f = self.graph.apply
        match name, args:
            case "and" | "or", _:
                return reduce(partial(f, f"logical_{name}"), args, self.constant(name == "and"))
            case "not", [a]:
                return f("logical_not", a)
            case "implies", [a, b]:
                return f("logical_or", f("logical_not", a), b)
            case "xor", _:
                return reduce(partial(self.call, "neq"), args, self.constant(0))
        raise self.error(f"{name} cannot take {len(args)} arguments")

    def _arithmetic(self, name: str, args: list[int]) -> int:
        f, one, call = self.graph.apply, self.constant(1), self.call
        match name, args:
            case "plus" | "times", _:
                op, unit = _FOLDED[name]
                return reduce(partial(f, op), args, self.constant(unit))
            case "min" | "max", [_, *_]:
                return reduce(partial(f, f"{name}imum"), args)
            case "minus", [a]:
                return f("negative", a)
            case "minus" | "divide" | "power", [a, b]:
                return f(_BINARY[name], a, b)
            case "gt" | "geq", _:
                return call(f"l{name[1:]}", *args[::-1])
            case "lt" | "leq" | "eq" | "neq", [_, _, *_]:
                return call("and", *(f(_COMPARED[name], *pair) for pair in pairwise(args)))
            case "log", [base, a]:
                return f("divide", f("log", a), f("log", base))
            case "root", [degree, a]:
                is_square = self.graph.value(degree) == 2
                return f("sqrt", a) if is_square else f("power", a, f("divide", one, degree))
            case _, [a] if name in (*_PLAIN, *_RENAMED):
                return f(_RENAMED.get(name, name), a)
            case _, [a] if name in _RECIPROCALS:
                return f("divide", one, f(_RECIPROCALS[name], a))
            case _, [a] if name.startswith("arc") and name[3:] in _RECIPROCALS:
                return call(f"arc{_RECIPROCALS[name[3:]]}", f("divide", one, a))
            case "arcsinh" | "arccosh", [a]:
                square = f("add" if name == "arcsinh" else "subtract", f("multiply", a, a), one)
                return f("log", f("add", a, f("sqrt", square)))
            case "arctanh", [a]:
                ratio = f("divide", f("add", one, a), f("subtract", one, a))
                return f("multiply", self.constant(0.5), f("log", ratio))
        if name in _ON_CONSTANTS:
            try:
                return self.constant(_ON_CONSTANTS[name](*map(self.graph.value, args)))
            except (TypeError, ValueError, ArithmeticError):
                raise self.error(f"{name} is supported only of plain numbers") from None
        raise self.error(f"the function {name} with {len(args)} argument(s) is not supported")
