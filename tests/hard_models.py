"""Closed forms that are hard for the reference: brief features, singularities and odd scales."""

import numpy as np
from closed_forms import ClosedForm
from scipy.special import erf
from support import table

T = np.array([0.0, 0.7, 1.9, 3.3, 4.4, 6.0])
ROOT_PI = np.sqrt(np.pi)
# x / (1 − exp(−x)) − x / (exp(x) − 1) = x
HUXLEY = "(x - 0.3)/(1 - exp(0.3 - x)) - 10*(0.1*x - 0.03)/(exp(x - 0.3) - 1)"


def model(solution, observe="y", *, times=T, size=1.0, guess=None, **states):
    """Each state is (initial, rate). `solution` gives the output, from the parameters."""
    guess, readings = guess or {"k": 0.4}, size * np.linspace(0.3, 0.8, len(times))
    lines = [
        "[parameters]",
        *(f"{name} = {{ guess = {value} }}" for name, value in guess.items()),
        "[states]",
        *(f'{name} = {{ initial = "{y}", rate = "{rate}" }}' for name, (y, rate) in states.items()),
        f'[observe]\ny = "{observe}"\n[data]\nfile = "data.csv"\ntime = "t"',
    ]
    data = table(t=times, y=readings)
    return ClosedForm("\n".join(lines), data, lambda *p: solution(*p) - readings)


def after(t):
    """t where its real part is positive, and else 0."""
    return np.where(np.real(t) > 0, t, 0)


def power(base, exponent):
    """0 for a base of 0 or less."""
    return np.where(np.real(base) > 0, np.where(np.real(base) > 0, base, 1) ** exponent, 0)


def weibull(shape, lag):
    """A hazard whose rate, or whose sensitivity's rate, is infinite where it begins."""
    return model(
        lambda k, b: np.exp(-power(k * after(T - lag), b)),
        guess={"k": 0.4, "b": shape},
        y=(1, f"where(t > {lag}, -b*k*(k*(t - {lag}))^(b - 1)*y, 0)"),
    )


def fitted_weibull(shape, lag, rate="where(t > lag, -b*k*(k*(t - lag))^(b - 1)*y, 0)", origin=0.0):
    """The same with the lag fitted. By that, the rate's own derivative is not integrable."""
    return model(
        lambda k, b, lag: np.exp(-power(k * after(origin + T - lag), b)),
        times=origin + T,
        guess={"k": 0.4, "b": shape, "lag": origin + lag},
        y=(1, rate),
    )


def crossing(rate):
    """A rate that equals x − 0.3, where x = cos(10 k t) passes 0.3 again and again."""
    return model(
        lambda k: np.sin(10 * k * T) / (10 * k) - 0.3 * T, x=(1, "-10*k*sin(10*k*t)"), y=(0, rate)
    )


FEATURES = {
    "Gumbel pulse, whose tail overflows": model(
        lambda k: k * (T > 2.5), y=(0, "1e3*k*exp((t - 2.5)*1e3 - exp((t - 2.5)*1e3))")
    ),
    "window in time by a product": model(
        lambda k: 2 * k * (T > 2.5), y=(0, "where((t - 2.49999)*(2.50001 - t) > 0, 1e5*k, 0)")
    ),
    "window in a decaying state": model(
        lambda k: np.log(0.5001 / 0.4999) * 1e3 / k * (T > 1.8),
        x=(1, "-k*x"),
        y=(0, "where(abs(x - 0.5) < 1e-4, 1e3, 0)"),
    ),
    "window that an oscillation passes again and again": model(
        lambda k: k * 2e3 * np.arcsin(1e-4) * np.floor(5 * T / np.pi + 0.5),
        x=(1, "5*v"),
        v=(0, "-5*x"),
        y=(0, "where(x^2 < 1e-8, 5e3*k, 0)"),
    ),
    "tip of a state that turns back": model(
        lambda k: k * 2 * (T > 2.5),
        x=(-6.25, "5 - 2*t"),
        y=(0, "where(x > -1e-4, 100*k, 0)"),
    ),
    "Gaussian in a state": model(
        lambda k, c: k * ROOT_PI * (T > 2.5) + 0 * c,
        guess={"k": 0.4, "c": 2.5},
        x=(0, "1"),
        y=(0, "1e3*k*exp(-((x - c)*1e3)^2)"),
    ),
    "Gaussian with a reading on its flank": model(
        lambda k, c: (
            k * ROOT_PI / 2 * (1 + np.where(T == 1.9, erf((1.9 - c) * 1e3), np.sign(T - 2)))
        ),
        guess={"k": 0.4, "c": 1.9005},
        y=(0, "1e3*k*exp(-((t - c)*1e3)^2)"),
    ),
    "spot in two states": model(
        lambda k: k * np.sqrt(np.pi / 2) * (T > 2.5),
        a=(0, "1"),
        b=(5, "-1"),
        y=(0, "1e4*k*exp(-((a - 2.5)^2 + (b - 2.5)^2)*1e8)"),
    ),
    "train of smooth pulses": model(
        lambda k: k * ROOT_PI * (1 + 1 / 4e6) * np.floor(3 * T / np.pi + 0.5),
        y=(0, "3e3*k*exp(-1e6*cos(3*t)^2)"),
    ),
    "steep power": model(
        lambda k: k * (T > 2.5) * 2 * np.pi / 200 / np.sin(np.pi / 200),
        y=(0, "1e3*k/(1 + ((t - 2.5)*1e3)^200)"),
    ),
    "pulse in Unix time": model(
        lambda k: k * ROOT_PI * (T > 2.5),
        times=1.7e9 + T,
        y=(0, "1e3*k*exp(-((t - 1700000002.5)*1e3)^2)"),
    ),
    "two equal lags": model(
        lambda a, b: after(T - a) + 2 * after(T - b),
        guess={"a": 1.5, "b": 1.5},
        y=(0, "where(t > a, 1, 0) + where(t > b, 2, 0)"),
    ),
    "switch within a switch": model(
        lambda k: after(T - 1 - 1 / k),
        x=(0, "where(t > 1, k, 0)"),
        y=(0, "where(where(t > 1, x, -1) > 1, 1, 0)"),
    ),
    "angle that wraps": model(
        lambda k: np.where(T < 4, k * T**2, k * T**2 - 4 * np.pi * (T - np.pi / k)) / 2,
        guess={"k": 0.8},
        y=(0, "atan2(sin(k*t), cos(k*t))"),
    ),
}

SINGULAR = {
    **{
        f"Weibull of shape {b}, lag {lag}": weibull(b, lag) for b in (0.5, 1, 1.5) for lag in (0, 1)
    },
    "tank that runs dry": model(lambda k: after(1 - k * T / 2) ** 2, y=(1, "-k*sqrt(y)")),
    "two tanks that level out": model(
        lambda k: (1 + after(1 - k * T) ** 2) / 2,
        y=(1, "-k*sign(y - b)*sqrt(abs(y - b))"),
        b=(0, "k*sign(y - b)*sqrt(abs(y - b))"),
    ),
    "fitted power of a state that starts at zero": model(
        lambda k, n: power(k * T, n + 1) / k / (n + 1),
        guess={"k": 0.4, "n": 0.5},
        x=(0, "k"),
        y=(0, "x^n"),
    ),
    "Hodgkin and Huxley's 0/0": crossing(HUXLEY),
    "0/0 whose two zeros differ by rounding": crossing(
        "(10*x - 3)/(10 - 10*exp(0.3 - x)) - (0.1*x - 0.03)/(0.1*exp(x - 0.3) - 0.1)"
    ),
    "0/0 with a guard": crossing(f"where(abs(x - 0.3) < 1e-7, x - 0.3, {HUXLEY})"),
    "0/0 of polynomials": crossing("(x^2 - 0.09)/(x - 0.3) - 0.6"),
    "saturation that is all but 0/0": model(lambda k: after(1 - k * T), y=(1, "-k*y/(1e-13 + y)")),
    "decay that is guarded at zero": model(
        lambda k: k - np.exp(-500 * k * T), "k - y", y=(1, "where(y > 0, -500*k*y, 0)")
    ),
}

WEIBULL = "b*k*(k*(t - lag))^(b - 1)"
LAGS = {
    **{f"shape {b} after a fitted lag": fitted_weibull(b, 1.0) for b in (0.15, 0.5, 0.8, 1, 2.5)},
    "shape 0.2 after a fixed lag": weibull(0.2, lag=1),
    "singular before a fixed end": model(
        lambda k, b: k * (2.5**b - power(2.5 - T, b)) / b,
        guess={"k": 0.4, "b": 0.3},
        y=(0, "where(t < 2.5, k*(2.5 - t)^(b - 1), 0)"),
    ),
    "fitted lag at the start": fitted_weibull(0.5, 0.0),
    "fitted lag at a reading": fitted_weibull(0.5, 0.7),
    "fitted lag before the start": model(
        lambda k, b, lag: np.exp((-k * lag) ** b - (k * (T - lag)) ** b),
        guess={"k": 0.4, "b": 0.5, "lag": -0.1},
        y=(1, f"-{WEIBULL}*y"),
    ),
    "fitted lag after the end": model(
        lambda k, b, lag: np.exp(-k * T) + 0 * b * lag,
        guess={"k": 0.4, "b": 0.5, "lag": 7},
        y=(1, f"-k*y - where(t > lag, {WEIBULL}, 0)"),
    ),
    "fitted lag in Unix time": fitted_weibull(0.5, 1.0, origin=1.7e9),
    "fitted lag that is written in two ways": fitted_weibull(
        0.5, 1.1, "where(3*lag - 3*t >= 0, 0, -b*k*(k*t - k*lag)^(b - 1)*y)"
    ),
    "fitted lag within max": fitted_weibull(1.3, 1.0, "-b*k^b*max(t - lag, 0)^(b - 1)*y"),
    "square root after a fitted lag, beside a running rate": model(
        lambda k, lag: k * T + 2 * power(T - lag, 0.5),
        guess={"k": 0.4, "lag": 2.2},
        y=(0, "k + where(t > lag, 1/sqrt(t - lag), 0)"),
    ),
    "singular on both sides of a fitted time": model(
        lambda b, c: (c**b + power(T - c, b) - power(c - T, b)) / b,
        guess={"b": 0.6, "c": 2.5},
        y=(0, "abs(t - c)^(b - 1)"),
    ),
    "log before a fitted end": model(
        lambda k, c: (
            k * (c * np.log(c) - c - np.where(T < 2, (c - T) * np.log(c - T + 0j) - c + T, 0))
        ),
        guess={"k": 0.4, "c": 2.5},
        y=(0, "where(t < c, k*log(c - t), 0)"),
    ),
    "two fitted lags between the same readings": model(
        lambda a, c: power(T - a, 0.5) + power(T - c, 0.3),
        guess={"a": 1.0, "c": 1.4},
        y=(0, "where(t > a, 0.5*(t - a)^(-0.5), 0) + where(t > c, 0.3*(t - c)^(-0.7), 0)"),
    ),
    "a jump whose guess is that of a singular lag": model(
        lambda a, c: power(T - a, 0.5) + 2 * after(T - c),
        guess={"a": 1.0, "c": 1.0},
        y=(0, "where(t > a, 0.5*(t - a)^(-0.5), 0) + where(t > c, 2, 0)"),
    ),
    "release that ends at a fitted time": model(
        lambda a, d: power(np.where(T > 1.5, d, T - a), 0.5),
        guess={"a": 1.0, "d": 0.5},
        y=(0, "where(a < t < a + d, 0.5*(t - a)^(-0.5), 0)"),
    ),
}

SCALES = {
    "log of a long decay": model(lambda k: -50 * k * T, "log(y)", y=(1, "-50*k*y")),
    "dip to 1e-20 and back": model(
        lambda k: np.exp(-12.5 * k * T * (6 - T)), y=(1, "25*k*(t - 3)*y")
    ),
    "tiny beside large": model(
        lambda k: np.cos(10 * k * T),
        "1e12*y",
        big=(1e9, "-big/100"),
        y=(1e-12, "10*k*v"),
        v=(0, "-10*k*y"),
    ),
    "small change of a large offset": model(
        lambda k: 1 - np.exp(-k * T), "y - 1e5", y=(1e5, "k*(1e5 + 1 - y)")
    ),
    "state at rest while its sensitivity moves": model(
        lambda k: 1 + (k - 1) * np.sin(20 * T), guess={"k": 1}, y=(1, "20*(k - 1)*cos(20*t)")
    ),
    "stiff over twelve decades of time": model(
        lambda k: 1 / (1 + k * np.append(0, np.logspace(-2, 10, 5))),
        times=np.append(0, np.logspace(-2, 10, 5)),
        x=(1, "-k*x^2"),
        y=(1, "1e6*(x - y) - k*x^2"),
    ),
}

HARD = FEATURES | SINGULAR | LAGS | SCALES
