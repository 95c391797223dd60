"""The unit of each parameter, in which the entries of a gradient are set against each other.

It is the parameter's size, unless its entry would then hide the errors of all the others. That is
so for a sigma beside a large misfit, or for a lag in Unix time. Such an entry's unit is made
smaller, until the entry is only the largest by a modest factor.
"""

import numpy as np

from odearena.model.arrays import Array, norm
from odearena.reference.solver import ReferenceSolver, Solution

# A parameter that drives the state may move the outputs by this many times their variation or
# their misfit. Beyond that, its size is far outside the range in which it acts linearly.
_MOST_DRIVING = 100.0
# Any other says nothing of a solver, and may outweigh the largest of those by only this factor.
_MOST_OTHER = 10.0
_NEGLIGIBLE = 1e-4  # of the outputs' variation, or of the outputs if they hardly vary


def units_of(solver: ReferenceSolver, solution: Solution) -> Array:
    """Returns the units at the parameters of this solution."""
    sizes = solver.problem.sizes
    entries = _uncancelled_entries(solver, solution) * sizes
    # An entry of the mean square's gradient is about twice the misfit times the outputs' change.
    per_change = 2 * solution.misfit
    variation = max(solution.variation, _NEGLIGIBLE * solution.signal)
    is_driving = solver.is_driving
    most_driving = _MOST_DRIVING * per_change * max(variation, norm(solution.residuals))
    largest_driving = min(entries[is_driving].max(initial=0), most_driving)
    most_other = _MOST_OTHER * max(largest_driving, _NEGLIGIBLE * per_change * variation)
    most = np.where(is_driving, most_driving, most_other)
    is_too_large = (entries > most) & (most > 0) & np.isfinite(entries)
    return np.where(is_too_large, sizes * most / np.where(is_too_large, entries, 1), sizes)


def _uncancelled_entries(solver: ReferenceSolver, solution: Solution) -> Array:
    """Returns what each entry of the mean's gradient would be, if its terms had one sign.

    The adjoint has only a term for each experiment.
    """
    likelihood = solver.likelihood
    slopes = np.abs(solution.slopes)
    if not solution.has_jacobian:
        entries = slopes.sum(axis=0)
    else:
        entries = 2 * solution.least_residuals @ slopes
        if likelihood and solution.sigma_slopes is not None:
            entries += 2 * likelihood.roots @ np.abs(solution.sigma_slopes)
    with_priors = np.abs(solution.gradient) * (2 / likelihood.count if likelihood else 1)
    return np.asarray(np.maximum(entries, with_priors))
