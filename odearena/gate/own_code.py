"""Checks what each side imported. If a side did not run its own code, nothing was compared."""

import os
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path

from odearena.base.errors import InputError
from odearena.gate import checkout
from odearena.gate.side import Side
from odearena.gate.version import Version
from odearena.store.imports import COMPILED

_INSTALL = 'give each side its own with --install, as in --install "pip install ."'


def require_own_code(base: Side, head: Side, backend_files: Collection[Path]) -> None:
    """Raises InputError if a side imported a package from a place that hides its changes.

    `backend_files` are those that the sides were told to use, wherever they lie.
    """
    for side, other in ((base, head), (head, base)):
        for name, path in side.imported.items():
            if name == "odearena" or _came_with_backend(path, backend_files, side, other):
                continue
            if side.version.owns(path):
                _require_built(name, path, side)
            elif cause := _why_foreign(name, path, side.version, other):
                raise InputError(
                    f"the {side.version.side} imported {name} from {path}, so a change in it "
                    f"cannot be seen: {cause}"
                )


def require_some_difference(base: Side, head: Side) -> None:
    """Two Pythons share the working tree, so they must differ in something that is imported."""
    if base.version.root or not base.imported:
        return
    names = (base.imported.keys() | head.imported.keys()) - {"odearena"}
    if all(base.imported.get(name) == head.imported.get(name) for name in names):
        raise InputError(
            f"{base.version} and {head.version} imported all their packages from the same places, "
            "so there is nothing to compare; install the other version of a library in one of them"
        )


def notes_on_imports(base: Side, head: Side) -> Iterator[str]:
    """A note for each package that differs between the sides. run.json lists all packages."""
    before = _origins(base)
    after = _origins(head)
    # The refs already say which odearena each side has.
    provided = (base.version.provides | head.version.provides) - {"odearena"}
    for name in sorted(before.keys() & after.keys()):
        old = before[name]
        new = after[name]
        if old["version"] != new["version"] or (name in provided and old != new):
            yield f"Imported {name}: base {_shown(old)}; head {_shown(new)}"


def sameness_warnings(base: Side, head: Side, *, has_environments: bool) -> Iterator[str]:
    """Warns if the sides seem to be the same.

    `has_environments` says that the user meant them to differ in what is installed.
    """
    before = _origins(base)
    after = _origins(head)
    libraries = (before.keys() | after.keys()) - {"odearena"}
    has_same_libraries = all(before.get(name) == after.get(name) for name in libraries)
    if has_environments and before and has_same_libraries:
        yield "No backend imported anything that differs between the sides' environments."

    base_commit = base.run.about["commit"]
    head_commit = head.run.about["commit"]
    is_same_commit = base_commit.get("id") == head_commit.get("id")
    is_clean = not base_commit.get("dirty") and not head_commit.get("dirty")
    has_same_versions = all(
        before[name]["version"] == after[name]["version"] for name in before.keys() & after.keys()
    )
    if base.version.root and is_same_commit and is_clean and has_same_versions:
        yield "Both sides are the same commit; name another with --base."


def _origins(side: Side) -> dict[str, dict[str, str]]:
    """The `path` and the `version` of each package that the side imported."""
    return dict(side.run.about.get("imported", {}))


def _shown(origin: dict[str, str]) -> str:
    return f"{origin['version'] or 'no version'} from {origin['path']}"


def _require_built(name: str, path: Path, side: Side) -> None:
    """Raises InputError if the side's copy of a package lacks a file that a build makes.

    Without such a file, a library fails on both sides, or falls back to other code.
    """
    version = side.version
    original = version.original(path)
    if version.root is None or original == path or not original.is_dir():
        return
    reasons = " ".join(row.worst.reason for row in side.run.measurements.values())
    for file in checkout.ignored_files(version.root, f":(literal){original}"):
        # An ImportError names its module as 'module' or as 'package.module'.
        is_missed = file.suffix == ".py" and re.search(rf"[.']{re.escape(file.stem)}'", reasons)
        is_needed = is_missed or COMPILED.search(file.name)
        if is_needed and not version.place(file).exists():
            raise InputError(
                f"the {version.side}'s copy of {name} lacks {file.relative_to(version.root)}, "
                f"which git ignores, so a change in it cannot be seen; {_INSTALL}"
            )


def _came_with_backend(
    path: Path, backend_files: Collection[Path], side: Side, other: Side
) -> bool:
    """Whether a module lies beside a backend file from elsewhere, and hides none of the side's."""
    if not side.version.root or side.version.owns(path):
        return False
    if not any(path.parent == file.parent for file in backend_files):
        return False
    own_copy = side.version.place(other.version.original(path))
    return not own_copy.exists() or _contents(own_copy) == _contents(path)


def _why_foreign(name: str, path: Path, version: Version, other: Side) -> str:
    """Says why the side should not have taken the package from there. It is empty if it may."""
    if version.is_in_working_tree(path):
        return f"that is your working tree, and not the {version.side}'s copy; {_INSTALL}"
    if other.version.copy and path.is_relative_to(other.version.copy):
        return f"that is the {other.version.side}'s copy; {_INSTALL}"
    is_shared = other.imported.get(name) == path
    if name in version.installed and is_shared and not path.is_relative_to(version.site):
        return f"it hides the one in {version.site}; take it off PYTHONPATH, or uninstall it"
    if name in version.built_from_repository:
        return f"that was installed from this repository once, for both sides; {_INSTALL}"
    if source := _changed_source(path, version, other.version):
        return f"the repository has that library in {source}; {_INSTALL}"
    return ""


def _changed_source(imported: Path, version: Version, other: Version) -> Path | None:
    """The place of the same package in the repository, if the two versions may differ in it.

    The source of a compiled module can lie anywhere, so they may always differ in such a package.
    """
    if not (version.copy and other.copy):
        return None
    is_compiled = any(COMPILED.search(file.name) for file in imported.glob("*"))
    for candidate in _outside_packages(version.copy).get(imported.name, []):
        if not _is_source_of(imported, candidate):
            continue
        place = candidate.relative_to(version.copy)
        if is_compiled or _contents(candidate) != _contents(other.copy / place):
            return place
    return None


def _is_source_of(imported: Path, candidate: Path) -> bool:
    """A folder of tests may be named after a library, so half of the modules must be there too."""
    if candidate.is_dir() != imported.is_dir():
        return False
    modules = [file.name for file in imported.glob("*.py")]
    present = [name for name in modules if (candidate / name).exists()]
    return 2 * len(present) >= len(modules)


@lru_cache(maxsize=2)
def _outside_packages(clone: Path) -> dict[str, list[Path]]:
    """The files and folders of a clone that lie in no package, by their names."""
    by_name: dict[str, list[Path]] = {}
    for folder, subfolders, files in os.walk(clone):
        subfolders[:] = [name for name in subfolders if name != ".git"]
        if "__init__.py" in files:
            continue
        for name in [*subfolders, *files]:
            by_name.setdefault(name, []).append(Path(folder, name))
    return by_name


def _contents(package: Path) -> dict[Path, bytes]:
    """The bytes of each file of a package or a module, by its path within it."""
    return {
        file.relative_to(package): file.read_bytes()
        for file in [package, *package.rglob("*")]
        if file.is_file() and "__pycache__" not in file.parts
    }
