"""An estimate with its uncertainty; and the coverage, bias and variance of many, one at a time."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from odearena.base.errors import SolverError
from odearena.fitting.search import Fit
from odearena.measures.network import NetworkFit
from odearena.measures.trajectories import outputs_of, solved
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, resampled
from odearena.model.problem import Problem
from odearena.reference.identifiability import Identifiability
from odearena.reference.solver import ROUGH, ReferenceSolver

_POINTS = 300
LEVELS = (0.5, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Spread:
    centre: Array
    sd: Array  # NaN for what is unidentifiable
    freedom: int

    def half_width(self, level: float) -> Array:
        """From Student's t. The percentiles of 25 members would make a 95% interval cover 88%."""
        return _quantile(level, self.freedom) * self.sd


@dataclass(frozen=True)
class Estimate:
    scored: Spread
    outputs: Spread  # at the rows of `grid(problem)`

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Estimate":
        """From what `asdict` made of one."""
        return cls(Spread(**stored["scored"]), Spread(**stored["outputs"]))


@cache
def _quantile(level: float, freedom: int) -> float:
    return float(stats.t.ppf((1 + level) / 2, freedom))


def grid(problem: Problem) -> list[Experiment]:
    return [resampled(each, _POINTS) for each in problem.experiments]


def outputs_on_grid(problem: Problem, fit: Fit | Array) -> Array:
    """Of a fit, or of the model at these parameters. The experiments' rows follow each other."""
    p = fit.parameters if isinstance(fit, Fit) else fit
    states = fit.states if isinstance(fit, NetworkFit) else solved(problem, p)
    return np.concatenate([outputs_of(problem, each, states, p) for each in grid(problem)])


def from_standard_errors(problem: Problem, fit: Fit) -> Estimate:
    p = fit.parameters
    solver = ReferenceSolver(problem)
    identifiability = Identifiability(problem, p, solver.solve(p, ROUGH))
    if identifiability.freedom < 1:
        raise SolverError("there are no more readings than parameters, so no noise level")
    errors = identifiability.standard_errors()
    scored = np.array([errors.get(name, np.nan) for name in problem.scores])
    by_experiment = [solver.outputs_and_slopes(each, p) for each in grid(problem)]
    outputs, slopes = map(np.concatenate, zip(*by_experiment, strict=True))
    spreads = identifiability.spreads(slopes.reshape(-1, len(p))).reshape(outputs.shape)
    freedom = identifiability.freedom
    return Estimate(Spread(problem.scored(p), scored, freedom), Spread(outputs, spreads, freedom))


class _Tally:
    """Of one quantity: the places `at` of a scored value or of the outputs."""

    def __init__(self, name: str, truth: Array, at: NDArray[np.bool_]) -> None:
        self.name, self._at, self._truth = name, at, truth[at]
        self._count, self._hits = 0, np.zeros(len(LEVELS))
        self._mean, self._squares = np.zeros(len(self._truth)), np.zeros(len(self._truth))
        self._claimed_squares, self.claims = 0.0, 0
        self._by_dataset = {name: array("d") for name in ("95%", "error", "claimed_sd")}

    def add(self, estimate: Estimate) -> None:
        spread = estimate.scored if self._at.ndim == 1 else estimate.outputs
        error, claimed = spread.centre[self._at] - self._truth, spread.sd[self._at]
        held = [np.mean(np.abs(error) <= spread.half_width(level)[self._at]) for level in LEVELS]
        self._count, self._hits = self._count + 1, self._hits + held
        step = error - self._mean  # Welford's method
        self._mean += step / self._count
        self._squares += step * (error - self._mean)
        self._claimed_squares += float(np.nansum(claimed**2))
        self.claims += int(np.count_nonzero(~np.isnan(claimed)))
        single = (error[0], claimed[0]) if error.size == 1 else (np.nan, np.nan)
        for column, value in zip(self._by_dataset.values(), (held[-1], *single), strict=True):
            column.append(float(value))

    def coverage(self) -> dict[str, Any]:
        shares = self._hits / self._count
        by_level = {f"{level:.0%}": share for level, share in zip(LEVELS, shares, strict=True)}
        miss = float(np.mean(np.abs(shares - LEVELS)))
        return {"quantity": self.name, **by_level, "calibration_error": miss}

    def bias(self) -> dict[str, Any]:
        """rmse² = bias² + sd². Along a trajectory, each is a root mean square over time."""
        bias, sd = np.sqrt(np.mean(self._mean**2)), np.sqrt(np.mean(self._squares) / self._count)
        return {
            "quantity": self.name,
            "bias": float(self._mean[0] if len(self._mean) == 1 else bias),
            "sd": float(sd),
            "rmse": float(np.hypot(bias, sd)),
            "claimed_sd": float(np.sqrt(self._claimed_squares / self.claims)),
        }

    def datasets(self, numbers: list[int]) -> pd.DataFrame:
        columns = {name: np.array(values) for name, values in self._by_dataset.items()}
        return pd.DataFrame({"dataset": numbers, "quantity": self.name, **columns})


def coverage_tables(
    problem: Problem, estimates: Callable[[], Iterator[tuple[int, Estimate]]], true_outputs: Array
) -> dict[str, pd.DataFrame]:
    """`estimates` gives them afresh at each call, with the numbers of their data sets."""
    truths, doubtful = problem.scored(problem.truth), np.zeros(true_outputs.shape, dtype=bool)
    finite = np.isfinite(true_outputs)
    finite[0] = False  # the start is left out: a solver is handed it
    slack = 1e-8 * np.abs(np.where(finite, true_outputs, 0)).max(axis=0)
    numbers = []
    for number, estimate in estimates():
        numbers.append(number)
        doubtful |= finite & ~_is_exact(estimate.outputs, true_outputs, slack)

    whole = "whole trajectory" if "trajectory" in problem.scores else "trajectory"
    scored = np.diag(np.isfinite(truths))
    columns = np.eye(len(problem.model.columns), dtype=bool)
    parts = [
        *((name, truths, scored[k]) for k, name in enumerate(problem.scores)),
        *(
            (f"{name}(t)", true_outputs, doubtful & columns[k])
            for k, name in enumerate(problem.model.columns)
        ),
        (whole, true_outputs, doubtful),
    ]
    tallies = [_Tally(name, truth, at) for name, truth, at in parts if at.any()]
    for _, estimate in estimates():
        for tally in tallies:
            tally.add(estimate)
    if not (known := [tally for tally in tallies if tally.claims]):  # the rest are unidentifiable
        return {}
    tables = {
        "coverage": pd.DataFrame(tally.coverage() for tally in known),
        "datasets": pd.concat([tally.datasets(numbers) for tally in known], ignore_index=True),
        # The whole trajectory's columns have different units.
        "bias": pd.DataFrame(tally.bias() for tally in known if tally.name != whole),
    }
    return {name: table for name, table in tables.items() if len(table)}


def _is_exact(spread: Spread, truth: Array, slack: Array) -> NDArray[np.bool_]:
    """Where no parameter has any effect yet, an interval of no width would hold at every level."""
    with np.errstate(invalid="ignore"):
        return np.asarray((np.abs(spread.centre - truth) <= slack) & (spread.sd <= slack))
