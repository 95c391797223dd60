"""The measure `train`: the same Adam on the same minibatches, scored by the reference."""

import json
import re
from itertools import islice

import many_experiments
import numpy as np
import pytest
from support import TEN_DECAYS, TEN_DECAYS_DATA, command, rows_of

from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.measures.task import Task, tasks_of
from odearena.measures.train import HeldOutCurve, TimedTraining
from odearena.programs.minibatches import MinibatchTrainer, minibatches, with_held_out

LR, STEPS = 0.05, 6


def losses_of(problem, backend, *, size=3, steps=STEPS, lr=LR, tol=1e-10):
    ref, order = builtin_backends()[backend], minibatches(len(problem.experiments), size)
    batches, settings = list(islice(order, steps)), Cell(problem, ref, tol=tol).settings(1.0)
    trainer = MinibatchTrainer(ref.load(), problem, settings, lr, batches[0])
    return [trainer.step(members) for members in batches], trainer


def by_the_closed_form(problem, size):
    """Adam as Kingma and Ba give it."""
    tables = [
        table
        for _, table in many_experiments.rows(problem.name, len(problem.experiments)).groupby(
            "id", sort=False
        )
    ]

    def loss(p, members):
        misfits = [
            many_experiments.outputs(tables[k], *problem.experiments[k].own(p))
            - tables[k]["y"].to_numpy()
            for k in members
        ]
        every = np.concatenate(misfits)
        return np.mean(every[~np.isnan(every)] ** 2)

    p, m, v, losses = problem.guess, 0, 0, []
    for n, members in enumerate(islice(minibatches(len(tables), size), STEPS), 1):
        g = np.array([loss(p + 1e-30j * e, members).imag / 1e-30 for e in np.eye(len(p))])
        losses.append(loss(p, members))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        p = p - LR * m / (1 - 0.9**n) / (np.sqrt(v / (1 - 0.999**n)) + 1e-8)
    return losses, p


@pytest.mark.parametrize(
    ("backend", "kind", "each", "batching"),
    [
        ("jax-odeint", "uneven", "F", "vmap"),
        ("torchdiffeq-backprop", "uneven", "k", "one batched state"),
        ("torchode-tsit5", "aligned", "", "per-member steps"),
        ("casadi-cvodes-adams", "aligned", "k", "map"),
        ("scipy-lsoda-fd", "uneven", "", "loop"),
    ],
)
def test_each_backend_takes_adams_steps(backend, kind, each, batching):
    problem = many_experiments.problem(kind, 7, each)
    losses, trainer = losses_of(problem, backend)
    wanted, p = by_the_closed_form(problem, 3)
    assert trainer.batching == batching
    np.testing.assert_allclose(losses, wanted, rtol=1e-6)
    np.testing.assert_allclose(trainer.state()[0], p, rtol=1e-5)


@pytest.mark.parametrize("backend", ["jax-odeint", "torchdiffeq-backprop", "scipy-fd"])
def test_training_keeps_to_bounds_and_to_the_log_scale(backend, make_problem):
    toml = """
        [parameters]
        a = { guess = 1, max = 1.15 }
        b = { guess = 100, scale = "log" }
        [states]
        y = { initial = 0, rate = "a + b" }
        [observe]
        y = "y"
        [data]
        file = "data.csv"
        time = "t"
        group = "id"
    """
    problem = make_problem(toml, "id,t,y\n1,0,0\n1,1,1e6\n2,0,0\n2,1,1e6\n")
    _, trainer = losses_of(problem, backend, steps=2, lr=0.1)
    np.testing.assert_allclose(trainer.state()[0], [1.15, 100 * np.exp(0.2)], rtol=1e-3)


def test_an_epoch_draws_each_experiment_once_and_none_that_is_held_out():
    split = with_held_out(many_experiments.problem("aligned", 10, each="k"))
    names = [[each.name for each in own.experiments] for own in (split, split.held_out)]
    assert names[1] == ["e4", "e9"] and sorted(names[0] + names[1]) == [f"e{k}" for k in range(10)]
    assert [each.name for each in split.held_out.parameters] == ["k[e4]", "k[e9]", "c", "F"]
    first, second = np.reshape(list(islice(minibatches(8, 4), 4)), (2, 8))
    assert sorted(first) == sorted(second) == [*range(8)] and (first != second).any()


@pytest.mark.slow
def test_jax_and_torch_follow_the_same_losses_on_the_hybrid_model():
    problem = with_held_out(load_problem("hybrid"))
    options = {"size": 16, "steps": 20, "lr": 0.01, "tol": 1e-9}
    in_jax, in_torch = (
        losses_of(problem, name, **options)[0] for name in ("jax-odeint", "torchdiffeq-backprop")
    )
    np.testing.assert_allclose(in_jax, in_torch, rtol=1e-6)
    assert in_jax[-1] < in_jax[0] / 2


DECAYS = f"score = []{TEN_DECAYS}"
FAULTS = """
import numpy as np
from odearena import Backend, Solver

def variant(name, factor):
    def build(model, experiment, settings):
        t, y0 = experiment.times[experiment.rows, None], experiment.inputs[0]

        def loss_and_gradient(p, readings, weights):
            y = y0 * np.exp(-p[0] * t)
            misfits = weights * (y - readings)
            slope = (-2 * misfits * t * y).sum() * factor(p[0])
            return (misfits * (y - readings)).sum(), np.array([slope])

        return Solver(outputs=lambda p: y0 * np.exp(-p[0] * t), loss_and_gradient=loss_and_gradient)

    return Backend(name=name, build=build)

BACKENDS = [
    variant("right", lambda k: 1),
    variant("scaled", lambda k: 2),  # which Adam itself would not notice
    variant("wrong-later", lambda k: 1 if k > 0.9 else 1.5),
    variant("lost", lambda k: 1 if k > 0.9 else np.nan),
]
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for name, text in (
        ("decays.toml", DECAYS),
        ("data.csv", TEN_DECAYS_DATA),
        ("faults.py", FAULTS),
    ):
        (folder / name).write_text(text)
    words = ["-b", "faults.py", "-b", "torchdiffeq-backprop", "--measure=train", "--out=out"]
    words += ["--steps=24", "--lr=0.02", "--minibatch=4", "--max-steps=500"]
    done = command("run", "decays.toml", *words, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, rows_of(folder / "out").droplevel("measure"), done.stdout


def test_the_row_has_the_references_held_out_loss_and_the_time_to_the_target(trained):
    folder, rows, _ = trained
    row = rows.loc["torchdiffeq-backprop"]

    def held_out(k):  # of the fifth and the tenth experiment
        t = np.arange(3)
        return np.mean(np.square(np.outer([5, 10], np.exp(-k * t) - np.exp(-t / 2))))

    assert (row["status"], row["iterations"], row["minibatch"], row["rounds"]) == ("ok", 24, 4, 23)
    assert row["initial_held_out_loss"] == pytest.approx(held_out(1.0), rel=1e-6)
    assert row["target_loss"] == pytest.approx(held_out(1.0) / 100, rel=1e-6)
    assert row["held_out_loss"] == pytest.approx(rows.loc["right", "held_out_loss"], rel=1e-3)
    assert held_out(0.52) < row["held_out_loss"] < held_out(0.7)  # a step is 0.02 at most
    assert np.isnan(row["time_to_target_s"]) == (row["held_out_loss"] > row["target_loss"])
    assert row["peak_memory_mb"] > 0 and row["first_call_s"] > 0
    assert (folder / "out" / "figures" / "decays-train.png").exists()


def test_a_training_by_a_wrong_gradient_does_not_win(trained):
    _, rows, printed = trained
    assert rows.loc[["scaled", "wrong-later"], "status"].tolist() == ["inaccurate"] * 2
    assert rows.loc["wrong-later", "reason"].startswith("in step 24, the gradient is off by")
    assert (
        rows.loc["lost", "status"] == "failed"
        and "--lr may be too high" in rows.loc["lost", "reason"]
    )
    assert re.search(r"Use (right|torchdiffeq-backprop) at tol .* training steps", printed)


def test_the_target_is_met_at_the_first_step_within_it_and_the_gate_sees_the_loss(
    trained, no_figures
):
    folder, *_ = trained
    (folder / "right.py").write_text(FAULTS + "BACKENDS = BACKENDS[:1]")
    for out, steps, lr in (("short", 10, 0.02), ("long", 24, 0.02), ("slow", 24, 0.001)):
        words = ["--measure=train", f"--steps={steps}", f"--lr={lr}", "--minibatch=8"]
        words += ["--target-loss=1.2", "--out", out]
        command("run", "decays.toml", "-b", "right.py", *words, cwd=folder)
    (row,) = rows_of(folder / "long").to_dict("records")
    (stored,) = (folder / "long" / "measurements").glob("*.json")
    (outcome,) = json.loads(stored.read_text())["outcomes"]
    clock, losses = np.array(outcome["details"]["training"]["held_out"])
    reached = int(np.argmax(losses <= 1.2))
    assert 0 < row["steps_to_target"] < 24 and clock[reached] == pytest.approx(
        row["time_to_target_s"], 1e-5
    )
    spent = outcome["details"]["training"]["minibatch"][0]
    assert clock[reached - 1 : reached + 1].tolist() == spent[int(row["steps_to_target"]) - 2 :][:2]
    verdict = json.loads(command("compare", "long", "short", "--json", cwd=folder).stdout)
    assert "after different numbers of steps" in json.dumps(verdict)
    verdict = command("compare", "long", "slow", "--json", cwd=folder).stdout
    assert "with another --lr or --minibatch" in verdict and "training.lr" in verdict
    verdict = command("compare", "out", "long", "--json", cwd=folder).stdout
    assert "minibatches of 4 → 8" in str(json.loads(verdict)["notes"])


def test_a_held_out_experiment_without_a_solution_gives_no_target(make_problem):
    toml = DECAYS.replace("-k*y", "k*y^2/19.5")  # from 10, it has a pole before t = 2
    cell = Cell(make_problem(toml, TEN_DECAYS_DATA), builtin_backends()["scipy-lsoda-fd"])
    training = TimedTraining(solver_builder(cell, 1.0))
    training.step(lambda step: step(), checked=True)
    found = HeldOutCurve(training, deadline=np.inf).columns()
    assert found["initial_held_out_loss"] == np.inf
    assert found["target_loss"] is None and found["time_to_target_s"] is None


def test_one_long_record_among_short_ones_is_not_the_length_of_every_step(make_problem):
    long = "".join(f"long,{t},{np.exp(-t / 2)}\n" for t in np.linspace(0, 2, 400))
    problem = make_problem(DECAYS, TEN_DECAYS_DATA + long)
    assert losses_of(problem, "torchode-tsit5", steps=1)[1].batching == "loop"


def test_a_row_of_several_experiments_has_a_definition_of_its_own(make_problem):
    ref = builtin_backends()["scipy-fd"]
    for problem, definition in (
        (make_problem(DECAYS, TEN_DECAYS_DATA), 3),
        (load_problem("pendulum"), 2),
    ):
        assert Task(Cell(problem, ref), "gradient").identity()["definition"] == definition


def test_training_is_measured_unasked_only_where_there_is_no_fit(make_problem):
    ref = builtin_backends()["scipy-fd"]

    def by_default(problem):
        return [task.measure for task in tasks_of(Cell(problem, ref))]

    assert by_default(make_problem(DECAYS, TEN_DECAYS_DATA)) == ["gradient", "solve", "train"]
    scored = make_problem(DECAYS.replace("score = []", ""), TEN_DECAYS_DATA)
    assert by_default(scored) == ["gradient", "solve", "fit"]
    single = Task(Cell(load_problem("pendulum"), ref), "train")
    assert "needs several experiments" in single.obstacle()
    done = command("run", "pendulum", "--minibatch=4")
    assert (done.returncode, done.stderr.count("add --measure train")) == (2, 1)


def test_a_long_training_tells_how_far_it_is_and_stops_before_its_time_is_up(
    trained, no_figures, monkeypatch
):
    folder, *_ = trained
    # The worker's clock goes on by 100 s at each look.
    clock = "import itertools, odearena.timing.timer as t\n"
    clock += "t.perf_counter = itertools.count(0, 100).__next__\n"
    (folder / "late.py").write_text(
        FAULTS
        + clock
        + "import odearena.timing.process as p\np.perf_counter = lambda: 0\nBACKENDS = BACKENDS[:1]"
    )
    monkeypatch.setattr("odearena.runner.cell_runner._TELL_EVERY_S", 0)
    words = ["-b", "late.py", "--measure=train", "--steps=40", "--timeout=1000", "--out=late"]
    done = command("run", "decays.toml", *words, cwd=folder)
    (row,) = rows_of(folder / "late").to_dict("records")
    assert row["status"] == "ok" and 2 < row["iterations"] < 12
    assert row["reason"].startswith(f"it took {row['iterations']} of its 40 steps; raise --timeout")
    assert "decays right train: step 2 of 40, loss " in done.stderr
