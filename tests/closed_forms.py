"""Small problems with exact solutions, each with a feature that trips solvers up."""

from dataclasses import dataclass

import numpy as np
from support import one_state, table


@dataclass
class ClosedForm:
    toml: str
    data: str
    residuals: object  # of the parameters, analytic in them

    def loss_and_gradient(self, p):
        """By a complex step, which is exact to rounding."""
        losses = [np.mean(self.residuals(*(p + 1e-30j * e)) ** 2) for e in np.eye(len(p))]
        return losses[0].real, np.imag(losses) / 1e-30


def _everything():
    """Both kinds of input, a fitted start, sigma, gaps, replicates and unsorted times."""
    toml = """
        t0 = 0
        [parameters]
        k = { guess = 0.7, scale = "log" }
        x0 = { guess = 1.5 }
        gain = { guess = 2, min = 2 }
        [inputs]
        a = { column = "a", hold = "step" }
        b = { column = "b", hold = "linear" }
        [states]
        x = { initial = "x0*a", rate = "a - k*x" }
        y = { initial = 0, rate = "gain*b" }
        clock = { initial = 0, rate = 1 }
        [data]
        file = "data.csv"
        time = "t"
        [observe]
        x = { model = "x + b", sigma = 0.5 }
        y = "log(y*clock)"
    """
    data = "t,a,b,x,y\n3,,1,1,2\n0,2,0,2.5,\n1,,2,,0.5\n1.5,-1,,,\n2,,,2,1\n2,,,3,\n0.5,,,2,\n"

    def residuals(k, x0, gain):
        def early(t):
            return 2 / k + (2 * x0 - 2 / k) * np.exp(-k * t)

        def late(t):
            return -1 / k + (early(1.5) + 1 / k) * np.exp(-k * (t - 1.5))

        x = [early(0) - 2.5, early(0.5) + 1 - 2, late(2) + 1.5 - 2, late(2) + 1.5 - 3, late(3)]
        y = np.log(gain * np.array([1 * 1, 2.75 * 2, 4 * 3])) - [0.5, 1, 2]
        return np.concatenate([np.array(x) / 0.5, y])

    return ClosedForm(toml, data, residuals)


def _uneven_steps():
    """Segments of many different lengths."""
    t = np.arange(22.0) / 10
    u = np.repeat([1.0, -2, 3, 0, 1, -1, 2], [1, 2, 3, 4, 5, 6, 1])
    toml = one_state("k*u", initial=0, extra='[inputs]\nu = { column = "u", hold = "step" }')
    area = np.append(0, np.cumsum(u[:-1]) / 10)
    return ClosedForm(toml, table(t=t, u=u, y=np.sin(t)), lambda k: k * area - np.sin(t))


T = np.array([0.0, 1, 2, 4])
ONES = table(t=T, y=np.ones(4))

FOR_BACKENDS = {
    "everything": _everything(),
    "uneven steps": _uneven_steps(),
    "pulse on the clock": ClosedForm(
        one_state("where(3 < t < 3.001, 500*k, 0)", initial=0),
        ONES,
        lambda k: 0.5 * k * (T > 3) - 1,
    ),
    "nanomoles": ClosedForm(
        one_state(initial=1e-9), table(t=T, y=[1e-9] * 4), lambda k: 1e-9 * (np.exp(-k * T) - 1)
    ),
    "growth from a seed": ClosedForm(
        one_state("6*k*y*(1 - y)", initial=1e-9, observe='"log(y)"'),
        ONES,
        lambda k: -np.log(1 + (1e9 - 1) * np.exp(-6 * k * T)) - 1,
    ),
    "rate of time alone": ClosedForm(
        one_state("cos(t)", initial='"k"'), ONES, lambda k: k + np.sin(T) - 1
    ),
}

FOR_REFERENCE = FOR_BACKENDS | {
    "narrow smooth pulse": ClosedForm(
        one_state("k*exp(-((t - 3)/0.003)^2)/0.003", initial=0),
        ONES,
        lambda k: k * np.sqrt(np.pi) * (T > 3) - 1,
    ),
    # Up at rate k to y = 1.5, and at rate 3 from there.
    "switch on the state": ClosedForm(
        one_state("where(y < 1.5, k, 3)", initial=0),
        ONES,
        lambda k: np.where(T < 1.5, k * T, 1.5 + 3 * (T - 1.5 / k)) - 1,
    ),
    "fitted switching time": ClosedForm(
        one_state("where(t < k, 1, -y)", initial=0, k="{ guess = 1.5 }"),
        ONES,
        lambda k: np.where(T < 1.5, T, k * np.exp(k - T)) - 1,
    ),
    "fitted switching time on an input's switch": ClosedForm(
        one_state(
            "where(t < k, 0, 1)",
            initial=0,
            k="{ guess = 1.5 }",
            extra='[inputs]\nu = { column = "u", hold = "step" }',
        ),
        "t,u,y\n0,0,1\n1,,1\n1.5,1,\n2,,1\n4,,1\n",
        lambda k: np.where(T < 1.5, 0, T - k) - 1,
    ),
    "delay guessed to be zero": ClosedForm(
        one_state("where(t < k, 0, 1)", initial=0, k="{ guess = 0, min = 0 }"),
        ONES,
        lambda k: np.where(T > 0, T - k, 0) - 1,
    ),
    "ramp in Unix time": ClosedForm(
        one_state("u - k*y", initial=0, extra='[inputs]\nu = { column = "u", hold = "linear" }'),
        table(t=1.7e9 + T, u=T, y=np.ones(4)),
        lambda k: T / k + np.expm1(-k * T) / k**2 - 1,
    ),
    "switch late in a long record": ClosedForm(
        one_state("where(t > k, 100, 0)", initial=0, k="{ guess = 1991.5 }"),
        table(t=1990 + T, y=np.ones(4)),
        lambda k: np.where(T < 1.5, 0, 100 * (1990 + T - k)) - 1,
    ),
    "kink late in a long record": ClosedForm(
        one_state("max(t - k, 0)", initial=0, k="{ guess = 1991.5 }"),
        table(t=1990 + T, y=np.ones(4)),
        lambda k: np.where(T < 1.5, 0, (1990 + T - k) ** 2 / 2) - 1,
    ),
    "band on a ramped input": ClosedForm(
        one_state(
            "where(3 < u < 3.01, 50*k, 0)",
            initial=0,
            extra='[inputs]\nu = { column = "u", hold = "linear" }',
        ),
        table(t=T, u=T, y=np.ones(4)),
        lambda k: 0.5 * k * (T > 3) - 1,
    ),
    "infinite slope at the start": ClosedForm(
        one_state("1 + 0*k", initial=0, observe='"sqrt(k*y)"'), ONES, lambda k: np.sqrt(k * T) - 1
    ),
    "stiff, and not declared so": ClosedForm(
        one_state("-1e6*(y - k*t)", initial=0),
        ONES,
        lambda k: k * (T + 1e-6 * np.expm1(-1e6 * T)) - 1,
    ),
}
