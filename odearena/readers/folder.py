"""Which files are PEtab problems, and the problems in a folder."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from odearena.base.errors import InputError
from odearena.readers.text import read_text

# What a problem has at the start of a line, and other files of its kind do not.
_MARKS = {
    ".yaml": r"""["']?format_version""",
    ".yml": r"""["']?format_version""",
    ".toml": r"\[?observe\b",
}


def is_petab(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def name_of(path: Path) -> str:
    """PEtab's own tools call every problem's file problem.yaml."""
    is_generic = is_petab(path) and path.stem == "problem"
    return (is_generic and path.absolute().parent.name) or path.stem


def problems_in(folder: Path) -> dict[str, Path]:
    """At any depth, by name. Python files are left alone, since reading one would run it."""
    files = [path for path in sorted(folder.rglob("*")) if _is_problem(path, folder)]
    if not files:
        raise InputError(f"{folder}: there is no PEtab problem or problem file in this folder")
    counts = Counter(map(name_of, files))
    return {
        name_of(path) if counts[name_of(path)] == 1 else path.relative_to(folder).as_posix(): path
        for path in files
    }


def _is_problem(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    if is_hidden or path.suffix.lower() not in _MARKS or not path.is_file():
        return False
    with suppress(InputError):
        return bool(re.search(rf"(?m)^\s*{_MARKS[path.suffix.lower()]}", read_text(path)))
    return True  # so that its fault is reported
