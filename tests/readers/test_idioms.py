"""Whole problems whose rates are written in NumPy, `math`, plain Python, JAX and torch."""

import math

import numpy as np
import pytest
from scipy.interpolate import interp1d
from support import CASES, gradient_error, objective

import odearena
from odearena.reference.at_guess import solve_at_guess

IDIOMS = range(22)


def idiom(number):
    return odearena.load(f"{CASES / 'idioms.py'}:n={number}")


@pytest.mark.parametrize("number", IDIOMS)
def test_an_idiom_gives_what_scipy_gets_from_the_function_itself(number):
    assert solve_at_guess(idiom(number), identify=False).loss.value < 1e-16


@pytest.mark.slow
@pytest.mark.parametrize("number", IDIOMS)
def test_an_idiom_has_the_references_gradient_in_jax_torch_and_scipy(number):
    problem = idiom(number)
    point = problem.guess * [1.1, 0.9]  # since the gradient vanishes at the guess
    reference = solve_at_guess(problem, point, identify=False)
    for backend in ("diffrax-tsit5", "torchdiffeq-backprop", "scipy-lsoda-fd"):
        loss, gradient = objective(problem, backend, tol=1e-9).loss_and_gradient(point)
        assert loss == pytest.approx(reference.loss.value, rel=1e-5), backend
        assert gradient_error(problem, gradient, reference.gradient.value) < 1e-3, backend


def one_reading(rate, end, start=0.0, guess=1.0):
    """The loss is y(end)², so the gradient gives the slope of y(end) by k."""
    definition = {
        "parameters": {"k": {"guess": guess}},
        "states": {"y": {"initial": start, "rate": rate}},
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    return odearena.load(definition, {"t": [0, end], "y": [math.nan, 0]})


KNOTS = np.linspace(0, 3, 101)
TABLE = 1 + np.sin(40 * KNOTS)
HELD = interp1d(KNOTS, TABLE, "previous", fill_value="extrapolate")


def through_remainders(k):
    """y(2) for dy/dt = k (y % 0.7) + 1 from 0. Within each period it is an exponential."""
    period = math.log(1 + 0.7 * k) / k
    return 0.7 * (2 // period) + math.expm1(k * (2 % period)) / k


# Each has the rate, the end and the start, and then y(end) and its slope at k = 1.
CLOSED_FORMS = {
    "floor of the time": (lambda t, k: k * math.floor(t), 3.5, 0, 4.5, 4.5),
    "fitted period": (lambda t, k: np.floor(t / k), 3.5, 0, 4.5, -6),
    "many periods": (lambda t, k: (k * t) % 1, 40.25, 0, 20.03125, 40.25 / 4 - 20.03125),
    "floor of the state": (lambda y, k: k * np.floor(y), 1.6, 1, 3.3, 4.8),
    "falling from a jump": (lambda y, k: -k * (np.floor(y) + 1), 0.5, 3, 5 / 3, -1),
    "resting on a jump": (lambda y, t, k: k * np.floor(3 + 0 * y + (y - y)), 2, 0, 6, 6),
    "remainder of the state": (
        lambda y, k: k * (y % 0.7) + 1,
        2,
        0,
        through_remainders(1),
        (through_remainders(1 + 1e-5) - through_remainders(1 - 1e-5)) / 2e-5,
    ),
    "long table": (
        lambda t, k: np.interp(t - k + 1, KNOTS, TABLE),
        3,
        0,
        np.trapezoid(TABLE, KNOTS),
        TABLE[0] - TABLE[-1],
    ),
    "long table of steps": (lambda t, k: k * HELD(t), 3, 0, *[TABLE[:-1].sum() * 0.03] * 2),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_the_reference_finds_the_jumps_of_a_floor_and_the_knots_of_a_table(name):
    rate, end, start, value, slope = CLOSED_FORMS[name]
    reference = solve_at_guess(one_reading(rate, end, start), identify=False)
    assert reference.loss.value == pytest.approx(value**2, rel=1e-9)
    assert reference.gradient.value == pytest.approx([2 * value * slope], rel=1e-8)


def test_a_table_of_steps_on_the_clock_is_one_input_that_solvers_are_told_of():
    held = interp1d(KNOTS[:30], TABLE[:30], "previous")
    (experiment,) = one_reading(lambda t, k: k * held(t), 0.86).experiments
    assert experiment.levels.shape == (29, 1)


@pytest.mark.parametrize("backend", ["casadi-cvodes", "scipy-lsoda-fd", "heyoka-taylor"])
def test_a_remainder_of_the_time_is_solved_by_libraries_without_a_floor_too(backend):
    problem = one_reading(lambda t, k: k * (t % 0.5), 1.75)
    loss, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    value = 3 * 0.125 + 0.25**2 / 2
    assert [loss, *gradient] == pytest.approx([value**2, 2 * value**2], rel=1e-5)


@pytest.mark.parametrize("backend", ["heyoka-taylor", "diffsol-bdf"])
def test_a_floor_of_the_state_is_unsupported_in_heyoka_and_diffsol(backend):
    problem = one_reading(lambda y, k: k * np.floor(y), 0.5, 1.2)
    with pytest.raises(odearena.UnsupportedError, match="rounds a value"):
        objective(problem, backend).loss_and_gradient(problem.guess)
