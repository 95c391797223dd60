"""The robustness study: recovery over a grid of starts, true values, noise and readings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from heapq import merge
from itertools import compress, repeat
from typing import Any

import numpy as np
import pandas as pd

from odearena.base.errors import InputError
from odearena.inference import limits, small_angle
from odearena.inference.fitter import Answer, attempt
from odearena.inference.study import Findings, Request, Results
from odearena.measures.cell import Cell
from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.problem import Problem
from odearena.readers.expression import ExpressionError
from odearena.readers.limits import SIMULATED_READINGS
from odearena.readers.simulate_section import constant, grid_complaint
from odearena.reference.identifiability import Identifiability
from odearena.reference.simulate import noise, simulated
from odearena.reference.solver import ReferenceSolver
from odearena.store.study import Result

Grid = Mapping[str, tuple[float, ...]]
_MEASURES = ("recovery_error", "optimum_gap", "trajectory_rmse")


class Robustness:
    """Every backend gets the same data sets, and starts from the problem's own guess."""

    unit = "grid points"

    def __init__(self, request: Request, grid: Grid, datasets: int) -> None:
        base, cells = request.problem, list(request.cells)
        _require_room(base, grid, datasets)
        self._base = replace(base, simulation=replace(base.simulation, noise=noise(base)))
        self._has_baseline = small_angle.applies(self._base)
        if self._has_baseline:
            cells.append(replace(cells[0], backend=small_angle.REF, device="cpu"))
        self.request, self.grid, self._datasets = replace(request, cells=cells), grid, datasets

    def count(self, cell: Cell) -> int:
        return math.prod(map(len, self.grid.values())) * self._datasets

    def settings(self, cell: Cell, number: int) -> dict[str, float]:
        places = np.unravel_index(number // self._datasets, [*map(len, self.grid.values())])
        return {name: self.grid[name][k] for name, k in zip(self.grid, places, strict=True)}

    def perform(self, cell: Cell, number: int) -> Result:
        request = self.request
        problem = simulated(_varied(self._base, self.settings(cell, number)), request.seed, number)
        counted = _identifiable(problem)
        answer, _ = attempt(
            replace(cell, problem=problem), request.with_jacobian, request.callbacks
        )
        return _row(problem, answer, counted)

    def findings(self, results: Results) -> Findings:
        errors = [f"{name} error" for name in self._base.scores]
        varied = [f"{name} =" for name in self.grid]
        columns = ["backend", *varied, "dataset", "status", *errors, *_MEASURES, "reason"]
        numbered = (zip(repeat(cell), results(cell)) for cell in self.request.cells)
        rows = [
            (
                *(cell.backend.name, *self.settings(cell, number).values()),
                *(number % self._datasets + 1, result["status"]),
                *(result.get(name, np.nan) for name in (*errors, *_MEASURES)),
                result["reason"],
            )
            for cell, (number, result) in merge(*numbered, key=lambda each: each[1][0])
        ]
        fits = pd.DataFrame(rows, columns=columns)
        fits = fits.drop(columns=[name for name in errors if fits[name].isna().all()])
        factors = pd.DataFrame(_by_factor(fits, self.grid))
        baseline = "small-angle is the closed form of the model, linearised about the zero state."
        return Findings(
            {"summary": _summary(fits), "factors": factors, "fits": fits},
            {"summary": "All fits", "factors": "Median relative error, by each thing varied"},
            [baseline] * self._has_baseline,
        )


def grid_of(problem: Problem, varied: Sequence[str]) -> Grid:
    """From the texts of --vary, or else the problem's own."""
    grid = {} if varied else dict(problem.simulation.grid)
    for text in varied:
        name, _, listed = (part.strip() for part in text.partition("="))
        try:
            values = (*grid.get(name, ()), *map(constant, listed.split(",")))
        except ExpressionError as error:
            raise InputError(
                f"--vary {text}: should be NAME=X,Y,... with numbers: {error}"
            ) from None
        grid[name] = tuple(dict.fromkeys(values))
        if cause := grid_complaint(problem.model, name, grid[name]):
            raise InputError(f"--vary {text}: {cause}")
    if not grid:
        raise InputError(f"{problem.name}: has no [simulate.grid]; say what to vary with --vary")
    return grid


def _require_room(problem: Problem, grid: Grid, datasets: int) -> None:
    place = f"{problem.name}: the grid of --vary or [simulate.grid]"
    points = math.prod(map(len, grid.values()))
    what = f"{points:,} points with {datasets:,} data set(s) each"
    limits.require_at_most(place, points * datasets, limits.DATASETS, what)
    model = problem.model
    if "readings" in grid.keys() - {*model.states, *(each.name for each in model.parameters)}:
        most = int(max(grid["readings"]))
        count = most * len(problem.simulation.designs) * len(model.columns)
        what = f"{most:,} readings in each experiment and column"
        limits.require_at_most(place, count, SIMULATED_READINGS, what)


def _varied(problem: Problem, point: Mapping[str, float]) -> Problem:
    model, plan = problem.model, problem.simulation
    graph = Graph(model.nodes)
    initial = tuple(
        graph.constant(point[name]) if name in point else node
        for name, node in zip(model.states, model.initial_nodes, strict=True)
    )
    parameters = tuple(replace(p, truth=point.get(p.name, p.truth)) for p in model.parameters)
    fitted = tuple(  # one that each experiment has of its own is varied in all of them
        replace(p, truth=point.get(p.name.rpartition("[")[0] if p.each else p.name, p.truth))
        for p in problem.fitted
    )
    ours = set(point) - {*model.states, *(each.name for each in parameters)}
    if "noise" in ours:
        level = np.full(len(model.columns), point["noise"])
        plan = replace(plan, noise=level, relative_noise=0 * level)
    if "readings" in ours:
        count = int(point["readings"])
        if plan.count is not None and count <= len(plan.designs[0].times):
            plan = replace(plan, count=count)
        else:
            even = (
                e.at_times(np.linspace(e.times.min(), e.times.max(), count)) for e in plan.designs
            )
            plan = replace(plan, designs=tuple(even), count=None)
    model = replace(model, nodes=tuple(graph.nodes), initial_nodes=initial, parameters=parameters)
    return replace(problem, model=model, simulation=plan, fitted=fitted)


def _identifiable(problem: Problem) -> list[str]:
    """Judged at the truth, so that a fit cannot hide its error by ending where nothing matters."""

    def at(p: Array) -> Identifiability:
        return Identifiability(problem, p, ReferenceSolver(problem).solve(p))

    there = at(problem.truth)
    known = there.identifiable_scores()
    if there.groups():  # where k = m, the product k m fixes k + m to first order, and only there
        nearby = problem.truth * np.linspace(0.99, 1.01, len(problem.truth))
        known = known & at(nearby).identifiable_scores()
    return list(compress(problem.scores, known))


def _row(problem: Problem, answer: Answer, counted: list[str]) -> dict[str, Any]:
    truths = problem.scored(problem.truth)
    sizes = np.where(truths != 0, np.abs(truths), np.abs(problem.scored(problem.guess)))
    errors = {
        f"{name} error": abs(answer.scored.get(name, np.nan) - truth) / (size or 1.0)
        for name, truth, size in zip(problem.scores, truths, sizes, strict=True)
        if name in counted
    }
    if answer.backend == small_angle.REF.name and answer.status == "inaccurate":
        answer = replace(
            answer, reason="the linearised model leads to other parameters than the full one"
        )
    return errors | {name: getattr(answer, name) for name in ("status", "reason", *_MEASURES)}


def _summary(fits: pd.DataFrame) -> pd.DataFrame:
    """The status is the commonest, and the reason is that of the first fit that was not ok."""
    rows = [
        {
            "backend": backend,
            "status": group["status"].mode().iloc[0],
            "fits": len(group),
            "ok": int((group["status"] == "ok").sum()),
            "median_recovery_error": group["recovery_error"].astype(float).median(),
            "reason": next((f"for example, {reason}" for reason in group["reason"] if reason), ""),
        }
        for backend, group in fits.groupby("backend", sort=False)
    ]
    return pd.DataFrame(rows)


def _by_factor(fits: pd.DataFrame, grid: Grid) -> Iterator[dict[str, Any]]:
    errors = [name for name in fits.columns if name.endswith(" error")]
    for name in grid:
        for (value, backend), group in fits.groupby([f"{name} =", "backend"], sort=False):
            counts = {"fits": len(group), "ok": int((group["status"] == "ok").sum())}
            medians = {error: group[error].median() for error in errors}
            yield {"varied": name, "value": value, "backend": backend, **counts, **medians}
