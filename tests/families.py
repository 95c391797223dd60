"""Random windows, pulses and switches, of any width and scale, with their closed forms.

Something that moves, x, passes a feature of shape s((x − c) / w). The feature adds to a state, or
to its rate of decay, in proportion to dx/dt, so the solution needs only the shape's integral.
"""

from dataclasses import dataclass

import mpmath as mp
import numpy as np
from support import gradient_error

import odearena


def _within(function):
    return lambda z: function(max(min(z, 1), -1))


_BOX = _within(lambda z: z)
# The shape, in terms of x, c, w and z = (x − c) / w, and its integral over z.
SHAPES = {
    "window by abs": ("where(abs(x - c) < w, 1, 0)", _BOX),
    "window by a chain": ("where(c - w < x <= c + w, 1, 0)", _BOX),
    "window by a product": ("where((x - c + w)*(c + w - x) > 0, 1, 0)", _BOX),
    "window by a square": ("where(z^2 < 1, 1, 0)", _BOX),
    "window by two factors": ("where(x > c - w, 1, 0)*where(x < c + w, 1, 0)", _BOX),
    "window by signs": ("(sign(z + 1) - sign(z - 1))/2", _BOX),
    "window by a Gaussian": ("where(exp(-z^2) > exp(-1), 1, 0)", _BOX),
    "triangle": ("max(0, 1 - abs(z))", _within(lambda z: z - z * abs(z) / 2)),
    "parabola": ("max(0, (1 - z)*(1 + z))", _within(lambda z: z - z**3 / 3)),
    "Gaussian": ("exp(-z^2)", lambda z: mp.sqrt(mp.pi) / 2 * mp.erf(z)),
    "Gaussian by a power": (
        "10^(-z*z)",
        lambda z: mp.erf(z * mp.sqrt(mp.log(10))) / mp.sqrt(4 * mp.log(10) / mp.pi),
    ),
    "Lorentzian": ("1/(1 + z^2)", mp.atan),
    "sech": ("1/cosh(z)^2", mp.tanh),
    "tanh window": ("tanh(z + 1) - tanh(z - 1)", lambda z: mp.log(mp.cosh(z + 1) / mp.cosh(z - 1))),
    "logistic product": ("1/(1 + exp(-z))/(1 + exp(z))", lambda z: 1 / (1 + mp.exp(-z))),
    "Laplace": ("exp(-abs(z))", lambda z: mp.sign(z) * (1 - mp.exp(-abs(z)))),
    "switch": ("where(x > c, w/X, 0)", None),
    "smooth switch": ("(1 + tanh(z))*w/X/2", None),
}
# x in terms of the time, its start X and its pace v; and dx/dt.
MOVERS = {
    "time": ("t*X/T", "X/T", lambda t, v: t),
    "ramp": ("ramp", "X/T", lambda t, v: t),
    "state": ("state", "v*X/T", lambda t, v: v * t),
    "growing state": ("state", "v*(state + X)/T/2", lambda t, v: mp.expm1(v * t / 2)),
}


@dataclass
class Case:
    about: str
    problem: odearena.Problem
    loss: float
    gradient: np.ndarray

    def error(self, found):
        """Of the reference at the guess: the larger of its loss's and its gradient's."""
        gradient = gradient_error(self.problem, found.gradient.value, self.gradient)
        return max(abs(found.loss.value / self.loss - 1), gradient)

    def is_within_stated_error(self, found):
        pairs = [(found.loss, self.loss), (found.gradient, self.gradient)]
        return all(target.error(right) <= target.own_error for target, right in pairs)


def draw(seed):
    """Seeds in a row go through the shapes."""
    rng = np.random.default_rng(seed)
    shape = list(SHAPES)[seed % len(SHAPES)]
    mover, decays = rng.choice(list(MOVERS)), rng.random() < 0.5
    T, X, Y = 10 ** rng.uniform(-12, 12, 3)
    width = 10 ** rng.uniform(-6, -1)
    values = {
        "a": rng.uniform(0.2, 1) * (1 if decays else Y),
        "k": rng.uniform(0.5, 2) / T,
        "c": rng.uniform(0.15, 0.45) * X,
        "w": width * X,
        "v": rng.uniform(0.9, 1.3),
    }
    fitted = ["a", "k", *(name for name in "cwv" if rng.random() < 0.4)]
    times = np.array([0, *np.sort(rng.uniform(0, 1, 6)), 1]) * T
    readings = Y * rng.uniform(0, 1, len(times))

    text, integral = SHAPES[shape]
    x, pace, position = MOVERS[mover]
    feature = f"a*({text})*{pace}/w"
    states = {"y": {"initial": Y, "rate": f"-(k + {feature})*y" if decays else f"{feature} - k*Y"}}
    if "state" in mover:
        states["state"] = {"initial": 0, "rate": pace}
    definition = {
        "parameters": {"T": T, "X": X, "Y": Y}
        | {name: {"guess": value} if name in fitted else value for name, value in values.items()},
        "inputs": {"ramp": {"column": "ramp", "hold": "linear"}} if mover == "ramp" else {},
        "define": {"x": x, "z": "(x - c)/w"},
        "states": states,
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    problem = odearena.load(definition, {"t": times, "y": readings, "ramp": times / T * X})

    def loss(a, k, c, w, v):
        def area(t):
            z = (X * position(mp.mpf(t) / T, v) - c) / w
            if shape == "switch":
                return max(z, 0) * w / X
            return integral(z) if integral else (z + mp.log(mp.cosh(z))) * w / X / 2

        gains = [(a * (area(t) - area(0)), k * t) for t in times]
        ys = [Y * mp.exp(-gain - lost) if decays else Y + gain - Y * lost for gain, lost in gains]
        return sum((y - reading) ** 2 for y, reading in zip(ys, readings, strict=True)) / len(ys)

    with mp.workdps(60):
        exact = {name: mp.mpf(value) for name, value in values.items()}

        def slope(name):
            step = exact[name] * mp.mpf(10) ** -25
            up, down = (loss(**exact | {name: exact[name] + h}) for h in (step, -step))
            return float((up - down) / (2 * step))

        gradient = np.array([slope(each.name) for each in problem.parameters])
        about = f"{seed}: {shape} in the {mover}, of width {width:.0e}, fitting {', '.join(fitted)}"
        return Case(about, problem, float(loss(**exact)), gradient)
