"""A backend as the rest of odearena knows it: what it declares, and where its code is."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

from odearena.base.errors import InputError, StoppedError, one_line, suggest
from odearena.base.requirements import builtin_folder
from odearena.model.codegen import Framework
from odearena.programs.contract import Backend, Plugin
from odearena.programs.runtime import modules_of
from odearena.store.imports import Fingerprint, fingerprints, located
from odearena.store.provenance import digest, part_of

ENTRY_POINTS = "odearena.backends"


class Sources(NamedTuple):
    files: dict[str, bytes]  # by their path from the backend's folder; its own comes first
    libraries: list[str]


@cache
def _sources(file: Path) -> Sources:
    """A file beside it counts if the code imports it, or has its name as a string."""
    folder, waiting = file.parent, [file]
    files: dict[str, bytes] = {}
    libraries: set[str] = set()
    while waiting:
        path = waiting.pop()
        if (name := path.relative_to(folder).as_posix()) in files:
            continue
        files[name] = path.read_bytes()
        for node in _nodes(files[name]) if path.suffix == ".py" else ():
            for top in _modules_in(node):
                beside = [*folder.glob(f"{top}.py"), *folder.glob(f"{top}/**/*.py")]
                waiting += beside
                libraries.update([top] * (not beside))
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                waiting += _named(folder, node.value)
    return Sources(files, sorted(libraries))


def _nodes(code: bytes) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):  # it will be reported when it is imported
        yield from ast.walk(ast.parse(code))


def _modules_in(node: ast.AST) -> set[str]:
    names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        names = [node.module]
    return {name.partition(".")[0] for name in names} - {"odearena", *sys.stdlib_module_names}


def _named(folder: Path, text: str) -> list[Path]:
    inside = Path(text).suffix and not Path(text).is_absolute() and ".." not in Path(text).parts
    with suppress(OSError, ValueError):  # most strings are no names
        if inside and (folder / text).is_file():
            return [folder / text]
    return []


@dataclass(frozen=True, kw_only=True)
class BackendRef(Plugin):
    """Unlike the backend, this can be sent to another process, and needs none of its code."""

    source: Path | str  # a backend file, or the value of an entry point
    file: Path  # the source, or its module's
    is_network: bool
    stiff: bool
    is_baseline: bool
    has_program: bool = False
    is_copy: bool = False  # its files have been sent to another machine

    @classmethod
    def of(cls, backend: Plugin, source: Path | str) -> Self:
        file = source if isinstance(source, Path) else sys.modules[_entry(source).module].__file__
        return cls(
            name=str(backend.name),
            description=str(backend.description),
            framework=backend.framework,
            requires=tuple(backend.requires),
            source=source,
            file=Path(file or ""),
            is_network=not isinstance(backend, Backend),
            stiff=isinstance(backend, Backend) and bool(backend.stiff),
            is_baseline=isinstance(backend, Backend) and bool(backend.floor),
            has_program=isinstance(backend, Backend)
            and bool(backend.program)
            and _is_builtin(file),
        )

    def load(self) -> Plugin:
        """It runs the backend's file, so it is for workers."""
        return _load(self.source)[self.name]

    @property
    def is_builtin(self) -> bool:
        return _is_builtin(self.file)

    def device_for(self, asked: str) -> str:
        """The kind that its process needs."""
        return "cpu" if self.framework == "numpy" else asked

    def sources(self) -> Sources:
        """As they were when the command first asked."""
        files, imported = _sources(self.file)
        module = [_entry(self.source).module] if isinstance(self.source, str) else []
        return Sources(files, [*imported, *module])

    def digest(self, installed: dict[str, str]) -> str:
        """Of its code, and of the versions of what it runs on."""
        return digest(self.name, self.sources().files, part_of(installed, libraries([self])))

    def fingerprints(self, paths: Mapping[str, str], started: float) -> list[Fingerprint]:
        """Fingerprints the packages that a worker imported, which `paths` has by their names.

        A worker that was lost names none, so the backend's own imports are looked up too. The files
        that `digest` covers are left out, since they may lie elsewhere next time, and so is a
        cluster's copy of the backend's folder.
        """
        tops = {name.partition(".")[0] for name in libraries([self])}
        known = {name: path for name in sorted(tops) if (path := located(name))}
        covered = {self.file.parent / name for name in self.sources().files}
        if self.is_copy:
            covered |= {parent for file in covered for parent in file.parents}
        own = (known | dict(paths)).items()
        wanted = {name: x for name, x in own if name != "odearena" and Path(x) not in covered}
        return fingerprints(wanted, started)

    def require_unchanged(self) -> None:
        """A process that starts after an edit would run other code than the work is keyed by."""
        files = self.sources().files if isinstance(self.source, Path) else {}
        for name in (name for name in files if name.endswith(".py")):
            file = self.file.parent / name
            if not file.is_file() or file.read_bytes() != files[name]:
                raise StoppedError(f"{file}: was changed while it was being measured")


def _is_builtin(file: Path | str | None) -> bool:
    return Path(file or "").parent == builtin_folder("backends")


def libraries(backends: Iterable[BackendRef]) -> list[str]:
    """Those that they declare, and those that their files import."""
    return sorted({name for ref in backends for name in modules_of(ref) + ref.sources().libraries})


def declared_in(source: Path | str) -> list[BackendRef]:
    """It runs that code."""
    return [BackendRef.of(backend, source) for backend in _load(source).values()]


def forget_files() -> None:
    _load.cache_clear()
    _sources.cache_clear()


def _entry(value: str) -> importlib.metadata.EntryPoint:
    return importlib.metadata.EntryPoint("", value, ENTRY_POINTS)


def _imported(source: Path | str) -> Any:
    if isinstance(source, str):
        return _entry(source).load()
    if source.parent != builtin_folder("backends") and len(_sources(source).files) > 1:
        sys.path.append(str(source.parent))  # last, so that no file beside it hides a library
    name = f"odearena_backend_{hashlib.sha256(bytes(source)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _load(file: Path | str) -> dict[str, Plugin]:
    try:
        loaded = _imported(file)
    except (Exception, SystemExit) as error:
        advice = "; import the library inside build" if isinstance(error, ImportError) else ""
        raise InputError(f"{file}: cannot be loaded: {one_line(error)}{advice}") from None
    backends = [loaded] if isinstance(loaded, Plugin) else getattr(loaded, "BACKENDS", loaded)
    is_list = isinstance(backends, list | tuple)
    if not (is_list and backends and all(isinstance(each, Plugin) for each in backends)):
        raise InputError(f"{file}: should define BACKENDS, a list of odearena.Backend")
    for backend in backends:
        if backend.framework not in get_args(Framework):
            advice = suggest(str(backend.framework), get_args(Framework))
            raise InputError(f"{file}: unknown framework {backend.framework!r}; {advice}")
    by_name = {backend.name: backend for backend in backends}
    if len(by_name) < len(backends):
        raise InputError(f"{file}: two of its backends have the same name")
    return by_name
