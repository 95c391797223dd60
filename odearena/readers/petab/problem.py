"""Puts a PEtab problem together from its tables and its model."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from odearena.base.errors import InputError, suggest
from odearena.model.experiment import Design, Simulation, lay_out
from odearena.model.graph import Graph
from odearena.model.model import Assertion, Model
from odearena.model.noise import noise_fields
from odearena.model.problem import Problem
from odearena.model.schedule import extract_schedule
from odearena.model.steady import sped_up
from odearena.readers.petab.conditions import NAMING_COLUMNS, Conditions, Period
from odearena.readers.petab.dynamics import Dynamics
from odearena.readers.petab.files import Files, Row, by_id
from odearena.readers.petab.inputs import Clocked, Inputs
from odearena.readers.petab.limits import CELLS
from odearena.readers.petab.observables import (
    KINDS,
    Columns,
    Reading,
    check_names,
    read_observables,
    row_count,
    tabulated,
)
from odearena.readers.petab.parameters import ParameterTable
from odearena.readers.petab.planner import Measured, PetabPlanner
from odearena.readers.petab.sbml import Sbml
from odearena.readers.petab.table_math import IDENTIFIER
from odearena.readers.petab.timeline import Timeline, Trigger


class _Experiment(NamedTuple):
    periods: list[Period]
    rows: list[Row]


def read_petab(path: Path, name: str) -> Problem:
    try:
        return _Reader(Files(path)).problem(name)
    except RecursionError:
        raise InputError(f"{path}: its model's rules depend on each other too deeply") from None


class _Reader:
    def __init__(self, files: Files) -> None:
        self._files, self._sbml, self._graph = files, Sbml(files.model), Graph()
        self._aliases = aliases = _aliases(files, self._sbml.places)
        self._table = ParameterTable(files, self._graph)
        self._observables = read_observables(files, aliases)
        conditions = Conditions(files, aliases, self._sbml.species)
        rows = _measurement_rows(files)
        self._experiments = _measurements(files, rows, conditions)
        self._known = self._checked_names(conditions, rows)
        self._inputs = Inputs(self._graph)
        table = {aliases.get(name, name): node for name, node in self._table.nodes.items()}
        periods = [each.periods for each in self._experiments.values()]
        self._dynamics = Dynamics(
            self._sbml, table, periods, conditions.targets, self._inputs, renews=files.version == 1
        )

    def _checked_names(self, conditions: Conditions, rows: list[Row]) -> Collection[str]:
        """Those that a formula may use. A name is checked also where no measurement needs it."""
        sbml = self._sbml
        in_table: dict[str, Row] = {}
        for name, row in self._table.rows.items():
            if (first := in_table.setdefault(self._aliases.get(name, name), row)) is not row:
                raise row.error("parameterId", f"{name} is mapped to the one on line {first.line}")
        in_outputs = {
            n for o in self._observables.values() for f in o.formulas.values() for n in f.names
        }
        overrides = {row[f"{kind}Parameters"] for row in rows for kind in KINDS}
        in_outputs |= {name for text in overrides for name in IDENTIFIER.findall(text)}
        for name, row in in_table.items():
            if name in sbml.rules:
                raise row.error("parameterId", f"{name} is given by a rule of the model")
        for name, place in conditions.targets.items():
            if name in sbml.rules or name in in_table:
                by = "a rule of the model" if name in sbml.rules else "the parameter table"
                raise InputError(f"{place}: {name} is given by {by}, so no condition can set it")
            if name not in sbml.places and name not in in_outputs:
                raise InputError(
                    f"{place}: unknown identifier {name!r}; {suggest(name, sbml.places)}"
                )
        for name in sorted(sbml.sizeless & {*in_table, *conditions.targets}):
            cause = "a table sets its size, and in the model it is a point without one"
            raise InputError(f"{sbml.places[name]}: {cause}; give it a size there too")
        known = dict.fromkeys([*sbml.places, *in_table, *conditions.targets])
        for formula in conditions.formulas:
            formula.require_known(known)
        check_names(self._observables, known, self._files.version)
        used = {*sbml.places, *in_outputs, *(n for f in conditions.formulas for n in f.names)}
        for name in (name for name in in_table if name not in used):
            cause = f"neither the model nor a table uses {name!r}; {suggest(name, sbml.places)}"
            raise in_table[name].error("parameterId", cause)
        return known

    def problem(self, name: str) -> Problem:
        graph, dynamics, inputs = self._graph, self._dynamics, self._inputs
        settles = any(
            each.periods[0].start == -math.inf or any(map(_is_steady, each.rows))
            for each in self._experiments.values()
        )
        clock = partial(graph.variable, "t")
        time: Callable[[], int] = inputs.model_time if settles else clock
        now = dynamics.values(dynamics.y, clock)
        triggers = [
            Trigger(Clocked(node, event.place), event.starts_true)
            for event, node in zip(self._sbml.events, dynamics.triggers(now), strict=True)
        ]
        rate = self._scheduled(dynamics.rate(now))
        timed = self._timed_at_nominal(rate) if settles else []
        rate = self._settling(rate) if settles else rate
        jumped = dynamics.after_jumps(dynamics.on_impulse, time)
        observed = dynamics.values(dynamics.after_jumps(dynamics.at_that_time, time), time)
        columns = Columns(graph, self._observables, self._aliases, self._known, observed)
        readings = [[*map(columns.reading, each.rows)] for each in self._experiments.values()]
        constraints = tuple(
            Assertion(
                each.into(graph, observed), f"{each.place}: this assertion of the model fails"
            )
            for each in self._sbml.constraints
        )
        self._check_size(readings, len(columns.outputs))
        jumps = [] if jumped == dynamics.y else list(jumped.values())
        model = replace(self._model(rate, jumps, columns, settles=settles), assertions=constraints)

        designs, experiments = [], []
        measured = {}
        for number, ((label, each), own) in enumerate(
            zip(self._experiments.items(), readings, strict=True)
        ):
            last = max((r.time for r in own if r.time < math.inf), default=None)
            ends_steady = any(map(_is_steady, each.rows))
            timeline_until = partial(Timeline, inputs, triggers, timed, number, each.periods)
            timeline = timeline_until(last, ends_steady=ends_steady)
            times, values, weights = tabulated(own, len(model.columns), timeline.end)
            label = (label or "(no experiment)") if len(self._experiments) > 1 else ""
            designs.append(
                Design(
                    timeline.start,
                    timeline.signals(),
                    times,
                    weights,
                    label,
                    begins=timeline.begins,
                )
            )
            experiments.append(lay_out(designs[-1], values))
            measured[label] = Measured(
                designs[-1], np.unique([r.time for r in own]), timeline_until
            )
        simulation = Simulation(
            tuple(designs), None, None, np.zeros(len(model.columns)), 0, (), False
        )
        return Problem(
            name=name,
            description=f"PEtab version {self._files.version}"
            + f", {self._sbml.name}" * bool(self._sbml.name),
            model=model,
            experiments=tuple(experiments),
            simulation=simulation,
            stiff=True,
            time_label="time",
            notes=tuple(self._files.notes),
            sources=(str(self._files.model), *self._files.sources),
            is_likelihood=True,
            priors=self._table.priors,
            is_nominal=True,
            planner=PetabPlanner(measured, settles),
        )

    def _check_size(self, readings: list[list[Reading]], columns: int) -> None:
        rows = sum(map(row_count, readings))
        if rows * columns > CELLS:
            raise InputError(
                f"{self._files.path}: its measurements fill {rows:,} rows and {columns:,} columns, "
                f"and the limit is {CELLS:,} cells; an observable has a column for each set of "
                "overrides, so use fewer different ones"
            )

    def _scheduled(self, rate: Sequence[int]) -> list[int]:
        graph, inputs, place = self._graph, self._inputs, str(self._files.model)
        stepped = range(len(inputs.feeds))
        return extract_schedule(
            graph, rate, stepped, lambda node: inputs.node(Clocked(node, place))
        )

    def _timed_at_nominal(self, rate: Sequence[int]) -> list[int]:
        """Those rates that still depend on time, as one with a switch at an estimated time does."""
        graph, fitted = self._graph, self._table.fitted
        nominal = {self._table.nodes[each.name]: graph.constant(each.guess) for each in fitted}
        timed = [node for node in rate if "t" in graph.depends_on([node])]
        return graph.rewrite(timed, lambda node, _: nominal.get(node))

    def _settling(self, rate: Sequence[int]) -> list[int]:
        graph, inputs = self._graph, self._inputs
        if "t" in graph.depends_on(rate):
            t, own = graph.variable("t"), inputs.model_time()
            rate = graph.rewrite(rate, lambda node, _: own if node == t else None)
        return sped_up(graph, rate, inputs.node("speed"))

    def _model(
        self, rate: list[int], jumps: list[int], columns: Columns, *, settles: bool
    ) -> Model:
        graph, dynamics, fitted = self._graph, self._dynamics, self._table.fitted
        initial, nothing = dynamics.initial(), [graph.constant(0)]
        noise = noise_fields(graph, columns.outputs, columns.noise)
        speed = int(graph.nodes[self._inputs.node("speed")].value) if settles else None
        graph.variable("y", max(len(dynamics.states) - 1, 0))
        return Model(
            parameters=tuple(fitted),
            states=tuple(dynamics.states) or ("(none)",),  # a solver needs one
            columns=columns.names,
            scored=tuple(each.name for each in fitted),
            nodes=tuple(graph.nodes),
            initial_nodes=tuple(initial or nothing),
            rate_nodes=tuple(rate or nothing),
            scored_nodes=tuple(self._table.nodes[each.name] for each in fitted),
            energy_node=None,
            jump_nodes=tuple(jumps),
            names=(*((p.name, self._table.nodes[p.name]) for p in fitted), *dynamics.y.items()),
            speed_input=speed,
            **noise,
        )


def _is_steady(row: Row) -> bool:
    return row.number("time", finite=False) == math.inf


def _aliases(files: Files, in_model: Collection[str]) -> Mapping[str, str]:
    """The mapping table. A row without the model's identifier only describes."""
    rows = files.rows("mapping_files", ["petabEntityId"], ["modelEntityId"], needed=False)
    return {
        name: row.known("modelEntityId", in_model, "identifier in the model")
        for name, row in by_id(rows, "petabEntityId").items()
        if row["modelEntityId"] not in ("", name)
    }


def _measurement_rows(files: Files) -> list[Row]:
    optional = (*NAMING_COLUMNS[files.version], *(f"{kind}Parameters" for kind in KINDS))
    return files.rows("measurement_files", ("observableId", "time", "measurement"), optional)


def _measurements(files: Files, rows: list[Row], conditions: Conditions) -> dict[str, _Experiment]:
    found: dict[str, _Experiment] = {}
    gaps = []
    for row in rows:
        name, periods = conditions.experiment_of(row)
        start = next(each.start for each in periods if each.start > -math.inf)
        if (time := row.number("time", finite=False)) < start:
            raise row.error("time", f"{time:g} is before its experiment starts, at {start:g}")
        if row["measurement"]:
            found.setdefault(name, _Experiment(periods, [])).rows.append(row)
        else:
            gaps.append(row)
    if gaps:
        place = gaps[0].place("measurement")
        files.notes.append(f"{place}: it is empty; {len(gaps)} such row(s) are left out")
    if not found:
        raise InputError(f"{files.path}: its measurement table has no measurement")
    return found
