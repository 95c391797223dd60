"""The check of a network's gradient: differences of its loss in NumPy, with no autodiff."""

import numpy as np

from odearena.model.arrays import Array
from odearena.pinn.network import Network
from odearena.reference.at_guess import Target

_DIRECTIONS = 32
_STEP = 2e-4


class GradientCheck:
    """Along each of the model's parameters, and random directions through the other weights."""

    def __init__(self, network: Network, weights: Array) -> None:
        loss = network.loss("numpy", np.asarray)
        reading_weights = network.problem.experiments[0].weights
        own = len(network.problem.parameters)
        random = np.random.default_rng(0).normal(size=(_DIRECTIONS, len(weights)))
        random[:, :own] = 0
        # At this length, a vector's projections have on average the vector's own norm.
        self._directions = np.vstack([np.eye(own, len(weights)), random / np.sqrt(_DIRECTIONS)])

        def central(step: float) -> Array:
            steps = step / np.linalg.norm(self._directions, axis=1)
            rises = [
                loss(weights + h * d, reading_weights) - loss(weights - h * d, reading_weights)
                for h, d in zip(steps, self._directions, strict=True)
            ]
            return np.asarray(rises / (2 * steps))

        near, middle, far = (central(k * _STEP) for k in (1, 2, 4))
        value = float(loss(weights, reading_weights))
        self.loss = Target.within(value, 0.0)
        # Richardson's extrapolation, twice: the second tells the error of the first.
        fine, coarse = (4 * near - middle) / 3, (4 * middle - far) / 3
        self.gradient = Target.within(fine, float(np.linalg.norm(fine - coarse)))

    def project(self, gradient: Array) -> Array:
        return np.asarray(self._directions @ gradient)
