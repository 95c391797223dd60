"""diffsol, through pydiffsol: LLVM compiles the model and its forward sensitivities."""

import math
import platform
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from odearena import (
    Array,
    Backend,
    Experiment,
    Lazy,
    Model,
    Settings,
    Solver,
    SolverError,
    UnsupportedError,
    sensitivity_solver,
    sympy_equations,
)

_MODERATE = 1e15  # a product of 20 such numbers is still finite


def compile_ode(
    code: str,
    *,
    method: str,
    sparse: bool,
    sensitivities: bool,
    is_regular: bool,
    settings: Settings,
) -> Callable[[Array, Array], tuple[Array, Any]]:
    """Compiles a model in diffsol's own language, and gives `solve(times, p)`."""
    import pydiffsol

    if sensitivities and platform.system() == "Windows":
        raise UnsupportedError(
            "pydiffsol has no sensitivities on Windows, so it gives no gradient there"
        )
    options = {"ode_solver": getattr(pydiffsol, method)}
    if sparse:  # it finds the pattern itself
        options["matrix_type"] = pydiffsol.faer_sparse
    try:
        ode = pydiffsol.Ode(code, **options)
    except RuntimeError as error:  # it has no inverse trigonometric functions
        raise UnsupportedError(f"diffsol cannot compile it ({error})") from None
    ode.rtol = ode.sens_rtol = settings.rtol  # without the second, sensitivities go unchecked
    ode.atol = ode.sens_atol = settings.atol
    ode.options.min_timestep = 1e-30  # its 1e-13 would be a share of our scaled record
    ode.options.max_error_test_failures = 1000
    run = ode.solve_fwd_sens if sensitivities else ode.solve_dense
    may_hang = method == "tsit45"  # if its first rate is not finite

    def solve(times: Array, p: Array) -> tuple[Array, Any]:
        ode.t0 = t0 = times[0]
        # A check at each restart would add a third. A regular rate stays finite while p does, and
        # there p holds the state and the inputs too.
        if may_hang and not (t0 and is_regular and math.hypot(*p.tolist()) < _MODERATE):
            rate = ode.rhs(p, t0, ode.y0(p))
            if not math.isfinite(sum(rate.tolist())):
                raise SolverError("the rate is not finite")
        try:
            solution = run(p, times)
        except RuntimeError as error:  # whose time is the scaled one
            raise SolverError(f"diffsol gave up ({str(error).split(' at time')[0]})") from None
        return solution.ys.T, np.array(solution.sens).T if sensitivities else None

    return solve


def _diffsl(model: Model) -> str:
    """Writes the model in diffsol's language, where piecewise(c, a, b) is a if c ≥ 0, else b."""
    import sympy

    equations = sympy_equations(model)
    where = "piecewise({} - 0.5, {}, {})".format
    sign = "piecewise({0}, piecewise(-({0}), 0, 1), -1)".format
    code = partial(sympy.ccode, user_functions={"where": [(lambda *_: 1, where)]}, math_macros={})
    shared, rate = sympy.cse(equations.rate, sympy.numbered_symbols("c"))

    def declared(symbol: Any, value: Any, name: str) -> str:
        label = re.sub("[^A-Za-z0-9_.]+", " ", name).strip()
        return f"{symbol} = {code(value)} /* {label} */"

    def block(name: str, entries: list[str]) -> str:
        return f"{name} {{\n    " + ",\n    ".join(entries) + "\n}"

    parameters = zip(equations.p, model.parameters, strict=True)
    states = zip(equations.y, equations.initial, model.states, strict=True)
    blocks = [
        block("in_i", [declared(symbol, 0, parameter.name) for symbol, parameter in parameters]),
        block("u_i", [declared(*state) for state in states]),
        *(f"{name} {{ {sign(code(surface))} }}" for name, surface in equations.switches.items()),
        *(f"{name} {{ {code(value)} }}" for name, value in shared),
        block("F_i", [code(entry) for entry in rate]),
    ]
    return "\n".join(blocks)


def build(model: Model, experiment: Experiment, settings: Settings, *, method: str) -> Solver:
    options: dict[str, Any] = {
        "method": method,
        "sparse": method == "bdf" and model.band is not None,
        "is_regular": method == "tsit45" and model.is_regular,
        "settings": settings,
    }

    def prepare(scaled: Model, sensitivities: bool) -> Lazy:
        return Lazy(
            partial(compile_ode, code=_diffsl(scaled), sensitivities=sensitivities, **options)
        )

    # To share its code, it needs sensitivities to the start and the inputs as well.
    is_cheap = len(model.parameters) > 4 * (len(model.states) + experiment.levels.shape[1])
    shared = settings.shared and is_cheap
    return sensitivity_solver(prepare, model, experiment, shared=shared, only_dynamic=True)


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
