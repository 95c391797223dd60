"""What each of ATen's operations comes to, where an operand is traced.

Torch's own decompositions bring most others down to these. A rule raises NotImplementedError, with
the operation's name, for what the graph cannot hold. Of several results it may give the first few.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from odearena.model import xp
from odearena.model.arrays import Array
from odearena.model.xp import Traced
from odearena.readers.tracing import operations as ops
from odearena.readers.tracing.indexing import accumulated, looked_up, moved, settled
from odearena.readers.tracing.of_torch_memory import TensorValues, kind_of

Rule = Callable[..., Any]


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + ops.erf(math.sqrt(0.5) * x))


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    smooth = ops.softplus(beta * x) / beta
    return smooth if threshold >= 20 else xp.where(beta * x > threshold, x, smooth)


def _softplus_backward(seed: Any, x: Any, beta: float, threshold: float) -> Any:
    smooth = seed * ops.expit(beta * x)
    return smooth if threshold >= 20 else xp.where(beta * x > threshold, seed, smooth)


def _elu_backward(
    seed: Any, alpha: float, scale: float, input_scale: float, is_result: bool, x: Any
) -> Any:
    if is_result:
        below = input_scale * (xp.minimum(x, 0) + alpha * scale)
    else:
        below = input_scale * alpha * scale * xp.exp(input_scale * xp.minimum(x, 0))
    is_continuous = alpha * input_scale == 1
    return seed * (below if is_continuous else xp.where(x > 0, scale, below))


def _prelu(x: Any, slope: Any) -> Any:
    return ops.leaky_relu(x, slope.reshape(()) if math.prod(slope.shape) == 1 else slope)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = ops.matmul(weight, input) if len(input.shape) == 1 else ops.matmul(input, weight.T)
    return product if bias is None else product + bias


def _variance(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    squares = ops.reduced(ops.total, (x - ops.reduced(ops.mean, x, dim, True)) ** 2, dim, keepdim)
    count = math.prod(x.shape) // math.prod(squares.shape)
    return squares / (count - (1 if correction is None else correction))


def _norm(x: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if math.isinf(order):
        return ops.reduced(ops.largest if order > 0 else ops.smallest, abs(x), dim, keepdim)
    if order == 0:
        return ops.reduced(ops.total, 1.0 * (x != 0), dim, keepdim)
    powers = (x if order == 2 else abs(x)) ** order
    return ops.reduced(ops.total, powers, dim, keepdim) ** (1 / order)


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    """With the mean and the reciprocal of the deviation, which its gradient needs."""
    axes = range(-len(shape), 0)
    mean = ops.reduced(ops.mean, x, axes, len(shape) < len(x.shape))
    centred = x - mean
    deviation = xp.sqrt(ops.reduced(ops.mean, centred**2, axes, len(shape) < len(x.shape)) + eps)
    scaled = centred / deviation * (1 if weight is None else weight)
    return scaled + (0 if bias is None else bias), mean, 1 / deviation


def _softmax(x: Any, dim: int, _: bool) -> Any:
    powers = xp.exp(x - ops.reduced(ops.largest, x, [dim], True))
    return powers / ops.reduced(ops.total, powers, [dim], True)


def _reduction(how: Rule, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return ops.reduced(how, x, [dim] if isinstance(dim, int) else dim, keepdim)


def _extreme(how: Rule, place: Rule, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """Along an axis, torch gives its place too."""
    if dim is None:
        return _reduction(how, x)
    return _reduction(how, x, dim, keepdim), _reduction(place, x, dim, keepdim)


def _running(accumulate: Rule, x: Any, dim: int, dtype: Any = None) -> Any:
    return accumulate(x, dim) if x.shape else x


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / b
    return np.floor_divide(a, b) if rounding_mode == "floor" else np.trunc(a / b)


def _copy(x: Any, dtype: Any = None, **_: Any) -> Any:
    return x if dtype is None else ops.cast(x, kind_of(dtype))


def _logical(function: Rule) -> Rule:
    return lambda *operands: function(*(xp.converted(operand, bool) for operand in operands))


def _searchsorted(table: Any, x: Any, **options: Any) -> Any:
    if options.get("sorter") is not None:
        raise NotImplementedError("searchsorted with a sorter")
    return ops.searched(table, x, right=options.get("right") or options.get("side") == "right")


def _solve(matrix: Any, sides: Any, left: bool = True, check_errors: bool = False) -> Any:
    if not left:
        return np.swapaxes(_solve(np.swapaxes(matrix, -1, -2), np.swapaxes(sides, -1, -2)), -1, -2)
    if len(sides.shape) == 1 or sides.shape == matrix.shape[:-1]:  # torch takes it for vectors
        return np.linalg.solve(matrix, sides[..., None])[..., 0]
    return np.linalg.solve(matrix, sides)


def _cholesky(matrix: Any, upper: bool = False, check_errors: bool = False) -> Any:
    if upper:
        return np.swapaxes(ops.cholesky(np.swapaxes(matrix, -1, -2)), -1, -2)
    return ops.cholesky(matrix)


def _cholesky_solve(sides: Any, factor: Any, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    halfway = _solve_triangular(lower, sides, upper=False)
    return _solve_triangular(lower.mT, halfway, upper=True)


def _slogdet(matrix: Any) -> tuple[Any, Any]:
    determinant = np.linalg.det(matrix)
    return xp.sign(determinant), xp.log(abs(determinant))


def _solve_triangular(
    matrix: Any, sides: Any, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    return ops.solve_triangular(matrix, sides, lower=not upper, left=left, unit=unitriangular)


def _trilinear(a: Any, b: Any, c: Any, *axes: Any) -> Any:
    """Each factor gets new axes, and the product is summed over others."""
    product = math.prod(np.expand_dims(x, new) for x, new in zip((a, b, c), axes, strict=False))
    return ops.reduced(ops.total, product, axes[3])


def _sort(x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return -np.sort(-x, dim) if descending else np.sort(x, dim)


# These are functions in Python, which reach the dispatcher only in pieces.
PRODUCTS: dict[str, Rule] = {
    **dict.fromkeys(("matmul", "__matmul__"), ops.matmul),
    "__rmatmul__": lambda b, a: ops.matmul(a, b),
    "linear": _linear,
    "addmm": lambda c, a, b, beta=1, alpha=1: beta * c + alpha * ops.matmul(a, b),
}
# Torch would break these up into forms that are slower, or that have jumps.
WHOLE: dict[str, Rule] = {
    **dict.fromkeys(("mv", "dot"), ops.matmul),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "log_sigmoid_forward": lambda x: (-ops.softplus(-x), np.zeros(())),
    "log_sigmoid_backward": lambda seed, x, _: seed * ops.expit(-x),
    "mish": lambda x: x * xp.tanh(ops.softplus(x)),
    "gelu": _gelu,
    "elu": ops.elu,
    "elu_backward": _elu_backward,
    "celu": ops.celu,
    "leaky_relu": ops.leaky_relu,
    "_prelu_kernel": _prelu,
    "hardtanh": lambda x, low=-1.0, high=1.0: ops.clipped(x, low, high),
    "isnan": lambda x: np.zeros(x.shape, bool),
    "isinf": lambda x: np.zeros(x.shape, bool),
}
_RULES: dict[str, Rule] = {
    **ops.ELEMENTWISE,
    **WHOLE,
    **dict.fromkeys(("mm", "bmm"), ops.matmul),
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), _copy),
    **dict.fromkeys(
        ("addmm", "_sparse_addmm"),
        lambda c, a, b, beta=1, alpha=1: alpha * ops.matmul(a, b) + beta * c,
    ),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "div": _divide,
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "fmod": np.fmod,
    "trunc": np.trunc,
    "round": lambda x, decimals=0: np.rint(x * 10.0**decimals) / 10.0**decimals,
    "reciprocal": lambda x: 1 / x,
    "log2": np.log2,
    "hypot": np.hypot,
    "sigmoid": ops.expit,
    "relu": lambda x: xp.maximum(x, 0),
    "clamp": lambda x, min=None, max=None: ops.clipped(x, min, max),
    **dict.fromkeys(("maximum", "fmax"), ops.maximum),
    **dict.fromkeys(("minimum", "fmin"), ops.minimum),
    "where": ops.where,
    "sum": partial(_reduction, ops.total),
    "mean": partial(_reduction, ops.mean),
    "prod": partial(_reduction, ops.product),
    "amax": partial(_reduction, ops.largest),
    "amin": partial(_reduction, ops.smallest),
    "argmax": partial(_reduction, ops.place_of_largest),
    "argmin": partial(_reduction, ops.place_of_smallest),
    "max": partial(_extreme, ops.largest, ops.place_of_largest),
    "min": partial(_extreme, ops.smallest, ops.place_of_smallest),
    "any": partial(_reduction, ops.any_of),
    "all": partial(_reduction, ops.all_of),
    "cumsum": partial(_running, np.cumsum),
    "cumprod": partial(_running, np.cumprod),
    "var": _variance,
    "var_mean": lambda x, dim=None, correction=None, keepdim=False: (
        _variance(x, dim, correction, keepdim),
        ops.reduced(ops.mean, x, dim, keepdim),
    ),
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
    "_softmax": _softmax,
    "softshrink_backward": lambda seed, x, threshold: xp.where(abs(x) > threshold, seed, 0),
    "_trilinear": _trilinear,
    "sort": _sort,
    "searchsorted": _searchsorted,
    "bucketize": lambda x, table, **options: _searchsorted(table, x, **options),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": lambda matrix, check_errors=False: np.linalg.inv(matrix),
    "linalg_pinv": lambda matrix, *_, **__: ops.pseudo_inverse(matrix),
    "_linalg_slogdet": _slogdet,
    "cholesky_solve": _cholesky_solve,
    "_cdist_forward": lambda a, b, order, _: _norm(
        a[..., None, :] - b[..., None, :, :], order, [-1]
    ),
    "signbit": lambda x: x < 0,
    "_linalg_det": np.linalg.det,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
}
# These only move entries. Each has the position of its indices, if it takes any.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys(("repeat", "flip", "cat", "copy", "constant_pad_nd")),
    **dict.fromkeys(("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter")),
    **dict.fromkeys(("index", "index_put"), 1),
    **dict.fromkeys(("index_select", "gather", "scatter", "scatter_add"), 2),
}


def has_rule(name: str) -> bool:
    return name in _RULES or name in _MOVES


def applied(operation: Any, args: Any, kwargs: Any, values: TensorValues) -> list[Any]:
    """The values of the operation's results."""
    name = operation.overloadpacket.__name__
    plain_args, plain_kwargs = tree_map_only(torch.Tensor, values.read, (args, kwargs))
    if name in _RULES:
        result = _RULES[name](*plain_args, **plain_kwargs)
        return list(result) if isinstance(result, tuple) else [result]
    if name not in _MOVES:
        raise NotImplementedError(name)
    operands = list(plain_args)
    at = _MOVES[name]
    if at is not None:
        operands[at] = tree_map_only(Traced, _settled, operands[at])
        if any(isinstance(index, Traced) for index in tree_leaves(operands[at])):
            return [_by_varying_index(operation, operands)]
    return [_moved(operation, operands, kwargs, kind_of(tree_leaves(args)[0].dtype))]


def _settled(index: Traced) -> Any:
    constant = settled(index)
    return constant if isinstance(constant, Traced) else constant.astype(index.dtype)


def _by_torch(operation: Any, *operands: Any, **kwargs: Any) -> Any:
    """The operation's own result for NumPy's arrays."""
    tensors = tree_map_only((np.ndarray, np.generic), torch.tensor, operands)
    return operation(*tensors, **kwargs).numpy()


def _numbered(x: Any) -> Any:
    return np.arange(math.prod(x.shape)).reshape(x.shape)


def _moved(operation: Any, operands: list[Any], kwargs: Any, kind: type) -> Any:
    """For constant indices. `kind` is that of the first operand."""
    name = operation.overloadpacket.__name__
    aten = torch.ops.aten
    base = operands[0]
    if name == "index_put" and any(operands[3:]):
        targets = _by_torch(aten.index, _numbered(base), operands[1])
        return accumulated(base, targets, operands[2], "add")
    if name == "scatter_add":
        _, dim, index, updates = operands
        targets = _by_torch(aten.gather, _numbered(base), dim, index)
        return accumulated(base, targets, updates[tuple(map(slice, index.shape))], "add")
    if name == "scatter" and kwargs:
        raise NotImplementedError("scatter with a reduction")
    if name == "scatter" and not hasattr(operands[3], "shape"):
        return _moved(
            aten.scatter.src, [*operands[:3], np.full(operands[2].shape, operands[3])], {}, kind
        )
    if name == "constant_pad_nd" and any(operands[2:]):
        is_inside = _by_torch(operation, np.ones(base.shape), operands[1])
        return _moved(operation, operands[:2], {}, kind) + operands[2] * (1 - is_inside)
    if name == "copy":
        operands[1] = ops.cast(operands[1], kind)

    arrays = (Traced, np.ndarray, np.generic)
    of_data = [k for k in range(len(operands)) if k != _MOVES[name]]

    def how(numbers: list[Array]) -> list[Any]:
        remaining = iter(numbers)
        given = list(operands)
        for k in of_data:
            given[k] = tree_map_only(arrays, lambda _: next(remaining), given[k])
        return [_by_torch(operation, *given, **kwargs)]

    leaves = tree_leaves([operands[k] for k in of_data])
    return moved([leaf for leaf in leaves if isinstance(leaf, arrays)], how)[0]


def _by_varying_index(operation: Any, operands: list[Any]) -> Any:
    name = operation.overloadpacket.__name__
    table = operands[0]
    if name in ("index_select", "gather"):
        dim = operands[1]
        return looked_up(
            table,
            [operands[2]],
            [table.shape[dim]],
            lambda numbers, indices: _by_torch(operation, numbers, dim, indices[0]),
        )
    if name == "index_put" and len(operands[1]) == 1 and xp.is_mask(operands[1][0]):
        (mask,), value, *accumulates = operands[1:]
        if math.prod(value.shape) == 1 and not any(accumulates):
            mask = mask.reshape(*mask.shape, *(1,) * (len(table.shape) - len(mask.shape)))
            return xp.where(mask, value.reshape(()), table)
    if name != "index":
        raise NotImplementedError("an assignment at an index that varies")
    key = operands[1]
    axes = [axis for axis, index in enumerate(key) if index is not None]
    if any(xp.is_mask(key[axis]) for axis in axes):
        raise NotImplementedError("indexing by a mask that varies")

    def how(numbers: Array, indices: list[Any]) -> Any:
        chosen = dict(zip(axes, indices, strict=True))
        return _by_torch(operation, numbers, [chosen.get(axis) for axis in range(len(key))])

    lengths = [table.shape[axis] for axis in axes]
    from_the_start = [key[axis] + table.shape[axis] * (key[axis] < -0.5) for axis in axes]
    return looked_up(table, from_the_start, lengths, how)
