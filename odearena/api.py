"""odearena from Python. Solvers run in other processes, so the caller's settings stay."""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from odearena.catalog import forget_backends, load_problem, with_readings
from odearena.cli.arguments import UsageError, parser
from odearena.cli.fit import fitted, write_plot
from odearena.cli.output import tell_notes
from odearena.cli.run import measured
from odearena.errors import InputError, NoReferenceError, suggest
from odearena.measure.fit_curves import fit_curves
from odearena.measure.single_fit import Answer
from odearena.model.problem import Problem
from odearena.readers.problem_file import build_problem
from odearena.workers.isolated import isolated

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Path = str | os.PathLike[str]
_Data = _Path | pd.DataFrame | Mapping[str, Any]
_Given = Problem | _Path | Mapping[str, Any] | Callable[[], Mapping[str, Any]]


@dataclass(frozen=True, repr=False)
class FitResult(Answer):
    """It has what `odearena fit --json` prints as attributes."""

    problem: Problem = field(kw_only=True)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the reader skipped or assumed."""
        return self.problem.notes

    @property
    def table(self) -> pd.DataFrame:
        """The value and the standard error of each parameter and scored quantity."""
        values = pd.Series(self.parameters | self.scored, dtype=float)
        return pd.DataFrame(
            {"value": values, "stderr": pd.Series(self.stderr, values.index, float)}
        )

    def plot(self) -> "Figure":
        """The fit over the data, and its residuals."""
        from odearena.report.figures.single_fit import fit_figure

        if not self.parameters:
            raise InputError(f"there is no fit to draw: {self.reason}")
        try:
            return fit_figure(fit_curves(self.problem, self))
        except NoReferenceError as error:
            raise InputError(f"the fit cannot be drawn without the reference: {error}") from None

    def __repr__(self) -> str:
        head = f"{self.problem.name}: {self.status} ({self.backend}) {self.reason}".rstrip()
        return f"{head}\n{self.table}" if self.parameters else head


def load(problem: _Given, data: _Data | None = None, *, name: str = "problem") -> Problem:
    """From a built-in name, a path, or a dict with the keys of a problem file.

    `data` stands in for its data file: a path, a DataFrame, or a dict of columns.
    """
    source = _source(data)
    if isinstance(problem, Problem):
        if source is not None:
            raise InputError(f"{problem.name}: is loaded already; give `data` to odearena.load")
        return problem
    given = problem() if callable(problem) else problem
    if isinstance(given, Mapping):
        return with_readings(build_problem(given, name, source), name)
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a problem should be a name, a path or a dict, not {given!r:.60}")
    return load_problem(os.fspath(given), source)


def fit(
    problem: _Given, backend: _Path | None = None, *, data: _Data | None = None, **options: Any
) -> FitResult:
    """`odearena fit`. The options are its flags, as in tol=1e-9 or starts=8."""
    loaded = load(problem, data)
    args = _arguments(["fit", "-"], {"backend": backend, **options})
    tell_notes(loaded)
    (answer,) = isolated(_fit, loaded, args)
    result = FitResult(**vars(answer), problem=loaded)
    if args.plot and result.parameters:
        write_plot(loaded, result, args)
    return result


def run(
    problems: _Given | Sequence[_Given] = (), backends: _Path | Sequence[_Path] = (), **options: Any
) -> pd.DataFrame:
    """The rows of `odearena run`. The options are its flags, as in tol=[1e-6, 1e-8].

    The run is stored as the command would store it, and `attrs["folder"]` says where.
    """
    forget_backends()
    chosen = [f"--backend={os.fspath(each)}" for each in _listed(backends)]
    args = _arguments(["run", *chosen], options)
    for number, each in enumerate(given := _listed(problems), 1):
        name = f"problem-{number}" if len(given) > 1 else "problem"
        args.problems.append(each if isinstance(each, str) else load(each, name=name))
    stored, _ = measured(args, lambda *_: None)
    table = stored.table()
    table.attrs["folder"] = str(stored.folder)
    return table


def _fit(problem: Problem, args: argparse.Namespace) -> Iterator[Answer]:
    yield fitted(problem, args)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | np.ndarray) else [given]


def _source(data: _Data | None) -> Path | pd.DataFrame | None:
    if data is None or isinstance(data, pd.DataFrame):
        return data
    try:
        return pd.DataFrame(dict(data)) if isinstance(data, Mapping) else Path(data)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"data should be a path, a DataFrame or a dict of columns: {error}"
        ) from None


def _arguments(words: list[str], options: Mapping[str, Any]) -> argparse.Namespace:
    """Through the command's own parser, so that both take the same values."""
    defaults = vars(parser().parse_args(words))
    for name, value in options.items():
        if name not in defaults:
            raise InputError(f"unknown option {name!r}; {suggest(name, defaults)}")
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [] if value is defaults[name] else [f"--{flag}" if value else f"--no-{flag}"]
        elif value is not None:
            words.append(f"--{flag}={','.join(map(str, _listed(value)))}")
    try:
        args = parser().parse_args(words)
    except UsageError as error:
        raise InputError(str(error)) from None
    args.words = ["odearena", *words]
    return args
