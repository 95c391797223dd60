"""A table of text, whose numbers remember their values."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self


class Number(str):
    """Its value sorts it. With a `unit`, which may be "", the value also stands for it in CSV."""

    value: float
    unit: str | None

    def __new__(cls, text: str, value: float, unit: str | None = "") -> Self:
        number = super().__new__(cls, text)
        number.value, number.unit = float(value), unit
        return number

    def __reduce__(self) -> tuple[type[Self], tuple[str, float, str | None]]:
        return type(self), (str(self), self.value, self.unit)


@dataclass(frozen=True)
class Table:
    rows: Sequence[Mapping[str, str]]  # by column; a cell that is missing is empty
    left: Collection[str] | None = None  # the columns of words, if not all; numbers stand right
    optional: Collection[str] = ()  # columns that are left out if they are empty
    title: str = ""
    notes: Sequence[str] = ()

    @cached_property
    def columns(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [n for n in names if n not in self.optional or any(row.get(n) for row in self.rows)]

    @cached_property
    def cells(self) -> list[list[str]]:
        return [[row.get(name, "") for name in self.columns] for row in self.rows]

    def is_left(self, column: str) -> bool:
        return self.left is None or column in self.left
