"""The values of the model's inputs in one experiment."""

from dataclasses import dataclass

import numpy as np

from odearena.errors import InputError, suggest
from odearena.model.arrays import Array
from odearena.model.experiment import Impulses, Signal
from odearena.model.graph import Graph
from odearena.model.schedule import scheduled_signal, with_inputs
from odearena.readers.experiments import Column, Event, Logged, Settling, Steady, for_experiment
from odearena.readers.recording import Library, Recording
from odearena.readers.scope import Scope
from odearena.readers.section import Section
from odearena.readers.simulate_section import read_numbers
from odearena.readers.table.dialect import time_of


def columns_for_inputs(scope: Scope, experiment: str) -> dict[str, str]:
    """Of the experiment's own table, each with the place that asks for it."""
    wanted = {}
    for feed in scope.feeds:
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
    """`recording` is None for an experiment that is only simulated."""

    scope: Scope
    library: Library
    data: Section
    experiment: str
    recording: Recording | None
    t0: float
    t0_is_given: bool
    notes: list[str]

    def until(self, end: float) -> tuple[Signal | Impulses, ...]:
        found: list[Signal | Impulses] = []
        steady: dict[int, float] = {}
        zero = Signal(np.array([self.t0]), np.zeros(1), linear=False)
        for k, feed in enumerate(self.scope.feeds):
            if isinstance(feed, Logged):
                entry = for_experiment(feed.entries, self.experiment)
                found.append(zero if entry is None else self._logged(entry, end))
            elif isinstance(feed, Steady):
                value = for_experiment(feed.values, self.experiment)
                steady[k] = self._at_start(value) if isinstance(value, Column) else value
                found.append(Signal(zero.times, np.array([steady[k]]), linear=False))
            elif isinstance(feed, Settling):  # as it is from the start on
                steady[k] = 0.0
                found.append(zero)
            elif isinstance(feed, Event):
                times, amounts = self._events(feed.entry, end)
                found.append(Impulses(times, np.ones(len(times)) if feed.is_flag else amounts))
            else:
                graph = Graph(self.scope.graph.nodes)
                found.append(
                    scheduled_signal(graph, with_inputs(graph, feed.node, steady), self.t0, end)
                )
        return tuple(found)

    @property
    def _where(self) -> str:
        return f" in experiment {self.experiment!r}" * bool(self.experiment)

    def _column(self, name: str, place: str) -> tuple[Array, Array]:
        if self.recording is None:
            raise InputError(f"{place}: it comes from a file, so [data] is needed too")
        return _present(self.recording.times, self.recording.columns[name])

    def _logged(self, entry: Section, end: float) -> Signal:
        column = entry.text("column")
        linear = entry.choice("hold", ("step", "linear")) == "linear"
        if "file" in entry:
            times, values = self._from_own_file(entry)
        else:
            entry.refuse(set(entry) - {"column", "hold"}, "goes with a `file` of the input's own")
            times, values = self._column(column, entry.place("column"))
        if len(times) == 0 or times[0] > self.t0:
            cause = f"column {column!r} has no value at or before the start time, {self.t0:g}"
            raise entry.error(None, f"{cause}{self._where}; add a row that gives one")
        if linear and times[-1] < end:
            self.notes.append(
                f"input {column!r} ends at {times[-1]:g}{self._where}, and is held from there on"
            )
        if (clashes := np.flatnonzero((np.diff(times) == 0) & (np.diff(values) != 0))).size:
            self.notes.append(
                f"input {column!r} has different values at one time{self._where} (first at "
                f"{times[clashes[0]]:g}); the later row holds from then on"
            )
        return Signal(times, values, linear)

    def _from_own_file(self, entry: Section) -> tuple[Array, Array]:
        """If both files have timestamps, they are on one clock."""
        own_clock = "time" in entry or "interval" in entry
        keys = entry if own_clock else self.data.only(["time"]).under(entry)
        column, time = entry.text("column"), time_of(keys)
        wanted = {column: entry.place("column"), time: keys.place("time")}
        group = (self.data.text("group"), None) if "group" in self.data else None
        table, groups = self.library.table(entry, time, wanted, group)
        if groups and self.experiment not in groups:
            advice = suggest(self.experiment, groups)
            raise entry.error(
                "file", f"{table.name} has no experiment {self.experiment!r}; {advice}"
            )
        own = Recording.of(table, groups.get(self.experiment), time, lambda _: None)
        times, origin = own.times, self.recording.origin if self.recording else None
        if own.origin is not None and origin is not None:
            times = np.round(times + float(own.origin - origin), 9)
        elif own.origin is not None or origin is not None:
            self.notes.append(
                f"only one of {table.name} and the data has timestamps; its first is time 0"
            )
        if "time_unit" in self.data and "time_unit" not in entry and own.origin is None:
            raise entry.error(None, f'say the time_unit of {table.name} too, as time_unit = "s"')
        return _present(times, own.columns[column])

    def _at_start(self, column: Column) -> float:
        times, values = self._column(column.name, column.place)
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

    def _events(self, entry: Section, end: float) -> tuple[Array, Array]:
        if "at" in entry:
            times = np.array(
                read_numbers(entry, "at", lambda n: self.scope.constant(n, self.experiment))
            )
            amounts = entry.numbers("value") if "value" in entry else np.array(1.0)
            if amounts.shape not in ((), times.shape):
                raise entry.error("value", f"should be one number, or {len(times)} as `at` has")
            times, amounts = _present(times, np.broadcast_to(amounts, times.shape))
        else:
            times, amounts = self._column(entry.text("column"), entry.place("column"))
            times, amounts = times[amounts != 0], amounts[amounts != 0]
        name = f"event {entry.path[-1]!r}"
        if (twice := np.flatnonzero(np.diff(times) <= 4 * np.spacing(np.abs(times[1:])))).size:
            cause = f"it happens twice at time {times[twice[0]]:g}{self._where}"
            raise entry.error(
                None, f"{cause}; give it once, or split the experiments with [data] group"
            )
        if (early := int((times < self.t0).sum())) and not self.t0_is_given:
            raise entry.error(
                None,
                f"it happens at {times[0]:g}{self._where}, before the first time, {self.t0:g}; say "
                f"when the initial state holds, as t0 = {times[0]:g} would",
            )
        if early:
            self.notes.append(f"{name}: {early} before the start{self._where} are left out")
        if not ((times >= self.t0) & (times < end)).any():
            self.notes.append(f"{name} does not happen before the last reading{self._where}")
        return times, amounts


def _present(times: Array, values: Array) -> tuple[Array, Array]:
    """By time, without the gaps."""
    order = np.argsort(times, kind="stable")
    order = order[~np.isnan(values[order])]
    return times[order], values[order]
