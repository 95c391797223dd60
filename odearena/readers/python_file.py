"""A problem in Python: `problem()` gives what a TOML file holds, with arrays and functions."""

import inspect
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

from odearena.errors import InputError, one_line, suggest
from odearena.model.graph import Graph
from odearena.model.xp import Traced, node_of
from odearena.readers.expression import ExpressionError, UnknownNameError, require_finite_parts
from odearena.readers.section import Section
from odearena.readers.text import read_text

_beside: set[str] = set()  # the modules that the latest file imported from its own folder


def read_python(path: Path, options: Mapping[str, float]) -> Section:
    """`options` are keyword arguments of the file's `problem`."""
    while _beside:  # another folder may have a module of the same name, and this one may be edited
        sys.modules.pop(_beside.pop(), None)
    source, module = read_text(path), ModuleType("odearena_problem")
    module.__file__, sys.modules[module.__name__] = str(path), module  # a dataclass looks it up
    _users(path, lambda: exec(compile(source, path, "exec"), vars(module)))
    function = getattr(module, "problem", None)
    if not inspect.isfunction(function):
        raise InputError(f"{path}: should define a function problem(), which returns a dict")
    known = inspect.signature(function).parameters
    for name in options:
        if name not in known:
            raise InputError(f"{path}: has no option {name!r}; {suggest(name, known)}")
    document = _users(path, lambda: function(**options))
    if not isinstance(document, dict):
        raise InputError(f"{path}: problem() should return a dict, not {document!r:.60}")
    return Section(path, plain(document))


def traced(
    function: Callable[..., Any], graph: Graph, names: Mapping[str, int], modules: Mapping[str, Any]
) -> int:
    """The node for what the function returns. Its arguments are looked up by their names."""
    known = {"t": graph.variable("t"), **names}
    arguments = {}
    for name, argument in inspect.signature(function).parameters.items():
        if name in known or name in modules:
            arguments[name] = modules.get(name) or Traced(graph, known[name])
        elif argument.default is argument.empty:
            advice = suggest(name, [*known, *modules])
            raise UnknownNameError(f"unknown name {name!r}; {advice}", name)
    try:
        node = node_of(graph, function(**arguments))
    except ExpressionError:  # of a module, which has said all there is
        raise
    except Exception as error:  # whatever the user's code raises
        raise ExpressionError(_located(error, function.__code__.co_filename)) from None
    require_finite_parts(graph, node)
    return node


def _users(path: Path, call: Callable[[], Any]) -> Any:
    try:
        with _importing_from(path.absolute().parent):
            return call()
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: {_located(error, str(path))}") from None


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


def _lies_in(folder: Path, module: ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    places = spec.submodule_search_locations or [spec.origin] if spec else []
    return any(Path(place).parent == folder for place in places if place)


def _located(error: BaseException, file: str) -> str:
    lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == file]
    return f"line {lines[-1]}: {one_line(error)}" if lines else one_line(error)


def plain(value: Any) -> Any:
    """With the types that TOML has in place of NumPy's, of tuples and of paths."""
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, np.ndarray | np.generic | pd.Series):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(entry) for entry in value]
    return str(value) if isinstance(value, Path) else value
