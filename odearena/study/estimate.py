"""An estimate with its uncertainty, from standard errors or from a bootstrap ensemble."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from odearena.errors import NoReferenceError, SolverError
from odearena.fitting.search import Fit
from odearena.measure.entrants import NetworkFit
from odearena.measure.single_fit import Fitter
from odearena.measure.trajectory import outputs_of, solved
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, resampled
from odearena.model.problem import Problem
from odearena.reference.identifiability import Identifiability
from odearena.reference.solver import ReferenceSolver

_POINTS = 300
_RTOL = 1e-9  # ample for an interval


@dataclass(frozen=True)
class Spread:
    centre: Array
    sd: Array  # NaN for what is unidentifiable
    freedom: int

    def half_width(self, level: float) -> Array:
        """From Student's t. The percentiles of 25 members would make a 95% interval cover 88%."""
        return np.asarray(stats.t.ppf((1 + level) / 2, self.freedom) * self.sd)


@dataclass(frozen=True)
class Estimate:
    scored: Spread
    outputs: Spread  # at the rows of `grid(problem)`


@dataclass(frozen=True)
class Ensemble:
    estimate: Estimate
    centre: Fit  # a solver's fit to all the data, or the mean of the networks
    members: list[Fit | str]  # for one that failed, the reason


def grid(problem: Problem) -> list[Experiment]:
    return [resampled(each, _POINTS) for each in problem.experiments]


def outputs_on_grid(problem: Problem, fit: Fit | Array) -> Array:
    """Of a fit, or of the model at these parameters. The runs' rows are one below the other."""
    p = fit.parameters if isinstance(fit, Fit) else fit
    states = fit.states if isinstance(fit, NetworkFit) else solved(problem, p)
    return np.concatenate([outputs_of(problem, each, states, p) for each in grid(problem)])


def from_standard_errors(problem: Problem, fit: Fit) -> Estimate:
    p = fit.parameters
    solver = ReferenceSolver(problem, p)
    identifiability = Identifiability(problem, p, solver.solve(p, max(_RTOL, solver.rtol)))
    if identifiability.freedom < 1:
        raise SolverError("there are no more readings than parameters, so no noise level")
    errors = identifiability.standard_errors()
    scored = np.array([errors.get(name, np.nan) for name in problem.scores])
    by_run = [solver.outputs_and_slopes(each, p, _RTOL) for each in grid(problem)]
    outputs, slopes = map(np.concatenate, zip(*by_run, strict=True))
    spreads = identifiability.spreads(slopes.reshape(-1, len(p))).reshape(outputs.shape)
    freedom = identifiability.freedom
    return Estimate(Spread(problem.scored(p), scored, freedom), Spread(outputs, spreads, freedom))


def bootstrap(fitter: Fitter, problem: Problem, count: int, rng: np.random.Generator) -> Ensemble:
    """Each member weights the rows by how often it drew them, so nothing is compiled again."""
    weights = _draws(problem, count, rng)[:, :, None] * problem.weights
    members: list[Fit | str]
    if fitter.cell.backend.is_network:
        trained = fitter.entrant.fit_together(fitter.objective, weights)
        members = [fit if np.isfinite(fit.loss) else "it diverged" for fit in trained]
        centre: Fit = _mean(
            fitter, [fit for fit in _enough(members) if isinstance(fit, NetworkFit)]
        )
    else:
        centre = fitter.refit(problem)
        variants = (problem.with_data(weights=w) for w in weights)
        members = [_member(fitter, variant, centre.parameters) for variant in variants]
    fitter.objective.check_placement()

    fits, p = _enough(members), centre.parameters
    solver = ReferenceSolver(problem, p)
    identifiable = Identifiability(problem, p, solver.solve(p)).identifiable_scores()
    scored = np.std([problem.scored(fit.parameters) for fit in fits], axis=0, ddof=1)
    with np.errstate(invalid="ignore"):  # between the readings, an output may be log(0)
        outputs = np.std([outputs_on_grid(problem, fit) for fit in fits], axis=0, ddof=1)
    estimate = Estimate(
        Spread(problem.scored(p), np.where(identifiable, scored, np.nan), len(fits) - 1),
        Spread(outputs_on_grid(problem, centre), outputs, len(fits) - 1),
    )
    return Ensemble(estimate, centre, members)


def _draws(problem: Problem, count: int, rng: np.random.Generator) -> Array:
    """Within each run if they have parameters of their own, which would else be left without data.

    There, n − 1 of n rows are drawn and scaled up, or a short run would vary too little.
    """
    if not problem.fitted:
        rows = len(problem.weights)
        return rng.multinomial(rows, np.full(rows, 1 / rows), size=count).astype(float)
    sizes = [(len(each.rows), max(len(each.rows) - 1, 1)) for each in problem.experiments]
    return np.hstack([n / m * rng.multinomial(m, np.full(n, 1 / n), size=count) for n, m in sizes])


def _member(fitter: Fitter, problem: Problem, start: Array) -> Fit | str:
    try:
        return fitter.refit(problem, start)
    except (SolverError, NoReferenceError) as error:
        return str(error)


def _enough(members: list[Fit | str]) -> list[Fit]:
    fits = [member for member in members if isinstance(member, Fit)]
    if len(fits) < 2:
        reason = next(member for member in members if isinstance(member, str))
        raise SolverError(f"only {len(fits)} of {len(members)} members finished: {reason}")
    return fits


def _mean(fitter: Fitter, fits: list[NetworkFit]) -> NetworkFit:
    def states(experiment: Experiment) -> Array:
        return np.asarray(np.mean([fit.states(experiment) for fit in fits], axis=0))

    p = np.mean([fit.parameters for fit in fits], axis=0)
    return replace(fits[0], parameters=p, states=states, loss=fitter.entrant.misfit(states, p))
