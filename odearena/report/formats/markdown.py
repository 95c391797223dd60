"""Writes a document as report.md, in the order of the page."""

import re
from collections.abc import Iterable, Iterator, Sequence

from tabulate import tabulate

from odearena.base.terminal import printable
from odearena.report.document import (
    Answer,
    AnswerLine,
    Document,
    Grid,
    GridCell,
    GridRow,
    Picture,
    Section,
    Summary,
    Table,
)
from odearena.report.formats.prose import pieces


def escape(text: str) -> str:
    """The text on one line, with nothing in it that Markdown would act on."""
    return _escaped(_one_line(text))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~#@!]|:(?=//)|^[-+]", r"\\\g<0>", text)


def _prose(text: str) -> str:
    parts = pieces(_one_line(text))
    return "".join(f"`{part}`" if is_code else _escaped(part) for part, is_code in parts)


def markdown_table(table: Table) -> str:
    cells = [[escape(cell) for cell in row] for row in table.cells]
    sides = ["left" if table.is_left(name) else "right" for name in table.columns]
    return _piped(table.columns, cells, sides)


def _piped(columns: Sequence[str], cells: list[list[str]], sides: list[str]) -> str:
    names = [escape(name) for name in columns]
    return tabulate(cells, names, tablefmt="pipe", disable_numparse=True, colalign=sides)


def _image(picture: Picture) -> str:
    return f"![{escape(picture.caption)}](figures/{picture.file.name})"


def _bullets(notes: Iterable[str]) -> str:
    return "\n".join(f"- {_prose(note)}" for note in notes)


def as_markdown(document: Document) -> str:
    blocks = [f"# {document.title}", *map(_prose, document.notes)]
    if document.grid:
        blocks += _grid(document.grid, document)
    if document.summary:
        blocks += _summary(document.summary)
    for answer, asides in document.answers_with_asides:
        if document.grid:
            blocks.append(f'<a id="{document.anchor_of(answer)}"></a>')
        blocks += [f"## {escape(answer.title)}", escape(document.description_of(answer))]
        blocks += _short_form(answer)
        blocks += _folded(answer, asides)
    if document.answers and document.sections:
        blocks.append("# All measurements")
    for section in document.sections:
        blocks += _section(section)
    if document.legend:
        blocks += ["## How to read this", *map(_prose, document.legend)]
    for title, facts in document.sources:
        lines = (f"- {label}: {escape(text)}" for label, text in facts)
        blocks += [f"## {escape(title)}", "\n".join(lines)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _grid(grid: Grid, document: Document) -> Iterator[str]:
    def problem(row: GridRow) -> str:
        link = f"[{escape(row.answer.title)}](#{document.anchor_of(row.answer)})"
        size = f"({escape(row.size)})" if row.size else ""
        return " ".join(filter(None, [link, size, escape(row.description)]))

    lines = []
    for kind, rows in grid.kinds.items():
        lines.append([f"**{kind}**", *("" for _ in grid.libraries)])
        for row in rows:
            lines.append([problem(row), *(_cell(row.cells.get(name)) for name in grid.libraries)])
    yield escape(grid.caption)
    yield _piped(["problem", *grid.libraries], lines, ["left", *("right" for _ in grid.libraries)])
    yield _bullets(grid.notes)


def _cell(cell: GridCell | None) -> str:
    if cell is None:
        return ""
    return f"**{cell.marked}**" if cell.tone == "best" else cell.marked


def _summary(summary: Summary) -> Iterator[str]:
    yield f"## {escape(summary.table.title)}"
    yield markdown_table(summary.table)
    yield _bullets(summary.table.notes)
    if summary.picture:
        yield _image(summary.picture)


def _short_form(answer: Answer) -> Iterator[str]:
    yield _prose(answer.advice)
    if answer.table:
        yield markdown_table(answer.table)
        yield _bullets(answer.table.notes)
    yield from _lines(answer.brief_lines)


def _details(answer: Answer) -> Iterator[str]:
    if answer.picture:
        yield _image(answer.picture)
    yield from _lines(answer.detail_lines)


def _folded(answer: Answer, asides: Sequence[Answer]) -> list[str]:
    blocks = list(_details(answer))
    for aside in asides:
        blocks += [f"### {escape(aside.title)}", *_short_form(aside), *_details(aside)]
    if not blocks:
        return []
    label = "Details, and the other setups" if asides else "Details"
    return [f"<details><summary>{label}</summary>", *blocks, "</details>"]


def _lines(lines: Sequence[AnswerLine]) -> Iterator[str]:
    for line in lines:
        label = f"**{escape(line.label)}:**"
        if line.is_command:
            # An indented block has no fence that a path could close.
            yield f"{label}\n\n    {' '.join(printable(line.text).splitlines())}"
        else:
            yield f"{label} {_prose(line.text)}"


def _section(section: Section) -> Iterator[str]:
    yield f"## {escape(section.title)}"
    for table in section.tables:
        yield f"### {escape(table.title)}"
        yield markdown_table(table)
        yield _bullets(table.notes)
    yield from map(_prose, section.notes)
    yield from map(_image, section.pictures)
