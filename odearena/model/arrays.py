"""The array types used throughout."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

_AnyArray = TypeVar("_AnyArray", bound=NDArray[Any])


def read_only(array: _AnyArray) -> _AnyArray:
    array.flags.writeable = False
    return array
