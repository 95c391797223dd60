"""Reads a problem file, in TOML or in Python."""

from collections.abc import Mapping
from pathlib import Path

from odearena.errors import InputError
from odearena.model.problem import Problem
from odearena.readers.data import read_experiment
from odearena.readers.equations import read_model
from odearena.readers.python_file import read_python
from odearena.readers.section import read_toml

_SETTINGS = ("description", "t0", "stiff", "score", "energy")
_TABLES = ("parameters", "define", "states", "inputs", "data", "observe", "simulate")


def read_problem(
    path: Path, data: Path | None = None, options: Mapping[str, float] | None = None
) -> Problem:
    """`data` stands in for the file that [data] names."""
    options = options or {}
    if options and path.suffix != ".py":
        raise InputError(f"{path}: only a problem in Python has options")
    root = read_python(path, options) if path.suffix == ".py" else read_toml(path)
    root.allow(*_SETTINGS, *_TABLES)
    model, schedule = read_model(root)
    experiment, simulation, notes = read_experiment(root, model, schedule, data)
    return Problem(
        name=":".join([path.stem, *(f"{name}={value}" for name, value in options.items())]),
        description=root.text("description") if "description" in root else "",
        model=model,
        experiments=(experiment,),
        simulation=simulation,
        stiff="stiff" in root and root.get("stiff", (bool,), "true or false"),
        time_label="t" if simulation.replaces_data else root.table("data").text("time"),
        notes=tuple(notes),
    )
