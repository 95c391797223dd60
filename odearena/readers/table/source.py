"""A text file, a workbook or a DataFrame as lines of text, in which one reader finds the table.

The last two also keep their cells, so a number or a time there is never read from its text.
"""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from odearena.errors import InputError, one_line, suggest
from odearena.readers import limits
from odearena.readers.table.dialect import Dialect
from odearena.readers.text import decoded, read_bytes
from odearena.requirements import require

Source = Path | pd.DataFrame

_UNCOMPUTED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>')


class Sheet(NamedTuple):
    name: str  # for messages
    lines: list[str]
    delimiter: str | None  # if it is known
    title: str | None = None  # in a workbook
    notes: tuple[str, ...] = ()
    cells: Sequence[Sequence[Any]] = ()  # by line, where they have types


def read_sheets(source: Source, dialect: Dialect) -> list[Sheet]:
    if isinstance(source, pd.DataFrame):
        return [_from_frame(source)]
    content = read_bytes(source, limits.DATA_BYTES)
    if content.startswith(b"PK\x03\x04"):
        return _from_workbook(source, content, dialect.sheet)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{source}: is an old or locked workbook; save it as plain xlsx or CSV")
    _check_length(str(source), content.count(b"\n"))  # before the decoding, where it can be
    if (text := decoded(content, dialect.encoding)) is None:
        advice = "save it as UTF-8 text or xlsx, or name its encoding in [data] encoding"
        raise InputError(f"{source}: is not a text file that can be decoded; {advice}")
    _check_length(str(source), text.count("\n"))
    return [Sheet(str(source), text.removesuffix("\x1a").split("\n"), dialect.delimiter)]


def _check_length(name: str, lines: int) -> None:
    if lines > limits.LINES:
        raise InputError(f"{name}: has over {limits.LINES:,} rows, which is the limit; thin it out")


def _from_frame(frame: pd.DataFrame) -> Sheet:
    _check_length(name := "the DataFrame", len(frame))
    if any(each is not None and each not in frame.columns for each in frame.index.names):
        frame = frame.reset_index()
    rows = [[*frame.columns], *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]
    return Sheet(name, _lines(rows), "\t", cells=rows)


def _from_workbook(path: Path, content: bytes, wanted: str | None) -> list[Sheet]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > limits.DATA_BYTES:
                raise InputError(
                    f"{path}: unpacks to over {limits.DATA_BYTES // 10**6} MB, the limit"
                )
            parts = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
            uncomputed = any(_UNCOMPUTED.search(archive.read(name)) for name in parts)
        note = "some formulas have no saved value, and count as gaps; open the file and save it"
        notes = (note,) * uncomputed
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions
            return [
                Sheet(f"{path}, sheet {title!r}", _lines(rows), "\t", title, notes, rows)
                for title, rows in _worksheets(path, content, wanted)
            ]
    except InputError:
        raise
    except Exception as error:  # a damaged archive can raise almost anything
        raise InputError(f"{path}: cannot be read as an xlsx workbook: {one_line(error)}") from None


def _worksheets(path: Path, content: bytes, wanted: str | None) -> Iterator[tuple[str, list[Any]]]:
    require(["openpyxl"], f"{path}: cannot be read as a workbook")
    import openpyxl  # slow to import

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    titles = [sheet.title for sheet in book.worksheets]
    if wanted is not None and wanted not in titles:
        raise InputError(
            f"{path}: [data] sheet: it has no sheet {wanted!r}; {suggest(wanted, titles)}"
        )
    for title in titles if wanted is None else [wanted]:
        sheet: Any = book[title]
        sheet.reset_dimensions()  # which some programs write wrongly
        yield title, list(sheet.iter_rows(values_only=True))


def joined(rows: Iterable[Iterable[str]], delimiter: str) -> Iterator[str]:
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="")
    for row in rows:
        buffer.seek(0)
        buffer.truncate()
        writer.writerow(row)
        yield buffer.getvalue()


def _lines(rows: Iterable[Iterable[Any]]) -> list[str]:
    return [*joined((map(_text, row) for row in rows), "\t")]


def duration_text(span: float) -> str:
    minutes, seconds = divmod(abs(span), 60)
    return f"{'-' * (span < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"


def _text(cell: Any) -> str:
    if isinstance(cell, timedelta):
        return duration_text(cell.total_seconds())
    if isinstance(cell, float):
        return repr(float(cell)).removesuffix(".0")
    if isinstance(cell, bool):
        return str(int(cell))
    return "" if cell is None else " ".join(str(cell).split())
