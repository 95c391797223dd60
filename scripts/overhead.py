"""Times each backend beside the same call written by hand, in turns within one process.

Exits with 1 if a backend takes over 1.1 times as long (1.2 on many experiments), or compiles while
it is timed.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from direct import BUILDERS, cases
from direct.training import TRAINERS, workload
from turns import at_each, in_turns, until_clear

from odearena import Backend, Settings, longest_step
from odearena.catalog.backends import find_backends
from odearena.catalog.problems import load_problem
from odearena.measures.cell import Cell
from odearena.programs import runtime
from odearena.programs.minibatches import MinibatchTrainer, minibatches
from odearena.programs.objective import Objective
from odearena.timing.points import OwnPoints

LIMIT, LIMIT_IN_TRAINING = 1.1, 1.2
PROBLEMS = ("pendulum", "pvtol", "neural-ode")
WORKLOADS = ("spirals:n=16", "spirals:n=256", "hybrid")


def compare(cell: Cell, seconds: float) -> Iterator[dict[str, Any]]:
    backend, p = cell.backend.load(), cell.problem.guess
    assert isinstance(backend, Backend)
    runtime.start(backend, cell.device, cell.dtype)
    settings = cell.settings(state_scale=1.0)
    ours = Objective(backend, cell.problem, settings).for_repeats()
    case = replace(cases.load(cell.problem.name, p), step=fixed_step(cell, settings))
    outputs, gradient = BUILDERS[backend.name](case, cell.tol)
    # It must be the same call, and this compiles both sides as well.
    np.testing.assert_allclose(ours.outputs(p), outputs(p), rtol=1e-4, atol=1e-4)
    found, wanted = ours.loss_and_gradient(p)[1], gradient(p)[1]
    np.testing.assert_allclose(found, wanted, atol=1e-3 * np.abs(wanted).max())
    # As in a run, no call has the point of the call before it.
    own = OwnPoints(cell.dtype, cell.problem.bounds, cell.problem.sizes)
    points = [own.near(p) for _ in range(100)]
    pairs = {"solve": (ours.outputs, outputs), "gradient": (ours.loss_and_gradient, gradient)}
    for measure, pair in pairs.items():
        yield timed(cell, measure, [at_each(call, points) for call in pair], LIMIT, seconds)


def fixed_step(cell: Cell, settings: Settings) -> float:
    """Gives the step that a backend with fixed steps chooses, since the same call has the same."""
    arguments = (cell.problem.model, cell.problem.experiments[0], settings)
    if cell.backend.name == "diffrax-dopri8-fixed":
        step: float = import_module("odearena.backends.diffrax_solvers").dopri8_step(*arguments)
        return step
    if cell.backend.name == "torchode-tsit5-fixed":
        return longest_step(*arguments, tableau="Tsit5", order=5, interpolates=True)
    return longest_step(*arguments)


def compare_training(cell: Cell, seconds: float) -> Iterator[dict[str, Any]]:
    """Against the fastest way in which the library takes a batch."""
    backend, problem, config = cell.backend.load(), cell.problem, cell.training
    assert isinstance(backend, Backend)
    runtime.start(backend, cell.device, cell.dtype)
    settings, p, count = cell.settings(state_scale=1.0), problem.guess, len(problem.experiments)
    data = np.stack([each.readings for each in problem.experiments], axis=1)
    case = workload(problem.name, p, problem.experiments[0].times, data, config.lr)
    ways, ours = dict(TRAINERS[backend.name](case, cell.tol)), Objective(backend, problem, settings)
    found = ours.loss_and_gradient(p)[1]
    for each in ways.values():
        wanted = np.concatenate([np.ravel(part) for part in each.gradient()])
        np.testing.assert_allclose(found, wanted, atol=1e-3 * np.abs(wanted).max())
    gradients = {way: each.gradient for way, each in ways.items()}
    yield fastest_way(cell, "gradient", partial(ours.loss_and_gradient, p), gradients, seconds)

    def stepping(step: Any) -> Any:
        """All take as many steps on the same minibatches, and so solve the same."""
        order = minibatches(count, config.minibatch)
        losses.append([step(next(order)) for _ in range(2)])
        return lambda: step(next(order))

    losses: list[list[float]] = []
    first = next(minibatches(count, config.minibatch))
    own = stepping(MinibatchTrainer(backend, problem, settings, config.lr, first).step)
    steps = {way: stepping(each.step) for way, each in ways.items()}
    np.testing.assert_allclose(losses, losses[:1] * len(losses), rtol=1e-3)
    yield fastest_way(cell, "train", own, steps, seconds)


def fastest_way(
    cell: Cell, measure: str, ours: Any, ways: dict[str, Any], seconds: float
) -> dict[str, Any]:
    times = np.median(in_turns([*ways.values(), ours], 0, fewest=3), axis=0)
    way = [*ways][times[:-1].argmin()]
    return timed(cell, measure, [ours, ways[way]], LIMIT_IN_TRAINING, seconds) | {"by hand": way}


def timed(
    cell: Cell, measure: str, calls: list[Any], limit: float, seconds: float
) -> dict[str, Any]:
    compilations = runtime.compilation_counter(cell.backend.framework)
    before, times = compilations(), until_clear(calls, seconds, limit)
    row: dict[str, Any] = {
        "problem": cell.problem.name,
        "backend": cell.backend.name,
        "measure": measure,
        "odearena (ms)": 1e3 * np.median(times[:, 0]),
        "direct (ms)": 1e3 * np.median(times[:, 1]),
        "ratio": np.median(times[:, 0] / times[:, 1]),
        "limit": limit,
        "compilations": compilations() - before,
    }
    print("{problem} {backend} {measure}: {ratio:.2f}".format(**row), file=sys.stderr)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", action="append", choices=BUILDERS)
    parser.add_argument(
        "-p", "--problem", action="append", choices=(*PROBLEMS, *WORKLOADS, "pinn-pendulum")
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="for each pair, at least")
    parser.add_argument("--stock", action="store_true", help="run JAX without the loop flag")
    args = parser.parse_args()
    os.environ.update(runtime.environment("jax", "cpu", stock=args.stock))
    table = pd.DataFrame(
        row
        for backend in find_backends(args.backend or BUILDERS)
        for name in args.problem or (*PROBLEMS, *WORKLOADS)
        if name not in WORKLOADS or backend.name in TRAINERS
        for row in (compare_training if name in WORKLOADS else compare)(
            Cell(load_problem(name), backend), args.seconds
        )
    )
    print(table.fillna("").to_markdown(index=False, floatfmt=".3g"))
    return int((table["ratio"] > table["limit"]).any() or table["compilations"].any())


if __name__ == "__main__":
    raise SystemExit(main())
