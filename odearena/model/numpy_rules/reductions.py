"""The rules for sums, products, extremes and differences along an axis."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import integrate, special

from odearena.model import xp
from odearena.model.masked import NoRuleError
from odearena.model.numpy_rules.shapes import as_array

Axes = int | tuple[int, ...] | None
Combine = Callable[[Any, Any], Any]


def _reduced(along_last: Callable[[Any], Any], a: Any, axis: Axes, keepdims: bool) -> Any:
    """Makes the axes into one, which comes last, and reduces that."""
    a = as_array(a)
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    others = [k for k in range(a.ndim) if k not in axes]
    shape = [a.shape[k] for k in others]
    result = along_last(xp.rearranged(a, lambda x: x.transpose(*others, *axes).reshape(*shape, -1)))
    return np.expand_dims(result, axes) if keepdims else result


def _in_pairs(combine: Combine, terms: Any) -> Any:
    """Combines the halves of the last axis until one entry is left, in few array operations."""
    while terms.shape[-1] > 2:
        half = terms.shape[-1] // 2
        pairs = combine(terms[..., :half], terms[..., half : 2 * half])
        terms = xp.concatenate([pairs, terms[..., 2 * half :]], -1)
    first = terms[..., 0][()]
    return combine(first, terms[..., 1][()]) if terms.shape[-1] == 2 else first.copy()


def _sum(a: Any, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
    if not keepdims and not isinstance(axis, tuple):
        return xp.sum(a, axis)
    return _reduced(partial(xp.sum, axis=-1), a, axis, keepdims)


def _mean(a: Any, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
    total = _sum(a, axis, dtype, keepdims)
    return total / (as_array(a).size // total.size)


def _average(a: Any, axis: int | None = None, weights: Any = None) -> Any:
    if weights is None:
        return _mean(a, axis)
    a = as_array(a)
    weights = as_array(weights)
    if weights.shape == a.shape:
        return _sum(a * weights, axis) / _sum(weights, axis)
    return np.moveaxis(a, axis or 0, -1) @ weights / weights.sum()


def _var(a: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    deviations = as_array(a) - _mean(a, axis, keepdims=True)
    total = _sum(deviations * deviations, axis, keepdims=keepdims)
    return total / (deviations.size // total.size - ddof)


def _prod(a: Any, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
    return _reduced(partial(_in_pairs, operator.mul), 1 * as_array(a), axis, keepdims)


def _extreme(
    combine: Combine, a: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None
) -> Any:
    result = _reduced(partial(_in_pairs, combine), a, axis, keepdims)
    return result if initial is None else combine(result, initial)


def _count_nonzero(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return _sum(xp.converted(as_array(a), bool), axis, keepdims=keepdims)


def _any(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return _count_nonzero(a, axis, keepdims=keepdims) != 0


def _all(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return ~_any(~xp.converted(as_array(a), bool), axis, keepdims=keepdims)


def _argmax(a: Any, axis: int | None = None) -> Any:
    """It counts the entries before the first that equals the maximum."""

    def along_last(terms: Any) -> Any:
        best_so_far = _accumulated(xp.maximum, terms, -1)
        return xp.sum(best_so_far < best_so_far[..., -1:], -1)

    return _reduced(along_last, a, axis, keepdims=False)


def _accumulated(combine: Combine, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """Each round combines entries twice as far apart as the last, so n need log n rounds."""
    a = 1 * as_array(a)
    terms = a.ravel() if axis is None else np.moveaxis(a, axis, -1)
    distance = 1
    while distance < terms.shape[-1]:
        combined = combine(terms[..., :-distance], terms[..., distance:])
        terms = xp.concatenate([terms[..., :distance], combined], -1)
        distance *= 2
    return terms if axis is None else np.moveaxis(terms, -1, axis)


def _sort(a: Any, axis: int = -1) -> Any:
    """Neighbours are put in order n times over, which takes only minima and maxima."""
    terms = np.moveaxis(as_array(a), axis, -1).copy()
    count = terms.shape[-1]
    for turn in range(count):
        left = np.arange(turn % 2, count - 1, 2)
        if len(left):
            pair = (terms[..., left], terms[..., left + 1])
            terms[..., left] = xp.minimum(*pair)
            terms[..., left + 1] = xp.maximum(*pair)
    return np.moveaxis(terms, -1, axis)


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    terms = np.moveaxis(as_array(a), axis, -1)

    def end(value: Any) -> Any:
        value = as_array(value)
        if value.shape:
            return np.moveaxis(value, axis, -1)
        return np.broadcast_to(value, (*terms.shape[:-1], 1))

    if prepend is not None:
        terms = xp.concatenate([end(prepend), terms], -1)
    if append is not None:
        terms = xp.concatenate([terms, end(append)], -1)
    for _ in range(n):
        terms = terms[..., 1:] - terms[..., :-1]
    return np.moveaxis(terms, -1, axis)


def _gradient(f: Any, *spacings: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    f = as_array(f)
    axes = tuple(range(f.ndim)) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if len(spacings) < 2:
        spacings = (spacings or (1.0,)) * len(axes)
    slopes = []
    for along, spacing in zip(axes, spacings, strict=True):
        terms = np.moveaxis(f, along, -1)
        slopes.append(np.moveaxis(_slopes(terms, as_array(spacing), edge_order), -1, along))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(terms: Any, spacing: Any, edge_order: int) -> Any:
    """The slopes along the last axis, from the parabola through each entry and its neighbours."""
    count = terms.shape[-1]
    steps = np.diff(spacing) if spacing.shape else spacing * np.ones(count - 1)
    chords = _diff(terms) / steps
    first = chords[..., :1]
    last = chords[..., -1:]
    if count == 2:
        return xp.concatenate([first, last], -1)
    bends = _diff(chords) / (steps[1:] + steps[:-1])
    if edge_order == 2:
        first = first - steps[0] * bends[..., :1]
        last = last + steps[-1] * bends[..., -1:]
    return xp.concatenate([first, chords[..., :-1] + steps[:-1] * bends, last], -1)


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    terms = np.moveaxis(as_array(y), axis, -1)
    steps = dx
    if x is not None:
        x = as_array(x)
        steps = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    return xp.sum(steps * (terms[..., 1:] + terms[..., :-1]) / 2, -1)


def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    longer, shorter = sorted((as_array(a), as_array(v)), key=len, reverse=True)
    reach = len(shorter) - 1
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(longer, reach), len(shorter))
    if mode == "same":
        windows = windows[reach // 2 :][: len(longer)]
    elif mode == "valid":
        windows = windows[reach : len(longer)]
    elif mode != "full":
        raise NoRuleError("its mode should be full, same or valid")
    return windows @ shorter[::-1]


def _logsumexp(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return _reduced(partial(_in_pairs, np.logaddexp), a, axis, keepdims)


def _softmax(x: Any, axis: Axes = None) -> Any:
    return xp.exp(as_array(x) - _logsumexp(x, axis, keepdims=True))


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a = as_array(a)
    b = as_array(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


def _along_first(rule: Callable[..., Any], a: Any, axis: Axes = 0, **kwargs: Any) -> Any:
    """The methods of a ufunc take the first axis by default."""
    return rule(a, axis, **kwargs)


_max = partial(_extreme, xp.maximum)
_min = partial(_extreme, xp.minimum)
_cumsum = partial(_accumulated, operator.add)
_cumprod = partial(_accumulated, operator.mul)
_WITH_OUTER = (np.add, np.subtract, np.multiply, np.divide, np.power, np.minimum, np.maximum)

RULES: dict[Any, Callable[..., Any]] = {
    np.sum: _sum,
    np.mean: _mean,
    np.average: _average,
    np.var: _var,
    np.std: lambda *args, **kwargs: xp.sqrt(_var(*args, **kwargs)),
    np.prod: _prod,
    np.max: _max,
    np.amax: _max,
    np.min: _min,
    np.amin: _min,
    np.ptp: lambda a, axis=None: _max(a, axis) - _min(a, axis),
    np.argmax: _argmax,
    np.argmin: lambda a, axis=None: _argmax(-as_array(a), axis),
    np.count_nonzero: _count_nonzero,
    np.any: _any,
    np.all: _all,
    np.cumsum: _cumsum,
    np.cumprod: _cumprod,
    np.sort: _sort,
    np.diff: _diff,
    np.gradient: _gradient,
    np.trapezoid: _trapezoid,
    integrate.trapezoid: _trapezoid,
    np.convolve: _convolve,
    special.logsumexp: _logsumexp,
    special.softmax: _softmax,
    np.add.reduce: partial(_along_first, _sum),
    np.multiply.reduce: partial(_along_first, _prod),
    np.maximum.reduce: partial(_along_first, _max),
    np.minimum.reduce: partial(_along_first, _min),
    np.logical_or.reduce: partial(_along_first, _any),
    np.logical_and.reduce: partial(_along_first, _all),
    np.add.accumulate: partial(_along_first, _cumsum),
    np.multiply.accumulate: partial(_along_first, _cumprod),
    np.maximum.accumulate: partial(_along_first, partial(_accumulated, xp.maximum)),
    np.minimum.accumulate: partial(_along_first, partial(_accumulated, xp.minimum)),
    **{ufunc.outer: partial(_outer, ufunc) for ufunc in _WITH_OUTER},
}
