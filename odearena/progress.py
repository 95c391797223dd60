"""What is said on standard error while work goes on: notes, a run's rows, and bars that count."""

import sys
import time
from contextlib import AbstractContextManager

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

from odearena.model.problem import Problem
from odearena.reference.allowance import allowing
from odearena.report.formats.terminal import STYLES, console, printable
from odearena.report.tables.cells import main_error, seconds
from odearena.store.columns import ERROR_OF
from odearena.store.measurement import MEASURED, Measurement

_TELL_EVERY_S = 5


def tell(message: str) -> None:
    print(f"odearena: {printable(message)}", file=sys.stderr)


def tell_notes(problem: Problem) -> None:
    for note in problem.notes:
        tell(f"note: {note}")


def reference_limit(seconds: float, problem: object) -> AbstractContextManager[None]:
    """Within it, the reference tells how far it has got, and is stopped after that long."""
    return allowing(seconds, lambda progress: tell(f"{problem}: {progress}"))


class _Bars(Progress):
    def __init__(self) -> None:
        err = console(stderr=True)
        description = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description)
        # Drawing takes CPU time from the cell that is being timed, so it is done seldom.
        super().__init__(
            *columns, console=err, transient=True, refresh_per_second=1, disable=not err.is_terminal
        )


class RowProgress(_Bars):
    def __init__(self, total: int) -> None:
        super().__init__()
        self._task, self._done, self._total = self.add_task("", total=total), 0, total

    def working_on(self, what: str) -> None:
        self.update(self._task, description=printable(what))

    def tell(self, message: str) -> None:
        self.console.print(printable(message))

    def show(self, measurement: Measurement) -> None:
        self.advance(self._task)
        self._done += 1
        row = measurement.row()
        detail = row["reason"]
        if row["status"] in MEASURED:
            error = f"{ERROR_OF[row['measure']].replace('_', ' ')} {main_error(row) or 'undefined'}"
            detail = f"{seconds(row['median_s'])}, {error}"
        elif row["status"] == "unscored":
            detail = seconds(row["median_s"])
        status = (row["status"], STYLES.get(row["status"], ""))
        prefix = f"[{self._done}/{self._total}] {printable(str(measurement.row_key))}: "
        self.console.print(Text.assemble(prefix, status, f", {printable(detail)}"))


class Counters(_Bars):
    """A bar for each thing that is counted. Without a terminal, a line every few seconds."""

    def __init__(self) -> None:
        super().__init__()
        self._bars: dict[str, TaskID] = {}
        self._told_at = time.monotonic()

    def show(self, bar: str, done: int, total: int, text: str) -> None:
        if bar not in self._bars:
            self._bars[bar] = self.add_task("")
        text = printable(text)
        self.update(self._bars[bar], completed=done, total=total, description=text)
        if self.disable and time.monotonic() - self._told_at > _TELL_EVERY_S:
            self.console.print(f"[{done}/{total}] {text}")
            self._told_at = time.monotonic()
