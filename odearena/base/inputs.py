"""The files that a command has read. None of them may be replaced by what it writes."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError

# By device and inode, since one file can have many names.
Inputs = dict[tuple[int, int], Path]

_collecting: list[Inputs] = []
_watching: list[None] = []  # an entry for each block of a user's code that is running
_LIBRARIES = tuple(each + os.sep for each in {sys.prefix, sys.base_prefix} if Path(each).name)


@contextmanager
def collected_inputs() -> Iterator[Inputs]:
    """Gives the inputs that are noted within the block, and protects them until it ends."""
    found: Inputs = {}
    _collecting.append(found)
    try:
        yield found
    finally:
        _collecting[:] = [each for each in _collecting if each is not found]


def note_inputs(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError, ValueError):
            facts = path.stat()
            for inputs in _collecting:
                inputs[facts.st_dev, facts.st_ino] = path.absolute()


def is_input(path: Path) -> bool:
    with suppress(OSError, ValueError):
        facts = path.stat()
        known = filter(None, (each.get((facts.st_dev, facts.st_ino)) for each in _collecting))
        return path.is_file() and any(map(path.samefile, known))  # an inode can be used again
    return False


def require_no_input(path: Path) -> None:
    if is_input(path):
        raise InputError(
            f"{path}: is an input of this command, and would be replaced; write somewhere else"
        )


@contextmanager
def noting_opened_files() -> Iterator[None]:
    """Notes each file that Python opens for reading, as a problem's code does with its weights."""
    _add_audit_hook()
    _watching.append(None)
    try:
        yield
    finally:
        _watching.pop()


@cache
def _add_audit_hook() -> None:
    """Python cannot remove a hook, so there is only one, which does nothing outside the blocks."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _watching:
            return
        file, _, flags = arguments
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC)
        if is_read and isinstance(file, str | bytes | os.PathLike):
            name = os.fsdecode(file)
            if not (name.startswith(_LIBRARIES) and name.endswith((".py", ".pyc"))):
                note_inputs([Path(name)])

    sys.addaudithook(hook)
