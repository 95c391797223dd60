import numpy as np

from odearena import xp


def problem(n=10_000_000):
    return {
        "parameters": {"k": {"guess": np.ones(int(n))}},
        "states": {"y": {"initial": 2, "rate": lambda y, k: -xp.mean(k) * y}},
        "data": {"file": "../misreads/decay.csv", "time": "t"},
        "observe": {"y": "y"},
    }
