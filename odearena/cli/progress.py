"""Progress on standard error: a run's rows as they finish, a study's fits, a network's epochs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

from odearena.report.formats.terminal import STYLES, console, printable
from odearena.report.tables.cells import main_error, seconds
from odearena.results.measurement import ERROR_OF, MEASURED, Measurement

_TELL_EVERY_S = 5


class _Watcher:
    def __init__(self, progress: Progress, total: int) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=total)
        self._done, self._total = 0, total

    def working_on(self, what: str) -> None:
        self._progress.update(self._task, description=printable(what))

    def tell(self, progress: str) -> None:
        self._progress.console.print(Text(printable(progress)))

    def finished(self, measurement: Measurement) -> None:
        self._progress.advance(self._task)
        self._done += 1
        row = measurement.row()
        detail = row["reason"]
        if row["status"] in MEASURED:
            error = f"{ERROR_OF[row['measure']].replace('_', ' ')} {main_error(row) or 'undefined'}"
            detail = f"{seconds(row['median_s'])}, {error}"
        elif row["status"] == "unscored":
            detail = seconds(row["median_s"])
        status = (row["status"], STYLES.get(row["status"], ""))
        prefix = f"[{self._done}/{self._total}] {printable(str(measurement.question))}: "
        self._progress.console.print(Text.assemble(prefix, status, f", {printable(detail)}"))


class _Counter:
    """A bar for each thing that is counted. Without a terminal, a line every few seconds."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._tasks: dict[str, TaskID] = {}
        self._told_at = time.monotonic()

    def epochs(self, done: int, total: int, loss: float) -> None:
        self._show("epochs", done, total, f"epochs, loss {loss:.4g}")

    def fits(self, done: int, total: int, what: str) -> None:
        self._show("fits", done, total, printable(what))

    def _show(self, name: str, done: int, total: int, text: str) -> None:
        if name not in self._tasks:
            self._tasks[name] = self._progress.add_task("")
        self._progress.update(self._tasks[name], completed=done, total=total, description=text)
        if self._progress.disable and time.monotonic() - self._told_at > _TELL_EVERY_S:
            self._progress.console.print(f"[{done}/{total}] {text}")
            self._told_at = time.monotonic()


@contextmanager
def watch(total: int) -> Iterator[_Watcher]:
    with _bars() as progress:
        yield _Watcher(progress, total)


@contextmanager
def counting() -> Iterator[_Counter]:
    with _bars() as progress:
        yield _Counter(progress)


def _bars() -> Progress:
    err = console(stderr=True)
    description = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description)
    # Drawing takes CPU time from the cell that is being timed, so it is done seldom.
    return Progress(
        *columns, console=err, transient=True, refresh_per_second=1, disable=not err.is_terminal
    )
