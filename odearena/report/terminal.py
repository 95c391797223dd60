"""Tables on the terminal."""

import re
from collections.abc import Collection

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from odearena.report.tables import LEGEND, TEXT_COLUMNS, comparisons, setting
from odearena.results.store import Run

STYLES = {"ok": "green", "inaccurate": "bold yellow", "failed": "red", "timeout": "red"}
STYLES |= {"improved": "green", "inconclusive": "yellow", "regressed": "bold red"}


def console(*, stderr: bool = False) -> Console:
    """One on which users' text stays text, and which wraps nothing that goes to a file."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width, made.soft_wrap = 400, True
    return made


def printable(text: str) -> str:
    """With control characters spelt out, so that none reaches the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def print_table(out: Console, cells: pd.DataFrame, left: Collection[str]) -> None:
    """Columns that are not in `left` are numbers, and stand to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for name in cells.columns:
        table.add_column(name, justify="left" if name in left else "right", overflow="fold")
    for row in cells.to_dict("records"):
        styles = {name: STYLES.get(row.get(name, ""), "") for name in ("status", "verdict")}
        table.add_row(*(Text(printable(v), styles.get(str(k), "")) for k, v in row.items()))
    _squeeze(table, cells, out)
    out.print(table, soft_wrap=False)


def _squeeze(table: Table, cells: pd.DataFrame, out: Console) -> None:
    """On a narrow terminal, wrap the headings before any number."""
    widths = [max(map(len, ["", *cells[name], *name.split()])) for name in cells.columns]
    roomy = sum(
        max(width, len(name)) + 2 for width, name in zip(widths, cells.columns, strict=True)
    )
    if roomy > out.width and sum(widths) + len(widths) <= out.width:
        table.padding = (0, 0, 0, 0)
        for column, width in zip(table.columns, widths, strict=True):
            column.width = width


def print_run(run: Run) -> None:
    out = console()
    for comparison in comparisons(run):
        out.print()
        out.print(printable(f"{comparison.problem}: {comparison.title}"), style="bold")
        print_table(out, comparison.cells, TEXT_COLUMNS)
        for reason in comparison.reasons:
            out.print(printable(f"  {reason}"))
    out.print()
    for line in [LEGEND, *setting(run)]:
        out.print(printable(line), style="dim")
