"""The experiment's half of a problem file: [data] or [simulate], [inputs] and the start time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, Signal, lay_out
from odearena.model.graph import Graph
from odearena.model.problem import Model
from odearena.model.schedule import scheduled_signal
from odearena.model.simulation import Simulation
from odearena.readers.section import Section
from odearena.readers.simulate_section import Times, read_options, read_times
from odearena.readers.table import read_table


def read_experiment(
    root: Section, model: Model, schedule: Sequence[int], file: Path | None
) -> tuple[Experiment, Simulation, list[str]]:
    """The experiment, how to simulate its like, and notes on what was skipped or assumed."""
    if "simulate" in root and "data" not in root and file is None:
        return _without_data(root, model, schedule)
    data, observe = root.table("data"), root.table("observe")
    data.allow("file", "time", "window")
    inputs = [_input_entry(root.table("inputs"), name) for name in root.table("inputs")]
    if file is None:
        file = root.file.parent / data.text("file")
        if not file.is_file():
            raise data.error("file", f"there is no file {str(file)!r}")

    time = data.text("time")
    places = {entry.text("column"): entry.place("column") for entry in inputs}
    places |= {column: observe.place(column) for column in observe}
    table = read_table(file, time, places | {time: data.place("time")})
    notes = list(table.notes)
    times = table.columns[time]
    readings = np.column_stack([table.columns[column] for column in observe])

    inside = _inside_window(data, times)
    t0 = root.number("t0") if "t0" in root else float(times[inside].min())
    for column, values in zip(observe, readings[inside].T, strict=True):
        if np.isnan(values).all():
            where = " inside the window" if "window" in data else ""
            raise observe.error(column, f"{file} has no reading in this column{where}")
    used = inside & ~np.isnan(readings).all(axis=1)
    first, last = times[used].min(), times[used].max()
    if first < t0:
        cause = f"{t0:g} is after the first reading, at {first:g}"
        raise root.error("t0", f"{cause}; start earlier, or leave readings out with [data] window")

    signals = [_signal(entry, times, table.columns, t0, last, notes) for entry in inputs]
    clocked = _scheduled(model, schedule, t0, last)
    experiment = lay_out(t0, times[used], readings[used], signals + clocked)
    if len(experiment.times) < 2:
        cause = f"every reading is at the start time, {t0:g}, so there is nothing to solve"
        raise data.error(None, f"{cause}; set t0 if the initial state holds earlier")

    section = root.table("simulate")
    simulation = Simulation(
        t0=t0,
        signals=(*signals, *clocked),
        times=times[used],
        blanks=0 * readings[used],
        count=None,
        replaces_data=False,
        **read_options(section, model),
    )
    # Other data, or a window, may start after the times that the file's own simulation has.
    if "times" in section and (asked := read_times(section)).candidates.min() >= t0:
        return experiment, _at_times(simulation, asked, signals, model, schedule), notes
    if "times" in section:
        notes.append(f"[simulate] times start before t0 ({t0:g}), so the data's times are used")
    return experiment, simulation, notes


def _without_data(
    root: Section, model: Model, schedule: Sequence[int]
) -> tuple[Experiment, Simulation, list[str]]:
    """The readings are left at zero, for the reference to fill in."""
    section = root.table("simulate")
    options, asked = read_options(section, model), read_times(section)
    if root.table("inputs").entries:
        raise root.error("inputs", "inputs come from a file, so [data] is needed too")
    if unknown := [each.name for each in model.parameters if each.truth is None]:
        raise root.table("parameters").error(unknown[0], "simulating the data needs its truth")
    first, last = asked.candidates.min(), asked.candidates.max()
    t0 = root.number("t0") if "t0" in root else float(first)
    if first < t0 or last <= t0:
        raise section.error("times", f"should be at or after t0 ({t0:g}), and one of them after it")
    if options["noise"] is None:
        options["noise"] = np.zeros(len(model.columns))
    empty = Simulation(t0, (), np.empty(0), np.empty(0), None, replaces_data=True, **options)
    plan = _at_times(empty, asked, [], model, schedule)
    notes = ["there is no [data], so the readings are simulated from truth"]
    return lay_out(t0, plan.times, plan.blanks, plan.signals), plan, notes


def _at_times(
    plan: Simulation, times: Times, signals: list[Signal], model: Model, schedule: Sequence[int]
) -> Simulation:
    clocked = _scheduled(model, schedule, plan.t0, times.candidates.max())
    blanks = np.zeros((len(times.candidates), len(model.columns)))
    return replace(
        plan, signals=(*signals, *clocked), times=times.candidates, blanks=blanks, count=times.drawn
    )


def _scheduled(model: Model, schedule: Sequence[int], t0: float, t1: float) -> list[Signal]:
    return [scheduled_signal(Graph(model.nodes), node, t0, t1) for node in schedule]


def _input_entry(inputs: Section, name: str) -> Section:
    entry = inputs.table(name, 'a table such as { column = "u", hold = "step" }')
    entry.allow("column", "hold")
    return entry


def _inside_window(data: Section, times: Array) -> NDArray[np.bool_]:
    start, end = -math.inf, math.inf
    if "window" in data:
        ends = data.get("window", (list,), "[from, to]")
        if len(ends) != 2:
            raise data.error("window", f"should be two numbers, [from, to], not {ends!r:.80}")
        window = Section(data.file, {"from": ends[0], "to": ends[1]}, (*data.path, "window"))
        start, end = window.number("from", finite=False), window.number("to", finite=False)
    inside = (start <= times) & (times <= end)
    if not inside.any():
        span = f"the data run from {times.min():g} to {times.max():g}"
        raise data.error("window", f"no row lies from {start:g} to {end:g}; {span}")
    return inside


def _signal(
    entry: Section, times: Array, columns: dict[str, Array], t0: float, t1: float, notes: list[str]
) -> Signal:
    column = entry.text("column")
    linear = entry.choice("hold", ("step", "linear")) == "linear"
    order = np.argsort(times, kind="stable")
    order = order[~np.isnan(columns[column][order])]
    times, values = times[order], columns[column][order]
    if len(times) == 0 or times[0] > t0:
        cause = f"column {column!r} has no value at or before the start time, {t0:g}"
        raise entry.error(None, f"{cause}; add a row that gives one")
    if linear and times[-1] < t1:
        notes.append(f"input {column!r} ends at {times[-1]:g}, and is held from there on")
    if (clashes := np.flatnonzero((np.diff(times) == 0) & (np.diff(values) != 0))).size:
        notes.append(
            f"input {column!r} has different values at one time (first at "
            f"{times[clashes[0]]:g}); the later row holds from then on"
        )
    return Signal(times, values, linear)
