"""A cell: one backend on one problem, with one device, dtype, tolerance and batch size."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from odearena.catalog.backend_ref import BackendRef
from odearena.execution.cores import Threads
from odearena.fitting.optimizer import DEFAULT_STEPS, Optimizer
from odearena.model.problem import MOST_ANALYSED, Problem
from odearena.pinn.config import PinnConfig
from odearena.programs.contract import Settings
from odearena.programs.minibatches import TrainingConfig
from odearena.store.columns import DEFINITION, MEASURES
from odearena.store.measurement import on_cores

DEFAULT_TOL = 1e-6
_FEWEST_TO_TRAIN = 10  # experiments, for a training that was not asked for


@dataclass(frozen=True)
class Cell:
    problem: Problem
    backend: BackendRef
    device: str = "cpu"
    dtype: str = "float64"
    tol: float = DEFAULT_TOL
    optimizer: Optimizer = field(default_factory=lambda: Optimizer("lbfgs", DEFAULT_STEPS["lbfgs"]))
    max_steps: int | None = None
    stock: bool = False
    config: PinnConfig = field(default_factory=PinnConfig)  # of a network
    batch: int = 1
    sweep: bool = False  # its process takes other tolerances too
    budget: float = math.inf  # seconds for all that its process measures
    threads: Threads | None = None  # None leaves the cores and the libraries' variables as they are
    is_variant: bool = False  # of a cell that the run measures on another number of cores first
    training: TrainingConfig = field(default_factory=TrainingConfig)

    @property
    def variant(self) -> str:
        return on_cores(None if self.threads == "all" else self.threads) * self.is_variant

    @property
    def process(self) -> str:
        """Cells that differ only in their tolerance share one, and so what it has compiled."""
        name = f"{self.problem.name}-{self.backend.name}-{self.device}-{self.dtype}"
        name += f"-batch{self.batch}" * (self.batch > 1)
        return name + f"-{self.variant}".replace(" ", "-") * self.is_variant

    @property
    def label(self) -> str:
        return f"{self.process}-{self.tol:g}"

    @property
    def stacks(self) -> bool:
        """A library has one axis for a batch, and the longer of the two gets it."""
        return len(self.problem.experiments) > self.batch

    @property
    def step_limit(self) -> int:
        """By default it grows with the record, where every row may be a switch."""
        return self.max_steps or 10_000 + 10 * max(len(e.times) for e in self.problem.experiments)

    def lacks(self, measure: str) -> str | None:
        """Why the measure does not apply, if it does not."""
        kind = MEASURES[measure]
        if self.backend.is_network and self.batch > 1:
            return "a network has no batch of solves; use --batch 1"
        if self.backend.is_network and not kind.of_networks:
            return "a network solves no ODE; measure its gradient or its fit"
        if (kind.of_optimum or kind.trains) and self.batch > 1:
            return "a batch has no fit; measure its gradient, or use --batch 1"
        if kind.trains and self.problem.is_likelihood:
            return (
                "training minimises a mean square, and this loss is a likelihood; measure its fit"
            )
        if kind.trains and len(self.problem.experiments) < 2 and not self.problem.held_out:
            return "training needs several experiments, to draw minibatches from and to hold out"
        if kind.of_optimum and not self.problem.has_optimum:
            return (
                f"the problem scores no parameter, or has over {MOST_ANALYSED}, so there is no "
                "optimum to check a fit against; measure its gradient"
            )
        return None

    def measures(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        """Those that apply. If none does, they all get rows that say why.

        Where none is asked for, a problem with many experiments is trained in place of a fit, and
        one in PEtab is not fitted: the reference's optimum may take hours.
        """
        problem = self.problem
        trains = len(problem.experiments) >= _FEWEST_TO_TRAIN and not problem.has_optimum
        asked = asked or tuple(
            name
            for name, kind in MEASURES.items()
            if (trains or not kind.trains) and not (kind.of_optimum and problem.is_nominal)
        )
        return tuple(measure for measure in asked if not self.lacks(measure)) or asked

    def settings(self, state_scale: float) -> Settings:
        # atol = tol would leave a model in nanomoles, say, without any error control.
        atol = self.tol * min(1.0, 10.0 ** math.ceil(math.log10(state_scale) + 1e-3))
        return Settings(
            rtol=self.tol,
            atol=atol,
            max_steps=self.step_limit,
            device=self.device,
            dtype=self.dtype,
            sweep=self.sweep,
        )

    def identity(self, measure: str) -> dict[str, Any]:
        """The columns that say what was measured, with a key over all the settings."""
        network = self.backend.is_network
        fits, trains = MEASURES[measure].of_optimum, MEASURES[measure].trains
        optimizer = "adam" if network or trains else self.optimizer.name
        columns: dict[str, Any] = {
            "problem": self.problem.name,
            "backend": self.backend.name,
            "measure": measure,
            "device": self.device,
            "dtype": self.dtype,
            "tol": self.tol,
            "batch": self.batch,
            "parameters": len(self.problem.parameters),
            "kind": "network" if network else "solver",
            "optimizer": optimizer if fits or trains else None,
            "max_steps": None if network else self.step_limit,
            "problem_digest": self.problem.digest()[:16],
        }
        columns["definition"] = DEFINITION if len(self.problem.experiments) > 1 else 2
        if self.threads:
            columns["threads"] = None if self.threads == "all" else self.threads
        if self.is_variant:
            columns["variant"] = self.variant
        if trains:
            columns["training"] = str(self.training)
        fitting = (self.optimizer.steps, self.optimizer.lr) if fits else None
        unlisted = (
            self.stock,
            self.config.changes() if network else fitting,
            *["sweep"] * self.sweep,
            *[self.training] * trains,
        )
        return columns | {
            "key": hashlib.sha256(repr((columns, unlisted)).encode()).hexdigest()[:16],
            "experiments": len(self.problem.experiments),
            "states": len(self.problem.model.states),
        }


class Task(NamedTuple):
    """One row of a run."""

    cell: Cell
    measure: str

    @property
    def place(self) -> tuple[bool, float, int]:
        """In its process: the default tolerance comes first, and then the rest from loose on."""
        return self.cell.tol != DEFAULT_TOL, -self.cell.tol, [*MEASURES].index(self.measure)


def stages_of(tasks: Sequence[Task]) -> list[int]:
    """Tasks of one stage take turns, and the lower stages go first."""
    places = sorted({task.place for task in tasks})
    return [places.index(task.place) for task in tasks]
