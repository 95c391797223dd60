"""How the rows of a run show themselves in a notebook: the answer, and the main columns."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from markupsafe import Markup

from odearena.base.terminal import printable
from odearena.report.document import Answer, Document, Table
from odearena.report.formats.html import prose
from odearena.report.tables.cells import counted
from odearena.store.columns import ERROR_OF

_SETTINGS = ("problem", "measure", "device", "dtype", "batch", "threads")
_MOST_ROWS = 60
# These classes keep Jupyter from reading text between dollar signs as mathematics.
_FRAME = Markup('<div class="tex2jax_ignore mathjax_ignore">{}</div>')


def show_answer_with(rows: pd.DataFrame, document: Document) -> None:
    """Makes this one DataFrame show the answer in a notebook, for as long as it is unchanged.

    pandas neither copies nor pickles an instance's own attributes, so no other frame is affected.
    """
    original = rows.copy()
    answers = Markup("").join(_answers(document))

    def as_html() -> str | None:
        if not rows.equals(original):
            return pd.DataFrame._repr_html_(rows)  # type: ignore[attr-defined,no-any-return]
        return str(_FRAME.format(answers + _main_columns(rows)))

    object.__setattr__(rows, "_repr_html_", as_html)


def _answers(document: Document) -> Iterator[Markup]:
    """Yields the answers. With many problems, they are folded away under the overview."""
    if overview := document.overview:
        yield _tag("p", _tag("b", overview.title)) + _table(overview)
    for answer, asides in document.answers_with_asides:
        body = Markup("").join(_short_form(answer))
        body += Markup("").join(_tag("p", aside.aside) for aside in asides)
        if overview:
            yield _tag("details", _tag("summary", answer.title) + body)
        else:
            yield _tag("h4", answer.title) + body
    for note in document.notes:
        yield _tag("p", prose(note))


def _short_form(answer: Answer) -> Iterator[Markup]:
    if answer.advice:
        yield _tag("p", prose(answer.advice))
    if answer.table:
        yield _table(answer.table)
    for line in answer.brief_lines:
        text = _tag("code", line.text) if line.is_command else prose(line.text)
        yield _tag("p", _tag("b", f"{line.label}: ") + text)


def _tag(name: str, content: str) -> Markup:
    """An element. Its content is escaped unless it is markup already."""
    text = content if isinstance(content, Markup) else printable(content)
    return Markup("<{0}>{1}</{0}>").format(name, text)


def _table(table: Table) -> Markup:
    sides = ["left" if table.is_left(name) else "right" for name in table.columns]
    cell = Markup('<{0} style="text-align: {1}; white-space: pre-wrap">{2}</{0}>')

    def line(tag: str, texts: list[str]) -> Markup:
        pairs = zip(sides, map(printable, texts), strict=True)
        return _tag("tr", Markup("").join(cell.format(tag, side, text) for side, text in pairs))

    head = _tag("thead", line("th", table.columns))
    body = _tag("tbody", Markup("").join(line("td", row) for row in table.cells))
    notes = Markup("").join(_tag("p", prose(note)) for note in table.notes)
    return _tag("table", head + body) + notes


def _main_columns(rows: pd.DataFrame) -> Markup:
    """The settings that vary, and each row's outcome, under the frame's own column names."""
    is_dropped = rows["status"] == "dropped"
    caption = f"The DataFrame has {len(rows.columns)} columns, of which these are the main ones."
    if is_dropped.any():
        caption += f" It also has {counted(int(is_dropped.sum()), 'row')} of dropped backends."
    if folder := rows.attrs.get("folder"):
        caption += f" The page with all the results is {Path(folder, 'report.html')}"
    rows = rows[~is_dropped]
    if rows.empty:
        return Markup("")
    varying = [name for name in _SETTINGS if rows[name].nunique() > 1]
    errors = dict.fromkeys(ERROR_OF[measure] for measure in rows["measure"].unique())
    outcome = ["status", "tol", "median_s", "first_call_s", *errors, "reason"]
    filled = [name for name in outcome if (rows[name].notna() & rows[name].ne("")).any()]
    shown = rows[[*varying, "backend", *filled]]
    table = shown.to_html(max_rows=_MOST_ROWS, na_rep="", float_format="{:.3g}".format, border=0)
    return _tag("p", caption) + Markup(table)
