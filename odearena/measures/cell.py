"""A cell: one backend on one problem, with one device, dtype, tolerance and batch size."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, Protocol, TypeVar

from odearena.catalog.backend_ref import BackendRef
from odearena.execution.cores import Threads
from odearena.fitting.optimizer import DEFAULT_STEPS, Optimizer
from odearena.model.problem import Problem
from odearena.pinn.config import PinnConfig
from odearena.programs import runtime
from odearena.programs.contract import Settings
from odearena.programs.minibatches import TrainingConfig
from odearena.store.columns import tolerance_for
from odearena.store.measurement import on_cores

DEFAULT_TOL = 1e-6


class Named(Protocol):
    @property
    def name(self) -> str: ...


_Subject = TypeVar("_Subject", bound=Named, covariant=True)


@dataclass(frozen=True)
class CellOf(Generic[_Subject]):
    """What the cells of a problem and those of a script have in common.

    Attributes:
        max_steps: The most steps that a solve may take. None leaves that to `step_limit`.
        stock: JAX runs without the loop flag.
        batch: The number of sets of parameters that one call solves.
        budget: The seconds for all that the cell's process measures.
        threads: The cores of that process. None leaves the cores and the libraries' variables as
            they are.
        is_variant: The run measures the same cell on another number of cores first.
        target: The error to reach, if the tolerance is tuned for that. Until it has been, `tol` is
            only what the cell falls back on.
    """

    problem: _Subject
    backend: BackendRef
    device: str = "cpu"
    dtype: str = "float64"
    tol: float = DEFAULT_TOL
    _: KW_ONLY
    max_steps: int | None = None
    stock: bool = False
    batch: int = 1
    budget: float = math.inf
    threads: Threads | None = None
    is_variant: bool = False
    target: float | None = None

    @property
    def judged_tol(self) -> float:
        """The tolerance from which its limits on errors and its optimiser's stopping rule follow.

        Tuned backends have different tolerances, and must still be held to the same limits.
        """
        return self.tol if self.target is None else tolerance_for(self.target)

    @property
    def variant(self) -> str:
        """The cores of a variant, in words. It is empty for any other cell."""
        if not self.is_variant:
            return ""
        return on_cores(None if self.threads == "all" else self.threads)

    @property
    def process(self) -> str:
        """The name of its process, which cells share if they differ only in their tolerance."""
        name = f"{self.problem.name}-{self.backend.name}-{self.device}-{self.dtype}"
        if self.batch > 1:
            name += f"-batch{self.batch}"
        if self.is_variant:
            name += "-" + self.variant.replace(" ", "-")
        return name

    @property
    def label(self) -> str:
        """The cell's name, which no other cell of a run has. Tuning does not change it."""
        return f"{self.process}-{self.tol:g}" if self.target is None else f"{self.process}-tuned"

    @property
    def shared_process(self) -> tuple[object, ...]:
        """What its process has in common with any that may serve it when no first call is timed."""
        return (self.process,)


@dataclass(frozen=True)
class Cell(CellOf[Problem]):
    """Everything that decides a problem's row, except which measure is taken.

    Attributes:
        optimizer: How a solver's fit searches.
        config: The settings of a physics-informed network.
        sweep: The cell's process takes other tolerances too.
        training: The settings of a training on minibatches.
    """

    optimizer: Optimizer = field(default_factory=lambda: Optimizer("lbfgs", DEFAULT_STEPS["lbfgs"]))
    config: PinnConfig = field(default_factory=PinnConfig)
    sweep: bool = False
    training: TrainingConfig = field(default_factory=TrainingConfig)

    @property
    def shared_process(self) -> tuple[object, ...]:
        return self.backend.name, self.device, self.dtype, self.batch, self.threads

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that its worker starts with."""
        return runtime.environment(self.backend.framework, self.device, stock=self.stock)

    @property
    def stacks(self) -> bool:
        """Whether a backend is offered several experiments at once.

        A library has one axis for batching. The experiments get it if they outnumber the batch.
        """
        return len(self.problem.experiments) > self.batch

    @property
    def step_limit(self) -> int:
        """The most steps of a solve. The default grows with the data, whose rows may switch."""
        if self.max_steps:
            return self.max_steps
        return 10_000 + 10 * max(len(experiment.times) for experiment in self.problem.experiments)

    def settings(self, state_scale: float) -> Settings:
        """What a backend is built with, for a problem whose states are of that size."""
        # atol = tol would leave a model in nanomoles, say, without any error control.
        power_of_ten = 10.0 ** math.ceil(math.log10(state_scale) + 1e-3)
        return Settings(
            rtol=self.tol,
            atol=self.tol * min(1.0, power_of_ten),
            max_steps=self.step_limit,
            device=self.device,
            dtype=self.dtype,
            sweep=self.sweep,
        )
