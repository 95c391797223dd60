"""The reference against closed forms, 30-digit values and independently computed cases."""

from dataclasses import replace

import numpy as np
import pytest
from closed_forms import FOR_REFERENCE
from support import CORE, DECAY_DATA, case, gradient_error, one_state, table

from odearena.base.errors import NoReferenceError
from odearena.catalog.problems import load_problem
from odearena.reference import cache
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.cache import cached_at_guess, cached_optimum
from odearena.reference.identifiability import Identifiability
from odearena.reference.optimum import distance, refine
from odearena.reference.solver import ReferenceSolver

TRAPS = ["damped-backward", "equilibrium", "pulse", "replicates", "stiff-tracking"]
MEASURED = ["alpha-pinene", "encoder-pendulum", "heater", "lynx-hare", "stat5"]
ALL = [
    (folder, name)
    for folder, names in {"core": CORE, "traps": TRAPS, "measured": MEASURED}.items()
    for name in names
]


@pytest.mark.parametrize(("folder", "name"), ALL)
def test_loss_gradient_and_optimum_of_each_case(folder, name):
    problem, expected = case(folder, name)
    limit = 1e-6 if problem.stiff else 1e-8
    at_guess = cached_at_guess(problem)
    assert at_guess.loss.value == pytest.approx(expected["loss"], rel=limit)
    assert gradient_error(problem, at_guess.gradient.value, expected["gradient"]) < limit
    slow = name in ("heater", "stat5")  # where one optimiser's search is enough for a test
    optimum = refine(problem, [problem.guess]) if slow else cached_optimum(problem)
    wanted = list(expected["optimum"].values())
    assert problem.scored(optimum.parameters) == pytest.approx(wanted, rel=1e-5)
    assert optimum.loss * problem.reading_count == pytest.approx(
        expected["sse"], rel=1e-5, abs=1e-15
    )


@pytest.mark.parametrize(
    ("name", "gradient"),
    [
        ("pendulum", [3.1703867315446, -12.722243895684]),
        ("pvtol", [-364.73258250074, 120.68911365938]),
    ],
)
def test_its_own_error_estimate_holds_against_30_digit_arithmetic(name, gradient):
    target = cached_at_guess(load_problem(name)).gradient
    assert target.error(np.array(gradient)) < target.own_error < 1e-11


@pytest.mark.parametrize("name", FOR_REFERENCE)
def test_closed_forms(make_problem, name):
    exact = FOR_REFERENCE[name]
    problem = make_problem(exact.toml, exact.data)
    loss, gradient = exact.loss_and_gradient(problem.guess)
    found = solve_at_guess(problem)
    assert found.loss.value == pytest.approx(loss, rel=1e-9, abs=0)
    assert gradient_error(problem, found.gradient.value, gradient) < 1e-9


def test_experiments_share_the_parameters_and_the_mean(make_problem):
    first = make_problem(one_state(), "t,y\n0,2\n1,1\n")
    second = make_problem(one_state(top="t0 = 5"), "t,y\n7,1\n")
    found = solve_at_guess(replace(first, experiments=first.experiments + second.experiments))
    t = np.array([1, 2])
    y = 2 * np.exp(-t)
    assert found.loss.value == pytest.approx(np.sum((y - 1) ** 2) / 3, rel=1e-11)
    assert found.gradient.value == pytest.approx([np.sum(-2 * (y - 1) * t * y) / 3], rel=1e-11)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (one_state("k*y^2"), r"at t = 0\.5: y grows without bound"),
        (one_state("k*y^2", top="stiff = true"), r"at t = 0\.5: y grows without bound"),
        (one_state("k*log(-y)"), "at t = 0: the rate of y is not finite"),
        (one_state("-2*k/y"), r"at t = 1: the rate is singular"),
        (one_state("-4*k*sign(y)"), r"at t = 0\.5: it sticks on a switch"),
        (one_state(observe='"log(y - 1)"'), "at t = 1: the model of column 'y'"),
    ],
    ids=["blow-up", "stiff blow-up", "domain", "pole", "sticking", "output"],
)
def test_it_says_where_the_solution_fails(make_problem, toml, message):
    with pytest.raises(NoReferenceError, match=message):
        solve_at_guess(make_problem(toml, DECAY_DATA))


def test_errors_are_absolute_where_the_answer_is_zero(make_problem):
    t = np.arange(3.0)
    found = solve_at_guess(make_problem(one_state(), table(t=t, y=2 * np.exp(-t))))
    assert found.gradient.error(np.array([1e-7])) == pytest.approx(1e-7, rel=1e-3)


def test_an_optimum_on_a_bound_of_zero_is_measured_against_the_guess(make_problem):
    problem = make_problem(one_state(k="{ guess = 4, min = 0 }"), "t,y\n0,2\n1,2.1\n2,2.2\n")
    optimum = cached_optimum(problem)
    assert optimum.parameters.tolist() == [0]
    assert distance(problem, np.array([0.02]), optimum.parameters, optimum.identifiable) == 0.005


def test_what_rounded_data_leave_of_a_zero_counts_as_zero(make_problem):
    t = np.linspace(0, 10, 21)
    toml = one_state(observe='"y + c"', extra="c = { guess = 0 }")
    problem = make_problem(toml, table(t=t, y=np.round(2 * np.exp(-t / 2), 4)))
    optimum = cached_optimum(problem)
    assert distance(problem, np.array([0.5, 0]), optimum.parameters, optimum.identifiable) < 1e-4


def test_equal_guesses_do_not_trap_it_on_a_saddle(make_problem):
    t = np.linspace(0, 4, 20)
    toml = one_state(observe='"y + 2*exp(-m*t)"', extra="m = { guess = 1 }")
    problem = make_problem(toml, table(t=t, y=2 * np.exp(-0.5 * t) + 2 * np.exp(-3 * t)))
    assert sorted(cached_optimum(problem).parameters) == pytest.approx([0.5, 3], rel=1e-7)


def test_what_the_data_cannot_separate(make_problem):
    groups = [cached_at_guess(load_problem(name)).unidentifiable for name in CORE]
    assert groups == [[], [["g", "L"]], []]
    extra = "m = { guess = 3e5 }\nunused = { guess = 0 }\ny0 = { guess = 1e-4 }"
    problem = make_problem(one_state("-k*m*y/1e6", initial='"1e4*y0"', extra=extra), DECAY_DATA)
    assert cached_at_guess(problem).unidentifiable == [["k", "m"], ["unused"]]
    assert cached_optimum(problem).identifiable.tolist() == [False, False, False, True]


def test_standard_errors_of_a_straight_line(make_problem):
    t, y = np.arange(6.0), np.array([0.1, 1.2, 1.9, 3.2, 3.8, 5.1])
    problem = make_problem(
        one_state("k", initial='"a"', extra="a = { guess = 1 }"), table(t=t, y=y)
    )
    p, covariance = np.polyfit(t, y, 1, cov=True)
    errors = Identifiability(problem, p, ReferenceSolver(problem).solve(p)).standard_errors()
    assert [errors["k"], errors["a"]] == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-9)


def test_the_cache_follows_the_content_and_survives_damage(make_problem, monkeypatch, tmp_path):
    solved = []
    monkeypatch.setattr(
        cache, "solve_at_guess", lambda p, *_, **__: solved.append(p) or solve_at_guess(p)
    )
    monkeypatch.setenv("ODEARENA_CACHE", str(tmp_path / "cache"))
    problem = make_problem(one_state(), DECAY_DATA)
    first, again = cached_at_guess(problem), cached_at_guess(replace(problem, name="renamed"))
    assert len(solved) == 1
    assert again.gradient.error(first.gradient.value) == 0
    (file,) = (tmp_path / "cache").iterdir()
    file.write_text(file.read_text()[:40])
    assert cached_at_guess(problem).loss.value == first.loss.value
    other = cached_at_guess(make_problem(one_state(), DECAY_DATA + "3,0\n"))
    assert other.loss.value != first.loss.value
    monkeypatch.setenv("ODEARENA_CACHE", str(file))  # not a folder, so nothing can be written
    assert cached_at_guess(problem).loss.value == first.loss.value
    assert len(solved) == 4


def test_a_rate_with_both_abs_and_a_quotient_is_confirmed(make_problem):
    problem = make_problem(one_state("-abs(y)/k", k="{ guess = 2 }"), "t,y\n0,2\n1,0\n")
    # y(1) = 2 exp(−1/k), and the loss is half its square.
    assert solve_at_guess(problem).gradient.value == pytest.approx([np.exp(-1)], rel=1e-9)
