"""`run`, `report`, `export` and the gate on scripts. No verdict here rests on a time."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from repositories import commit, snapshot
from support import CASES, ROOT, command

import odearena
from odearena.measures.of_scripts.target import target_after
from odearena.measures.tuning import Attempt

SCRIPTS = CASES / "scripts"
SIMULATION = """
import numpy as np
from scipy.integrate import solve_ivp

from model import rate

solve_ivp(rate, (0, 3), [1.0, 0.0], t_eval=np.linspace(0, 3, 7), rtol={}, atol=1e-12)
"""
OSCILLATOR = "def rate(t, y):\n    return [y[1], -{} * y[0]]\n"
UNTIMED = ["--time-budget", "0.1", "--threshold", "time=off", "--threshold", "memory=off", "--json"]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    commit(folder, {"src/run.py": SIMULATION.format(1e-8), "src/model.py": OSCILLATOR.format(4)})
    return folder


def rows_of(folder):
    return pd.read_csv(folder / "results.csv").set_index("backend")


def test_a_simulation_is_run_reported_and_resumed(project, no_figures):
    words = ["run", "--script", "src/run.py", "-b", "scipy-lsoda-fd", "--out", "../out"]
    done = command(*words, cwd=project)
    assert done.returncode == 0, done.stderr
    rows = rows_of(project.parent / "out")
    assert rows["status"].to_dict() == {"yours": "ok", "scipy-lsoda-fd": "ok"}
    assert set(rows["measure"]) == {"solve"}
    assert rows.loc["yours", ["tol", "atol"]].tolist() == [1e-8, 1e-12]
    rival = rows.loc["scipy-lsoda-fd"]
    assert rival["atol"] / rival["tol"] == pytest.approx(1e-4)
    assert rival["solution_error"] <= rival["target_error"] == rows.loc["yours", "solution_error"]

    from scipy.integrate import solve_ivp

    t = np.linspace(0, 3, 7)
    own = solve_ivp(lambda t, y: [y[1], -4 * y[0]], (0, 3), [1, 0], t_eval=t, rtol=1e-8, atol=1e-12)
    exact = np.array([np.cos(2 * t), -2 * np.sin(2 * t)])
    error = np.linalg.norm(own.y - exact) / np.linalg.norm(exact)
    assert rows.loc["yours", "solution_error"] == pytest.approx(error, rel=0.05)

    for text in (done.stdout, command("report", "../out", cwd=project).stdout):
        assert "Your solution is right" in text
        assert "for the solve alone, not for the whole step" in " ".join(text.split())
    assert command(*words, "--resume", cwd=project).returncode == 0
    assert rows_of(project.parent / "out")["median_s"].equals(rows["median_s"])


def test_the_gate_gives_each_side_its_own_script_and_modules(project):
    (project / "src" / "run.py").write_text(SIMULATION.format(2e-8))
    (project / "src" / "model.py").write_text(OSCILLATOR.format(16))
    before = snapshot(project)
    done = command("regress", "--script", "src/run.py", *UNTIMED, cwd=project)
    assert snapshot(project) == before
    (row,) = json.loads(done.stdout)["rows"]
    checks = row["checks"]
    assert (done.returncode, row["backend"]) == (1, "yours")
    assert (checks["rtol"]["verdict"], checks["rtol"]["ratio"]) == ("regressed", 2)
    assert checks["atol"]["verdict"] == "unchanged"
    assert checks["rate_evaluations"]["ratio"] > 1.5  # it swings twice as fast


@pytest.mark.slow
def test_a_script_is_tracked_and_bisected(project):
    commit(project, {"notes": "nothing of the solve"})
    culprit = commit(project, {"src/model.py": OSCILLATOR.format(16)})
    commit(project, {"notes": "still nothing"})
    words = ["--script", "src/run.py", *UNTIMED]
    done = command("regress", *words, "--base", "HEAD~1", cwd=project)
    assert done.returncode == 0, done.stdout
    done = command("bisect", "HEAD~3", "HEAD", *words, cwd=project)
    assert culprit[:7] in done.stdout, done.stderr
    for head in ("HEAD~2", "HEAD~1"):
        done = command("track", "../records", *words, "--head", head, cwd=project)
        assert done.returncode == 0, done.stderr
    command("history", "../records", "--out", "../trends", cwd=project)
    history = pd.read_csv(project.parent / "trends" / "history.csv")
    assert set(history["backend"]) == {"yours"}
    assert "rate_evaluations" in history["stepped"].iloc[-1]


@pytest.mark.slow
def test_a_wrong_gradient_is_told_what_to_use(tmp_path):
    backends = ["-b", "diffrax-tsit5", "-b", "diffrax-dopri5-backsolve", "-b", "scipy-lsoda-fd"]
    script = SCRIPTS / "diffrax_at_rest.py"
    done = command("run", "--script", script, *backends, "--out", "out", cwd=tmp_path)
    rows = rows_of(tmp_path / "out")
    assert set(rows.query("status == 'inaccurate'").index) == {"yours", "diffrax-tsit5"}
    assert re.search("Your gradient is wrong.*Use diffrax-dopri5-backsolve", done.stdout, re.S)
    assert "adjoint=BacksolveAdjoint()" in done.stdout


@pytest.mark.slow
def test_a_convolution_keeps_only_the_other_frameworks_out(tmp_path):
    backends = ["-b", "torchdiffeq-backprop", "-b", "diffrax-tsit5"]
    script = SCRIPTS / "torch_images.py"
    done = command("run", "--script", script, *backends, "--out", "out", cwd=tmp_path)
    statuses = rows_of(tmp_path / "out")["status"].to_dict()
    assert statuses == {"yours": "ok", "torchdiffeq-backprop": "ok", "diffrax-tsit5": "unsupported"}
    assert re.search(r"Other frameworks:.*conv", done.stdout)


@pytest.mark.slow
def test_an_exported_field_has_the_scripts_gradient(tmp_path):
    script = SCRIPTS / "diffrax_at_rest.py"
    done = command("export", "--script", script, "-b", "casadi-cvodes", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    printed = subprocess.check_output([sys.executable, "fit.py", "--check"], cwd=tmp_path)
    gradient = json.loads(printed)["gradient"]
    values = gradient.values() if isinstance(gradient, dict) else gradient
    assert np.linalg.norm([*values]) == pytest.approx(1.9999092, rel=1e-4)

    refused = command(
        "export", "--script", script, "-b", "diffrax-tsit5", "--out=b.py", cwd=tmp_path
    )
    assert refused.returncode == 1
    assert not (tmp_path / "b.py").exists()


@pytest.mark.slow
def test_the_manuals_example_in_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "scripts.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names := {})
    assert isinstance(names["script"], odearena.Script)
    (gradient,) = names["script"].gradient.values()
    assert gradient == pytest.approx(-np.exp(-2), rel=1e-5)
    assert names["rows"]["status"].tolist() == ["ok", "ok"]


@pytest.mark.parametrize(
    ("errors", "complaint", "target"),
    [
        ([3e-7], "", 3e-7),
        ([1e-15], "", 1e-12),
        ([2e-3, 4e-5], "", 2e-3),
        ([2e-3, 1.9e-3], "", None),  # a rival with the same fault must not pass
        ([0.5], "the gradient is off", None),
    ],
)
def test_the_target_is_the_error_of_yours_if_that_is_right(errors, complaint, target):
    cell = SimpleNamespace(tol=1e-4, dtype="float64")
    script = SimpleNamespace(call=SimpleNamespace(tolerances=(1e-4, 1e-6)))
    attempts = (Attempt(0, {"error_floor": 1e-16}, error, True, complaint) for error in errors)
    assert target_after(cell, script, lambda tol: next(attempts)) == target


CARELESS = """
import numpy as np
from odearena import Backend, Solver

def build(model, experiment, settings):
    t = experiment.times
    exact = np.column_stack([np.cos(2 * t), -2 * np.sin(2 * t)])
    return Solver(outputs=lambda p: exact * (1 + 30 * settings.rtol), loss_and_gradient=None)

BACKENDS = [Backend(name="careless", build=build)]
"""


def test_a_fast_backend_gets_the_tolerance_at_which_it_is_as_accurate(project, no_figures):
    (project / "careless.py").write_text(CARELESS)
    words = ["run", "--script", "src/run.py", "-b", "careless.py"]
    done = command(*words, "--out", "../out", cwd=project)
    rows = rows_of(project.parent / "out")
    yours = rows.loc["yours", "solution_error"]
    tol = rows.loc["careless", "tol"]
    assert 30 * tol <= yours < 30 * 2.5 * tol
    assert rows.loc["careless", "solution_error"] == pytest.approx(30 * tol, rel=0.05)
    assert "Fastest of all: careless" in done.stdout
    verdict = json.loads(command("compare", "../out", "../out", "--json", cwd=project).stdout)
    assert (verdict["passed"], len(verdict["rows"])) == (True, 2)
    again = command(*words, "--out", "../out", "--resume", cwd=project)
    assert "2 of 2 measurements are done" in again.stderr
    assert rows_of(project.parent / "out")["median_s"].equals(rows["median_s"])
