"""The rate as it is printed for heyoka: its arrays, its products and its switches."""

import numpy as np
import pytest
from hard_models import T, after, model

import odearena
from odearena import Settings, xp
from odearena.catalog.backends import builtin_backends
from odearena.programs.objective import Objective

hy = pytest.importorskip("heyoka")

BACKEND = builtin_backends()["heyoka-taylor"].load()
SETTINGS = Settings(rtol=1e-10, atol=1e-10, max_steps=1000)

CLOSED_FORMS = {
    "a cube of a state that starts at zero": model(
        lambda k: (k * T) ** 4 / 4 / k, x=(0, "k"), y=(0, "x^3")
    ),
    "one surface that is written in two ways": model(
        lambda k: T + 2 * after(T - 1 / k),
        x=(0, "k"),
        y=(0, "where(x < 1, 1, 0) + where(3*x > 3, 3, 0)"),
    ),
    "a time that is late on its clock": model(
        lambda k: k * 1e3 * ((T + 1.7e9) - 1.7e9) ** 2 / 2,
        times=T + 1.7e9,
        y=(0, "k*1e3*(t - 1.7e9)"),
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_the_gradient_is_that_of_the_closed_form(make_problem, name):
    exact = CLOSED_FORMS[name]
    problem = make_problem(exact.toml, exact.data)
    objective = Objective(BACKEND, problem, SETTINGS)
    for p in np.linspace(0.3, 0.9, 20)[:, None]:  # since the side of a rounding error matters
        wanted = np.hstack(exact.loss_and_gradient(p))
        assert np.hstack(objective.loss_and_gradient(p)) == pytest.approx(wanted, rel=1e-8)


def test_a_wider_network_prints_no_longer_a_rate():
    narrow, wide = (odearena.load(f"neural-ode:width={n}").model.in_heyoka() for n in (3, 300))
    assert wide.rate.source.count("\n") == narrow.rate.source.count("\n")
    assert len(wide.rate.source) < 500


def test_a_layer_of_relus_has_an_event_for_each_unit():
    """x = t, so y is the sum of (t − b)₊² / 2, and two of the units switch together."""
    kinks = np.array([0.5, 2.0, 2.0, 3.5])
    definition = {
        "parameters": {"b": {"guess": kinks}},
        "states": {
            "x": {"initial": 0, "rate": 1},
            "y": {"initial": 0, "rate": lambda x, b: xp.maximum(x - b, 0).sum()},
        },
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    problem = odearena.load(definition, {"t": T, "y": np.zeros(len(T))})
    ramps = after(T[:, None] - kinks)
    y = (ramps**2 / 2).sum(axis=1)
    loss, gradient = Objective(BACKEND, problem, SETTINGS).loss_and_gradient(kinks)
    assert [loss, *gradient] == pytest.approx([np.mean(y**2), *-2 * y @ ramps / len(T)], rel=1e-8)


_LEAVES = ["t", "x", "y", "a", "b", "2.5", "-0.5", "3"]


def random_expression(rng, depth):
    if not depth:
        return rng.choice(_LEAVES)
    a, b = (random_expression(rng, rng.integers(depth)) for _ in range(2))
    forms = ["{}*{}", "{}*{}", "{}/{}", "{} + {}", "{} - {}", "-{}", "{}^2", "{}^5", "max({}, {})"]
    return rng.choice(forms).format(f"({a})", f"({b})")


def test_rewriting_keeps_the_value_of_any_expression():
    rng = np.random.default_rng(0)
    texts = [random_expression(rng, 6) for _ in range(150)]
    values = {"t": 0.37, "x": 1.21, "y": -0.83, "a": 0.59, "b": 1.43}
    wanted = {}
    for text in texts:
        try:
            wanted[text] = eval(text.replace("^", "**"), values.copy())
        except ZeroDivisionError:
            continue
    states = {f"z{k}": {"initial": 0, "rate": text} for k, text in enumerate(wanted)}
    definition = {
        "parameters": {"a": {"guess": 1}, "b": {"guess": 1}},
        "states": {"x": {"initial": 0, "rate": "a"}, "y": {"initial": 0, "rate": "b"}} | states,
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    equations = odearena.load(definition, {"t": [0, 1], "y": [0, 0]}).model.in_heyoka()

    # heyoka folds an expression of numbers into a number.
    def number(expression):
        return float(hy.to_sympy(expression))

    t, x, y, a, b = map(hy.expression, values.values())
    rate = equations.rate(
        t, [x, y, *[x] * len(wanted)], [], [a, b], lambda g: hy.expression(np.sign(number(g)))
    )
    assert list(map(number, rate[2:])) == pytest.approx(list(wanted.values()), rel=1e-9, abs=1e-9)


def test_the_unrolled_backend_refuses_what_would_compile_for_minutes():
    problem = odearena.load("neural-ode:width=200")
    unrolled = builtin_backends()["heyoka-taylor-unrolled"].load()
    with pytest.raises(odearena.UnsupportedError, match="use heyoka-taylor"):
        Objective(unrolled, problem, SETTINGS).loss_and_gradient(problem.guess)
