"""A Flax module, in NNX or in Linen. Its parameters are fitted, and its other variables are not."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from odearena.model.arrays import Array
from odearena.readers.modules.of_jax import JaxModule


def _name(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


class NnxModule(JaxModule):
    """An `nnx.Param` is one weight wherever it stands."""

    suffix = ".msgpack"
    is_mutable = True

    def __init__(self, module: Any) -> None:
        import jax
        from flax import nnx

        self._structure, parameters, rest = nnx.split(module, nnx.Param, ...)
        originals = dict(nnx.iter_graph(module))
        # As they are now. A parameter without a value stands for a bias that is not used.
        self._parameters = {path: x.copy() for path, x in nnx.to_flat_state(parameters)}
        arrays = {path: x.get_value() for path, x in self._parameters.items()}
        arrays = {path: array for path, array in arrays.items() if array is not None}
        self._paths = list(arrays)
        super().__init__(
            {_name(path): array for path, array in arrays.items()},
            [originals[path] for path in arrays],
            jax.tree.map(lambda leaf: leaf, rest),
        )

    @staticmethod
    def takes(given: Any) -> bool:
        """Whether it is such a module. Whoever made one has imported its library."""
        nnx = sys.modules.get("flax.nnx")
        return nnx is not None and isinstance(given, nnx.Module)

    def _with_arrays(self, arrays: Sequence[Any], copies: dict[Any, Any]) -> Any:
        import jax
        from flax import nnx

        parameters = {path: parameter.copy() for path, parameter in self._parameters.items()}
        for path, array in zip(self._paths, arrays, strict=True):
            key = ("Param", self.identities[_name(path)])
            parameters[path] = copies.setdefault(key, parameters[path].replace(array))
        rest = jax.tree.map(lambda leaf: leaf, self._constants)  # which makes new variables
        return nnx.merge(self._structure, nnx.from_flat_state(parameters), rest)

    def saved(self, weights: Mapping[str, Array]) -> bytes:
        from flax import nnx, serialization

        parameters = nnx.state(self.with_weights(weights, {}), nnx.Param)
        content: bytes = serialization.to_bytes(nnx.to_pure_dict(parameters))
        return content


class LinenModule(JaxModule):
    """A bound module, or a pair of a module and its variables."""

    suffix = ".msgpack"

    def __init__(self, given: Any) -> None:
        import jax
        from flax.core import FrozenDict

        self._is_pair = isinstance(given, tuple | list)
        if not self._is_pair and given.scope is None:
            raise ValueError(
                "it has no variables; give module.bind(variables), or the two as a pair"
            )
        self._module, variables = given if self._is_pair else given.unbind()
        if self._is_pair and variables and "params" not in variables:
            raise ValueError("its variables have no 'params'; give all that module.init gave")
        self._container = FrozenDict if isinstance(variables, FrozenDict) else dict
        leaves, self._tree = jax.tree.flatten_with_path(variables.get("params", {}))
        arrays = {
            jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves
        }
        rest = {name: collection for name, collection in variables.items() if name != "params"}
        super().__init__(arrays, arrays.values(), jax.tree.map(lambda leaf: leaf, rest))

    @staticmethod
    def takes(given: Any) -> bool:
        """Whether it is such a module. Whoever made one has imported its library."""
        linen = sys.modules.get("flax.linen")
        if isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Mapping):
            given = given[0]
        return linen is not None and isinstance(given, linen.Module)

    def _variables(self, arrays: Sequence[Any]) -> Any:
        import jax

        return self._container(params=jax.tree.unflatten(self._tree, arrays), **self._constants)

    def _with_arrays(self, arrays: Sequence[Any], copies: dict[Any, Any]) -> Any:
        variables = self._variables(arrays)
        return (self._module, variables) if self._is_pair else self._module.bind(variables)

    def _callable(self, arrays: Sequence[Any]) -> Any:
        return partial(self._module.apply, self._variables(arrays))

    def saved(self, weights: Mapping[str, Array]) -> bytes:
        from flax import serialization

        fitted = self.with_weights(weights, {})
        content: bytes = serialization.to_bytes((fitted if self._is_pair else fitted.unbind())[1])
        return content
