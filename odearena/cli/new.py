"""`odearena new`: a problem file or a backend file to start from."""

import argparse
import json
import os
import re
import shlex
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from odearena.errors import InputError
from odearena.files import write_atomically
from odearena.progress import tell
from odearena.readers.table import clock
from odearena.readers.table.cells import NUMBER_START
from odearena.readers.table.dialect import Dialect
from odearena.readers.table.header import is_value
from odearena.readers.table.table import choose_sheet, read_table
from odearena.report.formats.terminal import printable

_TIME = re.compile(
    r"(?i)(t|time\w*|zeit\w*|temps|tiempo|date\w*|elapsed\w*|year|day|hours?|sec\w*|millis|t_[mu]?s(ec)?)\b"
)
_GROUP = re.compile(r"(?i)(id|run|subject|patient|trial|experiment|batch|group)(_?id)?")
_INDEX = re.compile(r"(?i)(|#|n|no\.?|index|row|record|sample|unnamed.*)")


class Columns(NamedTuple):
    time: str
    numeric: list[str]
    group: str | None
    sheet: str | None


def new_command(args: argparse.Namespace) -> int:
    file = _target(args)
    if args.backend:
        name = json.dumps(file.stem, ensure_ascii=False)
        text, open_points = template("backend.py.txt").replace('"jax-midpoint"', name), list[str]()
    else:
        text, open_points = problem_text(file, args.data)
    try:
        write_atomically(file, text)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}") from None
    for message in open_points:
        tell(f"note: {message}")
    step = "conform" if args.backend else "check"
    print(printable(f"Wrote {file}. Next: odearena {step} {shlex.quote(str(file))}"))
    return 0


def _target(args: argparse.Namespace) -> Path:
    if args.backend and args.data:
        raise InputError("--data: a backend file needs none")
    kinds = (".py",) if args.backend else (".toml", ".py")
    default = "my_backend" if args.backend else args.data.stem if args.data else "problem"
    file: Path = args.file or Path(default + kinds[0])
    if file.is_dir():
        raise InputError(f"{file}: is a folder; name a file")
    file = file if file.suffix else file.with_suffix(kinds[0])
    if file.suffix not in kinds:
        advice = "" if args.backend else "; a table goes after --data"
        raise InputError(f"{file}: should end in {' or '.join(kinds)}{advice}")
    if file.exists() and not args.overwrite:
        raise InputError(f"{file}: exists; name another file, or add --overwrite")
    return file


def template(name: str) -> str:
    return (resources.files("odearena.cli") / "templates" / name).read_text(encoding="utf-8")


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


def survey(file: Path) -> Columns:
    """A first look at a table: which column is the time, and which hold numbers."""
    sheet, header, _ = choose_sheet(file, (), Dialect())
    rows = [header.split(line) for line in sheet.lines[header.first_data_line - 1 :][:200]]
    rows = [row for row in rows if sum(map(is_value, row)) > 1]
    titles = header.names or [f"#{k + 1}" for k in range(header.width)]
    names = [t if t and len(header.matches(t)) == 1 else f"#{k + 1}" for k, t in enumerate(titles)]
    cells = [[row[k] for row in rows if k < len(row) and row[k]] for k in range(header.width)]
    valued = [
        k
        for k, own in enumerate(cells)
        if 2 * sum(bool(NUMBER_START.match(c)) for c in own) > len(own)
    ]
    group = next((k for k, title in enumerate(titles) if _GROUP.fullmatch(title)), None)
    if group is not None and not 1 <= len(set(cells[group])) < len(rows) / 2:  # it counts the rows
        valued, group = [k for k in valued if k != group], None
    valued = [k for k in valued if k != group and not _INDEX.fullmatch(titles[k])]
    of_day = [k for k in valued if clock.TIME_OF_DAY.fullmatch(cells[k][0])]
    timed = [k for k in valued if _names_a_time(titles[k])]
    time = next(iter(of_day + timed + valued), None)
    others = [k for k in valued if k != time and not clock.holds_timestamps(cells[k], Dialect())]
    numeric = [k for k in others if k not in timed] or others  # a reading may be a time too
    if time is None or not numeric:
        raise InputError(f"{sheet.name}: should have a column of times and one of readings")
    return Columns(
        names[time],
        [names[k] for k in numeric],
        None if group is None else names[group],
        sheet.title,
    )


def _names_a_time(title: str) -> bool:
    """A capital T, also with its unit, is a temperature."""
    return "time" in title.lower() or bool(_TIME.match(title) and not re.match(r"T\b", title))
