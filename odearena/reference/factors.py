"""Plans the LU factors of λ / h − J from the pattern of J, as lists of operations.

The pivots are on the diagonal, which keeps zeros exact, and the iteration makes up for the rest.
So the plan holds for every step. An operation is three numbers.

An elimination (t, a, b) names entries of the factors. If all three are the same, it inverts that
pivot. If t is a, it multiplies that entry by b. Otherwise it subtracts a × b from t.

A substitution (t, e, s) names two states and an entry. If t is s, it multiplies that state by the
entry. Otherwise it subtracts the entry times s from t.
"""

from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Indices, Mask

_MOST_STATES = 1000
_MOST_ELIMINATIONS = 2_000_000  # with more, the factors are all but dense, and LAPACK is faster

# Operations whose three numbers broadcast against each other.
_Group = tuple[Indices | int, Indices | int, Indices | int]


class Plan(NamedTuple):
    """The factors' first entries are those of the diagonal, in the order of the states."""

    places: Indices  # of the Jacobian's entries among those of the factors
    filled_count: int
    eliminations: Indices
    substitutions: Indices

    @property
    def transposed_substitutions(self) -> Indices:
        """The transpose of a product is that of the transposes, in reverse."""
        return np.ascontiguousarray(self.substitutions[::-1, ::-1])


def plan_for(rows: Indices, columns: Indices, states: int) -> Plan | None:
    """Returns the plan for a Jacobian with those entries, or None if it would be too long."""
    if states > _MOST_STATES:
        return None
    is_filled = np.eye(states, dtype=bool)
    is_filled[rows, columns] = True
    pivots = _pivots(is_filled)
    if pivots is None:
        return None

    place = np.zeros((states, states), np.intp)
    np.fill_diagonal(is_filled, val=False)
    place[is_filled] = states + np.arange(is_filled.sum())
    np.fill_diagonal(place, np.arange(states))
    eliminations: list[_Group] = []
    forward: list[_Group] = []
    backward: list[_Group] = []
    for k, below, right in pivots:
        lower = place[below, k]
        upper = place[k, right]
        updated = place[below[:, None], right]
        eliminations += [(k, k, k), (lower, lower, k), (updated, lower[:, None], upper)]
        forward.append((below, lower, k))
        backward += [(k, k, k), (k, upper, right)]
    filled_count = states + int(is_filled.sum())
    substitutions = _listed([*forward, *backward[::-1]])
    return Plan(place[rows, columns], filled_count, _listed(eliminations), substitutions)


def _pivots(is_filled: Mask) -> list[tuple[int, Indices, Indices]] | None:
    """Chooses the pivots by Markowitz's rule, and marks what they fill.

    Each comes with the rows below it and the columns to its right in which it has entries. The
    result is None if they fill too much.
    """
    left = is_filled.copy()
    np.fill_diagonal(left, val=False)
    in_row = left.sum(axis=1)
    in_column = left.sum(axis=0)
    is_done = np.zeros(len(left), bool)
    pivots = []
    eliminations = 0
    for _ in range(len(left)):
        k = int(np.where(is_done, np.inf, in_row * in_column).argmin())
        (below,) = left[:, k].nonzero()
        (right,) = left[k].nonzero()
        pivots.append((k, below, right))
        eliminations += len(below) * len(right)
        if eliminations > _MOST_ELIMINATIONS:
            return None
        is_done[k] = True
        is_filled[below[:, None], right] = True
        left[below[:, None], right] = below[:, None] != right
        left[k] = False
        left[:, k] = False
        in_row[below] = left[below].sum(axis=1)
        in_column[right] = left[:, right].sum(axis=0)
    return pivots


def _listed(groups: list[_Group]) -> Indices:
    """Lists the operations of each group in turn."""
    parts = []
    for group in groups:
        operations = np.empty((*np.broadcast(*group).shape, 3), np.intp)
        operations[..., 0], operations[..., 1], operations[..., 2] = group
        parts.append(operations.reshape(-1, 3))
    return np.concatenate(parts)
