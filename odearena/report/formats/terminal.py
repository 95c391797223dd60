"""Tables and documents on the terminal."""

import json
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from odearena.base.terminal import console, printable
from odearena.report.document import Answer, Document, Table
from odearena.store.formats import publishable

STYLES = {
    "ok": "green",
    "inaccurate": "bold yellow",
    "unscored": "yellow",
    "failed": "red",
    "timeout": "red",
}
STYLES |= {"improved": "green", "inconclusive": "yellow", "regressed": "bold red"}


def print_table(out: Console, table: Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for name in table.columns:
        side: JustifyMethod = "left" if table.is_left(name) else "right"
        shown.add_column(Text(printable(name)), justify=side, overflow="fold")
    coloured = [name in ("status", "verdict") for name in table.columns]
    for row in table.cells:
        pairs = zip(row, coloured, strict=True)
        shown.add_row(*(Text(printable(x), STYLES.get(x, "") * tint) for x, tint in pairs))
    _squeeze(shown, table, out)
    out.print(shown, soft_wrap=False)


def _squeeze(shown: RichTable, table: Table, out: Console) -> None:
    """On a narrow terminal, wrap the headings before any number."""
    columns = list(zip(table.columns, *table.cells, strict=True))
    widths = [max(map(len, ["", *cells, *name.split()])) for name, *cells in columns]
    roomy = sum(max(map(len, column)) + 2 for column in columns)
    if roomy > out.width and sum(widths) + len(widths) <= out.width:
        shown.padding = (0, 0, 0, 0)
        for column, width in zip(shown.columns, widths, strict=True):
            column.width = width


def print_document(document: Document) -> None:
    out = console()
    if summary := document.summary:
        out.print(printable(summary.table.title), style="bold")
        print_table(out, summary.table)
        out.print("".join(f"  {printable(note)}\n" for note in summary.table.notes))
    if document.overview:
        out.print(document.overview.title, style="bold")
        print_table(out, document.overview)
        out.print()
    for answer in document.answers:
        print_answer(out, answer)
    for note in document.notes:
        out.print(printable(note), style="yellow")
    if document.is_long:
        out.print("The tables are too long for a terminal. They are in report.md and on the page.")
    for section in [] if document.is_long else document.sections:
        for table in section.tables:
            out.print(printable(f"{section.title}: {table.title}"), style="bold")
            print_table(out, table)
            out.print("".join(f"  {printable(note)}\n" for note in table.notes))
        for note in section.notes:
            out.print(printable(note), style="dim")
    facts = (f"{label}: {text}" for source in document.sources for label, text in source.facts)
    for line in [*document.legend, *facts]:
        out.print(printable(line), style="dim")


def print_answer(out: Console, answer: Answer) -> None:
    whole = Text.assemble((printable(answer.title), "bold"), "\n")
    whole.append(f"{printable(answer.advice)}\n" * bool(answer.advice))
    width = max((len(verdict.label) for verdict in answer.verdicts), default=0) + 4
    for verdict in answer.verdicts:
        text = Text(printable(verdict.text))
        lines = [text] if out.soft_wrap else text.wrap(out, max(out.width - width, 20))
        for number, line in enumerate(lines):
            line.rstrip()
            label = f"  {verdict.label}:" * (not number)
            whole.append(label.ljust(width), "cyan").append(line).append("\n")
    out.print(whole)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(publishable(document), indent=2))
