"""The packages that a worker imported, and digests by which a later change in them is noticed."""

import hashlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from odearena.store.provenance import OURS, digest, versions

StillCurrent = Callable[[Collection["Fingerprint"]], set["Fingerprint"]]

_NOT_LIBRARIES = ("__", "odearena_", "test_", "conftest")
_CODE = re.compile(r"\.(py|pyd|dll|dylib|so(\.\d+)*)$")
_LARGE = 4_000_000  # bytes, from which an installed binary is known by its size alone
_NEVER_CURRENT = "changed while it was in use"


class Fingerprint(NamedTuple):
    """The state of a package's files."""

    name: str
    path: str  # empty if Python finds the package by its name
    digest: str


def imported(already: Collection[str]) -> dict[str, dict[str, str]]:
    """The path and version of each package that this process has imported since `already`.

    A namespace package may lie in several places, so the packages within it are listed instead.
    """
    names = {name for name in list(sys.modules) if name not in already} | {*OURS}
    outermost = (name for name in sorted(names) if _is_outermost(name))
    return {name: origin for name in outermost if (origin := _origin(name))}


def _is_outermost(name: str) -> bool:
    if name.startswith(_NOT_LIBRARIES) or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    while name := name.rpartition(".")[0]:
        if _attributes(name).get("__file__"):
            return False
    return True


def _attributes(name: str) -> dict[str, object]:
    """A lazy module would import more if it were asked for an attribute."""
    return getattr(sys.modules.get(name), "__dict__", {})


@cache
def _origin(name: str) -> dict[str, str] | None:
    module = _attributes(name)
    file = module.get("__file__")
    if not isinstance(file, str) or module.get("__name__") != name or not Path(file).exists():
        return None
    version = module.get("__version__")
    known = version if isinstance(version, str) else versions([name]).get(name, "")
    return {"path": _whole_package(file), "version": str(known)}


def _whole_package(file: str) -> str:
    path = Path(file)
    return os.path.realpath(path.parent if path.name.startswith("__init__.") else path)


def located(name: str) -> str:
    """Where this process would import the package from. It is empty if there is none."""
    with suppress(ImportError, ValueError, AttributeError):
        if (spec := importlib.util.find_spec(name)) and spec.has_location and spec.origin:
            return _whole_package(spec.origin)
    return ""


def fingerprints(paths: Mapping[str, str], started: float) -> list[Fingerprint]:
    """`paths` says where a worker imported each package from, and `started` when it began."""
    found = []
    for name, path in paths.items():
        own = "" if path == located(name) else path
        newer = [facts.st_mtime > started for _, facts in _files_in(Path(path))]
        is_temporary = Path(path).is_relative_to(Path(tempfile.gettempdir()).resolve())
        if own and is_temporary and all(newer):  # the worker has generated it
            continue
        found.append(Fingerprint(name, own, _NEVER_CURRENT if any(newer) else _digest(name, own)))
    return found


def stored_fingerprints(facts: Mapping[str, Any]) -> set[Fingerprint]:
    """The fingerprints in an outcome's details, or in the result of a study's task."""
    return {Fingerprint(*each) for each in facts.get("code", ())}


def still_current(stored: Collection[Fingerprint]) -> set[Fingerprint]:
    """Those that describe what a worker on this machine would import now."""
    importlib.invalidate_caches()
    return {each for each in set(stored) if each.digest == _digest(each.name, each.path)}


def _digest(name: str, path: str) -> str:
    """A package of that name on Python's own path counts too, since it may now come first."""
    places = [Path(each).expanduser() for each in (path, located(name)) if each]
    return digest(
        [
            (file.relative_to(place).as_posix(), _of_file(file, facts.st_size, facts.st_ctime_ns))
            for place in places
            for file, facts in sorted(_files_in(place))
        ]
    )


def is_installed_copy(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _files_in(package: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """All files of a package that is edited in place, and the code of an installed one."""
    only_code = is_installed_copy(package)
    files = [package] if package.is_file() else []
    for folder, folders, names in os.walk(package):
        folders[:] = [each for each in folders if not each.startswith((".", "__pycache__"))]
        wanted = filter(_CODE.search, names) if only_code else names
        files += [Path(folder, name) for name in wanted if not name.startswith(".")]
    for file in files:
        with suppress(OSError):
            yield file, file.stat()


@cache
def _of_file(file: Path, size: int, changed_at: int) -> str:
    """The last two arguments keep an edited file's digest from being taken from the cache."""
    if size > _LARGE and is_installed_copy(file):
        return str(size)
    with suppress(OSError), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
    return "unreadable"
