"""report.md."""

import re

from tabulate import tabulate

from odearena.base.terminal import printable
from odearena.report.document import Document, Picture, Table


def escape(text: str) -> str:
    return re.sub(
        r"[\\`*_\[\]<>|$&~#@!]|:(?=//)|^[-+]", r"\\\g<0>", printable(" ".join(text.split()))
    )


def markdown_table(table: Table) -> str:
    return tabulate(
        [[escape(cell) for cell in row] for row in table.cells],
        [escape(name) for name in table.columns],
        tablefmt="pipe",
        disable_numparse=True,
        colalign=["left" if table.is_left(name) else "right" for name in table.columns],
    )


def _image(picture: Picture) -> str:
    return f"![{escape(picture.caption)}](figures/{picture.file.name})"


def as_markdown(document: Document) -> str:
    blocks = [f"# {document.title}"]
    if summary := document.summary:
        blocks += [f"{escape(summary.table.title)}:", markdown_table(summary.table)]
        blocks += [*map(escape, summary.table.notes)]
        blocks += [_image(summary.picture)] if summary.picture else []
    if table := document.overview:
        blocks += [f"{table.title}:", markdown_table(table)]
    for answer in document.answers:
        verdicts = (f"- **{each.label}:** {escape(each.text)}" for each in answer.verdicts)
        blocks += [f"**{escape(answer.title)}**", escape(answer.advice)]
        blocks += [_image(answer.picture) if answer.picture else "", "\n".join(verdicts)]
    blocks += map(escape, document.notes)
    for section in document.sections:
        blocks += [f"## {escape(section.title)}", escape(section.description)]
        for table in section.tables:
            notes = "\n".join(f"- {escape(note)}" for note in table.notes)
            blocks += [f"### {escape(table.title)}", markdown_table(table), notes]
        blocks += map(escape, section.notes)
        blocks += map(_image, section.pictures)
    blocks += ["## How to read this" * bool(document.legend), *map(escape, document.legend)]
    for title, facts in document.sources:
        lines = (f"- {label}: {escape(text)}" for label, text in facts)
        blocks += [f"## {escape(title)}", "\n".join(lines)]
    return "\n\n".join(filter(None, blocks)) + "\n"
