"""The experiment's half of a problem file: [data], [inputs] and the start time."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, Signal, lay_out
from odearena.model.graph import Graph
from odearena.model.problem import Model
from odearena.model.schedule import scheduled_signal
from odearena.readers.section import Section
from odearena.readers.table import read_table


def read_experiment(
    root: Section, model: Model, schedule: Sequence[int], file: Path | None
) -> tuple[Experiment, list[str]]:
    """The experiment, and notes on what was skipped or assumed."""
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
    signals += [scheduled_signal(Graph(model.nodes), node, t0, last) for node in schedule]
    experiment = lay_out(t0, times[used], readings[used], signals)
    if len(experiment.times) < 2:
        cause = f"every reading is at the start time, {t0:g}, so there is nothing to solve"
        raise data.error(None, f"{cause}; set t0 if the initial state holds earlier")
    return experiment, notes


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
