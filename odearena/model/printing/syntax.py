"""Python expressions as text, with brackets only where precedence needs them."""

import ast
import math
import re
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

# Python's precedence, from the expression that binds least to the one that binds most.
BRANCH, OR, AND, NOT, COMPARISON, BIT_OR, BIT_AND, SUM, PRODUCT, SIGN, POWER, ATOM = range(12)

# The characters of one expression. That leaves room for an indent and a name in 100 columns.
LONGEST = 72

_ARGUMENTS = "abc"
_PRECEDENCE: dict[type[ast.AST], int] = {
    ast.Or: OR,
    ast.And: AND,
    ast.Not: NOT,
    ast.BitOr: BIT_OR,
    ast.BitAnd: BIT_AND,
    ast.Add: SUM,
    ast.Sub: SUM,
    ast.Mult: PRODUCT,
    ast.Div: PRODUCT,
    ast.FloorDiv: PRODUCT,
    ast.MatMult: PRODUCT,
    ast.USub: SIGN,
    ast.Pow: POWER,
}


class Code(NamedTuple):
    """An expression, and the precedence of its outermost operator."""

    text: str
    precedence: int = ATOM

    def at_least(self, precedence: int) -> str:
        """Its text, in brackets if it would otherwise bind less than that."""
        return self.text if self.precedence >= precedence else f"({self.text})"


class Spelling(NamedTuple):
    """An expression in the arguments a, b and c, into which other expressions can be put."""

    template: str
    precedence: int
    needs: tuple[int, ...]  # the precedence that each argument must have to go without brackets
    repeated: tuple[int, ...]  # the arguments that stand in it more than once

    def of(self, operands: Sequence[Code]) -> Code:
        """The expression with these operands for a, b and c."""
        texts = map(Code.at_least, operands, self.needs)
        return Code(self.template.format(*texts), self.precedence)


@cache
def parse_spelling(text: str) -> Spelling:
    """Reads a spelling such as "a if a < b else b", whose own syntax says where brackets go."""
    tree = ast.parse(text, mode="eval")
    places: dict[str, list[int]] = {argument: [] for argument in _ARGUMENTS}
    for parent in ast.walk(tree):
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.Name) and child.id in places:
                places[child.id].append(_needed_precedence(parent, child))
    return Spelling(
        template=re.sub(r"\b[abc]\b", lambda name: f"{{{_ARGUMENTS.index(name[0])}}}", text),
        precedence=_precedence(tree.body),
        needs=tuple(max(needs, default=BRANCH) for needs in places.values()),
        repeated=tuple(k for k, needs in enumerate(places.values()) if len(needs) > 1),
    )


def _precedence(expression: ast.AST) -> int:
    match expression:
        case ast.BinOp() | ast.BoolOp() | ast.UnaryOp():
            return _PRECEDENCE[type(expression.op)]
        case ast.Compare():
            return COMPARISON
        case ast.IfExp():
            return BRANCH
    return ATOM


def _needed_precedence(parent: ast.AST, operand: ast.AST) -> int:
    match parent:
        case ast.Call():
            return BRANCH
        case ast.BinOp() if operand is parent.left and not isinstance(parent.op, ast.Pow):
            # Python groups from the left. On the right the brackets stay, even in a + (b + c),
            # since floating point is not associative.
            return _precedence(parent)
    return min(_precedence(parent) + 1, ATOM)


def number(value: float) -> Code:
    """A literal that reads back as exactly this float."""
    text = repr(value)
    if not math.isfinite(value):
        text = text.replace("inf", "math.inf").replace("nan", "math.nan")
    return Code(text, SIGN if text.startswith("-") else ATOM)


def whole_exponent(exponent: float | None) -> int | None:
    """A constant exponent as an int, if it is a small whole number.

    With an int a library multiplies, where with a float it would call `pow`.
    """
    if exponent is None or not exponent.is_integer() or abs(exponent) >= 100:
        return None
    return int(exponent)


def slice_text(picked: slice) -> str:
    """What stands between the square brackets for this slice."""
    text = f"{picked.start}:{picked.stop}"
    return text if picked.step == 1 else f"{text}:{picked.step}"


def listed(opening: str, entries: Sequence[str], closing: str) -> str:
    """Entries between brackets, on one line if they fit and else on a line each."""
    text = opening + ", ".join(entries) + closing
    if len(text) <= LONGEST:
        return text
    return "\n".join([opening, *(f"    {entry}," for entry in entries), closing])


def unpacking(names: Sequence[str], sequence: str) -> str:
    """The statement that gives each entry of a sequence its name."""
    if len(names) == 1:
        return f"({names[0]},) = {sequence}"
    targets = ", ".join(names)
    if len(targets) + len(sequence) <= LONGEST + 16:
        return f"{targets} = {sequence}"
    lines = textwrap.wrap(f"{targets},", LONGEST + 16, break_long_words=False)
    return "\n".join(["(", *indented(lines), f") = {sequence}"])


def indented(statements: Sequence[str]) -> list[str]:
    """The statements one level further in. Each may have several lines."""
    return ["    " + statement.replace("\n", "\n    ") for statement in statements]


def definition(name: str, arguments: Sequence[str], body: Sequence[str]) -> str:
    """The text of a whole function."""
    return "\n".join([f"def {name}({', '.join(arguments)}):", *indented(body)])
