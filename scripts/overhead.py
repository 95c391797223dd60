"""Times each backend beside the same call written by hand, in turns within one process.

Exits with 1 if a backend takes over 1.2 times as long, or compiles while it is timed.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import direct
import numpy as np
import pandas as pd

from odearena import Backend
from odearena.catalog import find_backends, load_problem
from odearena.frameworks import runtime
from odearena.measure.cell import DEFAULT_TOL, Cell
from odearena.objective import Objective

LIMIT = 1.2


def in_turns(calls: list[Callable[[], object]], seconds: float) -> Any:
    """One row of times for each round. Who goes first alternates."""
    rounds: list[list[float]] = []
    end = perf_counter() + seconds
    while perf_counter() < end or len(rounds) < 10:
        times = [0.0, 0.0]
        for k in (0, 1) if len(rounds) % 2 else (1, 0):
            began = perf_counter()
            calls[k]()
            times[k] = perf_counter() - began
        rounds.append(times)
    return np.array(rounds)


def compare(cell: Cell, seconds: float) -> Iterator[dict[str, Any]]:
    backend, p = cell.backend.load(), cell.problem.guess
    assert isinstance(backend, Backend)
    runtime.start(backend, cell.device, cell.dtype)
    compilations = runtime.compilation_counter(backend.framework)
    ours = Objective(backend, cell.problem, cell.settings(state_scale=1.0))
    outputs, gradient = direct.BUILDERS[backend.name](direct.load(cell.problem.name), cell.tol)
    # It must be the same call, and this compiles both sides as well.
    np.testing.assert_allclose(ours.outputs(p), outputs(p), rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(ours.loss_and_gradient(p)[1], gradient(p)[1], rtol=1e-4)
    pairs = {"solve": (ours.outputs, outputs), "gradient": (ours.loss_and_gradient, gradient)}
    for measure, pair in pairs.items():
        before = compilations()
        times = in_turns([partial(call, p) for call in pair], seconds)
        yield {
            "problem": cell.problem.name,
            "backend": backend.name,
            "measure": measure,
            "odearena (ms)": 1e3 * np.median(times[:, 0]),
            "direct (ms)": 1e3 * np.median(times[:, 1]),
            "ratio": np.median(times[:, 0] / times[:, 1]),
            "compilations": compilations() - before,
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", action="append", choices=direct.BUILDERS)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each pair")
    parser.add_argument("--stock", action="store_true", help="run JAX without the loop flag")
    args = parser.parse_args()
    os.environ.update(runtime.environment("jax", "cpu", stock=args.stock))
    table = pd.DataFrame(
        row
        for backend in find_backends(args.backend or direct.BUILDERS)
        for name in ("pendulum", "pinn-pendulum", "pvtol")
        for row in compare(Cell(load_problem(name), backend, tol=DEFAULT_TOL), args.seconds)
    )
    print(table.to_markdown(index=False, floatfmt=".3g"))
    return int((table["ratio"] > LIMIT).any() or table["compilations"].any())


if __name__ == "__main__":
    raise SystemExit(main())
