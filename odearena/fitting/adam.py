"""One step of Adam, in NumPy."""

import numpy as np

from odearena.model.arrays import Array

# The defaults of both Optax and torch.
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def adam_move(moments: Array, gradient: Array, step: int) -> Array:
    """For a learning rate of 1. It updates the running means of the gradient and of its square."""
    mean, square = moments
    mean[:] = BETA1 * mean + (1 - BETA1) * gradient
    square[:] = BETA2 * square + (1 - BETA2) * gradient**2
    return np.asarray(mean / (1 - BETA1**step) / (np.sqrt(square / (1 - BETA2**step)) + EPSILON))
