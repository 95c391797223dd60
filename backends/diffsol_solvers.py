"""diffsol, through pydiffsol: LLVM compiles the model and its forward sensitivities."""

import math
from functools import partial
from typing import Any

import numpy as np

import odearena
from odearena import Array, Backend, Experiment, Model, Settings, Solver


def _diffsl(model: Model, start: Array | None) -> str:
    """It has no restart, so y0 and u go in as inputs. piecewise(c, a, b) is a if c ≥ 0, else b."""
    import sympy

    eq, where = odearena.sympy_equations(model), "piecewise({} - 0.5, {}, {})".format
    code = partial(sympy.ccode, user_functions={"where": [(lambda *_: 1, where)]}, math_macros={})
    y0 = [f"{y}start" for y in eq.y] if start is None else start.tolist()
    inputs = [*eq.p, *y0, *eq.u] if start is None else eq.p
    shared, rate = sympy.cse(eq.rate, sympy.numbered_symbols("c"))
    signs = {
        s: "piecewise({0}, piecewise(-({0}), 0, 1), -1)".format(code(g))
        for s, g in eq.switches.items()
    }
    blocks = {"in_i": [f"{x} = 0" for x in inputs], "u_i": map("{} = {}".format, eq.y, y0)}
    blocks |= {s: [g] for s, g in signs.items()} | {c: [code(x)] for c, x in shared}
    blocks["F_i"] = map(code, rate)
    return "\n".join(f"{name} {{ {', '.join(entries)} }}" for name, entries in blocks.items())


def build(model: Model, experiment: Experiment, settings: Settings, *, method: str) -> Solver:
    import pydiffsol

    def prepare(model: Model, sensitivities: bool, start: Array | None) -> Any:
        try:
            ode = pydiffsol.Ode(_diffsl(model, start), ode_solver=getattr(pydiffsol, method))
        except RuntimeError as error:  # it has no inverse trigonometric functions
            raise odearena.UnsupportedError(f"diffsol cannot compile it ({error})") from None
        ode.rtol = ode.sens_rtol = settings.rtol  # without the second, sensitivities go unchecked
        ode.atol = ode.sens_atol = settings.atol

        def call(given: Array, times: Array, y: Array) -> tuple[Array, Any]:
            if method != "bdf" and not math.isfinite(
                sum(ode.rhs(given, times[0], y.copy()).tolist())
            ):
                raise odearena.SolverError("the rate is not finite")  # on which it would hang
            try:
                found = (ode.solve_fwd_sens if sensitivities else ode.solve_dense)(given, times)
            except RuntimeError as error:  # whose time is the scaled one
                raise odearena.SolverError(
                    f"diffsol gave up ({str(error).partition(' at time')[0]})"
                ) from None
            return found.ys.T, np.array(found.sens).T if sensitivities else None

        def solve(stretches: Any, y: Array, s: Any, p: Array) -> tuple[Array, Any]:
            if start is not None:
                return call(p, stretches[0][0], y)
            ys, ss = [y], [s]
            for times, u in stretches:
                ode.t0 = times[0]
                found, by = call(np.concatenate([p, ys[-1], u]), times, ys[-1])
                ys.extend(found[1:])
                if sensitivities:
                    ss.extend(by[1:, :, : len(p)] + by[1:, :, len(p) : len(p) + len(y)] @ ss[-1])
            return np.array(ys), np.array(ss) if sensitivities else None

        return solve

    return odearena.sensitivity_solver(prepare, model, experiment)


_variant = partial(Backend, requires=("pydiffsol", "sympy"), events=True, fitted_switches=True)

BACKENDS = [
    _variant(
        name="diffsol-bdf",
        description="diffsol: BDF, forward sensitivities under error control",
        build=partial(build, method="bdf"),
        stiff=True,
    ),
    _variant(
        name="diffsol-tsit45",
        description="diffsol: Tsitouras 5(4), forward sensitivities under error control",
        build=partial(build, method="tsit45"),
    ),
]
