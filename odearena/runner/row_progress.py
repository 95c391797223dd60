"""Tells of each row of a run on standard error, as soon as it is measured."""

from rich.text import Text

from odearena.base.progress import Bars
from odearena.base.terminal import printable
from odearena.report.formats.terminal import STYLES
from odearena.report.tables.cells import main_error, seconds
from odearena.store.columns import ERROR_OF
from odearena.store.measurement import MEASURED, Measurement


class RowProgress(Bars):
    """A progress bar for `total` measurements, with a line above it for each that is done."""

    def __init__(self, total: int) -> None:
        super().__init__()
        self._task = self.add_task("", total=total)
        self._done = 0
        self._total = total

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
            error_name = ERROR_OF[row["measure"]].replace("_", " ")
            detail = f"{seconds(row['median_s'])}, {error_name} {main_error(row) or 'undefined'}"
        elif row["status"] == "unscored":
            detail = seconds(row["median_s"])
        status = (row["status"], STYLES.get(row["status"], ""))
        prefix = f"[{self._done}/{self._total}] {printable(str(measurement.row_key))}: "
        self.console.print(Text.assemble(prefix, status, f", {printable(detail)}"))
