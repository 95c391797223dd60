"""A neural ODE. `neural-ode:width=200` sets its size: it has 5 × width + 2 parameters."""

from typing import Any

import numpy as np

from odearena import xp


def rate(y: Any, W1: Any, b1: Any, W2: Any, b2: Any) -> Any:
    return W2 @ xp.tanh(W1 @ y + b1) + b2


def problem(width: int = 20) -> dict[str, Any]:
    if not (isinstance(width, int) and 1 <= width <= 20_000):
        raise ValueError(f"width should be a whole number from 1 to 20000, not {width}")
    rng = np.random.default_rng(0)
    # Each unit pushes across its own direction, and a little against it. So the rate is a damped
    # swirl of the same speed at every width, and a wider network takes no more steps.
    angles = np.pi * (np.arange(width) + rng.uniform(size=width)) / width
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    swirl = np.array([[-0.3, -2.0], [2.0, -0.3]])
    guesses = {
        "W1": directions,
        "b1": rng.normal(0, 0.2, width),
        "W2": 2 * swirl @ directions.T / width,
        "b2": np.array([0.1, -0.1]),
    }
    return {
        "description": "A neural ODE with one hidden layer, fitted to a single spiral.",
        "score": [],  # many sets of weights give the same rate
        "parameters": {name: {"guess": guess} for name, guess in guesses.items()},
        "states": {"y": {"initial": [2.0, 0.0], "rate": rate}},
        "data": {"file": "neural-ode.csv", "time": "t"},
        "observe": {"y1": lambda y: y[0], "y2": lambda y: y[1]},
    }
