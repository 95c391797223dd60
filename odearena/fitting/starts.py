"""Ways round a poor guess: other starts, and fitting more and more of a long record.

An error in a frequency grows into one of phase, so the loss over many periods has many minima, and
that over one period has few.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from odearena.base.errors import SolverError
from odearena.fitting.search import Fit
from odearena.model.arrays import Array
from odearena.model.baselines import Baselines
from odearena.model.likelihood import loss_scale
from odearena.model.model import Parameter
from odearena.model.problem import Problem

# Each try begins with one of these shares of the record. Too short a start can send a parameter
# astray that it says little about.
_FIRST_SHARES = (1 / 32, 1 / 256, 1 / 4)


def widen_if_stalled(
    problem: Problem,
    start: Array,
    plain: Fit,
    fit: Callable[[Problem, Array], Fit],
    misfit_of: Callable[[Fit], tuple[Baselines, float]],
) -> Fit:
    """Returns the fit `plain`, unless it looks stalled and a growing horizon does better.

    `fit` fits a problem from a start. `misfit_of` returns the losses that need no model, and the
    mean square of a fit in the same units.
    """
    if problem.is_nominal:
        return plain
    best = plain
    evaluations = plain.evaluations
    tried: set[int] = set()  # the numbers of readings that a try has begun with
    for share in _FIRST_SHARES:
        baselines, mean_square = misfit_of(best)
        if not baselines.may_have_stalled(mean_square):
            break
        stages = list(_horizons(problem, share))
        if not stages or stages[0].reading_count in tried:
            continue
        tried.add(stages[0].reading_count)
        widened, spent = _fit_in_stages([*stages, problem], start, fit)
        evaluations += spent
        if widened is None:
            continue
        margin = 1e-3 * loss_scale(problem, best.loss)
        if widened.loss < best.loss - margin:
            best = replace(widened, history=[plain.history[0], *widened.history])
        elif widened.loss < best.loss + margin and not baselines.misses_the_signal(mean_square):
            break  # the same minimum by another way, so it is the model that falls short
    if best is plain:
        return plain
    stop = f"{best.stop}, after its horizon was widened step by step"
    return replace(best, evaluations=evaluations, stop=stop, widened=True)


def _fit_in_stages(
    stages: Sequence[Problem], start: Array, fit: Callable[[Problem, Array], Fit]
) -> tuple[Fit | None, int]:
    """Fits each stage from where the last ended, and passes over any that fails.

    It returns the fit of the final stage, or None if that failed, and the evaluations of them all.
    """
    latest = None
    evaluations = 0
    for stage in stages:
        try:
            latest = fit(stage, start)
        except SolverError:
            latest = None
        else:
            start = latest.parameters
            evaluations += latest.evaluations
    return latest, evaluations


def _horizons(problem: Problem, share: float) -> Iterator[Problem]:
    """Yields the problem with the first `share` of each record, then twice that, and so on.

    Later readings get a weight of 0, so that nothing is compiled again. A horizon must add
    readings, and have more than three for each parameter.
    """
    by_experiment = []
    for experiment in problem.experiments:
        duration = experiment.times[-1] - experiment.start
        by_experiment.append((experiment.times[experiment.rows] - experiment.start) / duration)
    elapsed = np.concatenate(by_experiment)
    count_to_exceed = 3 * len(problem.parameters)
    while share < 1:
        weights = problem.weights * (elapsed <= share)[:, None]
        count = int(np.count_nonzero(weights))
        if count_to_exceed < count < problem.reading_count:
            count_to_exceed = count
            yield problem.with_data(weights=weights)
        share *= 2


def spread_starts(
    parameters: Sequence[Parameter], count: int, seed: int, factor: float = math.inf
) -> Array:
    """Returns `count` starts: the guess, and then a Latin hypercube.

    They lie within the bounds, and within `factor` of the guess.
    """
    from scipy.stats import qmc  # slow to import

    shares = qmc.LatinHypercube(len(parameters), rng=seed).random(count - 1)
    columns = [
        _spread(_narrowed(parameter, factor), column)
        for parameter, column in zip(parameters, shares.T, strict=True)
    ]
    guess = [parameter.guess for parameter in parameters]
    return np.vstack([guess, np.column_stack(columns)])


def _narrowed(parameter: Parameter, factor: float) -> Parameter:
    """Returns the parameter with bounds that are within that factor of its guess."""
    if math.isinf(factor):
        return parameter
    if parameter.guess:
        low, high = sorted([parameter.guess / factor, parameter.guess * factor])
    else:
        high = parameter.size * (factor - 1) / 2
        low = -high
    return replace(parameter, lower=max(low, parameter.lower), upper=min(high, parameter.upper))


def _spread(parameter: Parameter, shares: Array) -> Array:
    """Maps shares from 0 to 1 onto the parameter's bounds, or else onto a range about its guess."""
    guess = parameter.guess
    lower = parameter.lower
    upper = parameter.upper
    if np.isfinite(upper - lower):
        if not parameter.log:
            return lower + (upper - lower) * shares
        if lower > 0:
            return np.asarray(lower * (upper / lower) ** shares)
    if not guess:
        return max(lower, -1) + (min(upper, 1) - max(lower, -1)) * shares
    factor = 10 if parameter.log else 4
    low, high = np.clip([guess / factor, guess * factor], lower, upper)
    return np.asarray(low * (high / low) ** shares)
