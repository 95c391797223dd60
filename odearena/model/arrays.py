"""The array types used throughout."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

_AnyArray = TypeVar("_AnyArray", bound=NDArray[Any])


def read_only(array: _AnyArray) -> _AnyArray:
    array.flags.writeable = False
    return array


def norm(values: ArrayLike) -> float:
    """The 2-norm of all entries, also where their squares would overflow or underflow."""
    return float(np.hypot.reduce(np.ravel(values), initial=0.0))
