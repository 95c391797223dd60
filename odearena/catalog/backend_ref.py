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
from typing import NamedTuple, Self, get_args

from odearena.base.errors import InputError, StoppedError, one_line, suggest
from odearena.base.requirements import builtin_folder
from odearena.model.codegen import Framework
from odearena.programs.contract import Backend, Plugin
from odearena.programs.runtime import modules_of
from odearena.store.imports import Fingerprint, fingerprints, located
from odearena.store.provenance import digest, part_of

ENTRY_POINTS = "odearena.backends"


class BackendSources(NamedTuple):
    """The code that a backend consists of, and the other packages that this code imports."""

    files: dict[str, bytes]  # by their path from the backend's folder; its own comes first
    libraries: list[str]


@cache
def _sources(file: Path) -> BackendSources:
    """Reads a backend file and the files beside it that it needs, without running any.

    A file is needed if the code imports it, or has its name as a string.
    """
    folder = file.parent
    unread = [file]
    files: dict[str, bytes] = {}
    libraries: set[str] = set()
    while unread:
        path = unread.pop()
        name = path.relative_to(folder).as_posix()
        if name in files:
            continue
        files[name] = path.read_bytes()
        if path.suffix != ".py":
            continue
        for node in _syntax_nodes(files[name]):
            for package in _imported_by(node):
                beside = [*folder.glob(f"{package}.py"), *folder.glob(f"{package}/**/*.py")]
                if beside:
                    unread += beside
                else:
                    libraries.add(package)
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                unread += _files_named(folder, node.value)
    return BackendSources(files, sorted(libraries))


def _syntax_nodes(code: bytes) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):  # it will be reported when it is imported
        yield from ast.walk(ast.parse(code))


def _imported_by(node: ast.AST) -> set[str]:
    """Returns the top-level packages that a statement imports, except ours and Python's own."""
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        names = [node.module]
    return {name.partition(".")[0] for name in names} - {"odearena", *sys.stdlib_module_names}


def _files_named(folder: Path, text: str) -> list[Path]:
    """Returns the file within the folder that this string names, as a list of one or none."""
    path = Path(text)
    is_inside = not path.is_absolute() and ".." not in path.parts
    with suppress(OSError, ValueError):  # most strings are no names
        if path.suffix and is_inside and (folder / path).is_file():
            return [folder / path]
    return []


@dataclass(frozen=True, kw_only=True)
class BackendRef(Plugin):
    """What a backend declares, and where to load it from.

    Unlike the backend, this can be sent to another process, and needs none of its code.
    """

    source: Path | str  # a backend file, or the value of an entry point
    file: Path  # the source, or its module's
    is_network: bool
    stiff: bool
    is_baseline: bool
    has_program: bool = False  # for certain; that of a user's backend is known only once built
    # These three are from its `on_functions`. The first is empty if it has none.
    spelling: str = ""
    is_forward: bool = False
    own_steps: bool = False
    is_copy: bool = False  # its files have been sent to another machine

    @classmethod
    def of(cls, backend: Plugin, source: Path | str) -> Self:
        """Describes a backend that has been loaded from this source."""
        file = source if isinstance(source, Path) else sys.modules[_entry(source).module].__file__
        on_functions = backend.on_functions if isinstance(backend, Backend) else None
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
            has_program=isinstance(backend, Backend) and _is_builtin(file),
            spelling=str(on_functions.spelling) if on_functions else "",
            is_forward=bool(on_functions and on_functions.is_forward),
            own_steps=bool(on_functions and on_functions.own_steps),
        )

    def load(self) -> Plugin:
        """Returns the backend itself. That runs its file, so only a worker should call this."""
        return _load(self.source)[self.name]

    @property
    def library(self) -> str:
        """The first word of its name, by which `-b` chooses it with its library's others."""
        return self.name.partition("-")[0]

    @property
    def is_builtin(self) -> bool:
        return _is_builtin(self.file)

    def device_for(self, asked: str) -> str:
        """Returns the kind of device that the backend's process needs when that one is asked."""
        return "cpu" if self.framework == "numpy" else asked

    def sources(self) -> BackendSources:
        """Returns the backend's sources, as they were when the command first asked for them."""
        files, imported = _sources(self.file)
        module = [_entry(self.source).module] if isinstance(self.source, str) else []
        return BackendSources(files, [*imported, *module])

    def digest(self, installed: dict[str, str]) -> str:
        """Returns a digest of the backend's code, and of the versions of what it runs on."""
        return digest(self.name, self.sources().files, part_of(installed, libraries([self])))

    def fingerprints(self, paths: Mapping[str, str], started: float) -> list[Fingerprint]:
        """Fingerprints the packages that a worker imported, which `paths` has by their names.

        A worker that was lost names none, so the backend's own imports are looked up too. The files
        that `digest` covers are left out, since they may lie elsewhere next time, and so is a
        cluster's copy of the backend's folder.
        """
        packages = {name.partition(".")[0] for name in libraries([self])}
        looked_up = {name: path for name in sorted(packages) if (path := located(name))}
        covered = {self.file.parent / name for name in self.sources().files}
        if self.is_copy:
            covered |= {parent for file in covered for parent in file.parents}
        wanted = {
            name: path
            for name, path in (looked_up | dict(paths)).items()
            if name != "odearena" and Path(path) not in covered
        }
        return fingerprints(wanted, started)

    def require_unchanged(self) -> None:
        """Raises StoppedError if the backend's code has been edited since it was first read.

        A process that starts after an edit would run other code than the work is keyed by.
        """
        if not isinstance(self.source, Path):
            return
        for name, content in self.sources().files.items():
            file = self.file.parent / name
            if name.endswith(".py") and (not file.is_file() or file.read_bytes() != content):
                raise StoppedError(f"{file}: was changed while it was being measured")


def _is_builtin(file: Path | str | None) -> bool:
    return Path(file or "").parent == builtin_folder("backends")


def libraries(backends: Iterable[BackendRef]) -> list[str]:
    """Returns the libraries that the backends declare, and those that their files import."""
    return sorted({name for ref in backends for name in modules_of(ref) + ref.sources().libraries})


def declared_in(source: Path | str) -> list[BackendRef]:
    """Runs a backend file or an entry point, and returns the backends that it declares."""
    return [BackendRef.of(backend, source) for backend in _load(source).values()]


def forget_files() -> None:
    """Makes the next use of each backend file read it again."""
    _load.cache_clear()
    _sources.cache_clear()


def _entry(value: str) -> importlib.metadata.EntryPoint:
    return importlib.metadata.EntryPoint("", value, ENTRY_POINTS)


def _import_source(source: Path | str) -> object:
    """Returns the module of a backend file, or whatever an entry point names."""
    if isinstance(source, str):
        return _entry(source).load()
    if not _is_builtin(source) and len(_sources(source).files) > 1:
        sys.path.append(str(source.parent))  # last, so that no file beside it hides a library
    name = f"odearena_backend_{hashlib.sha256(bytes(source)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


@cache
def _load(file: Path | str) -> dict[str, Plugin]:
    """Returns the backends of a file or an entry point by name, or says what is wrong with it."""
    try:
        loaded = _import_source(file)
    except (Exception, SystemExit) as error:
        advice = "; import the library inside build" if isinstance(error, ImportError) else ""
        raise InputError(f"{file}: cannot be loaded: {one_line(error)}{advice}") from None
    backends = [loaded] if isinstance(loaded, Plugin) else getattr(loaded, "BACKENDS", loaded)
    if not (
        isinstance(backends, list | tuple)
        and backends
        and all(isinstance(backend, Plugin) for backend in backends)
    ):
        raise InputError(f"{file}: should define BACKENDS, a list of odearena.Backend")
    for backend in backends:
        if backend.framework not in get_args(Framework):
            advice = suggest(str(backend.framework), get_args(Framework))
            raise InputError(f"{file}: unknown framework {backend.framework!r}; {advice}")
    by_name = {backend.name: backend for backend in backends}
    if len(by_name) < len(backends):
        raise InputError(f"{file}: two of its backends have the same name")
    return by_name
