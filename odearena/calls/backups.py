"""Puts back the files that a script has overwritten, moved or removed before it was stopped.

A script that opens its log or saves a checkpoint, and is then stopped at its first step, would
otherwise leave that in the place of a whole training's results. Files that it adds stay, since they
may be downloads, and so does what it appends.
"""

import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from odearena.base.terminal import tell
from odearena.calls.hooks import ImportHooks
from odearena.store.imports import is_installed_copy

_MOST_NAMED = 3


class Backups:
    """Copies each of the user's files into `folder` before this process first changes it."""

    def __init__(self, folder: Path, hooks: ImportHooks) -> None:
        self._folder = folder
        self._seen: set[Path] = set()
        sys.addaudithook(self._on_event)
        # These libraries open their files without Python.
        hooks.after_import("torch", lambda torch: self._watch(torch, "save", _saved_by_torch))
        hooks.after_import("h5py", lambda h5py: self._watch(h5py.File, "__init__", _opened_by_h5py))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            file, _, flags = arguments
            if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
                self._keep(file)
        elif event == "os.rename":
            self._keep_all(arguments[0])
            self._keep(arguments[1])
        elif event == "os.link":  # which makes a new file without opening it
            self._keep(arguments[1])
        elif event == "os.truncate" or (event == "os.remove" and arguments[1] == -1):
            self._keep(arguments[0])
        elif event == "shutil.rmtree":
            self._keep_all(arguments[0])

    def _keep_all(self, name: Any) -> None:
        """Keeps a file, or every file within a folder."""
        path = Path(os.fsdecode(name))
        is_folder = path.is_dir() and not path.is_symlink()
        for file in path.rglob("*") if is_folder else [path]:
            self._keep(file)

    def _watch(self, owner: ModuleType | type, name: str, file_of: Callable[..., object]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._keep(file_of(*args, **kwargs))
            return original(*args, **kwargs)

        setattr(owner, name, watched)

    def _keep(self, file: object) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path = Path(os.fsdecode(file)).resolve()
        if path in self._seen or path.is_relative_to(self._folder):
            return
        self._seen.add(path)  # also if it is new, since it is then the script's own
        if not path.is_file() or not _is_users(path):
            return
        # A forked child of the script writes here too, so each copy has a record of its own.
        copy = self._folder / uuid.uuid4().hex
        shutil.copy2(path, copy)
        copy.with_suffix(".json").write_text(json.dumps(str(path)))


def _saved_by_torch(obj: object = None, f: object = None, *_: object, **__: object) -> object:
    return f


def _opened_by_h5py(
    _: object, name: object = None, mode: str = "r", *__: object, **___: object
) -> object:
    return None if mode == "r" else name


def _is_users(path: Path) -> bool:
    """Caches and locks belong to the libraries, which may be using them in other processes."""
    is_cache = not {".cache", "__pycache__"}.isdisjoint(path.parts) or path.suffix == ".lock"
    is_system = path.is_relative_to("/proc") or path.is_relative_to("/sys")
    return not (is_cache or is_system or is_installed_copy(path))


@contextmanager
def files_put_back(name: str) -> Iterator[Path]:
    """Gives a folder for a worker's `Backups`, and restores its files when the block ends."""
    with tempfile.TemporaryDirectory(prefix="odearena-") as scratch:
        folder = Path(scratch).resolve()
        try:
            yield folder
        finally:
            _restore(folder, name)


def _restore(folder: Path, name: str) -> None:
    # The oldest copy of a file is the user's, so it is restored last.
    records = sorted(folder.glob("*.json"), key=lambda record: -record.stat().st_mtime_ns)
    restored: dict[str, None] = {}
    for record in records:
        path = Path(json.loads(record.read_text()))
        copy = record.with_suffix("")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(copy, path)
            shutil.copystat(copy, path)
        except OSError as error:  # as when a folder now has its name
            rescued = shutil.move(copy, Path(tempfile.mkdtemp(prefix="odearena-"), path.name))
            tell(f"{path} cannot be put back ({error.strerror}), so it is kept as {rescued}")
        else:
            restored[os.path.relpath(path)] = None
    if restored:
        files = ", ".join(list(restored)[:_MOST_NAMED])
        if len(restored) > _MOST_NAMED:
            files += f" and {len(restored) - _MOST_NAMED} more"
        tell(f"{name} overwrote, moved or removed {files}, so odearena has put back what was there")
