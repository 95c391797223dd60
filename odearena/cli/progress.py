"""The progress bar of a run, and each row as it finishes, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from odearena.report.tables import main_error, seconds
from odearena.report.terminal import STYLES, console, printable
from odearena.results.measurement import ERROR_OF, MEASURED, Measurement


class _Watcher:
    def __init__(self, progress: Progress, total: int) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=total)
        self._done, self._total = 0, total

    def working_on(self, what: str) -> None:
        self._progress.update(self._task, description=printable(what))

    def finished(self, measurement: Measurement) -> None:
        self._progress.advance(self._task)
        self._done += 1
        row = measurement.row()
        what = "{problem} {backend} {measure} ({device}, {dtype}, {tol:g}): ".format(**row)
        detail = row["reason"]
        if row["status"] in MEASURED:
            error = f"{ERROR_OF[row['measure']].replace('_', ' ')} {main_error(row) or 'undefined'}"
            detail = f"{seconds(row['median_s'])}, {error}"
        status = (row["status"], STYLES.get(row["status"], ""))
        prefix = f"[{self._done}/{self._total}] {printable(what)}"
        self._progress.console.print(Text.assemble(prefix, status, f", {printable(detail)}"))


@contextmanager
def watch(total: int) -> Iterator[_Watcher]:
    err = console(stderr=True)
    description = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description)
    # Drawing takes CPU time from the cell that is being timed, so it is done seldom.
    with Progress(
        *columns, console=err, transient=True, refresh_per_second=1, disable=not err.is_terminal
    ) as progress:
        yield _Watcher(progress, total)
