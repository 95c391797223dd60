"""From the tables to each experiment's occasions: what is read, derived, chosen and refused."""

import math
from collections.abc import Collection, Mapping
from functools import cache, partial

import numpy as np

from odearena.base.errors import InputError, suggest
from odearena.model.arrays import Array, Indices, Mask
from odearena.model.experiment import OCCASION
from odearena.readers import doses, limits
from odearena.readers.equations import Equations
from odearena.readers.experiments import (
    Column,
    Event,
    Feed,
    Logged,
    Overrides,
    Steady,
    for_experiment,
    no_overrides,
)
from odearena.readers.moments import Happening, moment, moments
from odearena.readers.occasion import Occasion, require_no_stray_start, require_running_clock
from odearena.readers.recording import Constants, Library, Recording, columns_in
from odearena.readers.row_choice import RowChoice
from odearena.readers.section import Section
from odearena.readers.selection import in_numbers, labels_in
from odearena.readers.signals import columns_for
from odearena.readers.table.dialect import time_of
from odearena.readers.table.dosing import Uses
from odearena.readers.table.table import Table


class EmptyRunError(InputError):
    """There is nothing to fit in it."""


class RowReader:
    def __init__(
        self,
        root: Section,
        data: Section,
        equations: Equations,
        overrides: Mapping[str, Overrides],
        library: Library,
    ) -> None:
        self._root = root
        self._data = data
        self._equations = equations
        self._overrides = overrides
        self._library = library
        self._by_column = equations.column_jumps
        self.choice = RowChoice(root.table("observe"), equations)
        model = equations.model
        self._seen_states = equations.used("y", model.residual_nodes)
        roots = (*model.residual_nodes, *model.initial_nodes, *model.jump_nodes)
        self._seen_inputs = equations.used("u", roots)
        self._further_doses = 0
        self.notes: list[str] = []

    def own(self, experiment: str) -> Overrides:
        return self._overrides.get(experiment) or no_overrides(self._root)

    def names(self) -> list[str]:
        if "group" not in self._data:
            return list(self._overrides) or [""]
        key = self._data.text("group"), self._data.place("group")
        groups = self._table("", self.derived(no_overrides(self._root)), self._data, key)[2]
        for name, each in self._overrides.items():
            if name not in groups and "file" not in each.data:
                raise each.section.error(
                    None, f"column {key[0]!r} has no experiment {name!r}; {suggest(name, groups)}"
                )
        return list(dict.fromkeys([*groups, *self._overrides]))

    def occasions(self, experiment: str) -> list[Occasion]:
        own = self.own(experiment)
        data = self._data.under(own.data)
        whole = self._recording(experiment, own, data)
        scope = self._equations.scope
        observed = self._equations.model.columns
        inputs = columns_for(scope, experiment, lambda feed: not isinstance(feed, Event))
        held = columns_for(scope, experiment, partial(_is_held, experiment=experiment))
        parts = doses.occasions(whole, held.keys() - set(observed))
        found = []
        for number, part in enumerate(parts, 1):
            name = experiment
            if len(parts) > 1:
                name = f"{experiment}{OCCASION}{number}".removeprefix(", ")
            occasion = Occasion(
                experiment, name, part, data.flag("sort"), is_first=number == 1, observed=observed
            )
            if not occasion.may_sort:
                has_t0 = "t0" in self._root or "t0" in own.section
                self._check_the_clock(part, [*inputs], has_t0=has_t0, is_grouped="group" in data)
            self._count_doses(part)
            self._place(occasion)
            found.append(occasion)
        return found

    def _count_doses(self, recording: Recording) -> None:
        """Those that ADDL gives are held to the limit that they would meet as rows."""
        repeats = doses.is_dose(recording) & (recording.role("ADDL") > 0)
        if not (repeats.any() and self._by_column):
            return
        given = doses.expanded(recording, np.flatnonzero(repeats), recording.times.max())
        self._further_doses += int(given.is_further.sum())
        if self._further_doses > limits.LINES:
            cause = f"makes over {limits.LINES:,} doses in all, which is the limit"
            recording.refuse(repeats, "ADDL", cause)

    def _constants(self, experiment: str) -> Constants:
        return cache(partial(self._equations.scope.constant, experiment=experiment))

    def derived(self, own: Overrides) -> Section:
        """What only this experiment defines comes first, so that the shared definitions see it."""
        shared = self._root.table("columns")
        return own.columns.only(set(own.columns) - set(shared)).under(shared).under(own.columns)

    def _table(
        self, experiment: str, derived: Section, data: Section, group: tuple[str, str] | None
    ) -> tuple[str | None, Table, dict[str, Indices]]:
        """Its time column, unless that is derived; the table; and its groups."""
        time = time_of(data)
        constants = self._constants(experiment)
        observations = self._equations.observations
        scope = self._equations.scope
        ours = set() if time in derived else {"t"}
        wanted: dict[str, str] = {}
        as_text: dict[str, str] = {}
        sources: dict[str, list[str]] = {}  # the table's columns behind each derived one
        for name in derived:
            wanted |= columns_in(derived, name, constants, ours)
            used = columns_in(derived, name, constants, set())
            sources[name] = [*dict.fromkeys(x for y in used for x in sources.get(y, [y]))]
            ours.add(name)
        ours |= (named := self._renamed())
        for each in observations:
            if each.by_columns is not None:
                wanted |= columns_in(each.by_columns, "sigma", constants, ours | {"reading", "t"})
        selections = [each.selection for each in observations if each.selection is not None]
        selections += [each.entry for each in self._by_column if "where" in each.entry]
        for selection in selections:
            numeric, stand_ins = in_numbers(selection)
            wanted |= columns_in(numeric, "where", constants, ours | {"t", *stand_ins})
            as_text |= labels_in(selection, derived)
        asked = columns_for(scope, experiment)
        mixed = {x.column for x in observations if x.selection} - {*self._equations.model.columns}
        for name in mixed & asked.keys():
            raise InputError(
                f"{asked[name]}: column {name!r} holds several kinds of reading; name one of the "
                "observations in its place"
            )
        asked = {name: place for name, place in asked.items() if name not in named}
        asked |= {each.column: each.place for each in observations} | {time: data.place("time")}
        wanted |= {name: place for name, place in asked.items() if name not in derived}
        for name in as_text.keys() - asked.keys():  # which [columns] only names
            wanted.pop(name, None)

        def behind(names: Collection[str]) -> tuple[str, ...]:
            return tuple(x for name in names for x in sources.get(name, ()) if x in wanted)

        observed = [each.column for each in observations]
        events = [each.entry.text("column") for each in self._by_column]
        inputs = columns_for(scope, experiment, lambda feed: isinstance(feed, Logged | Steady))
        uses = Uses(
            observed=tuple(name for name in observed if name not in derived and name != time),
            measured=behind(observed),
            inputs=tuple(name for name in inputs if name in wanted),
            events=tuple(name for name in events if name not in derived),
            amounts=behind(events),
        )
        column = None if time in derived else time
        return column, *self._library.table(data, column, wanted, group, as_text=as_text, uses=uses)

    def _renamed(self) -> set[str]:
        """The observations whose names are not those of their columns."""
        pairs = zip(self._equations.model.columns, self._equations.observations, strict=True)
        return {name for name, each in pairs if name != each.column}

    def _recording(self, experiment: str, own: Overrides, data: Section) -> Recording:
        """Each observation's readings are a column of it, and so are each event's amounts."""
        derived = self.derived(own)
        grouped = "group" in data and "file" not in own.data
        key = (data.text("group"), data.place("group")) if grouped else None
        time, table, groups = self._table(experiment, derived, data, key)
        if grouped and experiment not in groups:
            raise own.section.error(None, f"{table.name} has no rows of this experiment")
        recording = Recording.of(table, groups.get(experiment), time, self._constants(experiment))
        if time is None:
            keys = ("time_unit", "time_format", "time_zone", "wrap")
            data.refuse(keys, "cannot go with a time from [columns]")
        elif "window" in data:
            recording.counted = inside_window(data, recording.times)
        recording.counted &= ~recording.no_reading
        for name in derived:
            if (
                derived.is_table(name)
                and derived.table(name).text("column") not in recording.columns
                and derived.table(name).text("column") in table.texts
            ):
                continue
            recording.columns[name] = recording.evaluate(derived, name)
            if name == time_of(data):
                times = recording.times = recording.columns[name]
                recording.require(~np.isnan(times), data.place("time"), "the time is", times)
        doses.check_columns(recording)
        _require_no_struck_group(recording, experiment, groups)
        amounts = self.choice.amounts(recording, derived)
        recording.columns |= self.choice.readings(recording, derived) | amounts
        return recording

    def _check_the_clock(
        self, recording: Recording, inputs: list[str], *, has_t0: bool, is_grouped: bool
    ) -> None:
        observed = self._equations.model.columns
        if not has_t0:
            events = [each.column for each in self._by_column]
            require_no_stray_start(recording, [*observed, *inputs, *events])
        if line := require_running_clock(recording, observed):
            advice = "" if is_grouped else "; if they are separate experiments, set [data] group"
            self.notes.append(
                f"{recording.name}: time restarts or goes back on line {line}. The rows are "
                f"sorted, and those at one time count as replicates{advice}"
            )

    def _place(self, occasion: Occasion) -> None:
        """Gives a moment of its own to each row that must see what another at its time has done."""
        recording = occasion.recording
        scope = self._equations.scope
        if len(np.unique(recording.times)) == len(recording.times):
            return
        columns = recording.columns
        seen = [scope.feeds[k] for k in self._seen_inputs if isinstance(scope.feeds[k], Logged)]
        inputs = columns_for(scope, occasion.subject, lambda feed: feed in seen)
        # An infusion changes nothing at once, and a dose on a reading's row follows all readings.
        is_bolus = (doses.durations(recording) == 0) & ~occasion.is_reading
        events = [
            Happening(
                rows=~np.isnan(columns[each.column]) & is_bolus,
                adds=each.adds,
                is_seen=not self._seen_states.isdisjoint(each.values),
            )
            for each in (self._by_column if recording.is_dosing else ())
        ]
        values = [columns[name] for name in inputs]
        counts = moments(recording.times, occasion.is_reading, values, events)
        occasion.require_order(np.ones(len(counts), bool), counts > 0)
        occasion.placed = recording.times + counts * moment(recording.times)


def _is_held(feed: Feed, experiment: str) -> bool:
    """Whether its column keeps a value until a later row gives another."""
    if isinstance(feed, Logged):
        entry = for_experiment(feed.entries, experiment)
        return entry is not None and entry.entries.get("hold") == "step"
    value = for_experiment(feed.values, experiment) if isinstance(feed, Steady) else None
    return isinstance(value, Column) and value.is_covariate


def _require_no_struck_group(recording: Recording, name: str, groups: Collection[str]) -> None:
    """Some programs skip a line that starts with C, which here would make a new experiment."""
    if recording.is_dosing and name[:1] == "C" and name[1:].strip() in groups:
        recording.refuse(
            np.full(len(recording.lines), not doses.is_dose(recording).any()),
            None,
            f"{name!r} may be a row that is struck out; start the line with # if it is, or else "
            "give the experiment another name",
        )


def inside_window(data: Section, times: Array) -> Mask:
    start = -math.inf
    end = math.inf
    if "window" in data:
        ends = data.get("window", (list,), "[from, to]")
        if len(ends) != 2:
            raise data.error("window", f"should be two numbers, [from, to], not {ends!r:.80}")
        window = Section(
            data.file,
            {"from": ends[0], "to": ends[1]},
            (*data.homes.get("window", data.path), "window"),
        )
        start = window.number("from", finite=False)
        end = window.number("to", finite=False)
    inside = (start <= times) & (times <= end)
    if not inside.any():
        span = f"the data run from {times.min():g} to {times.max():g}"
        raise EmptyRunError(
            f"{data.place('window')}: no row lies from {start:g} to {end:g}; {span}"
        )
    return inside
