"""The entries that a mask picks from a traced array, as in rate[y > 0] = -y[y > 0].

How many they are depends on the state, so no node can hold them. All entries are computed instead,
and the mask is applied when the result is assigned or summed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class NoRuleError(TypeError):
    """The graph cannot hold what a call asks for. The message says why, or is empty."""


_VARYING_LENGTH = "the number of entries that a mask picks varies; use np.where"


class Masked(NDArrayOperatorsMixin):
    """`values` and `mask` are traced arrays of one shape."""

    def __init__(self, values: Any, mask: Any) -> None:
        self.values = values
        self.mask = mask

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or ufunc.signature or kwargs.keys() - {"out"}:
            raise NoRuleError(_VARYING_LENGTH)
        result = self.applied(ufunc, args)
        for target in kwargs.get("out", ()):
            target.values = result.values
            return target
        return result

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.where, np.clip) and len(args) == 3 and not kwargs:
            return self.applied(function, args)
        if function in (np.sum, np.mean) and len(args) == 1 and not kwargs:
            return getattr(self, function.__name__)()
        raise NoRuleError(_VARYING_LENGTH)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise NoRuleError(_VARYING_LENGTH)

    def __len__(self) -> int:
        raise NoRuleError(_VARYING_LENGTH)

    def __bool__(self) -> bool:
        raise NoRuleError(_VARYING_LENGTH)

    def sum(self) -> Any:
        return np.where(self.mask, self.values, 0).sum()

    def mean(self) -> Any:
        return self.sum() / self.mask.sum()

    def applied(self, function: Callable[..., Any], args: Sequence[Any]) -> "Masked":
        """An elementwise function of single numbers and of entries that this mask has picked."""
        return Masked(function(*(under_mask(arg, self.mask) for arg in args)), self.mask)


class Positions:
    """What np.where(mask) gives. As an index it means the mask, and it has no other use."""

    def __init__(self, mask: Any) -> None:
        self.mask = mask

    def __getitem__(self, axis: int) -> "Positions":
        if axis != 0 or self.mask.ndim != 1:
            raise NoRuleError(_VARYING_LENGTH)
        return self

    def __iter__(self) -> Any:
        raise NoRuleError(_VARYING_LENGTH)

    def __len__(self) -> int:
        raise NoRuleError(_VARYING_LENGTH)


def under_mask(value: Any, mask: Any) -> Any:
    """All entries of a value that goes with those that the mask picks."""
    if isinstance(value, Masked) and value.mask.node == mask.node:
        return value.values
    if isinstance(value, Masked) or np.shape(value):
        raise NoRuleError(_VARYING_LENGTH)
    return value
