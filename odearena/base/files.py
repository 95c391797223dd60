"""Writing files so that a reader never sees half of one, and no file of a user's is lost."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

from odearena.base.errors import InputError, WriteError
from odearena.base.inputs import is_input, require_no_input
from odearena.base.ledger import ledger_of

_DRAFT = ".odearena.part"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Gives an error in the block the name of the file."""
    try:
        yield
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from None


def write_atomically(path: Path, content: str | bytes, *, mode: int = 0o666) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}{_DRAFT}")
    try:
        with writing(path):
            before_writing(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(draft, "wb", opener=partial(os.open, mode=mode)) as stream:
                data = content.encode(errors="replace") if isinstance(content, str) else content
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def before_writing(path: Path) -> None:
    """Refuses to replace an input or a user's file, and otherwise notes the file as odearena's."""
    require_no_input(path)
    require_not_users(path)
    if ledger := ledger_of(path):
        ledger.enter(path)


def require_not_users(path: Path) -> None:
    if is_users(path):
        raise InputError(f"{path}: odearena did not write this file, and would replace it; move it")


def is_users(path: Path) -> bool:
    """Whether it lies in the folder of a command's results, and odearena did not write it."""
    ledger = ledger_of(path)
    return ledger is not None and path not in ledger and os.path.lexists(path)


def numbered(path: Path) -> Iterator[Path]:
    """The path, and then others like it, for a file whose name may be taken."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in count(2))


def free_name(path: Path) -> Path:
    """The path, or a numbered one if a user's file has that name."""
    return next(each for each in numbered(path) if not is_users(each))


def remove_own(paths: Iterable[Path]) -> None:
    """Removes those of the files that odearena wrote, and that the command has not read."""
    paths = [path for path in paths if not is_input(path)]
    if paths and (ledger := ledger_of(paths[0])):
        with writing(ledger.folder):
            ledger.remove(paths)


def remove_drafts(folder: Path) -> None:
    """Removes what a process left when it was killed while it wrote."""
    for draft in [*folder.glob(f".*{_DRAFT}"), *folder.glob(f"*/.*{_DRAFT}")]:
        draft.unlink()
