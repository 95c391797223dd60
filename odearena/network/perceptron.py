"""A tanh network inside a flat vector of weights, for NumPy, JAX and PyTorch alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from odearena.model.arrays import Array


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
