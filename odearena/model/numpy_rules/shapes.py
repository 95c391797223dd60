"""The rules for making, rearranging, joining and filling arrays.

Most of them show NumPy's own function the places of the entries, and see where it puts them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg

from odearena.model import xp
from odearena.model.masked import NoRuleError
from odearena.model.xp import Traced, as_operand, as_plain, graph_in, held, stand_in_of


def as_array(value: Any) -> Any:
    """A traced value, or else a NumPy array."""
    value = as_operand(value)
    return value if isinstance(value, Traced) else np.asarray(value)


def _asarray(value: Any, dtype: Any = None, order: Any = None, copy: bool | None = None) -> Any:
    array = as_array(value)
    array = array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
    is_in_order = order not in ("C", "F") or stand_in_of(array).flags[order]
    return array if is_in_order else array.copy(order)


def _array(
    value: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = None, ndmin: int = 0
) -> Any:
    array = _asarray(value, None if dtype is object else dtype, order, copy)
    missing = ndmin - array.ndim
    return array.reshape((1,) * missing + array.shape) if missing > 0 else array


def _like(function: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    model = as_operand(model)
    return held(model.graph, function(model.stand_in, *args, **kwargs))


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.broadcast_to(_asarray(fill_value, dtype), as_plain(shape)).copy()


def _full_like(model: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
    graph = graph_in([model, fill_value])
    assert graph is not None
    zeros = np.zeros_like(stand_in_of(as_operand(model)), dtype, shape=shape)
    filled = held(graph, zeros)
    filled[...] = fill_value
    return filled


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    shares = np.linspace(0, 1, num, endpoint)
    return np.multiply.outer(1 - shares, as_array(start)) + np.multiply.outer(
        shares, as_array(stop)
    )


def _of_stand_in(function: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    return function(stand_in_of(as_operand(value)), *args, **kwargs)


def _rearranged(function: Callable[..., Any], array: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = as_plain(args)
    kwargs = {name: as_plain(value) for name, value in kwargs.items()}
    return xp.rearranged(array, lambda entries: function(entries, *args, **kwargs))


def _split(function: Callable[..., Any], array: Any, *args: Any, **kwargs: Any) -> list[Any]:
    def part(k: int, entries: Any) -> Any:
        return function(entries, *args, **kwargs)[k]

    count = len(_of_stand_in(function, array, *args, **kwargs))
    return [xp.rearranged(array, partial(part, k)) for k in range(count)]


def _at_least(function: Callable[..., Any], *arrays: Any) -> Any:
    results = tuple(xp.rearranged(array, function) for array in arrays)
    return results[0] if len(results) == 1 else results


def _together(function: Callable[..., Any], *arrays: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Applies a NumPy function that returns each of several arrays in one common shape."""

    def part(k: int, parts: list[Any]) -> Any:
        return function(*parts, **kwargs)[k]

    return tuple(xp.joined(arrays, partial(part, k)) for k in range(len(arrays)))


def _joined(function: Callable[..., Any], arrays: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.pop("dtype", None)
    result = xp.joined(list(arrays), lambda parts: function(parts, *args, **kwargs))
    return _asarray(result, dtype)


def _with_zeros(function: Callable[..., Any], arrays: list[Any]) -> Any:
    """Applies a NumPy function that pads the arrays with zeros, by giving a zero the place 0."""
    return xp.joined([False, *arrays], lambda parts: function(*parts[1:]))


def _among_zeros(function: Callable[..., Any], array: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_zeros(lambda entries: function(entries, *args, **kwargs), [array])


def _block(arrays: Any) -> Any:
    leaves = []

    def numbered(nested: Any) -> Any:
        if isinstance(nested, list):
            return [numbered(inner) for inner in nested]
        leaves.append(nested)
        return len(leaves) - 1

    def filled(nested: Any, parts: list[Any]) -> Any:
        is_list = isinstance(nested, list)
        return [filled(inner, parts) for inner in nested] if is_list else parts[nested]

    layout = numbered(arrays)
    return xp.joined(leaves, lambda parts: np.block(filled(layout, parts)))


def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return xp.joined([arr, values], lambda parts: np.append(parts[0], parts[1], axis))


def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    values = _asarray(values, as_array(arr).dtype)
    return xp.joined(
        [arr, values], lambda parts: np.insert(parts[0], as_plain(obj), parts[1], axis)
    )


def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        return _rearranged(np.pad, array, pad_width, mode)
    if mode != "constant":
        raise NoRuleError("of its modes, constant, edge, wrap, reflect and symmetric are traced")
    values = _asarray(constant_values, as_array(array).dtype)
    return xp.joined(
        [array, values], lambda parts: np.pad(parts[0], pad_width, constant_values=parts[1])
    )


def _take(a: Any, indices: Any, axis: int | None = None, mode: Any = "raise") -> Any:
    """An index that varies picks by comparisons. Beyond the table, it picks the nearest end."""
    if xp.is_constant(indices):
        return _rearranged(np.take, a, indices, axis, mode=mode)
    if mode != "raise" or axis not in (None, 0):
        raise NoRuleError("an index that varies can pick only along the first axis")
    table = as_array(a).ravel() if axis is None else as_array(a)
    count = len(table)
    index = as_array(indices)
    index = xp.where(index < -0.5, index + count, index)
    is_past = np.arange(0.5, count - 1) < np.expand_dims(index, -1)
    return weighted(1.0 * is_past, table) if count > 1 else table[np.zeros(index.shape, int)]


def weighted(progress: Any, values: Any) -> Any:
    """A mean of n values. `progress` has the share of each of the n − 1 gaps that is passed."""
    weights = -np.diff(progress, prepend=1.0, append=0.0)
    return np.tensordot(weights, values, 1)


def _fill_diagonal(a: Any, val: Any) -> None:
    diagonal = np.arange(min(a.shape))
    a[(diagonal,) * a.ndim] = val


def _copyto(dst: Any, src: Any, where: Any = True) -> None:
    dst[...] = src if where is True else xp.where(where, src, dst)


def _add_at(sign: int, array: Any, indices: Any, values: Any) -> None:
    """Unlike `+=`, it adds once for each time that an index is repeated."""
    places = np.arange(array.size).reshape(array.shape)[as_plain(indices)]
    terms = np.broadcast_to(as_array(values), np.shape(places)).ravel()
    array += sign * _bincount(np.ravel(places), terms, array.size).reshape(array.shape)


def _bincount(x: Any, weights: Any, minlength: int = 0) -> Any:
    """A table lists the weights of each bin, and points at a zero where its row is not full."""
    bins = np.asarray(as_plain(x))
    counts = np.bincount(bins, minlength=minlength)
    order = np.argsort(bins, kind="stable")
    row_starts = counts.cumsum() - counts
    table = np.full((len(counts), counts.max()), len(bins))
    table[bins[order], np.arange(len(bins)) - row_starts[bins[order]]] = order
    return np.append(as_array(weights), 0.0)[table].sum(-1)


_REARRANGING: list[Callable[..., Any]] = [
    *(np.reshape, np.ravel, np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis),
    *(np.squeeze, np.expand_dims, np.broadcast_to, np.flip, np.fliplr, np.flipud, np.rot90),
    *(np.roll, np.tile, np.repeat, np.delete, np.diagonal, np.take_along_axis),
    np.lib.stride_tricks.sliding_window_view,
]
_SPLITTING: list[Callable[..., Any]] = [np.split, np.array_split, np.hsplit, np.vsplit]
_JOINING: list[Callable[..., Any]] = [
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack)
]
_ASKING: list[Callable[..., Any]] = [
    *(np.shape, np.ndim, np.size, np.isscalar, np.iscomplexobj, np.isrealobj)
]
_AMONG_ZEROS: list[Callable[..., Any]] = [np.diag, np.diagflat, np.triu, np.tril]

RULES: dict[Any, Callable[..., Any]] = {
    **{function: partial(_rearranged, function) for function in _REARRANGING},
    **{function: partial(_split, function) for function in _SPLITTING},
    **{function: partial(_joined, function) for function in _JOINING},
    **{function: partial(_of_stand_in, function) for function in _ASKING},
    **{function: partial(_among_zeros, function) for function in _AMONG_ZEROS},
    np.atleast_1d: partial(_at_least, np.atleast_1d),
    np.atleast_2d: partial(_at_least, np.atleast_2d),
    np.meshgrid: partial(_together, np.meshgrid),
    np.broadcast_arrays: partial(_together, np.broadcast_arrays),
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.ascontiguousarray: partial(_asarray, order="C"),
    np.copy: _array,
    np.astype: _array,
    np.fromiter: lambda entries, dtype, count=-1: _array(list(entries), dtype),
    np.zeros_like: partial(_like, np.zeros_like),
    np.empty_like: partial(_like, np.zeros_like),
    np.ones_like: partial(_like, np.ones_like),
    np.full: _full,
    np.full_like: _full_like,
    np.linspace: _linspace,
    np.block: _block,
    linalg.block_diag: lambda *arrays: _with_zeros(linalg.block_diag, list(arrays)),
    np.append: _append,
    np.insert: _insert,
    np.pad: _pad,
    np.take: _take,
    np.fill_diagonal: _fill_diagonal,
    np.copyto: _copyto,
    np.add.at: partial(_add_at, 1),
    np.subtract.at: partial(_add_at, -1),
    np.bincount: _bincount,
}
