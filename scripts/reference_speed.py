"""The reference's error and cost on the cases with known answers. It fails if a target is missed.

`cases` takes the small ones, `large` the large ones, and `rows` a long record of a stepped input.
`arm` times `fit` on a robot arm's long log, and `run` until it shows a first result.
"""

import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from growth import command_cost, write_lag
from turns import in_turns

from odearena.base.errors import SolverError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import builtin_problems, load_problem
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.model.problem import Problem
from odearena.reference.at_guess import solve_at_guess
from odearena.report.tables.cells import seconds

CASES = Path(__file__).resolve().parents[1] / "tests" / "cases"
MOST_ERROR = 1e-6
MOST_SECONDS = {
    "many-lags": 4,
    "fisher.py:n=1000": 10,
    "fisher.py:n=10000": 60,
    "spirals.py:n=256": 30,
    "30,000 stepped rows": 10,
}
MOST_MB = 1000


def checked(name: str, asked: str, expected: dict[str, Any] | None) -> dict[str, Any]:
    cost = command_cost(CASES, "check", asked, "--json")
    error = largest_error(json.loads(cost.printed), expected, asked) if expected else 0.0
    is_quick = cost.seconds <= MOST_SECONDS.get(name, math.inf) and cost.megabytes <= MOST_MB
    return {
        "case": f"`{name}`",
        "error": f"{error:.0e}" if expected else "",
        "`check`": str(cost),
        "met": is_quick and error <= MOST_ERROR,
    }


def largest_error(found: dict[str, Any], expected: dict[str, Any], asked: str) -> float:
    """Relative, of the loss and of each entry of the gradient that is known."""
    sizes = {name: abs(value) for name, value in expected["gradient"].items()}
    if Path(asked).stem == "refit":  # its guess is the optimum, where the terms cancel
        problem = load_problem(asked)
        t, readings = problem.experiments[0].times, problem.readings[:, 0]
        y = np.exp(-problem.guess[0] * t)
        sizes["k"] = np.mean(np.abs(2 * (y - readings) * t * y))
    errors = [abs(found["gradient"][k] - expected["gradient"][k]) / sizes[k] for k in sizes]
    return float(max(abs(found["loss"] / expected["loss"] - 1), *errors))


def beside_casadi(problem: Problem) -> dict[str, Any]:
    """The reference may take 10 s and 50 of CasADi's gradients."""
    began = perf_counter()
    survey = solve_at_guess(problem).survey
    own = perf_counter() - began
    cell = Cell(problem, builtin_backends()["casadi-cvodes"])
    try:
        objective = solver_builder(cell, survey.state_scale).build()
        gradient = partial(objective.loss_and_gradient, problem.guess)
        theirs = float(np.median(in_turns([gradient], seconds=0.5, fewest=3)))
    except (SolverError, RuntimeError):
        return {"the reference": seconds(own), "CasADi": "fails", "met": True}
    return {
        "the reference": seconds(own),
        "CasADi": seconds(theirs),
        "met": own <= 10 + 50 * theirs,
    }


def expectations(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "expected.json").read_text()))


def small_cases() -> Iterator[dict[str, Any]]:
    measured = [Path(each).resolve() for each in [os.environ.get("ODEARENA_MEASURED")] if each]
    for folder in [CASES / "core", CASES / "hard", CASES / "singular", *measured]:
        for name, expected in expectations(folder).items():
            asked = name if name in builtin_problems() else str(folder / f"{name}.toml")
            row, beside = checked(name, asked, expected), beside_casadi(load_problem(asked))
            yield row | beside | {"met": row["met"] and beside["met"]}


def large_cases() -> Iterator[dict[str, Any]]:
    for name, expected in expectations(CASES / "large").items():
        yield checked(name, name.replace(".py", ""), expected)


def long_record() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        file = write_lag(Path(scratch), 30_000, stepped=True)
        yield checked("30,000 stepped rows", str(file), None)


def until_first_result(*words: str) -> float:
    """The seconds that `run` takes, with an empty cache, to print a line with a gradient's time."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "odearena", "run", *words, "--out", f"{scratch}/run"]
        variables = os.environ | {"ODEARENA_CACHE": f"{scratch}/cache"}
        began = perf_counter()
        with subprocess.Popen(
            command, env=variables, stdout=DEVNULL, stderr=PIPE, text=True
        ) as run:
            assert run.stderr
            is_shown = any(re.match(r"\[\d+/\d+] .* gradient\b.*: ", line) for line in run.stderr)
            elapsed = perf_counter() - began
            run.send_signal(signal.SIGINT)
            run.communicate()
    return elapsed if is_shown else math.inf


def arm() -> Iterator[dict[str, Any]]:
    file = str(CASES / "large" / "arm.py")
    cost = command_cost(CASES, "fit", file, "--json")
    has_errors = len(json.loads(cost.printed)["stderr"]) == 4
    yield {"case": "`fit`", "time": str(cost), "met": has_errors and cost.seconds <= 25}
    for words in ([], ["-b", "numba-dopri5", "--tol", "1e-6", "--verbose"]):
        first = until_first_result(file, *words)
        name = " ".join(["run", *words])
        yield {"case": f"`{name}`, its first result", "time": seconds(first), "met": first <= 30}


if __name__ == "__main__":
    missed = []
    for kind in sys.argv[1:] or ["cases", "large", "rows", "arm"]:
        rows = {"cases": small_cases, "large": large_cases, "rows": long_record, "arm": arm}[kind]()
        table = pd.DataFrame(rows)
        missed += [*table["case"][~table.pop("met")]]
        print(table.to_markdown(index=False, disable_numparse=True), flush=True)
    sys.exit(f"These miss a target: {', '.join(missed)}" if missed else 0)
