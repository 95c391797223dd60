"""An Equinox module, traced by jax.make_jaxpr. That is in float64, whatever the user has set."""

import io
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.xp import Traced
from odearena.readers.modules import operations as ops
from odearena.readers.modules.of_torch import Call
from odearena.readers.tracing.errors import UntraceableError


def _dot(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    """As a product of matrices or vectors, with one leading axis for any batch."""
    sides, free = list[Any](), list[int]()
    for x, inner, batch in zip((a, b), *dimension_numbers, strict=True):
        shape = np.shape(x)
        own = [axis for axis in range(len(shape)) if axis not in (*inner, *batch)]
        groups = (batch, inner, own) if sides else (batch, own, inner)
        sizes = [
            math.prod(shape[k] for k in each) for each in groups if each or batch or each is inner
        ]
        sides.append(ops.transposed(x, [axis for each in groups for axis in each]).reshape(sizes))
        free += [shape[axis] for axis in own]
    return ops.matmul(*sides).reshape([*(shape[axis] for axis in batch), *free])


def _plainly(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


def _reduction(how: Any, x: Any, *, axes: Any, **_: Any) -> Any:
    return ops.reduced(how, x, axes) if axes else x


_OF_OPERANDS: dict[str, Callable[..., Any]] = {
    **ops.ELEMENTWISE,
    **dict.fromkeys(("copy", "device_put", "name", "stop_gradient"), lambda x: x),
    **dict.fromkeys(("add", "add_any"), operator.add),
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": ops.maximum,
    "min": ops.minimum,
    "logistic": ops.expit,
    "clamp": lambda low, x, high: ops.clipped(x, low, high),
    "select_n": lambda condition, otherwise, then: ops.where(condition, then, otherwise),
}
_RULES: dict[str, Callable[..., Any]] = {
    **{name: _plainly(function) for name, function in _OF_OPERANDS.items()},
    "integer_pow": lambda x, *, y: x**y,
    "convert_element_type": lambda x, **_: x,  # every result is given its type afterwards
    "dot_general": _dot,
    "reduce_sum": partial(_reduction, ops.total),
    "reduce_max": partial(_reduction, ops.largest),
}
_MOVES = (
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "rev", "tile", "pad", "concatenate"),
    *("stack", "unstack", "split", "slice", "gather", "scatter"),
    *("dynamic_slice", "dynamic_update_slice"),
)
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
# Functions of jax.nn, which are written there in forms that have jumps.
_WHOLE: dict[str, Callable[..., Any]] = {
    "softplus": ops.softplus,
    "leaky_relu": ops.leaky_relu,
    "elu": ops.elu,
    "celu": ops.celu,
}


class EquinoxModule:
    suffix, rounding = ".eqx", np.finfo(float).eps

    def __init__(self, module: Any) -> None:
        import equinox
        import jax

        arrays, self._rest = equinox.partition(module, equinox.is_inexact_array)
        leaves, self._tree = jax.tree.flatten_with_path(arrays)
        self.arrays = {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in leaves}
        self.weights = {name: np.asarray(each, float) for name, each in self.arrays.items()}
        # Equinox trains an array that stands twice in one module as two weights.
        self.identities: dict[str, tuple[int, int]] = {}
        seen: Counter[int] = Counter()
        for name, array in self.arrays.items():
            self.identities[name] = (id(array), seen[id(array)])
            seen[id(array)] += 1

    @staticmethod
    def sizes(module: Any) -> tuple[int, int]:
        """The numbers of its fitted and of its constant entries."""
        import equinox
        import jax

        arrays = [*filter(equinox.is_array, jax.tree.leaves(module))]
        fitted = sum(each.size for each in filter(equinox.is_inexact_array, arrays))
        return fitted, sum(each.size for each in arrays) - fitted

    def with_weights(self, weights: Mapping[str, Array], copies: dict[Any, Any]) -> Any:
        """Through `copies`, an array that two modules share is one in their copies too."""
        import jax

        leaves = []
        with jax.enable_x64(True):
            for name, given in self.arrays.items():
                fitted = jax.numpy.asarray(weights[name], given.dtype)
                leaves.append(copies.setdefault(self.identities[name], fitted))
        return self._of(leaves)

    def saved(self, weights: Mapping[str, Array]) -> bytes:
        import equinox

        equinox.tree_serialise_leaves(content := io.BytesIO(), self.with_weights(weights, {}))
        return content.getvalue()

    def pulled_back(
        self, call: Call, inputs: Sequence[Array], weights: Mapping[str, Array], seed: Array
    ) -> tuple[Array, Array]:
        import jax
        import jax.numpy as jnp

        def flat(arrays: Any) -> Any:
            return jnp.concatenate([jnp.ravel(each).astype(float) for each in arrays])

        @jax.jit  # or each operation would be compiled by itself
        def both(inputs: Any, weights: Any) -> Any:
            values, pull = jax.vjp(lambda x, w: flat(call(self._of(w), x)), inputs, weights)
            return values, flat(jax.tree.leaves(pull(jnp.asarray(seed))))

        with jax.enable_x64(True):
            values, slopes = both([*inputs], [*weights.values()])
        return np.asarray(values), np.asarray(slopes)

    def traced(self, call: Call, inputs: Sequence[Traced], weights: Mapping[str, Traced]) -> Any:
        import jax

        arrays = [*inputs, *weights.values()]

        def called(*arrays: Any) -> Any:
            return [*call(self._of(arrays[len(inputs) :]), arrays[: len(inputs)])]

        with jax.enable_x64(True):
            program = jax.make_jaxpr(called)(*(np.ones(each.shape) for each in arrays))
            return _evaluated(program, arrays)

    def _of(self, leaves: Sequence[Any]) -> Any:
        import equinox
        import jax

        return equinox.combine(jax.tree.unflatten(self._tree, leaves), self._rest)


def _evaluated(program: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    if any(str(each.aval.dtype).startswith("key") for each in jaxpr.constvars):
        raise UntraceableError.of("random_bits")
    given = [*map(np.asarray, constants), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def value(variable: Any) -> Any:
        return (
            np.asarray(variable.val, variable.aval.dtype)
            if hasattr(variable, "val")
            else values[variable]
        )

    for equation in jaxpr.eqns:
        found = _applied(equation.primitive, [*map(value, equation.invars)], equation.params)
        for variable, result in zip(equation.outvars, found, strict=True):
            values[variable] = _typed(result, variable.aval.dtype)
    return [*map(value, jaxpr.outvars)]


def _typed(value: Any, dtype: Any) -> Any:
    """Gives a value the kind of type that JAX does, where NumPy's rules would give another."""
    if not isinstance(value, Traced):
        return value
    return ops.typed(value, {"b": bool, "i": int, "u": int}.get(dtype.kind, float))


def _applied(primitive: Any, operands: list[Any], params: dict[str, Any]) -> list[Any]:
    name, is_traced = primitive.name, any(isinstance(each, Traced) for each in operands)

    def by_jax(operands: list[Any]) -> list[Any]:
        found = primitive.bind(*operands, **params)
        return [*map(np.asarray, found if primitive.multiple_results else [found])]

    if name in _CALLS:
        if is_traced and params.get("name") in _WHOLE:
            return [_WHOLE[params["name"]](*operands)]
        return _evaluated(params.get("jaxpr") or params["call_jaxpr"], operands)
    if name.startswith("random"):
        raise UntraceableError.of(name)
    if not is_traced:
        return by_jax(operands)
    if name in _RULES:
        return [_RULES[name](*operands, **params)]
    if name not in _MOVES:
        raise UntraceableError.of(name)
    is_data = [isinstance(each, Traced) or each.dtype.kind in "fb" for each in operands]

    def how(numbers: list[Array]) -> list[Any]:
        given = iter(numbers)
        return by_jax([next(given) if d else x for x, d in zip(operands, is_data, strict=True)])

    return ops.moved([x for x, d in zip(operands, is_data, strict=True) if d], how)
