"""A problem file to start from: a first-order lag, sized to the data if there are any."""

import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from odearena.errors import InputError
from odearena.readers.table.dialect import Dialect
from odearena.readers.table.table import read_table
from odearena.scaffold.survey import Columns, survey


def template(name: str) -> str:
    return resources.files("odearena.scaffold").joinpath(name).read_text(encoding="utf-8")


def problem_text(target: Path, data: Path | None) -> tuple[str, list[str]]:
    """With what the user must still settle."""
    facts: dict[str, Any] = {"rate": 1.0, "start": 1.0, "end": 0.0}
    open_points = []
    if data:
        columns = survey(data)
        facts |= {
            "file": Path(os.path.relpath(data, target.parent)).as_posix(),
            **columns._asdict(),
        }
        try:
            facts |= _sizes(data, columns)
        except InputError as error:
            open_points.append(str(error))
    pages = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    pages.filters["quoted"] = _quoted
    page = pages.from_string(template(f"problem{target.suffix}.jinja"))
    return page.render(name=target.name, **facts), open_points


def _sizes(data: Path, columns: Columns) -> dict[str, float]:
    wanted = dict.fromkeys([columns.time, columns.numeric[0]], str(data))
    table = read_table(data, columns.time, wanted, Dialect(sheet=columns.sheet))
    times, values = (table.columns[name] for name in wanted)
    values = values[np.argsort(times, kind="stable")]
    values = values[~np.isnan(values)]
    found = {"rate": 3 / (np.ptp(times) or 1), "start": values[0], "end": values[-1]}
    return {name: float(f"{value:.3g}") for name, value in found.items()}


def _quoted(text: str) -> str:
    """A string in TOML and in Python alike."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
