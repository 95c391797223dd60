"""Lays a problem file's experiments out again, at other times and with other inputs."""

import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from odearena.base.errors import InputError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, Signal
from odearena.model.planning import Plan, Request
from odearena.readers.experiments import Steady
from odearena.readers.given_inputs import changes_by_name
from odearena.readers.input_table import InputTable
from odearena.readers.record import Changes, Record
from odearena.readers.signals import may_be_held
from odearena.readers.steady_state import with_settling
from odearena.readers.table.source import Source


class RecordPlanner:
    """A simulation starts as its record did, and keeps each input that it does not replace."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = {record.design.name: record for record in records}

    def plans(self, experiments: Sequence[Experiment], request: Request) -> list[Plan]:
        if request.times is not None and np.isinf(request.times).any():
            raise InputError("times: should be finite; for a steady state, give a late time")
        source = _as_table(self._records[experiments[0].name], request.inputs)
        if source is None:
            return [self._by_name(experiment, request) for experiment in experiments]
        return self._from_table(experiments, request, source)

    def _by_name(self, experiment: Experiment, request: Request) -> Plan:
        record = self._records[experiment.name]
        if request.times is not None:
            times = placed = request.times
        elif record.row_times is None:
            times = placed = experiment.times[experiment.rows]
        else:
            times = record.row_times
            placed = record.design.times[: len(times)]
        changes = Changes()
        if request.inputs is not None:
            changes = changes_by_name(record, request.inputs, placed)
        return _plan(record, times, placed, changes)

    def _from_table(
        self, experiments: Sequence[Experiment], request: Request, source: Source
    ) -> list[Plan]:
        all_signals = [record.signals for record in self._records.values()]
        subjects = None if request.is_choice else dict.fromkeys(x.experiment for x in all_signals)
        keeps_unix_time = all_signals[0].library.keeps_unix_time
        table = InputTable(source, subjects, keeps_unix_time=keeps_unix_time)
        plans = []
        for experiment in experiments:
            record = self._records[experiment.name]
            rows = table.rows_of(record)
            if rows is None and request.is_choice:
                raise InputError(f"inputs: the table has no row of experiment {experiment.name!r}")
            if rows is None:
                continue
            if request.times is None:
                times, placed = rows.times()
            else:
                times = placed = request.times
            changes = rows.changes(float(placed.max()))
            changes.notes += table.notes
            plans.append(_plan(record, times, placed, changes))
        if not plans:
            raise InputError("inputs: the table has only held-out experiments; set `experiment`")
        return plans


def _as_table(record: Record, inputs: object) -> Source | None:
    """A dict is a table if it has the data's column of times."""
    if isinstance(inputs, pd.DataFrame):
        return inputs
    if isinstance(inputs, str | os.PathLike):
        return Path(inputs)
    time = record.signals.data.entries.get("time", "t")
    if not isinstance(inputs, Mapping) or time not in inputs:
        return None
    try:
        return pd.DataFrame(dict(inputs))
    except (TypeError, ValueError) as error:
        raise InputError(f"inputs: it has {time!r}, so it should be a table: {error}") from None


def _plan(record: Record, times: Array, placed: Array, changes: Changes) -> Plan:
    """`placed` are the times at which the rows are solved."""
    end = float(placed.max())
    notes = list(changes.notes)
    logged = {k: _course(record, k, changes.signals.get(k), end, notes) for k in record.logged}
    _check_events(record, changes)
    equations = record.signals.equations
    scope = copy(equations.scope)
    scope.feeds = list(scope.feeds)
    for place, value in changes.constants.items():
        scope.feeds[place] = Steady({None: value})
    signals = replace(
        record.signals,
        equations=equations._replace(scope=scope),
        notes=[],
        known_signals=logged,
        known_schedules=changes.schedules,
    )
    design = replace(record.design, signals=signals.until(max(end, record.design.times.max())))
    # The time for settling follows from the record's length, as it did in the fit.
    design = with_settling(design, scope)
    return Plan(replace(design, times=placed), times, notes)


def _course(record: Record, place: int, new: Signal | None, end: float, notes: list[str]) -> Signal:
    """The course of an input from a column. The recorded one holds until the new one begins."""
    recorded = record.design.signals[place]
    assert isinstance(recorded, Signal)
    name = record.name_of(place)
    begins = np.inf if new is None else float(new.times[0])
    if new is not None:
        _require_reach(record, place, new, end)
        if begins <= record.design.t0:
            return new
        notes.append(f"input {name!r} is as recorded until its new values begin, at {begins:g}")
    needed = min(begins, end)
    _require_reach(record, place, recorded, needed)
    if _falls_short(record, max(recorded.times[-1], record.design.times.max()), needed):
        _require_settled(record, place, recorded, needed)
        notes.append(f"input {name!r} keeps its last recorded value after the record's end")
    if new is None:
        return recorded
    is_earlier = recorded.times < begins
    just_before, _ = recorded.at(np.array([np.nextafter(begins, -np.inf)]))
    times = np.concatenate([recorded.times[is_earlier], [begins], new.times])
    values = np.concatenate([recorded.values[is_earlier], just_before, new.values])
    return Signal(times, values, recorded.linear)


def _falls_short(record: Record, last: float, end: float) -> bool:
    return bool(end - last > 1e-9 * abs(end - record.design.t0))


def _require_reach(record: Record, place: int, signal: Signal, end: float) -> None:
    if not signal.linear or may_be_held(signal.values, record.logged[place]):
        return
    if _falls_short(record, signal.times[-1], end):
        raise InputError(
            f"input {record.name_of(place)!r} is interpolated, and ends at {signal.times[-1]:g}"
            f"{record.where}; give `inputs` its values as far as {end:g}"
        )


def _require_settled(record: Record, place: int, recorded: Signal, end: float) -> None:
    """A step in the record's very last row says nothing of how the input goes on."""
    last = recorded.times[-1]
    is_held_in_record = _falls_short(record, last, record.design.times.max())
    if is_held_in_record or may_be_held(recorded.values, record.logged[place]):
        return
    name = record.name_of(place)
    raise InputError(
        f"input {name!r} is still changing when its record ends, at {last:g}{record.where}; give "
        f"`inputs` its values as far as {end:g}, or hold the last one with "
        f"{{{name!r}: ([{float(last)!r}], {float(recorded.values[-1])!r})}}"
    )


def _check_events(record: Record, changes: Changes) -> None:
    """New events replace all the recorded ones, so they must speak for the time of each."""
    if not changes.schedules:
        return
    start = record.design.t0
    recorded = replace(record.signals, notes=[]).schedules(start)
    for name, schedule in changes.schedules.items():
        first = schedule.times.min(initial=np.inf)
        if first < start:
            raise InputError(
                f"inputs: event {name!r} happens at {first:g}, before the start{record.where}, "
                f"which is at {start:g}"
            )
        given_from = changes.given_from[name]
        times = recorded[name].times
        earlier = times[(times >= start) & (times < given_from)]
        if len(earlier):
            raise InputError(
                f"inputs: event {name!r} is given from {given_from:g} on, but the record has it "
                f"at {earlier.min():g}{record.where}; give the earlier ones too, or leave them out "
                f"with an amount of 0 at {start:g}"
            )
