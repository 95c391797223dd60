"""Reads a problem file, in TOML, Python or PEtab, or the same as a dict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError
from odearena.base.requirements import is_installed
from odearena.model.arrays import Indices
from odearena.model.experiment import Design, Simulation, lay_out
from odearena.model.problem import Problem
from odearena.readers.data import DataReader, ExperimentData
from odearena.readers.equations import Equations, read_equations
from odearena.readers.experiments import read_overrides
from odearena.readers.folder import is_petab, name_of
from odearena.readers.observations import with_lists_apart
from odearena.readers.parameters import MIXED_EFFECTS
from odearena.readers.planner import RecordPlanner
from odearena.readers.python_file import plain, read_python
from odearena.readers.section import Section, read_toml
from odearena.readers.simulate_section import read_options
from odearena.readers.steady_state import with_settling
from odearena.readers.table.source import Source

_SETTINGS = ("description", "t0", "stiff", "trap", "score", "energy", "steady_state")
_TABLES = (
    *("model", "parameters", "modules", "define", "states", "inputs", "events"),
    *("data", "columns", "experiments", "observe", "simulate"),
)


def read_problem(
    path: Path, data: Source | None = None, options: Mapping[str, float] | None = None
) -> Problem:
    """`data` stands in for the file that [data] names."""
    options = options or {}
    if options and path.suffix != ".py":
        raise InputError(f"{path}: only a problem in Python has options")
    if path.suffix == ".mo":
        advice = f'write a problem file with [model] modelica = "{path.name}"'
        raise InputError(f"{path}: a Modelica model needs guesses and data too; {advice}")
    if is_petab(path):
        return _read_petab(path, data)
    root = read_python(path, options) if path.suffix.lower() == ".py" else read_toml(path)
    name = ":".join([path.stem, *(f"{name}={value}" for name, value in options.items())])
    return _read(root, name, data)


def _read_petab(path: Path, data: Source | None) -> Problem:
    if data is not None:
        raise InputError(f"{path}: PEtab names its own measurement table, so --data replaces none")
    if not all(map(is_installed, ("petab", "libsbml"))):
        raise InputError(f"{path}: PEtab needs two more libraries: pip install 'odearena[petab]'")
    from odearena.readers.petab.problem import read_petab

    return read_petab(path, name_of(path))


def build_problem(definition: Mapping[str, Any], name: str, data: Source | None) -> Problem:
    """Its files are looked for in the current folder."""
    return _read(plain(Path(name.replace("/", "_")), definition), name, data)


def _read(root: Section, name: str, source: Source | None) -> Problem:
    root.refuse(("random", "random_effects", "mixed_effects", "population"), MIXED_EFFECTS)
    root.refuse(("delay", "delays"), "delays, fitted or not, are not supported")
    root.allow(*_SETTINGS, *_TABLES)
    root = with_lists_apart(root)
    overrides, data = read_overrides(root), root.table("data")
    if source is not None:
        data = replace(data, entries=data.entries | {"file": source})
        if overrides and "group" not in data and all("file" in e.data for e in overrides.values()):
            raise root.error(
                "experiments", "every experiment names its own file, so --data replaces none"
            )
    equations = read_equations(root, overrides)
    reader = DataReader(root, data, equations, overrides)
    options = read_options(root.table("simulate"), equations.model)
    experiments = reader.experiments()
    equations = reader.equations
    at_asked_times = reader.times and all(each.simulated is not each.design for each in experiments)
    count = reader.times.drawn if reader.times and (at_asked_times or reader.is_simulated) else None
    blank = Problem(
        name=name,
        description=root.text("description") if "description" in root else "",
        model=equations.model,
        experiments=(),
        simulation=Simulation(
            (), count, replaces_data=reader.is_simulated, refusal=reader.cannot_simulate, **options
        ),
        stiff=root.flag("stiff"),
        is_trap=root.flag("trap"),
        time_label=reader.time_label,
    )
    held_out = [each for each in experiments if not each.is_fitted]
    problem = replace(
        _with_experiments(blank, equations, [each for each in experiments if each.is_fitted]),
        held_out=_with_experiments(blank, equations, held_out) if held_out else None,
        notes=(*equations.notes, *reader.notes),
        sources=tuple(reader.sources),
        modules=equations.scope.modules,
        planner=RecordPlanner([each.record for each in experiments]),
    )
    for each in problem.parameters + (problem.held_out.parameters if problem.held_out else ()):
        if reader.is_simulated and each.truth is None:
            raise root.table("parameters").error(each.name, "simulating the data needs its truth")
    return problem


def _with_experiments(
    blank: Problem, equations: Equations, experiments: Sequence[ExperimentData]
) -> Problem:
    names = [*dict.fromkeys(each.subject for each in experiments)]
    fitted, places = equations.parameters.across(names) if any(names) else ((), [None])
    by_name = dict(zip(names, places, strict=True))
    pairs = [(each, by_name[each.subject]) for each in experiments]
    priors = equations.parameters.priors(fitted, places)

    def placed(design: Design, own: Indices | None) -> Design:
        return with_settling(replace(design, places=own), equations.scope)

    designs = tuple(placed(each.simulated, own) for each, own in pairs)
    return replace(
        blank,
        experiments=tuple(lay_out(placed(each.design, own), each.readings) for each, own in pairs),
        is_likelihood=bool(priors) or equations.model.fits_sigma,
        priors=priors,
        simulation=replace(blank.simulation, designs=designs),
        fitted=fitted,
    )
