"""What the checks of solvers and of networks share: how a check ends, and the problem to solve."""

from collections.abc import Callable

import pandas as pd

from odearena.model.problem import Problem
from odearena.readers.problem_file import build_problem

# A check raises an error if it is not `ok`. It may return a detail, such as the error it measured.
Check = Callable[[], str | None]

TOL = 1e-8

_MODEL: dict[str, object] = {
    "t0": 0.5,
    "parameters": {"k": {"guess": 0.8}, "x0": {"guess": 1.5}, "c": {"guess": 0.05}},
    "inputs": {"u": {"column": "u", "hold": "step"}, "w": {"column": "w", "hold": "linear"}},
    "states": {
        "x": {"initial": "x0 + u", "rate": "v + u + c*x^2"},
        "v": {"initial": 0, "rate": "w*cos(t) - k*x"},
    },
    "data": {"time": "t", "group": "run"},
    "observe": {"a": {"model": "x + k*u", "sigma": 0.5}, "b": "v*t"},
}
# No reading at the start, replicates, gaps, a step, a ramp that bends, and a dose at the start.
_ROWS = {
    "t": [0.5, 1.0, 1.0, 1.25, 1.5, 2.0],
    "u": [0.3, None, None, -0.4, None, None],
    "w": [0.0, None, None, 1.0, None, 0.2],
    "dose": [0.2, None, None, 0.7, None, None],
    "a": [None, 2.0, 2.2, 1.0, None, 0.3],
    "b": [None, -0.5, None, None, -1.0, -2.5],
}


class AbsentPartError(Exception):
    """The backend does not offer this optional part of the contract."""


class WorthKnowingError(Exception):
    """The backend keeps the contract, but in a way that is worth a warning."""


def awkward_problem(*, experiments: int = 1, **changes: object) -> Problem:
    """A small problem with the cases that backends get wrong. Each experiment has its own times.

    `changes` replace sections of the problem's definition.
    """
    first = pd.DataFrame(_ROWS, dtype=float)
    tables = []
    for number in range(experiments):
        table = (first * (1 + number / 4)).assign(run=number)
        table.loc[0, "t"] = 0.5
        tables.append(table)
    return build_problem(_MODEL | changes, "conformance", pd.concat(tables))


def aligned_problem() -> Problem:
    """Gives a problem of eight experiments at the same times, of which one lacks two rows."""
    first = pd.DataFrame(_ROWS, dtype=float)
    tables = [(first * (1 + number / 20)).assign(t=first["t"], run=number) for number in range(8)]
    tables[1] = tables[1].drop(index=[2, 4])
    return build_problem(_MODEL, "conformance", pd.concat(tables))
