"""Times backends against each other at equal gradient error, in turns within one process.

Each takes the loosest tolerance that reaches the error. It exits with 1 if a target is missed.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from turns import in_turns

from odearena import SolverError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.programs import runtime
from odearena.reference.cache import cached_at_guess

BASELINE = ("numba-dopri5", "cyrk-dop853", "cyrk-lsoda")
# Each of the others is slower than one of these, as the published run shows.
RIVALS = (
    *("heyoka-taylor", "diffsol-tsit45", "diffsol-bdf", "casadi-cvodes-adams"),
    *("diffrax-tsit5-forward", "jax-odeint"),
)
TOLERANCES = 10 ** -np.arange(2, 13.1, 0.5)


def at_errors(name: str, backend: str, errors: Sequence[float]) -> list[Callable[[], Any] | None]:
    problem, ref = load_problem(name), builtin_backends()[backend]
    right, objective = cached_at_guess(problem), None
    runtime.start(ref.load(), "cpu", "float64")
    calls: list[Callable[[], Any] | None] = []
    for tol in TOLERANCES.tolist():
        cell = Cell(problem, ref, tol=tol, sweep=True)
        objective = solver_builder(cell, right.survey.state_scale).build(objective)
        call = partial(objective.loss_and_gradient, problem.guess)
        try:
            error = right.gradient.error(call()[1])
        except SolverError:
            continue
        calls += [call] * sum(error <= wanted for wanted in errors[len(calls) :])
        if len(calls) == len(errors):
            break
    return calls + [None] * (len(errors) - len(calls))


def compared(name: str, backends: Sequence[str], errors: Sequence[float]) -> pd.DataFrame:
    """A column for each error: the time in seconds of the first, and the ratios of all to it."""
    calls, table = {each: at_errors(name, each, errors) for each in backends}, {}
    for k, error in enumerate(errors):
        reached = {each: call for each in backends if (call := calls[each][k])}
        # The best of four in a row, since a fast call after a slow one starts with cold caches.
        times = in_turns([call for call in reached.values() for _ in range(4)], 5.0, fewest=12)
        times = times.reshape(len(times), -1, 4).min(axis=2)
        ratios = np.median(times / times[:, :1], axis=0)
        table[f"{name}, error {error:g}"] = dict(zip(reached, ratios, strict=True)) | {
            f"({backends[0]}, in µs)": 1e6 * np.median(times[:, 0])
        }
    found = pd.DataFrame(table)
    print(found.to_markdown(floatfmt=".3g"), end="\n\n", flush=True)
    return found.reindex(list(backends))


def baseline() -> bool:
    tables = [compared(name, BASELINE + RIVALS, (1e-6, 1e-9)) for name in ("pendulum", "pvtol")]
    return all(set(table.idxmin()) <= set(BASELINE) for table in tables)


def stiff() -> bool:
    ratios = compared("robertson", ("casadi-cvodes", "cyrk-lsoda", "diffsol-bdf"), (1e-6,))
    return bool((ratios.to_numpy()[1:, 0] <= [1 / 10, 1 / 3]).all())


def adjoint() -> bool:
    pair = ("casadi-cvodes", "casadi-cvodes-adjoint")
    return bool(compared("neural-ode:width=200", pair, (1e-4,)).to_numpy()[1, 0] <= 1 / 5)


def main() -> int:
    parts = {"baseline": baseline, "stiff": stiff, "adjoint": adjoint}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    os.environ.update(runtime.environment("jax", "cpu", stock=False))
    missed = [name for name, part in parts.items() if chosen in (None, name) and not part()]
    print(f"missed: {', '.join(missed)}" if missed else "every target is met")
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
