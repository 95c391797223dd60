"""The packages that a worker imported, and digests by which a later change in them is noticed."""

import hashlib
import importlib.util
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from odearena.store.provenance import OURS, digest, versions

StillCurrent = Callable[[Collection["Fingerprint"]], set["Fingerprint"]]
_Files = dict[str, os.stat_result]

_NOT_LIBRARIES = ("__", "odearena_", "test_", "conftest")
COMPILED = re.compile(r"\.(pyd|dll|dylib|so(\.\d+)*)$")
_CODE = re.compile(rf"\.py$|{COMPILED.pattern}")
_SYSTEM_FOLDERS = ("/lib", "/usr/lib", "C:\\Windows", "C:\\WINDOWS")
# Of a large installed binary, only this many bytes at each end are read. A linker writes the
# identity of each build there.
_END = 1_000_000
_NEVER_CURRENT = "changed while it was in use"


class Fingerprint(NamedTuple):
    """The state of a package's files."""

    name: str
    path: str  # empty if Python finds the package by its name
    digest: str


def imported(
    already: Collection[str], error: BaseException | None = None
) -> dict[str, dict[str, str]]:
    """The path and version of each package that this process has imported since `already`.

    A module that lies outside its package's folder is listed by itself, and so is a shared library
    that lies outside all of them. `error` tells of any package whose import has failed.
    """
    modules = dict(_being_imported(error))
    for name in {*sys.modules} - {*already} | {*OURS}:
        modules[name] = _namespace_of(name)
    files = {
        name: file
        for name, module in modules.items()
        if isinstance(file := module.get("__file__"), str) and module.get("__name__") == name
    }
    found = {}
    for name in sorted(filter(_is_library, files)):
        if not _lies_in_its_package(name, files) and os.path.exists(files[name]):  # noqa: PTH110
            version = modules[name].get("__version__")
            known = version if isinstance(version, str) else _version(name)
            found[name] = {"path": _whole_package(files[name]), "version": str(known)}
    packages = [each["path"] for each in found.values()]
    for file in _shared_libraries():
        if not any(map(file.is_relative_to, packages)):
            found[file.name] = {"path": str(file), "version": ""}
    return found


def _namespace_of(module: str) -> dict[str, Any]:
    """A lazy module would import more if it were asked for an attribute."""
    return getattr(sys.modules.get(module), "__dict__", {})


def _is_library(name: str) -> bool:
    top = name.partition(".")[0]
    is_part_of_ours = top == "odearena" and name != top
    return not (is_part_of_ours or top.startswith(_NOT_LIBRARIES) or top in sys.stdlib_module_names)


def _lies_in_its_package(name: str, files: Mapping[str, str]) -> bool:
    """A namespace package has no folder of its own, so the packages within it count as the top."""
    parent = name
    while parent := parent.rpartition(".")[0]:
        outer = files.get(parent) or _namespace_of(parent).get("__file__")
        if isinstance(outer, str) and files[name].startswith(outer.rpartition(os.sep)[0] + os.sep):
            return True
    return False


def _being_imported(error: BaseException | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Python forgets a module whose import has failed, but the traceback still has it."""
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "<module>":
                yield frame.f_globals.get("__name__", ""), frame.f_globals
        if isinstance(error, SyntaxError) and error.filename:
            name = Path(_whole_package(error.filename)).stem
            yield name, {"__name__": name, "__file__": error.filename}
        error = error.__context__


@cache
def _version(name: str) -> str:
    return versions([name]).get(name, "")


def _shared_libraries() -> Iterator[Path]:
    """Those that are loaded, as by ctypes, and belong neither to the system nor to this Python."""
    process: Any = psutil.Process()
    others = (*_SYSTEM_FOLDERS, sys.base_prefix + os.sep, sys.prefix + os.sep)
    with suppress(psutil.Error, OSError, AttributeError):  # macOS does not tell
        for name in {each.path for each in process.memory_maps()}:
            is_own = _CODE.search(name) and not name.startswith(others)
            if is_own and not is_installed_copy(Path(name)) and Path(name).is_file():
                yield Path(name)


def _whole_package(file: str) -> str:
    path = Path(file)
    return os.path.realpath(path.parent if path.name.startswith("__init__.") else path)


def located(name: str) -> str:
    """Where this process would import the package from, or nothing. It imports none to find out."""
    top, *below = name.split(".")
    with suppress(ImportError, ValueError, AttributeError):
        spec = importlib.util.find_spec(top)
        if spec and not below and spec.has_location and spec.origin:
            return _whole_package(spec.origin)
        for folder in (spec.submodule_search_locations or ()) if spec and below else ():
            for file in (
                Path(folder, *below, "__init__.py"),
                Path(folder, *below).with_suffix(".py"),
            ):
                if file.is_file():
                    return _whole_package(str(file))
    return ""


def fingerprints(paths: Mapping[str, str], started: float) -> list[Fingerprint]:
    """`paths` says where a worker imported each package from, and `started` when it began."""
    found = []
    for name, path in paths.items():
        own = "" if path == located(name) else path
        files = _files_in(path)
        newer = [facts.st_mtime > started for facts in files.values()]
        is_temporary = Path(path).is_relative_to(Path(tempfile.gettempdir()).resolve())
        if own and is_temporary and all(newer):  # the worker has generated it
            continue
        state = _NEVER_CURRENT if any(newer) else _digest(name, own, {path: files})
        found.append(Fingerprint(name, own, state))
    return found


def stored_fingerprints(facts: Mapping[str, Any]) -> set[Fingerprint]:
    """The fingerprints in an outcome's details, or in the result of a study's task."""
    return {Fingerprint(*each) for each in facts.get("code", ())}


def still_current(stored: Collection[Fingerprint]) -> set[Fingerprint]:
    """Those that describe what a worker on this machine would import now."""
    importlib.invalidate_caches()
    return {each for each in set(stored) if each.digest == _digest(each.name, each.path, {})}


def _digest(name: str, path: str, listed: Mapping[str, _Files]) -> str:
    """A package of that name on Python's own path counts too, since it may now come first.

    `listed` has the files of any place that has just been looked at.
    """
    content = []
    for place in (str(Path(each).expanduser()) for each in (path, located(name)) if each):
        for file, facts in sorted((listed.get(place) or _files_in(place)).items()):
            content.append((file[len(place) :], _of_file(file, facts.st_size, facts.st_ctime_ns)))
    return digest(content)


def is_installed_copy(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _files_in(package: str) -> _Files:
    """All files of a package that is edited in place, and the code of an installed one.

    There may be thousands, so their paths are plain strings.
    """
    only_code = is_installed_copy(Path(package))
    files = [package] if Path(package).is_file() else []
    for folder, folders, names in os.walk(package):
        folders[:] = [each for each in folders if not each.startswith((".", "__pycache__"))]
        wanted = filter(_CODE.search, names) if only_code else names
        files += [f"{folder}{os.sep}{name}" for name in wanted if not name.startswith(".")]
    found = {}
    for file in files:
        with suppress(OSError):
            found[file] = os.stat(file)  # noqa: PTH116
    return found


@cache
def _of_file(file: str, size: int, changed_at: int) -> str:
    """The last two arguments keep an edited file's digest from being taken from the cache."""
    with suppress(OSError), Path(file).open("rb") as stream:
        if size > 2 * _END and is_installed_copy(Path(file)):
            start = stream.read(_END)
            stream.seek(-_END, os.SEEK_END)
            return digest(size, start, stream.read())
        return hashlib.file_digest(stream, "sha256").hexdigest()
    return "unreadable"
