"""The parts of a network that hold weights: its layers, and the model's parameters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array
from odearena.model.model import Parameter


@dataclass(frozen=True)
class Perceptron:
    sizes: tuple[int, ...]  # inputs, hidden layers, outputs
    start: int  # in the flat vector

    @property
    def stop(self) -> int:
        return self.start + sum((m + 1) * n for m, n in pairwise(self.sizes))

    def xavier(self, rng: np.random.Generator) -> Array:
        """Normal matrices of variance 2 / (inputs + outputs), each followed by zero biases."""
        layers = [
            np.append(rng.normal(0, np.sqrt(2 / (m + n)), m * n), np.zeros(n))
            for m, n in pairwise(self.sizes)
        ]
        return np.concatenate(layers)

    def __call__(self, xp: Any, weights: Any, jet: Sequence[Any]) -> list[Any]:
        """From the input and up to two of its time derivatives to the output and its own.

        They are carried forwards by the chain rule, so no framework needs nested autodiff.
        """
        z = list(jet)
        for depth, (matrix, bias) in enumerate(self._layers(weights)):
            if depth:
                z = _tanh(xp, z)
            z = [z[0] @ matrix + bias, *(derivative @ matrix for derivative in z[1:])]
        return z

    def _layers(self, weights: Any) -> Iterator[tuple[Any, Any]]:
        at = self.start
        for m, n in pairwise(self.sizes):
            yield weights[at : at + m * n].reshape(m, n), weights[at + m * n : at + (m + 1) * n]
            at += (m + 1) * n


def _tanh(xp: Any, z: list[Any]) -> list[Any]:
    a = [xp.tanh(z[0])]
    if len(z) > 1:
        slope = 1 - a[0] * a[0]
        a.append(slope * z[1])
    if len(z) > 2:
        a.append(slope * z[2] - 2 * a[0] * a[1] * z[1])
    return a


class Transform:
    """guess × exp(raw) for a parameter that is kept positive, and else guess + size × raw.

    Either way a step means the same in any units. With `softplus` it is log(1 + exp(raw)).
    """

    def __init__(self, parameters: Sequence[Parameter], *, softplus: bool) -> None:
        self._softplus = softplus
        self._guess = np.array([each.guess for each in parameters])
        self._log = np.array([each.log or 0 <= each.lower < each.guess for each in parameters])
        # From the guess alone, since a checkpoint's raw values must keep their meaning.
        self._sizes = np.array([abs(each.guess) or 1.0 for each in parameters])
        if softplus and (self._guess <= 0).any():
            name = parameters[int(np.argmin(self._guess))].name
            raise UnsupportedError(f"softplus needs a guess above 0 for {name}; use --no-softplus")
        self.start = self._raw(self._guess)
        self.lower = self._raw(np.array([each.lower for each in parameters]))
        self.upper = self._raw(np.array([each.upper for each in parameters]))

    def function(
        self, xp: Any, place: Callable[[Array], Any], part: slice = slice(None)
    ) -> Callable[[Any], Any]:
        if self._softplus:
            return lambda raw: xp.logaddexp(raw, xp.zeros_like(raw))
        constants = (self._guess, self._log.astype(float), self._sizes * ~self._log)
        guess, log, size = (place(array[part]) for array in constants)
        return lambda raw: guess * xp.exp(log * raw) + size * raw

    def _raw(self, p: Array) -> Array:
        positive = np.maximum(p, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._softplus:
                return np.asarray(positive + np.log(-np.expm1(-positive)))
            raw: Array = np.where(
                self._log, np.log(positive / self._guess), (p - self._guess) / self._sizes
            )
        return raw
