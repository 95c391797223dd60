"""The few helpers that printed functions call when they run.

An exported program gets a copy of those that it uses, so they need nothing else from odearena.
Their arrays are those of NumPy, JAX or PyTorch, which have no type in common.
"""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np


def chain(outer: Any, inner: Any) -> Any:
    """The chain rule's product, in which an exact zero beats an infinite slope (√y at y = 0)."""
    product = outer * inner
    if not np.isnan(product).any():
        return product
    return np.where((outer == 0) | (inner == 0), 0.0, product)


def with_leading_axes(xp: ModuleType, vector: Any, leading: tuple[int, ...]) -> Any:
    """Broadcasts a vector's leading axes against that shape, in the array library `xp`."""
    if vector.shape[:-1] == leading:
        return vector
    common = np.broadcast_shapes(leading, vector.shape[:-1])
    return xp.broadcast_to(vector, (*common, vector.shape[-1]))


def join_vectors(xp: ModuleType, vectors: list[Any]) -> Any:
    """Concatenates vectors whose leading axes differ but broadcast."""
    leading = np.broadcast_shapes(*(vector.shape[:-1] for vector in vectors))
    return xp.concatenate([with_leading_axes(xp, vector, leading) for vector in vectors], axis=-1)


@dataclass(frozen=True, eq=False)
class TorchConstant:
    """A constant array, which is copied to each device and dtype only once."""

    values: np.ndarray
    _copies: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def like(self, tensor: Any) -> Any:
        """The constant as a tensor with the dtype and the device of the given one."""
        key = (tensor.dtype, tensor.device)
        if key not in self._copies:
            import torch

            self._copies[key] = torch.tensor(self.values, dtype=tensor.dtype, device=tensor.device)
        return self._copies[key]
