"""Tells on standard error how far a run is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.text import Text

from odearena.base.progress import Bars
from odearena.base.terminal import printable
from odearena.measures.task import AnyTask
from odearena.report.formats.terminal import STYLES
from odearena.report.tables.cells import counted, listing, main_error, seconds
from odearena.runner.entrant import Tried
from odearena.store.columns import ERROR_OF
from odearena.store.measurement import MEASURED, Measurement


class RowProgress(Bars):
    """A bar for `total` measurements. Where no bar can be drawn, each step has a line instead.

    With `is_verbose`, each step and each row has a line.
    """

    def __init__(self, total: int, *, is_verbose: bool) -> None:
        super().__init__()
        self._task = self.add_task("", total=total)
        self._done = 0
        self._total = total
        self._is_verbose = is_verbose
        self._told = ""
        self._what = ""
        self._with_a_result: set[str] = set()  # problems

    def working_on(self, what: str) -> None:
        self._what = what
        self.update(self._task, description=printable(what))

    @contextmanager
    def meanwhile(self, what: str) -> Iterator[None]:
        """Shows that within the block, and then what was shown before."""
        before = self._what
        self.working_on(what)
        yield
        self.working_on(before)

    def tried(self, problem: str, tried: Tried) -> None:
        """Tells the first rough result on each problem, or with `is_verbose` each of them."""
        self.working_on(f"{problem}: has tried {tried.backend}")
        attempt = tried.attempt
        if attempt is None or (problem in self._with_a_result and not self._is_verbose):
            return
        self._with_a_result.add(problem)
        line = (
            f"[{self._done}/{self._total}] {problem} {tried.backend} {tried.measure}: about "
            f"{seconds(attempt.seconds)} in a first try, with an error of {attempt.error:.0e}"
        )
        self.console.print(printable(line))

    def _begin_step(self, what: str) -> None:
        self.working_on(what)
        if (self.disable or self._is_verbose) and what != self._told:
            self.console.print(printable(f"[{self._done}/{self._total}] {what}"))
            self._told = what

    def tuning(self, tasks: Sequence[AnyTask]) -> None:
        backends = counted(len(_backends(tasks)), "backend")
        self._begin_step(f"{_problems(tasks)}: finding the tolerances of {backends}")

    def timing(self, tasks: Sequence[AnyTask]) -> None:
        self._begin_step(f"{_problems(tasks)}: timing {counted(len(_backends(tasks)), 'backend')}")

    def further_set(self, tasks: Sequence[AnyTask]) -> None:
        if self._is_verbose:
            self._told = ""  # so that each set has its line
        backends = listing(_backends(tasks)) if self._is_verbose else "the close rivals"
        self._begin_step(f"{_problems(tasks)}: timing {backends} again")

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Takes the bar away while something is printed on standard output."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    def show(self, measurement: Measurement) -> None:
        self.advance(self._task)
        self._done += 1
        if not self._is_verbose:
            return
        row = measurement.row()
        detail = row["reason"]
        if row["status"] in MEASURED:
            error_name = ERROR_OF[row["measure"]].replace("_", " ")
            detail = f"{seconds(row['median_s'])}, {error_name} {main_error(row) or 'undefined'}"
        elif row["status"] == "unscored":
            detail = seconds(row["median_s"])
        status = (row["status"], STYLES.get(row["status"], ""))
        row_key = measurement.row_key._replace(tol=row["tol"] or 0.0)
        prefix = f"[{self._done}/{self._total}] {printable(str(row_key))}: "
        self.console.print(Text.assemble(prefix, status, f", {printable(detail)}"))


def _problems(tasks: Sequence[AnyTask]) -> str:
    return listing(list(dict.fromkeys(task.cell.problem.name for task in tasks)))


def _backends(tasks: Sequence[AnyTask]) -> list[str]:
    return list(dict.fromkeys(task.cell.backend.name for task in tasks))
