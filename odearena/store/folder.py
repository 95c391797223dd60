"""The folder that a run or a study is written to, and the kinds of file in it."""

import json
import math
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib.resources.abc import Traversable
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from odearena.errors import InputError
from odearena.files import write_atomically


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
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
            stack.callback(_unlink, folder / ".lock")
        except filelock.Timeout:
            advice = "wait for it, or choose another --out"
            raise InputError(f"{folder}: another odearena is writing here; {advice}") from None
        except OSError as error:
            raise InputError(f"{folder}: cannot hold the results: {error.strerror}") from None
        yield


def _unlink(lock: Path) -> None:
    with suppress(OSError):  # on Windows it is still open, and filelock removes it
        lock.unlink()


def holds_earlier(folder: Path, kind: str, contents: Sequence[str]) -> bool:
    """Whether it has an earlier KIND. Other files under the names of `contents` are refused."""
    marker = folder / f"{kind}.json"
    taken = [path for path in (*(folder / name for name in contents), marker) if path.exists()]
    if taken and not is_ours(marker):
        name = taken[0].name
        raise InputError(f"{folder}: has a {name!r} that is no {kind}'s; choose another --out")
    return bool(taken)


def claim(
    folder: Path, kind: str, about: dict[str, Any], contents: Sequence[str], *, overwrite: bool
) -> None:
    """Writes KIND.json. It removes `contents` only if told to, and only from an earlier KIND."""
    try:
        if holds_earlier(folder, kind, contents) and not overwrite:
            flags = "--resume or --overwrite" if kind in ("run", "study") else "--overwrite"
            advice = f"choose another --out, or add {flags}"
            raise InputError(f"{folder}: holds an earlier {kind}; {advice}")
        remove(*(folder / name for name in contents))
        write_json(folder / f"{kind}.json", about)
    except OSError as error:
        raise InputError(f"{folder}: cannot hold the {kind}: {error.strerror}") from None


def remove(*paths: Path) -> None:
    for path in filter(Path.exists, paths):
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)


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


def strict_json(value: Any) -> Any:
    """With null for NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: strict_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(path: Path, table: pd.DataFrame) -> None:
    safe = table.astype(object).apply(_guard_column).rename(columns=not_a_formula)
    write_atomically(path, safe.to_csv(index=False))


def _guard_column(column: "pd.Series[Any]") -> "pd.Series[Any]":
    return pd.Series([not_a_formula(cell) for cell in column], column.index, dtype=object)


def not_a_formula(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like this."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky else cell


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(strict_json(content), allow_nan=False) + "\n")


def read_json(path: Traversable) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is cut short or damaged: {error}") from None
