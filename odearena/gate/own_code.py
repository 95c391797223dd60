"""Makes sure that each side of the gate ran its own code. If not, nothing was compared."""

import os
import re
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from odearena.base.errors import InputError
from odearena.gate import checkout
from odearena.gate.side import Side
from odearena.gate.version import Version
from odearena.store.imports import COMPILED

_INSTALL = 'give each side its own with --install, as in --install "pip install ."'


def require_own_code(base: Side, head: Side, backend_files: Collection[Path]) -> None:
    """`backend_files` are those that the sides were told to use, wherever they lie."""
    for side, other in ((base, head), (head, base)):
        for name, path in side.imported.items():
            if name == "odearena" or _is_helper(path, backend_files, side, other):
                continue
            if side.version.owns(path):
                _require_built(name, path, side)
            elif cause := _foreign(name, path, side.version, other):
                raise InputError(
                    f"the {side.version.side} imported {name} from {path}, so a change in it "
                    f"cannot be seen: {cause}"
                )


def _require_built(name: str, path: Path, side: Side) -> None:
    """Without its compiled part, a library fails on both sides, or falls back to other code."""
    version = side.version
    original = version.original(path)
    if version.root is None or original == path or not original.is_dir():
        return
    reasons = " ".join(row.worst.reason for row in side.run.measurements.values())
    for file in checkout.ignored_files(version.root, f":(literal){original}"):
        is_missed = file.suffix == ".py" and re.search(rf"[.']{re.escape(file.stem)}'", reasons)
        if (is_missed or COMPILED.search(file.name)) and not version.place(file).exists():
            raise InputError(
                f"the {version.side}'s copy of {name} lacks {file.relative_to(version.root)}, "
                f"which git ignores, so a change in it cannot be seen; {_INSTALL}"
            )


def require_some_difference(base: Side, head: Side) -> None:
    """Two Pythons share the working tree, so they must differ in something that is imported."""
    before, after = (side.imported | {"odearena": Path()} for side in (base, head))
    if base.version.root is None and base.imported and before == after:
        raise InputError(
            f"{base.version} and {head.version} imported all their packages from the same places, "
            "so there is nothing to compare; install the other version of a library in one of them"
        )


def _is_helper(path: Path, backend_files: Collection[Path], side: Side, other: Side) -> bool:
    """Whether it came with a backend file from elsewhere, and the side has no other copy of it."""
    if not side.version.root or side.version.owns(path):
        return False
    own = side.version.place(other.version.original(path))
    is_beside = any(path.parent == file.parent for file in backend_files)
    return is_beside and (not own.exists() or _sources(own) == _sources(path))


def _foreign(name: str, path: Path, version: Version, other: Side) -> str:
    """Why the side should not have taken the package from there. It is empty if it may."""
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

    The source of a compiled module can lie anywhere, so such a package always may.
    A folder of tests may be named after a library, so half of the modules' names must agree too.
    """
    if not (version.copy and other.copy):
        return None
    modules = {file.name for file in imported.glob("*.py")}
    is_compiled = any(COMPILED.search(file.name) for file in imported.glob("*"))
    for found in _outermost(version.copy).get(imported.name, []):
        place = found.relative_to(version.copy)
        is_alike = 2 * sum((found / name).exists() for name in modules) >= len(modules)
        is_alike &= found.is_dir() == imported.is_dir()
        if is_alike and (is_compiled or _sources(found) != _sources(other.copy / place)):
            return place
    return None


@lru_cache(maxsize=2)
def _outermost(copy: Path) -> dict[str, list[Path]]:
    """The files and folders of a clone that lie in no package, by their names."""
    found: dict[str, list[Path]] = {}
    for folder, folders, files in os.walk(copy):
        folders[:] = [name for name in folders if name != ".git"]
        for name in [] if "__init__.py" in files else [*folders, *files]:
            found.setdefault(name, []).append(Path(folder, name))
    return found


def _sources(package: Path) -> dict[Path, bytes]:
    files = filter(Path.is_file, [package, *package.rglob("*")])
    return {f.relative_to(package): f.read_bytes() for f in files if "__pycache__" not in f.parts}
