"""The checks of a backend that trains a physics-informed network."""

from odearena.base.errors import SolverError
from odearena.catalog.backend_ref import BackendRef
from odearena.conformance.common import TOL, Check, awkward_problem
from odearena.measures.builders import NetworkBuilder, builder_for
from odearena.measures.cell import Cell
from odearena.measures.gradient import score_network_gradient
from odearena.pinn.config import PinnConfig
from odearena.programs import runtime


class NetworkChecks:
    """The checks of one network. The first builds it, and the others use what that has built."""

    def __init__(self, ref: BackendRef, device: str) -> None:
        problem = awkward_problem(inputs={"u": 0.3, "w": "t"})
        self._cell = Cell(problem, ref, device, tol=TOL, config=PinnConfig(width=8, epochs=200))

    def checks(self) -> dict[str, Check]:
        """The checks by their names, in the order in which they must run."""
        return {
            "it builds": self._build,
            "loss and gradient": self._gradient,
            "device": lambda: self._objective.check_placement(),
            "training": self._training,
        }

    def _build(self) -> None:
        runtime.start(self._cell.backend.load(), self._cell.device, "float64")
        builder = builder_for(self._cell, state_scale=1.0)
        assert isinstance(builder, NetworkBuilder)
        self._builder = builder
        self._objective = builder.build()

    def _gradient(self) -> str:
        loss, gradient = self._objective.loss_and_gradient(self._builder.start)
        score = score_network_gradient(self._builder, loss, gradient)
        if score.complaint:
            raise SolverError(score.complaint)
        return f"error {score.errors['gradient_error']:.0e}"

    def _training(self) -> str:
        first, *_, last = self._objective.fit().history
        if not last.loss < first.loss:
            raise SolverError(f"the loss went from {first.loss:.3g} to {last.loss:.3g}")
        return f"the loss fell from {first.loss:.3g} to {last.loss:.3g}"
