"""Times each exported program beside the call that a row times, in turns within one process.

Exits with 1 if a program takes over 1.2 times as long, or gives another gradient.
"""

import argparse
import importlib
import io
import os
import sys
import tempfile
import uuid
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from turns import until_clear

from odearena import Backend, SolverError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.cli.main import main as command
from odearena.measures.cell import Cell
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.reference.cache import cached_at_guess

LIMIT, AGREEMENT = 1.2, 1e-6
PROBLEMS = ("pendulum", "pvtol", "hybrid", str(Path(__file__).parents[1] / "examples/doses.toml"))


def compare(asked: str, name: str, folder: Path, seconds: float) -> dict[str, Any]:
    problem, ref = load_problem(asked), builtin_backends()[name]
    file = Path(tempfile.mkdtemp(dir=folder)) / f"fit_{uuid.uuid4().hex}.py"
    sys.path.append(str(file.parent))
    with redirect_stdout(io.StringIO()):
        command(["export", asked, "-b", name, "--threads=all", f"--out={file}"])
    backend, p = ref.load(), problem.guess
    assert isinstance(backend, Backend)
    runtime.start(backend, "cpu", "float64")
    settings = Cell(problem, ref).settings(
        cached_at_guess(problem, identify=False).survey.state_scale
    )
    exported = importlib.import_module(file.stem).loss_and_gradient  # torch.compile looks it up
    ours = Objective(backend, problem, settings).for_repeats().loss_and_gradient
    row: dict[str, Any] = {"problem": problem.name, "backend": name}
    try:
        wanted = ours(p)[1]
    except SolverError as error:
        return row | {"the backend fails": str(error).partition(";")[0]}
    row["difference"] = np.linalg.norm(exported(p)[1] - wanted) / np.linalg.norm(wanted)
    times = until_clear([partial(exported, p), partial(ours, p)], seconds, LIMIT)
    row |= {"row (ms)": 1e3 * np.median(times[:, 1]), "ratio": np.median(times[:, 0] / times[:, 1])}
    print("{problem} {backend}: {ratio:.2f}, {difference:.0e}".format(**row), file=sys.stderr)
    return row


def main() -> int:
    exporting = [name for name, ref in builtin_backends().items() if ref.has_program]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", action="append", choices=exporting)
    parser.add_argument("-p", "--problem", action="append")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each pair, at least")
    args = parser.parse_args()
    os.environ.update(runtime.environment("jax", "cpu", stock=False))
    with tempfile.TemporaryDirectory() as folder:
        table = pd.DataFrame(
            compare(asked, name, Path(folder), args.seconds)
            for name in args.backend or exporting
            for asked in args.problem or PROBLEMS
        )
    print(table.to_markdown(index=False, floatfmt=".3g"))
    return int((table["ratio"] > LIMIT).any() or (table["difference"] > AGREEMENT).any())


if __name__ == "__main__":
    raise SystemExit(main())
