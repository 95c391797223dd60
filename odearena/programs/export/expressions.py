"""Python expressions that make a value again, and how many of them fold into one comprehension."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

WIDTH = 100
LONGEST_LISTED = 12  # entries; a longer array belongs in the data file if the program has one


@dataclass(frozen=True)
class Text:
    """An expression that is written as it stands."""

    text: str


@dataclass(frozen=True)
class Datum:
    """A number, a string or an array. `label` suggests its name in the data file."""

    key: object
    value: Any = field(compare=False)
    label: str = field(compare=False)
    is_list: bool = False  # it is held as an array, but is to be a list

    @classmethod
    def of(cls, value: Any, label: str, *, is_list: bool = False) -> "Datum":
        if isinstance(value, np.ndarray):
            return cls((value.dtype.str, value.shape, value.tobytes()), value, label, is_list)
        value = value.item() if isinstance(value, np.generic) else value
        return cls(repr(value), value, label)


@dataclass(frozen=True)
class Call:
    """A call, a list or the like: its opening, its items each after a prefix, and its closing."""

    opening: str
    items: tuple[tuple[str, "Expression"], ...]
    closing: str
    variable: str = field(default="", compare=False)  # if it is made once, and gets a name

    @property
    def form(self) -> tuple[str, ...]:
        return self.opening, *(prefix for prefix, _ in self.items), self.closing


@dataclass(frozen=True)
class Varying:
    """In a comprehension over k, the k-th of these expressions."""

    options: tuple["Expression", ...]


Expression = Text | Datum | Call | Varying


def merged(expressions: Sequence[Expression]) -> Expression:
    """Gives one expression for all of them, in which only what differs between them varies."""
    first = expressions[0]
    distinct = len(set(expressions))
    if distinct == 1:
        return first
    calls = [each for each in expressions if isinstance(each, Call)]
    if len(calls) < len(expressions) or len({call.form for call in calls}) > 1:
        return Varying(tuple(expressions))
    if calls[0].variable and 2 * distinct <= len(calls):  # a few objects, each of them shared
        return Varying(tuple(expressions))
    items = tuple(
        (prefix, merged([call.items[k][1] for call in calls]))
        for k, (prefix, _) in enumerate(calls[0].items)
    )
    return Call(calls[0].opening, items, calls[0].closing)


def is_uniform(array: np.ndarray) -> bool:
    """Tells whether an array is better written by its shape than by its entries."""
    return not array.size or (array.size > 4 and bool((array == array.flat[0]).all()))


def is_range(array: np.ndarray) -> bool:
    is_indices = array.dtype.kind == "i" and array.ndim == 1 and array.size > 4
    return is_indices and bool((np.diff(array) == 1).all())


def literal(value: Any) -> str:
    """Writes a datum's value on one line. A user's text becomes a string, and never code."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float):
        return re.sub("inf|nan", r"np.\g<0>", repr(value))
    if isinstance(value, str) and "'" not in value and '"' not in value:
        return f'"{repr(value)[1:-1]}"'
    if not isinstance(value, np.ndarray):
        return repr(value)
    dtype = "" if value.dtype.kind in "biU" or value.dtype == float else f', "{value.dtype}"'
    if is_uniform(value):
        entry = value.flat[0].item() if value.size else value.dtype.type().item()
        return f"np.full({value.shape}, {literal(entry)}{dtype})"
    if is_range(value):
        return f"np.arange({value[0]}, {value[-1] + 1})"
    return f"np.array({literal(value.tolist())}{dtype})"


def laid_out(expression: Text | Call, start: str, indent: int = 0, end: str = "") -> str:
    """Writes an expression of texts and calls after `start`, in lines that fit where they can."""
    margin = " " * indent
    line = margin + start + _flat(expression) + end
    if len(line) <= WIDTH:
        return line
    if isinstance(expression, Text):
        if "'" in expression.text or '"' in expression.text:  # a string must not be broken
            return line
        lines = textwrap.wrap(
            re.sub("(?<!,) ", "\0", line),
            WIDTH,
            subsequent_indent=f"{margin}    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        return "\n".join(lines).replace("\0", " ")
    inner = f"{margin}    "
    is_loop = expression.closing.startswith(" for ")
    together = inner + ", ".join(prefix + _flat(_plain(item)) for prefix, item in expression.items)
    if len(together) <= WIDTH and expression.closing != ",)":
        items = [together]
    else:
        comma = "" if is_loop else ","
        items = [laid_out(_plain(x), prefix, indent + 4, comma) for prefix, x in expression.items]
    closing = expression.closing.removeprefix(",")
    if is_loop:
        items.append(inner + closing.strip().removesuffix("]"))
        closing = "]"
    return "\n".join([margin + start + expression.opening, *items, margin + closing + end])


def _flat(expression: Text | Call) -> str:
    if isinstance(expression, Text):
        return expression.text
    items = ", ".join(prefix + _flat(_plain(item)) for prefix, item in expression.items)
    return expression.opening + items + expression.closing


def _plain(expression: Expression) -> Text | Call:
    assert isinstance(expression, Text | Call)
    return expression
