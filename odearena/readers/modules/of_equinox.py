"""An Equinox module, of which every array of real numbers is fitted."""

import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from odearena.model.arrays import Array
from odearena.readers.modules.of_jax import JaxModule


class EquinoxModule(JaxModule):
    suffix = ".eqx"
    HOW_TO_TIE = "tie them with equinox.nn.Shared"

    def __init__(self, module: Any) -> None:
        import equinox
        import jax

        fitted, rest = equinox.partition(module, equinox.is_inexact_array)
        leaves, self._tree = jax.tree.flatten_with_path(fitted)
        arrays = {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in leaves}
        super().__init__(arrays, arrays.values(), rest)

    @staticmethod
    def takes(given: Any) -> bool:
        """Whether it is such a module. Whoever made one has imported its library."""
        equinox = sys.modules.get("equinox")
        return equinox is not None and isinstance(given, equinox.Module)

    def _with_arrays(self, arrays: Sequence[Any], copies: dict[Any, Any]) -> Any:
        import equinox
        import jax

        return equinox.combine(jax.tree.unflatten(self._tree, arrays), self._constants)

    def saved(self, weights: Mapping[str, Array]) -> bytes:
        import equinox

        content = io.BytesIO()
        equinox.tree_serialise_leaves(content, self.with_weights(weights, {}))
        return content.getvalue()
