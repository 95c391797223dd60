"""Times each exported program beside the call that a row times, in turns within one process.

Exits with 1 if a program takes over 1.1 times as long, or gives another gradient or other steps.
"""

import argparse
import importlib
import os
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from turns import at_each, until_clear

from odearena import Backend, SolverError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.execution.cores import hold, idlest_core
from odearena.measures.cell import Cell
from odearena.measures.exported import program_here
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.reference.cache import cached_at_guess
from odearena.timing.points import OwnPoints

LIMIT = 1.1
AGREEMENT = 1e-12
ROOT = Path(__file__).parents[1]
PROBLEMS = (
    "pendulum",
    "pvtol",
    str(ROOT / "examples" / "doses.toml"),
    str(ROOT / "tests" / "cases" / "hard" / "fitted-switch.toml"),
)


def compare(asked: str, name: str, folder: Path, seconds: float) -> dict[str, Any]:
    problem = load_problem(asked)
    cell = Cell(problem, builtin_backends()[name])
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    runtime.start(backend, "cpu", "float64")
    scale = cached_at_guess(problem, identify=False).survey.state_scale
    module = f"fit_{uuid.uuid4().hex}"
    program_here(cell, cell.settings(scale), f"{module}.npz").write(folder / f"{module}.py")
    importlib.invalidate_caches()
    program = importlib.import_module(module)  # torch.compile looks it up by its name
    objective = Objective(backend, problem, cell.settings(scale)).for_repeats()

    row: dict[str, Any] = {"problem": problem.name, "backend": name}
    try:
        _, wanted = objective.loss_and_gradient(problem.guess)
    except SolverError as error:
        return row | {"the backend fails": str(error).partition(";")[0]}
    _, gradient = program.loss_and_gradient(problem.guess)
    row["difference"] = np.linalg.norm(gradient - wanted) / np.linalg.norm(wanted)
    steps = objective.work().steps
    row["other steps"] = steps not in (None, sum(driver.steps for driver in program.DRIVERS))

    # As in a run, no call has the point of the call before it.
    near = OwnPoints(cell.dtype, problem.bounds, problem.sizes).near
    points = [near(problem.guess) for _ in range(100)]
    calls = [at_each(each.loss_and_gradient, points) for each in (program, objective)]
    times = until_clear(calls, seconds, LIMIT)
    row["row (ms)"] = 1e3 * np.median(times[:, 1])
    row["ratio"] = np.median(times[:, 0] / times[:, 1])
    print("{problem} {backend}: {ratio:.2f}, {difference:.0e}".format(**row), file=sys.stderr)
    return row


def main() -> int:
    solvers = [name for name, ref in builtin_backends().items() if ref.has_program]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", action="append", choices=solvers)
    parser.add_argument("-p", "--problem", action="append")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each pair, at least")
    args = parser.parse_args()
    os.environ.update(runtime.environment("jax", "cpu", stock=False))
    hold({idlest_core()})  # as a row and a program both are
    with tempfile.TemporaryDirectory() as folder:
        sys.path.append(folder)
        table = pd.DataFrame(
            compare(asked, name, Path(folder), args.seconds)
            for name in args.backend or solvers
            for asked in args.problem or PROBLEMS
        )
    print(table.to_markdown(index=False, floatfmt=".3g"))
    differ = (table["difference"] > AGREEMENT).any() or table["other steps"].any()
    return int(differ or (table["ratio"] > LIMIT).any())


if __name__ == "__main__":
    raise SystemExit(main())
