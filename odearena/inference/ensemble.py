"""Bootstrap ensembles, and the study that gives their intervals.

Each member weights the rows by how often it drew them, so nothing compiles again.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from odearena.base.errors import NoReferenceError, SolverError
from odearena.execution.connection import report_progress
from odearena.fitting.search import Fit
from odearena.inference import limits
from odearena.inference.estimate import Estimate, Spread, grid, outputs_on_grid
from odearena.inference.fitter import Fitter
from odearena.inference.study import Findings, Request, Results, once
from odearena.measures.cell import Cell
from odearena.measures.network import NetworkFit, NetworkObjective, data_loss
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.reference.identifiability import Identifiability
from odearena.reference.solver import ReferenceSolver
from odearena.store.study import Result

_DIVERGED = "it diverged"
LEVEL = 0.95
_MEASURES = ("validation_rmse", "recovery_error", "trajectory_rmse", "energy_drift")


class Bootstrap:
    """A solver's members are fitted one by one, when asked for. Networks are trained together."""

    def __init__(
        self, fitter: Fitter, problem: Problem, count: int, rng: np.random.Generator
    ) -> None:
        self.fitter, self._problem = fitter, problem
        self._draws = _draws(problem, count, rng)

    @cached_property
    def centre(self) -> Fit:
        """A solver's fit to all the data, or the mean of the networks."""
        if not self.fitter.cell.backend.is_network:
            return self.fitter.refit(self._problem)
        fits = [fit for fit in self._networks if np.isfinite(fit.loss)]
        _require_enough(len(fits), len(self._networks), _DIVERGED)

        def states(experiment: Experiment) -> Array:
            return np.asarray(np.mean([fit.states(experiment) for fit in fits], axis=0))

        p = np.mean([fit.parameters for fit in fits], axis=0)
        return replace(
            fits[0], parameters=p, states=states, loss=data_loss(self._problem, states, p)
        )

    def about_centre(self) -> dict[str, Any]:
        problem, p = self._problem, self.centre.parameters
        self.fitter.objective.check_placement()
        identifiability = Identifiability(problem, p, ReferenceSolver(problem).solve(p))
        known = np.where(identifiability.identifiable_scores(), 1.0, np.nan)
        return self._described(self.centre) | {"identifiable": known}

    def member(self, number: int) -> Result:
        start = self.centre.parameters
        report_progress()
        if self.fitter.cell.backend.is_network:
            if not np.isfinite((fit := self._networks[number]).loss):
                return {"status": "failed", "reason": _DIVERGED}
            return self._described(fit)
        weights = self._draws[number, :, None] * self._problem.weights
        try:
            refit = self.fitter.refit(self._problem.with_data(weights=weights), start)
            return self._described(refit)
        except (SolverError, NoReferenceError) as error:
            return {"status": "failed", "reason": str(error)}

    @cached_property
    def _networks(self) -> list[NetworkFit]:
        weights = self._draws[:, :, None] * self._problem.weights
        assert isinstance(self.fitter.objective, NetworkObjective)
        return self.fitter.objective.fit_together(weights)

    def _described(self, fit: Fit) -> Result:
        return {
            "status": "ok",
            "reason": "",
            "parameters": fit.parameters,
            "loss": float(fit.loss),
            "scored": self._problem.scored(fit.parameters),
            "outputs": outputs_on_grid(self._problem, fit),
        }


def estimate_from(centre: dict[str, Any], members: Iterable[Result]) -> Estimate:
    """In one pass, by Welford's method, so that the members need not all be in memory."""
    names, total, count, reason = ("scored", "outputs"), 0, 0, "the rest were not done"
    means = {name: np.zeros_like(centre[name]) for name in names}
    squares = {name: np.zeros_like(centre[name]) for name in names}
    for member in members:
        total += 1
        if member["status"] != "ok":
            reason = member["reason"] if total == count + 1 else reason
            continue
        count += 1
        for name in names:
            with np.errstate(invalid="ignore"):  # between the readings, an output may be log(0)
                step = member[name] - means[name]
                means[name] += step / count
                squares[name] += step * (member[name] - means[name])
    _require_enough(count, total, reason)
    sd = {name: np.sqrt(squares[name] / (count - 1)) for name in names}
    return Estimate(
        Spread(centre["scored"], sd["scored"] * centre["identifiable"], count - 1),
        Spread(centre["outputs"], sd["outputs"], count - 1),
    )


def _require_enough(finished: int, total: int, reason: str) -> None:
    if finished < 2:
        raise SolverError(f"only {finished} of {total} members finished: {reason}")


def require_room(problem: Problem, members: int) -> None:
    rows = len(problem.weights)
    what = f"{members:,} members of {rows:,} rows"
    limits.require_at_most("--members", members * rows, limits.DRAWS, what)


def _draws(problem: Problem, count: int, rng: np.random.Generator) -> Array:
    """Within each experiment if they have parameters of their own, or those could lose all data.

    There, n − 1 of n rows are drawn and scaled up, or a short experiment would vary too little.
    """
    if not problem.fitted:
        rows = len(problem.weights)
        return rng.multinomial(rows, np.full(rows, 1 / rows), size=count).astype(float)
    sizes = [(len(each.rows), max(len(each.rows) - 1, 1)) for each in problem.experiments]
    return np.hstack([n / m * rng.multinomial(m, np.full(n, 1 / n), size=count) for n, m in sizes])


class EnsembleStudy:
    """Task 0 is the centre. A solver's members follow it; a network's come with it."""

    unit = "members"

    def __init__(self, request: Request, members: int) -> None:
        require_room(request.problem, members)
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
    points = [(each, time) for each in grid(problem) for time in each.times[each.rows]]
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
