"""What the operations of JAX and PyTorch come to, on traced values and NumPy's constants.

The nodes that a rule makes are part of a problem's digest, so a rule must keep its form.
`lean.py` tidies up afterwards.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from odearena.model import xp
from odearena.model.operations import FUNCTIONS, meaning
from odearena.model.xp import Traced


def _activation(op: str, x: Any) -> Any:
    if not isinstance(x, Traced):
        return meaning(op)(x)
    return Traced(x.graph, x.graph.apply(op, xp.node_of(x.graph, x)))


erf = partial(_activation, "erf")
expit = partial(_activation, "expit")
softplus = partial(_activation, "softplus")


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
    kept = [x for x in both if isinstance(x, Traced) or np.any(x != neutral)]
    if len(kept) != 1:
        return function(*both)
    return broadcast(kept[0], np.broadcast_shapes(*map(np.shape, both)))


maximum = partial(_extreme, xp.maximum, -np.inf)
minimum = partial(_extreme, xp.minimum, np.inf)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A traced value counts as finite, so its comparison with infinity is known beforehand."""

    def compared(a: Any, b: Any) -> Any:
        constants = [x for x in (a, b) if not isinstance(x, Traced)]
        if not constants or np.isfinite(constants[0]).any():
            return compare(a, b)
        return compare(*(np.zeros(x.shape) if isinstance(x, Traced) else x for x in (a, b)))

    return compared


def where(condition: Any, x: Any, y: Any) -> Any:
    """A branch that is NaN is a guard, as that of a variance against no entries, and is left out.

    A huge number takes the place of an infinite one, as under the mask of a softmax.
    """
    shape = np.broadcast_shapes(*map(np.shape, (condition, x, y)))
    if not isinstance(condition, Traced) and not np.ptp(np.asarray(condition, int)):
        return (x if np.all(condition) else y) + np.zeros(shape, bool)
    for guard, other in ((x, y), (y, x)):
        if (
            isinstance(condition, Traced)
            and not isinstance(guard, Traced)
            and np.isnan(guard).all()
        ):
            return broadcast(other, shape)
    return xp.where(condition, _finite(x), _finite(y))


def _finite(x: Any) -> Any:
    if isinstance(x, Traced) or not np.isinf(x).any():
        return x
    return np.clip(np.asarray(x, float), -1e150, 1e150)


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
    **{name: getattr(np, name) for name in ("exp2", "asinh", "acosh", "atanh")},
    "floor": np.floor,
    "ceil": np.ceil,
    "erf": erf,
    "erfc": lambda x: 1 - erf(x),
    "lt": _comparison(operator.lt),
    "le": _comparison(operator.le),
    "gt": _comparison(operator.gt),
    "ge": _comparison(operator.ge),
    "eq": _comparison(operator.eq),
    "ne": _comparison(operator.ne),
}


def typed(x: Any, dtype: type) -> Any:
    """As a mask, as whole numbers or as real ones, which decides what +, & and ~ do to it."""
    if dtype is int and x.dtype.kind == "f":  # whose entries the caller knows to be whole
        return Traced(x.graph, x.node, np.zeros(x.shape, int)[()])
    return xp.converted(x, dtype)


def cast(x: Any, dtype: type) -> Any:
    """Converts as the frameworks do, which cut a real number down to a whole one."""
    if not isinstance(x, Traced):
        return np.asarray(x).astype(dtype)
    return typed(np.trunc(x) if dtype is int and x.dtype.kind == "f" else x, dtype)


def broadcast(x: Any, shape: Sequence[int]) -> Any:
    if not isinstance(x, Traced):
        return np.broadcast_to(x, shape)
    return x.rearranged(lambda entries: np.broadcast_to(entries, shape).copy())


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


smallest = partial(np.min, axis=-1)
product = partial(np.prod, axis=-1)
any_of = partial(np.any, axis=-1)
all_of = partial(np.all, axis=-1)
place_of_largest = partial(np.argmax, axis=-1)
place_of_smallest = partial(np.argmin, axis=-1)


def searched(table: Any, x: Any, *, right: bool) -> Any:
    """The number of entries on the sorted table's last axis that lie before x."""
    side: Any = "right" if right else "left"
    if len(table.shape) == 1:
        return np.searchsorted(table, x, side)
    return xp.stack([searched(*rows, right=right) for rows in zip(table, x, strict=True)])


def pseudo_inverse(matrix: Any) -> Any:
    """It holds for a matrix of full rank, and is undefined for any other."""
    rows, columns = matrix.shape[-2:]
    if rows == columns:
        return np.linalg.inv(matrix)
    if rows < columns:
        return pseudo_inverse(matrix.mT).mT
    return np.linalg.solve(matrix.mT @ matrix, matrix.mT)


def cholesky(matrix: Any) -> Any:
    """The lower factor of each matrix on the last two axes, from its lower triangle."""
    count = matrix.shape[-1]
    columns = []
    for k in range(count):
        column = matrix[..., k] / xp.sqrt(matrix[..., k, k, None]) * (np.arange(count) >= k)
        matrix = matrix - column[..., None] * column[..., None, :]
        columns.append(column)
    return xp.stack(columns, -1)


def solve_triangular(matrix: Any, sides: Any, *, lower: bool, left: bool, unit: bool) -> Any:
    """Solves matrix @ x = sides, or x @ matrix = sides, with one triangle of the matrix."""
    if not left:
        flipped = [np.swapaxes(x, -1, -2) for x in (matrix, sides)]
        return np.swapaxes(
            solve_triangular(*flipped, lower=not lower, left=True, unit=unit), -1, -2
        )
    count = matrix.shape[-1]
    rows: dict[int, Any] = {}
    for k in range(count) if lower else reversed(range(count)):
        row = sides[..., k, :]
        for known, solved in rows.items():
            row = row - matrix[..., k, known, None] * solved
        rows[k] = row if unit else row / matrix[..., k, k, None]
    shape = np.broadcast_shapes(*(row.shape for row in rows.values()))
    return xp.stack([broadcast(rows[k], shape) for k in range(count)], -2)


def matmul(a: Any, b: Any) -> Any:
    """As NumPy's, with any leading axes."""
    left, right = np.shape(a), np.shape(b)
    if len(right) <= 2:
        flat = a if len(left) <= 2 else a.reshape(-1, left[-1])
        return xp.matmul(flat, b).reshape((*left[:-1], *right[1:]))
    if len(left) == 1:
        return xp.sum(a[:, None] * b, -2)
    return xp.sum(a[..., None] * b[..., None, :, :], -2)
