"""The rules for tables and splines.

A table is a sum over all its pieces, in a few array operations however long it is. Each knot is a
kink, and is a jump only where the table itself jumps.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from odearena.model import xp
from odearena.model.arrays import Array
from odearena.model.masked import NoRuleError
from odearena.model.numpy_rules.shapes import as_array, weighted

_CONTINUOUS = 1e-13  # of a spline's largest value; a smaller gap between two pieces is rounding


def _progress(x: Any, knots: Any) -> Any:
    """Returns the share of each piece that lies below x, with the pieces on a new last axis."""
    x = np.expand_dims(x, -1)
    raised = xp.maximum(x, knots)
    widths = np.diff(knots)
    left = raised[..., 1:] - raised[..., :-1]  # the part of each piece that lies above x
    if xp.is_constant(widths) and not xp.as_plain(widths).all():  # a repeated knot is a step
        steps = np.flatnonzero(xp.as_plain(widths) == 0)
        left[..., steps] = x < knots[steps]
        widths = widths + (widths == 0)
    return 1 - left / widths


def linear(x: Any, knots: Any, values: Any) -> Any:
    """Interpolates along the first axis of the values, and holds the ends beyond the knots."""
    return weighted(_progress(x, knots), values)


def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x = as_array(x)
    knots = 1.0 * as_array(xp)
    values = as_array(fp)
    if knots.ndim != 1 or knots.shape != values.shape:
        raise ValueError("the table's two columns should be vectors of one length")
    if period is not None:
        return _periodic(x, np.asarray(knots), values, abs(period))
    _require_order(knots)
    is_single = len(knots) == 1
    result = values[0] + 0 * x if is_single else linear(x, knots, values)
    if left is not None:
        result = np.where(x < knots[0], left, result)
    if right is not None:
        result = np.where(x > knots[-1], right, result)
    return result[()]


def _require_order(knots: Any) -> None:
    if xp.is_constant(knots) and (np.diff(xp.as_plain(knots)) < 0).any():
        raise NoRuleError("the table's knots should be in rising order")


def _periodic(x: Any, knots: Array, values: Any, period: float) -> Any:
    order = np.argsort(knots % period)
    knots = knots[order] % period
    around = np.concatenate([knots[-1:] - period, knots, knots[:1] + period])
    return _interp(x % period, around, values[np.concatenate([order[-1:], order, order[:1]])])


def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """The count is rounded, so that on the clock it is one input and not one for each knot."""
    v = np.expand_dims(as_array(v), -1)
    count = xp.sum(as_array(a) < v if side == "left" else as_array(a) <= v, -1)
    return xp.by_rule(math.floor, count + 0.5)


def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    _require_order(as_array(bins))
    return _searchsorted(bins, x, "left" if right else "right")


def piecewise_polynomial(x: Any, knots: Array, coefficients: Array) -> Any:
    """The value of a spline, whose first and last pieces go on beyond the knots.

    Args:
        x: Where it is wanted, in any shape.
        knots: The n + 1 ends of its pieces, in rising order.
        coefficients: An array of the shape (degree + 1, n, ...). It has each piece's polynomial in
            the distance from its left knot, with the highest power first.

    Returns:
        An array with the axes of x, and then the further ones of the coefficients.
    """
    x = np.expand_dims(x, -1)
    inner = knots[1:-1]
    # The distance into each piece is 0 before it and its width after it.
    lowered = xp.concatenate([xp.minimum(x, inner), x], -1) if len(inner) else x
    distance = np.diff(lowered, prepend=knots[0])
    widths = np.diff(knots).reshape(-1, *[1] * (coefficients.ndim - 2))
    result = coefficients[-1, 0] + np.zeros(x.shape[:-1] + coefficients.shape[2:])
    rises = np.zeros_like(coefficients[-1])
    for power, of_power in enumerate(coefficients[-2::-1], 1):
        result = result + np.tensordot(distance**power, of_power, 1)
        rises = rises + of_power * widths**power
    gaps = np.diff(coefficients[-1], axis=0) - rises[:-1]
    is_jump = np.abs(gaps) > _CONTINUOUS * np.abs([coefficients[-1], rises]).max()
    jumps = np.unique(np.nonzero(is_jump)[0])
    if len(jumps):
        offsets = np.cumsum(np.insert(gaps[jumps], 0, 0, axis=0), axis=0)
        passed = _searchsorted(inner[jumps], x[..., 0], "right")
        result = result + xp.by_rule(np.take, offsets, passed, axis=0)
    return result


RULES: dict[Any, Callable[..., Any]] = {
    np.interp: _interp,
    np.searchsorted: _searchsorted,
    np.digitize: _digitize,
}
