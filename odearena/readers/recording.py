"""One experiment's rows of a table, with the columns that [columns] derives from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from odearena.errors import InputError, nearest, suggest
from odearena.model.arrays import Array, Indices
from odearena.model.codegen import generate
from odearena.model.graph import Graph
from odearena.readers.expression import ExpressionError, names_in, parse
from odearena.readers.section import Section
from odearena.readers.table.dialect import read_dialect
from odearena.readers.table.source import Source
from odearena.readers.table.table import Table, read_table

Constants = Callable[[str], float | None]


class Library:
    """Reads each table once, and gathers what there is to say of them."""

    def __init__(self, *, keeps_unix_time: bool) -> None:
        self._keeps_unix_time = keeps_unix_time
        self._tables: dict[object, tuple[Table, dict[str, Indices]]] = {}

    @property
    def notes(self) -> list[str]:
        return [note for table, _ in self._tables.values() for note in table.notes]

    @property
    def has_timestamps(self) -> bool:
        return any(table.origin is not None for table, _ in self._tables.values())

    @property
    def names(self) -> list[str]:
        return [table.name for table, _ in self._tables.values()]

    @property
    def summaries(self) -> list[str]:
        return [table.summary for table, _ in self._tables.values()]

    def table(
        self,
        keys: Section,
        time: str | None,
        wanted: Mapping[str, str],
        group: tuple[str, str | None] | None,
        **more: Any,
    ) -> tuple[Table, dict[str, Indices]]:
        """`keys` name the file and its dialect. With the table come the rows of each group.

        `more` goes to `read_table`.
        """
        source, dialect = _source(keys), read_dialect(keys)
        if dialect.unix_time is None and self._keeps_unix_time:
            dialect = replace(dialect, unix_time=False)
        key: tuple[object, ...] = (
            source if isinstance(source, Path) else id(source),
            time,
            *wanted,
            dialect,
            group,
        )
        key = (*key, *map(tuple, more.values()))
        if key not in self._tables:
            table = read_table(source, time, wanted, dialect, group, **more)
            self._tables[key] = table, _groups(table, group[0]) if group else {}
        return self._tables[key]


@dataclass
class Recording:
    name: str  # of the table
    lines: Indices
    times: Array
    columns: dict[str, Array]
    origin: Decimal | None
    constants: Constants
    no_reading: NDArray[np.bool_]
    texts: dict[str, NDArray[np.object_]]
    known_labels: Mapping[str, set[str]]  # in those columns of the whole table
    counted: NDArray[np.bool_] | bool = True  # the rows inside the window that may hold a reading

    @classmethod
    def of(
        cls, table: Table, rows: Indices | None, time: str | None, constants: Constants
    ) -> "Recording":
        """Timestamps are counted from the first of these rows."""
        picked = slice(None) if rows is None else rows
        columns, origin = {name: each[picked] for name, each in table.columns.items()}, table.origin
        if time and origin is not None and (first := columns[time].min()):
            columns[time], origin = np.round(columns[time] - first, 9), origin + Decimal(str(first))
        times = columns[time] if time else np.empty(0)
        texts = {name: each[picked] for name, each in table.texts.items()}
        rest = table.no_reading[picked], texts, table.known_labels
        return cls(table.name, table.lines[picked], times, columns, origin, constants, *rest)

    def evaluate(
        self,
        section: Section,
        key: str,
        extra: Mapping[str, Array] | None = None,
        *,
        condition: bool = False,
    ) -> Array:
        """An expression of columns, or { column = "name" }. It has a gap where any of them has."""
        known = ({"t": self.times} if len(self.times) else {}) | self.columns | dict(extra or {})
        if section.is_table(key):
            return known[section.table(key).text("column")]
        text, graph = section.text(key), Graph()
        mentioned = names_in(text)
        names = {n: graph.constant(v) for n in mentioned if (v := self.constants(n)) is not None}
        used = [n for n in mentioned if n in (extra or ()) or (n in known and n not in names)]
        names |= {name: graph.variable("u", k) for k, name in enumerate(used)}
        try:
            function = generate(
                graph, [parse(text, graph, names, condition=condition)], "t, u", "numpy", rows=True
            )
        except ExpressionError as error:
            raise section.error(key, f"in {text!r:.80}: {error}") from None
        table = np.column_stack([np.zeros(len(self.lines)), *(known[name] for name in used)])
        gaps, values = np.isnan(table).any(axis=1), function(table[:, 0], table[:, 1:])[:, 0]
        gaps |= ~np.isfinite(values) & ~np.asarray(self.counted)
        self.require(gaps | np.isfinite(values), section.place(key), "it comes to", values)
        return np.where(gaps, np.nan, values)

    def require(
        self, good: NDArray[np.bool_], place: str, what: str, values: Array, advice: str = ""
    ) -> None:
        if not good.all():
            row = int(np.argmin(good))
            where = f"{self.name}, line {self.lines[row]}"
            raise InputError(f"{place}: on {where}, {what} {values[row]:g}{advice}")


def columns_in(section: Section, key: str, constants: Constants, ours: set[str]) -> dict[str, str]:
    """The table's columns that an entry needs, each with the place that asks for it."""
    wanted = 'an expression in quotes, or { column = "name" }'
    if isinstance(given := section.get(key, (str, dict), wanted), dict):
        section.table(key).allow("column")
        names = [section.table(key).text("column")]
    else:
        names = [name for name in names_in(given) if name != "pi" and constants(name) is None]
    return {name: section.place(key) for name in names if name not in ours}


def _source(keys: Section) -> Source:
    given = keys.entries.get("file")
    if isinstance(given, Path | pd.DataFrame):
        return given
    file = keys.file.parent / keys.text("file")
    try:
        if file.is_file():
            return file
        nearby = [each.name for each in file.parent.iterdir()]
    except (OSError, ValueError):
        nearby = []
    advice = f"; {suggest(file.name, nearby)}" if nearest(file.name, nearby) else ""
    raise keys.error("file", f"there is no file {str(file)!r}{advice}")


def _groups(table: Table, column: str) -> dict[str, Indices]:
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(table.labels or ()):
        if not label:
            raise InputError(
                f"{table.name}, line {table.lines[row]}: names no experiment in {column!r}"
            )
        whole = label.removesuffix(".0")  # as pandas saves a column of numbers
        rows.setdefault(whole if whole.isdigit() else label, []).append(row)
    return {label: np.array(each) for label, each in rows.items()}
