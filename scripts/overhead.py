"""Times each backend beside the same call written by hand, in turns within one process.

Exits with 1 if a backend takes over 1.1 times as long, or compiles while it is timed.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from direct import BUILDERS, cases
from scipy.stats import median_abs_deviation
from turns import in_turns

from odearena import Array, Backend
from odearena.catalog import find_backends, load_problem
from odearena.frameworks import runtime
from odearena.measure.cell import Cell
from odearena.objective import Objective

LIMIT = 1.1
LONGEST = 30  # times --seconds, for a ratio that is near the limit
PROBLEMS = ("pendulum", "pvtol", "neural-ode")


def until_clear(calls: list[Any], seconds: float) -> Array:
    """Goes on while the median ratio is within three standard errors of the limit, either way."""
    end, times = perf_counter() + LONGEST * seconds, in_turns(calls, seconds, fewest=10)
    while perf_counter() < end:
        ratios = np.log(times[:, 0] / times[:, 1] / LIMIT)
        error = 1.25 * median_abs_deviation(ratios, scale="normal") / np.sqrt(len(ratios))
        if abs(np.median(ratios)) > 3 * error:
            break
        times = np.concatenate([times, in_turns(calls, seconds, fewest=2)])
    return times


def compare(cell: Cell, seconds: float) -> Iterator[dict[str, Any]]:
    backend, p = cell.backend.load(), cell.problem.guess
    assert isinstance(backend, Backend)
    runtime.start(backend, cell.device, cell.dtype)
    compilations = runtime.compilation_counter(backend.framework)
    ours = Objective(backend, cell.problem, cell.settings(state_scale=1.0)).for_repeats()
    outputs, gradient = BUILDERS[backend.name](cases.load(cell.problem.name, p), cell.tol)
    # It must be the same call, and this compiles both sides as well.
    np.testing.assert_allclose(ours.outputs(p), outputs(p), rtol=1e-4, atol=1e-4)
    found, wanted = ours.loss_and_gradient(p)[1], gradient(p)[1]
    np.testing.assert_allclose(found, wanted, atol=1e-3 * np.abs(wanted).max())
    pairs = {"solve": (ours.outputs, outputs), "gradient": (ours.loss_and_gradient, gradient)}
    for measure, pair in pairs.items():
        before, calls = compilations(), [partial(call, p) for call in pair]
        times = until_clear(calls, seconds)
        row: dict[str, Any] = {
            "problem": cell.problem.name,
            "backend": backend.name,
            "measure": measure,
            "odearena (ms)": 1e3 * np.median(times[:, 0]),
            "direct (ms)": 1e3 * np.median(times[:, 1]),
            "ratio": np.median(times[:, 0] / times[:, 1]),
            "compilations": compilations() - before,
        }
        print("{problem} {backend} {measure}: {ratio:.2f}".format(**row), file=sys.stderr)
        yield row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", action="append", choices=BUILDERS)
    parser.add_argument("-p", "--problem", action="append", choices=(*PROBLEMS, "pinn-pendulum"))
    parser.add_argument("--seconds", type=float, default=1.0, help="for each pair, at least")
    parser.add_argument("--stock", action="store_true", help="run JAX without the loop flag")
    args = parser.parse_args()
    os.environ.update(runtime.environment("jax", "cpu", stock=args.stock))
    table = pd.DataFrame(
        row
        for backend in find_backends(args.backend or BUILDERS)
        for name in args.problem or PROBLEMS
        for row in compare(Cell(load_problem(name), backend), args.seconds)
    )
    print(table.to_markdown(index=False, floatfmt=".3g"))
    return int((table["ratio"] > LIMIT).any() or table["compilations"].any())


if __name__ == "__main__":
    raise SystemExit(main())
