"""The array types that are used throughout, and a few small functions of arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from odearena.base.errors import SolverError

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

_AnyArray = TypeVar("_AnyArray", bound=NDArray[Any])
_Placed = TypeVar("_Placed")


def read_only(array: _AnyArray) -> _AnyArray:
    """Forbids writing to the array, and gives it back."""
    array.flags.writeable = False
    return array


def norm(values: ArrayLike) -> float:
    """The 2-norm of all entries, also where their squares would overflow or underflow."""
    return float(np.hypot.reduce(np.ravel(values), initial=0.0))


def remember_last(place: Callable[[Array], _Placed]) -> Callable[[Array], _Placed]:
    """Spares a solver from moving the same data to its device in every call.

    The harness passes the same read-only readings and weights to a solver again and again.

    Args:
        place: A function of one NumPy array, such as one that copies it to a GPU.

    Returns:
        A function that gives what `place` gives. It calls `place` only if its argument is not the
        very array of the last call, or if that array is writeable and so may have changed.
    """
    last: tuple[Array, _Placed] | None = None  # the last argument, and its result

    def remembering(array: Array) -> _Placed:
        nonlocal last
        if last is None or last[0] is not array or array.flags.writeable:
            last = (array, place(array))
        return last[1]

    return remembering


def require_finite(what: str, *values: Array | float) -> None:
    """Raises SolverError unless all the values are finite. `what` names them in its message."""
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


def finite_or_zero(values: Array) -> Array:
    """Replaces what is not finite by 0, at a fraction of the cost of `np.nan_to_num`."""
    return np.where(np.isfinite(values), values, 0.0)
