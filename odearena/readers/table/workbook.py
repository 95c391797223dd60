"""The sheets of an xlsx workbook, with the saved values of its cells."""

import io
import re
import warnings
import zipfile
from pathlib import Path
from statistics import mode
from typing import Any

import openpyxl
from openpyxl.cell.rich_text import CellRichText, TextBlock

# Its public reader fills in every empty cell up to a formatted one, however far away that is,
# and does not tell a formula that has no saved value from an empty cell.
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from odearena.base.errors import InputError, one_line, suggest
from odearena.readers import limits
from odearena.readers.table.sheet import Sheet, Unreadable, check_size, of_values

# A program that writes formulas without computing them saves 0 for each, and sets this.
_UNCOMPUTED = re.compile(rb'fullCalcOnLoad="(1|true)"')
_UNSAVED = Unreadable(
    "=", "is a formula with no saved value; open the file in a spreadsheet, and save it"
)
_STRUCK = "is struck through; empty the cell to leave it out, or remove the stroke to use it"


def read_workbook(path: Path, content: bytes, wanted: str | None) -> list[Sheet]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions
            return _sheets(path, content, wanted)
    except InputError:
        raise
    except Exception as error:  # a damaged archive can raise almost anything
        raise InputError(f"{path}: cannot be read as an xlsx workbook: {one_line(error)}") from None


def _sheets(path: Path, content: bytes, wanted: str | None) -> list[Sheet]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limits.DATA_BYTES:
            raise InputError(f"{path}: unpacks to over {limits.DATA_BYTES // 10**6} MB, the limit")
        for part in archive.namelist():
            check_size(str(path), rows=archive.read(part).count(b"</row>"))
        is_computed = not _UNCOMPUTED.search(archive.read("xl/workbook.xml"))
    book = openpyxl.load_workbook(
        io.BytesIO(content), read_only=True, data_only=True, rich_text=True
    )
    titles = [sheet.title for sheet in book.worksheets]
    if wanted is not None and wanted not in titles:
        raise InputError(
            f"{path}: [data] sheet: it has no sheet {wanted!r}; {suggest(wanted, titles)}"
        )
    sheets = []
    for title in titles if wanted is None else [wanted]:
        name = f"{path}, sheet {title!r}"
        sheets.append(of_values(name, _rows(name, _Parser(book, title, is_computed)), title))
    return sheets


class _Parser(WorkSheetParser):  # type: ignore[misc]
    def __init__(self, book: Any, title: str, is_computed: bool) -> None:
        super().__init__(
            book[title]._get_source(),
            book[title]._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
            rich_text=True,
        )
        self._no_values = (None,) if is_computed else (None, 0)
        fonts = [book._fonts[style.fontId] for style in book._cell_styles]
        self._struck_styles = {k for k, font in enumerate(fonts) if font.strike}

    def parse_cell(self, element: Any) -> tuple[int, Any]:
        """The cell's column, counted from 0, and its value."""
        cell = super().parse_cell(element)
        value = cell["value"]
        is_formula = element.find(FORMULA_TAG) is not None
        is_struck = cell["style_id"] in self._struck_styles
        if isinstance(value, CellRichText):
            is_struck |= any(run.font.strike for run in value if isinstance(run, TextBlock))
            value = str(value)
        if is_formula and value in self._no_values and element.get("t") != "str":
            value = _UNSAVED
        elif value is not None and is_struck:
            value = Unreadable(str(value), _STRUCK)
        return cell["column"] - 1, value


def _rows(name: str, parser: _Parser) -> list[list[Any]]:
    """The values by row, up to the last that has any. Each row is as wide as most are, or wider."""
    filled: dict[int, dict[int, Any]] = {}
    for number, cells in parser.parse():
        if values := {column: value for column, value in cells if value is not None}:
            filled[number - 1] = values
    if not filled:
        return [[]]
    usual = mode(max(values) + 1 for values in filled.values())
    widths = {row: max(usual, max(values) + 1) for row, values in filled.items()}
    check_size(name, rows=max(filled) + 1, cells=sum(widths.values()))
    return [
        [*map(filled[row].get, range(widths[row]))] if row in filled else []
        for row in range(max(filled) + 1)
    ]
