"""A point of its own for each timed call, so that a backend gains nothing by remembering."""

from collections.abc import Callable, Iterator

import numpy as np

from odearena.model.arrays import Array

# How far a parameter moves at most, as a share of itself. The first is too near to change the work.
# The others are for a backend that cannot, or does not, tell such points apart.
_WIDTHS = {"float64": (1e-9, 1e-4, 1e-2), "float32": (1e-4, 1e-2)}
# A backend must tell at least this many points apart within the width.
_DISTINCT = 200


class OwnPoints:
    """Draws points near a given one.

    Args:
        dtype: The precision in which the backend works.
        bounds: The lower bounds and the upper bounds, (2, P).
        sizes: The parameters' usual sizes, by which they move if all of them are zero.

    Attributes:
        most_rounds: A limit on the rounds, if the backend tells only few points apart.
    """

    def __init__(self, dtype: str, bounds: Array | None = None, sizes: Array | float = 1.0) -> None:
        self._widths = list(_WIDTHS[dtype])
        self._bounds = np.array([-np.inf, np.inf]) if bounds is None else bounds
        self._sizes = sizes
        self._rng = np.random.default_rng()  # unseeded, since a cache may outlive its process
        self.most_rounds: int | None = None

    def near(self, p: Array) -> Array:
        """A new array, at a point near `p` that no call has had."""
        return self.shifted(p, self._widths[0] * self._rng.uniform(-1, 1, p.shape))

    def shifted(self, p: Array, shares: Array | float) -> Array:
        """Moves each parameter by that share of itself, or the other way if a bound is in the way.

        A zero stays, since it may switch a term off, unless there is nothing else to move.
        """
        shift = shares * (np.abs(p) if p.any() else self._sizes)
        lower, upper = self._bounds
        leaves_bounds = (p + shift < lower) | (p + shift > upper)
        return np.asarray(p + np.where(leaves_bounds, -shift, shift))

    def tell_apart(self, p: Array, answer: object, ask: Callable[[Array], object]) -> None:
        """Widens the points until the backend's answer beside `p` is not its `answer` at `p`."""
        while True:
            shares = self._rng.uniform(1, 2, p.shape) * self._widths[0] / _DISTINCT
            answer_beside = ask(self.shifted(p, shares))
            is_widest = len(self._widths) == 1
            if is_widest or not np.array_equal(numbers(answer_beside), numbers(answer)):
                return
            del self._widths[0]
            self.most_rounds = _DISTINCT // 2  # or most rounds would meet a point again


def numbers(answer: object) -> Array:
    """All the numbers in a call's result, in one vector."""
    return np.concatenate([np.empty(0), *_arrays_in(answer)])


def _arrays_in(answer: object) -> Iterator[Array]:
    if isinstance(answer, tuple | list):
        for part in answer:
            yield from _arrays_in(part)
    elif isinstance(answer, np.ndarray | np.floating | float):
        yield np.ravel(answer)
