"""JSON and CSV as odearena stores them: strict, safe to open, and free of anything private."""

import json
import math
import re
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import pandas as pd

from odearena.base.errors import InputError
from odearena.base.files import write_atomically
from odearena.base.privacy import redacted

# Stored things are matched by these, so a plain name stays even if a password is the same word.
_NAMES = {
    *("problem", "backend", "measure", "device", "dtype", "row", "status", "kind", "purpose"),
    *("key", "id", "work", "digest", "problem_digest", "parameter", "name", "framework", "side"),
    *("source", "commits"),
}


def publishable(document: Any) -> Any:
    """The document with its text redacted, and null for NaN and infinity, which JSON lacks."""
    return _converted(document, None, keeps_nan=False)


def redacted_values(value: Any, name: object = None) -> Any:
    """The value with its text redacted. `name` is the key or the column that it stands under."""
    return _converted(value, name, keeps_nan=True)


def _converted(value: Any, name: object, *, keeps_nan: bool) -> Any:
    if isinstance(value, float):
        return value if keeps_nan or math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _converted(entry, key, keeps_nan=keeps_nan) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_converted(entry, name, keeps_nan=keeps_nan) for entry in value]
    if not isinstance(value, str) or (name in _NAMES and re.fullmatch(r"[\w.:=+-]+", value)):
        return value
    return redacted(value)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(publishable(content), allow_nan=False) + "\n")


def read_json(path: Traversable) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is cut short or damaged: {error}") from None


def write_csv(path: Path, table: pd.DataFrame) -> None:
    safe = table.astype(object).apply(_guard_column).rename(columns=not_a_formula)
    write_atomically(path, safe.to_csv(index=False))


def _guard_column(column: "pd.Series[Any]") -> "pd.Series[Any]":
    cells = [not_a_formula(redacted_values(cell, column.name)) for cell in column]
    return pd.Series(cells, column.index, dtype=object)


def not_a_formula(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like this."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky else cell
