"""What the reference does when a solve stalls, an entry is huge, or less accuracy will do."""

import numpy as np
import pytest
from petab_files import petab
from support import DECAY_DATA, command, one_state, table

from odearena.base.errors import NoReferenceError
from odearena.catalog.problems import load_problem
from odearena.measures.gradient_scores import score_entries
from odearena.model import derivative
from odearena.reference import second_solve
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.time_limit import limited_to

T = np.arange(3.0)
Y = 2 * np.exp(-T)
RESIDUALS = Y - 2 * np.exp(-T / 2)


def with_sigma(rate="-k*y", sigma=1e5, extra=""):
    observe = '{ model = "y", sigma = "s" }'
    return one_state(rate, observe=observe, extra=f"s = {{ guess = {sigma} }}\n{extra}")


@pytest.mark.parametrize("sigma", [1e5, 1e-5])
def test_the_entry_of_a_sigma_hides_no_error_of_the_others(make_problem, sigma):
    # With the small sigma, the readings are so far off that its entry is the larger by far.
    readings = 2 * np.exp(-T / 2) + (1e6 if sigma < 1 else 0)
    problem = make_problem(with_sigma(sigma=sigma), table(t=T, y=readings))
    misfits = Y - readings
    by_k = -np.sum(misfits * T * Y) / sigma**2
    by_sigma = len(T) / sigma - np.sum(misfits**2) / sigma**3
    assert abs(by_sigma * sigma) > 1e6 * abs(by_k)
    right = solve_at_guess(problem)
    assert right.gradient.value == pytest.approx([by_k, by_sigma], rel=1e-9, abs=0)
    assert right.gradient.own_error < 1e-9
    for wrong in ([1.5 * by_k, by_sigma], [by_k, 1.5 * by_sigma]):
        score = score_entries(problem, right, right.loss.value, np.array(wrong), 1e-6)
        assert score.errors["gradient_error"] > 0.01
        assert score.complaint


def test_nor_does_that_of_a_lag_in_unix_time(make_problem):
    toml = one_state("where(t > lag, -k*y, 0)", extra="lag = { guess = 1700000000.5 }")
    problem = make_problem(toml, table(t=1.7e9 + T, y=0 * T))
    elapsed = np.maximum(T - 0.5, 0)
    squares = 4 * np.exp(-2 * elapsed)
    gradient = np.array([np.mean(-2 * elapsed * squares), np.mean(2 * squares * (T > 0))])
    right = solve_at_guess(problem).gradient
    assert right.error(gradient) < right.own_error < 1e-8
    assert right.error(gradient * [1.5, 1]) > 1e-4
    # Written in hours, the time loses its last digits in both solves, and the stated error says so.
    in_hours = make_problem(
        toml.replace("t > lag", "t/3600 > lag/3600") + "unix_time = false",
        table(t=1.7e9 + T, y=0 * T),
    )
    right = solve_at_guess(in_hours).gradient
    assert 1e-8 < right.error(gradient) < right.own_error < 1e-4


@pytest.mark.parametrize("others", [0, 20], ids=["sensitivities", "adjoint"])
def test_a_huge_entry_hides_no_wrong_rule_from_the_second_solve(make_problem, monkeypatch, others):
    right = derivative.slopes

    def wrong(graph, node):
        factor = graph.constant(1.001 if graph.nodes[node].op == "tanh" else 1)
        return [graph.apply("multiply", factor, each) for each in right(graph, node)]

    extra = "\n".join(f"c{k} = {{ guess = 1 }}" for k in range(others))
    toml = with_sigma("-tanh(1.01*k)*y", 1e-3, extra)
    monkeypatch.setattr(derivative, "slopes", wrong)
    with pytest.raises(NoReferenceError, match="derivatives of two independent solves differ"):
        solve_at_guess(make_problem(toml, table(t=T, y=1e7 + T)), identify=False)


def test_an_ordinary_gradient_keeps_the_sizes_of_its_guesses_as_units():
    for name in ("pendulum", "pvtol", "robertson"):
        problem = load_problem(name)
        assert (solve_at_guess(problem).gradient.units == problem.sizes).all()


def stalling(monkeypatch):
    """Has LSODA call the rate at one time for ever, as it does when rounding stops its steps."""

    def odeint(rate, z, t, **_):
        while True:
            rate(t[-1] / 2, z)

    monkeypatch.setattr(second_solve, "odeint", odeint)


STIFF = one_state("-1e6*(y - exp(-k*t)) - k*exp(-k*t)", initial=1)


def test_a_method_that_stands_still_says_so_and_gives_way(make_problem, monkeypatch):
    stalling(monkeypatch)
    news = []
    with limited_to(600, news.append):
        found = solve_at_guess(make_problem(STIFF, table(t=T, y=0 * T)))
    assert found.method.endswith("confirmed by BDF with a complex step")
    assert "in the second solve, LSODA makes no progress at t = 1, so it tries other ways" in news
    assert found.gradient.value == pytest.approx([np.mean(-2 * T * np.exp(-2 * T))], rel=1e-9)


def test_if_all_stand_still_that_is_the_cause_and_not_the_time(make_problem, monkeypatch):
    stalling(monkeypatch)
    monkeypatch.setattr(
        second_solve, "solve_ivp", lambda f, t, z, **_: second_solve.odeint(f, z, t)
    )
    for name in ("_PATIENCE", "_PATIENCE_WITH_LAST"):
        monkeypatch.setattr(second_solve, name, 1000)
    with pytest.raises(NoReferenceError, match="since BDF makes no progress at t = "):
        solve_at_guess(make_problem(STIFF, DECAY_DATA))


@pytest.mark.parametrize(
    "pulse",
    ["on*sin(1e4*t)*k", "k*on/2*(sin(1e4*t) + sin(1e4*t))", "where(on > 0, k*sin(1e4*t), 0)"],
)
def test_a_fast_term_costs_no_steps_while_an_input_has_it_switched_off(make_problem, pulse):
    toml = one_state(f"1e4*{pulse}", initial=0) + '[inputs]\non = { column = "on", hold = "step" }'
    t = np.array([0, 1, 1.001, 100])
    found = solve_at_guess(make_problem(toml, table(t=t, y=0 * t, on=[0, 1, 0, 0])))
    gain = np.cos(1e4) - np.cos(1e4 * 1.001)
    assert found.gradient.value == pytest.approx([gain**2], rel=1e-8)
    assert found.survey.steps < 100


def test_a_fitted_factor_of_zero_does_not_switch_a_pulse_off(make_problem):
    toml = one_state("k*1e3*exp(-((t - 0.7)*1e3)^2)", initial=0, k="{ guess = 0 }")
    found = solve_at_guess(make_problem(toml, "t,y\n0,0\n2,1\n"))
    assert found.gradient.value == pytest.approx([-np.sqrt(np.pi)], rel=1e-9)


@pytest.mark.parametrize(("enough", "is_coarse"), [(1e-5, True), (1e-7, True), (1e-9, False)])
def test_it_is_only_as_accurate_as_is_asked(make_problem, enough, is_coarse):
    found = solve_at_guess(make_problem(one_state(), DECAY_DATA), enough=enough)
    assert bool(found.enough) == is_coarse
    right = np.array([np.mean(-2 * RESIDUALS * T * Y)])
    assert found.gradient.error(right) < max(found.gradient.own_error, 1e-9) <= enough


def test_a_nominal_zero_on_a_log_scale_is_checked_as_it_stands(tmp_path):
    parameter = "parameterId | parameterScale | lowerBound | upperBound | nominalValue | estimate"
    file = petab(tmp_path, parameter=f"{parameter}\nk | log10 | 1e-24 | 1 | 0 | 1")
    problem = load_problem(str(file), as_given=True)
    assert solve_at_guess(problem).gradient.value == pytest.approx([-2 * (0.8 + 2 * 1.3)])
    assert load_problem(str(file)).guess.tolist() == [1e-24]
    assert "only `check` uses this value" in command("check", file).stderr
    file = petab(tmp_path, parameter=f"{parameter}\nk | log10 | 0 | 1 | 0 | 1")
    assert "should be above 0 on a log scale" in command("check", file).stderr
