"""A cell: one backend on one problem, with one device, dtype, tolerance and batch size."""

import math
from dataclasses import dataclass, field

from odearena.catalog.backend_ref import BackendRef
from odearena.execution.cores import Threads
from odearena.fitting.optimizer import DEFAULT_STEPS, Optimizer
from odearena.model.problem import Problem
from odearena.pinn.config import PinnConfig
from odearena.programs.contract import Settings
from odearena.programs.minibatches import TrainingConfig
from odearena.store.measurement import on_cores

DEFAULT_TOL = 1e-6


@dataclass(frozen=True)
class Cell:
    """Everything that decides a row, except which measure is taken.

    Attributes:
        optimizer: How a solver's fit searches.
        max_steps: The most steps that a solve may take. None leaves that to `step_limit`.
        stock: JAX runs without the loop flag.
        config: The settings of a physics-informed network.
        batch: The number of sets of parameters that one call solves.
        sweep: The cell's process takes other tolerances too.
        budget: The seconds for all that the cell's process measures.
        threads: The cores of that process. None leaves the cores and the libraries' variables as
            they are.
        is_variant: The run measures the same cell on another number of cores first.
        training: The settings of a training on minibatches.
    """

    problem: Problem
    backend: BackendRef
    device: str = "cpu"
    dtype: str = "float64"
    tol: float = DEFAULT_TOL
    optimizer: Optimizer = field(default_factory=lambda: Optimizer("lbfgs", DEFAULT_STEPS["lbfgs"]))
    max_steps: int | None = None
    stock: bool = False
    config: PinnConfig = field(default_factory=PinnConfig)
    batch: int = 1
    sweep: bool = False
    budget: float = math.inf
    threads: Threads | None = None
    is_variant: bool = False
    training: TrainingConfig = field(default_factory=TrainingConfig)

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
        """The cell's name, which no other cell of a run has."""
        return f"{self.process}-{self.tol:g}"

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
