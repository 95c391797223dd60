"""Tables and documents on the terminal."""

import json
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from odearena.base.terminal import console, printable
from odearena.report.document import Answer, AnswerLine, Document, Section, Table
from odearena.store.formats import publishable

STYLES = {
    "ok": "green",
    "inaccurate": "bold yellow",
    "unscored": "yellow",
    "dropped": "dim",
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
    """Prints all of it."""
    out = console()
    print_overviews(document)
    for answer in document.answers:
        _print_answer(out, answer, answer.verdicts)
    _print_notes(out, document)
    if document.is_long:
        out.print("The tables are too long for a terminal. They are in report.md and on the page.")
    for section in [] if document.is_long else document.sections:
        _print_section(out, section)
    facts = (f"{label}: {text}" for source in document.sources for label, text in source.facts)
    for line in [*document.legend, *facts]:
        out.print(printable(line), style="dim")


class BriefPrinter:
    """Prints the short form of a report, with each answer once, however early it was known."""

    def __init__(self) -> None:
        self._choices: dict[str, set[str]] = {}  # that have been printed, by the problem

    def announce(self, answers: Sequence[Answer]) -> None:
        out = console()
        for answer in answers:
            self._choices.setdefault(answer.problem, set()).add(answer.choice)
            print_brief_answer(out, answer)

    def finish(self, document: Document) -> None:
        """Prints what is still missing, and again any answer whose choice has changed since."""
        changed = {
            answer.problem
            for answer in document.answers
            if answer.advice and answer.choice not in self._choices.get(answer.problem, ())
        }
        self.announce(
            [each for each in document.answers if not each.advice or each.problem in changed]
        )
        print_overviews(document)
        out = console()
        _print_notes(out, document)
        for section in document.sections:
            if section.is_study:  # whose tables are its answer
                _print_section(out, section)


def print_overviews(document: Document) -> None:
    out = console()
    for table in (document.summary.table if document.summary else None, document.overview):
        if table:
            out.print(printable(table.title), style="bold")
            print_table(out, table)
            out.print("".join(f"  {printable(note)}\n" for note in table.notes))


def _print_notes(out: Console, document: Document) -> None:
    for note in document.notes:
        out.print(printable(note), style="yellow")


def _print_section(out: Console, section: Section) -> None:
    for table in section.tables:
        out.print(printable(f"{section.title}: {table.title}"), style="bold")
        print_table(out, table)
        out.print("".join(f"  {printable(note)}\n" for note in table.notes))
    for note in section.notes:
        out.print(printable(note), style="dim")


def print_brief_answer(out: Console, answer: Answer) -> None:
    if answer.aside:
        out.print(f"{printable(answer.aside)}\n")
    else:
        _print_answer(out, answer, [line for line in answer.verdicts if line.is_brief])


def _print_answer(out: Console, answer: Answer, lines: Sequence[AnswerLine]) -> None:
    out.print(Text(printable(answer.title), "bold"))
    if answer.advice:
        out.print(Text(printable(answer.advice)))
    if answer.table:
        print_table(out, answer.table)
    for line in lines:
        # A command must stay on one line, so that it can be copied.
        text = Text.assemble((f"{line.label}: ", "cyan"), printable(line.text))
        out.print(text, soft_wrap=out.soft_wrap or line.is_command)
    out.print()


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(publishable(document), indent=2))
