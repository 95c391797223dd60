"""diffrax's `diffeqsolve`."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from odearena.base.errors import UnsupportedError
from odearena.calls.libraries.contract import NO_EVENTS, Field, JaxLibraryCall, StepHints

# A tighter tolerance needs more steps than the script has allowed for.
_MORE_STEPS = 16


class DiffraxCall(JaxLibraryCall):
    module = "diffrax"
    entries = ("diffeqsolve",)

    def require_supported(self) -> None:
        if self.arguments["event"] is not None:
            raise UnsupportedError(NO_EVENTS)
        super().require_supported()

    def field(self) -> Field:
        import jax

        rate = _rate_of(self.arguments["terms"])
        args = self.arguments["args"]
        return lambda t, parts: jax.tree.leaves(rate(t, self.tree_of(parts), args))

    def solve(self, start: Sequence[Any], tighter_by: float = 1.0) -> Any:
        import equinox

        arguments = self.arguments | {"y0": self.tree_of(start)}
        tolerances = self.tolerances()
        if tighter_by != 1 and tolerances:
            arguments["stepsize_controller"] = equinox.tree_at(
                lambda outer: (_innermost(outer).rtol, _innermost(outer).atol),
                arguments["stepsize_controller"],
                tuple(tolerance / tighter_by for tolerance in tolerances),
            )
            if arguments["max_steps"]:
                arguments["max_steps"] *= _MORE_STEPS
        return self.function()(**arguments)

    def states(self, result: Any) -> list[Any]:
        import jax

        return list(jax.tree.leaves(result.ys))

    def with_states(self, result: Any, parts: Sequence[Any]) -> Any:
        import equinox

        return equinox.tree_at(lambda solution: solution.ys, result, self.tree_of(parts))

    def with_plain_result(self) -> "DiffraxCall | None":
        import diffrax

        saved = self.arguments["saveat"].subs
        is_single = isinstance(saved, diffrax.SubSaveAt)
        is_state = is_single and not saved.steps and saved.fn is diffrax.SubSaveAt(t1=True).fn
        if is_state and not self.arguments["saveat"].dense:
            return None
        has_times = is_single and saved.ts is not None
        saveat = diffrax.SaveAt(ts=saved.ts) if has_times else diffrax.SaveAt(t1=True)
        return replace(self, arguments=self.arguments | {"saveat": saveat})

    def times(self, result: Any) -> tuple[Any, Any]:
        return result.t0, result.ts

    def tolerances(self) -> tuple[Any, Any] | None:
        controller = _innermost(self.arguments["stepsize_controller"])
        if getattr(controller, "rtol", None) is None:
            return None
        return controller.rtol, controller.atol

    def step_hints(self) -> StepHints:
        controller = self.arguments["stepsize_controller"]
        longest = getattr(_innermost(controller), "dtmax", None)
        marked = []
        while controller is not None:
            marked += [getattr(controller, name, None) for name in ("jump_ts", "step_ts")]
            controller = getattr(controller, "controller", None)
        return StepHints(marked, longest)

    def method(self) -> str:
        solver = type(self.arguments["solver"]).__name__
        return f"diffrax's {solver} with {type(self.arguments['adjoint']).__name__}"

    def holders(self) -> dict[str, Any]:
        terms = self.arguments["terms"]
        return {"": getattr(terms, "vector_field", terms), "args": self.arguments["args"]}

    def work(self, result: Any) -> dict[str, Any]:
        return {"steps": result.stats["num_steps"]}


def _innermost(controller: Any) -> Any:
    """A controller with `jump_ts` or `step_ts` wraps the one that has the tolerances."""
    while hasattr(controller, "controller"):
        controller = controller.controller
    return controller


def _rate_of(terms: Any) -> Any:
    """The function of t, y and args that gives dy/dt for these terms."""
    import diffrax
    import jax

    if isinstance(terms, diffrax.ODETerm):
        return terms.vf
    if isinstance(terms, diffrax.MultiTerm):
        rates = [_rate_of(term) for term in terms.terms]

        def total(*point: Any) -> Any:
            summands = [rate(*point) for rate in rates]
            return jax.tree.map(lambda *parts: reduce(operator.add, parts), *summands)

        return total
    if isinstance(terms, tuple) and len(terms) == 2:  # as a symplectic method takes them
        first, second = map(_rate_of, terms)
        return lambda t, y, args: (first(t, y[1], args), second(t, y[0], args))
    if isinstance(terms, diffrax.ControlTerm):
        if isinstance(terms.control, diffrax.AbstractBrownianPath):
            raise UnsupportedError("it solves a stochastic equation, and odearena measures ODEs")
        return terms.to_ode().vf
    raise UnsupportedError(f"its term is a {type(terms).__name__}, which is no ODE to odearena")
