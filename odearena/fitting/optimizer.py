"""Choosing an optimiser and running it, and the two that take a fixed number of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from odearena.errors import SolverError
from odearena.fitting.search import Differentiable, Ending, Fit, Search
from odearena.fitting.second_order import lbfgs, least_squares
from odearena.model.arrays import Array
from odearena.model.problem import Parameter

DEFAULT_STEPS = {"lbfgs": 500, "least-squares": 200, "gd": 1000, "adam": 1000}
DEFAULT_RATES = {"gd": 0.01, "adam": 0.01}
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_MOST_HALVINGS = 20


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


def gradient_descent(search: Search, steps: int, lr: float) -> Ending:
    return _descend(search, steps, lambda gradient, _: lr * gradient)


def adam(search: Search, steps: int, lr: float) -> Ending:
    mean, square = np.zeros((2, len(search.start)))

    def update(gradient: Array, step: int) -> Array:
        mean[:] = _BETA1 * mean + (1 - _BETA1) * gradient
        square[:] = _BETA2 * square + (1 - _BETA2) * gradient**2
        spread = np.sqrt(square / (1 - _BETA2**step))
        return np.asarray(lr * mean / (1 - _BETA1**step) / (spread + _EPSILON))

    return _descend(search, steps, update)


def _descend(search: Search, steps: int, update: Callable[[Array, int], Array]) -> Ending:
    x = search.start
    loss, gradient = search.loss_and_gradient(x)
    search.record(x, loss)
    for step in range(1, steps + 1):
        move = update(gradient, step)
        for halvings in range(_MOST_HALVINGS + 1):  # from where the solver fails, it steps back
            trial = np.clip(x - move / 2**halvings, search.lower, search.upper)
            try:
                loss, gradient = search.loss_and_gradient(trial)
                break
            except SolverError as error:
                if halvings == _MOST_HALVINGS:
                    raise SolverError(
                        f"step {step} failed, so --lr may be too high: {error}"
                    ) from None
        search.record(x := trial, loss)
    return Ending.OUT_OF_STEPS
