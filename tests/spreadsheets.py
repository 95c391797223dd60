"""Saves a grid of cells as people do."""

import csv
import io

import openpyxl
from hypothesis import strategies as st

# How spreadsheets and Windows save a grid: the separator, decimal mark, encoding and line end.
WAYS = st.sampled_from(
    [
        (",", ".", "utf-8", "\n"),
        (",", ".", "utf-8-sig", "\r\n"),
        (";", ",", "cp1252", "\r\n"),
        ("\t", ",", "utf-16", "\r\n"),
        ("\t", ".", "utf-8", "\r"),
        "xlsx",
    ]
)


def saved(factory, grid, way, *, padded=True):
    path = factory.getbasetemp() / "layout.txt"
    if way == "xlsx":
        book = openpyxl.Workbook()
        for row in grid:
            book.active.append(row)
        book.save(content := io.BytesIO())
        path.write_bytes(content.getvalue())
        return path
    separator, decimal, encoding, end = way
    text, width = io.StringIO(), max(map(len, grid)) * padded
    csv.writer(text, delimiter=separator, lineterminator=end).writerows(
        [f"{x:.2f}".replace(".", decimal) if isinstance(x, float) else x for x in row]
        + [None] * (width - len(row))
        for row in grid
    )
    path.write_bytes(text.getvalue().encode(encoding))
    return path
