"""Ways round a poor guess: other starts, and fitting more and more of a long record.

An error in a frequency grows into one of phase, so the loss over many periods has many minima, and
that over one period has few.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from odearena.base.errors import SolverError
from odearena.fitting.search import Fit
from odearena.model.arrays import Array
from odearena.model.baselines import Baselines
from odearena.model.likelihood import loss_scale
from odearena.model.model import Parameter
from odearena.model.problem import Problem

# Of the record, at first. Too short a start can send a parameter astray that it says little about.
_FIRST_SHARES = (1 / 32, 1 / 256, 1 / 4)


def widen_if_stalled(
    problem: Problem,
    start: Array,
    plain: Fit,
    fit: Callable[[Problem, Array], Fit],
    misfit_of: Callable[[Fit], tuple[Baselines, float]],
) -> Fit:
    """`plain` itself, unless it looks stalled and this does better."""
    best, spent = plain, plain.evaluations
    tried: set[int] = set()
    for share in () if problem.is_nominal else _FIRST_SHARES:
        baselines, mean_square = misfit_of(best)
        if not baselines.may_have_stalled(mean_square):
            break
        stages = list(_horizons(problem, share))
        if not stages or stages[0].reading_count in tried:
            continue
        tried.add(stages[0].reading_count)
        p, last = start, None
        for stage in (*stages, problem):
            last = None
            with suppress(SolverError):
                last = fit(stage, p)
                p, spent = last.parameters, spent + last.evaluations
        margin = 1e-3 * loss_scale(problem, best.loss)
        if last and last.loss < best.loss - margin:
            best = replace(last, history=[plain.history[0], *last.history])
        elif (
            last and last.loss < best.loss + margin and not baselines.misses_the_signal(mean_square)
        ):
            break  # the same minimum by another way, so it is the model that falls short
    if best is plain:
        return plain
    stop = f"{best.stop}, after its horizon was widened step by step"
    return replace(best, evaluations=spent, stop=stop, widened=True)


def _horizons(problem: Problem, share: float) -> Iterator[Problem]:
    """Later readings get a weight of 0, so that nothing is compiled again."""
    shares = [(e.times[e.rows] - e.start) / (e.times[-1] - e.start) for e in problem.experiments]
    elapsed = np.concatenate(shares)
    count = 3 * len(problem.parameters)
    while share < 1:
        weights = problem.weights * (elapsed <= share)[:, None]
        if count < np.count_nonzero(weights) < problem.reading_count:
            count = int(np.count_nonzero(weights))
            yield problem.with_data(weights=weights)
        share *= 2


def spread_starts(
    parameters: Sequence[Parameter], count: int, seed: int, factor: float = math.inf
) -> Array:
    """The guess, and then a Latin hypercube within the bounds and that factor of the guess."""
    from scipy.stats import qmc  # slow to import

    shares = qmc.LatinHypercube(len(parameters), rng=seed).random(count - 1)
    pairs = zip(parameters, shares.T, strict=True)
    others = [_spread(_within(each, factor), column) for each, column in pairs]
    return np.vstack([[each.guess for each in parameters], np.column_stack(others)])


def _within(parameter: Parameter, factor: float) -> Parameter:
    if math.isinf(factor):
        return parameter
    guess, reach = parameter.guess, parameter.size * (factor - 1) / 2
    low, high = sorted([guess / factor, guess * factor]) if guess else (-reach, reach)
    return replace(parameter, lower=max(low, parameter.lower), upper=min(high, parameter.upper))


def _spread(parameter: Parameter, shares: Array) -> Array:
    guess, lower, upper = parameter.guess, parameter.lower, parameter.upper
    if np.isfinite(upper - lower) and not (parameter.log and lower <= 0):
        if parameter.log:
            return np.asarray(lower * (upper / lower) ** shares)
        return lower + (upper - lower) * shares
    if not guess:
        return max(lower, -1) + (min(upper, 1) - max(lower, -1)) * shares
    reach = 10 if parameter.log else 4
    low, high = np.clip([guess / reach, guess * reach], lower, upper)
    return np.asarray(low * (high / low) ** shares)
