"""The sine and the cosine for Numba's kernels. Exported programs hold this code.

The C library's take a third of a small model's solve, and a compiler cannot inline them.
"""

import math

import numpy as np

# π/2 in three parts. The first two have 33 bits, so a count of 20 bits multiplies them exactly.
_QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LARGEST_ANGLE = 1e6
# Taylor's coefficients after the first. Up to π/4, the next terms are below 5e-17.
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(1, 8))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(1, 9))


def sin_and_cos(angle: float) -> tuple[float, float]:
    """Gives both to within two units in the last place."""
    if not abs(angle) < _LARGEST_ANGLE:
        return math.sin(angle), math.cos(angle)
    quarters = 0.0
    x = angle
    if abs(angle) > math.pi / 4:  # a smaller angle need not wait for these five operations
        quarters = np.rint(angle * (2 / math.pi))
        x = angle - quarters * _QUARTER_TURN[0] - quarters * _QUARTER_TURN[1]
        x -= quarters * _QUARTER_TURN[2]

    # In Estrin's scheme, unlike Horner's, few products have to wait for each other.
    x2 = x * x
    x4 = x2 * x2
    x8 = x4 * x4
    low = _SINE[0] + x2 * _SINE[1] + x4 * (_SINE[2] + x2 * _SINE[3])
    high = _SINE[4] + x2 * _SINE[5] + x4 * _SINE[6]
    sine = x + x * x2 * (low + x8 * high)
    low = _COSINE[0] + x2 * _COSINE[1] + x4 * (_COSINE[2] + x2 * _COSINE[3])
    high = _COSINE[4] + x2 * _COSINE[5] + x4 * (_COSINE[6] + x2 * _COSINE[7])
    cosine = 1 + x2 * (low + x8 * high)

    quadrant = int(quarters) & 3
    if quadrant == 0:
        return sine, cosine
    if quadrant == 1:
        return cosine, -sine
    if quadrant == 2:
        return -sine, -cosine
    return -cosine, sine
