"""The penalty method's schedule: the data get lighter, so that the equations come to hold."""

import numpy as np

from odearena.model.arrays import Array
from odearena.network.network import Network

# The weights fall over this share of the epochs. Any earlier, light data would slow the search.
_SPAN = (0.45, 0.65)
_LEAD = 2.0  # a column's term is kept at least this many times the other terms


class Continuation:
    """Lowers the readings' weights in the course of a training.

    Heavy data lead a network to the signal, but it then follows their noise by breaking the
    equations. Its minimum nears a solver's only as the data get light, and only if the columns
    are weighed as in the solver's loss.

    That has a limit. A network cannot solve the equations exactly, and once what is left of their
    term outweighs the data, the parameters drift to whichever solution is easiest to represent.
    """

    def __init__(self, network: Network) -> None:
        self._recipe, self._terms = network.recipe, network.terms("numpy", np.asarray)
        sizes = network.column_sizes
        shares = sizes / sizes.mean() if self._recipe.pool_columns else np.ones_like(sizes)
        self._final = shares / self._recipe.continuation

    def __call__(self, epoch: int, weights: Array, reading_weights: Array) -> Array:
        """The weights that the members' readings have at this epoch, (members, R, K)."""
        planned = self._final ** np.interp(epoch / self._recipe.epochs, _SPAN, (0, 1))
        if (planned == 1).all():
            return reading_weights
        with np.errstate(all="ignore"):  # a member may have diverged, or a column be met exactly
            terms = map(self._terms, weights.astype(float), reading_weights)
            least = np.fmin([_LEAD * others / columns for columns, others in terms], 1)
        return np.asarray(reading_weights * np.maximum(planned, least)[:, None])
