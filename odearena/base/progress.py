"""Bars on standard error that count work while it goes on."""

import time

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)

from odearena.base.terminal import console, printable

_TELL_EVERY_S = 5


class Bars(Progress):
    def __init__(self) -> None:
        err = console(stderr=True)
        description = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description)
        # Drawing takes CPU time from the cell that is being timed, so it is done seldom.
        super().__init__(
            *columns, console=err, transient=True, refresh_per_second=1, disable=not err.is_terminal
        )


class Counters(Bars):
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
