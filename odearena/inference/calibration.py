"""The calibration study: how often intervals hold the truth, over fresh synthetic data sets."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from odearena.base.errors import InputError
from odearena.fitting.search import Fit
from odearena.inference import limits
from odearena.inference.ensemble import Bootstrap, estimate_from, require_room
from odearena.inference.estimate import (
    Estimate,
    coverage_tables,
    from_standard_errors,
    outputs_on_grid,
)
from odearena.inference.study import Findings, Request, Results, once
from odearena.measures.cell import Cell
from odearena.model.problem import Problem
from odearena.reference.simulate import generator, noiseless, with_noise
from odearena.reference.solver import ROUGH, ReferenceSolver
from odearena.store.study import Result

_DATASETS = {"standard errors": 200, "ensemble": 5}


class Calibration:
    """The times are drawn once and the noise each time. Every backend gets the same data sets."""

    unit = "data sets"

    def __init__(
        self, request: Request, datasets: int | None, members: int, *, resample: bool
    ) -> None:
        self.request, self._datasets = request, datasets
        self._members, self._resample = members, resample
        ensembles = [self.count(each) for each in request.cells if self._method(each) == "ensemble"]
        for count in ensembles:
            what = f"{count:,} data sets with {members:,} members"
            limits.require_at_most("--datasets", count * members, limits.FITS, what)
        self._clean = clean = noiseless(request.problem, generator(request.problem))
        if ensembles:
            require_room(clean, members)
        if not np.any(clean.simulation.noise) and not clean.simulation.relative_noise.any():
            cause = "is 0, so there is nothing to calibrate"
            raise InputError(f"{clean.name}: [simulate] noise: {cause}")
        self._true_outputs = outputs_on_grid(clean, clean.truth)
        self._built: dict[str, Any] = {}

    def count(self, cell: Cell) -> int:
        return self._datasets or _DATASETS[self._method(cell)]

    def settings(self, cell: Cell, number: int) -> Any:
        return self._members if self._method(cell) == "ensemble" else None

    def perform(self, cell: Cell, number: int) -> Result:
        request, (problem, rng) = self.request, self._dataset(number)
        if cell.backend.is_network:  # a network is scaled to its data
            fitter = request.fitter(cell, problem)
        else:
            fitter = once(self._built, lambda: request.fitter(cell, self._dataset(0)[0]))
        if self._method(cell) == "ensemble":
            ensemble = Bootstrap(fitter, problem, self._members, rng)
            fit, members = ensemble.centre, map(ensemble.member, range(self._members))
            estimate = estimate_from(ensemble.about_centre(), members)
        else:
            fit = fitter.refit(problem)
            estimate = from_standard_errors(problem, fit)
        result = {"status": "ok", "reason": "", "estimate": asdict(estimate)}
        # The reference's optimum costs more than a solver's fit, so it is sought only in doubt.
        if cell.backend.is_network or number == 0:
            answer = fitter.judge(fit)
        elif _worse_than_truth(fit, problem, self._clean):
            answer = request.fitter(cell, problem).judge(fit)
        else:
            return result
        return result | {"status": answer.status, "reason": answer.reason}

    def findings(self, results: Results) -> Findings:
        clean, summary = self._clean, []
        parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
        for cell in self.request.cells:
            if not (row := self._summary(cell, results)):
                continue
            summary.append(row)
            estimates = partial(_estimates, results, cell)
            for name, table in coverage_tables(clean, estimates, self._true_outputs).items():
                table.insert(0, "backend", cell.backend.name)
                parts[name].append(table)
        tables = {name: pd.concat(found, ignore_index=True) for name, found in parts.items()}

        plan = clean.simulation
        levels = zip(clean.model.columns, np.asarray(plan.noise), plan.relative_noise, strict=True)
        noise = (f"{name} {sd:.3g}" + f" and {part:.1%}" * bool(part) for name, sd, part in levels)
        return Findings(
            {"summary": pd.DataFrame(summary), **tables},
            {
                "summary": "The data sets",
                "coverage": "Coverage: the share of intervals that hold the truth",
                "bias": "Bias against variance",
            },
            [
                f"Noise s.d.: {', '.join(noise)}.",
                "calibration error is the mean of |coverage − level|. sd is that of the estimates "
                "between data sets, and claimed sd is what the intervals assumed.",
            ],
        )

    def _summary(self, cell: Cell, results: Results) -> dict[str, Any] | None:
        """The first data set that was lost speaks for the backend, or else the first wrong one."""
        counts: Counter[str] = Counter()
        firsts: dict[str, Result] = {}
        for _, result in results(cell):
            counts[kind := result["status"] if "estimate" in result else "lost"] += 1
            firsts.setdefault(kind, result)
        if not counts:
            return None
        speaker = firsts.get("lost") or firsts.get("inaccurate") or firsts["ok"]
        return {
            "backend": cell.backend.name,
            "status": speaker["status"],
            "intervals": self._method(cell),
            "datasets": counts["ok"] + counts["inaccurate"],
            "lost": counts["lost"],
            "inaccurate": counts["inaccurate"],
            "reason": speaker["reason"],
        }

    def _method(self, cell: Cell) -> str:
        return "ensemble" if self._resample or cell.backend.is_network else "standard errors"

    def _dataset(self, number: int) -> tuple[Problem, np.random.Generator]:
        rng = generator(self._clean, self.request.seed, number)
        return with_noise(self._clean, rng), rng


def _estimates(results: Results, cell: Cell) -> Iterator[tuple[int, Estimate]]:
    for number, result in results(cell):
        if "estimate" in result:
            yield number + 1, Estimate.of(result["estimate"])


def _worse_than_truth(fit: Fit, problem: Problem, clean: Problem) -> bool:
    """Which no optimum is."""
    if problem.is_likelihood:
        return fit.loss > ReferenceSolver(problem).solve(problem.truth, ROUGH, jacobian=False).loss
    squares = problem.weights * problem.model.misfits(clean.readings, problem.readings) ** 2
    return bool(fit.loss > np.mean(squares[problem.weights > 0]))
