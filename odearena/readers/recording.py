"""One experiment's rows of a table, with the columns that [columns] derives from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from odearena.base.errors import InputError, nearest, suggest
from odearena.model.arrays import Array, Indices, Mask
from odearena.model.codegen import generate
from odearena.model.graph import Graph
from odearena.readers.expression import ExpressionError, names_in, parse
from odearena.readers.section import Section
from odearena.readers.table.clock import Origin
from odearena.readers.table.dialect import read_dialect
from odearena.readers.table.dosing import Roles
from odearena.readers.table.source import Source
from odearena.readers.table.table import Table, read_table

Constants = Callable[[str], float | None]


class Library:
    """Reads each table once, and gathers what there is to say of them."""

    def __init__(self, *, keeps_unix_time: bool) -> None:
        self.keeps_unix_time = keeps_unix_time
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
        if dialect.unix_time is None and self.keeps_unix_time:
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
    origin: Origin | None
    constants: Constants
    no_reading: Mask
    texts: dict[str, NDArray[np.object_]]
    known_labels: Mapping[str, set[str]]  # in those columns of the whole table
    roles: Roles
    time_unit: float | None  # of a duration in a dosing column, unless that is unknown
    counted: Mask  # the rows inside the window that may hold a reading

    @classmethod
    def of(
        cls, table: Table, rows: Indices | None, time: str | None, constants: Constants
    ) -> "Recording":
        """Timestamps are counted from the first of these rows."""
        whole = cls(
            name=table.name,
            lines=table.lines,
            times=table.columns[time] if time else np.zeros(len(table.lines)),
            columns=table.columns,
            origin=table.origin,
            constants=constants,
            no_reading=table.no_reading,
            texts=table.texts,
            known_labels=table.known_labels,
            roles=table.roles,
            time_unit=table.time_unit if time else None,
            counted=np.broadcast_to(True, len(table.lines)),
        )
        own = whole.take(np.arange(len(table.lines)) if rows is None else rows)
        if time and own.origin is not None and (first := own.times.min()):
            own.times = own.columns[time] = np.round(own.times - first, 9)
            own.origin = own.origin._replace(seconds=own.origin.seconds + Decimal(str(first)))
        return own

    def take(self, rows: Indices) -> "Recording":
        return replace(
            self,
            lines=self.lines[rows],
            times=self.times[rows],
            columns={name: each[rows] for name, each in self.columns.items()},
            no_reading=self.no_reading[rows],
            texts={name: each[rows] for name, each in self.texts.items()},
            roles={name: each[rows] for name, each in self.roles.items()},
            counted=self.counted[rows],
        )

    @property
    def is_dosing(self) -> bool:
        return "AMT" in self.roles

    def role(self, name: str) -> NDArray[Any]:
        """A column of a dosing table, by its usual name. One that is absent holds zeros."""
        return self.roles[name] if name in self.roles else np.zeros(len(self.lines))

    def refuse(self, rows: Mask, role: str | None, cause: str) -> None:
        """Refuses the first of those rows, if there is any, for what it has in a dosing column."""
        if not rows.any():
            return
        where = f"{self.name}, line {self.lines[rows.argmax()]}"
        if role is None:
            raise InputError(f"{where}: {cause}")
        other = f'If the column means something else, set [data] ignore = ["{role}"]'
        raise InputError(f"{where}, column {role}: {cause}. {other}")

    def evaluate(
        self,
        section: Section,
        key: str,
        extra: Mapping[str, Array] | None = None,
        *,
        condition: bool = False,
    ) -> Array:
        """An expression of columns, or { column = "name" }. It has a gap where any of them has."""
        known = {"t": self.times} | self.columns | dict(extra or {})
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
        gaps |= ~np.isfinite(values) & ~self.counted
        self.require(gaps | np.isfinite(values), section.place(key), "it comes to", values)
        return np.where(gaps, np.nan, values)

    def require(self, good: Mask, place: str, what: str, values: Array, advice: str = "") -> None:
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
