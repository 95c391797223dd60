"""A backend's code: its file, the modules beside it that it imports, and the libraries."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Sources(NamedTuple):
    files: dict[str, bytes]  # by their path from the backend's folder; its own comes first
    libraries: list[str]


def sources_of(file: Path) -> Sources:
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
            for top in _imported(node):
                beside = [*folder.glob(f"{top}.py"), *folder.glob(f"{top}/**/*.py")]
                waiting += beside
                libraries.update([top] * (not beside))
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                waiting += _named(folder, node.value)
    return Sources(files, sorted(libraries))


def _nodes(code: bytes) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):  # it will be reported when it is imported
        yield from ast.walk(ast.parse(code))


def _imported(node: ast.AST) -> set[str]:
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
