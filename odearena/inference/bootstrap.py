"""Ensembles. Each member weights the rows by how often it drew them, so nothing compiles again."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from odearena.errors import NoReferenceError, SolverError
from odearena.execution.connection import report_progress
from odearena.fitting.search import Fit
from odearena.inference.estimate import Estimate, Spread, outputs_on_grid
from odearena.inference.fitter import Fitter
from odearena.measure.adapters import NetworkFit
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.reference.identifiability import Identifiability
from odearena.reference.solver import ReferenceSolver
from odearena.store.journal import Result

_DIVERGED = "it diverged"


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
            fits[0], parameters=p, states=states, loss=self.fitter.adapter.misfit(states, p)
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
        return list(self.fitter.adapter.fit_together(self.fitter.objective, weights))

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


def _draws(problem: Problem, count: int, rng: np.random.Generator) -> Array:
    """Within each experiment if they have parameters of their own, or those could lose all data.

    There, n − 1 of n rows are drawn and scaled up, or a short experiment would vary too little.
    """
    if not problem.fitted:
        rows = len(problem.weights)
        return rng.multinomial(rows, np.full(rows, 1 / rows), size=count).astype(float)
    sizes = [(len(each.rows), max(len(each.rows) - 1, 1)) for each in problem.experiments]
    return np.hstack([n / m * rng.multinomial(m, np.full(n, 1 / n), size=count) for n, m in sizes])
