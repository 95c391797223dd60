"""The array types used throughout, and what is done with read-only arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from odearena.base.errors import SolverError

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

_AnyArray = TypeVar("_AnyArray", bound=NDArray[Any])


def read_only(array: _AnyArray) -> _AnyArray:
    array.flags.writeable = False
    return array


def norm(values: ArrayLike) -> float:
    """The 2-norm of all entries, also where their squares would overflow or underflow."""
    return float(np.hypot.reduce(np.ravel(values), initial=0.0))


def remember_last(place: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`place`, skipped when it is given the same read-only array again."""
    last: tuple[Array, Any] | None = None

    def cached(array: Array) -> Any:
        nonlocal last
        if last is None or last[0] is not array or array.flags.writeable:
            last = (array, place(array))
        return last[1]

    return cached


def require_finite(what: str, *values: Array | float) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise SolverError(
            f"the {what} is not finite; try a tighter --tol, more --max-steps or another backend"
        )


def slice_of(positions: Indices) -> slice | None:
    """The slice that picks these positions of a vector, if they rise evenly."""
    step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
    if step <= 0 or (np.diff(positions) != step).any():
        return None
    return slice(int(positions[0]), int(positions[-1]) + 1, step)
