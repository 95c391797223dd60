"""Writing files so that a reader never sees half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from odearena.errors import WriteError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Gives an error in the block the name of the file."""
    try:
        yield
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from None


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as stream:
                data = content.encode(errors="replace") if isinstance(content, str) else content
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_drafts(folder: Path) -> None:
    """Those of a process that was killed while it wrote."""
    for draft in [*folder.glob(".*.part"), *folder.glob("*/.*.part")]:
        draft.unlink()
