"""A tensor that stands for a Python number in a module's trace."""

from collections.abc import Callable
from typing import Any

import torch


def _arithmetic(name: str, mirrored: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if torch.is_tensor(other) and not isinstance(other, TorchNumber):
            return getattr(torch.Tensor, mirrored)(other, self)
        if name == "__rtruediv__":  # for which torch would multiply by the reciprocal
            return torch.div(other, self).as_subclass(TorchNumber)
        return getattr(torch.Tensor, name)(self, other).as_subclass(TorchNumber)

    return method


class TorchNumber(torch.Tensor):
    """As a float does, it leaves arithmetic with a tensor to that tensor.

    Torch then orders the operands as it does for the float, so both give the same graph.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    __add__ = _arithmetic("__add__", "__radd__")
    __radd__ = _arithmetic("__radd__", "__add__")
    __sub__ = _arithmetic("__sub__", "__rsub__")
    __rsub__ = _arithmetic("__rsub__", "__sub__")
    __mul__ = _arithmetic("__mul__", "__rmul__")
    __rmul__ = _arithmetic("__rmul__", "__mul__")
    __truediv__ = _arithmetic("__truediv__", "__rtruediv__")
    __rtruediv__ = _arithmetic("__rtruediv__", "__truediv__")
    __pow__ = _arithmetic("__pow__", "__rpow__")
    __rpow__ = _arithmetic("__rpow__", "__pow__")

    def __neg__(self) -> Any:
        return torch.neg(self).as_subclass(TorchNumber)
