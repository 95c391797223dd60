"""The list of the files that odearena wrote in a folder. Only those are replaced or removed."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

FILE_NAME = ".odearena-files"

_open: list["Ledger"] = []


class Ledger:
    """Each line of its file is a path from the folder. A name is entered before it is written.

    It covers the files that have one of the names in `contents` at the top of the folder, or lie
    below one. `known` are the names to start from, if the folder has no such file.
    """

    def __init__(self, folder: Path, contents: Collection[str], known: Iterable[str]) -> None:
        self.folder = folder.absolute()
        self._contents = contents
        self._file = self.folder / FILE_NAME
        self._is_stored = self._file.exists()
        if self._is_stored:
            known = self._file.read_text(encoding="utf-8", errors="replace").splitlines()
        self._names = {name for name in known if self._is_own_file(name)}
        self.written: set[Path] = set()  # since it was opened

    def _is_own_file(self, name: str) -> bool:
        """A folder that was downloaded may list a path that leads out of it."""
        with suppress(OSError, ValueError):
            path = self.folder / name
            return path.is_file() and path.resolve().is_relative_to(self.folder.resolve())
        return False

    def _name(self, path: Path) -> str:
        return path.absolute().relative_to(self.folder).as_posix()

    def covers(self, path: Path) -> bool:
        is_below = self.folder in path.absolute().parents
        return is_below and self._name(path).partition("/")[0] in self._contents

    def __contains__(self, path: Path) -> bool:
        return self._name(path) in self._names

    def under(self, contents: Collection[str]) -> list[Path]:
        """The files that have one of those names at the top of the folder, or lie below one."""
        names = (name for name in sorted(self._names) if PurePosixPath(name).parts[0] in contents)
        return [self.folder / name for name in names]

    def enter(self, path: Path) -> None:
        self.written.add(path.absolute())
        if (name := self._name(path)) in self._names and self._is_stored:
            return
        new = [name] if self._is_stored else sorted({name, *self._names})
        with self._file.open("a", encoding="utf-8") as stream:
            stream.writelines(f"{each}\n" for each in new)
        self._is_stored = True
        self._names.add(name)

    def remove(self, paths: Iterable[Path]) -> None:
        """Removes those of the files that it lists, and the folders that this leaves empty."""
        own = [path.absolute() for path in paths if path in self]
        for path in own:
            path.unlink(missing_ok=True)
            self._names.discard(self._name(path))
            with suppress(OSError):  # at the first folder that holds something else
                for parent in path.parents[: len(path.parents) - len(self.folder.parts)]:
                    parent.rmdir()
        if own and self._is_stored:
            self._file.write_text("".join(f"{n}\n" for n in sorted(self._names)), encoding="utf-8")
        if own and not self._names:
            self._file.unlink(missing_ok=True)
            self._is_stored = False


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
