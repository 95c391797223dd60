"""A table as Markdown, CSV and LaTeX, a row at a time so that the page can sort and filter it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

from odearena.base.terminal import printable
from odearena.report.document import Number, Table
from odearena.report.formats.markdown import markdown_table
from odearena.store.formats import not_a_formula


class Export(NamedTuple):
    head: str
    rows: list[str]
    foot: str = ""

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.head, *self.rows, self.foot])) + "\n"


def _markdown(table: Table) -> Export:
    names, rule, *rows = markdown_table(table).split("\n")
    return Export(f"{names}\n{rule}", rows)


def _csv(table: Table) -> Export:
    """A column of numbers has them unrounded, with the unit in its heading."""
    columns = []
    for name, *cells in zip(table.columns, *table.cells, strict=True):
        units = {cell.unit if isinstance(cell, Number) else None for cell in cells if cell}
        if len(units) == 1 and (unit := units.pop()) is not None:
            values = [f"{cell.value:.10g}" if cell else "" for cell in cells]
            columns.append([_text(name) + f" ({unit})" * bool(unit), *values])
        else:
            columns.append([_text(each) for each in (name, *cells)])
    head, *rows = map(_csv_line, zip(*columns, strict=True))
    return Export(head, rows)


def _text(cell: str) -> str:
    return str(not_a_formula(printable(cell)))


def _csv_line(cells: Iterable[str]) -> str:
    csv.writer(line := io.StringIO(), lineterminator="").writerow(cells)
    return line.getvalue()


def _latex(table: Table) -> Export:
    """It needs the booktabs package."""
    sides = "".join("l" if table.is_left(name) else "r" for name in table.columns)
    names, *rows = (
        " & ".join(map(latex_text, row)) + r" \\" for row in [table.columns, *table.cells]
    )
    head = [f"% {printable(table.title)}", rf"\begin{{tabular}}{{{sides}}}", r"\toprule", names]
    return Export("\n".join([*head, r"\midrule"]), rows, "\\bottomrule\n\\end{tabular}")


_LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    # After the end of a row, [ and * would be read as its arguments.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "–": "--",
    "µ": r"\textmu{}",
    "±": r"\textpm{}",
    "×": r"\texttimes{}",
    "−": "$-$",
}


def latex_text(text: str) -> str:
    spelt = "".join(
        _LATEX.get(sign) or _greek(sign) for sign in printable(text).replace("--", "-\0-")
    )
    return spelt.replace("\0", "{}")


def _greek(sign: str) -> str:
    """pdfLaTeX has these only in mathematics. Other scripts need XeLaTeX or LuaLaTeX."""
    if re.fullmatch("[α-ξπρσ-ωΓΔΘΛΞΠΣΥΦΨΩ]", sign):
        name = unicodedata.name(sign).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{name if sign.islower() else name.capitalize()}$"
    return sign


class Format(NamedTuple):
    label: str
    suffix: str
    write: Callable[[Table], Export]


FORMATS = {
    "markdown": Format("Markdown", "md", _markdown),
    "csv": Format("CSV", "csv", _csv),
    "latex": Format("LaTeX", "tex", _latex),
}
