"""CasADi's Runge-Kutta method in fixed steps, differentiated in reverse like any expression."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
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

_COMPILER = "cc"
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
    """Has CasADi write the function in C, and loads what the compiler makes of that.

    Its option `jit` does the same, but gives the folder's path to a shell without quoting it.
    """
    import casadi as ca

    generator = ca.CodeGenerator("function")
    generator.add(function)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "function.c").write_text(generator.dump(), encoding="utf-8")
        # For an empty argument, CasADi passes an integer as a pointer, which GCC 14 would refuse.
        command = [_COMPILER, *flags, "-Wno-int-conversion", "-fPIC", "-shared"]
        command += ["function.c", "-o", "function.so", "-lm"]
        subprocess.run(command, cwd=folder, check=True)
        return ca.external(function.name(), str(Path(folder, "function.so")))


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
    if not shutil.which(_COMPILER):
        raise UnsupportedError(f"it needs the C compiler {_COMPILER} on the path; try casadi-rk4")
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
        description="CasADi: Runge-Kutta 4 in fixed steps, compiled by a C compiler",
        build=build_compiled,
    ),
]
