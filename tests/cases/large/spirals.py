"""A neural ODE with two hidden layers, on n spirals that differ only in where they start."""

import numpy as np
import pandas as pd

from odearena import xp


def problem(n=256, width=64):
    t, rng = np.linspace(0, 2, 11), np.random.default_rng(0)
    z = (rng.uniform(-1, 1, n) + 1j * rng.uniform(-1, 1, n))[:, None] * np.exp((-0.1 + 2j) * t)
    table = {
        "id": np.repeat(np.arange(n), len(t)),
        "t": np.tile(t, n),
        "x": z.real.ravel(),
        "v": z.imag.ravel(),
    }
    weights, rng = {}, np.random.default_rng(1)
    for k, (rows, columns) in enumerate([(width, 2), (width, width), (2, width)], 1):
        weights[f"W{k}"] = {"guess": rng.normal(0, columns**-0.5, (rows, columns))}
        weights[f"b{k}"] = {"guess": rng.uniform(-1, 1, rows) * columns**-0.5}

    def rate(y, W1, b1, W2, b2, W3, b3):
        return W3 @ xp.tanh(W2 @ xp.tanh(W1 @ y + b1) + b2) + b3

    return {
        "score": [],
        "parameters": {**weights, "x0": {"column": "x"}, "v0": {"column": "v"}},
        "states": {"y": {"initial": lambda x0, v0: xp.stack([x0, v0]), "shape": [2], "rate": rate}},
        "data": {"file": pd.DataFrame(table), "time": "t", "group": "id"},
        "observe": {"x": "y[0]", "v": "y[1]"},
    }
