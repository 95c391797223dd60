"""Takes one of CasADi's integrators through a record. Exported programs hold this code.

Every array is a column, and a trajectory has a column for each time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment

_APART = 1e-8  # of a segment
_NOT_ZERO = 1e-30


def as_function(printed: Function, kind: str, *sizes: int) -> Any:
    """Turns one of the model's functions into CasADi's, for arguments of those sizes."""
    import casadi as ca

    symbols = [getattr(ca, kind).sym("x", size) for size in sizes]
    return ca.Function("model", symbols, [getattr(ca, kind)(printed(*symbols))])


@dataclass(frozen=True, eq=False, kw_only=True)
class CasadiRestarts:
    """Starts a new solve at each switch of an input, since CasADi's controls would not."""

    integrator: Callable[[dict[str, Any], tuple[float, ...], dict[str, Any]], Any]
    rate: Function
    jump: Function | None = None
    kind: str  # of the symbols: "SX" for single numbers, or "MX" for matrices
    state_count: int
    input_count: int
    parameter_count: int

    def symbols(self) -> list[Any]:
        """Gives a segment's own time, y, and then p, its start and unit of time, and its inputs."""
        import casadi as ca

        sizes = (1, self.state_count, self.parameter_count, 1, 1, *[self.input_count] * 2)
        return [getattr(ca, self.kind).sym("x", size) for size in sizes]

    def for_grid(self, grid: tuple[float, ...]) -> Any:
        import casadi as ca

        x, y, *given = self.symbols()
        p, start, unit, level, slope = given
        ode = unit * self.rate(start + unit * x, y, level + slope * unit * x, p)
        return self.integrator({"t": x, "x": y, "p": ca.vertcat(*given), "ode": ode}, grid, {})

    def first_state(self, start: float, y: Any, level: Any, p: Any) -> Any:
        return y

    def require_right_adjoint(self) -> None:
        """Without events, every release's is."""

    def __call__(self, experiment: Experiment, y0: Any, p: Any, levels: Any, slopes: Any) -> Any:
        import casadi as ca

        integrator_for = cache(self.for_grid)
        sizes = (1, self.state_count, self.input_count, self.parameter_count)
        jump = self.jump and as_function(self.jump, self.kind, *sizes)
        states = [y0]
        for k, (times, _, _) in enumerate(experiment.segments):
            y = states[-1][:, -1]
            if self.jump:
                y = jump(times[0], y, levels[:, k], p)  # type: ignore[misc]
            # A segment has a unit of time of its own, since CasADi skips an advance under 1e-9.
            unit = min(times[-1] - times[0], 1e6 * np.diff(times).min())
            integrator = integrator_for(tuple(((times[1:] - times[0]) / unit).tolist()))
            given = ca.vertcat(p, times[0], unit, levels[:, k], slopes[:, k])
            solution = integrator(x0=self.first_state(times[0], y, levels[:, k], p), p=given)
            states.append(solution["xf"][: self.state_count, :])
        return ca.horzcat(*states)


@dataclass(frozen=True, eq=False, kw_only=True)
class CasadiSwitchingRestarts(CasadiRestarts):
    """Makes each switch at a fitted time a further state, which one of CasADi's events sets."""

    switch_times: Function
    switch_count: int

    def for_grid(self, grid: tuple[float, ...]) -> Any:
        import casadi as ca

        kind = getattr(ca, self.kind)
        x, y, *given = self.symbols()
        p, start, unit, level, slope = given
        is_past = kind.sym("is_past", self.switch_count)
        arguments = (start + unit * x, y, ca.vertcat(level + slope * unit * x, is_past), p)
        due = ca.vertsplit((self.switch_times(*arguments) - start) / unit)
        # It misses an event at the start or at another's time, so that one is put off a little.
        for k in range(self.switch_count):
            for other in [0, *due[:k]]:
                due[k] += 2 * _APART * (ca.fabs(due[k] - other) < _APART)
        # It also misses one whose function is exactly 0 at an output's time, so that never is.
        time_left = (ca.vertcat(*due) - x) + _NOT_ZERO
        equations = {
            "t": x,
            "x": ca.vertcat(y, is_past),
            "p": ca.vertcat(*given),
            "ode": ca.vertcat(unit * self.rate(*arguments), 0 * is_past),
            "zero": (1 - 2 * is_past) * time_left,
        }
        index = kind.sym("index")
        after = ca.vertcat(y, is_past + (index == ca.DM(range(self.switch_count))))
        none = kind(0, 1)
        inputs = [index, x, equations["x"], none, equations["p"], none]
        transition = ca.Function("transition", inputs, [after, none], ca.event_in(), ca.event_out())
        options = {
            "transition": transition,
            "max_events": 20 + self.switch_count,
            "event_tol": _APART / 100,
        }
        return self.integrator(equations, grid, options)

    def first_state(self, start: float, y: Any, level: Any, p: Any) -> Any:
        import casadi as ca

        u = ca.vertcat(level, np.zeros(self.switch_count))
        sizes = (1, self.state_count, u.numel(), self.parameter_count)
        switch_times = as_function(self.switch_times, self.kind, *sizes)
        return ca.vertcat(y, switch_times(start, y, u, p) < start)

    def require_right_adjoint(self) -> None:
        """An old release may be installed whatever the extra asks for, and it reports no error."""
        import casadi as ca

        if [int(number) for number in ca.__version__.split(".")[:2]] < [3, 8]:
            raise UnsupportedError(
                f"the adjoint of CasADi {ca.__version__} is wrong at a switch whose time is "
                "fitted; upgrade to 3.8 or newer, or use casadi-cvodes"
            )
