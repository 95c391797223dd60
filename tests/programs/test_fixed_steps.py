"""The fixed step that meets a tolerance, and the backends that take it."""

import math

import numpy as np
import pytest
from support import DECAY_DATA, objective, one_state

from odearena import Settings, SolverError, UnsupportedError, longest_step


def step_for(problem, tol, max_steps=10_000, **method):
    settings = Settings(rtol=tol, atol=tol, max_steps=max_steps)
    return longest_step(problem.model, problem.experiments[0], settings, **method)


def error_of_decay(factor, count):
    """Gives the largest error at t = 1 and 2 of y' = −y from 2, for a step's growth factor."""
    return max(abs(2 * factor(-1 / count) ** (count * t) - 2 * math.exp(-t)) for t in (1, 2))


def of_order(order):
    return lambda z: sum(z**k / math.factorial(k) for k in range(order + 1))


@pytest.mark.parametrize("tol", [1e-4, 1e-6, 1e-9])
def test_the_step_meets_the_tolerance_and_twice_the_step_does_not(make_problem, tol):
    count = math.ceil(1 / step_for(make_problem(one_state(), DECAY_DATA), tol))
    allowed = tol + 2 * tol
    assert error_of_decay(of_order(4), count) <= allowed < error_of_decay(of_order(4), count // 2)


def test_another_method_gets_its_own_step(make_problem):
    midpoint = {"tableau": [[0.5], [0, 1]], "order": 2}
    count = math.ceil(1 / step_for(make_problem(one_state(), DECAY_DATA), 1e-5, **midpoint))
    assert error_of_decay(of_order(2), count) <= 3e-5 < error_of_decay(of_order(2), count // 2)


def test_a_state_at_rest_does_not_get_one_long_step(make_problem):
    problem = make_problem(one_state("20*(2*k - y)"), DECAY_DATA)
    _, (slope,) = objective(problem, "casadi-rk4").loss_and_gradient(problem.guess)
    misfits = 2 - np.array([1.2130613194, 0.7357588823])
    assert slope == pytest.approx(2 / 3 * misfits @ (2 - 2 * np.exp([-20, -40])), rel=1e-5)


@pytest.mark.parametrize("rate", ["-1e7*k*y", "k*y^2", "sqrt(1 - k*y)"])
def test_no_step_is_given_where_none_will_do(make_problem, rate):
    with pytest.raises(SolverError, match="limit of 100 steps"):
        step_for(make_problem(one_state(rate), DECAY_DATA), 1e-6, max_steps=100)


def test_casadis_jit_is_right_and_leaves_no_file(make_problem, tmp_path, monkeypatch):
    problem = make_problem(one_state(), "t,y\n0,2\n1,0\n")
    scratch = tmp_path / "a folder; with $odd signs"
    scratch.mkdir()
    monkeypatch.chdir(scratch)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    try:
        solver = objective(problem, "casadi-rk4-jit")
    except UnsupportedError as refusal:
        pytest.skip(str(refusal))
    assert solver.loss_and_gradient(problem.guess)[1] == pytest.approx([-4 * math.exp(-2)])
    assert list(scratch.iterdir()) == []


def test_casadis_jit_names_a_missing_compiler(make_problem, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UnsupportedError, match="needs the C compiler"):
        objective(make_problem(one_state(), DECAY_DATA), "casadi-rk4-jit")
