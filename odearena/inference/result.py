"""What `odearena.fit` returns, and what can be done with it afterwards."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from odearena.base.errors import InputError, NoReferenceError
from odearena.base.files import numbered, write_atomically
from odearena.base.inputs import collected_inputs, note_inputs, require_no_input
from odearena.base.terminal import tell
from odearena.inference.fitter import Answer
from odearena.inference.prediction import predicted
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.options.shared import REFERENCE_TIMEOUT
from odearena.reference.time_limit import DEFAULT_SECONDS, reference_limit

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
        with np.errstate(invalid="ignore"):  # a perfect fit has standard errors of 0
            return self._by_parameters(self.covariance_array / np.outer(errors, errors))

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

    def simulate(
        self,
        times: ArrayLike | None = None,
        inputs: Mapping[str, Any] | pd.DataFrame | _Path | ArrayLike | None = None,
        *,
        experiment: str | int | Sequence[str | int] | None = None,
        states: bool = False,
        reference_timeout: float = DEFAULT_SECONDS,
    ) -> pd.DataFrame:
        """Solves the model with the fitted parameters, by the reference's solver.

        Each experiment starts at the time and in the state in which its record did, whichever
        times are asked for. At an event's time, the result is that from just before the event.

        Args:
            times: The times of the rows, in any order. The default is those of the readings, or
                those of the rows of `inputs` if that is a table.
            inputs: What replaces the recorded inputs, events and constants from columns. It is a
                dict by their names, in which each is a number, an array with an entry for each
                of `times`, or a pair (times, values). Or it is a DataFrame, a dict of columns or
                a file that is laid out as the data are, and needs no readings.
            experiment: The name of an experiment, or several names. The default is all that were
                fitted.
            states: Whether to add a column for each state.
            reference_timeout: The seconds that solving may take.

        Returns:
            A row for each experiment and time. The columns are `experiment` if the experiments
            have names, the time, the observed columns, and any states.

        Raises:
            InputError: If an argument is wrong, the fit has no parameters, or the model has no
                solution as far as those times.
        """
        name = self.problem.name
        if not self.parameters:
            raise InputError(f"there is no fit to simulate: {self.reason}")
        try:
            seconds = REFERENCE_TIMEOUT.checked(reference_timeout)
        except ValueError as error:
            raise InputError(f"--reference-timeout: {error}") from None
        if self.status != "ok":
            tell(f"note: the fit is {self.status}, so its parameters may be wrong: {self.reason}")
        p = np.array([self.parameters[each.name] for each in self.problem.parameters])
        try:
            with reference_limit(seconds, name):
                return predicted(self.problem, p, times, inputs, experiment, states=states)
        except NoReferenceError as error:
            raise InputError(f"{name}: cannot be simulated: {error}") from None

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
