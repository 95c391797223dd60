"""The folder that a command writes its results to, and the file that says what it holds."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from odearena.base.errors import InputError
from odearena.store.formats import read_json

_LOCK = ".odearena.lock"


def new_folder() -> Path:
    stamp = f"{datetime.now():%Y-%m-%d-%H%M%S}"
    folders = (Path("results", "local", f"{stamp}-{n}" if n > 1 else stamp) for n in count(1))
    while True:
        try:  # it is made at once, or two commands of one second would choose the same
            (folder := next(folders)).mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"{folder}: cannot be made: {error.strerror}; give --out") from None
        return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other commands out. The system lifts the lock when this one ends, however it does."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
            stack.callback(_unlink, folder / _LOCK)
        except filelock.Timeout:
            advice = "wait for it, or choose another --out"
            raise InputError(f"{folder}: another odearena is writing here; {advice}") from None
        except OSError as error:
            raise InputError(f"{folder}: cannot hold the results: {error.strerror}") from None
        yield


def _unlink(lock: Path) -> None:
    with suppress(OSError):  # on Windows it is still open, and filelock removes it
        lock.unlink()


def read_marker(folder: Path, kind: str, format_version: int) -> dict[str, Any]:
    marker = folder / f"{kind}.json"
    if not marker.exists():
        cause = f"it has no {marker.name}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder}: is not a stored {kind}: {cause}")
    about = read_json(marker)
    found = about.get("format") if isinstance(about, dict) else None
    if type(found) is not int:
        raise InputError(f"{marker}: is not that of an odearena {kind}: it names no format")
    if found != format_version:
        advice = "; upgrade odearena" * (found > format_version)
        raise InputError(
            f"{folder}: has format {found}, and this odearena reads {format_version}{advice}"
        )
    assert isinstance(about, dict)
    return about


def is_ours(marker: Path) -> bool:
    try:
        return "odearena" in read_json(marker)["versions"]
    except (InputError, KeyError, TypeError):
        return False


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9+=-]+", "_", text).strip("_=+-")[:80] or "_"
