"""The least error of a gradient in float32, from which the default target in that dtype follows."""

import math
import os
from contextlib import suppress
from dataclasses import replace

from equal_error import Workload

from odearena import SolverError
from odearena.catalog.backends import builtin_backends
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.programs import runtime

PROBLEMS = ("pendulum", "pinn-pendulum", "pvtol", "lotka-volterra", "neural-ode")
BACKENDS = ("diffrax-tsit5", "jax-odeint", "torchdiffeq-backprop", "torchode-tsit5")
TOLERANCES = (1e-5, 1e-6, 1e-7)
TARGETS = (1e-5, 1e-4, 1e-3)


def least_error(workload: Workload, name: str) -> float:
    cell = Cell(workload.problem, builtin_backends()[name], dtype="float32", sweep=True)
    runtime.start(cell.backend.load(), "cpu", "float32")
    least = math.inf
    objective = None
    for tol in TOLERANCES:
        with suppress(SolverError):
            objective = solver_builder(replace(cell, tol=tol), workload.state_scale).build(
                objective
            )
            least = min(least, workload.error(workload.call(objective)()))
    return least


if __name__ == "__main__":
    os.environ.update(runtime.environment("jax", "cpu", stock=False))
    errors = []
    for problem in PROBLEMS:
        workload = Workload(problem)
        of_problem = [least_error(workload, name) for name in BACKENDS]
        print(problem, *(f"{error:.0e}" for error in of_problem), flush=True)
        errors += of_problem
    for target in TARGETS:
        print(f"{sum(error <= target for error in errors)} of {len(errors)} reach {target:g}.")
