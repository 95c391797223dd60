"""The rules for SciPy's interpolants and sparse matrices, and for NumPy's callable objects.

Some of their modules take long to import, so a class or a function is known here by its name.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from odearena.model import xp
from odearena.model.arrays import Array
from odearena.model.masked import NoRuleError
from odearena.model.numpy_rules.interpolation import linear, piecewise_polynomial
from odearena.model.numpy_rules.linear_algebra import sparse_product
from odearena.model.numpy_rules.linear_maps import LINEAR_IN, linear_map
from odearena.model.numpy_rules.shapes import as_array

Rule = Callable[..., Any]


def rule_of_call(callee: Any) -> Rule | None:
    """The rule for calling that object or function on traced values, if this module has one."""
    for cls in type(callee).__mro__:
        if _name_of(cls) in _CLASSES:
            return partial(_CLASSES[_name_of(cls)], callee)
    name = _name_of(callee)
    return (
        partial(linear_map, callee, LINEAR_IN[name]) if name in LINEAR_IN else _FUNCTIONS.get(name)
    )


def rule_of_product(function: Any, operands: Sequence[Any]) -> Rule | None:
    """The rule for `@` or `*`, if that is a product with a sparse matrix."""
    if function not in (operator.matmul, operator.mul):
        return None
    matrix, other = operands if sparse.issparse(operands[0]) else operands[::-1]
    if not sparse.issparse(matrix):
        return None
    if function is operator.mul and not np.ndim(other):
        return lambda *_: _Scaled(other, matrix)
    if function is operator.mul and not sparse.isspmatrix(matrix):  # it goes entry by entry
        return None
    if matrix is operands[0]:
        return sparse_product
    return lambda row, matrix: sparse_product(matrix.T, as_array(row).T).T


class _Scaled:
    """A traced number times a sparse matrix, as in k * laplacian @ y."""

    def __init__(self, factor: Any, matrix: Any) -> None:
        self._factor = factor
        self._matrix = matrix

    def __matmul__(self, x: Any) -> Any:
        return self._factor * sparse_product(self._matrix, x)

    def __mul__(self, x: Any) -> Any:
        if not np.ndim(x):
            return _Scaled(self._factor * x, self._matrix)
        return self @ x if sparse.isspmatrix(self._matrix) else NotImplemented

    def __truediv__(self, divisor: Any) -> Any:
        return NotImplemented if np.ndim(divisor) else self * (1 / divisor)

    dot = __matmul__


def _name_of(named: Any) -> str:
    package = str(getattr(named, "__module__", "")).partition(".")[0]
    return f"{package}.{getattr(named, '__name__', '')}"


def _spline(spline: Any, knots: Array, degree: int, x: Any, nu: int) -> Any:
    """The polynomial of each piece is read from the spline's derivatives at its left knot."""
    if (np.diff(knots) < 0).any():
        raise NoRuleError("the spline's knots should be in rising order")
    knots = np.unique(knots)
    x = as_array(x)
    if getattr(spline, "extrapolate", None) == "periodic":
        x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
    axis = getattr(spline, "axis", 0)
    coefficients = [
        np.moveaxis(spline(knots[:-1], nu + power), axis, 0) / math.factorial(power)
        for power in range(max(degree - nu, 0), -1, -1)
    ]
    return _placed(piecewise_polynomial(x, knots, np.array(coefficients)), x, axis)


def _placed(result: Any, x: Any, axis: int) -> Any:
    """The axes of x come first in the result, and go to where the table has its knots."""
    return np.moveaxis(result, range(x.ndim), range(axis, axis + x.ndim))[()]


def _of_pieces(spline: Any, x: Any, nu: int = 0) -> Any:
    return _spline(spline, spline.x, len(spline.c) - 1, x, nu)


def _of_basis(spline: Any, x: Any, nu: int = 0) -> Any:
    return _spline(spline, spline.t[spline.k : len(spline.t) - spline.k], spline.k, x, nu)


def _of_fitpack(spline: Any, x: Any, nu: int = 0) -> Any:
    """Beyond the knots, it is 0 if its `ext` is 1, and holds its end if that is 3."""
    knots = spline.get_knots()
    degree = len(spline.get_coeffs()) - len(knots) + 1
    x = as_array(x)
    inside = np.clip(x, knots[0], knots[-1]) if spline.ext == 3 else x
    result = _spline(spline, knots, degree, inside, nu)
    return xp.where((x < knots[0]) | (x > knots[-1]), 0.0, result) if spline.ext == 1 else result


def _splev(x: Any, tck: Any, der: int = 0) -> Any:
    from scipy.interpolate import BSpline

    return _of_basis(tck if isinstance(tck, BSpline) else BSpline(*xp.as_plain(tck)), x, der)


def _of_table(table: Any, x: Any) -> Any:
    """The rule for an `interp1d`. Where that would raise or give NaN, this goes on from the end."""
    x = as_array(x)
    knots = table.x
    axis = table.axis % table.y.ndim
    values = np.moveaxis(table.y, axis, 0)
    column = x.reshape(x.shape + (1,) * (values.ndim - 1))  # which broadcasts with the result
    extrapolates = isinstance(table.fill_value, str)
    if table._kind == "linear":
        result = linear(x, knots, values)
        if extrapolates:
            first_slope = (values[1] - values[0]) / (knots[1] - knots[0])
            last_slope = (values[-1] - values[-2]) / (knots[-1] - knots[-2])
            result = result + first_slope * xp.minimum(column - knots[0], 0)
            result = result + last_slope * xp.maximum(column - knots[-1], 0)
    elif table._kind == "spline":
        result = _of_basis(table._spline, x).reshape(x.shape + values.shape[1:])
    else:
        middles = knots[:-1] / 2 + knots[1:] / 2
        edges = {"previous": knots[1:], "next": knots[:-1]}.get(table._kind, middles)
        side = "right" if table._kind in ("previous", "nearest-up") else "left"
        piece = xp.by_rule(np.searchsorted, edges, x, side)
        result = xp.by_rule(np.take, values, piece, axis=0)
    if not extrapolates and not table.bounds_error:
        beyond = [np.nextafter(knots[0], -np.inf), np.nextafter(knots[-1], np.inf)]
        below, above = np.moveaxis(table(beyond), axis, 0)
        if np.isfinite(below).all():
            result = xp.where(column < knots[0], below, result)
        if np.isfinite(above).all():
            result = xp.where(column > knots[-1], above, result)
    return _placed(result, x, axis)


def _of_polynomial(polynomial: Any, x: Any) -> Any:
    offset, scale = polynomial.mapparms()
    return xp.by_rule(np.polyval, polynomial.coef[::-1], offset + scale * as_array(x))


def _of_vectorised(vectorised: np.vectorize, *args: Any) -> Any:
    if vectorised.excluded or vectorised.signature:
        raise NoRuleError
    arrays = xp.by_rule(np.broadcast_arrays, *args)
    shape = arrays[0].shape
    entries = [vectorised.pyfunc(*(array[k] for array in arrays)) for k in np.ndindex(shape)]
    return xp.stack(entries).reshape(shape)


def _square_wave(t: Any, duty: Any = 0.5) -> Any:
    return xp.where(as_array(t) % math.tau < duty * math.tau, 1.0, -1.0)


def _sawtooth(t: Any, width: float = 1) -> Any:
    phase = as_array(t) % math.tau / math.tau
    if width in (0, 1):
        return (2 * phase - 1) * (2 * width - 1)
    return 2 * xp.minimum(phase / width, (1 - phase) / (1 - width)) - 1


_CLASSES: dict[str, Rule] = {
    "scipy.PPoly": _of_pieces,
    "scipy.BPoly": _of_pieces,
    "scipy.BSpline": _of_basis,
    "scipy.UnivariateSpline": _of_fitpack,
    "scipy.interp1d": _of_table,
    "numpy.Polynomial": _of_polynomial,
    "numpy.vectorize": _of_vectorised,
}
_FUNCTIONS: dict[str, Rule] = {
    "scipy.splev": _splev,
    "scipy.square": _square_wave,
    "scipy.sawtooth": _sawtooth,
}
