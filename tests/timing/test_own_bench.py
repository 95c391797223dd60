"""A user's own benches, written with the methods of `Trial`, under plain pytest."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, TEN_DECAYS, TEN_DECAYS_DATA

CLOSED_FORM = """
import numpy as np
from odearena import Backend, Solver

def build(model, experiment, settings):
    t, y0 = experiment.times[experiment.rows, None], experiment.inputs[0]

    def loss_and_gradient(p, readings, weights):
        y = y0 * np.exp(-p[0] * t)
        misfits = weights * (y - readings)
        return (misfits * (y - readings)).sum(), np.array([(-2 * misfits * t * y).sum()])

    return Solver(outputs=lambda p: y0 * np.exp(-p[0] * t), loss_and_gradient=loss_and_gradient)

BACKENDS = [Backend(name="closed-form", build=build)]
"""
BENCHES = {
    "solve": """
import sys

def test_right(trial):
    guesses, callers = [], []

    def call(objective):
        guesses.append(trial.guess[0])
        callers.append(sys._getframe(1).f_globals["__name__"])
        return objective.outputs(trial.guess)

    trial.score_outputs(trial.time(call))
    assert len(set(guesses)) > 3 and guesses[0] == 1
    assert "pytest_benchmark.fixture" in callers  # with nothing of the harness in between

def test_wrong(trial):
    trial.score_outputs(trial.time(lambda objective: 1.5 * objective.outputs(trial.guess)))
""",
    "gradient": """
def test_at_the_guess(trial):
    trial.score_gradient(*trial.time(lambda objective: objective.loss_and_gradient(trial.guess)))

def test_at_points(trial):
    trial.score_gradients(trial.time_at_points(lambda objective, p: objective.loss_and_gradient(p)))
""",
    "fit": "def test_fit(trial): trial.score_fit(trial.time_fit())",
    "train": "def test_train(trial): trial.score_training(trial.time_training())",
}


def test_each_way_to_time_and_score_records_its_row(tmp_path, write_problem):
    fitted = write_problem(TEN_DECAYS, TEN_DECAYS_DATA, "fitted")
    trained = write_problem("    score = []" + TEN_DECAYS, TEN_DECAYS_DATA, "trained")
    (tmp_path / "closed.py").write_text(CLOSED_FORM)
    (benches := tmp_path / "benches").mkdir()
    conftest = (ROOT / "benches" / "conftest.py").read_text()
    few_rounds = "from odearena.timing import bench\nbench.WARM_S = 0.01\n"
    (benches / "conftest.py").write_text(conftest + few_rounds)
    for measure, text in BENCHES.items():
        (benches / f"test_{measure}.py").write_text(text)

    line = [sys.executable, "-m", "pytest", "benches", "-k", "fitted or test_train"]
    line += [f"--problem={fitted}", f"--problem={trained}", "--backend=closed.py"]
    line += ["--benchmark-json=rows.json"]
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    done = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert "1 failed, 5 passed" in done.stdout, done.stdout + done.stderr

    benchmarks = json.loads((tmp_path / "rows.json").read_text())["benchmarks"]
    assert min(entry["stats"]["rounds"] for entry in benchmarks) >= 3
    rows = {entry["name"].partition("[")[0]: entry["extra_info"] for entry in benchmarks}
    wrong = rows.pop("test_wrong")
    assert (wrong["status"], wrong["solution_error"]) == ("inaccurate", pytest.approx(0.5))
    assert [row["status"] for row in rows.values()] == ["ok"] * 5
    t = np.arange(3)
    loss = np.mean(np.outer(np.arange(1, 11), np.exp(-t) - np.exp(-t / 2)) ** 2)
    assert rows["test_at_the_guess"]["loss"] == pytest.approx(loss)
    assert rows["test_at_points"]["loss"] == pytest.approx(loss)
    assert rows["test_at_points"]["points"] > 1
    assert rows["test_fit"]["optimum_gap"] < 1e-4
    assert rows["test_train"]["iterations"] == 300
