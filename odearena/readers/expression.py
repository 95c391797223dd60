"""Parses an expression into the graph. Only the grammar below is known, and nothing is run.

sum       = product {("+" | "-") product}
product   = signed {("*" | "/") signed}
signed    = ("+" | "-") signed | atom [("^" | "**") signed]
atom      = number | name | name "(" sum {"," sum} ")" | "(" sum ")"
          | "where" "(" condition "," sum "," sum ")"
condition = both {"or" both}
both      = test {"and" test}
test      = sum comparison sum {comparison sum} | "(" condition ")"
"""

import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import chain, pairwise, product, tee
from typing import NamedTuple

from odearena.base.errors import suggest
from odearena.model.graph import Graph, Shape
from odearena.model.operations import FUNCTIONS, OPERATIONS
from odearena.readers.limits import DEPTH

NAME = re.compile(r"[^\W\d]\w*")
# As Modelica has them: pump.flow or x[2].
QUALIFIED_NAME = re.compile(rf"{NAME.pattern}(?:\.{NAME.pattern}|\[[0-9]+(?:,[0-9]+)*\])*")

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
    rf"|(?P<name>{QUALIFIED_NAME.pattern})|(?P<symbol>\*\*|[<>=!]=|\S)"
)
_AS_TYPED = str.maketrans("−–×·", "--**")  # by a word processor
_ARITIES = {
    **{name: OPERATIONS[name].arity for name in FUNCTIONS},
    "min": 2,
    "max": 2,
    "where": 3,
}
_CONNECTIVES = ("and", "or")
_NO_DELAYS = "delays, fitted or not, are not supported; a chain of transit states can stand in"
_EXTREMES = {"min": "minimum", "max": "maximum"}
_COMPARISONS = {
    "<": "less",
    "<=": "less_equal",
    ">": "less",
    ">=": "less_equal",
    "==": "equal",
    "!=": "not_equal",
}


class ExpressionError(Exception):
    """The cause, and where in the expression. The caller knows the file and the key."""


class UnknownNameError(ExpressionError):
    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


class _Token(NamedTuple):
    kind: str | None
    text: str
    position: int


def parse(text: str, graph: Graph, names: Mapping[str, int], *, condition: bool = False) -> int:
    """The node for `text`. `names` are the user's, and win over `t` and `pi`.

    A `condition` comes to 1 where it holds, and else to 0.
    """
    known = ChainMap(names, {"t": graph.variable("t"), "pi": graph.constant(math.pi)})  # type: ignore[arg-type]
    parser = _Parser(text, graph, known)
    if condition:
        node = graph.apply("where", parser.condition(), graph.constant(1), graph.constant(0))
    else:
        node = parser.sum()
    parser.expect("")
    require_finite_parts(graph, node)
    return node


def names_in(text: str) -> list[str]:
    """Those that are not called as functions."""
    found, follows_value = [], False
    for token, after in pairwise(_tokens(text)):
        is_operator = follows_value and token.text in _CONNECTIVES
        if token.kind == "name" and after.text != "(" and not is_operator:
            found.append(token.text)
        follows_value = not is_operator and (token.kind != "symbol" or token.text == ")")
    return [*dict.fromkeys(found)]


def _tokens(text: str) -> Iterator[_Token]:
    for found in _TOKEN.finditer(text.translate(_AS_TYPED)):
        yield _Token(found.lastgroup, found.group(), found.start())
    yield _Token("end", "", len(text))


def require_finite_parts(graph: Graph, node: int) -> None:
    if (value := graph.not_finite(node)) is not None:
        raise ExpressionError(f"a constant part of it comes to {value}")


class _Parser:
    def __init__(self, text: str, graph: Graph, names: Mapping[str, int]) -> None:
        self.graph = graph
        self.names = names
        self.depth = 0
        self.tokens = _tokens(text)
        self.next = next(self.tokens)

    def advance(self) -> _Token:
        token, self.next = self.next, next(self.tokens, self.next)
        return token

    def take(self, *texts: str) -> str | None:
        return self.advance().text if self.next.text in texts else None

    def expect(self, text: str) -> None:
        if self.take(text) is None:
            raise self.unexpected(repr(text) if text else "an operator")

    def unexpected(self, wanted: str) -> ExpressionError:
        token = self.next
        if token.kind == "end":
            return ExpressionError(f"it ends where {wanted} should follow")
        message = f"expected {wanted} at character {token.position + 1}, found {token.text!r}"
        if token.text in _COMPARISONS:
            message += "; a comparison can only be the first argument of where(...)"
        return ExpressionError(message)

    def descend(self) -> None:
        self.depth += 1
        if self.depth > DEPTH:
            raise ExpressionError(f"it is nested more than {DEPTH} levels deep, which is the limit")

    def bracketed(self, depth: int) -> tuple[list[str], str]:
        """Looks ahead until `depth` open brackets close: what is inside, and what follows."""
        self.tokens, ahead = tee(self.tokens)
        inside, texts = [], (each.text for each in chain([self.next], ahead))
        for text in texts:
            if not 0 < (depth := depth + (text == "(") - (text == ")")) <= DEPTH:
                break
            inside.append(text)
        return inside, next(texts, "")

    def sum(self) -> int:
        node = self.product()
        while sign := self.take("+", "-"):
            node = self.graph.apply("add" if sign == "+" else "subtract", node, self.product())
        return node

    def product(self) -> int:
        node = self.signed()
        while sign := self.take("*", "/"):
            node = self.graph.apply("multiply" if sign == "*" else "divide", node, self.signed())
        return node

    def signed(self) -> int:
        self.descend()
        if sign := self.take("+", "-"):
            node = self.signed() if sign == "+" else self.graph.apply("negative", self.signed())
        else:
            node = self.atom()
            if self.take("^", "**"):
                node = self.graph.apply("power", node, self.signed())
        self.depth -= 1
        return node

    def atom(self) -> int:
        if self.take("("):
            node = self.sum()
            self.expect(")")
            return node
        if self.next.kind not in ("number", "name"):
            raise self.unexpected("a number, a name or '('")
        token = self.advance()
        if token.kind == "number":
            return self.graph.constant(float(token.text))
        if self.take("("):
            return self.call(token)
        array, _, index = token.text.removesuffix("]").partition("[")
        if token.text not in self.names and array in self.names and re.fullmatch("[0-9,]+", index):
            return self.entry(token, self.names[array], tuple(map(int, index.split(","))))
        if token.text not in self.names:
            raise UnknownNameError(
                f"unknown name {token.text!r} at character {token.position + 1}; "
                + suggest(token.text, self.names),
                token.text,
            )
        return self.names[token.text]

    def entry(self, token: _Token, array: int, index: tuple[int, ...]) -> int:
        shape = self.graph.shape(array)
        if len(index) > len(shape) or any(k >= n for k, n in zip(index, shape, strict=False)):
            raise ExpressionError(
                f"{token.text} at character {token.position + 1} is outside the shape {shape}; "
                "entries are counted from 0"
            )
        return self.graph.take(array, self.graph.places(array)[index])

    def call(self, function: _Token) -> int:
        name = function.text
        if name in ("delay", "lag") and name not in self.names:
            raise ExpressionError(_NO_DELAYS)
        varies = name in self.names and self.graph.depends_on([self.names[name]]) - {"p"}
        if varies and name not in _ARITIES and "t" in (inside := self.bracketed(1)[0]):
            where = f"{name}(...) at character {function.position + 1}"
            if inside == ["t"]:
                raise ExpressionError(f"{where} needs no argument; write {name} alone")
            raise ExpressionError(f"{where} asks for {name} at another time, and {_NO_DELAYS}")
        if name not in _ARITIES:
            advice = f"to multiply, write {name}*(...)" if name in self.names else None
            raise ExpressionError(
                f"unknown function {name!r} at character {function.position + 1}; "
                + (advice or suggest(name, _ARITIES))
            )
        args = [self.condition() if name == "where" else self.sum()]
        while self.take(","):
            args.append(self.sum())
        self.expect(")")
        if name in _EXTREMES and len(args) >= 2:
            return reduce(lambda a, b: self.graph.apply(_EXTREMES[name], a, b), args)
        if len(args) != _ARITIES[name]:
            raise ExpressionError(
                f"{name} at character {function.position + 1} takes {_ARITIES[name]} "
                f"argument{'s' * (_ARITIES[name] > 1)}, not {len(args)}"
            )
        return self.graph.apply(name, *args)

    def condition(self) -> int:
        node = self.both()
        while self.take("or"):
            node = self.graph.apply("logical_or", node, self.both())
        return node

    def both(self) -> int:
        node = self.test()
        while self.take("and"):
            node = self.graph.apply("logical_and", node, self.test())
        return node

    def test(self) -> int:
        # In (a + b) < c, the bracket holds only a sum.
        if self.next.text == "(" and self.bracketed(0)[1] in (",", ")", "", *_CONNECTIVES):
            self.advance()
            self.descend()
            node = self.condition()
            self.expect(")")
            self.depth -= 1
            return node
        left = self.sum()
        if self.next.text not in _COMPARISONS:
            raise self.unexpected("a comparison such as '<'")
        holds = self.graph.constant(1)
        while symbol := self.take(*_COMPARISONS):
            right = self.sum()
            sides = (right, left) if symbol.startswith(">") else (left, right)
            comparison = self.graph.apply(_COMPARISONS[symbol], *sides)
            holds = self.graph.apply("logical_and", holds, comparison)
            left = right
        return holds


def entry_names(name: str, shape: Shape, first: int = 0) -> list[str]:
    if not shape:
        return [name]
    axes = (map(str, range(first, first + size)) for size in shape)
    return [f"{name}[{','.join(at)}]" for at in product(*axes)]
