"""One step of Adam, in NumPy."""

import numpy as np

from odearena.model.arrays import Array

# The defaults of both Optax and torch.
BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-8


def adam_move(moments: Array, gradient: Array, step: int) -> Array:
    """Returns what Adam subtracts from the parameters at this step, for a learning rate of 1.

    `moments` has the running means of the gradient and of its square, and is updated in place.
    Steps count from 1.
    """
    mean, square = moments
    mean[:] = BETA1 * mean + (1 - BETA1) * gradient
    square[:] = BETA2 * square + (1 - BETA2) * gradient**2
    # Both means began at zero, and these corrections take that bias out.
    unbiased_mean = mean / (1 - BETA1**step)
    unbiased_square = square / (1 - BETA2**step)
    return np.asarray(unbiased_mean / (np.sqrt(unbiased_square) + EPSILON))
