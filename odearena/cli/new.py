"""`odearena new`: a problem file or a backend file to start from."""

import argparse
import json
import os
import shlex
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from odearena.base.errors import InputError
from odearena.base.files import write_atomically
from odearena.base.terminal import printable, tell
from odearena.readers.table.dialect import COUNTED
from odearena.readers.table.survey import Columns, survey
from odearena.readers.table.table import read_table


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
        is_near = data.absolute().anchor == target.absolute().anchor  # not on another drive
        file = Path(os.path.relpath(data, target.parent)) if is_near else data.absolute()
        facts |= {"file": file.as_posix(), **columns._asdict()}
        if columns.time == COUNTED:
            open_points.append(f"{data} seems to have no times; set [data] interval in {target}")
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
    table = read_table(data, columns.time, wanted, columns.dialect)
    times, values = (table.columns[name] for name in wanted)
    values = values[np.argsort(times, kind="stable")]
    values = values[~np.isnan(values)]
    found = {"rate": 3 / (np.ptp(times) or 1), "start": values[0], "end": values[-1]}
    return {name: float(f"{value:.3g}") for name, value in found.items()}


def _quoted(text: str) -> str:
    """A string in TOML and in Python alike."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
