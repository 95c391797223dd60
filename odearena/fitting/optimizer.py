"""Choosing an optimiser, and running it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from odearena.fitting.first_order import adam, gradient_descent
from odearena.fitting.search import Differentiable, Fit, Search
from odearena.fitting.second_order import lbfgs, least_squares
from odearena.model.arrays import Array
from odearena.model.problem import Parameter

DEFAULT_STEPS = {"lbfgs": 500, "least-squares": 200, "gd": 1000, "adam": 1000}
DEFAULT_RATES = {"gd": 0.01, "adam": 0.01}


@dataclass(frozen=True)
class Optimizer:
    name: str
    steps: int
    lr: float | None = None

    @property
    def needs_jacobian(self) -> bool:
        return self.name == "least-squares"


def minimise(
    objective: Differentiable,
    parameters: Sequence[Parameter],
    optimizer: Optimizer,
    tol: float,
    start: Array | None = None,
) -> Fit:
    """From the guess, unless `start` is given. `tol` is that to which the objective is solved."""
    if start is None:
        start = np.array([parameter.guess for parameter in parameters])
    with np.errstate(over="ignore"):  # a wild trial step is found out by its result
        if optimizer.lr is not None:
            # A published learning rate refers to the plain parameters, or to their logarithms.
            search = Search(objective, parameters, np.ones(len(parameters)), start)
            descend = adam if optimizer.name == "adam" else gradient_descent
            return search.finish(descend(search, optimizer.steps, optimizer.lr), optimizer.steps)
        sizes = np.array([parameter.size for parameter in parameters])
        search = Search(objective, parameters, sizes, start)
        method = least_squares if optimizer.needs_jacobian else lbfgs
        return search.finish(method(search, optimizer.steps, tol), optimizer.steps)
