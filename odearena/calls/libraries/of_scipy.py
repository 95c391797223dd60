"""SciPy's `solve_ivp` and `odeint`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from odearena.base.errors import SolverError, UnsupportedError
from odearena.calls.libraries.contract import NO_EVENTS, Field, LibraryCall, StepHints
from odearena.model.xp import Traced, as_operand

_ODEINT_TOLERANCE = 1.49012e-8  # which it takes for both when it is given none


# A field is a partial of one of these, since a trace copies the user's code from a partial, and
# does not look into odearena's own closures.
def _time_first(function: Any, args: Any, t: Any, parts: Sequence[Any]) -> list[Any]:
    return [function(t, parts[0], *args)]


def _state_first(function: Any, args: Any, t: Any, parts: Sequence[Any]) -> list[Any]:
    return [function(parts[0], t, *args)]


def _on_column(function: Any, args: Any, t: Any, parts: Sequence[Any]) -> list[Any]:
    rates = function(t, parts[0][:, None], *args)
    return [np.ravel(as_operand(rates) if isinstance(parts[0], Traced) else rates)]


class _ScipyCall(LibraryCall):
    module = "scipy.integrate"
    framework = "numpy"

    def take_start(self) -> list[Any]:
        start = np.atleast_1d(self.arguments["y0"])
        self.arguments["y0"] = None
        return [start if start.dtype.kind == "c" else start.astype(float)]

    def holders(self) -> dict[str, Any]:
        return {}


class SolveIvpCall(_ScipyCall):
    entries = ("solve_ivp",)

    def require_supported(self) -> None:
        if self.arguments["events"] not in (None, [], ()):
            raise UnsupportedError(NO_EVENTS)

    def field(self) -> Field:
        function = self.arguments["fun"]
        args = self.arguments["args"]
        args = () if args is None else tuple(args)
        return partial(_on_column if self.arguments["vectorized"] else _time_first, function, args)

    def solve(self, start: Sequence[Any], tighter_by: float = 1.0) -> Any:
        arguments = self.arguments | {"y0": start[0]}
        options = dict(arguments.pop("options"))
        if tighter_by != 1:
            rtol, atol = self.tolerances()
            options |= {"rtol": np.divide(rtol, tighter_by), "atol": np.divide(atol, tighter_by)}
        return self.function()(**arguments, **options)

    def save_at(self, times: Any) -> None:
        self.arguments["t_eval"] = times

    def require_success(self, result: Any) -> None:
        if not result.success:
            raise SolverError(f"solve_ivp gave up: {result.message}")

    def states(self, result: Any) -> list[Any]:
        return [result.y.T]

    def times(self, result: Any) -> tuple[Any, Any]:
        return next(iter(self.arguments["t_span"])), result.t

    def tolerances(self) -> tuple[Any, Any]:
        options = self.arguments["options"]
        return options.get("rtol", 1e-3), options.get("atol", 1e-6)

    def step_hints(self) -> StepHints:
        return StepHints([], self.arguments["options"].get("max_step"))

    def method(self) -> str:
        method = self.arguments["method"]
        return f"SciPy's solve_ivp with {getattr(method, '__name__', method)}"

    def work(self, result: Any) -> dict[str, Any]:
        return {"rate_evaluations": result.nfev}


class ScipyOdeintCall(_ScipyCall):
    entries = ("odeint",)

    def field(self) -> Field:
        order = _time_first if self.arguments["tfirst"] else _state_first
        return partial(order, self.arguments["func"], self.arguments["args"])

    def solve(self, start: Sequence[Any], tighter_by: float = 1.0) -> Any:
        arguments = self.arguments | {"y0": start[0]}
        if tighter_by != 1:
            rtol, atol = self.tolerances()
            arguments |= {"rtol": np.divide(rtol, tighter_by), "atol": np.divide(atol, tighter_by)}
        return self.function()(**arguments)

    def states(self, result: Any) -> list[Any]:
        return [result[0] if self.arguments["full_output"] else result]

    def times(self, result: Any) -> tuple[Any, Any]:
        times = np.ravel(self.arguments["t"])
        return times[0], times

    def tolerances(self) -> tuple[Any, Any]:
        rtol, atol = (self.arguments[name] for name in ("rtol", "atol"))
        return (
            _ODEINT_TOLERANCE if rtol is None else rtol,
            _ODEINT_TOLERANCE if atol is None else atol,
        )

    def step_hints(self) -> StepHints:
        return StepHints([self.arguments["tcrit"]], self.arguments["hmax"])

    def method(self) -> str:
        return "SciPy's odeint"
