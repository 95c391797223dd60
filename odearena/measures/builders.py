"""A cell's backend, loaded and ready to be built. It is either a solver or a network.

Loading is kept apart from building, because only the building counts towards a first call.
"""

from dataclasses import asdict

from odearena.measures.cell import Cell
from odearena.measures.network import NetworkObjective
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.pinn.estimator import Estimator
from odearena.pinn.network import Network
from odearena.pinn.training import Callbacks
from odearena.programs.contract import Backend, Settings
from odearena.programs.objective import Objective
from odearena.reference.at_guess import members

# What building gives.
Built = Objective | NetworkObjective


class SolverBuilder:
    """Builds a backend that solves the ODE.

    Attributes:
        start: The problem's guess, (P,), or a row for each member of a batch, (B, P).
        caveat: A known way in which the backend goes silently wrong.
        columns: What a row says about the backend's settings.
        details: The same for what is not a column.
    """

    def __init__(self, cell: Cell, backend: Backend, settings: Settings) -> None:
        self.cell = cell
        self.backend = backend
        self.settings = settings
        self.start: Array = cell.problem.guess
        if cell.batch > 1:
            self.start = members(cell.problem, cell.batch)
        self.caveat = backend.caveat
        self.columns: dict[str, object] = {"atol": settings.atol}
        self.details: dict[str, object] = {}

    def build(self, earlier: Built | None = None) -> Objective:
        """Builds the backend for the cell's problem.

        `earlier` is the same objective at another tolerance. What it has compiled is used again if
        the backend allows that.
        """
        reused = earlier.with_tolerance(self.settings) if isinstance(earlier, Objective) else None
        return reused or self.build_for(self.cell.problem)

    def build_for(self, problem: Problem) -> Objective:
        """Builds the backend for another problem, such as a minibatch of the cell's."""
        return Objective(self.backend, problem, self.settings, stacks=self.cell.stacks)


class NetworkBuilder:
    """Builds a physics-informed network. `start` holds its initial weights.

    Its other attributes mean what those of a SolverBuilder do.
    """

    def __init__(
        self, cell: Cell, estimator: Estimator, settings: Settings, callbacks: Callbacks
    ) -> None:
        self.cell = cell
        self.network = Network(cell.problem, cell.config)
        self.start: Array = self.network.initial_weights()
        self.caveat = ""
        self.columns: dict[str, object] = {}
        self.details: dict[str, object] = {"network": asdict(cell.config)}
        self._estimator = estimator
        self._settings = settings
        self._callbacks = callbacks

    def build(self, earlier: Built | None = None) -> NetworkObjective:
        """Builds the network. It has no tolerance, so an `earlier` one serves as it is."""
        if isinstance(earlier, NetworkObjective):
            return earlier
        return NetworkObjective(self._estimator, self.network, self._settings, self._callbacks)


Builder = SolverBuilder | NetworkBuilder


def builder_for(cell: Cell, state_scale: float, callbacks: Callbacks | None = None) -> Builder:
    """Loads the cell's backend. `callbacks` are for a network's training."""
    backend = cell.backend.load()
    if isinstance(backend, Estimator):
        return NetworkBuilder(cell, backend, cell.settings(state_scale), callbacks or Callbacks())
    return solver_builder(cell, state_scale)


def solver_builder(cell: Cell, state_scale: float) -> SolverBuilder:
    """Loads the backend of a cell that is known to have a solver."""
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    return SolverBuilder(cell, backend, cell.settings(state_scale))
