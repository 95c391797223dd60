"""Follows the calls in Python of running code in torch.

They show what the dispatcher does not: the ways by which a number can leave torch, and the products
that torch would break up.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from odearena.readers.tracing import of_torch_rules as rules
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.of_torch_memory import TensorValues
from odearena.readers.tracing.of_torch_operations import Operations, tensors_in

_TO_PLAIN_NUMBERS = {"__float__": float, "__int__": int, "__index__": int, "__complex__": complex}
_TO_PLAIN_ARRAYS = ("__array__", "__dlpack__", "sparse_coo_tensor", "apply_", "map_")
_TAKE_LISTS = ("__getitem__", "__setitem__", "new")  # and copy them as plain numbers
_TO_TEXT = ("__repr__", "__str__", "__format__")
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor")


@contextmanager
def recording(values: TensorValues) -> Iterator[None]:
    """Inside it, each tensor that is computed from those in `values` is entered there too."""
    operations = Operations(values)
    calls = _Calls(values, operations)
    with warnings.catch_warnings(action="ignore"), operations, calls:
        yield


class _Calls(TorchFunctionMode):
    """Sees the outermost call of each of torch's functions and methods."""

    def __init__(self, values: TensorValues, operations: Operations) -> None:
        super().__init__()
        self._values = values
        self._operations = operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations.call = name = getattr(func, "__name__", "")
        try:
            return self._followed(func, name, args, kwargs or {})
        finally:
            self._operations.call = ""

    def _followed(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        values = self._values
        if not any(map(values.varies, tensors_in((args, kwargs)))):
            return function(*args, **kwargs)
        if name in _TO_PLAIN_NUMBERS:  # which the dispatcher may not get to see
            with _disable_current_modes():
                return _TO_PLAIN_NUMBERS[name](self._operations.plain_number(args[0]))
        if name in _TO_PLAIN_ARRAYS or (name in _TAKE_LISTS and self._has_varying_list(args[1:2])):
            raise self._operations.lost_number()
        if name == "numpy":
            with _disable_current_modes():
                return values.read(args[0])
        if name == "tolist":
            return _as_list(args[0].detach())
        if name == "item" and args[0].dtype != torch.bool:
            return args[0].detach().reshape(()).clone()  # which serves as a number does
        if name in _TO_TEXT:
            with _disable_current_modes():
                return function(*args, **kwargs)
        if name == "__bool__":
            return function(args[0] != 0 if args[0].dtype != torch.bool else args[0])
        if name in _FROM_LISTS:
            return _from_list(function, args, kwargs)
        if name == "__getitem__":
            return self._indexed(*args)
        result = function(*args, **kwargs)
        if name in rules.PRODUCTS and "out" not in kwargs and values.varies(result):
            self._keep_whole(rules.PRODUCTS[name], args, kwargs, result)
        return result

    def _has_varying_list(self, value: Any) -> bool:
        if isinstance(value, list):
            return any(map(self._values.varies, tensors_in(value)))
        return isinstance(value, tuple) and any(map(self._has_varying_list, value))

    def _keep_whole(self, rule: Any, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        values = self._values
        with _disable_current_modes():
            try:
                args, kwargs = tree_map_only(torch.Tensor, values.read, (args, kwargs))
                values.write(result, rule(*args, **kwargs))
            except (UntraceableError, TypeError, ValueError):
                return  # what its parts came to stands

    def _indexed(self, tensor: torch.Tensor, key: Any) -> Any:
        """Torch would make a plain number of a single index, unless that has an axis."""
        parts = key if isinstance(key, tuple) else (key,)
        singles = [x for x in parts if self._values.varies(x) and not x.dim()]
        singles = [x for x in singles if x.dtype != torch.bool]
        if not singles:
            return tensor[key]

        def replaced(by: Callable[[torch.Tensor], Any]) -> tuple[Any, ...]:
            return tuple(by(x) if any(x is single for single in singles) else x for x in parts)

        if any(isinstance(x, list | np.ndarray | torch.Tensor) for x in replaced(lambda _: 0)):
            return tensor[key]
        return tensor[replaced(lambda x: x[None])].reshape(tensor[replaced(lambda _: 0)].shape)


def _as_list(tensor: torch.Tensor) -> Any:
    return [_as_list(row) for row in tensor] if tensor.dim() else tensor.clone()


def _from_list(function: Any, args: Any, kwargs: Any) -> Any:
    """Stacks the tensors in a list, which torch would copy as plain numbers, without a gradient."""
    is_method = function.__name__ == "new_tensor"
    data = args[is_method] if len(args) > is_method else kwargs.get("data", kwargs.get("obj"))
    if not isinstance(data, list | tuple):
        return function(*args, **kwargs)

    def stacked(entries: Any, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(entries, list | tuple):
            return torch.stack([stacked(entry, dtype) for entry in entries])
        return torch.as_tensor(entries, dtype=dtype).detach().reshape(())

    with _disable_current_modes():
        like = function(*args, **kwargs)
    return stacked(data, like.dtype).requires_grad_(like.requires_grad)
