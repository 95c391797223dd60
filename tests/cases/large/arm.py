"""A two-link arm with friction and limited torques, and a log of 12,001 rows."""

from odearena import xp


def limited(torque):
    return xp.minimum(xp.maximum(torque, -8), 8)


def acceleration(q, w, u1, u2, m2, b1, b2, fc):
    c, s = xp.cos(q[1]), xp.sin(q[1])
    m11, m12, m22 = 0.25 + m2 * (0.41 + 0.4 * c), m2 * (0.16 + 0.2 * c), m2 * 0.16
    h = m2 * 0.2 * s
    g1 = 9.81 * (0.5 + 0.5 * m2) * xp.sin(q[0])
    g2 = 9.81 * 0.4 * m2 * xp.sin(q[0] + q[1])
    r1 = limited(u1) + h * (2 * w[0] * w[1] + w[1] ** 2) - g1 - g2
    r1 = r1 - b1 * w[0] - fc * xp.tanh(w[0] / 0.05)
    r2 = limited(u2) - h * w[0] ** 2 - g2 - b2 * w[1] - fc * xp.tanh(w[1] / 0.05)
    return xp.stack([m22 * r1 - m12 * r2, m11 * r2 - m12 * r1]) / (m11 * m22 - m12**2)


def problem(until=120):
    return {
        "parameters": {
            "m2": {"guess": 1.0, "min": 0.1},
            "b1": {"guess": 0.7, "min": 0},
            "b2": {"guess": 0.3, "min": 0},
            "fc": {"guess": 0.2, "min": 0},
        },
        "inputs": {"u1": {"column": "u1", "hold": "step"}, "u2": {"column": "u2", "hold": "step"}},
        "states": {
            "q": {"initial": [0.0, 0.0], "rate": lambda w: w},
            "w": {"initial": [0.0, 0.0], "rate": acceleration},
        },
        "data": {"file": "arm.csv", "time": "t", "window": [0, until]},
        "observe": {"q1": "q[0]", "q2": "q[1]"},
    }
