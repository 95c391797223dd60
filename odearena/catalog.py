"""Finds problems and backends: built-in ones by name, and a user's by path."""

import hashlib
import importlib.resources
import importlib.util
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import get_args

from odearena.backend import Backend
from odearena.errors import InputError, NoReferenceError, one_line, suggest
from odearena.model.codegen import Framework
from odearena.model.problem import Problem
from odearena.network.estimator import Estimator
from odearena.readers.problem_file import read_problem
from odearena.reference.simulate import simulated


@dataclass(frozen=True)
class BackendRef:
    """Where a backend is. Unlike the backend, this can be sent to another process."""

    name: str
    file: Path

    def load(self) -> Backend | Estimator:
        return _load_file(self.file)[self.name]

    @property
    def is_network(self) -> bool:
        return isinstance(self.load(), Estimator)


def builtin_folder(name: str) -> Path:
    try:
        return Path(str(importlib.resources.files(f"odearena.{name}")))
    except ModuleNotFoundError:  # a checkout in the current folder hides the installed package
        return Path(__file__).parents[1] / name


def builtin_problems() -> dict[str, Path]:
    return {path.stem: path for path in sorted(builtin_folder("problems").glob("*.toml"))}


def builtin_backends() -> dict[str, BackendRef]:
    files = sorted(builtin_folder("backends").glob("[!_]*.py"))
    refs = [BackendRef(name, file) for file in files for name in _load_file(file)]
    return {ref.name: ref for ref in sorted(refs, key=lambda ref: ref.is_network)}


def load_problem(name_or_path: str, data: Path | None = None) -> Problem:
    builtins = builtin_problems()
    path = builtins.get(name_or_path, Path(name_or_path))
    if not path.suffix and path.name == name_or_path and not path.is_file():
        valid = [*builtins, *(file.name for file in sorted(Path().glob("*.toml")))]
        raise InputError(f"unknown problem {name_or_path!r}; {suggest(name_or_path, valid)}")
    problem = read_problem(path, data)
    try:
        return simulated(problem) if problem.simulation.replaces_data else problem
    except NoReferenceError as error:
        raise InputError(f"{path}: [simulate]: at the true parameters, {error}") from None


def load_problems(names_or_paths: Iterable[str]) -> list[Problem]:
    """Every built-in one if none is asked for."""
    problems: dict[str, Problem] = {}
    for asked in list(names_or_paths) or builtin_problems():
        problem = load_problem(asked)
        if problems.setdefault(problem.name, problem).digest() != problem.digest():
            raise InputError(f"{asked}: another problem is named {problem.name!r} too; rename one")
    return list(problems.values())


def find_backends(names_or_paths: Iterable[str]) -> list[BackendRef]:
    """Every built-in one if none is asked for. A path gives all the backends in its file."""
    builtins = builtin_backends()
    found: dict[str, BackendRef] = {}
    for asked in list(names_or_paths) or builtins:
        if asked in builtins:
            refs = [builtins[asked]]
        elif asked.endswith(".py"):
            file = Path(asked).resolve()
            refs = [BackendRef(name, file) for name in _load_file(file)]
        else:
            raise InputError(f"unknown backend {asked!r}; {suggest(asked, builtins)}")
        for ref in refs:
            if found.setdefault(ref.name, ref) != ref:
                raise InputError(f"{asked}: another backend is named {ref.name!r} too; rename one")
    return list(found.values())


@cache
def _load_file(file: Path) -> dict[str, Backend | Estimator]:
    module_name = f"odearena_backend_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(module_name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{file}: there is no such backend file")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        advice = "; import the library inside build" if isinstance(error, ImportError) else ""
        raise InputError(f"{file}: cannot be loaded: {one_line(error)}{advice}") from None
    backends = getattr(module, "BACKENDS", None)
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
