"""The arguments of a call of a module, and whether one trace can serve two calls."""

import enum
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Arguments = dict[int | str, Any]  # by position, or by keyword


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def called_with(function: Any, arguments: Arguments) -> Any:
    args = [arguments[k] for k in range(len(arguments)) if k in arguments]
    return function(*args, **{key: x for key, x in arguments.items() if isinstance(key, str)})


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def snapshot(value: Any) -> object:
    """Equal snapshots mean that a module does the same with both values.

    An object that may have changed in ways that do not show gets one that equals no other.
    """
    if isinstance(value, int | float | str | np.generic | np.dtype | enum.Enum | type | None):
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), tuple(map(snapshot, value))
    if isinstance(value, dict):
        return type(value), snapshot(list(value.items()))
    library = str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]
    if library in ("jax", "jaxlib", "torch", "numpy"):
        if hasattr(value, "tolist") and hasattr(value, "shape"):
            return str(value.dtype), snapshot(value.tolist())
        if inspect.isroutine(value) or inspect.isroutine(getattr(value, "__wrapped__", None)):
            return type(value), value
    return object()
