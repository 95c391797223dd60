"""A fitted model at other times and with other inputs, as the reference solves it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from odearena.base.errors import InputError, suggest
from odearena.base.terminal import tell
from odearena.model.arrays import Array
from odearena.model.experiment import OCCASION, Experiment, lay_out
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.planning import Plan, Request
from odearena.model.problem import Problem
from odearena.model.steady import at_speed, speed_of
from odearena.options.shared import listed
from odearena.readers.given_inputs import as_numbers
from odearena.reference.assertions import failed_assertion
from odearena.reference.settling import settled
from odearena.reference.solver import TIGHT, ReferenceSolver
from odearena.reference.validation import validate


def predicted(
    problem: Problem, p: Array, times: Any, inputs: object, experiment: object, *, states: bool
) -> pd.DataFrame:
    """Simulates the problem at p. The other arguments are those of `FitResult.simulate`."""
    if problem.planner is None:
        raise InputError(
            f"{problem.name}: a pickled or copied problem has lost its inputs; load it again, and "
            "use dataclasses.replace(result, problem=problem)"
        )
    request = Request(_checked_times(times), inputs, is_choice=experiment is not None)
    chosen = problem.experiments if experiment is None else _chosen(problem, experiment)
    plans = problem.planner.plans(chosen, request)
    for plan in plans:
        _require_no_earlier_time(plan)
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        tell(f"note: {note}")

    tables = _solved(problem, p, plans, states=states)
    held_out = problem.held_out
    if held_out and len(tables) < len(plans):
        tables |= _solved(held_out, _held_out_parameters(problem, p), plans, states=states)
    names = [problem.time_label, *problem.model.columns]
    if states:
        names += _state_columns(problem.model, names).values()
    table = pd.DataFrame(np.vstack([tables[plan.design.name] for plan in plans]), columns=names)
    if chosen[0].name:
        labels = [plan.design.name for plan in plans for _ in plan.times]
        table.insert(0, "experiment", labels, allow_duplicates=True)
    return table


def _checked_times(given: Any) -> Array | None:
    if given is None:
        return None
    if isinstance(given, pd.DataFrame | Mapping | str | os.PathLike):
        raise InputError("times: should be numbers; give a table or a dict as inputs=...")
    times = np.atleast_1d(as_numbers(given, "times"))
    if not len(times):
        raise InputError("times: there are none")
    if not (times > -np.inf).all():
        raise InputError(f"times: should be numbers, and one is {times.min()}")
    return times


def _chosen(problem: Problem, asked: object) -> list[Experiment]:
    """The experiments of those names. A subject's name stands for all of its occasions."""
    known = [*problem.experiments, *(problem.held_out.experiments if problem.held_out else ())]
    if not known[0].name:
        raise InputError("experiment: the problem has only one, which has no name")
    chosen: dict[str, Experiment] = {}
    for name in map(str, listed(asked)):
        found = {x.name: x for x in known if name in (x.name, x.name.partition(OCCASION)[0])}
        if not found:
            advice = suggest(name, [each.name for each in known])
            raise InputError(f"experiment: there is no experiment {name!r}; {advice}")
        chosen |= found
    if not chosen:
        raise InputError("experiment: name at least one")
    return list(chosen.values())


def _require_no_earlier_time(plan: Plan) -> None:
    design = plan.design
    start = design.t0 if design.begins is None else design.begins
    if plan.times.min() < start:
        whose = f"experiment {design.name!r}" if design.name else "the record"
        raise InputError(
            f"times: {plan.times.min():g} is before the start of {whose}, {start:g}, where the "
            "initial state holds"
        )


def _held_out_parameters(problem: Problem, p: Array) -> Array:
    """Those that a held-out experiment has of its own are fitted, as they are for validation."""
    validation = validate(problem, p)
    assert validation is not None
    if not np.isfinite(validation.rmse):
        raise InputError("experiment: the model has no solution for the held-out experiments")
    return validation.parameters


def _solved(problem: Problem, p: Array, plans: Sequence[Plan], *, states: bool) -> dict[str, Array]:
    """Gives the table of each plan that is of one of this problem's experiments, by its name."""
    recorded = {experiment.name: experiment for experiment in problem.experiments}
    plans = [plan for plan in plans if plan.design.name in recorded]
    if not plans:
        return {}
    experiments = [_laid_out(plan, recorded[plan.design.name]) for plan in plans]
    if speed := speed_of(problem):
        experiments = [at_speed(problem.model, each, speed) for each in experiments]
    planned = settled(replace(problem, experiments=tuple(experiments), held_out=None), p)
    if cause := failed_assertion(planned, p):
        raise InputError(f"{problem.name}: in this simulation, {cause}")

    model = problem.model
    solver = ReferenceSolver(planned)
    shown_states = list(_state_columns(model, ())) if states else []
    tables = {}
    for plan, experiment in zip(plans, planned.experiments, strict=True):
        points = solver.trajectory(experiment, p, TIGHT).at_readings()
        with np.errstate(all="ignore"):  # an output may have no value at a time without a reading
            outputs = solver.equations.outputs.values(*points.without_data)
        by_time = np.hstack([outputs, points.y[:, shown_states]])
        rows = np.searchsorted(np.sort(plan.design.times), plan.design.times)
        tables[experiment.name] = np.column_stack([plan.times, by_time[rows]])
    return tables


def _laid_out(plan: Plan, recorded: Experiment) -> Experiment:
    """The experiment of a plan. Its rows are the plan's in the order of their times.

    They have readings where the record has any, so that the solve is accurate in those columns.
    """
    times = plan.design.times
    # A solver needs somewhere to go, even if only the start is asked for.
    soon = recorded.start + 1e-6 * (recorded.times[-1] - recorded.start)
    if times.max() < soon:
        times = np.append(times, soon)
    weights = np.tile(recorded.weights.max(axis=0), (len(times), 1))
    design = replace(plan.design, times=times, weights=weights, places=recorded.places)
    return lay_out(design, 1.0)  # a reading of 1 suits every noise model


def _state_columns(model: Model, taken: Sequence[str]) -> dict[int, str]:
    """The heading of each state by its place, except those that are observed under their names."""
    graph = Graph(model.nodes)
    outputs = dict(zip(model.columns, model.output_nodes, strict=True))
    return {
        place: f"{name} (state)" if name in taken else name
        for place, name in enumerate(model.states)
        if name not in outputs or outputs[name] != graph.variable("y", place)
    }
