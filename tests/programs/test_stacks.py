"""Several experiments in one call, against a closed form and against a loop over them."""

import json

import many_experiments
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CASES, TEN_DECAYS, command, objective, rows_of

import odearena
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.measures.cell import Cell
from odearena.model.experiment import Design, Impulses, Signal, inputs_at, lay_out
from odearena.programs.contract import Settings
from odearena.programs.grouping import padded_groups
from odearena.programs.objective import Objective
from odearena.programs.stack import stacked
from odearena.reference.cache import cached_at_guess

ONE_STATE = "one batched state"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("backend", "kind", "each", "batching"),
    [
        ("diffrax-tsit5", "aligned", "F", ONE_STATE),
        ("diffrax-tsit5-forward", "uneven", "k", "vmap"),
        ("jax-odeint", "aligned", "k", ONE_STATE),
        ("jax-odeint", "uneven", "", "vmap"),
        ("torchdiffeq-backprop", "aligned", "k", ONE_STATE),
        ("torchdiffeq-backprop", "uneven", "", ONE_STATE),
        ("torchdiffeq-adjoint", "uneven", "F", ONE_STATE),
        ("torchdiffeq-seminorm", "shifted", "k", ONE_STATE),
        ("torchode-tsit5", "aligned", "", "per-member steps"),
        ("torchode-tsit5", "uneven", "k", "per-member steps"),
        ("casadi-cvodes", "aligned", "k", "map"),
        ("casadi-cvodes-adjoint", "aligned", "", "map"),
        ("casadi-cvodes", "uneven", "", "loop"),
        ("scipy-fd", "aligned", "", ONE_STATE),
        ("scipy-lsoda-fd", "aligned", "", ONE_STATE),
        ("scipy-lsoda-fd", "aligned", "k", "loop"),
        ("heyoka-taylor", "aligned", "k", "batch mode"),
        ("casadi-rk4", "aligned", "k", "map"),
        ("torchdiffeq-rk4", "uneven", "k", ONE_STATE),
        *(
            pytest.param(backend, kind, each, batching, marks=slow)
            for backend, aligned, uneven in [
                ("diffrax-tsit5", ONE_STATE, "vmap"),
                ("diffrax-dopri5-backsolve", ONE_STATE, "vmap"),
                ("diffrax-kvaerno5", "vmap", "vmap"),
                ("numba-dopri5", "threads", "threads"),
                ("cyrk-lsoda", "threads", "threads"),
            ]
            for kind, each, batching in [("aligned", "k", aligned), ("uneven", "", uneven)]
        ),
    ],
)
def test_a_batch_gives_the_closed_form(backend, kind, each, batching):
    problem = many_experiments.problem(kind, 8 if "scipy" in backend else 4, each)
    outputs, loss, gradient = many_experiments.exact(problem)
    made = objective(problem, backend, tol=1e-9)
    assert made.batching == batching
    found = made.loss_and_gradient(problem.guess)
    np.testing.assert_allclose(found[0], loss, rtol=1e-6)
    np.testing.assert_allclose(found[1], gradient, atol=1e-5 * np.abs(gradient).max())
    if builtin_backends()[backend].framework != "jax" or "forward" in backend:  # or it compiles
        np.testing.assert_allclose(made.outputs(problem.guess)[problem.weights > 0], outputs, 1e-6)
        if made.has_jacobian:
            residuals, jacobian = made.residuals_and_jacobian(problem.guess)
            misfits = outputs - problem.readings[problem.weights > 0]
            np.testing.assert_allclose(residuals * len(outputs) ** 0.5, misfits, atol=1e-6)
            np.testing.assert_allclose(2 * residuals @ jacobian, found[1], atol=1e-6)


def test_a_backend_that_knows_nothing_of_stacks_is_looped_and_agrees():
    problem, ref = many_experiments.problem("uneven", 4), builtin_backends()["torchdiffeq-backprop"]
    given = []

    def build(model, experiment, settings):
        given.append(experiment)
        return ref.load().build(model, experiment, settings)

    plain = odearena.Backend(name="plain", framework="torch", build=build, events=True)
    looped = Objective(plain, problem, Cell(problem, ref, tol=1e-9).settings(1.0))
    assert (looped.batching, given) == ("loop", list(problem.experiments))
    batched = objective(problem, ref.name, tol=1e-9)
    for numbers in ([0, 1, 2, 3], [2], [1, 3]):
        one, other = (
            x.of_experiments(numbers).loss_and_gradient(problem.guess) for x in (looped, batched)
        )
        np.testing.assert_allclose(np.hstack(one), np.hstack(other), rtol=1e-5, atol=1e-9)


_TIMES = st.lists(st.integers(1, 40), min_size=1, max_size=6)


@settings(max_examples=40)
@given(st.lists(st.tuples(_TIMES, _TIMES, _TIMES), min_size=2, max_size=4))
def test_padding_keeps_each_members_readings_inputs_and_events(drawn):
    experiments = []
    for readings, bends, doses in drawn:
        times, knots, at = np.array(readings) / 7, np.unique([0, *bends]) / 7, np.unique(doses) / 7
        signals = (Signal(knots, np.cos(knots), linear=True), Impulses(at, 1 + at))
        design = Design(0.0, signals, times, np.ones((len(times), 1)))
        experiments.append(lay_out(design, np.arange(1.0, len(times) + 1)[:, None]))
    stack = stacked(experiments)
    for number, each in enumerate(experiments):
        member = stack.member(number)
        present = member.weights[:, 0] > 0
        assert (np.diff(member.times) > 0).all()
        assert member.times[member.rows][present].tolist() == each.times[each.rows].tolist()
        assert member.readings[present].tolist() == each.readings.tolist()
        assert member.inputs[member.rows][present].tolist() == each.inputs[each.rows].tolist()
        between = np.linspace(0, each.times[-1], 50)[:-1]
        np.testing.assert_allclose(
            *(inputs_at(x, between)[:, 0] for x in (member, each)), atol=1e-12
        )
        own, wanted = (
            [(s.times[0], s.level[1]) for s in x.segments if s.level[1]] for x in (member, each)
        )
        assert own == wanted


def test_a_long_record_is_not_padded_together_with_short_ones():
    def experiment(count):
        return lay_out(Design(0.0, (), np.arange(1.0, count + 1), np.ones((count, 1))))

    assert sorted(padded_groups([*map(experiment, (5, 1000, 7, 900))])) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("spirals.py:n=4", "torchode-tsit5"),
        ("spirals.py:n=256", "torchdiffeq-backprop"),
        ("hybrid.py:n=4", "casadi-cvodes-adams"),
        ("hybrid.py:n=64", "jax-odeint"),
        ("fisher.py:n=100", "scipy-lsoda-fd"),
        ("fisher.py:n=100", "diffsol-bdf"),
        ("fisher.py:n=1000", "casadi-cvodes"),
        pytest.param("fisher.py:n=100", "diffrax-kvaerno5", marks=slow),
        pytest.param("fisher.py:n=100", "cyrk-lsoda", marks=slow),
    ],
)
def test_the_built_in_workloads_have_their_known_gradients(name, backend):
    expected = json.loads((CASES / "large" / "expected.json").read_text())[name]
    problem, ref = load_problem(name.replace(".py", "")), builtin_backends()[backend]
    made = Objective(ref.load(), problem, Cell(problem, ref, tol=1e-9).settings(1.0))
    loss, gradient = made.loss_and_gradient(problem.guess)
    found = {name: problem.named(gradient)[name] for name in expected["gradient"]}
    assert loss == pytest.approx(expected["loss"], rel=1e-6)
    assert found == pytest.approx(expected["gradient"], rel=3e-5)


def test_a_band_is_read_from_the_graph():
    assert load_problem("fisher:n=40").model.band == (1, 1)

    def band(rate):
        definition = {
            "parameters": {"k": {"guess": 1}},
            "states": {"y": {"initial": np.ones(30), "rate": rate}},
            "data": {"time": "t"},
            "observe": {"y": "y[0]"},
        }
        return odearena.load(definition, {"t": [0, 1], "y": [1, 2]}).model.band

    xp = odearena.xp
    assert band(lambda y, k: k * xp.concatenate([np.zeros(3), y[:-3]]) - y) == (3, 0)
    assert band(lambda y, k: k * xp.roll(y, 1)) is None
    assert band(lambda y, k: k * y.mean() - y) is None


ONE_BAD_MEMBER = """
import numpy as np
from odearena import Backend, Solver

def build(model, stack, settings):
    '''y = y0 exp(−k t), with the last member 2% off.'''
    t, y0 = stack.times[stack.rows, None, None], stack.inputs[0]
    y0 = y0 * np.where(np.arange(len(y0)) == len(y0) - 1, 1.02, 1)[:, None]

    def loss_and_gradient(p, readings, weights):
        y = y0 * np.exp(-p[0] * t)
        misfits = weights * (y - readings)
        return (misfits * (y - readings)).sum(), np.array([(-2 * misfits * t * y).sum()])

    return Solver(outputs=lambda p: y0 * np.exp(-p[0] * t), loss_and_gradient=loss_and_gradient)

BACKENDS = [Backend(name="one-bad", build=build, stacks=True)]
"""


def test_one_bad_member_is_found_although_the_sum_hides_it(write_problem, tmp_path, no_figures):
    starts = [100.0] * 5 + [1.0]
    rows = [(k, t, y0 * 0.5**t) for k, y0 in enumerate(starts) for t in range(3)]
    toml = TEN_DECAYS.replace("guess = 1.0", "guess = 0.3")
    file = write_problem(toml, pd.DataFrame(rows, columns=["id", "t", "y"]).to_csv(index=False))
    (tmp_path / "bad.py").write_text(ONE_BAD_MEMBER)
    out = tmp_path / "out"
    command(
        "run",
        file,
        "-b",
        tmp_path / "bad.py",
        "--measure=gradient,solve",
        "--tol=1e-6",
        "--out",
        out,
    )
    found = rows_of(out).loc["one-bad"]
    assert found["status"].tolist() == ["inaccurate"] * 2
    assert found["reason"].str.startswith("in experiment 5, ").all()
    assert found.loc["solve", "solution_error"] == pytest.approx(0.02, rel=1e-3)
    assert found["batching"].tolist() == ["library"] * 2
    problem = odearena.load(file)
    exec(ONE_BAD_MEMBER, names := {})
    whole = Objective(names["BACKENDS"][0], problem, Settings(rtol=1e-6, atol=1e-6, max_steps=100))
    right = cached_at_guess(problem)
    assert right.outputs.error(whole.outputs(problem.guess)[problem.weights > 0]) < 1e-4
    assert right.gradient.error(whole.loss_and_gradient(problem.guess)[1]) < 1e-4
