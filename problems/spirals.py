"""A neural ODE on many experiments. `spirals:n=16:width=32` sets their number and its size."""

from typing import Any

import numpy as np
import pandas as pd

from odearena import xp


def rate(y: Any, W1: Any, b1: Any, W2: Any, b2: Any, W3: Any, b3: Any) -> Any:
    return W3 @ xp.tanh(W2 @ xp.tanh(W1 @ y + b1) + b2) + b3


def problem(n: int = 256, width: int = 64) -> dict[str, Any]:
    for name, size, most in (("n", n, 100_000), ("width", width, 1000)):
        if not (isinstance(size, int) and 1 <= size <= most):
            raise ValueError(f"{name} should be a whole number from 1 to {most}, not {size}")
    times, draw = np.linspace(0, 2, 11), np.random.default_rng(0)
    starts = draw.uniform(-1, 1, n) + 1j * draw.uniform(-1, 1, n)
    z = np.outer(starts, np.exp((-0.1 + 2j) * times)).ravel()
    table = {"id": np.repeat(np.arange(n), 11), "t": np.tile(times, n), "x": z.real, "v": z.imag}
    parameters: dict[str, Any] = {}
    draw = np.random.default_rng(1)
    for layer, shape in enumerate([(width, 2), (width, width), (2, width)], 1):
        spread = shape[1] ** -0.5
        parameters[f"W{layer}"] = {"guess": draw.normal(0, spread, shape)}
        parameters[f"b{layer}"] = {"guess": draw.uniform(-1, 1, shape[0]) * spread}
    return {
        "description": "A neural ODE with two hidden layers, fitted to spirals from many starts.",
        "score": [],  # many sets of weights give the same rate
        "parameters": parameters | {"x0": {"column": "x"}, "v0": {"column": "v"}},
        "states": {"y": {"shape": 2, "initial": lambda x0, v0: xp.stack([x0, v0]), "rate": rate}},
        "data": {"file": pd.DataFrame(table), "time": "t", "group": "id"},
        "observe": {"x": "y[0]", "v": "y[1]"},
    }
