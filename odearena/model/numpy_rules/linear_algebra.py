"""The rules for products of arrays, norms, determinants and linear solves.

No solve chooses a pivot, since that would be a switch. So a result is smooth wherever its matrix is
regular, whichever of its entries are zero.
"""

import math
import string
from collections.abc import Callable
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import linalg

from odearena.model import xp
from odearena.model.masked import NoRuleError
from odearena.model.numpy_rules.elementwise import root_of_squares
from odearena.model.numpy_rules.shapes import as_array

_BY_COFACTORS = 3  # the most rows of a matrix that is solved by Cramer's rule
_LARGEST_DETERMINANT = 12  # rows; it takes 2ⁿ minors


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a = as_array(a)
    b = as_array(b)
    if isinstance(axes, int):
        axes = (range(-axes, 0), range(axes))
    inner_a = normalize_axis_tuple(axes[0], a.ndim)
    inner_b = normalize_axis_tuple(axes[1], b.ndim)
    inner_shape = [a.shape[k] for k in inner_a]
    if inner_shape != [b.shape[k] for k in inner_b]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit")
    outer_a = [k for k in range(a.ndim) if k not in inner_a]
    outer_b = [k for k in range(b.ndim) if k not in inner_b]
    inner = math.prod(inner_shape)
    left = a.transpose(*outer_a, *inner_a).reshape((-1, inner) if outer_a else inner)
    right = b.transpose(*inner_b, *outer_b).reshape((inner, -1) if outer_b else inner)
    shape = [a.shape[k] for k in outer_a] + [b.shape[k] for k in outer_b]
    return xp.matmul(left, right).reshape(shape)


def _dot(a: Any, b: Any) -> Any:
    a = as_array(a)
    b = as_array(b)
    if not a.ndim or not b.ndim:
        return a * b
    return _tensordot(a, b, (-1, max(b.ndim - 2, 0)))


def _inner(a: Any, b: Any) -> Any:
    a = as_array(a)
    b = as_array(b)
    return _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


def _kron(a: Any, b: Any) -> Any:
    product = np.multiply.outer(as_array(a), as_array(b))
    axes = max(as_array(a).ndim, as_array(b).ndim)
    left, right = ((1,) * (axes - x.ndim) + x.shape for x in map(as_array, (a, b)))
    interleaved = np.arange(2 * axes).reshape(2, axes).T.ravel()
    return product.reshape(left + right).transpose(interleaved).reshape(np.multiply(left, right))


def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    """The operands are contracted from the left, and each index is summed as early as it can be."""
    if not isinstance(subscripts, str):
        raise NoRuleError("give its subscripts as a string")
    arrays = [as_array(operand) for operand in operands]
    inputs, output = _subscripts(subscripts, arrays)
    terms = [_without_repeats(*term) for term in zip(arrays, inputs, strict=True)]
    result, indices = terms[0]
    for k, (array, array_indices) in enumerate(terms[1:], 2):
        needed = output + "".join(inputs[k:])
        result, indices = _contracted(result, indices, array, array_indices, needed)
    result, indices = _summed(result, indices, output)
    return _aligned(result, indices, output)


def _subscripts(subscripts: str, arrays: list[Any]) -> tuple[list[str], str]:
    """The indices of each operand and of the result, with letters in place of an ellipsis."""
    written, arrow, output = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    inputs = []
    most = 0
    for indices, array in zip(written.split(","), arrays, strict=True):
        count = array.ndim - len(indices.replace("...", ""))
        if count < 0 or (count and "..." not in indices):
            raise ValueError(f"the subscripts {indices!r} do not fit the shape {array.shape}")
        inputs.append(indices.replace("...", spare[:count][::-1]))
        most = max(most, count)
    if not arrow:
        single = [letter for letter in written if letter.isalpha() and written.count(letter) == 1]
        output = "..." + "".join(sorted(single))
    return inputs, output.replace("...", spare[:most][::-1])


def _without_repeats(array: Any, indices: str) -> tuple[Any, str]:
    """An index that an operand has twice picks its diagonal."""
    distinct = "".join(dict.fromkeys(indices))
    if distinct == indices:
        return array, indices
    return xp.rearranged(array, lambda x: np.einsum(f"{indices}->{distinct}", x)), distinct


def _summed(array: Any, indices: str, needed: str) -> tuple[Any, str]:
    axes = tuple(k for k, index in enumerate(indices) if index not in needed)
    kept = "".join(index for index in indices if index in needed)
    return (np.sum(array, axes) if axes else array), kept


def _aligned(array: Any, indices: str, wanted: str) -> Any:
    """The array with an axis for each wanted index, which has the length 1 if it lacks that."""
    order = [indices.index(index) for index in wanted if index in indices]
    missing = [k for k, index in enumerate(wanted) if index not in indices]
    return xp.rearranged(array, lambda x: np.expand_dims(np.transpose(x, order), missing)[()])


def _contracted(a: Any, of_a: str, b: Any, of_b: str, needed: str) -> tuple[Any, str]:
    a, of_a = _summed(a, of_a, needed + of_b)
    b, of_b = _summed(b, of_b, needed + of_a)
    shared = [index for index in of_a if index in of_b]
    axes_a = [of_a.index(index) for index in shared]
    axes_b = [of_b.index(index) for index in shared]
    do_fit = [a.shape[k] for k in axes_a] == [b.shape[k] for k in axes_b]
    if shared and do_fit and set(needed).isdisjoint(shared):
        kept = "".join(index for index in of_a + of_b if index not in shared)
        return _tensordot(a, b, (axes_a, axes_b)), kept
    indices = "".join(dict.fromkeys(of_a + of_b))
    return _summed(_aligned(a, of_a, indices) * _aligned(b, of_b, indices), indices, needed)


def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    a = np.moveaxis(as_array(a), axisa if axis is None else axis, 0)
    b = np.moveaxis(as_array(b), axisb if axis is None else axis, 0)
    if not {len(a), len(b)} <= {2, 3}:
        raise ValueError("a cross product takes vectors of 2 or 3 entries")
    upward = a[0] * b[1] - a[1] * b[0]
    if len(a) == len(b) == 2:
        return upward
    height_a = a[2] if len(a) == 3 else 0.0
    height_b = b[2] if len(b) == 3 else 0.0
    parts = [a[1] * height_b - height_a * b[1], height_a * b[0] - a[0] * height_b, upward]
    return xp.stack(parts, axisc if axis is None else axis)


def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.diagonal(as_array(a), offset, axis1, axis2).sum(-1)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord in (None, "fro") or (ord == 2 and len(axes) == 1):
        return root_of_squares(np.sum(x * x, axes, keepdims=keepdims))
    sizes = xp.abs(x)
    if len(axes) == 2:
        if ord not in (1, math.inf):
            raise NoRuleError("of a matrix's norms, 'fro', 1 and inf are traced")
        sums = np.sum(sizes, axes[0] if ord == 1 else axes[1], keepdims=True)
        return np.max(sums, axes, keepdims=keepdims)
    if abs(ord) == math.inf:
        extreme = np.max if ord > 0 else np.min
        return extreme(sizes, axes, keepdims=keepdims)
    if ord == 0:
        return 1.0 * np.count_nonzero(x, axes, keepdims=keepdims)
    return np.sum(sizes**ord, axes, keepdims=keepdims) ** (1 / ord)


def _square(a: Any) -> Any:
    a = as_array(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"the matrix should be square, and has the shape {a.shape}")
    return a


def _det(a: Any) -> Any:
    """Expands along each row in turn. The minors of the rows so far are shared."""
    a = _square(a)
    size = a.shape[-1]
    if size > _LARGEST_DETERMINANT:
        raise NoRuleError(f"a determinant can have at most {_LARGEST_DETERMINANT} rows")
    minors = a[..., 0, :]
    places: dict[tuple[int, ...], int] = {(column,): column for column in range(size)}
    for row in range(1, size):
        subsets = list(combinations(range(size), row + 1))
        without = [[places[kept[:k] + kept[k + 1 :]] for k in range(row + 1)] for kept in subsets]
        signs = (-1.0) ** (row + np.arange(row + 1))
        terms = a[..., row, np.array(subsets)] * minors[..., np.array(without)]
        minors = xp.sum(signs * terms, -1)
        places = {subset: place for place, subset in enumerate(subsets)}
    return minors[..., 0][()]


def _solve(a: Any, b: Any) -> Any:
    a = _square(a)
    b = as_array(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0].copy()
    if b.ndim == 0 or b.shape[-2] != a.shape[-1]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit")
    if xp.is_constant(a):
        return np.linalg.inv(xp.as_plain(a)) @ b
    return _by_cofactors(a, b) if a.shape[-1] <= _BY_COFACTORS else _by_projections(a, b)


def _scipy_solve(a: Any, b: Any, *, assume_a: str | None = None, check_finite: bool = True) -> Any:
    if assume_a in ("sym", "symmetric", "her", "hermitian", "pos", "positive definite"):
        a = np.triu(as_array(a)) + np.triu(as_array(a), 1).mT  # since it reads only one triangle
    elif assume_a not in (None, "gen", "general"):
        raise NoRuleError("leave out its assume_a")
    return _solve(a, b)


def _by_cofactors(a: Any, b: Any) -> Any:
    """Cramer's rule, entry by entry, so that the matrix's zeros cost nothing."""
    size = a.shape[-1]
    rows = list(range(size))

    def minor(kept_rows: list[int], columns: list[int]) -> Any:
        if not kept_rows:
            return 1.0
        total = 0.0
        for k, column in enumerate(columns):
            rest = minor(kept_rows[1:], columns[:k] + columns[k + 1 :])
            term = a[..., kept_rows[0], column][()] * rest
            total = total - term if k % 2 else total + term
        return total

    def entry(row: int, column: int) -> Any:
        total = 0.0
        for k in rows:
            rest = minor(rows[:k] + rows[k + 1 :], rows[:row] + rows[row + 1 :])
            term = rest * b[..., k, column][()]
            total = total - term if (row + k) % 2 else total + term
        return total / determinant

    determinant = minor(rows, rows)
    columns = range(b.shape[-1])
    return xp.stack([xp.stack([entry(row, k) for k in columns], -1) for row in rows], -2)


def _by_projections(a: Any, b: Any) -> Any:
    """Modified Gram-Schmidt on the columns of [A B], and then back substitution.

    It divides only by the squared lengths of the orthogonal columns, which are positive for a
    regular A. The rows are scaled alike first, since it is not indifferent to their units.
    """
    size = a.shape[-1]
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    blocks = [np.broadcast_to(x, (*leading, *x.shape[-2:])) for x in (a, b)]
    rest = xp.concatenate(blocks, -1) / xp.sqrt(np.sum(a * a, -1, keepdims=True))
    triangle = []  # the rows of R, right of its diagonal of ones
    for _ in range(size):
        column = rest[..., :1]
        products = column.mT @ rest
        triangle.append(products[..., 1:] / products[..., :1])
        rest = rest[..., 1:] - column @ triangle[-1]
    solution = triangle.pop()
    for row in reversed(triangle):
        known = solution.shape[-2]
        solution = xp.concatenate([row[..., known:] - row[..., :known] @ solution, solution], -2)
    return solution


def _inv(a: Any) -> Any:
    a = _square(a)
    return _solve(a, np.eye(a.shape[-1]))


def _matrix_power(a: Any, n: int) -> Any:
    a = _square(a) if n >= 0 else _inv(a)
    identity = np.broadcast_to(np.eye(a.shape[-1]), a.shape)
    return reduce(xp.matmul, [a] * abs(n)).copy() if n else identity.copy()


def sparse_product(matrix: Any, x: Any) -> Any:
    """The product of a constant sparse matrix of SciPy's and a traced vector or matrix.

    Each row is filled up with zeros to the length of the longest, so the work stays sparse.
    """
    x = as_array(x)
    if x.ndim not in (1, 2) or matrix.shape[1] != len(x):
        raise ValueError(f"the shapes {matrix.shape} and {x.shape} do not fit")
    rows = matrix.tocsr()
    lengths = np.diff(rows.indptr)
    is_stored = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    columns = np.full(is_stored.shape, len(x))  # at which a zero is added
    columns[is_stored] = rows.indices
    values = np.zeros(is_stored.shape)
    values[is_stored] = rows.data
    padded = xp.concatenate([x, np.zeros((1, *x.shape[1:]))])
    return xp.sum(values * padded.T[..., columns], -1).T


RULES: dict[Any, Callable[..., Any]] = {
    np.matmul: xp.matmul,
    np.dot: _dot,
    np.inner: _inner,
    np.vdot: lambda a, b: as_array(a).ravel() @ as_array(b).ravel(),
    np.vecdot: lambda a, b, axis=-1: np.sum(as_array(a) * as_array(b), axis),
    np.outer: lambda a, b: as_array(a).reshape(-1, 1) * as_array(b).ravel(),
    np.tensordot: _tensordot,
    np.kron: _kron,
    np.einsum: _einsum,
    np.cross: _cross,
    np.linalg.cross: _cross,
    np.trace: _trace,
    np.linalg.multi_dot: lambda arrays: reduce(_dot, arrays),
    np.linalg.matrix_power: _matrix_power,
    np.linalg.norm: _norm,
    np.linalg.det: _det,
    np.linalg.solve: _solve,
    np.linalg.inv: _inv,
    linalg.norm: _norm,
    linalg.det: _det,
    linalg.solve: _scipy_solve,
    linalg.inv: _inv,
}
