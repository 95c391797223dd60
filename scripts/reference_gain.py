"""How much faster the reference is than another checkout's, on a folder of PEtab problems.

The two take turns, each in fresh processes with an empty cache. A time is all that the reference
does once the files are read, including the import of llvmlite and all compiling. It fails unless
the gain in one process, which is how `run` takes a folder, is at least 3 in the geometric mean.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from odearena.base.errors import InputError
from odearena.readers.folder import problems_in
from odearena.readers.problem_file import read_problem

HERE = Path(__file__).resolve().parents[1]
LEAST_GAIN = 3
# It finds the catalogue through the API, since checkouts differ in where that module is.
PROGRAM = """
import gc, sys, time
sys.modules["odearena.backends"] = None  # or else the installed ones would hide the checkout's
from odearena import api
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.fit_path import fit_path
from odearena.reference.nearby import off_nominal

catalog = sys.modules[api.load_problem.__module__]
completed = catalog.with_readings
catalog.with_readings = lambda problem, place: problem
for file in sys.argv[2:]:
    problem = catalog.load_problem(file)
    gc.collect()
    began = time.perf_counter()
    problem = completed(problem, file)
    if sys.argv[1] == "check":
        solve_at_guess(problem)
    else:
        problem = off_nominal(problem)
        fit_path(problem, solve_at_guess(problem, identify=False))
    print(time.perf_counter() - began)
"""


def seconds(checkout: Path, command: str, files: Sequence[Path]) -> list[float]:
    """The time of the reference's work for that command on each file, in one process."""
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"ODEARENA_CACHE": cache, "PYTHONPATH": str(checkout)}
        words = [sys.executable, "-c", PROGRAM, command, *map(str, files)]
        printed = subprocess.check_output(words, cwd=checkout, env=variables, text=True)
    return [float(line) for line in printed.split()]


def all_ways(checkout: Path, files: Sequence[Path]) -> dict[str, list[float]]:
    return {
        "check": seconds(checkout, "check", files),
        "run": seconds(checkout, "run", files),
        "check alone": [seconds(checkout, "check", [file])[0] for file in files],
    }


def is_readable(file: Path) -> bool:
    try:
        read_problem(file)
    except InputError:
        return False
    return True


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    found = problems_in(args.folder.resolve())
    files = {name: file for name, file in found.items() if is_readable(file)}
    rounds = [
        [all_ways(checkout, list(files.values())) for checkout in (args.checkout.resolve(), HERE)]
        for _ in range(args.rounds)
    ]
    table = pd.DataFrame(index=list(files))
    gains = {}
    for way in rounds[0][0]:
        theirs, ours = np.array([[side[way] for side in pair] for pair in rounds]).swapaxes(0, 1)
        ratios = np.median(theirs / ours, axis=0)
        table[f"{way}, s"] = np.median(ours, axis=0)
        table[f"{way}, gain"] = ratios
        gains[way] = float(np.exp(np.log(ratios).mean()))
    print(table.to_markdown(floatfmt=".2f"))
    print("\nIn the geometric mean:", ", ".join(f"{way} {gain:.2f}" for way, gain in gains.items()))
    is_met = min(gains["check"], gains["run"]) >= LEAST_GAIN
    return None if is_met else f"The gain is less than {LEAST_GAIN}."


if __name__ == "__main__":
    sys.exit(main())
