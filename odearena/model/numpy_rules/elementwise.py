"""The rules for functions that work entry by entry."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import special

from odearena.model import xp
from odearena.model.masked import NoRuleError, Positions
from odearena.model.numpy_rules.shapes import as_array
from odearena.model.operations import OPERATIONS
from odearena.model.xp import Traced, elementwise

_erf = elementwise("erf")
_softplus = elementwise("softplus")
_floor = elementwise("floor")


def _on_arrays(rule: Callable[..., Any], *args: Any) -> Any:
    """Lists become arrays, so that a rule can use the operators."""
    return rule(*(as_array(arg) if isinstance(arg, list | tuple) else arg for arg in args))


def _traced_first(rule: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """The node of `array == y` is that of `y == array`, and a problem's digest depends on it."""
    return rule(a, b) if isinstance(a, Traced) else rule(b, a)


def _ceil(x: Any) -> Any:
    return -_floor(-x)


def _trunc(x: Any) -> Any:
    return xp.sign(x) * _floor(xp.abs(x))


def _rint(x: Any) -> Any:
    """A half goes to the even neighbour."""
    nearest = _floor(x + 0.5)
    is_odd = nearest != 2 * _floor(nearest / 2)
    return nearest - 1.0 * ((nearest == x + 0.5) & is_odd)


def _round(a: Any, decimals: int = 0) -> Any:
    scale = 10.0**decimals
    return _rint(as_array(a) * scale) / scale


def _floor_divide(a: Any, b: Any) -> Any:
    quotient = _floor(a / b)
    dtype = np.result_type(xp.stand_in_of(a), xp.stand_in_of(b))
    return _whole(quotient) if dtype.kind == "i" else quotient


def _whole(x: Traced) -> Traced:
    """A value that is a whole number, in the type of one, so that it can be an index."""
    return Traced(x.graph, x.node, np.zeros(x.shape, int)[()])


def _remainder(a: Any, b: Any) -> Any:
    return a - b * _floor_divide(a, b)


def _log1p(x: Any) -> Any:
    """The second term makes up for the digits of x that the sum 1 + x loses."""
    total = 1 + x
    return xp.log(total) + (x - (total - 1)) / total


def _expm1(x: Any) -> Any:
    """This form keeps the digits near 0, where exp(x) − 1 would lose them."""
    return xp.tanh(x / 2) * (xp.exp(x) + 1)


def _asinh(x: Any) -> Any:
    """Computes asinh from |x| and the sign, since x + √(x² + 1) would cancel for a negative x."""
    sign = xp.where(x < 0, -1.0, 1.0)
    size = sign * x
    return sign * _log1p(size + size * size / (1 + xp.sqrt(1 + size * size)))


def _logaddexp(a: Any, b: Any) -> Any:
    if xp.is_constant(b):
        return b + _softplus(a - b)
    return a + _softplus(b - a)


def _sinc(x: Any) -> Any:
    angle = math.pi * x
    return xp.where(x == 0, 1.0, xp.sin(angle) / angle)


def _heaviside(x: Any, at_zero: Any) -> Any:
    return xp.where(x < 0, 0.0, xp.where(x > 0, 1.0, at_zero))


def _copysign(size: Any, sign: Any) -> Any:
    return xp.abs(size) * xp.where(sign < 0, -1.0, 1.0)


def _exclusive_or(a: Any, b: Any) -> Any:
    if not (xp.is_mask(a) and xp.is_mask(b)):
        raise NoRuleError("it is traced only on masks")
    return a != b


def _always(answer: bool, x: Any) -> Any:
    """A model is taken to be finite, so a test for NaN or infinity has a fixed answer."""
    if xp.is_constant(x):
        raise NoRuleError  # so that NumPy itself looks at the constant
    return np.full(np.shape(x), answer)[()]


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    lowest = a_min if min is None else min
    highest = a_max if max is None else max
    clipped = as_array(a).copy()
    if not _is_no_bound(lowest, -math.inf):
        clipped = xp.maximum(clipped, lowest)
    if not _is_no_bound(highest, math.inf):
        clipped = xp.minimum(clipped, highest)
    return clipped


def _is_no_bound(bound: Any, infinity: float) -> bool:
    return bound is None or (isinstance(bound, float) and bound == infinity)


def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return xp.abs(as_array(a) - as_array(b)) <= atol + rtol * xp.abs(b)


def _math_isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    size = xp.maximum(xp.abs(a), xp.abs(b))
    return xp.abs(a - b) <= xp.maximum(rel_tol * size, abs_tol)


def _where(condition: Any, *choices: Any) -> Any:
    if choices:
        return xp.where(condition, *choices)
    if xp.is_constant(condition):
        raise NoRuleError  # so that NumPy itself looks at the constant
    return Positions(xp.converted(as_array(condition), bool).copy())


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    result = default
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = xp.where(condition, choice, result)
    return result


def _piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """The last condition that holds wins, and a further function is for where none does."""
    x = as_array(x)
    conditions = list(condlist) if isinstance(condlist, list | tuple) else [condlist]
    values = [piece(x, *args, **kwargs) if callable(piece) else piece for piece in funclist]
    default = values.pop() if len(values) == len(conditions) + 1 else 0.0
    return _select(conditions[::-1], values[::-1], default) + np.zeros(x.shape)


def _polyval(p: Any, x: Any) -> Any:
    x = as_array(x)
    return reduce(lambda total, coefficient: total * x + coefficient, p, np.zeros(x.shape))


def _hypot(*sides: Any) -> Any:
    return root_of_squares(sum(side * side for side in sides))


def root_of_squares(squares: Any) -> Any:
    """The root of a sum of squares. Where that is 0, its slope is 0 and not undefined."""
    return xp.where(squares == 0, 0.0, xp.sqrt(squares))


def _math_log(x: Any, base: Any = None) -> Any:
    return xp.log(x) if base is None else xp.log(x) / xp.log(base)


# The ufuncs that are operations of the graph.
_OPERATIONS = {
    operation.meaning: elementwise(name)
    for name, operation in OPERATIONS.items()
    if isinstance(operation.meaning, np.ufunc)
}
_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.greater: elementwise("less", swap=True),
    np.greater_equal: elementwise("less_equal", swap=True),
    np.equal: partial(_traced_first, operator.eq),
    np.not_equal: partial(_traced_first, operator.ne),
    np.bitwise_and: partial(_traced_first, operator.and_),
    np.bitwise_or: partial(_traced_first, operator.or_),
    np.invert: operator.invert,
    np.logical_xor: lambda a, b: (a != 0) != (b != 0),
    np.bitwise_xor: _exclusive_or,
    np.positive: operator.pos,
    np.conjugate: operator.pos,
    np.real: lambda x: x,
    np.fabs: xp.abs,
    np.fmax: xp.maximum,
    np.fmin: xp.minimum,
    np.float_power: lambda a, b: (1.0 * a) ** b,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.cbrt: lambda x: xp.sign(x) * xp.abs(x) ** (1 / 3),
    np.exp2: lambda x: 2.0**x,
    np.expm1: _expm1,
    np.log2: lambda x: xp.log(x) / math.log(2),
    np.log1p: _log1p,
    np.logaddexp: _logaddexp,
    np.asinh: _asinh,
    np.acosh: lambda x: xp.log(x + xp.sqrt((x - 1) * (x + 1))),
    np.atanh: lambda x: (_log1p(x) - _log1p(-x)) / 2,
    np.hypot: _hypot,
    np.sinc: _sinc,
    **dict.fromkeys([np.deg2rad, np.radians], lambda x: x * (math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda x: x * (180 / math.pi)),
    np.ceil: _ceil,
    np.trunc: _trunc,
    np.fix: _trunc,
    np.rint: _rint,
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.divmod: lambda a, b: (_floor_divide(a, b), _remainder(a, b)),
    np.fmod: lambda a, b: a - b * _trunc(a / b),
    np.heaviside: _heaviside,
    np.copysign: _copysign,
    np.signbit: lambda x: x < 0,
    np.isfinite: partial(_always, True),
    np.isnan: partial(_always, False),
    np.isinf: partial(_always, False),
    special.erfc: lambda x: 1 - _erf(x),
    special.ndtr: lambda x: (1 + _erf(x / math.sqrt(2))) / 2,
    special.logit: lambda x: xp.log(x / (1 - x)),
    special.log_expit: lambda x: -_softplus(-x),
    special.softplus: _softplus,
    special.expm1: _expm1,
    special.log1p: _log1p,
    special.exprel: lambda x: xp.where(x == 0, 1.0, _expm1(x) / x),
    special.xlogy: lambda x, y: xp.where(x == 0, 0.0, x * xp.log(y)),
}


_UFUNCS = _OPERATIONS | {ufunc: partial(_on_arrays, rule) for ufunc, rule in _COMPOSED.items()}
# These mean the same in `math` as in NumPy.
_IN_MATH = [
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh"),
    *("acosh", "atanh", "exp", "exp2", "expm1", "log2", "log10", "log1p", "sqrt", "cbrt", "pow"),
    *("fabs", "fmod", "copysign", "degrees", "radians", "isfinite", "isnan", "isinf"),
]

RULES: dict[Any, Callable[..., Any]] = {
    **_UFUNCS,
    **{getattr(math, name): _UFUNCS[getattr(np, name)] for name in _IN_MATH},
    math.log: _math_log,
    math.hypot: _hypot,
    math.dist: lambda p, q: _hypot(*(a - b for a, b in zip(p, q, strict=True))),
    math.erf: _erf,
    math.erfc: _UFUNCS[special.erfc],
    math.floor: lambda x: _whole(_floor(x)),
    math.ceil: lambda x: _whole(_ceil(x)),
    math.trunc: lambda x: _whole(_trunc(x)),
    math.remainder: lambda a, b: a - b * _rint(a / b),
    math.isclose: _math_isclose,
    math.fsum: sum,
    np.round: _round,
    np.around: _round,
    np.clip: _clip,
    np.isclose: _isclose,
    np.allclose: lambda *args, **kwargs: np.all(_isclose(*args, **kwargs)),
    np.where: _where,
    np.nonzero: _where,
    np.select: _select,
    np.piecewise: _piecewise,
    np.polyval: _polyval,
    np.polynomial.polynomial.polyval: lambda x, c: _polyval(c[::-1], x),
}
