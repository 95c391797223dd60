"""heyoka's batch mode, for batches of parameters and for stacks, against closed forms."""

import runpy
from dataclasses import replace

import many_experiments
import numpy as np
import pytest
from closed_forms import FOR_REFERENCE
from hard_models import HARD, T, after, model
from support import DECAY_DATA, one_state

import odearena
from odearena import Settings, SolverError
from odearena.catalog.backends import builtin_backends
from odearena.programs.export.program import ProcessSetUp, exported_program
from odearena.programs.in_numpy import batch_driver
from odearena.programs.minibatches import MinibatchTrainer
from odearena.programs.objective import Objective

heyoka = pytest.importorskip("heyoka")

SETTINGS = Settings(rtol=1e-9, atol=1e-9, max_steps=1000)
slow = pytest.mark.slow


def taylor():
    """Other tests have the backends' files read again, and only the latest can be exported."""
    return builtin_backends()["heyoka-taylor"].load()


def assert_near(found, wanted, error=1e-6):
    np.testing.assert_allclose(found, wanted, atol=error * np.abs(wanted).max())


def assert_batch_is_right(problem, exact, members):
    losses, gradients = Objective(taylor(), problem, SETTINGS).loss_and_gradient(np.array(members))
    for p, loss, gradient in zip(members, losses, gradients, strict=True):
        assert_near(np.hstack([loss, gradient]), np.hstack(exact.loss_and_gradient(np.array(p))))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("everything", 3),
        ("switch on the state", 3),
        *(
            pytest.param(name, count, marks=slow)
            for name in ("everything", "ramp in Unix time", "band on a ramped input")
            for count in (1, 16, 37)
        ),
    ],
)
def test_each_member_of_a_batch_has_its_own_gradient(make_problem, name, count):
    exact = FOR_REFERENCE[name]
    problem = make_problem(exact.toml, exact.data)
    shifts = np.random.default_rng(0).uniform(0, 0.05, (count, len(problem.guess)))
    assert_batch_is_right(problem, exact, problem.guess * (1 + shifts))


def test_members_meet_their_fitted_switches_in_any_order(make_problem):
    exact = model(
        lambda a, b: after(T - a) + 2 * after(T - b),
        guess={"a": 1.0, "b": 2.0},
        y=(0, "where(t < a, 0, 1) + where(t < b, 0, 2)"),
    )
    # In turn: in order, reversed, together, on a reading, before the start, and after the end.
    members = [[1.0, 4.0], [5.0, 0.3], [2.0, 2.0], [1.9, 2.5], [1.0, -1.0], [7.0, 8.0]]
    problem = make_problem(exact.toml, exact.data)
    losses, gradients = Objective(taylor(), problem, SETTINGS).loss_and_gradient(np.array(members))
    for (a, b), loss, gradient in zip(members, losses, gradients, strict=True):
        wanted, slopes = exact.loss_and_gradient(np.array([a, max(b, 0)]))
        assert [loss, *gradient] == pytest.approx([wanted, *slopes * [1, b > 0]], abs=1e-7)


@slow
@pytest.mark.parametrize("name", ["switch within a switch", "window in a decaying state"])
def test_members_cross_nested_surfaces_at_their_own_times(make_problem, name):
    problem = make_problem(HARD[name].toml, HARD[name].data)
    assert_batch_is_right(problem, HARD[name], problem.guess * np.linspace(1, 1.03, 5)[:, None])


def test_a_member_that_fails_fails_its_batch_and_a_spare_lane_does_not(make_problem):
    """y = 2 / (1 − 2 k t) blows up within the data if k > 1/4, and the rate has no value at 0."""
    problem = make_problem(one_state("y^2*k^2/k"), "t,y\n0,2\n1,1\n2,1\n")
    objective = Objective(taylor(), problem, SETTINGS)
    k = np.array([[0.1], [-1.0], [0.2]])
    assert_near(objective.outputs(k)[..., 0], 2 / (1 - 2 * k * [0, 1, 2]))
    for member in range(len(k)):
        with pytest.raises(SolverError, match="blows up"):
            objective.outputs(np.where(np.arange(len(k))[:, None] == member, 0.3, k))
    with pytest.raises(SolverError, match="limit of 3 steps"):
        Objective(taylor(), problem, replace(SETTINGS, max_steps=3)).outputs(k)
    assert_near(objective.outputs(k)[..., 0], 2 / (1 - 2 * k * [0, 1, 2]))


def test_each_integrator_is_compiled_only_when_it_is_asked_for(make_problem, monkeypatch):
    made = []
    for name in ("taylor_adaptive", "taylor_adaptive_batch"):
        real = getattr(heyoka, name)

        def noting(*args, real=real, name=name, **options):
            made.append(name)
            return real(*args, **options)

        monkeypatch.setattr(heyoka, name, noting)
    problem = make_problem(one_state(), DECAY_DATA)
    objective = Objective(taylor(), problem, SETTINGS)
    objective.outputs(problem.guess)
    assert made == ["taylor_adaptive"]
    for count in (3, 4, 3):
        objective.outputs(np.ones((count, 1)))
    assert made == ["taylor_adaptive", "taylor_adaptive_batch"]


@pytest.mark.parametrize(
    ("kind", "count", "each"),
    [
        ("uneven", 3, "k"),
        *(
            pytest.param(kind, 19, each, marks=slow)
            for kind in ("aligned", "shifted", "uneven")
            for each in ("", "F")
        ),
    ],
)
def test_a_stack_and_its_program_give_the_closed_form(kind, count, each, tmp_path):
    problem = many_experiments.problem(kind, count, each)
    outputs, loss, gradient = many_experiments.exact(problem)
    objective = Objective(taylor(), problem, SETTINGS)
    assert objective.batching.startswith("batch mode")
    in_row = np.hstack(objective.loss_and_gradient(problem.guess))
    assert_near(in_row, [loss, *gradient])
    assert_near(objective.outputs(problem.guess)[problem.weights > 0], outputs)
    residuals, jacobian = objective.residuals_and_jacobian(problem.guess)
    assert_near(2 * residuals @ jacobian, gradient)

    file = tmp_path / "fit.py"
    exported_program(problem, taylor(), SETTINGS, ProcessSetUp({}, None), "fit.npz").write(file)
    program = runpy.run_path(str(file))
    assert len(program["DRIVERS"]) == len(objective.parts)
    assert_near(np.hstack(program["loss_and_gradient"](problem.guess)), in_row, 1e-13)
    assert program["objective"](problem.guess) == pytest.approx(loss, rel=1e-6)
    table = many_experiments.rows(kind, count).query("id == 'e1'")
    simulated = program["simulate"](problem.guess, table["t"], experiment=1)["outputs"]["y"]
    own = problem.experiments[1].own(problem.guess)
    assert_near(simulated, many_experiments.outputs(table, *own))


def test_threads_give_what_one_thread_gives(monkeypatch):
    problem = many_experiments.problem("shifted", 40, "k")
    _, loss, gradient = many_experiments.exact(problem)
    monkeypatch.setattr(batch_driver, "own_cores", lambda: [0, 1, 2])
    monkeypatch.setattr(batch_driver, "_FEWEST_FOR_THREAD", 1)
    objective = Objective(taylor(), problem, SETTINGS)
    on_threads = np.hstack(objective.loss_and_gradient(problem.guess))
    assert len(objective.parts[0].solver.driver().lanes.made) == 3
    assert_near(on_threads, [loss, *gradient])
    monkeypatch.setattr(batch_driver, "own_cores", lambda: [0])
    assert_near(np.hstack(objective.loss_and_gradient(problem.guess)), on_threads, 1e-14)


def test_a_training_step_takes_the_loss_of_its_minibatch():
    problem = many_experiments.problem("uneven", 6, "k")
    members = np.array([4, 0, 2])
    trainer = MinibatchTrainer(taylor(), problem, SETTINGS, 0.01, members)
    assert trainer.batching == "batch mode"
    table = many_experiments.rows("uneven", 6)
    misfits = [
        many_experiments.outputs(rows, *many_experiments.GUESS.values()) - rows["y"]
        for rows in (table[table["id"] == f"e{number}"] for number in members)
    ]
    assert trainer.step(members) == pytest.approx(np.nanmean(np.concatenate(misfits) ** 2))


@pytest.mark.parametrize(
    ("rate", "later"),
    [("k", 1.7e9), ("k + t - t0 - y/k", 5.0)],
)
def test_members_start_at_their_own_times(rate, later):
    elapsed = np.array([0.0, 0.25, 1.0])
    definition = {
        "parameters": {"k": {"guess": 0.5}, "t0": {"column": "t0"}},
        "states": {"y": {"initial": 0, "rate": rate}},
        "data": {"time": "t", "group": "t0"},
        "observe": {"y": "y"},
    }
    starts = np.repeat([0.1, later], 3)
    times = starts + np.tile(elapsed, 2)
    problem = odearena.load(definition, {"t0": starts, "t": times, "y": np.ones(6)})
    objective = Objective(taylor(), problem, SETTINGS)
    assert objective.batching == "batch mode"
    assert_near(objective.outputs(problem.guess)[:, 0], 0.5 * (times - starts), 1e-9)


def test_experiments_that_cannot_share_a_clock_are_looped():
    definition = {
        "parameters": {"k": {"guess": 0.5}},
        "states": {"y": {"initial": 0, "rate": "k*t"}},
        "data": {"time": "t", "group": "id"},
        "observe": {"y": "y"},
    }
    data = {"id": [1, 1, 2, 2], "t": [0, 1, 1e6, 1e6 + 1], "y": np.ones(4)}
    assert Objective(taylor(), odearena.load(definition, data), SETTINGS).batching == "loop"


def test_a_stack_with_its_own_lags_and_starts_a_ramp_and_a_gain_in_the_output():
    """After its lag, y' = u = t, so y = y0 + (t² − lag²) / 2. The gain does not move the state."""
    records = [np.array([0, 1, 2, 3.0]), np.array([0.5, 0.8, 4]), np.array([0, 0.2, 0.4, 0.6, 0.9])]
    definition = {
        "parameters": {
            "gain": {"guess": 2},
            "lag": {"guess": 1, "each": True},
            "y0": {"guess": 30, "each": True},
        },
        "inputs": {"u": {"column": "u", "hold": "linear"}},
        "states": {"y": {"initial": "y0", "rate": "where(t < lag, 0, u)"}},
        "data": {"time": "t", "group": "id"},
        "observe": {"y": "gain*y"},
    }
    t = np.concatenate(records)
    member = np.repeat(range(3), [len(times) for times in records])
    problem = odearena.load(definition, {"id": member, "t": t, "u": t, "y": 60 + t})

    def loss(p):
        gain, lag, y0 = np.array([each.own(p) for each in problem.experiments])[member].T
        return np.mean((gain * (y0 + after(t**2 - lag**2) / 2) - 60 - t) ** 2)

    p = problem.guess * np.linspace(1.05, 1.6, len(problem.guess))
    gradient = [loss(p + 1e-30j * direction).imag / 1e-30 for direction in np.eye(len(p))]
    objective = Objective(taylor(), problem, SETTINGS)
    assert objective.batching == "batch mode"
    assert np.hstack(objective.loss_and_gradient(p)) == pytest.approx([loss(p), *gradient], 1e-8)
