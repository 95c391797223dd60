"""The files that a PEtab problem names, and the rows of its tables."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError, suggest
from odearena.readers import limits
from odearena.readers.petab.document import read_document, with_text_keys
from odearena.readers.petab.spelling import CHOICES, is_label, meant_by
from odearena.readers.section import Section
from odearena.readers.text import read_text

_TABLES = ("measurement_files", "observable_files", "condition_files")
_ONE_MODEL = "several models in one problem are not supported"


@dataclass(frozen=True)
class Row:
    file: Path
    line: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        """Empty for a cell that is missing, or NaN."""
        text = self.cells.get(column, "")
        return "" if text.lower() == "nan" else text

    def place(self, column: str) -> str:
        return f"{self.file}: line {self.line}, column {column}"

    def error(self, column: str, cause: str) -> InputError:
        return InputError(f"{self.place(column)}: {cause}")

    def required(self, column: str) -> str:
        if not self[column]:
            raise self.error(column, "is empty")
        return self[column]

    def number(self, column: str, default: float | None = None, *, finite: bool = True) -> float:
        if default is not None and not self[column]:
            return default
        with suppress(ValueError):
            if math.isfinite(value := float(self.required(column))) or not finite:
                return value
        raise self.error(
            column, f"should be a {'finite ' * finite}number, not {self[column]!r:.60}"
        )

    def listed(self, column: str) -> list[str]:
        return [each.strip() for each in self[column].split(";")] if self[column] else []

    def choice(self, column: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.required(column) if default is None else self[column] or default
        if value not in choices:
            raise self.error(column, f"unknown value {value!r:.60}; {suggest(value, choices)}")
        return value

    def known(self, column: str, names: Collection[str], kind: str) -> str:
        if (name := self.required(column)) not in names:
            raise self.error(column, f"there is no {kind} {name!r:.60}; {suggest(name, names)}")
        return name


def by_id(rows: list[Row], column: str) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for row in rows:
        if (first := found.setdefault(row.required(column), row)) is not row:
            where = f"line {first.line} of {first.file.name}"
            raise row.error(column, f"{row[column]!r} is already on {where}")
    return found


class Files:
    """`notes` and `sources` gather what the problem will say of its reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        root = Section(path, read_document(path))
        self.notes: list[str] = []
        self.sources: list[str] = []
        given = root.get("format_version", (int, float, str), "1 or 2")
        if (major := str(given).partition(".")[0]) not in ("1", "2"):
            raise root.error("format_version", f"should be 1 or 2, not {given!r:.40}")
        self.version = int(major)
        self._check_extensions(root.table("extensions") if root.entries.get("extensions") else None)
        if self.version == 1:
            root.allow("format_version", "parameter_file", "problems", "extensions", "id")
            problems = root.get("problems", (list,), "a list with one entry")
            if len(problems) != 1 or not isinstance(problems[0], dict):
                raise root.error("problems", f"should have one entry; {_ONE_MODEL}")
            own = Section(path, with_text_keys(problems[0]), ("problems",))
            own.allow("sbml_files", "visualization_files", *_TABLES)
            self._lists = root.under(own)
            models = self._paths("sbml_files")
        else:
            others = ("parameter_files", "model_files", "experiment_files", "mapping_files")
            root.allow("format_version", "id", "extensions", *others, *_TABLES)
            self._lists, entries = root, root.table("model_files")
            models = [self._model(entries.table(name)) for name in entries]
            self.model_id = next(iter(entries), "")
        if len(models) != 1:
            key = "sbml_files" if self.version == 1 else "model_files"
            raise self._lists.error(key, _ONE_MODEL if models else "should name a model")
        (self.model,) = models

    def _check_extensions(self, extensions: Section | None) -> None:
        for name in extensions or ():
            assert extensions
            if extensions.table(name).flag("required", default=True):
                raise extensions.error(name, "this extension of PEtab is not supported")
            self.notes.append(f"{self.path}: the optional extension {name!r} is not used")

    def _model(self, entry: Section) -> Path:
        if (language := entry.text("language")).lower() != "sbml":
            raise entry.error("language", f"only SBML models are supported, and not {language!r}")
        return self._path(entry, "location", entry.text("location"))

    def _paths(self, key: str) -> list[Path]:
        given = self._lists.get(key, (str, list), "a list of files")
        return [self._path(self._lists, key, x) for x in ([given] if type(given) is str else given)]

    def _path(self, section: Section, key: str, name: Any) -> Path:
        if not isinstance(name, str):
            raise section.error(key, "should list the names of files")
        if re.match(r"\w\w+://", name):
            raise section.error(key, f"{name!r:.80} is an address; save the file, and name that")
        if not (path := self.path.parent / name).is_file():
            raise section.error(key, f"there is no file {path}")
        return path

    def rows(
        self,
        key: str,
        required: Collection[str],
        optional: Collection[str] | None = (),
        *,
        needed: bool = True,
    ) -> list[Row]:
        """Of all files under that key. With None for `optional`, the caller sees to the columns."""
        if not needed and not self._lists.entries.get(key):
            return []
        found: list[Row] = []
        for path in self._paths(key):
            rows = list(_rows(path, required, limits.LINES - len(found)))
            found += rows
            self.sources.append(f"{path}: {len(rows):,} {'row' if len(rows) == 1 else 'rows'}")
            if optional is not None:
                self._check_columns(rows, [*required, *optional])
        return found

    def _check_columns(self, rows: list[Row], defined: Collection[str]) -> None:
        """PEtab allows further columns. One that stands in for an empty one of its own is wrong."""
        first_filled = {name: row for row in reversed(rows) for name in row.cells if row[name]}
        others = [name for name in first_filled if name not in defined and not is_label(name)]
        for name in others:
            filled = [row for row in rows if row[name]]
            meant = meant_by(name, {row[name] for row in filled}, defined)
            if not meant or (meant in first_filled and meant not in CHOICES):
                continue
            if instead := [row for row in filled if not row[meant]]:
                raise instead[0].error(
                    name,
                    f"version {self.version} of PEtab has no such column; did you mean {meant!r}? "
                    "If it is a column of your own, give it a name that is less alike",
                )
        if others:
            self.notes.append(
                f"{rows[0].file}: version {self.version} of PEtab gives no meaning to these "
                f"columns, and they are not used: {', '.join(others)}"
            )


def _rows(path: Path, required: Collection[str], most: int) -> Iterator[Row]:
    text = read_text(path, limits.DATA_BYTES)
    if text.rstrip().count("\n") > most:
        raise InputError(f"{path}: the table is over the limit of {limits.LINES:,} rows")
    reader = csv.reader(io.StringIO(text), delimiter="\t")
    lines, line = [], 1
    try:
        for cells in reader:
            if any("\t" in cell for cell in cells):
                raise InputError(f'{path}: line {line}: a cell opens with " and runs past a tab')
            lines.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}: line {reader.line_num}: {error}") from None
    (line, header), *body = [each for each in lines if any(each[1])] or [(1, [])]
    for name in (name for name in required if name not in header):
        advice = "the columns should be separated by tabs" if len(header) < 2 else ""
        cause = f"there is no column {name}; {advice or suggest(name, header)}"
        raise InputError(f"{path}: line {line}: {cause}")
    for name in (name for name, count in Counter(header).items() if name and count > 1):
        raise InputError(f"{path}: line {line}: two columns are named {name}")
    for line, cells in body:
        if any(cells[len(header) :]):
            raise InputError(f"{path}: line {line}: has more cells than there are columns")
        pairs = enumerate(zip(header, cells, strict=False), 1)
        yield Row(path, line, {n or f"number {k}": cell for k, (n, cell) in pairs if n or cell})
