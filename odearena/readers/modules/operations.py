"""What the frameworks' operations come to, on traced values and NumPy's constants."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from odearena.model import xp
from odearena.model.arrays import Array
from odearena.model.operations import FUNCTIONS
from odearena.model.xp import Traced
from odearena.readers.tracing.errors import UntraceableError


def _activation(op: str) -> Callable[[Traced], Traced]:
    return lambda x: Traced(x.graph, x.graph.apply(op, xp.node_of(x.graph, x)))


erf, expit, softplus = map(_activation, ("erf", "expit", "softplus"))


# These have a kink, and with `where` the reference would take them for a jump.
def leaky_relu(x: Any, slope: Any = 0.01) -> Any:
    return slope * x + (1 - slope) * xp.maximum(x, 0)


def elu(x: Any, alpha: Any = 1.0, scale: Any = 1.0, input_scale: Any = 1.0) -> Any:
    return scale * (xp.maximum(x, 0) + alpha * (xp.exp(input_scale * xp.minimum(x, 0)) - 1))


def celu(x: Any, alpha: Any = 1.0) -> Any:
    return elu(x, alpha, 1.0, 1 / alpha)


def clipped(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _extreme(function: Callable[[Any, Any], Any], neutral: float, *both: Any) -> Any:
    """The graph has no infinite numbers, and a bound that is infinite does nothing."""
    kept = [x for x in both if isinstance(x, Traced) or np.ndim(x) or x != neutral]
    return function(*both) if len(kept) == 2 else kept[0]


maximum, minimum = partial(_extreme, xp.maximum, -np.inf), partial(_extreme, xp.minimum, np.inf)


def where(condition: Any, x: Any, y: Any) -> Any:
    """A branch that is never taken may be NaN, as in a variance's guard against no entries."""
    if isinstance(condition, Traced) or np.ptp(np.asarray(condition, int)):
        return xp.where(condition, x, y)
    shape = np.broadcast_shapes(*map(np.shape, (condition, x, y)))
    return (x if np.all(condition) else y) + np.zeros(shape, bool)


ELEMENTWISE: dict[str, Callable[..., Any]] = {  # by the names that both frameworks have for them
    **{name: getattr(xp, name) for name in FUNCTIONS},
    "neg": lambda x: -x,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "pow": lambda a, b: a**b,
    "square": lambda x: x**2,
    "rsqrt": lambda x: 1 / xp.sqrt(x),
    "expm1": lambda x: xp.exp(x) - 1,
    "log1p": lambda x: xp.log(1 + x),
    "erf": erf,
    "erfc": lambda x: 1 - erf(x),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
}


def typed(x: Traced, dtype: type) -> Any:
    """As a mask, as whole numbers or as real ones, which decides what +, & and ~ do to it."""
    if dtype is int and x.dtype.kind == "f":
        raise UntraceableError.of("to(int)")
    return xp.converted(x, dtype)


def transposed(x: Any, axes: Sequence[int]) -> Any:
    if not isinstance(x, Traced):
        return np.transpose(x, axes)
    return x.rearranged(lambda entries: entries.transpose(axes))


def reduced(
    how: Callable[[Any], Any], x: Any, axes: Sequence[int] | None = None, keep: bool = False
) -> Any:
    """`how` reduces the last axis. Without `axes`, all are reduced."""
    shape, rank = x.shape, len(x.shape)
    gone = sorted(axis % rank for axis in axes) if axes and rank else [*range(rank)]
    kept = [axis for axis in range(rank) if axis not in gone]
    found = how(transposed(x, kept + gone).reshape(*(shape[axis] for axis in kept), -1))
    return found.reshape([1 if k in gone else n for k, n in enumerate(shape)]) if keep else found


def total(x: Any) -> Any:
    return xp.sum(x, -1)


def mean(x: Any) -> Any:
    return xp.mean(x, -1)


def largest(x: Any) -> Any:
    while (count := x.shape[-1]) > 1:
        x = xp.maximum(x[..., : (count + 1) // 2], x[..., count // 2 :])
    return x[..., 0]


def matmul(a: Any, b: Any) -> Any:
    """As NumPy's, with any leading axes."""
    left, right = np.shape(a), np.shape(b)
    if len(right) <= 2:
        flat = a if len(left) <= 2 else a.reshape(-1, left[-1])
        return xp.matmul(flat, b).reshape((*left[:-1], *right[1:]))
    if len(left) == 1:
        return xp.sum(a[:, None] * b, -2)
    return xp.sum(a[..., None] * b[..., None, :, :], -2)


def moved(operands: Sequence[Any], how: Callable[[list[Array]], Sequence[Any]]) -> list[Any]:
    """For an operation that only picks and arranges entries, or fills in zeros.

    `how` is the framework's own. It is given each entry's number, from 1 on, in its place.
    """
    shapes = [np.shape(each) for each in operands]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    numbers = np.split(np.arange(1.0, ends[-1] + 1), ends[:-1])
    found = how([each.reshape(shape) for each, shape in zip(numbers, shapes, strict=True)])
    parts = [x.reshape(-1) for x, own in zip(operands, numbers, strict=True) if len(own)]

    def taken(places: Any) -> Any:
        if not places.size:
            return np.zeros(places.shape)
        pool = parts + ([np.zeros(1, bool)] if places.min() < 0 else [])  # at −1
        return (pool[0] if len(pool) == 1 else xp.concatenate(pool))[places]

    return [taken(np.asarray(each).astype(np.intp) - 1) for each in found]
