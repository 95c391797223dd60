"""Runs code in PyTorch in float64, whatever types it asks for or holds."""

from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")


def _widened(value: Any) -> Any:
    if value is torch.float32:
        return torch.float64
    return value.double() if torch.is_tensor(value) and value.dtype == torch.float32 else value


class InFloat64(TorchFunctionMode):
    """Unlike a default dtype, it reaches tensors that were made earlier, and no other thread."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return func(*args, **(kwargs or {}))
        if name == "float":
            return args[0].double()
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if is_in_place else ()
        args = (*kept, *tree_map(_widened, tuple(args[len(kept) :])))
        kwargs = {
            key: x if key == "out" else tree_map(_widened, x) for key, x in (kwargs or {}).items()
        }
        result = func(*args, **kwargs)
        if is_in_place or not torch.is_tensor(result) or result.dtype != torch.float32:
            return result
        if not any(map(torch.is_tensor, tree_leaves(args))):
            with suppress(TypeError):  # made again, since 0.1 has been rounded
                return func(*args, **(kwargs | {"dtype": torch.float64}))
        return result.double()
