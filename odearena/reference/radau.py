"""Radau IIA collocation with ten stages: of order 19, and L-stable (Hairer and Wanner, IV.5).

On a step of length h, the solution is y + Z(θ) for a polynomial Z that is 0 at θ = 0. Its values
at the nodes are the stages, and solve SLOPES @ Z / h = f. No node is at the start, so the rate need
not exist there.
"""

import numpy as np
from numpy.polynomial import legendre
from scipy.special import roots_jacobi

from odearena.model.arrays import Array

STAGES = 10
MIDDLE = STAGES // 2
NODES = np.append((roots_jacobi(STAGES - 1, 1, 0)[0] + 1) / 2, 1.0)

# SLOPES is the differentiation matrix of the polynomial through θ = 0 and the nodes. With the
# barycentric weights w, its entries off the diagonal are (w_j / w_i) / (θ_i − θ_j), and each of its
# rows sums to 0. The row and the column of θ = 0 are dropped, since Z is 0 there.
_POINTS = np.append(0.0, NODES)
_GAPS = _POINTS[:, None] - _POINTS + np.eye(STAGES + 1)
_BARYCENTRIC = 1 / _GAPS.prod(axis=1)
_OFF_DIAGONAL = _BARYCENTRIC / _BARYCENTRIC[:, None] / _GAPS - np.eye(STAGES + 1)
SLOPES = (_OFF_DIAGONAL - np.diag(_OFF_DIAGONAL.sum(axis=1)))[1:, 1:]

# SLOPES is the real part of FROM_EIGENBASIS @ diag(EIGENVALUES) @ TO_EIGENBASIS. One eigenvalue
# stands for each conjugate pair, which is the reason for the factor 2.
_values, _vectors = np.linalg.eig(SLOPES)
EIGENVALUES = _values[_values.imag > 0]
FROM_EIGENBASIS = 2 * _vectors[:, _values.imag > 0]
TO_EIGENBASIS = np.linalg.inv(_vectors)[_values.imag > 0]

# The last Legendre coefficient, and a share of the one before, in case symmetry cancels the last.
_TO_LEGENDRE = np.linalg.inv(legendre.legvander(2 * _POINTS - 1, STAGES))
TAIL = _TO_LEGENDRE[-2:, 1:] * [[0.03], [1]]


def basis(theta: Array) -> Array:
    """Returns the weights of the stages at θ, so that Z(θ) = basis(θ) @ stages."""
    gaps = theta[..., None] - _POINTS
    terms = _BARYCENTRIC / np.where(gaps == 0, 1e-200, gaps)
    return np.asarray(terms[..., 1:] / terms.sum(axis=-1, keepdims=True))


def tail(stages: Array) -> Array:
    """Returns what the polynomial's highest degree adds, which bounds the error on the step."""
    return np.asarray(np.abs(TAIL @ stages).max(axis=-2))
