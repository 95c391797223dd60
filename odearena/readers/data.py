"""The data's half of a problem file: which experiments there are, and the rows of each."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.model.experiment import Design
from odearena.readers.data_rows import EmptyRunError, RowReader, inside_window
from odearena.readers.equations import Equations
from odearena.readers.experiments import DATA_KEYS, Clocked, Overrides
from odearena.readers.observations import Observation
from odearena.readers.occasion import Occasion
from odearena.readers.record import Record
from odearena.readers.recording import Library, Recording
from odearena.readers.section import Section
from odearena.readers.signals import Signals
from odearena.readers.simulate_section import Times, read_times, require_room
from odearena.readers.table.dialect import COUNTED, time_of
from odearena.readers.table.steps import Kind

_UNIX_TIME = 1e9


class ExperimentData(NamedTuple):
    design: Design
    readings: Array
    simulated: Design  # where [simulate] would put its readings
    is_fitted: bool
    subject: str  # its name in the problem file, which the occasions of a dosing table share
    record: Record


class _AtStartError(EmptyRunError):
    """Its readings are all of the initial state."""


class DataReader:
    """`equations` gain the infusions that the tables ask for, when the experiments are read."""

    def __init__(
        self, root: Section, data: Section, equations: Equations, overrides: Mapping[str, Overrides]
    ) -> None:
        data.allow("group", *DATA_KEYS)
        self._root, self._data, self._overrides = root, data, overrides
        self.equations = equations
        self.cannot_simulate = ""  # or else the reason
        self._notes: list[str] = []
        self._accounts: list[str] = []
        simulate = root.table("simulate")
        own_files = any("file" in each.data for each in overrides.values())
        self.is_simulated = "simulate" in root and not data.entries and not own_files
        asked = "times" in simulate or self.is_simulated
        self.times: Times | None = read_times(simulate) if asked else None
        self._library = Library(keeps_unix_time=self._speaks_unix_time())
        self._rows = RowReader(root, data, equations, overrides, self._library)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self._library.notes, *self._rows.notes, *self._notes]))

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
        names = self._rows.names()
        if self.times:
            columns = len(self.equations.observations)
            require_room(self._root.table("simulate"), self.times, len(names), columns)
        experiments = [*map(self._without_data, names)] if self.is_simulated else self._read(names)
        fitted = [each for each in experiments if each.is_fitted]
        if not fitted:
            raise self._root.error(
                "experiments", "every experiment has fit = false, so nothing is fitted"
            )
        counts = np.sum([(each.design.weights > 0).sum(axis=0) for each in fitted], axis=0)
        model = self.equations.model
        observations = self.equations.observations
        for column, each, count in zip(model.columns, observations, counts, strict=True):
            if not count:
                name = " or ".join(self._library.names[:3])
                where = _restrictions(self._data, each)
                raise self._root.table("observe").error(
                    column, f"{name} has no reading in this column{where}"
                )
        return experiments

    def _read(self, names: list[str]) -> list[ExperimentData]:
        occasions: list[Occasion] = []
        empty: dict[str, EmptyRunError] = {}
        for name in names:
            try:
                occasions += self._rows.occasions(name)
            except EmptyRunError as error:
                empty[name] = error
        self.equations = self.equations.with_infusions([*self._rows.choice.infused.values()])
        found: dict[str, ExperimentData] = {}
        for occasion in occasions:
            try:
                found[occasion.name] = self._from_table(occasion)
            except EmptyRunError as error:
                empty[occasion.name] = error
        for name, cause in empty.items():
            if not found or (name in self._overrides and not isinstance(cause, _AtStartError)):
                raise cause
        shortest = min(each.design.times.max() - each.design.t0 for each in found.values())
        for occasion in occasions:
            if isinstance(empty.get(occasion.name), _AtStartError):
                found[occasion.name] = self._from_table(occasion, reach=shortest)
        # A subject who was dosed and never sampled, say.
        self._notes += [
            f"skipped experiment {k!r}: {x}" for k, x in empty.items() if k not in found
        ]
        return [found[each.name] for each in occasions if each.name in found]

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
        graph = self.equations.scope.graph
        parameters = self.equations.model.parameters
        for node in graph.nodes:  # as in t − 1.7e9, or t > t_on
            args = [graph.nodes[arg] for arg in node.args]
            if node.op in ("subtract", "less", "less_equal") and any(a.op == "t" for a in args):
                numbers += (
                    parameters[int(a.value)].guess if a.op == "p" else a.value for a in args
                )
        return any(isinstance(x, int | float) and _UNIX_TIME <= x < math.inf for x in numbers)

    def _require_known_zero(self, recording: Recording, data: Section) -> None:
        """A model that uses t itself, and not only in a switch, depends on where time starts."""
        is_guessed = recording.origin and recording.origin.kind is Kind.UNIX
        if is_guessed and "unix_time" not in data and self._uses_time:
            raise data.error(
                "time",
                "these look like Unix times, and the model uses t; set unix_time = true to count "
                "t in seconds from the first, or false to keep the numbers",
            )

    @cached_property
    def _uses_time(self) -> bool:
        model = self.equations.model
        roots = [*model.initial_nodes, *model.rate_nodes, *model.output_nodes, *model.jump_nodes]
        return "t" in self.equations.scope.graph.depends_on(roots)

    @cached_property
    def _fixed(self) -> set[int]:
        """The inputs that the model needs after its start."""
        model = self.equations.model
        feeds = self.equations.scope.feeds
        switches = [feed.node for feed in feeds if isinstance(feed, Clocked)]
        roots = [*model.rate_nodes, *model.jump_nodes, *model.residual_nodes, *switches]
        return self.equations.used("u", roots)

    def _start(self, own: Overrides) -> Section:
        """Where the experiment's t0 is, if it has one."""
        return self._root.only(["t0"]).under(own.section)

    def _from_table(self, occasion: Occasion, reach: float = 0.0) -> ExperimentData:
        """`reach` is how far to solve if every reading is at the start."""
        name = occasion.name
        recording = occasion.recording
        own = self._rows.own(occasion.subject)
        data, where = self._data.under(own.data), f" of experiment {name!r}" * bool(name)
        start = self._start(own) if occasion.is_first else self._root.only([])
        self._require_known_zero(recording, data)
        times = recording.times
        model = self.equations.model
        readings = np.column_stack([recording.columns[column] for column in model.columns])
        inside = inside_window(data, times)
        t0 = start.number("t0") if "t0" in start else float(times[inside].min())
        if not occasion.is_first:  # the reset gives the state, wherever the window starts
            t0 = float(times[0])
        readings[~inside] = np.nan
        for column, values, each in zip(
            model.columns, readings.T, self.equations.observations, strict=True
        ):
            if (marked := np.isin(values, each.missing)).any():
                values[marked] = np.nan
                self._accounts.append(
                    f"{marked.sum()} readings of {column!r}{where} are listed as missing"
                )
        if not (used := ~np.isnan(readings).all(axis=1)).any():
            within = where + _restrictions(data, self.equations.observations[0])
            place = self._root.table("observe").place(model.columns[0])
            raise EmptyRunError(f"{place}: {recording.name} has no reading in this column{within}")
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
        signals = Signals(
            equations=self.equations,
            library=self._library,
            data=data,
            experiment=occasion.subject,
            occasion=occasion,
            t0=t0,
            t0_is_given="t0" in start,
            last_reading=last,
            fixed=self._fixed,
            notes=self._notes,
        )
        times = occasion.placed[used]
        weights = weights[used]
        readings = readings[used]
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
            cause = f"they start before the start{where}, {t0:g}; set t0, or start them later"
            self.cannot_simulate = f"{self._root.table('simulate').place('times')}: {cause}"
        elif self.times:
            further = replace(signals, notes=[]).until(self.times.candidates.max())
            simulated = replace(design.at_times(self.times.candidates), signals=further)
        record = Record(signals, design, self._rows.derived(own), recording.times[used])
        return ExperimentData(design, readings, simulated, own.is_fitted, occasion.subject, record)

    def _weights(self, recording: Recording, readings: Array) -> Iterator[Array]:
        """Of each column. Readings that its noise model cannot take are refused."""
        model = self.equations.model
        observe = self._root.table("observe")
        spreads = model.spreads(readings)
        for k, each in enumerate(self.equations.observations):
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
        own = self._rows.own(name)
        times = self.times.candidates
        for each in self.equations.observations:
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
        signals = Signals(
            equations=self.equations,
            library=self._library,
            data=self._data,
            experiment=name,
            occasion=None,
            t0=t0,
            t0_is_given="t0" in start,
            last_reading=times.max(),
            fixed=(),
            notes=self._notes,
        )
        weights = np.ones((len(times), len(self.equations.model.columns)))
        design = Design(t0, signals.until(times.max()), times, weights, name)
        record = Record(signals, design, self._rows.derived(own), None)
        return ExperimentData(design, 0 * weights, design, own.is_fitted, name, record)


def _restrictions(data: Section, observation: Observation) -> str:
    """Says in a message which rows were searched for the observation's readings."""
    words = " inside the window" if "window" in data else ""
    if observation.selection:
        words += " for which `where` holds"
    return words
