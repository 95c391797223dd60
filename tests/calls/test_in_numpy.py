"""Calls of SciPy, which are measured as solves."""

import math

import numpy as np
import pytest
from captured_here import error_of, script_of, taken_from
from scipy import integrate


def swing(y, t, rate):
    return [y[1], -(rate**2) * y[0]]


class Swing:
    def rate(self, t, y, stiffness):
        rates = np.zeros(2)
        rates[0] = y[1] * (math.cos(t) ** 2 + math.sin(t) ** 2)
        rates[1] = -stiffness["k"] * y[0]
        return rates


@pytest.mark.parametrize(
    "program",
    [
        lambda: integrate.odeint(swing, [1, 0], np.linspace(0, 3, 7), args=(2.0,)),
        lambda: integrate.odeint(swing, [1, 0], [0, -1, -1, -3], args=(2.0,), full_output=True),
        lambda: integrate.solve_ivp(Swing().rate, [0, 3], [1, 0], args=({"k": 4},), rtol=1e-6),
        lambda: integrate.solve_ivp(
            lambda t, y, rate: swing(y, t, rate),
            (0, 3),
            np.array([1.0, 0]),
            "DOP853",
            t_eval=[1, 2],
            vectorized=True,
            args=[2.0],
            atol=[1e-8, 1e-7],
            rtol=1e-6,
        ),
    ],
    ids=["odeint", "backwards", "its own steps", "vectorized"],
)
def test_the_reference_and_each_kind_of_row(program):
    script, _ = script_of(program)
    (times,) = script.call.times
    wanted = np.column_stack([np.cos(2 * times), -2 * np.sin(2 * times)])
    assert script.right.states.value[:, 0] == pytest.approx(wanted, abs=1e-9)
    assert error_of(script) == script.solution_error
    assert error_of(script, tol=script.tolerances[0] / 100) < script.solution_error / 10
    for backend in ("scipy-fd", "scipy-lsoda-fd", "torchdiffeq-backprop"):
        assert 0 < error_of(script, backend) < 1e-4, backend


def test_a_pulse_that_the_script_steps_over_is_in_the_reference():
    def program():
        pulse = lambda t, y: np.exp(-(((t - 70) / 1e-3) ** 2)) / 1e-3 + 0 * y  # noqa: E731
        return integrate.solve_ivp(pulse, (0, 100), [1.0], t_eval=[100])

    script, own = script_of(program)
    assert own.y.item() == pytest.approx(1)
    assert script.right.states.value.item() == pytest.approx(1 + np.sqrt(np.pi))


@pytest.mark.slow
def test_a_chaotic_solve_has_no_reference():
    def lorenz(t, y):
        return [10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]

    script, _ = script_of(lambda: integrate.solve_ivp(lorenz, (0, 60), [1, 1, 1]))
    assert script.right is None
    assert "chaotic" in script.failure


@pytest.mark.parametrize(
    ("start", "options", "cause"),
    [
        ([1.0], {"events": lambda t, y: y[0] - 2}, "it has events"),
        ([1j], {}, "its state is complex"),
        ([2.0], {}, "solve_ivp gave up"),
    ],
)
def test_a_call_that_cannot_be_measured_says_why(start, options, cause):
    refusal, _ = taken_from(
        lambda: integrate.solve_ivp(lambda t, y: y**2, (0, 0.9), start, **options)
    )
    assert refusal.cause.startswith(cause)
