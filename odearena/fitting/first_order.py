"""Gradient descent and Adam: a fixed number of steps, each projected back into the bounds."""

from collections.abc import Callable

import numpy as np

from odearena.errors import SolverError
from odearena.fitting.search import Ending, Search
from odearena.model.arrays import Array

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_MOST_HALVINGS = 20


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
