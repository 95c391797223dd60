"""The list of the files that odearena wrote in a folder. Only those are replaced or removed."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FILE_NAME = ".odearena-files"

_open: list["Ledger"] = []


class Ledger:
    """Each line of its file is a path from the folder. A name is entered before it is written.

    It covers the files that have one of the names in `contents` at the top of the folder, or lie
    below one. `known` are further names, of files that are plainly odearena's.
    """

    def __init__(self, folder: Path, contents: Collection[str], known: Iterable[str]) -> None:
        self.folder = folder.absolute()
        self._contents = contents
        self._file = self.folder / FILE_NAME
        self._stored: set[str] = set()
        with suppress(FileNotFoundError):
            self._stored = set(self._file.read_text("utf-8", "replace").splitlines())
        self._names = {name for name in {*self._stored, *known} if self._is_file(name)}
        self.written: set[Path] = set()  # since it was opened

    def _is_file(self, name: str) -> bool:
        is_within = not Path(name).anchor and ".." not in Path(name).parts
        return is_within and os.path.isfile(self.folder / name)  # noqa: PTH113

    def _name(self, path: Path) -> str:
        return path.absolute().relative_to(self.folder).as_posix()

    def covers(self, path: Path) -> bool:
        is_below = self.folder in path.absolute().parents
        return is_below and _top(self._name(path)) in self._contents

    def __contains__(self, path: Path) -> bool:
        return self._name(path) in self._names

    def under(self, contents: Collection[str]) -> list[Path]:
        """The files that have one of those names at the top of the folder, or lie below one."""
        names = (name for name in sorted(self._names) if _top(name) in contents)
        return [self.folder / name for name in names]

    def enter(self, path: Path) -> None:
        self.written.add(path.absolute())
        self._names.add(self._name(path))
        if self._name(path) not in self._stored:
            new = sorted(self._names - self._stored)
            with self._file.open("a", encoding="utf-8") as stream:
                stream.writelines(f"{name}\n" for name in new)
            self._stored.update(new)

    def remove(self, paths: Iterable[Path]) -> None:
        """Removes those of the files that it lists, and the folders that this leaves empty.

        One that lies behind a link out of the folder stays, since the list may be a stranger's.
        """
        listed = (path.absolute() for path in paths if path in self)
        own = [x for x in listed if x.parent.resolve().is_relative_to(self.folder.resolve())]
        if not own:
            return
        for path in own:
            path.unlink(missing_ok=True)
            self._names.discard(self._name(path))
            with suppress(OSError):  # at the first folder that holds something else
                for parent in path.parents[: len(path.parents) - len(self.folder.parts)]:
                    parent.rmdir()
        self._stored = set(self._names)
        if self._names:
            self._file.write_text("".join(f"{n}\n" for n in sorted(self._names)), encoding="utf-8")
        else:
            self._file.unlink(missing_ok=True)


def _top(name: str) -> str:
    """The first part of a path, without the number that it gets if a user's file has its name."""
    return re.sub(r"-\d+(?=\.\w+$)", "", name.partition("/")[0])


@contextmanager
def kept(ledger: Ledger) -> Iterator[Ledger]:
    """Within the block, each file that it covers is entered in it when it is written."""
    _open.append(ledger)
    try:
        yield ledger
    finally:
        _open.remove(ledger)


def ledger_of(path: Path) -> Ledger | None:
    return next((ledger for ledger in reversed(_open) if ledger.covers(path)), None)
