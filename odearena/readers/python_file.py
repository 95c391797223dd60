"""A problem in Python: `problem()` gives what a TOML file holds, with arrays and functions."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from odearena.base.errors import InputError, one_line, suggest
from odearena.base.inputs import note_inputs, noting_opened_files
from odearena.readers import limits
from odearena.readers.repeatable import repeatably
from odearena.readers.section import Section
from odearena.readers.text import read_text

_beside: set[str] = set()  # the modules that the latest file imported from its own folder


def read_python(path: Path, options: Mapping[str, float]) -> Section:
    """`options` are keyword arguments of the file's `problem`."""
    while _beside:  # another folder may have a module of the same name, and this one may be edited
        sys.modules.pop(_beside.pop(), None)
    source, module = read_text(path), ModuleType("odearena_problem")
    module.__file__, sys.modules[module.__name__] = str(path), module  # a dataclass looks it up
    with repeatably(uses_torch=bool(re.search(r"(import|from) +torch\b", source))):
        return _problem_in(path, source, module, options)


def _problem_in(
    path: Path, source: str, module: ModuleType, options: Mapping[str, float]
) -> Section:
    _users(path, lambda: exec(compile(source, path, "exec"), vars(module)))
    function = getattr(module, "problem", None)
    if not inspect.isfunction(function):
        raise InputError(
            f"{path}: should define a function problem(), which returns a dict; to measure a "
            "script as it stands, give it to --script"
        )
    known = inspect.signature(function).parameters
    for name in options:
        if name not in known:
            raise InputError(f"{path}: has no option {name!r}; {suggest(name, known)}")
    document = _users(path, lambda: function(**options))
    if not isinstance(document, dict):
        raise InputError(f"{path}: problem() should return a dict, not {document!r:.60}")
    return plain(path, document)


def _users(path: Path, call: Callable[[], Any]) -> Any:
    try:
        with _importing_from(path.absolute().parent), noting_opened_files():
            return call()
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: {located(error, str(path))}") from None


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    known = set(sys.modules)
    sys.path.append(str(folder))  # last, so that a file called torch.py hides no library
    invalidate_caches()
    try:
        yield
    finally:
        new = sys.modules.keys() - known
        own = {name for name in new if "." not in name and _lies_in(folder, sys.modules[name])}
        _beside.update(name for name in new if name.partition(".")[0] in own)
        sys.path.remove(str(folder))
        # Python opens only the compiled copy of a module that it has seen before.
        files = (vars(sys.modules[name]).get("__file__") for name in _beside & new)
        note_inputs(Path(file) for file in files if file)


def _lies_in(folder: Path, module: ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    places = spec.submodule_search_locations or [spec.origin] if spec else []
    return any(Path(place).parent == folder for place in places if place)


def located(error: BaseException, file: str) -> str:
    """The error, after the last line of that file through which it passed."""
    lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == file]
    return f"line {lines[-1]}: {one_line(error)}" if lines else one_line(error)


def plain(file: Path, document: Mapping[str, Any]) -> Section:
    """With the types that TOML has in place of NumPy's, of tuples and of paths."""
    entries = 0

    def convert(value: Any, path: tuple[str, ...]) -> Any:
        nonlocal entries
        if isinstance(value, int | float | str):
            return value.item() if isinstance(value, np.generic) else value
        if len(path) == 2 and path[0] == "modules":  # which may come with a tree of arrays
            return value
        if len(path) > limits.DEPTH:
            cause = f"is nested more than {limits.DEPTH} levels deep, which is the limit"
            raise Section(file, {}, path[:2]).error(None, cause)
        if isinstance(value, Mapping):
            return {str(key): convert(entry, (*path, str(key))) for key, entry in value.items()}
        if not isinstance(value, list | tuple | range | np.ndarray | np.generic | pd.Series):
            return str(value) if isinstance(value, Path) else value
        # A range, a broadcast array or a repeated list takes next to no memory until now.
        entries += _size(value)
        _require_room(Section(file, {}, tuple(filter(None, path))), _size(value), entries)
        if not isinstance(value, list | tuple | range):
            return value.tolist()
        if set(map(type, value)) <= {int, float}:
            return list(value)
        return [convert(entry, (*path, "")) for entry in value]

    return Section(file, convert(document, ()))


def _size(values: Any) -> int:
    if isinstance(values, range):  # whose len() may overflow
        return max(-((values.start - values.stop) // values.step), 0)
    return len(values) if isinstance(values, list | tuple) else int(values.size)


def _require_room(place: Section, size: int, entries: int) -> None:
    """`entries` are those of all the problem's arrays so far, with this one's `size`."""
    match place.path:
        case ("parameters", _, "guess"):
            place.require_at_most(None, size, limits.PARAMETERS, "fitted parameters")
        case ("events", _, "at") | ("simulate", "times"):
            place.require_at_most(None, size, limits.TIMES, "times")
    place.require_at_most(None, entries, limits.ENTRIES, "entries in the problem's arrays")
