"""What `odearena.fit` returns, and what can be done with it afterwards."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from odearena.base.errors import InputError, NoReferenceError
from odearena.base.files import numbered, write_atomically
from odearena.base.inputs import collected_inputs, note_inputs, require_no_input
from odearena.base.terminal import tell
from odearena.inference.fitter import Answer
from odearena.model.arrays import Array
from odearena.model.problem import Problem

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Path = str | os.PathLike[str]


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
        errors = pd.Series(self.stderr, values.index, float)
        return pd.DataFrame({"value": values, "stderr": errors})

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance of the parameters, in their own units and labelled by their names.

        Its diagonal holds the squares of `stderr`. A parameter without a standard error has NaN
        in its row and its column.
        """
        if self.covariance_array is not None:
            return self._by_parameters(self.covariance_array.copy())
        # This takes no memory, however many weights a network has.
        count = len(self.parameters)
        return self._by_parameters(np.broadcast_to(np.nan, (count, count)))

    @property
    def correlation(self) -> pd.DataFrame:
        """The covariance of each pair of parameters, divided by their standard errors."""
        if self.covariance_array is None:
            return self.covariance
        errors = np.sqrt(np.diag(self.covariance_array))
        return self.covariance / np.outer(errors, errors)

    def _by_parameters(self, matrix: Array) -> pd.DataFrame:
        names = list(self.parameters)
        return pd.DataFrame(matrix, index=names, columns=names, copy=False)

    @property
    def modules(self) -> dict[str, Any]:
        """A copy of each of the problem's modules, with the fitted weights."""
        if self.problem.modules and not self.parameters:
            raise InputError(f"there are no fitted weights: {self.reason}")
        copies: dict[Any, Any] = {}
        modules = self.problem.modules.items()
        return {name: each.fitted(self.parameters, copies) for name, each in modules}

    def save_modules(self, folder: _Path) -> None:
        """Writes NAME.pt, which holds a state_dict, or NAME.eqx, which holds the leaves.

        It never replaces a file that the problem reads. A fit that is not `ok` replaces no file
        at all, and takes a numbered name instead.
        """
        files = module_files(self.problem, folder)
        for name, file in files.items() if self.parameters else ():
            if self.status != "ok" and file.exists():
                file = next(each for each in numbered(file) if not each.exists())
                tell(f"the fit is {self.status}, so {files[name]} stays; it is saved as {file}")
            write_atomically(file, self.problem.modules[name].saved(self.parameters))

    def plot(self) -> "Figure":
        """The fit over the data, and its residuals."""
        from odearena.inference.plot import fit_figure

        if not self.parameters:
            raise InputError(f"there is no fit to draw: {self.reason}")
        try:
            return fit_figure(self.problem, self)
        except NoReferenceError as error:
            raise InputError(f"the fit cannot be drawn without the reference: {error}") from None

    def __repr__(self) -> str:
        head = f"{self.problem.name}: {self.status} ({self.backend}) {self.reason}".rstrip()
        return f"{head}\n{self.table}" if self.parameters else head


def module_files(problem: Problem, folder: _Path) -> dict[str, Path]:
    """The file in that folder for each module. None of them may be an input of the problem."""
    files = {name: Path(folder, name + each.suffix) for name, each in problem.modules.items()}
    with collected_inputs():
        note_inputs(problem.files)
        for file in files.values():
            require_no_input(file)
    return files
