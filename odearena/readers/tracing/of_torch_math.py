"""Lets math.sin(t) and np.sin(t) work on a tensor that varies.

They would take a plain number from it, and that would stay in the trace. So while it is traced, a
module of the user's that calls one finds a substitute under that name. No library is changed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from odearena.readers.tracing.of_torch_memory import TensorValues

_NAMES = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("exp", "log", "log10", "log1p", "expm1", "sqrt", "pow", "fmod", "floor", "ceil"),
)
_IN_TORCH: dict[Any, Callable[..., Any]] = {
    **{getattr(library, name): getattr(torch, name) for name in _NAMES for library in (math, np)},
    **dict.fromkeys((math.fabs, np.abs, np.fabs), torch.abs),
    math.erf: torch.erf,
}


class _Library:
    """It acts as `math` or NumPy, but gives substitutes for their functions."""

    def __init__(self, module: ModuleType, values: TensorValues) -> None:
        self._module = module
        self._values = values

    def __getattr__(self, name: str) -> Any:
        return _substitute(getattr(self._module, name), self._values)


def _substitute(original: Any, values: TensorValues) -> Any:
    if original is math or original is np:
        return _Library(original, values)
    if not any(original is function for function in _IN_TORCH):
        return original

    def substitute(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not any(map(values.varies, args)):
            return original(*args, **kwargs)
        # As the original's result does, this one lacks a gradient.
        tensors = [torch.as_tensor(arg, dtype=torch.float64).detach() for arg in args]
        if not isinstance(original, np.ufunc):
            tensors = [tensor.reshape(()) for tensor in tensors]
        dtype = next(arg.dtype for arg in args if values.varies(arg))
        result = _IN_TORCH[original](*tensors)
        return result.to(dtype) if dtype.is_floating_point else result

    return substitute


@contextmanager
def math_on_tensors(namespaces: Sequence[dict[str, Any]], values: TensorValues) -> Iterator[None]:
    """Inside it, the modules with these global names find the substitutes."""
    replaced = []
    for namespace in namespaces:
        for name, original in list(namespace.items()):
            if (substitute := _substitute(original, values)) is not original:
                namespace[name] = substitute
                replaced.append((namespace, name, original))
    try:
        yield
    finally:
        for namespace, name, original in replaced:
            namespace[name] = original
