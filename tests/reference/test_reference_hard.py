"""The reference on brief features, odd scales and large models, and where it must refuse."""

import json
import signal
from contextlib import suppress

import families
import numpy as np
import pytest
from hard_models import HARD, model
from support import (
    CASES,
    DECAY_DATA,
    case,
    gradient_error,
    one_state,
    started,
    table,
    wait_for,
)

import odearena
from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.catalog.problems import load_problem
from odearena.cli.main import main
from odearena.model import derivative
from odearena.reference import second_solve, time_limit
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.cache import cached_at_guess
from odearena.reference.solver import ReferenceSolver

pytestmark = pytest.mark.usefixtures("fits_here")

HARD_CASES = list(json.loads((CASES / "hard" / "expected.json").read_text()))


@pytest.mark.parametrize("name", [name for name in HARD_CASES if name != "refit"])
def test_each_hard_case(either_way, name):
    problem, expected = case("hard", name)
    found = solve_at_guess(problem)
    assert found.loss.value == pytest.approx(expected["loss"], rel=1e-8)
    assert problem.named(found.gradient.value) == pytest.approx(
        expected["gradient"], rel=1e-6, abs=0
    )
    assert found.unidentifiable == []


def test_a_hazard_that_is_infinite_at_a_fitted_lag(either_way):
    problem, expected = case("singular", "weibull-fitted-lag")
    found = solve_at_guess(problem)
    assert found.loss.value == pytest.approx(expected["loss"], rel=1e-12)
    assert problem.named(found.gradient.value) == pytest.approx(expected["gradient"], rel=1e-12)


def test_a_singular_lag_after_each_dose_with_a_ramped_input(make_problem):
    toml = """
        [parameters]
        lag = { guess = 0.3 }
        b = { guess = 0.4 }
        [inputs]
        dosed = { column = "dosed", hold = "step" }
        ramp = { column = "t", hold = "linear" }
        [define]
        s = "t - dosed - lag"
        [states]
        y = { initial = 0, rate = "where(s > 0, ramp*s^(b - 1), 0)" }
        [observe]
        y = "y"
        [data]
        file = "data.csv"
        time = "t"
    """
    t = np.arange(5.0)
    problem = make_problem(toml, table(t=t, y=0 * t, dosed=[0, 0, 2, 2, 2]))

    def loss(lag, b):
        def released(dosed, elapsed):
            s = elapsed - lag
            return s ** (b + 1) / (b + 1) + (dosed + lag) * s**b / b

        first = [released(0, 1), released(0, 2)]
        return np.sum(np.square([*first, *(first[1] + released(2, k) for k in (1, 2))])) / 5

    gradient = [loss(*(problem.guess + 1e-30j * unit)).imag * 1e30 for unit in np.eye(2)]
    assert solve_at_guess(problem).gradient.value == pytest.approx(gradient, rel=1e-11)


def test_a_gradient_whose_terms_cancel_is_right_to_their_size():
    problem, expected = case("hard", "refit")
    t, y = problem.experiments[0].times, problem.readings[:, 0]
    modelled = np.exp(-problem.guess[0] * t)
    terms = np.mean(np.abs(2 * (modelled - y) * t * modelled))
    (gradient,) = cached_at_guess(problem).gradient.value
    assert gradient == pytest.approx(expected["gradient"]["k"], abs=1e-8 * terms)


@pytest.mark.parametrize("name", ["fisher.py:n=100", "spirals.py:n=4", "hybrid.py:n=4"])
def test_the_large_cases_at_their_smallest(name):
    expected = json.loads((CASES / "large" / "expected.json").read_text())[name]
    problem = load_problem(name.replace(".py", ""))
    found = solve_at_guess(problem, identify=False)
    gradient = problem.named(found.gradient.value)
    assert found.loss.value == pytest.approx(expected["loss"], rel=1e-6)
    assert {k: gradient[k] for k in expected["gradient"]} == pytest.approx(
        expected["gradient"], rel=1e-6
    )


@pytest.mark.parametrize("name", HARD)
def test_hard_closed_forms(either_way, make_problem, name):
    exact = HARD[name]
    problem = make_problem(exact.toml, exact.data)
    loss, gradient = exact.loss_and_gradient(problem.guess)
    found = solve_at_guess(problem)
    assert found.loss.value == pytest.approx(loss, rel=1e-6, abs=0)
    error, stated = found.gradient.error(gradient), found.gradient.own_error
    if name == "dip to 1e-20 and back":  # its gradient is 1e-7 of what it was on the way
        assert error < stated < 1e-3
    elif name == "saturation that is all but 0/0":  # its closed form is good to 1e-11
        assert error < 1e-11
    else:
        assert error < 1e-8
        assert error < stated < 1e-6


@pytest.mark.parametrize("seed", range(len(families.SHAPES)))
def test_random_features_of_any_width_and_scale(either_way, seed):
    drawn = families.draw(seed)
    found = solve_at_guess(drawn.problem)
    assert drawn.error(found) < 1e-6, drawn.about
    assert drawn.is_within_stated_error(found), drawn.about


@pytest.mark.slow
def test_of_300_random_features_none_is_wrong_and_few_are_refused(either_way):
    errors = {}
    for drawn in map(families.draw, range(300)):
        with suppress(NoReferenceError):
            found = solve_at_guess(drawn.problem)
            errors[drawn.about] = drawn.error(found)
            assert drawn.is_within_stated_error(found), drawn.about
    print(f"{300 - len(errors)} refused; the largest error is {max(errors.values()):.1e}")
    assert [about for about, error in errors.items() if not error < 1e-6] == []
    assert len(errors) >= 285


@pytest.mark.parametrize(
    "name",
    [
        "two equal lags",
        "window in a decaying state",
        "Gaussian with a reading on its flank",
        "shape 0.5 after a fitted lag",
    ],
)
def test_the_adjoint_crosses_switches_and_pulses(make_problem, name):
    exact = HARD[name]
    problem = make_problem(exact.toml, exact.data)
    found = ReferenceSolver(problem).solve(problem.guess, jacobian=False)
    assert gradient_error(problem, found.gradient, exact.loss_and_gradient(problem.guess)[1]) < 1e-8


def test_a_stiff_model_with_a_parameter_for_each_of_many_states():
    """Its Jacobian by the parameters is never formed, and that by the states is sparse."""
    rates, t = np.logspace(-1, 5, 600), np.array([0, 1e-4, 1e-2, 1.0])
    definition = {
        "parameters": {"k": {"guess": rates}},
        "states": {"y": {"initial": np.ones(600), "rate": lambda y, k: -k * y}},
        "data": {"time": "t"},
        "observe": {"mean": lambda y: y.mean()},
    }
    problem = odearena.load(definition, {"t": t, "mean": 0 * t})
    found, y = solve_at_guess(problem), np.exp(-np.outer(t, rates))
    assert found.gradient.error(-2 * (y.mean(axis=1) * t) @ y / y.size) < 1e-8
    assert found.method.endswith("BDF with a complex step")


@pytest.mark.parametrize("parameters", [1, 20], ids=["sensitivities", "adjoint"])
def test_a_wrong_rule_of_differentiation_never_gives_a_wrong_answer(
    make_problem, monkeypatch, parameters
):
    right = derivative.slopes

    def wrong(graph, node):
        factor = graph.constant(1.0001 if graph.nodes[node].op == "tanh" else 1)
        return [graph.apply("multiply", factor, each) for each in right(graph, node)]

    others = [f"c{k}" for k in range(parameters - 1)]
    extra = "\n".join(f"{name} = {{ guess = 0.01 }}" for name in others)
    toml = one_state(f"-tanh({' + '.join(['k', *others])})*y", extra=extra)
    monkeypatch.setattr(derivative, "slopes", wrong)
    with pytest.raises(NoReferenceError, match="derivatives of two independent solves differ"):
        solve_at_guess(make_problem(toml, DECAY_DATA), identify=False)


def test_chaos_is_named_with_its_evidence(make_problem):
    lorenz = model(
        None,
        "x",
        times=np.array([0.0, 36.0]),
        guess={"r": 28},
        x=(-6, "10*(y - x)"),
        y=(-8, "x*(r - z) - y"),
        z=(22, "x*y - 8/3*z"),
    )
    with pytest.raises(NoReferenceError, match=r"grows \de\+1\d-fold, so the model is chaotic"):
        solve_at_guess(make_problem(lorenz.toml, lorenz.data))


@pytest.mark.parametrize(
    ("exact", "cause"),
    [
        (model(None, x=(0, "k"), y=(0, "where(x > 1, (x - 1)^(-0.8), 0)")), "singular"),
        (model(None, "y - 1e13", y=(1e13, "k*(1e13 + 1 - y)")), "difference of large"),
        (model(None, x=(0, "k"), y=(0, "(x - 1)/sqrt((x - 1)^2)")), "write a jump with where"),
        (
            model(
                None,
                guess={"a": 1, "c": 1},
                y=(0, "where(t > a, 1/sqrt(t - a), 0) + where(t > c, 1/sqrt(t - c), 0)"),
            ),
            "at t = 1: the rate is singular at two times that are equal",
        ),
    ],
    ids=["singular at a state", "lost in an offset", "jump without a switch", "equal lags"],
)
def test_what_floating_point_cannot_hold_is_refused_without_blaming_chaos(
    make_problem, monkeypatch, exact, cause
):
    for name in ("_PATIENCE", "_PATIENCE_WITH_LAST"):  # since all the methods stall in turn
        monkeypatch.setattr(second_solve, name, 3000)
    with pytest.raises(NoReferenceError, match=cause) as refusal:
        solve_at_guess(make_problem(exact.toml, exact.data))
    assert "chao" not in str(refusal.value)


@pytest.mark.parametrize("name", ["band", "bolus"])
def test_a_backend_that_steps_over_the_feature_is_not_ok(name, tmp_path, capsys):
    file = str(CASES / "hard" / f"{name}.toml")
    rows = odearena.run(file, "scipy-fd", measure="gradient", tol=[1e-3, 1e-6], out=tmp_path)
    assert rows["status"].tolist() == ["inaccurate"] * 2
    assert rows["reason"].str.contains("no gradient by a, where the reference has").all()
    assert main(["fit", file, "-b", "scipy-fd", "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert answer["status"] == "inaccurate"
    assert "a stayed at its guess, where the reference reaches 2;" in answer["reason"]


def test_it_tells_its_progress_until_its_time_is_up(make_problem, monkeypatch):
    seconds = iter(range(10**6))
    monkeypatch.setattr(time_limit, "monotonic", lambda: next(seconds))
    problem, told = make_problem(one_state("-k*y*cos(50000*t)"), DECAY_DATA), []
    with (
        time_limit.limited_to(10, told.append),
        pytest.raises(ReferenceTimeoutError, match=r"after 10 s, \d+% .*--reference-timeout"),
    ):
        solve_at_guess(problem)
    assert [line.partition("% ")[2] for line in told] == [
        f"through the first solve ({spent} s of at most 10)" for spent in (2, 7)
    ]


def test_ctrl_c_stops_a_long_solve(write_problem, tmp_path):
    file = write_problem(one_state("-k*y*cos(300*t)"), table(t=[0, 1e5], y=[2, 1]))
    process, said = started("check", file, cwd=tmp_path), tmp_path / "said"
    wait_for(lambda: "through the first solve" in said.read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert said.read_text().endswith("odearena: interrupted\n")
