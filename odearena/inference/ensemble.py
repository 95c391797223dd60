"""The ensemble study: bootstrap intervals for the parameters and the trajectory."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from odearena.errors import NoReferenceError, SolverError
from odearena.inference.bootstrap import Bootstrap, estimate_from
from odearena.inference.estimate import Estimate, grid, outputs_on_grid
from odearena.inference.study import Findings, Request, Results, once
from odearena.measure.cell import Cell
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.store.journal import Result

LEVEL = 0.95
_MEASURES = ("validation_rmse", "recovery_error", "trajectory_rmse", "energy_drift")


class EnsembleStudy:
    """Task 0 is the centre. A solver's members follow it; a network's come with it."""

    unit = "members"

    def __init__(self, request: Request, members: int) -> None:
        self.request, self._members = request, members
        self._built: dict[str, Any] = {}

    def count(self, cell: Cell) -> int:
        return 1 if cell.backend.is_network else 1 + self._members

    def settings(self, cell: Cell, number: int) -> Any:
        return self._members

    def perform(self, cell: Cell, number: int) -> Result:
        ensemble = once(self._built, lambda: self._begin(cell))
        if number:
            return ensemble.member(number - 1)
        centre, answer = ensemble.about_centre(), ensemble.fitter.judge(ensemble.centre)
        own = range(self._members if cell.backend.is_network else 0)
        return {name: getattr(answer, name) for name in ("status", "reason", *_MEASURES)} | {
            "centre": centre,
            "members": [ensemble.member(k) for k in own],
        }

    def findings(self, results: Results) -> Findings:
        problem = self.request.problem
        rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        true_outputs = _true_outputs(problem)
        for cell in self.request.cells:
            for name, row in _of_backend(problem, cell, results, true_outputs):
                rows[name].append({"backend": cell.backend.name} | row)
        tables = {name: pd.DataFrame(found) for name, found in rows.items()}
        measures = _MEASURES if problem.held_out else _MEASURES[1:]
        columns = ["backend", "status", "members", *measures, "reason"]
        tables["summary"] = tables["summary"].reindex(columns=columns)
        tables["readings"] = _readings(problem)
        shown = {"summary": "The ensembles", "intervals": f"{LEVEL:.0%} intervals"}
        return Findings(tables, shown, ["An unidentifiable quantity gets no interval."])

    def _begin(self, cell: Cell) -> Bootstrap:
        problem, rng = self.request.problem, np.random.default_rng(self.request.seed)
        ensemble = Bootstrap(self.request.fitter(cell, problem), problem, self._members, rng)
        assert ensemble.centre  # if it fails, that is kept too
        return ensemble


def _of_backend(
    problem: Problem, cell: Cell, results: Results, truth: Array
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Its rows, each with the name of its table."""
    number, first = next(results(cell), (None, {}))
    if number is None:
        return
    if "centre" not in first:
        unfinished = {"status": "failed", "reason": "the fit to all the data was not done"}
        yield "summary", unfinished if number else first
        return

    def members() -> Iterator[tuple[int, Result]]:
        yield from enumerate(first["members"], start=1)
        yield from ((number, result) for number, result in results(cell) if number)

    try:
        estimate = estimate_from(first["centre"], (member for _, member in members()))
    except SolverError as error:
        yield "summary", {"status": "failed", "reason": str(error)}
        return
    yield "summary", first | {"members": estimate.scored.freedom + 1}
    yield from _intervals(problem, estimate, truth)
    for number, member in members():
        if member["status"] != "ok":
            yield "members", {"member": number, "reason": member["reason"]}
            continue
        values = dict(zip(problem.scores, member["scored"], strict=True))
        for name, value in (problem.named(member["parameters"]) | values).items():
            row = {"member": number, "quantity": name, "value": value, "loss": member["loss"]}
            yield "members", row


def _intervals(
    problem: Problem, estimate: Estimate, truth: Array
) -> Iterator[tuple[str, dict[str, Any]]]:
    scored, outputs = estimate.scored, estimate.outputs

    def interval(centre: Any, half: Any, truth: Any) -> dict[str, Any]:
        return {"estimate": centre, "lower": centre - half, "upper": centre + half, "truth": truth}

    halves, truths = scored.half_width(LEVEL), problem.scored(problem.truth)
    for k, name in enumerate(problem.scores):
        row = interval(scored.centre[k], halves[k], truths[k])
        yield "intervals", {"quantity": name, **row, "sd": scored.sd[k]}
    points = [(each, time) for each in grid(problem) for time in each.times]
    halves = outputs.half_width(LEVEL)
    for at in np.ndindex(outputs.centre.shape):
        row = interval(outputs.centre[at], halves[at], truth[at])
        experiment, time = points[at[0]]
        yield "trajectory", {"column": _label(problem, experiment, at[1]), "time": time, **row}


def _label(problem: Problem, experiment: Experiment, column: int) -> str:
    name = problem.model.columns[column]
    return f"{name}[{experiment.name}]" if len(problem.experiments) > 1 else name


def _true_outputs(problem: Problem) -> Array:
    if np.isfinite(problem.truth).all():
        with suppress(NoReferenceError):
            return outputs_on_grid(problem, problem.truth)
    return np.full(np.concatenate([each.readings for each in grid(problem)]).shape, np.nan)


def _readings(problem: Problem) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "column": _label(problem, e, k),
            "time": e.times[e.rows[row]],
            "reading": e.readings[row, k],
        }
        for e in problem.experiments
        for row, k in np.argwhere(e.weights)
    )
