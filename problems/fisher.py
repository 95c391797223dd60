"""Fisher's equation, u' = D uₓₓ + r u (1 − u), on a grid. `fisher:n=100` sets its points."""

from typing import Any

import numpy as np
import pandas as pd

from odearena import xp


def problem(n: int = 1000) -> dict[str, Any]:
    if not (isinstance(n, int) and 4 <= n <= 10_000):
        raise ValueError(f"n should be a whole number from 4 to 10000, not {n}")
    start, times = np.sin(np.pi * np.arange(1, n + 1) / (n + 1)), np.linspace(0, 1, 11)
    sensors = {"left": n // 4, "middle": n // 2, "right": 3 * n // 4}
    readings = {name: start[at] * np.exp(-0.9 * times) for name, at in sensors.items()}

    def rate(u: Any, D: Any, r: Any) -> Any:
        held = xp.concatenate([np.zeros(1), u, np.zeros(1)])  # at 0 on both ends
        return D * (n + 1) ** 2 * (held[2:] - 2 * u + held[:-2]) + r * u * (1 - u)

    return {
        "description": "Diffusion and growth along a line: a PDE with a sparse Jacobian.",
        "stiff": True,
        "parameters": {"D": {"guess": 0.2, "min": 0}, "r": {"guess": 0.5}},
        "states": {"u": {"initial": start, "rate": rate}},
        "data": {"file": pd.DataFrame({"t": times} | readings), "time": "t"},
        "observe": {name: f"u[{at}]" for name, at in sensors.items()},
    }
