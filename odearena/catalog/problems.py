"""Finds a problem by its name or path, and loads it so that it is ready to be solved."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from odearena.base.errors import InputError, NoReferenceError, ReferenceTimeoutError, suggest
from odearena.base.inputs import collected_inputs
from odearena.base.requirements import builtin_folder
from odearena.base.terminal import tell
from odearena.model.problem import Problem
from odearena.readers.folder import name_of, problems_in
from odearena.readers.problem_file import read_problem
from odearena.readers.table.source import Source
from odearena.reference.assertions import failed_assertion
from odearena.reference.settling import settled_at_guess
from odearena.reference.simulate import simulated
from odearena.reference.survey import with_sizes
from odearena.reference.time_limit import reference_limit

CORE_PROBLEMS = ("pendulum", "pinn-pendulum", "pvtol")


def builtin_problems() -> dict[str, Path]:
    """Returns the file of each built-in problem, by its name."""
    files = sorted(builtin_folder("problems").glob("[!_]*"))
    return {path.stem: path for path in files if path.suffix in (".toml", ".py")}


def load_problem(asked: str, data: Source | None = None, *, as_given: bool = False) -> Problem:
    """Loads one problem by its name or path, with `data` in place of its own if that is given.

    A problem in Python may be followed by options, as in `neural-ode:width=64`.

    PEtab lets a nominal value lie outside its bounds. Unless it is wanted `as_given`, the guess
    is then the nearer bound.
    """
    if is_folder(asked):
        count = len(problems_in(Path(asked)))
        if count > 1:
            raise InputError(f"{asked}: has {count} problems; name one, or give it to `run`")
    problems = _load_family(asked, data, as_given=as_given)
    if len(problems) > 1:
        raise InputError(f"{asked}: is {len(problems)} problems; give each option one value")
    return problems[0]


def load_problems(names_or_problems: Iterable[str | Problem]) -> list[Problem]:
    """Loads several problems, each once, and refuses two different ones of the same name.

    An option with several values, as in `neural-ode:width=2,20`, gives a problem for each.
    """
    problems: dict[str, Problem] = {}
    for asked in names_or_problems:
        family = _load_family(asked, None) if isinstance(asked, str) else [asked]
        for problem in family:
            if problems.setdefault(problem.name, problem).digest() != problem.digest():
                where = f"{asked}: " if isinstance(asked, str) else ""
                raise InputError(
                    f"{where}another problem is named {problem.name!r} too; rename one"
                )
    return list(problems.values())


def tell_notes(problem: Problem) -> None:
    for note in problem.notes:
        tell(f"note: {note}")


def is_folder(asked: str | Problem) -> bool:
    """Tells whether a folder is asked for. A built-in problem goes before a folder of its name."""
    return isinstance(asked, str) and asked not in builtin_problems() and os.path.isdir(asked)  # noqa: PTH112


def load_folder(folder: Path, unread: dict[str, str], seconds: float) -> Iterator[Problem]:
    """Yields the problems in a folder. The reference may take `seconds` to prepare each.

    One that cannot be read is left out, and entered in `unread` with the cause.
    """
    files = problems_in(folder)
    for number, (name, path) in enumerate(files.items(), 1):
        tell(f"reading {name} ({number} of {len(files)})")
        try:
            with reference_limit(seconds, name):
                problem = replace(load_problem(str(path)), name=name)
        except InputError as error:
            tell(f"{name} is left out: {error}")
            unread[name] = str(error)
        else:
            yield problem
    if files.keys() <= unread.keys():
        raise InputError(f"{folder}: none of its problems can be read")


def _load_family(asked: str, data: Source | None, *, as_given: bool = False) -> list[Problem]:
    """Loads the problems in a folder, or one for each combination of a file's options."""
    if is_folder(asked):
        return [
            replace(load_problem(str(path), data, as_given=as_given), name=name)
            for name, path in problems_in(Path(asked)).items()
        ]
    name, settings = split_options(asked)
    options = _read_options(asked, settings)
    builtins = builtin_problems()
    if name not in builtins and is_bare_name(name):
        valid = [*builtins, *(file.name for file in sorted(Path().glob("*.toml")))]
        raise InputError(f"unknown problem {name!r}; {suggest(name, valid)}")
    path = builtins.get(name, Path(name))
    with collected_inputs() as inputs:
        family = [
            read_problem(path, data, dict(zip(options, values, strict=True)))
            for values in product(*options.values())
        ]
    loaded = []
    for problem in family:
        # The source is what loads the problem again. Its name is the file's stem and its options.
        source = name + problem.name.removeprefix(name_of(path)) if data is None else ""
        problem = replace(problem, files=tuple(inputs.values()), source=source)
        if not as_given:
            problem = _within_bounds(problem)
        loaded.append(with_readings(problem, str(path)))
    return loaded


def _within_bounds(problem: Problem) -> Problem:
    if not problem.is_nominal:
        return problem
    return problem.with_guess(problem.guess.clip(*problem.bounds))


def with_readings(problem: Problem, place: str) -> Problem:
    """Completes a problem that has just been read with what only the reference can tell.

    It gets time to settle, simulated data if it has none, and a size for each parameter whose guess
    is 0. Its assertions are checked. A message about it begins with `place`.
    """
    try:
        problem = settled_at_guess(problem)
    except NoReferenceError as error:
        raise InputError(f"{place}: at the guess, {error}") from None
    _require_assertions(problem, place)
    try:
        return with_sizes(simulated(problem) if problem.simulation.replaces_data else problem)
    except NoReferenceError as error:
        raise InputError(f"{place}: [simulate]: at the true parameters, {error}") from None


def _require_assertions(problem: Problem, place: str) -> None:
    points = {"the guess": problem.guess}
    if problem.simulation.replaces_data:
        points["the true parameters"] = problem.truth
    for name, p in points.items():
        try:
            cause = failed_assertion(problem, p)
        except ReferenceTimeoutError as error:
            cause = str(error)
        if cause:
            raise InputError(f"{place}: at {name}, {cause}")


def split_options(asked: str) -> tuple[str, list[str]]:
    """Returns the name or path, and each `key=values` that follows it after a colon."""
    if os.path.isfile(asked):  # noqa: PTH113
        return asked, []
    name, *settings = re.split(r":(?=\w+=)", asked)
    return name, settings


def is_bare_name(name: str) -> bool:
    """Tells whether a name neither looks like a path nor is that of a file or a folder."""
    path = Path(name)
    return not (path.suffix or path.name != name or path.is_file() or is_folder(name))


def _read_options(asked: str, settings: list[str]) -> dict[str, list[float]]:
    """Returns the values of each option. A whole number becomes an int."""
    options = {}
    for setting in settings:
        key, _, listed = setting.partition("=")
        try:
            values = [float(text) for text in listed.split(",")]
        except ValueError:
            raise InputError(f"{asked}: {key} should be numbers, as in {key}=2,20") from None
        options[key] = [int(value) if value.is_integer() else value for value in values]
    return options
