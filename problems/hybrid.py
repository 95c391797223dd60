"""Physics and a network together. `hybrid:n=16:width=32` sets the experiments and its size."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.integrate import odeint

from odearena import xp


def rate(y: Any, a: Any, d: Any, W1: Any, b1: Any, W2: Any, b2: Any) -> Any:
    return xp.stack([a * y[0], -d * y[1]]) + W2 @ xp.tanh(W1 @ y + b1) + b2


def true_rate(y: Any, _: float) -> list[float]:
    prey, predators = y
    return [1.3 * prey - 0.9 * prey * predators, 0.8 * prey * predators - 1.8 * predators]


def problem(n: int = 64, width: int = 16) -> dict[str, Any]:
    for name, size, most in (("n", n, 100_000), ("width", width, 20_000)):
        if not (isinstance(size, int) and 1 <= size <= most):
            raise ValueError(f"{name} should be a whole number from 1 to {most}, not {size}")
    times, starts = np.linspace(0, 2, 11), np.random.default_rng(0).uniform(0.5, 2.5, (n, 2))
    y = np.concatenate([odeint(true_rate, start, times, rtol=1e-10) for start in starts])
    table = {"id": np.repeat(np.arange(n), 11), "t": np.tile(times, n)}
    draw = np.random.default_rng(1)
    return {
        "description": "Predators and prey from many starts. A network learns how they interact.",
        "score": [],  # the network can stand in for a part of a and d
        "parameters": {
            "a": {"guess": 1.0, "truth": 1.3},
            "d": {"guess": 1.5, "truth": 1.8},
            "W1": {"guess": draw.normal(0, 0.7, (width, 2))},
            "b1": {"guess": np.zeros(width)},
            "W2": {"guess": draw.normal(0, 0.1, (2, width))},
            "b2": {"guess": np.zeros(2)},
            "x0": {"column": "prey"},
            "v0": {"column": "predators"},
        },
        "states": {"y": {"shape": 2, "initial": lambda x0, v0: xp.stack([x0, v0]), "rate": rate}},
        "data": {
            "file": pd.DataFrame(table | {"prey": y[:, 0], "predators": y[:, 1]}),
            "time": "t",
            "group": "id",
        },
        "observe": {"prey": "y[0]", "predators": "y[1]"},
    }
