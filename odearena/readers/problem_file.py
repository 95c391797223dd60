"""Reads a TOML problem file."""

import tomllib
from pathlib import Path

from odearena.errors import InputError
from odearena.model.problem import Problem
from odearena.readers.data import read_experiment
from odearena.readers.equations import read_model
from odearena.readers.section import Section
from odearena.readers.text import read_text

_SETTINGS = ("description", "t0", "stiff", "score", "energy")
_TABLES = ("parameters", "define", "states", "inputs", "data", "observe")


def read_problem(path: Path, data: Path | None = None) -> Problem:
    """`data` stands in for the file that [data] names."""
    try:
        root = Section(path, tomllib.loads(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid TOML: {error}") from None
    root.allow(*_SETTINGS, *_TABLES)
    model, schedule = read_model(root)
    experiment, notes = read_experiment(root, model, schedule, data)
    return Problem(
        name=path.stem,
        description=root.text("description") if "description" in root else "",
        model=model,
        experiments=(experiment,),
        stiff="stiff" in root and root.get("stiff", (bool,), "true or false"),
        time_label=root.table("data").text("time"),
        notes=tuple(notes),
    )
