"""The values of the model's inputs in one experiment."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from odearena.base.errors import InputError, suggest
from odearena.model.arrays import Array, Indices
from odearena.model.experiment import Impulses, Signal
from odearena.model.graph import Graph
from odearena.model.schedule import scheduled_signal, with_inputs
from odearena.readers.equations import Equations
from odearena.readers.events import Jump
from odearena.readers.experiments import (
    Column,
    Event,
    Feed,
    Logged,
    Settling,
    Steady,
    for_experiment,
)
from odearena.readers.impulses import Schedule, from_column, listed, require_no_dose_twice
from odearena.readers.occasion import Occasion, require_running_clock
from odearena.readers.recording import Library, Recording
from odearena.readers.scope import Scope
from odearena.readers.section import Section
from odearena.readers.table.clock import Origin
from odearena.readers.table.dialect import time_of
from odearena.readers.table.steps import Kind


def columns_for(
    scope: Scope, experiment: str, is_wanted: Callable[[Feed], bool] = lambda _: True
) -> dict[str, str]:
    """The columns of the experiment's own table that feeds need, each with the place that asks."""
    wanted = {}
    for feed in filter(is_wanted, scope.feeds):
        entry = feed.entry if isinstance(feed, Event) else None
        if isinstance(feed, Logged):
            entry = for_experiment(feed.entries, experiment)
        if entry is not None and "file" not in entry and "at" not in entry:
            wanted[entry.text("column")] = entry.place("column")
        if isinstance(feed, Steady) and isinstance(
            value := for_experiment(feed.values, experiment), Column
        ):
            wanted[value.name] = value.place
    return wanted


@dataclass
class Signals:
    """`occasion` is None for an experiment that is only simulated."""

    equations: Equations
    library: Library
    data: Section
    experiment: str
    occasion: Occasion | None
    t0: float
    t0_is_given: bool
    last_reading: float  # beyond it, inputs serve only a simulation
    fixed: Collection[int]  # the inputs that the model needs after its start
    notes: list[str]
    # These are taken as they are, by their places in u and by the events' names.
    known_signals: Mapping[int, Signal] = field(default_factory=dict)
    known_schedules: Mapping[str, Schedule] = field(default_factory=dict)

    def until(self, end: float) -> tuple[Signal | Impulses, ...]:
        scope = self.equations.scope
        found: list[Signal | Impulses] = []
        steady: dict[int, float] = {}
        zero = Signal(np.array([self.t0]), np.zeros(1), linear=False)
        schedules = self.schedules(end)
        for k, feed in enumerate(scope.feeds):
            if k in self.known_signals:
                found.append(self.known_signals[k])
            elif isinstance(feed, Logged):
                entry = for_experiment(feed.entries, self.experiment)
                found.append(zero if entry is None else self.logged(entry))
            elif isinstance(feed, Steady):
                value = for_experiment(feed.values, self.experiment)
                if isinstance(value, Column):
                    value = self.at_start(value, is_used_later=k in self.fixed)
                steady[k] = value
                found.append(Signal(zero.times, np.array([value]), linear=False))
            elif isinstance(feed, Settling):  # as it is from the start on
                steady[k] = 0.0
                found.append(zero)
            elif isinstance(feed, Event):
                found.append(self._event(feed, schedules[feed.entry.path[-1]]))
            else:
                graph = Graph(scope.graph.nodes)
                found.append(
                    scheduled_signal(graph, with_inputs(graph, feed.node, steady), self.t0, end)
                )
        return tuple(found)

    @property
    def _where(self) -> str:
        name = self.occasion.name if self.occasion else self.experiment
        return f" in experiment {name!r}" if name else ""

    def _from_data(self, place: str) -> Occasion:
        if self.occasion is None:
            raise InputError(f"{place}: it comes from a file, so [data] is needed too")
        return self.occasion

    def logged(self, entry: Section) -> Signal:
        """The course of an input that comes from a column."""
        column = entry.text("column")
        linear = entry.choice("hold", ("step", "linear")) == "linear"
        if "file" in entry:
            occasion = self._from_own_file(entry)
        else:
            own_keys = set(entry) - {"column", "hold", "extend"}
            entry.refuse(own_keys, "goes with a `file` of the input's own")
            occasion = self._from_data(entry.place("column"))
        recording = occasion.recording
        rows = _present(recording.times, recording.columns[column])
        times = recording.times[rows]
        values = recording.columns[column][rows]
        if len(times) == 0 or times[0] > self.t0:
            cause = f"column {column!r} has no value at or before the start time, {self.t0:g}"
            raise entry.error(None, f"{cause}{self._where}; add a row that gives one")
        falls_short = self.last_reading - times[-1] > 1e-9 * (self.last_reading - self.t0)
        if linear and falls_short and not may_be_held(values, entry):
            raise entry.error(
                None,
                f"column {column!r} ends at {times[-1]:g}{self._where}, before the last reading; "
                "end the [data] window there, or hold its last value with extend = true",
            )
        is_tied = np.diff(times, prepend=-np.inf) == 0
        clashes = np.zeros(len(recording.times), bool)
        clashes[rows] = is_tied & (np.diff(values, prepend=np.nan) != 0)
        occasion.require_order(~np.isnan(recording.columns[column]), clashes)
        # From one moment to the next the value is held, since a line between them would be steep.
        placed = occasion.placed[rows]
        jumps = np.flatnonzero(is_tied & (placed > times))
        held = np.insert(values, jumps, values[jumps - 1])
        return Signal(np.insert(placed, jumps, placed[jumps]), held, linear)

    def _from_own_file(self, entry: Section) -> Occasion:
        """Its rows, with their times on the clock of the data."""
        own_clock = "time" in entry or "interval" in entry
        keys = entry if own_clock else self.data.only(["time"]).under(entry)
        column, time = entry.text("column"), time_of(keys)
        wanted = {column: entry.place("column"), time: keys.place("time")}
        group = (self.data.text("group"), None) if "group" in self.data else None
        dialect = self.data.only(["time_zone"]).under(entry)
        table, groups = self.library.table(dialect, time, wanted, group)
        if groups and self.experiment not in groups:
            advice = suggest(self.experiment, groups)
            raise entry.error(
                "file", f"{table.name} has no experiment {self.experiment!r}; {advice}"
            )
        own = Recording.of(table, groups.get(self.experiment), time, lambda _: None)
        if "time_unit" in self.data and "time_unit" not in entry and own.origin is None:
            raise entry.error(None, f'say the time_unit of {table.name} too, as time_unit = "s"')
        if not entry.flag("sort"):
            require_running_clock(own, [column])
        origin = self.occasion.recording.origin if self.occasion else None
        if "offset" in entry:
            own.times = own.times + entry.number("offset")
        elif own.origin and origin and _clock(own.origin) == _clock(origin):
            own.times = np.round(own.times + float(own.origin.seconds - origin.seconds), 9)
        elif self.occasion and (own.origin or origin):
            advice = "say at which of the data's times its clock starts, as offset = 0"
            if {_clock(own.origin), _clock(origin)} == {Kind.LOCAL.value, Kind.ZONED.value}:
                advice = "set [data] time_zone"
            raise entry.error(
                None,
                f"{table.name} has {_clock(own.origin)}, and the data {_clock(origin)}; {advice}",
            )
        return Occasion(self.experiment, self.experiment, own, may_sort=entry.flag("sort"))

    def at_start(self, column: Column, *, is_used_later: bool) -> float:
        """The value that a column has at the start."""
        recording = self._from_data(column.place).recording
        rows = _present(recording.times, recording.columns[column.name])
        times = recording.times[rows]
        values = recording.columns[column.name][rows]
        if is_used_later and column.is_covariate and not column.may_change:
            self._require_constant(column, rows[(self.t0 <= times) & (times <= self.last_reading)])
        if (there := values[np.isclose(times, self.t0, rtol=1e-12, atol=0)]).size:
            return float(there.mean()) if np.ptp(there) else float(there[0])
        if len(values) > (not column.is_covariate) and not np.ptp(values):
            return float(values[0])
        first = (
            f"; its first is at {times[times > self.t0][0]:g}" if (times > self.t0).any() else ""
        )
        raise InputError(
            f"{column.place}: column {column.name!r} has no value at the start time, "
            f"{self.t0:g}{self._where}{first}"
        )

    def _require_constant(self, column: Column, rows: Indices) -> None:
        recording = self._from_data(column.place).recording
        values = recording.columns[column.name][rows]
        if (changed := rows[~np.isclose(values, values[:1], rtol=1e-9, atol=0)]).size:
            raise InputError(
                f"{column.place}: {column.name!r} changes on {recording.name}, line "
                f"{recording.lines[changed[0]]}, so it is no constant. Move it to [inputs], with "
                'hold = "step" or "linear", or take its first value by adding at = "start"'
            )

    def schedules(self, end: float) -> dict[str, Schedule]:
        """The schedule of each event by its name, at least as far as the end."""
        found = {}
        constants = partial(self.equations.scope.constant, experiment=self.experiment)
        for jump in self.equations.jumps:
            if jump.name in self.known_schedules:
                found[jump.name] = self.known_schedules[jump.name]
            elif "at" in jump.entry:
                found[jump.name] = listed(jump.entry, constants, self.occasion)
            else:
                occasion = self._from_data(jump.entry.place("column"))
                found[jump.name] = from_column(jump, occasion, end)
            if self.occasion is None or self.occasion.is_first:  # a reset undoes the earlier ones
                self._check_the_start(jump, found[jump.name].times, end)
        require_no_dose_twice(self.equations.jumps, [*found.values()], self._where)
        return found

    def _check_the_start(self, jump: Jump, times: Array, end: float) -> None:
        name = f"event {jump.name!r}"
        if (early := int((times < self.t0).sum())) and not self.t0_is_given:
            raise jump.entry.error(
                None,
                f"it happens at {times.min():g}{self._where}, before the first time, "
                f"{self.t0:g}; say when the initial state holds, as t0 = {times.min():g} would",
            )
        if early:
            self.notes.append(
                f"{name}: {early} lie before t0{self._where}, where the state is the initial one"
            )
        if not (times < end).any():
            self.notes.append(f"{name} does not happen before the last reading{self._where}")

    def _event(self, feed: Event, schedule: Schedule) -> Signal | Impulses:
        if feed.part == "flow":
            return schedule.flow(self.t0)
        times, amounts = schedule.boluses(feed.entry, self._where)
        return Impulses(times, amounts if feed.part == "amount" else np.ones(len(times)))


def may_be_held(values: Array, entry: Section) -> bool:
    """Whether an input's last value may go on, as it does if it ends level or has `extend`."""
    is_level = len(values) == 1 or values[-1] == values[-2]
    return bool(is_level or entry.flag("extend"))


def _clock(origin: Origin | None) -> str:
    """The kind of a table's times. Only two of one kind can be compared."""
    if origin is None:
        return "plain numbers"
    return str((Kind.ZONED if origin.kind is Kind.UNIX else origin.kind).value)


def _present(times: Array, values: Array) -> Indices:
    """The rows that have a value, by their times."""
    order = np.argsort(times, kind="stable")
    return order[~np.isnan(values[order])]
