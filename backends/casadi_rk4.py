"""CasADi's Runge-Kutta method in fixed steps, differentiated in reverse like any expression."""

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from odearena import (
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    SolverError,
    UnsupportedError,
    casadi_solver,
    longest_step,
)

_MOST_EXPANDED = 30_000  # steps × entries of the model; a longer list of operations is no faster


def rk4(equations: dict[str, Any], grid: tuple[float, ...], options: dict[str, Any]) -> Any:
    """Makes one step. With `simplify` it is a plain expression, and no call of an integrator."""
    import casadi as ca

    options = options | {"number_of_finite_elements": 1, "simplify": True}
    step = ca.integrator("step", "rk", equations, 0, grid, options)
    return step.expand() if isinstance(equations["x"], ca.SX) else step


def expanded(function: Any) -> Any:
    """Writes all the steps out as operations on single numbers."""
    return function.expand()


def compiled(function: Any, *, flags: tuple[str, ...] = ("-O1",)) -> Any:
    """Has the C compiler turn the function into machine code."""
    import casadi as ca

    symbols = function.mx_in()
    # By default it would write its files into the current folder, and leave them there if killed.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shell = {"flags": list(flags), "directory": folder + os.sep, "cleanup": False}
        options = {"jit": True, "compiler": "shell", "jit_cleanup": False, "jit_options": shell}
        return ca.Function(function.name() + "_jit", symbols, function.call(symbols), options)


def failure(error: RuntimeError) -> SolverError:
    return SolverError(f"CasADi gave up ({str(error).splitlines()[-1][-120:]})")


def build_with(
    finish: Callable[[Any], Any] | None,
    step: float,
    model: Model,
    experiment: Experiment,
    *,
    adjoint: bool = True,
) -> Solver:
    return casadi_solver(
        rk4, model, experiment, failure=failure, adjoint=adjoint, step=step, finish=finish
    )


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    step = longest_step(model, experiment, settings)
    steps = np.ceil(np.diff(experiment.times, axis=0) / step).sum()
    is_small = steps * sum(node.size for node in model.nodes) <= _MOST_EXPANDED
    return build_with(expanded if is_small else None, step, model, experiment)


def build_compiled(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    compiler = "cl" if os.name == "nt" else "gcc"
    if not shutil.which(compiler):
        raise UnsupportedError(f"CasADi's jit needs the C compiler {compiler}; try casadi-rk4")
    return build_with(compiled, longest_step(model, experiment, settings), model, experiment)


_variant = partial(
    Backend,
    requires=("casadi",),
    events=True,
    fitted_switches=True,
    stacks=True,
    caveat="its fixed step is chosen at the guess, and nothing controls the error elsewhere",
)

BACKENDS = [
    _variant(
        name="casadi-rk4",
        description="CasADi: Runge-Kutta 4 in fixed steps, reverse mode",
        build=build,
    ),
    _variant(
        name="casadi-rk4-jit",
        description="CasADi: the same under jit, which needs a C compiler",
        build=build_compiled,
    ),
]
