"""torchdiffeq's `odeint` and `odeint_adjoint`."""

from collections.abc import Sequence
from typing import Any

from odearena.base.errors import UnsupportedError
from odearena.calls.libraries.contract import NO_EVENTS, Field, StepHints, TorchLibraryCall

_ADAPTIVE = ("dopri8", "dopri5", "bosh3", "fehlberg2", "adaptive_heun", "scipy_solver")


class TorchdiffeqCall(TorchLibraryCall):
    module = "torchdiffeq"
    entries = ("odeint", "odeint_adjoint")

    def require_supported(self) -> None:
        if self.arguments["event_fn"] is not None:
            raise UnsupportedError(NO_EVENTS)

    def take_start(self) -> list[Any]:
        start = self.arguments["y0"]
        is_tuple = isinstance(start, tuple)
        self.arguments["y0"] = () if is_tuple else None
        return list(start) if is_tuple else [start]

    @property
    def _is_tuple(self) -> bool:
        return self.arguments["y0"] is not None

    def field(self) -> Field:
        function = self.arguments["func"]
        if self._is_tuple:
            return lambda t, parts: list(function(t, tuple(parts)))
        return lambda t, parts: [function(t, parts[0])]

    def solve(self, start: Sequence[Any], tighter_by: float = 1.0) -> Any:
        arguments = self.arguments | {"y0": tuple(start) if self._is_tuple else start[0]}
        for name in ("rtol", "atol", "adjoint_rtol", "adjoint_atol") if tighter_by != 1 else ():
            tolerance = arguments.get(name)
            if isinstance(tolerance, list | tuple):
                arguments[name] = [part / tighter_by for part in tolerance]
            elif tolerance is not None:
                arguments[name] = tolerance / tighter_by
        return self.function()(**arguments)

    def follow(self, derived: Sequence[tuple[Any, Sequence[Any]]]) -> None:
        """The adjoint had reached its parameters through such a tensor, so it must take that."""
        if self.entry != "odeint_adjoint":
            return
        given = self.arguments["adjoint_params"]
        parameters = list(self.arguments["func"].parameters() if given is None else given)
        known = set(map(id, parameters))
        for tensor, sources in derived:
            if id(tensor) not in known and not known.isdisjoint(map(id, sources)):
                parameters.append(tensor)
        self.arguments["adjoint_params"] = parameters

    def outputs(self, result: Any) -> list[Any]:
        return list(result) if self._is_tuple else [result]

    def times(self, result: Any) -> tuple[Any, Any]:
        return self.arguments["t"][0], self.arguments["t"]

    def tolerances(self) -> tuple[Any, Any] | None:
        if (self.arguments["method"] or "dopri5") not in _ADAPTIVE:
            return None
        return self.arguments["rtol"], self.arguments["atol"]

    def step_hints(self) -> StepHints:
        options = self.arguments["options"] or {}
        marked = [options[name] for name in ("jump_t", "step_t") if name in options]
        on_cpu = [times.detach().cpu() if hasattr(times, "cpu") else times for times in marked]
        return StepHints(on_cpu, options.get("max_step"))

    def method(self) -> str:
        return f"torchdiffeq's {self.entry} with {self.arguments['method'] or 'dopri5'}"

    def holders(self) -> dict[str, Any]:
        return {"": self.arguments["func"]}
