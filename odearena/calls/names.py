"""Finds what a script calls the arrays that its field holds."""

import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

# Steps of a path that only tell how a library keeps things.
_UNSPOKEN = ("_modules", "_parameters", "_buffers", "self", "fun", "raw_value", "_raw_value")
_MOST_VISITED = 50_000


def names_of(arrays: Sequence[object], roots: Mapping[str, object]) -> list[str]:
    """A distinct name for each array, which is the shortest path to it from one of the roots."""
    wanted = {id(array) for array in arrays}
    paths: dict[int, str] = {}
    waiting = deque(roots.items())
    seen: dict[int, object] = {}  # which keeps them alive, so that no id is used twice
    while waiting and len(paths) < len(wanted) and len(seen) < _MOST_VISITED:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if id(value) in wanted:
            paths[id(value)] = path.lstrip(".")
        else:
            waiting.extend((path + step, part) for step, part in _parts(value))

    names: list[str] = []
    for slot, array in enumerate(arrays):
        name = paths.get(id(array))
        names.append(name if name and name not in names else f"array_{slot}")
    return names


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    """What the value holds, each with the step that leads there."""
    if isinstance(value, type | types.ModuleType | str | bytes):
        return
    if isinstance(value, Mapping):
        yield from _named(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        yield from _named(value._asdict())
    elif isinstance(value, list | tuple):
        yield from ((f"[{k}]", part) for k, part in enumerate(value))
    elif isinstance(value, types.MethodType):
        yield "", value.__self__
        yield "", value.__func__
    elif isinstance(value, functools.partial):
        yield "", value.func
        yield ".args", value.args
        yield from _named(value.keywords)
    elif isinstance(value, types.FunctionType):
        yield from _named(_variables_of(value))
    elif hasattr(value, "__dict__"):
        yield from _named(vars(value))
        yield "", getattr(type(value), "forward", None)
        yield "", vars(type(value)).get("__call__")


def _named(parts: Mapping[Any, object]) -> Iterator[tuple[str, object]]:
    for name, part in list(parts.items()):
        is_unspoken = name in _UNSPOKEN or str(name).startswith("__")
        yield "" if is_unspoken else f".{name}", part


def _variables_of(function: types.FunctionType) -> dict[str, object]:
    """The variables that a function closes over, and the globals that it names."""
    code = function.__code__
    variables = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    for name in code.co_names:
        if name in function.__globals__:
            variables[name] = function.__globals__[name]
    return variables
