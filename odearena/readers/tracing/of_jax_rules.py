"""What each of JAX's primitives comes to, where an operand is traced.

A rule raises NotImplementedError, with the operation's name, for what the graph cannot hold.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from odearena.model import xp
from odearena.model.arrays import Array
from odearena.model.xp import Traced
from odearena.readers.tracing import operations as ops
from odearena.readers.tracing.indexing import accumulated, for_each_index, looked_up, moved, settled

Rule = Callable[..., Any]


def kind_of(dtype: Any) -> type:
    """Whether that type holds truth values, whole numbers or real ones."""
    return {"b": bool, "i": int, "u": int}.get(np.dtype(dtype).kind, float)


def by_jax(equation: Any, operands: Sequence[Any], **params: Any) -> list[Any]:
    """The primitive's own results for constants. `params` take the place of the equation's."""
    results = equation.primitive.bind(*operands, **(equation.params | params))
    return [*map(np.asarray, results if equation.primitive.multiple_results else [results])]


def selected(index: Any, *options: Any) -> Any:
    """The option that a mask or a whole number chooses."""
    if len(options) == 2:
        return ops.where(xp.converted(index, bool), options[1], options[0])
    result = options[0]
    for k, option in enumerate(options[1:]):
        result = ops.where(index > k + 0.5, option, result)
    return result


def _dot(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    """As a product of matrices or vectors, with one leading axis for any batch."""
    sides: list[Any] = []
    free_lengths: list[int] = []
    for x, inner, batch in zip((a, b), *dimension_numbers, strict=True):
        shape = np.shape(x)
        free = [axis for axis in range(len(shape)) if axis not in (*inner, *batch)]
        groups = (batch, inner, free) if sides else (batch, free, inner)
        kept = [group for group in groups if group or batch or group is inner]
        sizes = [math.prod(shape[axis] for axis in group) for group in kept]
        order = [axis for group in groups for axis in group]
        sides.append(ops.transposed(x, order).reshape(sizes))
        free_lengths += [shape[axis] for axis in free]
    return ops.matmul(*sides).reshape([*(shape[axis] for axis in batch), *free_lengths])


def _plainly(function: Rule) -> Rule:
    return lambda *operands, **_: function(*operands)


def _reduction(how: Rule, x: Any, *, axes: Any, **_: Any) -> Any:
    return ops.reduced(how, x, axes) if axes else x


def _divide(a: Any, b: Any) -> Any:
    return np.trunc(a / b) if kind_of(a.dtype) is int else a / b


def _round(x: Any, *, rounding_method: Any) -> Any:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return np.rint(x)
    return np.trunc(x + 0.5 * xp.sign(x))


def _running(accumulate: Rule, x: Any, *, axis: int, reverse: bool) -> Any:
    return np.flip(accumulate(np.flip(x, axis), axis), axis) if reverse else accumulate(x, axis)


def _triangular_solve(a: Any, b: Any, **params: Any) -> Any:
    is_transposed = params["transpose_a"]
    return ops.solve_triangular(
        np.swapaxes(a, -1, -2) if is_transposed else a,
        b,
        lower=params["lower"] != is_transposed,
        left=params["left_side"],
        unit=params["unit_diagonal"],
    )


def _sort(*operands: Any, dimension: int, **_: Any) -> Any:
    if len(operands) > 1:
        raise NotImplementedError("sort")
    return np.sort(operands[0], dimension)


_OF_OPERANDS: dict[str, Rule] = {
    **ops.ELEMENTWISE,
    **dict.fromkeys(("copy", "name", "stop_gradient", "real", "conj"), lambda x: x),
    **dict.fromkeys(("add", "add_any"), operator.add),
    "sub": operator.sub,
    "div": _divide,
    "rem": np.fmod,
    "cbrt": np.cbrt,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "max": ops.maximum,
    "min": ops.minimum,
    "logistic": ops.expit,
    "clamp": lambda low, x, high: ops.clipped(x, low, high),
    "select_n": selected,
    "is_finite": lambda x: np.ones(x.shape, bool),
    "lt_to": operator.lt,
    "le_to": operator.le,
    "eq_to": operator.eq,
    "cholesky": ops.cholesky,
    # These are Equinox's.
    "unvmap_any": lambda x: ops.reduced(ops.any_of, x),
    "unvmap_all": lambda x: ops.reduced(ops.all_of, x),
    "unvmap_max": lambda x: ops.reduced(ops.largest, x),
    "select_if_vmap": lambda condition, x, y: x,
}
_RULES: dict[str, Rule] = {
    **{name: _plainly(function) for name, function in _OF_OPERANDS.items()},
    "integer_pow": lambda x, *, y: x**y,
    "convert_element_type": lambda x, *, new_dtype, **_: ops.cast(x, kind_of(new_dtype)),
    "round": _round,
    "dot_general": _dot,
    "triangular_solve": _triangular_solve,
    "sort": _sort,
    "reduce_sum": partial(_reduction, ops.total),
    "reduce_prod": partial(_reduction, ops.product),
    "reduce_max": partial(_reduction, ops.largest),
    "reduce_min": partial(_reduction, ops.smallest),
    "reduce_or": partial(_reduction, ops.any_of),
    "reduce_and": partial(_reduction, ops.all_of),
    "argmax": partial(_reduction, ops.place_of_largest),
    "argmin": partial(_reduction, ops.place_of_smallest),
    "cumsum": partial(_running, np.cumsum),
    "cumprod": partial(_running, np.cumprod),
    "cummax": partial(_running, np.maximum.accumulate),
    "cummin": partial(_running, np.minimum.accumulate),
}
# These give their operands back. All but the first two are Equinox's.
_IDENTITIES = (
    *("device_put", "optimization_barrier", "nonbatchable", "nontraceable"),
    *("nondifferentiable_backward", "announce_transform"),
)
# These only move entries. Each has the positions of the operands that are indices.
_MOVES = {
    **dict.fromkeys(("reshape", "squeeze", "transpose", "broadcast_in_dim", "rev"), slice(0)),
    **dict.fromkeys(("tile", "pad", "concatenate", "stack", "unstack", "split", "slice"), slice(0)),
    **dict.fromkeys(("gather", "scatter", "scatter-add", "scatter-sub"), slice(1, 2)),
    "scatter-mul": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}


def applied(equation: Any, operands: list[Any]) -> list[Any]:
    """The equation's results."""
    name = equation.primitive.name
    if name in _IDENTITIES:
        return operands
    if name in _RULES:
        return [_RULES[name](*operands, **equation.params)]
    if _dashed(equation) not in _MOVES:
        raise NotImplementedError(name)
    where = _MOVES[_dashed(equation)]
    operands[where] = [settled(index) for index in operands[where]]
    if not any(isinstance(index, Traced) for index in operands[where]):
        return _moved(equation, operands)
    if name == "gather":
        return [_gather(equation, *operands)]
    if name == "dynamic_slice":
        return [_dynamic_slice(equation, *operands)]
    if name == "dynamic_update_slice":
        return [_dynamic_update_slice(equation, *operands)]
    return [_scatter(equation, *operands)]


def _dashed(equation: Any) -> str:
    """The primitive's name. JAX spells the kinds of scatter in two ways."""
    return str(equation.primitive.name).replace("scatter_", "scatter-")


def _moved(equation: Any, operands: list[Any]) -> list[Any]:
    """For constant indices."""
    name = _dashed(equation)
    if name.startswith("scatter-"):
        return [_combined(equation, *operands)]
    positions = range(len(operands))
    of_data = [k for k in positions if k not in positions[_MOVES[name]]]
    params = {"fill_value": np.nan} if name == "gather" else {}

    def how(numbers: list[Array]) -> list[Any]:
        given = dict(zip(of_data, numbers, strict=True))
        return by_jax(equation, [given.get(k, operands[k]) for k in positions], **params)

    return moved([operands[k] for k in of_data], how)


def _combined(equation: Any, base: Any, indices: Any, updates: Any) -> Any:
    """The transpose of adding at some indices picks from them, and so finds the targets."""
    import jax

    params = equation.params

    def added(terms: Any) -> Any:
        zeros = np.zeros(base.shape)
        layout = params["dimension_numbers"]
        return jax.lax.scatter_add(zeros, indices, terms, layout, mode=params["mode"])

    numbers = np.arange(1.0, math.prod(base.shape) + 1).reshape(base.shape)
    (targets,) = jax.linear_transpose(added, np.zeros(updates.shape))(numbers)
    combine = _dashed(equation).removeprefix("scatter-")
    if combine == "sub":
        updates = -updates
        combine = "add"
    return accumulated(base, np.asarray(targets).astype(np.intp) - 1, updates, combine)


def _gather(equation: Any, table: Any, indices: Traced) -> Any:
    sizes = equation.params["slice_sizes"]
    axes = equation.params["dimension_numbers"].start_index_map
    return looked_up(
        table,
        [settled(indices[..., k]) for k in range(len(axes))],
        [table.shape[axis] - sizes[axis] + 1 for axis in axes],
        lambda numbers, starts: by_jax(equation, [numbers, np.stack(starts, -1)])[0],
    )


def _dynamic_slice(equation: Any, table: Any, *starts: Any) -> Any:
    lengths = np.subtract(table.shape, equation.params["slice_sizes"]) + 1

    def how(numbers: Array, starts: list[Any]) -> Any:
        return by_jax(equation, [numbers, *(np.asarray(start, int) for start in starts)])[0]

    return looked_up(table, starts, lengths.tolist(), how)


def _dynamic_update_slice(equation: Any, base: Any, update: Any, *starts: Any) -> Any:
    axes = [axis for axis, start in enumerate(starts) if isinstance(start, Traced)]

    def result_at(values: list[int]) -> Any:
        chosen = dict(zip(axes, values, strict=True))
        fixed = [np.asarray(chosen.get(axis, start), int) for axis, start in enumerate(starts)]
        return _moved(equation, [base, update, *fixed])[0]

    lengths = [base.shape[axis] - update.shape[axis] + 1 for axis in axes]
    return for_each_index([starts[axis] for axis in axes], lengths, result_at)


def _scatter(equation: Any, base: Any, indices: Traced, updates: Any) -> Any:
    """For one place that varies. One more beyond each end stands for all that are outside."""
    axes = equation.params["dimension_numbers"].scatter_dims_to_operand_dims
    if math.prod(indices.shape) != len(axes):
        raise NotImplementedError("an assignment at several indices that vary")

    def result_at(values: list[int]) -> Any:
        return _moved(equation, [base, np.reshape(values, indices.shape) - 1, updates])[0]

    lengths = [base.shape[axis] + 2 for axis in axes]
    return for_each_index([index + 1 for index in indices.reshape(-1)], lengths, result_at)


# Functions that JAX writes in forms with jumps, loops or pivots. Each has its possible meanings.
_WHOLE: dict[str, tuple[Rule, ...]] = {
    "softplus": (ops.softplus,),
    "leaky_relu": (ops.leaky_relu,),
    "elu": (ops.elu,),
    "celu": (ops.celu,),
    "remainder": (np.remainder,),
    "floor_divide": (np.floor_divide,),
    "_interp": (np.interp,),
    "searchsorted": (partial(ops.searched, right=False), partial(ops.searched, right=True)),
    "solve": (np.linalg.solve,),
    "_pinv": (ops.pseudo_inverse,),
    "inv": (np.linalg.inv,),
    **dict.fromkeys(("det", "_det"), (np.linalg.det,)),
}


def whole(equation: Any) -> Rule | None:
    """The rule for a whole call, if it has one.

    A call keeps its name under `grad` and `vmap`, and does not show its options. So the name only
    suggests rules, and one is taken if it gives what the call gives for a few sets of numbers.
    """
    name = equation.params.get("name")
    if equation.primitive.name != "jit" or name not in _WHOLE or len(equation.outvars) != 1:
        return None
    if name.endswith("det") and equation.invars[0].aval.shape[-1:] <= (3,):
        return None  # JAX has a formula for those
    trials = [_trial(equation, name, seed) for seed in range(4)]
    wanted = [by_jax(equation, operands)[0] for operands in trials]
    for rule in _WHOLE[name]:
        if all(_gives(rule, *pair) for pair in zip(trials, wanted, strict=True)):
            return rule
    return None


def _trial(equation: Any, name: str, seed: int) -> list[Any]:
    """Operands of both signs. For a table they are sorted, and lie in it, on it and beyond it."""
    rng = np.random.default_rng(seed)
    avals = [variable.aval for variable in equation.invars]
    operands = [rng.uniform(1, 3, aval.shape) for aval in avals]
    if name in ("_interp", "searchsorted") and len(avals) > 1:
        table, query = (1, 0) if name == "_interp" else (0, 1)
        operands[table] = np.cumsum(1 + operands[table], -1).reshape(avals[table].shape)
        entries = operands[table].ravel()
        spots = (entries[0] - 2, entries[-1] + 2, entries[-1], entries.mean())
        operands[query] = np.full(avals[query].shape, spots[seed])
    elif seed % 2:
        operands[0] = -operands[0]
    return [np.asarray(x).astype(aval.dtype) for x, aval in zip(operands, avals, strict=True)]


def _gives(rule: Rule, operands: Sequence[Any], wanted: Any) -> bool:
    try:
        result = rule(*operands)
    except (TypeError, ValueError, IndexError):
        return False
    tolerance = 1e-3 * np.abs(wanted).max()  # enough for a solve in float32
    return np.shape(result) == wanted.shape and np.allclose(result, wanted, 0, tolerance)
