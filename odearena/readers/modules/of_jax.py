"""What the modules of all libraries on JAX share. They always run in float64."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from odearena.model.arrays import Array
from odearena.model.xp import Traced
from odearena.readers.modules.of_torch import KEEPS_STATE, Call
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.of_jax import trace_jax_as_written


class JaxModule(ABC):
    """A module as its fitted arrays, and a way to make it again with others.

    Attributes:
        arrays: The fitted arrays, by their names.
        identities: For each of those, the id of the object that makes it one weight, and how often
            that object stands earlier in the module. An array that stands twice is two weights.
    """

    suffix: ClassVar[str]
    HOW_TO_TIE: ClassVar[str] = "use one layer in both places"
    is_mutable: ClassVar[bool] = False
    rounding = np.finfo(float).eps

    def __init__(self, arrays: dict[str, Any], owners: Iterable[Any], constants: Any) -> None:
        """`owners` has the object that makes each array one weight. `constants` is any tree."""
        self.arrays = arrays
        self._owners = list(owners)  # which keeps their ids from being used again
        self._constants = constants
        self.identities: dict[str, tuple[int, int]] = {}
        seen: Counter[int] = Counter()
        for name, owner in zip(arrays, self._owners, strict=True):
            self.identities[name] = (id(owner), seen[id(owner)])
            seen[id(owner)] += 1

    @abstractmethod
    def _with_arrays(self, arrays: Sequence[Any], copies: dict[Any, Any]) -> Any:
        """A copy in the form that the user gave, with these arrays in place of the fitted ones."""

    @abstractmethod
    def saved(self, weights: Mapping[str, Array]) -> bytes:
        """The content of the file in which its library would save it with these weights."""

    def _callable(self, arrays: Sequence[Any]) -> Any:
        return self._with_arrays(arrays, {})

    @cached_property
    def weights(self) -> dict[str, Array]:
        """The present values of the fitted arrays."""
        return {name: np.asarray(array, float) for name, array in self.arrays.items()}

    def sizes(self) -> tuple[int, int]:
        """The numbers of its fitted and of its constant entries."""
        import jax

        leaves = jax.tree.leaves(self._constants)
        constants = [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)]
        return sum(x.size for x in self.arrays.values()), sum(x.size for x in constants)

    def with_weights(self, weights: Mapping[str, Array], copies: dict[Any, Any]) -> Any:
        """Through `copies`, an array that two modules share is one in their copies too."""
        import jax

        arrays = []
        with jax.enable_x64(True):
            for name, given in self.arrays.items():
                fitted = jax.numpy.asarray(weights[name], given.dtype)
                arrays.append(copies.setdefault(self.identities[name], fitted))
        return self._with_arrays(arrays, copies)

    def pulled_back(
        self, call: Call, inputs: Sequence[Array], weights: Mapping[str, Array], seed: Array
    ) -> tuple[Array, Array]:
        """Flat: its results, and the gradient of seed · results by the inputs and weights."""
        import jax
        import jax.numpy as jnp

        def flat(arrays: Any) -> Any:
            return jnp.concatenate([jnp.ravel(array).astype(float) for array in arrays])

        def twice(inputs: Any, arrays: Any) -> tuple[Any, Any]:
            module = self._callable(arrays)
            values = flat(call(module, inputs))
            return values, flat(call(module, inputs)) if self.is_mutable else values

        def with_slopes(inputs: Any, arrays: Any) -> tuple[Any, Any, Any]:
            values, pull, again = jax.vjp(twice, inputs, arrays, has_aux=True)
            return values, again, flat(jax.tree.leaves(pull(jnp.asarray(seed))))

        with jax.enable_x64(True):
            arguments = ([*inputs], [*weights.values()])
            try:  # without jit, each operation is compiled by itself
                values, again, slopes = jax.jit(with_slopes)(*arguments)
            except jax.errors.TracerBoolConversionError:
                values, again, slopes = with_slopes(*arguments)
        if not np.allclose(values, again, rtol=1e-12, atol=0, equal_nan=True):
            raise UntraceableError(KEEPS_STATE)
        return np.asarray(values), np.asarray(slopes)

    def traced(
        self, call: Call, inputs: Sequence[Traced], weights: Mapping[str, Traced]
    ) -> list[Any]:
        """Its results for these traced inputs and weights."""

        def called(*arrays: Any) -> Sequence[Any]:
            return call(self._callable(arrays[len(inputs) :]), arrays[: len(inputs)])

        return trace_jax_as_written(called, [*inputs, *weights.values()])

    @staticmethod
    def as_number(array: Any) -> Any:
        """A single entry, in the form in which it stands for a Python number."""
        return array
