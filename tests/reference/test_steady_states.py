"""A steady state is the true one however slow the model is, or else it is refused."""

from dataclasses import replace

import numpy as np
import pytest
import sympy
from petab_files import petab, sbml

import odearena
from odearena.base.errors import NoReferenceError
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.settling import require_settled_at
from odearena.reference.simulate import simulated
from odearena.reference.validation import validate

DATA = "t,seen\n0,0.25\n1,0.25\n"
SLOWLY = 1e-12


def text(states, seen='"a"', k="{ guess = 2 }"):
    lines = [f'{name} = {{ initial = {y}, rate = "{rate}" }}' for name, (y, rate) in states.items()]
    return "\n".join(
        [
            f"steady_state = true\n[parameters]\nk = {k}\n[states]",
            *lines,
            f'[observe]\nseen = {seen}\n[data]\nfile = "data.csv"\ntime = "t"\n',
        ]
    )


def assert_steady(problem, value, slope):
    found = solve_at_guess(problem)
    assert found.outputs.value == pytest.approx([value, value], rel=1e-7, abs=1e-9)
    assert found.gradient.value == pytest.approx([2 * (value - 0.25) * slope], rel=2e-6, abs=1e-8)


REACHED = {  # the states, and a's steady value with its derivative by k at k = 2
    "slow": ({"a": (1, "b - a"), "b": (1, "1e-20*(k - b)")}, 2, 1),
    "steady from the start": ({"a": (2, f"{SLOWLY}*(k - a)")}, 2, 1),
    "tiny beside its start": ({"a": (1e12, "b - a"), "b": (1, "1e-9*(k - b)")}, 2, 1),
    "growing from a seed": ({"a": (1e-14, "1e-10*a*(k - a)")}, 2, 1),
    "with a total that rounds": (
        {"a": (1, "-0.3*k*a + b + c"), "b": (0, "0.1*k*a - b"), "c": (0, "(k/5)*a - c")},
        1 / 1.6,
        -0.3 / 1.6**2,
    ),
    "an integral of a decay": ({"a": (0, "b + b^2"), "b": (1, "-k*b")}, 0.75, -0.375),
    "exactly on an unstable point": ({"a": (0, "k + b - a"), "b": (0, "b*(1 - b)")}, 2, 1),
    "a motor, whose speed does not damp itself": (
        {"i": (0, "(12 - 0.7*i - 0.15*k*a)/0.01"), "a": (0, "0.15*k*i/0.02")},
        40,
        -20,
    ),
    "an epidemic": (
        {"s": (0.99, "-k*s*i"), "i": (0.01, "k*s*i - i"), "a": (0, "i")},
        0.8002039676767992,  # a = 1 − 0.99 exp(−k a)
        0.8002039676767992 / (1 / (1 - 0.8002039676767992) - 2),
    ),
}


@pytest.mark.parametrize("name", REACHED)
def test_the_true_steady_state_is_reached(make_problem, name):
    states, value, slope = REACHED[name]
    assert_steady(make_problem(text(states), DATA), value, slope)


def test_a_state_may_fall_to_zero_as_a_power_of_time(make_problem):
    assert_steady(make_problem(text({"b": (1, "-k*b^2")}, '"k + b"'), DATA), 2, 1)


EXCHANGE = {"b": (0.5, "k*a - b")}
REFUSED = {
    "a slow drift": ({"a": (1, "1e-40*k")}, "no steady state: a keeps changing"),
    "a slow swing": ({"a": (1, f"{SLOWLY}*b"), "b": (0, f"-{SLOWLY}*k*a")}, "keeps changing"),
    "a leak within rounding": ({"a": (3, "b - k*a + 1e-17*(1 - a)"), **EXCHANGE}, "rounding"),
    "beside an unstable point": (
        {"a": (1 + 1e-12, "1e-6*k*(a - 1)*(2 - a)")},
        "a rests only at an unstable point",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_confirmed_is_refused(make_problem, name):
    states, message = REFUSED[name]
    with pytest.raises(odearena.InputError, match=message):
        make_problem(text(states), DATA)


def test_what_dies_out_does_not_grow_again_from_what_the_settling_leaves(make_problem):
    problem = make_problem(text({"b": (1, "where(t < 0, -k, 100)*b")}, '"k + b"'), DATA)
    assert_steady(problem, 2, 1)


@pytest.mark.parametrize("seed", range(6))
def test_random_compartments_agree_with_exact_arithmetic(make_problem, seed):
    """A ring with one slow link. A closed one keeps its total, and an open one is fed slowly."""
    rng = np.random.default_rng(seed)
    is_closed = seed % 2
    count = rng.integers(3, 6)
    k = sympy.Symbol("k")
    y = sympy.symbols(f"y:{count}")
    rates = [sympy.Rational(int(n), 10) for n in rng.integers(2, 40, count)]
    rates[0] *= k
    rates[-1] /= 10 ** int(rng.integers(4, 8) if is_closed else rng.integers(9, 20))
    flows = [rate * own for rate, own in zip(rates, y, strict=True)]
    inflows = [flows[-1] if is_closed else rates[-1] * k, *flows[:-1]]
    changes = [gain - loss for gain, loss in zip(inflows, flows, strict=True)]
    start = rng.integers(0, 4, count) + np.eye(count, dtype=int)[0]
    conditions = [*changes[1:], sum(y) - start.sum() if is_closed else changes[0]]
    steady = sympy.solve(conditions, y)[y[-1]]
    states = {own: (start[i], changes[i]) for i, own in enumerate(y)}
    problem = make_problem(text(states, f'"{y[-1]}"'), DATA)
    assert_steady(problem, float(steady.subs(k, 2)), float(steady.diff(k).subs(k, 2)))


def test_a_large_model_has_a_slow_state_beside_a_conserved_total(make_problem):
    count = 70
    states = {"a": (1, "1e-9*(k*y0 - a)")}
    for i in range(count):
        neighbours = [j for j in (i - 1, i + 1) if 0 <= j < count]
        states[f"y{i}"] = (3, " + ".join(f"1e-3*(y{j} - y{i})" for j in neighbours))
    assert_steady(make_problem(text(states), DATA), 6, 3)


def test_other_parameters_are_checked_too(make_problem):
    problem = make_problem(text({"a": (1, "k*(3 - a)")}), DATA)
    with pytest.raises(NoReferenceError, match="steady state is not reached"):
        solve_at_guess(problem, np.array([SLOWLY]))
    with pytest.raises(NoReferenceError, match="steady state is not reached"):
        require_settled_at(problem, np.array([SLOWLY]))
    held_out = validate(replace(problem, held_out=problem), np.array([SLOWLY]))
    assert held_out.rmse == pytest.approx(2.75)


def test_data_are_simulated_at_the_steady_state_of_another_truth(make_problem):
    problem = make_problem(text({"a": (1, "k*(3 - a)")}) + "[simulate]\nnoise = 0", DATA)
    slow = tuple(replace(each, truth=SLOWLY) for each in problem.parameters)
    varied = replace(problem, model=replace(problem.model, parameters=slow))
    assert simulated(varied).readings[:, 0] == pytest.approx([3, 3])


def test_a_fit_ends_at_the_steady_state_of_a_slow_model(write_problem, fits_here):
    found = odearena.fit(write_problem(text({"a": (1, f"{SLOWLY}*(k - a)")}), DATA))
    assert (found.status, found.parameters) == ("ok", {"k": pytest.approx(0.25, 1e-6)})


@pytest.mark.parametrize(
    "rate", [f"{SLOWLY} * (k - A)", f"1 + (k - 1) * (1 - exp(-{SLOWLY} * time)) - A"]
)
def test_a_reading_at_infinity_waits_for_what_is_slow(tmp_path, rate):
    measurement = "observableId | simulationConditionId | time | measurement\ny | c | inf | 1"
    path = petab(tmp_path, sbml({"A": 1.0}, {"k": 1}, rates={"A": rate}), measurement=measurement)
    problem = odearena.load(path)
    assert solve_at_guess(problem).outputs.value == pytest.approx(problem.guess, 1e-7)
