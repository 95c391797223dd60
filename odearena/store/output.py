"""A command's results in a folder that may also hold earlier results, and a user's own files."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from odearena.base.errors import InputError
from odearena.base.files import (
    free_name,
    remove_drafts,
    remove_own,
    require_not_users,
    write_atomically,
)
from odearena.base.inputs import require_no_input
from odearena.base.ledger import FILE_NAME, Ledger, kept
from odearena.store.contents import CONTENTS, MOVABLE, recognised
from odearena.store.folder import is_ours, locked


@contextmanager
def in_use(folder: Path) -> Iterator[Ledger]:
    """Locks the folder, and keeps its list of the files that odearena wrote."""
    names = {name for kind, own in CONTENTS.items() for name in (f"{kind}.json", *own)}
    with locked(folder), kept(Ledger(folder, names, recognised(folder))) as ledger:
        yield ledger


class Output:
    """The folder for results of one kind, such as a run.

    Earlier results stay as they are until new ones have taken over.
    """

    def __init__(self, folder: Path, kind: str, ledger: Ledger, stack: ExitStack) -> None:
        self.folder = folder
        self.marker = folder / f"{kind}.json"
        self.current = folder  # where to write for now
        self.logs = folder / "logs"
        self._contents = [self.marker.name, *CONTENTS[kind]]
        self._ledger = ledger
        self._stack = stack
        # A log can take another name, so a user's own folder of logs is no obstacle.
        taken = [name for name in self._contents if (folder / name).exists() and name != "logs"]
        if taken and not is_ours(self.marker):
            cause = f"has a {taken[-1]!r} that is no {kind}'s"
            raise InputError(f"{folder}: {cause}; choose another --out")
        self.has_earlier = bool(taken)
        # These would otherwise be refused only when the work is done.
        for path in ledger.under(self._contents):
            require_no_input(path)
        for path in (folder / name for name in taken if name not in MOVABLE):
            if path.is_file():
                require_not_users(path)
        remove_drafts(folder)

    @property
    def is_apart(self) -> bool:
        return self.current != self.folder

    def start_apart(self) -> None:
        """If there are earlier results, the new ones start in a temporary folder."""
        if self.has_earlier:
            self.current = Path(tempfile.mkdtemp(prefix=f"odearena-{self.marker.stem}-"))
            self.logs = self.current / "logs"
            self._stack.callback(self._bring_logs, self.current)

    def take_over(self) -> None:
        """Puts the new results in place of the earlier ones, if that has not happened yet."""
        if not self.is_apart:
            return
        exported = ["tables"] if "report.md" in self._contents else []
        earlier = self._ledger.under([*self._contents, *exported])
        remove_own(path for path in earlier if path != self.marker.absolute())
        self._copy(self.current, with_logs=False)
        self.current = self.folder

    def remove(self, *contents: str) -> None:
        """Removes what odearena wrote under those names."""
        remove_own(self._ledger.under(contents))

    def remove_outdated(self) -> None:
        """Removes the earlier results that this command has not written again."""
        earlier = self._ledger.under(self._contents)
        remove_own(path for path in earlier if path not in self._ledger.written)

    def _bring_logs(self, apart: Path) -> None:
        """Workers write to the same logs until the end, so those follow last."""
        if not self.is_apart:
            self._copy(apart, with_logs=True)
        if not self.is_apart or not any(apart.iterdir()):
            shutil.rmtree(apart, ignore_errors=True)

    def _copy(self, apart: Path, *, with_logs: bool) -> None:
        for file in sorted(filter(Path.is_file, apart.rglob("*"))):
            name = file.relative_to(apart)
            if name.name != FILE_NAME and (name.parts[0] == "logs") == with_logs:
                target = self.folder / name
                is_log = name.suffix == ".log"
                write_atomically(free_name(target) if is_log else target, file.read_bytes())


@contextmanager
def output(folder: Path, kind: str, *, may_replace: bool) -> Iterator[Output]:
    """`may_replace` says whether the folder may hold earlier results of that kind."""
    with in_use(folder) as ledger, ExitStack() as stack:
        opened = Output(folder, kind, ledger, stack)
        if opened.has_earlier and not may_replace:
            flags = "--resume or --overwrite" if kind in ("run", "study") else "--overwrite"
            advice = f"choose another --out, or add {flags}"
            raise InputError(f"{folder}: holds an earlier {kind}; {advice}")
        yield opened
