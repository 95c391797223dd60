"""diffsol, through pydiffsol: LLVM compiles the model and its forward sensitivities."""

import math
import platform
from functools import partial
from typing import Any

import numpy as np

import odearena
from odearena import Array, Backend, Experiment, Model, Settings, Solver, SolverError

_MODERATE = 1e15  # a product of 20 such numbers is still finite


def _diffsl(model: Model) -> str:
    """In its language, piecewise(c, a, b) is a if c ≥ 0, and else b."""
    import sympy

    eq, where = odearena.sympy_equations(model), "piecewise({} - 0.5, {}, {})".format
    code = partial(sympy.ccode, user_functions={"where": [(lambda *_: 1, where)]}, math_macros={})
    sign = "piecewise({0}, piecewise(-({0}), 0, 1), -1)".format
    shared, rate = sympy.cse(eq.rate, sympy.numbered_symbols("c"))
    blocks = [
        ("in_i", map("{} = 0".format, eq.p)),
        ("u_i", map("{} = {}".format, eq.y, map(code, eq.initial))),
        *((s, [sign(code(g))]) for s, g in eq.switches.items()),
        *((c, [code(x)]) for c, x in shared),
        ("F_i", map(code, rate)),
    ]
    return "\n".join(f"{name} {{ {', '.join(entries)} }}" for name, entries in blocks)


def build(model: Model, experiment: Experiment, settings: Settings, *, method: str) -> Solver:
    import pydiffsol

    options = {"ode_solver": getattr(pydiffsol, method)}
    if model.band and method == "bdf":  # it finds the pattern itself
        options["matrix_type"] = pydiffsol.faer_sparse
    hangs = method == "tsit45"  # if its first rate is not finite
    is_regular = hangs and model.is_regular

    def prepare(model: Model, sensitivities: bool) -> Any:
        if sensitivities and platform.system() == "Windows":
            raise odearena.UnsupportedError(
                "pydiffsol has no sensitivities on Windows, so it gives no gradient there"
            )
        try:
            ode = pydiffsol.Ode(_diffsl(model), **options)
        except RuntimeError as error:  # it has no inverse trigonometric functions
            raise odearena.UnsupportedError(f"diffsol cannot compile it ({error})") from None
        ode.rtol = ode.sens_rtol = settings.rtol  # without the second, sensitivities go unchecked
        ode.atol = ode.sens_atol = settings.atol
        ode.options.min_timestep = 1e-30  # its 1e-13 would be a share of our scaled record
        ode.options.max_error_test_failures = 1000
        run = ode.solve_fwd_sens if sensitivities else ode.solve_dense

        def solve(times: Array, p: Array) -> tuple[Array, Any]:
            ode.t0 = t0 = times[0]
            # At a restart, p holds the state and the inputs too. A check would add a third.
            if hangs and not (t0 and is_regular and math.hypot(*p.tolist()) < _MODERATE):
                rate = ode.rhs(p, t0, ode.y0(p))
                if not math.isfinite(sum(rate.tolist())):
                    raise SolverError("the rate is not finite")
            try:
                found = run(p, times)
            except RuntimeError as error:  # whose time is the scaled one
                raise SolverError(f"diffsol gave up ({str(error).split(' at time')[0]})") from None
            return found.ys.T, np.array(found.sens).T if sensitivities else None

        return solve

    # To share its code, it needs sensitivities to the start and the inputs as well.
    is_cheap = len(model.parameters) > 4 * (len(model.states) + experiment.levels.shape[1])
    shared = settings.shared and is_cheap
    return odearena.sensitivity_solver(prepare, model, experiment, shared=shared, only_dynamic=True)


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
