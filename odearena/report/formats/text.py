"""A document's answers in their short form, as plain text."""

from collections.abc import Iterator

from tabulate import tabulate

from odearena.base.terminal import printable
from odearena.report.document import Answer, Document, Table


def answers_as_text(document: Document) -> str:
    """Each answer with its table and its code, and then the notes on the run."""
    blocks = ["\n".join(_lines(answer)) for answer in document.answers]
    return "\n\n".join([*blocks, *map(printable, document.notes)])


def _lines(answer: Answer) -> Iterator[str]:
    if answer.aside:
        yield printable(answer.aside)
        return
    yield printable(answer.title)
    if answer.advice:
        yield printable(answer.advice)
    if answer.table:
        yield _aligned(answer.table)
    for line in answer.brief_lines:
        yield printable(f"{line.label}: {line.text}")


def _aligned(table: Table) -> str:
    return tabulate(
        [[printable(cell) for cell in row] for row in table.cells],
        [printable(name) for name in table.columns],
        disable_numparse=True,
        colalign=["left" if table.is_left(name) else "right" for name in table.columns],
    )
