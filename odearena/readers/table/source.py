"""The sheets of a text file, a workbook or a DataFrame."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from odearena.base.errors import InputError
from odearena.base.requirements import require
from odearena.readers import limits
from odearena.readers.table.dialect import Dialect
from odearena.readers.table.monitor import from_monitor
from odearena.readers.table.sheet import Sheet, check_size, of_values
from odearena.readers.text import decoded, read_bytes

Source = Path | pd.DataFrame


def read_sheets(source: Source, dialect: Dialect, wanted: Collection[str] = ()) -> list[Sheet]:
    if isinstance(source, pd.DataFrame):
        return [_from_frame(source)]
    content = read_bytes(source, limits.DATA_BYTES)
    if content.startswith(b"PK\x03\x04"):
        require(["openpyxl"], f"{source}: cannot be read as a workbook")
        from odearena.readers.table.workbook import read_workbook  # openpyxl is slow to import

        return read_workbook(source, content, dialect.sheet)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{source}: is an old or locked workbook; save it as plain xlsx or CSV")
    check_size(str(source), rows=content.count(b"\n"))  # before the decoding, where it can be
    if (text := decoded(content, dialect.encoding)) is None:
        advice = "save it as UTF-8 text or xlsx, or name its encoding in [data] encoding"
        raise InputError(f"{source}: is not a text file that can be decoded; {advice}")
    check_size(str(source), rows=text.count("\n"))
    lines = text.removesuffix("\x1a").split("\n")
    sheet = Sheet(str(source), lines, dialect.delimiter, is_unfinished=bool(lines[-1]))
    return [from_monitor(sheet, lines, wanted, counts_rows=bool(dialect.interval))]


def _from_frame(frame: pd.DataFrame) -> Sheet:
    name = "the DataFrame"
    check_size(name, rows=len(frame))
    if levels := [name for name in frame.index.names if name not in (None, *frame.columns)]:
        frame = frame.reset_index(levels)
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    sheet = of_values(name, [[*frame.columns], *rows])
    return sheet._replace(names=sheet.lines[0])
