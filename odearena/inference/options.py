"""The options of a fit and of the studies."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from odearena.base.errors import InputError
from odearena.catalog.backend_ref import BackendRef
from odearena.execution.connection import report_progress
from odearena.fitting.optimizer import Optimizer
from odearena.inference import limits
from odearena.measures.cell import DEFAULT_TOL, Cell
from odearena.model.problem import Problem
from odearena.options.shared import (
    FILE,
    FOLDER,
    MEMORY,
    REFERENCE_TIMEOUT,
    SECONDS,
    TOLERANCE,
    LongWork,
    Options,
    Value,
    of_limits,
    of_networks,
    of_output,
    of_search,
    of_solver,
    one_of,
    option,
    up_to,
)
from odearena.pinn.checkpoint import implied_settings
from odearena.pinn.training import Callbacks
from odearena.store.columns import DEVICES


def _factor(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 1:
            return float(text)
    raise ValueError(f"should be a number above 1, or inf, not {text!r}")


_FACTOR = Value(_factor, "X")
_DATASETS = up_to(str(limits.DATASETS))


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"should end in .png, .svg or .pdf, not {text!r}")
    return Path(text)


def _folder(text: str) -> Path:
    """Checked now, so that no long fit is lost to it."""
    there = next(
        each for each in (Path(text).absolute(), *Path(text).absolute().parents) if each.exists()
    )
    if not (there.is_dir() and os.access(there, os.W_OK)):
        raise ValueError(f"should be a folder that can be written to, and {there} is none")
    return Path(text)


@dataclass(frozen=True, kw_only=True)
class Fitting(Options):
    """Of any fit that is made for its answer. Only some commands have flags for the last three."""

    device: str = of_solver(one_of(DEVICES), "where the backend runs", "cpu")
    checkpoint: Path | None = None
    tensorboard: Path | None = None
    resume: bool = False

    def cells(
        self, problem: Problem, backends: Sequence[BackendRef], tol: float
    ) -> tuple[list[Cell], Optimizer]:
        """With the optimiser for those that turn out to have a Jacobian."""
        # A command that is older than a setting cannot name it, so its checkpoint decides.
        file = self.checkpoint
        resumed = implied_settings(file) if file and self.resume and file.exists() else {}
        optimizer, config = self.methods(backends, "lbfgs", resumed)
        cell_of = partial(Cell, max_steps=self.max_steps, stock=self.stock, config=config)
        cells = [cell_of(problem, ref, self.device, "float64", tol, optimizer) for ref in backends]
        return cells, self.methods(backends, "least-squares")[0]

    def callbacks(self, backends: Sequence[BackendRef]) -> Callbacks:
        checkpoint, tensorboard = self.checkpoint, self.tensorboard
        if (checkpoint or tensorboard) and sum(backend.is_network for backend in backends) != 1:
            raise InputError("--checkpoint and --tensorboard: choose exactly one network with -b")
        if checkpoint and checkpoint.exists() and not self.resume:
            advice = "add --resume to go on from it, or name another file"
            raise InputError(f"{checkpoint}: exists; {advice}")
        for path, folder in ((checkpoint, checkpoint and checkpoint.parent), (tensorboard,) * 2):
            try:
                if folder:
                    folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                cause = f"cannot make the folder {folder}: {error.strerror}"
                raise InputError(f"{path}: {cause}") from None
        return Callbacks(_report_epochs, checkpoint, tensorboard)


def _report_epochs(done: int, total: int, loss: float) -> None:
    report_progress("epochs", done, total, f"epochs, loss {loss:.4g}")


@dataclass(frozen=True, kw_only=True)
class _WithCheckpoint(Fitting):
    checkpoint: Path | None = of_networks(FILE, "keep the training's state in this file")
    tensorboard: Path | None = of_networks(FOLDER, "write TensorBoard logs to this folder")


@dataclass(frozen=True, kw_only=True)
class FitOptions(_WithCheckpoint):
    tol: float | None = of_solver(
        TOLERANCE, "the solver's tolerance (default: 1e-08; with -b, 1e-06)"
    )
    starts: int = of_search(
        up_to(str(limits.STARTS)), "start from the guess and from N − 1 other points", 1
    )
    spread: float | None = of_search(
        _FACTOR,
        "keep the starts within this factor of the guess (default: the bounds; for PEtab, 2)",
    )
    widen: bool = of_search(None, "if the fit stalls, fit ever longer parts of the record", True)
    plot: Path | None = of_output(
        Value(_picture, "FILE"), "draw the fit and its residuals, as PNG, SVG or PDF"
    )
    save_modules: Path | None = of_output(
        Value(_folder, "DIR"), "write the fitted weights of the problem's modules to this folder"
    )
    reference_timeout: float = option(*REFERENCE_TIMEOUT)
    resume: bool = of_networks(None, "continue from --checkpoint, if it exists", False)


@dataclass(frozen=True, kw_only=True)
class StudyOptions(LongWork, Fitting):
    kind: ClassVar[str]
    summary: ClassVar[str]
    problem: str = ""
    backend: Sequence[str] = ()
    data: Path | None = None
    tol: float = of_solver(TOLERANCE, "the solver's tolerance", DEFAULT_TOL)
    timeout: float = of_limits(SECONDS, "the time limit for each fit, or each 100 epochs", 3600.0)
    memory: float | None = option(*MEMORY)


@dataclass(frozen=True, kw_only=True)
class _WithMembers(StudyOptions):
    members: int = option(up_to(str(limits.MEMBERS)), "the number of fits in an ensemble", 25)

    def __post_init__(self) -> None:
        if self.members < 2:
            raise InputError("--members: a spread needs at least 2")


@dataclass(frozen=True, kw_only=True)
class EnsembleOptions(_WithCheckpoint, _WithMembers):
    kind = "ensemble"
    summary = "find bootstrap intervals for the parameters and the trajectory"
    resume: bool = of_output(None, "continue in --out and from --checkpoint", False)


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(_WithMembers):
    kind = "calibration"
    summary = "count how often the intervals hold the truth, over simulated data sets"
    datasets: int | None = option(
        _DATASETS, "the number of data sets to simulate (default: 200, or 5 for an ensemble)"
    )
    bootstrap: bool = option(None, "take a solver's intervals from an ensemble", False)


@dataclass(frozen=True, kw_only=True)
class RobustnessOptions(StudyOptions):
    kind = "robustness"
    summary = "fit over a grid of initial states, true values, noise and numbers of readings"
    vary: Sequence[str] = ()
    datasets: int = option(_DATASETS, "the number of data sets to simulate at each grid point", 1)


STUDIES = {each.kind: each for each in (EnsembleOptions, CalibrationOptions, RobustnessOptions)}
