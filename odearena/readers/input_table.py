"""New inputs for a simulation, from a table that is laid out as the data are.

The reader of the data reads it, for a copy of the problem that observes nothing and that has only
the inputs which the table gives.
"""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from odearena.base.errors import InputError, suggest
from odearena.model.arrays import Array
from odearena.readers.data_rows import RowReader
from odearena.readers.equations import Equations
from odearena.readers.events import Jump
from odearena.readers.experiments import Column, Event, Feed, Logged, Steady
from odearena.readers.occasion import Occasion, require_running_clock
from odearena.readers.record import Changes, Record
from odearena.readers.recording import Library, columns_in
from odearena.readers.section import Section
from odearena.readers.table import dialect
from odearena.readers.table.header import Header
from odearena.readers.table.source import Source
from odearena.readers.table.table import choose_sheet

# The keys of [data] that say how a file is saved, which a DataFrame has no use for.
_OF_A_FILE = ("delimiter", "decimal", "encoding", "sheet", "header", "skip", "table", "transpose")


class _Given(NamedTuple):
    """What the table gives for one experiment. The numbers are places in u."""

    logged: dict[int, Section]
    constants: dict[int, Column]
    jumps: list[Jump]


class TableRows(NamedTuple):
    """One experiment's rows of the table."""

    record: Record
    given: _Given
    occasion: Occasion

    def changes(self, end: float) -> Changes:
        """The new inputs, at least as far as the end."""
        recording = self.occasion.recording
        start = self.record.design.t0
        first = float(recording.times.min())
        signals = replace(
            self.record.signals,
            equations=self.record.signals.equations._replace(jumps=self.given.jumps),
            occasion=self.occasion,
            t0=max(start, first),
            t0_is_given=True,
            last_reading=float(recording.times.max()),
            notes=[],
        )
        schedules = signals.schedules(end)
        changes = Changes(schedules=schedules, given_from=dict.fromkeys(schedules, first))
        for place, entry in self.given.logged.items():
            changes.signals[place] = signals.logged(entry)
        for place, column in self.given.constants.items():
            is_empty = np.isnan(recording.columns[column.name]).all()
            # A table that begins later says nothing about an initial state.
            if not is_empty and (column.is_covariate or first <= start):
                is_used_later = place in signals.fixed
                changes.constants[place] = signals.at_start(column, is_used_later=is_used_later)
        kept = [self.record.name_of(k) for k in self.record.logged if k not in changes.signals]
        jumps = self.record.signals.equations.column_jumps
        kept += [jump.name for jump in jumps if jump.name not in changes.schedules]
        for name in kept:
            changes.notes.append(f"{recording.name} does not give {name!r}, so it is as recorded")
        return changes

    def times(self) -> tuple[Array, Array]:
        """The times of the rows from the start on, as the table has them and as they are solved."""
        times = self.occasion.recording.times
        is_inside = times >= self.record.design.t0
        if not is_inside.any():
            start = f"the start, {self.record.design.t0:g}{self.record.where}"
            raise InputError(f"inputs: every row lies before {start}; give `times`")
        return times[is_inside], self.occasion.placed[is_inside]


class InputTable:
    """A table of new inputs. It is read only once for all the experiments that are laid out alike.

    `subjects` are those that its column of groups may name, or None if it may name any.
    """

    def __init__(
        self, source: Source, subjects: Collection[str] | None, *, keeps_unix_time: bool
    ) -> None:
        self._source = source
        self._subjects = subjects
        self._library = Library(keeps_unix_time=keeps_unix_time)
        self._headers: dict[object, Header] = {}
        self._groups: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What the reader skipped, except that rows have no reading, which none needs here."""
        return [note for note in self._library.notes if "hold no reading" not in note]

    def rows_of(self, record: Record) -> TableRows | None:
        """Gives None if the table's column of groups does not name the experiment."""
        data = self._keys(record)
        header = self._header(record, data)
        derived = _derivable(record, data, header)
        given = _given(record, lambda name: name in derived or bool(header.matches(name)))
        if "group" in data and not header.matches(data.text("group")):
            data = data.only(set(data) - {"group"})
        root = Section(data.file, {"columns": derived.entries, "t0": record.design.t0})
        reader = RowReader(root, data, _equations(record, given), {}, self._library)
        if "group" in data and record.signals.experiment not in self._named(reader):
            return None
        occasion = _own_occasion(record, reader.occasions(record.signals.experiment))
        if not occasion.may_sort:
            columns = [entry.text("column") for entry in given.logged.values()]
            require_running_clock(occasion.recording, columns)
        _require_infusible(record, reader.choice.infused)
        return TableRows(record, given, occasion)

    def _keys(self, record: Record) -> Section:
        """The keys of [data] for this table."""
        keys = {"time", "group", *dialect.KEYS}
        if isinstance(self._source, pd.DataFrame):
            keys -= set(_OF_A_FILE)
        data = record.signals.data.only(keys)
        entries = data.entries | {"file": self._source}
        if "time" not in data and "interval" not in data:
            entries["time"] = "t"
        return Section(Path("inputs"), entries, ("data",), data.homes)

    def _header(self, record: Record, data: Section) -> Header:
        time = dialect.time_of(data)
        has_column = time not in (dialect.COUNTED, dialect.STAMPED, *record.derived)
        saved_as = dialect.read_dialect(data)
        if (time, saved_as) not in self._headers:
            wanted = [time] if has_column else []
            found = choose_sheet(self._source, wanted, saved_as, time if has_column else None)
            self._headers[time, saved_as] = found[1]
        return self._headers[time, saved_as]

    def _named(self, reader: RowReader) -> list[str]:
        """The subjects in the column of groups."""
        if not self._groups:
            self._groups = reader.names()
            for name in self._groups:
                if self._subjects is not None and name not in self._subjects:
                    raise InputError(
                        f"inputs: the problem has no experiment {name!r} to start from; "
                        f"{suggest(name, self._subjects)}"
                    )
        return self._groups


def _derivable(record: Record, data: Section, header: Header) -> Section:
    """Those entries of [columns] for which the table has all that they need."""
    scope = record.signals.equations.scope
    constants = partial(scope.constant, experiment=record.signals.experiment)
    known = set() if dialect.time_of(data) in record.derived else {"t"}
    names = []
    for name in record.derived:
        if all(map(header.matches, columns_in(record.derived, name, constants, known))):
            names.append(name)
            known.add(name)
    return record.derived.only(names)


def _given(record: Record, has: Callable[[str], bool]) -> _Given:
    """Finds each input under the name of its column, or else under its own."""
    given = _Given({}, {}, [])
    sought = []

    def column_among(*names: str) -> str | None:
        sought.append(names[0])
        return next(filter(has, names), None)

    for place, entry in record.logged.items():
        if column := column_among(entry.text("column"), record.name_of(place)):
            # The planner checks how far it reaches.
            entries = {"column": column, "hold": entry.text("hold"), "extend": True}
            given.logged[place] = Section(Path("inputs"), entries, entry.path)
    names = {place: name for name, place in record.places.items()}
    for place, value in record.steady.items():
        if isinstance(value, Column):
            if column := column_among(value.name, names.get(place, value.name)):
                given.constants[place] = value._replace(name=column)
        elif place in names and (column := column_among(names[place])):
            given.constants[place] = Column(column, "inputs", is_covariate=True)
    for jump in record.signals.equations.jumps:
        own = jump.entry.text("column") if "column" in jump.entry else jump.name
        if column := column_among(own, jump.name):
            keys = ("set", "where") if column == own else ("set",)
            entries = jump.entry.only(keys).entries | {"column": column}
            given.jumps.append(replace(jump, entry=replace(jump.entry, entries=entries)))
    if not sought:
        raise InputError("inputs: the problem has no input from a column, and no event")
    if not any(given):
        listed = ", ".join(map(repr, dict.fromkeys(sought)))
        raise InputError(f"inputs: the table has none of the inputs' columns, which are {listed}")
    return given


def _equations(record: Record, given: _Given) -> Equations:
    """The problem's equations with only the given inputs, and without observations."""
    equations = record.signals.equations
    scope = copy(equations.scope)
    feeds: list[Feed] = [Logged({None: given.logged.get(k)}) for k in range(len(scope.feeds))]
    for place, value in record.steady.items():
        if not isinstance(value, Column):
            feeds[place] = Steady({None: value})
    for place, column in given.constants.items():
        feeds[place] = Steady({None: column})
    scope.feeds = [*feeds, *(Event(jump.entry, "amount") for jump in given.jumps)]
    model = replace(equations.model, columns=())
    return equations._replace(model=model, scope=scope, observations=[], jumps=given.jumps)


def _own_occasion(record: Record, occasions: list[Occasion]) -> Occasion:
    if len(occasions) == 1:
        return occasions[0]
    for occasion in occasions:
        if occasion.name == record.design.name:
            return occasion
    raise InputError(
        f"inputs: the table has resets that the data do not have{record.where}; simulate the "
        "rows between two resets by themselves"
    )


def _require_infusible(record: Record, infused: Collection[str]) -> None:
    """A model has an input for an infusion's rate only if its data have such an infusion."""
    feeds = record.signals.equations.scope.feeds
    flows = {x.entry.path[-1] for x in feeds if isinstance(x, Event) and x.part == "flow"}
    for name in infused:
        if name not in flows:
            raise InputError(
                f"inputs: event {name!r} is an infusion here, but the fitted data give it only "
                "as a bolus, so the model has no rate for it"
            )
