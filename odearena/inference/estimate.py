"""An estimate with its uncertainty, and how standard errors give one."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import stats

from odearena.errors import SolverError
from odearena.fitting.search import Fit
from odearena.measure.adapters import NetworkFit
from odearena.measure.trajectory import outputs_of, solved
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, resampled
from odearena.model.problem import Problem
from odearena.reference.identifiability import Identifiability
from odearena.reference.solver import ROUGH, ReferenceSolver

_POINTS = 300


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
    """Of a fit, or of the model at these parameters. Each experiment's rows follow the last's."""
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
