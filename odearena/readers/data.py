"""The data's half of a problem file: which experiments there are, and the rows of each."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from odearena.errors import InputError, suggest
from odearena.model.arrays import Array, Indices
from odearena.model.experiment import Design
from odearena.readers.equations import Equations
from odearena.readers.experiments import DATA_KEYS, Overrides, no_overrides
from odearena.readers.recording import Constants, Library, Recording, columns_in
from odearena.readers.section import Section
from odearena.readers.selection import in_numbers, labels_in, selected
from odearena.readers.signals import Signals, columns_for_inputs
from odearena.readers.simulate_section import Times, read_times
from odearena.readers.table.dialect import COUNTED, time_of
from odearena.readers.table.table import Table

_UNIX_TIME = 1e9


class ExperimentData(NamedTuple):
    design: Design
    readings: Array
    simulated: Design  # where [simulate] would put its readings
    is_fitted: bool


class _EmptyRunError(InputError):
    """There is nothing to fit in it."""


class _AtStartError(_EmptyRunError):
    """Its readings are all of the initial state."""


class DataReader:
    def __init__(
        self, root: Section, data: Section, equations: Equations, overrides: Mapping[str, Overrides]
    ) -> None:
        data.allow("group", *DATA_KEYS)
        self._root, self._data, self._overrides = root, data, overrides
        self._equations, self._none = equations, no_overrides(root)
        self._notes: list[str] = []
        self._accounts: list[str] = []
        simulate = root.table("simulate")
        own_files = any("file" in each.data for each in overrides.values())
        self.is_simulated = "simulate" in root and not data.entries and not own_files
        asked = "times" in simulate or self.is_simulated
        self.times: Times | None = read_times(simulate) if asked else None
        self._library = Library(keeps_unix_time=self._speaks_unix_time())

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self._library.notes, *self._notes]))

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys([*self._library.summaries, *self._accounts]))

    @property
    def time_label(self) -> str:
        for keys in (
            self._data,
            *(self._data.under(each.data) for each in self._overrides.values()),
        ):
            if "interval" in keys and time_of(keys) == COUNTED:
                return "time (s)" if "time_unit" in keys else "t"
            if "time" in keys:
                converted = "time_unit" in keys or self._library.has_timestamps
                return "time (s)" if converted else keys.text("time")
        return "t"

    def experiments(self) -> list[ExperimentData]:
        read = self._without_data if self.is_simulated else self._from_table
        names, empty = self._names(), dict[str, _EmptyRunError]()
        found: dict[str, ExperimentData] = {}
        for name in names:
            try:
                found[name] = read(name)
            except _EmptyRunError as error:
                if not isinstance(error, _AtStartError) and (not name or name in self._overrides):
                    raise
                empty[name] = error
        if not found:
            raise next(iter(empty.values()))
        shortest = min(each.design.times.max() - each.design.t0 for each in found.values())
        for name, cause in empty.items():
            if isinstance(cause, _AtStartError):
                found[name] = self._from_table(name, reach=shortest)
            else:  # a subject who was dosed and never sampled, say
                self._notes.append(f"skipped experiment {name!r}: {cause}")
        experiments = [found[name] for name in names if name in found]
        fitted = [each for each in experiments if each.is_fitted]
        if not fitted:
            raise self._root.error(
                "experiments", "every experiment has fit = false, so nothing is fitted"
            )
        counts = np.sum([(each.design.weights > 0).sum(axis=0) for each in fitted], axis=0)
        model, observations = self._equations.model, self._equations.observations
        for column, each, count in zip(model.columns, observations, counts, strict=True):
            if not count:
                name = " or ".join(self._library.names[:3])
                where = " inside the window" * ("window" in self._data)
                where += " for which `where` holds" * bool(each.selection)
                raise self._root.table("observe").error(
                    column, f"{name} has no reading in this column{where}"
                )
        return experiments

    def _speaks_unix_time(self) -> bool:
        """A file that gives its own times so wants them as they are."""
        sections = [self._root, self._data]
        sections += [
            part for each in self._overrides.values() for part in (each.section, each.data)
        ]
        given = [s.entries[key] for s in sections for key in ("t0", "window") if key in s]
        numbers = [x for each in given for x in (each if isinstance(each, list) else [each])]
        events = self._root.table("events")
        for at in (events.table(name).entries.get("at") for name in events):
            numbers += at if isinstance(at, list) else []
        if self.times:
            numbers.append(float(self.times.candidates.max()))
        graph, parameters = self._equations.scope.graph, self._equations.model.parameters
        for node in graph.nodes:  # as in t − 1.7e9, or t > t_on
            args = [graph.nodes[arg] for arg in node.args]
            if node.op in ("subtract", "less", "less_equal") and any(a.op == "t" for a in args):
                numbers += (
                    parameters[int(a.value)].guess if a.op == "p" else a.value for a in args
                )
        return any(isinstance(x, int | float) and _UNIX_TIME <= x < math.inf for x in numbers)

    def _names(self) -> list[str]:
        if "group" not in self._data:
            return list(self._overrides) or [""]
        key = self._data.text("group"), self._data.place("group")
        groups = self._table("", self._derived(self._none), self._data, key)[2]
        for name, each in self._overrides.items():
            if name not in groups and "file" not in each.data:
                raise each.section.error(
                    None, f"column {key[0]!r} has no experiment {name!r}; {suggest(name, groups)}"
                )
        return list(dict.fromkeys([*groups, *self._overrides]))

    def _constants(self, experiment: str) -> Constants:
        return cache(partial(self._equations.scope.constant, experiment=experiment))

    def _derived(self, own: Overrides) -> Section:
        """What only this experiment defines comes first, so that the shared definitions see it."""
        shared = self._root.table("columns")
        return own.columns.only(set(own.columns) - set(shared)).under(shared).under(own.columns)

    def _start(self, own: Overrides) -> Section:
        """Where the experiment's t0 is, if it has one."""
        return self._root.only(["t0"]).under(own.section)

    def _signals(
        self, experiment: str, data: Section, recording: Recording | None, start: Section, t0: float
    ) -> Signals:
        scope = self._equations.scope
        return Signals(
            scope, self._library, data, experiment, recording, t0, "t0" in start, self._notes
        )

    def _table(
        self, experiment: str, derived: Section, data: Section, group: tuple[str, str] | None
    ) -> tuple[str | None, Table, dict[str, Indices]]:
        """Its time column, unless that is derived; the table; and its groups."""
        time, constants = time_of(data), self._constants(experiment)
        observations = self._equations.observations
        ours = set() if time in derived else {"t"}
        wanted: dict[str, str] = {}
        as_text: dict[str, str] = {}
        for name in derived:
            wanted |= columns_in(derived, name, constants, ours)
            ours.add(name)
        ours |= (named := self._renamed())
        for each in observations:
            if each.by_columns is not None:
                wanted |= columns_in(each.by_columns, "sigma", constants, ours | {"reading", "t"})
            if each.selection is not None:
                numeric, stand_ins = in_numbers(each.selection)
                wanted |= columns_in(numeric, "where", constants, ours | {"t", *stand_ins})
                as_text |= labels_in(each.selection, derived)
        asked = columns_for_inputs(self._equations.scope, experiment)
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
        column, observed = None if time in derived else time, [x.column for x in observations]
        return column, *self._library.table(
            data, column, wanted, group, as_text=as_text, observed=observed
        )

    def _renamed(self) -> set[str]:
        """The observations whose names are not those of their columns."""
        pairs = zip(self._equations.model.columns, self._equations.observations, strict=True)
        return {name for name, each in pairs if name != each.column}

    def _recording(self, experiment: str, own: Overrides, data: Section) -> Recording:
        """Each observation's readings are a column of it, under the observation's name."""
        derived = self._derived(own)
        grouped = "group" in data and "file" not in own.data
        key = (data.text("group"), data.place("group")) if grouped else None
        time, table, groups = self._table(experiment, derived, data, key)
        if grouped and experiment not in groups:
            raise own.section.error(None, f"{table.name} has no rows of this experiment")
        recording = Recording.of(table, groups.get(experiment), time, self._constants(experiment))
        if time is None:
            data.refuse(("time_unit", "time_format"), "cannot go with a time from [columns]")
        elif "window" in data:
            recording.counted = _inside_window(data, recording.times)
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
        observations, everything = self._equations.observations, np.ones(len(recording.lines), bool)
        chosen = [
            selected(x.selection, derived, recording) if x.selection else everything
            for x in observations
        ]
        recording.columns |= {
            name: np.where(rows & ~recording.no_reading, recording.columns[each.column], np.nan)
            for name, each, rows in zip(
                self._equations.model.columns, observations, chosen, strict=True
            )
        }
        for rows in {id(rows): rows for rows in chosen}.values():
            steps = np.diff(recording.times[rows])
            if not ((steps < 0).any() and (steps > 0).any()):
                continue
            advice = "" if grouped else "; if they are separate experiments, set [data] group"
            self._notes.append(
                f"{table.name}: time restarts or goes back on line "
                f"{recording.lines[rows][1 + np.argmax(steps < 0)]}. The rows are sorted, and "
                f"those at one time count as replicates{advice}"
            )
        return recording

    def _from_table(self, name: str, reach: float = 0.0) -> ExperimentData:
        """`reach` is how far to solve if every reading is at the start."""
        own = self._overrides.get(name, self._none)
        data, where = self._data.under(own.data), f" of experiment {name!r}" * bool(name)
        recording, start = self._recording(name, own, data), self._start(own)
        times, model = recording.times, self._equations.model
        readings = np.column_stack([recording.columns[column] for column in model.columns])
        inside = _inside_window(data, times)
        t0 = start.number("t0") if "t0" in start else float(times[inside].min())
        readings[~inside] = np.nan
        for column, values, each in zip(
            model.columns, readings.T, self._equations.observations, strict=True
        ):
            if (marked := np.isin(values, each.missing)).any():
                values[marked] = np.nan
                self._accounts.append(
                    f"{marked.sum()} readings of {column!r}{where} are listed as missing"
                )
        if not (used := ~np.isnan(readings).all(axis=1)).any():
            within = where + " inside the window" * ("window" in data)
            within += " for which `where` holds" * bool(self._equations.observations[0].selection)
            place = self._root.table("observe").place(model.columns[0])
            raise _EmptyRunError(f"{place}: {recording.name} has no reading in this column{within}")
        first, last = times[used].min(), times[used].max()
        if first < t0:
            cause = f"{t0:g} is after the first reading{where}, at {first:g}"
            raise start.error(
                "t0", f"{cause}; start earlier, or leave readings out with [data] window"
            )
        if last - t0 <= 4 * np.spacing(abs(last)) and not reach:
            cause = (
                f"every reading{where} is at the start time, {t0:g}, so there is nothing to solve"
            )
            raise _AtStartError(
                f"{data.place()}: {cause}; set t0 if the initial state holds earlier"
            )
        if outside := int((~inside).sum()):
            self._accounts.append(
                f"{recording.name}: {outside:,} rows{where} lie outside the window"
            )

        weights = np.column_stack(list(self._weights(recording, readings)))
        signals = self._signals(name, data, recording, start, t0)
        times, weights, readings = times[used], weights[used], readings[used]
        if reach:  # a solver needs somewhere to go, so a row without a reading follows
            self._notes.append(
                f"experiment {name!r} has readings only at its start, {t0:g}, so they are compared "
                "with its initial state"
            )
            times, signals = np.append(times, t0 + reach), replace(signals, notes=[])
            weights, readings = (np.pad(each, ((0, 1), (0, 0))) for each in (weights, readings))
        design = simulated = Design(t0, signals.until(times.max()), times, weights, name)
        # Other data, or a window, may start after the times that the file's own simulation has.
        if self.times and self.times.candidates.min() < t0:
            self._notes.append(
                f"[simulate] times start before t0 ({t0:g}), so the data's times are used"
            )
        elif self.times:
            further = replace(signals, notes=[]).until(self.times.candidates.max())
            simulated = replace(design.at_times(self.times.candidates), signals=further)
        return ExperimentData(design, readings, simulated, own.is_fitted)

    def _weights(self, recording: Recording, readings: Array) -> Iterator[Array]:
        """Of each column. Readings that its noise model cannot take are refused."""
        model, observe = self._equations.model, self._root.table("observe")
        spreads = model.spreads(readings)
        for k, each in enumerate(self._equations.observations):
            values, place = readings[:, k], observe.place(model.columns[k])
            gap, sigma = np.isnan(values), np.ones(len(values))
            if each.noise.log:
                advice = (
                    ", which has no logarithm; empty the cell, or add missing = [0] to this entry"
                )
                recording.require(gap | (values > 0), place, "the reading is", values, advice)
            if each.by_columns is not None:
                own = dict.fromkeys(["reading", model.columns[k], each.column], values)
                sigma = recording.evaluate(each.by_columns, "sigma", own)
            whole, advice = sigma * spreads[:, k], ", and should be above 0"
            recording.require(
                gap | ((whole > 0) & (whole < math.inf)), place, "sigma is", whole, advice
            )
            yield np.divide(1, sigma**2, out=np.zeros(len(values)), where=~gap)

    def _without_data(self, name: str) -> ExperimentData:
        """The readings are left at zero, for the reference to fill in."""
        assert self.times is not None
        own, times = self._overrides.get(name, self._none), self.times.candidates
        for each in self._equations.observations:
            if each.by_columns is not None:
                raise each.by_columns.error(
                    "sigma", "it comes from a file, so [data] is needed too"
                )
        start = self._start(own)
        t0 = start.number("t0") if "t0" in start else float(times.min())
        if times.min() < t0 or times.max() <= t0:
            cause = f"should be at or after t0 ({t0:g}), and one of them after it"
            raise self._root.table("simulate").error("times", cause)
        self._notes.append("there is no [data], so the readings are simulated from truth")
        signals = self._signals(name, self._data, None, start, t0)
        weights = np.ones((len(times), len(self._equations.model.columns)))
        design = Design(t0, signals.until(times.max()), times, weights, name)
        return ExperimentData(design, 0 * weights, design, own.is_fitted)


def _inside_window(data: Section, times: Array) -> NDArray[np.bool_]:
    start, end = -math.inf, math.inf
    if "window" in data:
        ends = data.get("window", (list,), "[from, to]")
        if len(ends) != 2:
            raise data.error("window", f"should be two numbers, [from, to], not {ends!r:.80}")
        window = Section(
            data.file,
            {"from": ends[0], "to": ends[1]},
            (*data.homes.get("window", data.path), "window"),
        )
        start, end = window.number("from", finite=False), window.number("to", finite=False)
    inside = (start <= times) & (times <= end)
    if not inside.any():
        span = f"the data run from {times.min():g} to {times.max():g}"
        raise _EmptyRunError(
            f"{data.place('window')}: no row lies from {start:g} to {end:g}; {span}"
        )
    return inside
