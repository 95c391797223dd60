"""Finds problems and backends: built-in and installed ones by name, and a user's by path."""

import hashlib
import importlib.metadata
import importlib.resources
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, get_args

from odearena.backend import Backend
from odearena.errors import InputError, NoReferenceError, StoppedError, one_line, suggest
from odearena.model.codegen import Framework
from odearena.model.problem import Problem
from odearena.network.estimator import Estimator
from odearena.readers.problem_file import read_problem
from odearena.readers.table.source import Source
from odearena.reference.simulate import simulated
from odearena.reference.sizes import with_sizes
from odearena.sources import Sources, sources_of

ENTRY_POINTS = "odearena.backends"


@dataclass(frozen=True)
class BackendRef:
    """Where a backend is. Unlike the backend, this can be sent to another process."""

    name: str
    source: Path | str  # a file, or the value of an entry point

    def load(self) -> Backend | Estimator:
        return _load(self.source)[self.name]

    def sources(self) -> Sources:
        """As they were when it was loaded."""
        return _sources(self.source)

    def require_unchanged(self) -> None:
        """A process that starts after an edit would run other code than the work is keyed by."""
        files = self.sources().files if isinstance(self.source, Path) else {}
        for name in (name for name in files if name.endswith(".py")):
            file = Path(self.source).parent / name
            if not file.is_file() or file.read_bytes() != files[name]:
                raise StoppedError(f"{file}: was changed while it was being measured")

    @property
    def is_builtin(self) -> bool:
        return Path(self.source).parent == builtin_folder("backends")

    @property
    def is_network(self) -> bool:
        return isinstance(self.load(), Estimator)


def builtin_folder(name: str) -> Path:
    try:
        return Path(str(importlib.resources.files(f"odearena.{name}")))
    except ModuleNotFoundError:  # a checkout in the current folder hides the installed package
        return Path(__file__).parents[1] / name


def builtin_problems() -> dict[str, Path]:
    files = sorted(builtin_folder("problems").glob("[!_]*"))
    return {path.stem: path for path in files if path.suffix in (".toml", ".py")}


def builtin_backends() -> dict[str, BackendRef]:
    files = sorted(builtin_folder("backends").glob("[!_]*.py"))
    refs = [BackendRef(name, file) for file in files for name in _load(file)]
    return {ref.name: ref for ref in sorted(refs, key=lambda ref: ref.is_network)}


def installed_backends() -> tuple[dict[str, BackendRef], dict[str, str]]:
    """Those of other packages' entry points, and what is wrong with each that cannot be used."""
    found: dict[str, BackendRef] = {}
    broken, builtins = {}, builtin_backends()
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            refs = {name: BackendRef(name, entry.value) for name in _load(entry.value)}
            if taken := [n for n, ref in refs.items() if n in builtins or found.get(n, ref) != ref]:
                raise InputError(
                    f"{entry.value}: another backend is named {taken[0]!r} too; rename it"
                )
            found |= refs
        except InputError as error:
            broken[entry.name] = str(error)
    return found, broken


def load_problem(asked: str, data: Source | None = None) -> Problem:
    """A name or a path, and for a problem in Python any options: `neural-ode:width=64`."""
    if len(problems := _load_family(asked, data)) > 1:
        raise InputError(f"{asked}: is {len(problems)} problems; give each option one value")
    return problems[0]


def load_problems(asked: Iterable[str | Problem]) -> list[Problem]:
    """An option with several values, as in `neural-ode:width=2,20`, gives a problem for each."""
    problems: dict[str, Problem] = {}
    for text in asked:
        for problem in _load_family(text, None) if isinstance(text, str) else [text]:
            if problems.setdefault(problem.name, problem).digest() != problem.digest():
                where = f"{text}: " * isinstance(text, str)
                raise InputError(
                    f"{where}another problem is named {problem.name!r} too; rename one"
                )
    return list(problems.values())


def _load_family(asked: str, data: Source | None) -> list[Problem]:
    name, settings = split_options(asked)
    options = _read_options(asked, settings)
    builtins = builtin_problems()
    if name not in builtins and is_bare_name(name):
        valid = [*builtins, *(file.name for file in sorted(Path().glob("*.toml")))]
        raise InputError(f"unknown problem {name!r}; {suggest(name, valid)}")
    path = builtins.get(name, Path(name))
    family = [
        read_problem(path, data, dict(zip(options, values, strict=True)))
        for values in product(*options.values())
    ]
    return [with_readings(each, str(path)) for each in family]


def with_readings(problem: Problem, place: str) -> Problem:
    """One that has no data gets simulated ones, and a parameter guessed to be 0 gets a size."""
    try:
        return with_sizes(simulated(problem) if problem.simulation.replaces_data else problem)
    except NoReferenceError as error:
        raise InputError(f"{place}: [simulate]: at the true parameters, {error}") from None


def split_options(asked: str) -> tuple[str, list[str]]:
    """The name or path, and each `key=values` after it."""
    name, *settings = [asked] if os.path.isfile(asked) else re.split(r":(?=\w+=)", asked)  # noqa: PTH113
    return name, settings


def is_bare_name(name: str) -> bool:
    """It neither looks like a path nor is a file."""
    path = Path(name)
    return not path.suffix and path.name == name and not path.is_file()


def _read_options(asked: str, settings: list[str]) -> dict[str, list[float]]:
    options = {}
    for key, _, listed in (setting.partition("=") for setting in settings):
        try:
            values = [float(text) for text in listed.split(",")]
        except ValueError:
            raise InputError(f"{asked}: {key} should be numbers, as in {key}=2,20") from None
        options[key] = [int(value) if value.is_integer() else value for value in values]
    return options


def find_backends(names_or_paths: Iterable[str]) -> list[BackendRef]:
    """A path gives all the backends in its file, and "all" every built-in and installed one."""
    builtins = builtin_backends()
    found: dict[str, BackendRef] = {}
    for asked in names_or_paths:
        if asked in builtins:
            refs = [builtins[asked]]
        elif asked.endswith(".py"):
            file = Path(asked).resolve()
            refs = [BackendRef(name, file) for name in _load(file)]
        else:
            refs = _by_name(asked, builtins)
        for ref in refs:
            if found.setdefault(ref.name, ref) != ref:
                raise InputError(f"{asked}: another backend is named {ref.name!r} too; rename one")
    return list(found.values())


def _by_name(asked: str, builtins: dict[str, BackendRef]) -> list[BackendRef]:
    installed, broken = installed_backends()
    if asked == "all" or asked in installed:
        return [ref for ref in (builtins | installed).values() if asked in ("all", ref.name)]
    advice = suggest(asked, builtins | installed)
    raise InputError(broken.get(asked) or f"unknown backend {asked!r}; {advice}")


def _imported(source: Path | str) -> Any:
    if isinstance(source, str):
        return importlib.metadata.EntryPoint("", source, ENTRY_POINTS).load()
    name = f"odearena_backend_{hashlib.sha256(bytes(source)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def forget_backends() -> None:
    """For a process that outlives an edit of a backend file, as a notebook's does."""
    _load.cache_clear()
    _sources.cache_clear()


@cache
def _sources(source: Path | str) -> Sources:
    if isinstance(source, Path):
        return sources_of(source)
    module = importlib.metadata.EntryPoint("", source, ENTRY_POINTS).module
    files, libraries = sources_of(Path(importlib.import_module(module).__file__ or ""))
    return Sources(files, [*libraries, module])


@cache
def _load(file: Path | str) -> dict[str, Backend | Estimator]:
    if isinstance(file, Path) and not file.is_file():
        raise InputError(f"{file}: there is no such backend file")
    try:
        loaded = _imported(file)
    except (Exception, SystemExit) as error:
        advice = "; import the library inside build" if isinstance(error, ImportError) else ""
        raise InputError(f"{file}: cannot be loaded: {one_line(error)}{advice}") from None
    backends = (
        [loaded] if isinstance(loaded, Backend | Estimator) else getattr(loaded, "BACKENDS", loaded)
    )
    kinds = {type(each) for each in backends} if isinstance(backends, list | tuple) else set()
    if not backends or not kinds or kinds - {Backend, Estimator}:
        raise InputError(f"{file}: should define BACKENDS, a list of odearena.Backend")
    for backend in backends:
        if backend.framework not in get_args(Framework):
            advice = suggest(str(backend.framework), get_args(Framework))
            raise InputError(f"{file}: unknown framework {backend.framework!r}; {advice}")
    by_name = {backend.name: backend for backend in backends}
    if len(by_name) < len(backends):
        raise InputError(f"{file}: two of its backends have the same name")
    return by_name
