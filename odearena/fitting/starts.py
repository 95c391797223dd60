"""Several starts for a fit, spread over the bounds or around the guess."""

from collections.abc import Sequence

import numpy as np

from odearena.model.arrays import Array
from odearena.model.problem import Parameter


def spread_starts(parameters: Sequence[Parameter], count: int, seed: int) -> Array:
    """The guess, and then a Latin hypercube."""
    from scipy.stats import qmc  # slow to import

    shares = qmc.LatinHypercube(len(parameters), rng=seed).random(count - 1)
    others = [_spread(each, column) for each, column in zip(parameters, shares.T, strict=True)]
    return np.vstack([[each.guess for each in parameters], np.column_stack(others)])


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
