"""A problem that uses every array operation. Its rate is plain NumPy too, when given arrays."""

import numpy as np

from odearena import xp

A = np.array([[0.3, -0.2, 0.5], [0.1, 0.4, -0.6]])
FAR = np.array([-9.0, 9, -8])  # each entry of v stays on its side, so differences are accurate


def rate_of_v(t, v, M, s, W, w, k):
    coupling = xp.sin(v[:, None] - v[None, :]).sum(axis=1) / 3
    gated = xp.where(v > FAR, xp.sqrt(v - FAR), 0.3) / 3 + xp.maximum(v + FAR / 3, w) ** 2 / 9
    mixed = xp.tanh(W @ v) @ A + (W.T @ M @ W).mean(axis=0) * (w @ v) + W[1, ::-1] * s
    joined = xp.concatenate([v[[2, 2]], xp.stack([k * xp.cos(t)])]) - xp.roll(v, 1)
    return 0.3 * (coupling + gated + mixed + joined) - k * v + 1.0 * (t < np.array([0.5, 1.5, 9]))


def rate_of_M(v, M, W, s):
    return (s * xp.stack([v[:2], M.T[0]], axis=1) - M @ M + W[0, 1]) / 4 + xp.reshape(M, (4,))[1]


def rate_of_s(v, M, s):
    return -s + xp.sum(M * M) / 9 - abs(v[0] + 2)


def problem():
    return {
        "parameters": {
            "k": {"guess": 0.8},
            "W": {"guess": A[::-1] + 0.2},
            "w": {"guess": [0.5, -0.3, 0.9], "min": -1},
        },
        "define": {"twice": "2*w"},
        "states": {
            "v": {"shape": 3, "initial": lambda twice: twice / 3 + 0.1, "rate": rate_of_v},
            "M": {"initial": np.eye(2) / 2, "rate": rate_of_M},
            "s": {"initial": "k", "rate": rate_of_s},
        },
        "data": {"file": "array_model.csv", "time": "t"},
        "observe": {"a": lambda v, w: v @ w, "b": lambda M, s: M[1, 0] * s},
    }
