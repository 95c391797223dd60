"""The models and their data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

Calls = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def pendulum(xp: Any, y: Any, p: Any, u: Any) -> list[Any]:
    (theta, omega), (b, c) = y, p
    return [omega, -b * omega - c * xp.sin(theta)]


def pinn_pendulum(xp: Any, y: Any, p: Any, u: Any) -> list[Any]:
    (theta, omega), (g, length, c) = y, p
    return [omega, -c * omega - g / length * xp.sin(theta)]


def pvtol(xp: Any, y: Any, p: Any, u: Any) -> list[Any]:
    (_, _, theta, x_dot, z_dot, theta_dot), (m, inertia), (thrust, moment) = y, p, u
    ax, az = -thrust * xp.sin(theta) / m, thrust * xp.cos(theta) / m - 9.80665
    return [x_dot, z_dot, theta_dot, ax, az, moment / inertia]


def layers(p: Any) -> tuple[Any, ...]:
    """The neural ODE's W1, b1, W2 and b2."""
    n = (len(p) - 2) // 5
    return p[: 2 * n].reshape(n, 2), p[2 * n : 3 * n], p[3 * n : 5 * n].reshape(2, n), p[5 * n :]


def network(xp: Any, y: Any, weights: Any) -> Any:
    w1, b1, w2, b2 = weights
    return w2 @ xp.tanh(w1 @ y + b1) + b2


@dataclass(frozen=True)
class Case:
    rate: Callable[..., list[Any]] | None  # None for the network
    guess: Any
    y0: Any
    ts: Any  # from the start
    data: Any  # of the first states, at the last times
    inputs: Any = None  # one row for each interval
    step: float = math.inf  # the longest of a method with fixed steps

    @property
    def steps_per_interval(self) -> int:
        return math.ceil(float(np.diff(self.ts).max()) / self.step)

    def observed(self, ys: Any) -> Any:
        return ys[-len(self.data) :, : self.data.shape[1]]


Builder = Callable[[Case, float], Calls]  # from a case and a tolerance


def symbolic(case: Case) -> tuple[Any, Any, Any, list[Any]]:
    """SymPy's symbols for y, p and u, and the rate in them."""
    import sympy

    counts = len(case.y0), len(case.guess), 0 if case.inputs is None else case.inputs.shape[1]
    y, p, u = (sympy.symbols(f"{name}:{n}") for name, n in zip("ypw", counts, strict=True))
    if case.rate:
        return y, p, u, case.rate(sympy, y, p, u)
    xp = SimpleNamespace(tanh=np.vectorize(sympy.tanh))
    return y, p, u, list(network(xp, np.array(y), layers(np.array(p))))


def loss_and_gradient(case: Case, ys: Any, slopes: Any) -> tuple[float, Any]:
    """From the states, (T, N), and their sensitivities, (T, N, P)."""
    residuals = (case.observed(ys) - case.data).ravel()
    gradient = residuals @ case.observed(slopes).reshape(len(residuals), -1)
    return residuals @ residuals / len(residuals), gradient * (2 / len(residuals))


def load(name: str, guess: Any) -> Case:
    file = Path(__file__).parents[2] / "problems" / f"{name}.csv"
    table = np.loadtxt(file, delimiter=",", skiprows=1)
    ts, data = table[:, 0].copy(), table[:, 1:].copy()
    if name == "pendulum":
        return Case(pendulum, guess, np.array([math.pi - 0.1, 0]), ts, data)
    if name == "pinn-pendulum":
        return Case(pinn_pendulum, guess, np.array([math.pi / 6, 0]), np.append(0, ts), data)
    if name == "neural-ode":
        return Case(None, guess, np.array([2.0, 0.0]), ts, data)
    return Case(pvtol, guess, np.zeros(6), ts, data[:, 2:], inputs=data[:-1, :2])
