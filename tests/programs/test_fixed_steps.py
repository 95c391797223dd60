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


def decays(rates, rate="-k*c*y", lag=""):
    """Gives a problem with an experiment for each of the rates, which is read at 0, 1 and 2."""
    toml = one_state(rate, extra=f'c = {{ column = "c" }}\n{lag}')
    rows = [f"{number},{c},{t},0" for number, c in enumerate(rates) for t in range(3)]
    return toml.replace('time = "t"', 'time = "t"\ngroup = "id"'), "\n".join(["id,c,t,y", *rows])


@pytest.mark.parametrize("backend", ["casadi-rk4", "torchdiffeq-rk4"])
@pytest.mark.parametrize("count", [3, 20])
def test_the_fastest_experiment_sets_the_step(make_problem, backend, count):
    rates = np.full(count, 0.1)
    rates[1] = 8
    problem = make_problem(*decays(rates))
    outputs = objective(problem, backend, tol=1e-6).outputs(problem.guess).reshape(count, 3)
    assert outputs == pytest.approx(2 * np.exp(-np.outer(rates, range(3))), abs=4e-6)


def test_experiments_that_are_solved_apart_have_their_own_steps(make_problem):
    rate = "where(t < lag, 0, -k*c*y)"
    problem = make_problem(*decays([0.1, 8], rate, "lag = { guess = 0.5 }"))
    outputs = objective(problem, "torchdiffeq-rk4", tol=1e-6).outputs(problem.guess).reshape(2, 3)
    assert outputs == pytest.approx(2 * np.exp(-np.outer([0.1, 8], [0, 0.5, 1.5])), abs=4e-6)


def test_an_experiments_own_guess_counts(make_problem):
    toml = one_state(k="{ guess = 0.1, each = true }").replace('file = "data.csv"', "")
    toml += '\n[experiments.a]\nfile = "data.csv"\n'
    toml += '[experiments.b]\nfile = "data.csv"\nk = { guess = 8.0 }\n'
    problem = make_problem(toml, DECAY_DATA)
    outputs = objective(problem, "casadi-rk4", tol=1e-6).outputs(problem.guess).reshape(2, 3)
    assert outputs == pytest.approx(2 * np.exp(-np.outer([0.1, 8], range(3))), abs=4e-6)


@pytest.mark.parametrize("gap", [4, 6, 24])
def test_a_period_that_divides_the_gap_is_not_stepped_over(make_problem, gap):
    problem = make_problem(one_state("k*(1 + cos(2*pi*t))"), f"t,y\n0,2\n{gap},0\n")
    outputs = objective(problem, "casadi-rk4", tol=1e-6).outputs(problem.guess)
    assert outputs[-1, 0] == pytest.approx(2 + gap, rel=1e-5)
