"""The `solve` of torchode's three solvers, which its `solve_ivp` calls too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

from odearena.base.errors import SolverError
from odearena.calls.libraries.contract import Field, StepHints, TorchLibraryCall


class TorchodeCall(TorchLibraryCall):
    module = "torchode"
    time_axis = 1
    entries = ("AutoDiffAdjoint.solve", "BacksolveAdjoint.solve", "JointBacksolveAdjoint.solve")

    def take_start(self) -> list[Any]:
        problem = self.arguments["problem"] = copy(self.arguments["problem"])
        start = problem.y0
        problem.y0 = None
        return [start]

    @property
    def _stepping(self) -> Any:
        """The part of the solver that has the method and the controller of the forward solve."""
        solver = self.arguments["self"]
        return getattr(solver, "forward_adjoint", None) or getattr(solver, "forward_loop", solver)

    @property
    def _controller(self) -> Any:
        """The controller that has the tolerances, which a user's own may wrap, or else None."""
        parts = self._stepping.step_size_controller.modules()
        return next((part for part in parts if hasattr(part, "rtol")), None)

    @property
    def _term(self) -> Any:
        if self.entry.startswith("AutoDiff"):
            return self.arguments["term"] or self._stepping.step_method.term
        term = self.arguments["self"].term
        return term.term if self.entry.startswith("Joint") else term

    def field(self) -> Field:
        term = self._term
        args = (self.arguments["args"],) if term.with_args else ()
        # torchode gives each member a time of its own.
        return lambda t, parts: [term.f(t.expand(len(parts[0])), parts[0], *args)]

    def solve(self, start: Sequence[Any], tighter_by: float = 1.0) -> Any:
        problem = copy(self.arguments["problem"])
        problem.y0 = start[0]
        with self._tightened(tighter_by):
            return self.function()(**self.arguments | {"problem": problem})

    @contextmanager
    def _tightened(self, factor: float) -> Iterator[None]:
        controller = self._controller
        tolerances = self.tolerances()
        if factor == 1 or tolerances is None:
            yield
            return
        controller.rtol, controller.atol = (tolerance / factor for tolerance in tolerances)
        try:
            yield
        finally:
            controller.rtol, controller.atol = tolerances

    def require_success(self, result: Any) -> None:
        import torchode

        status = torchode.Status(int(result.status.max()))
        if status != torchode.Status.SUCCESS:
            raise SolverError(f"torchode gave up ({status.name}), and says so only in its status")

    def outputs(self, result: Any) -> list[Any]:
        return [result.ys]

    def times(self, result: Any) -> tuple[Any, Any]:
        problem = self.arguments["problem"]
        saved = problem.t_end[:, None] if problem.t_eval is None else problem.t_eval
        return problem.t_start, saved

    def tolerances(self) -> tuple[Any, Any] | None:
        controller = self._controller
        return None if controller is None else (controller.rtol, controller.atol)

    def step_hints(self) -> StepHints:
        return StepHints([], getattr(self._controller, "dt_max", None))

    def method(self) -> str:
        stepper = type(self._stepping.step_method).__name__
        return f"torchode's {stepper} with {self.entry.partition('.')[0]}"

    def holders(self) -> dict[str, Any]:
        return {"": self._term.f, "args": self.arguments["args"]}

    def work(self, result: Any) -> dict[str, Any]:
        return {"steps": result.stats["n_steps"]}
