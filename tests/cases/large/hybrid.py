"""Predators and prey on n runs. Growth and decay are physics; a network learns how the two meet."""

import numpy as np
import pandas as pd
from scipy.integrate import odeint

from odearena import xp


def problem(n=64, width=16):
    def truth(y, t):
        return [1.3 * y[0] - 0.9 * y[0] * y[1], 0.8 * y[0] * y[1] - 1.8 * y[1]]

    t, starts = np.linspace(0, 2, 11), np.random.default_rng(0).uniform(0.5, 2.5, (n, 2))
    prey, predators = np.concatenate([odeint(truth, y0, t, rtol=1e-10) for y0 in starts]).T
    table = {
        "id": np.repeat(np.arange(n), len(t)),
        "t": np.tile(t, n),
        "prey": prey,
        "predators": predators,
    }
    rng = np.random.default_rng(1)

    def rate(y, a, d, W1, b1, W2, b2):
        return xp.stack([a * y[0], -d * y[1]]) + W2 @ xp.tanh(W1 @ y + b1) + b2

    return {
        "score": [],
        "parameters": {
            "a": {"guess": 1.0, "truth": 1.3},
            "d": {"guess": 1.5, "truth": 1.8},
            "W1": {"guess": rng.normal(0, 0.7, (width, 2))},
            "b1": {"guess": np.zeros(width)},
            "W2": {"guess": rng.normal(0, 0.1, (2, width))},
            "b2": {"guess": np.zeros(2)},
            "x0": {"column": "prey"},
            "v0": {"column": "predators"},
        },
        "states": {"y": {"initial": lambda x0, v0: xp.stack([x0, v0]), "shape": [2], "rate": rate}},
        "data": {"file": pd.DataFrame(table), "time": "t", "group": "id"},
        "observe": {"prey": "y[0]", "predators": "y[1]"},
    }
