"""The rule for functions that are linear in one argument, such as a filter or a factorised solve.

With its other arguments constant, such a function is a matrix. Its columns are read off by calling
the library on each unit vector, so every mode and option means just what the library makes of it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from odearena.model import xp
from odearena.model.masked import NoRuleError
from odearena.model.numpy_rules.linear_algebra import sparse_product
from odearena.model.numpy_rules.shapes import as_array

_FILTERS = ("laplace", "convolve1d", "correlate1d", "gaussian_filter", "gaussian_filter1d")
_SOLVES = ("lu_solve", "cho_solve", "solve_triangular", "spsolve")
# For each function by its package and name, the positions of the arguments that it is linear in.
LINEAR_IN: dict[str, tuple[int, ...]] = {
    **{f"scipy.{name}": (0,) for name in _FILTERS},
    **{f"scipy.{name}": (1,) for name in _SOLVES},
    **{f"scipy.{name}": (0, 1) for name in ("convolve", "correlate", "convolve2d", "correlate2d")},
    **{f"scipy.{name}": (0,) for name in ("simpson", "cumulative_trapezoid")},
    "scipy.solve_banded": (2,),
    "scipy.diff": (0,),  # the spectral derivative of scipy.fftpack
    "numpy.correlate": (0, 1),
}


def linear_map(
    function: Callable[..., Any], positions: tuple[int, ...], *args: Any, **kwargs: Any
) -> Any:
    """The function's result, where one argument at one of those positions is traced."""
    varying = [k for k, arg in enumerate(args) if not xp.is_constant(arg)]
    if len(varying) != 1 or varying[0] not in positions:
        raise NoRuleError("only the array that it acts on can vary")
    (position,) = varying
    x = as_array(args[position])
    before = xp.as_plain(args[:position])
    after = xp.as_plain(args[position + 1 :])
    keywords = {name: xp.as_plain(value) for name, value in kwargs.items()}

    def applied(entries: np.ndarray) -> Any:
        return np.asarray(function(*before, entries.reshape(x.shape), *after, **keywords))

    offset = applied(np.zeros(x.size))  # which a constant beyond the edges can make
    if offset.dtype.kind != "f":
        raise NoRuleError("its result should be real")
    rows = []
    values = []
    for k in range(x.size):
        column = (applied(np.eye(1, x.size, k)) - offset).ravel()
        rows.append(np.flatnonzero(column))
        values.append(column[rows[-1]])
    starts = np.cumsum([0, *map(len, rows)])
    stored = (np.concatenate(values), np.concatenate(rows), starts)
    matrix = sparse.csc_array(stored, shape=(offset.size, x.size))
    is_dense = 4 * matrix.nnz > offset.size * x.size
    product = matrix.toarray() @ x.ravel() if is_dense else sparse_product(matrix, x.ravel())
    result = product.reshape(offset.shape)[()]
    return result + offset if offset.any() else result
