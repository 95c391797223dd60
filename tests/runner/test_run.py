"""`odearena run` and `pytest benches` with the real backends, and what they leave on disk."""

import json
import os
import subprocess
import sys

import pytest
from support import CASES, DECAY_DATA, ROOT, SOLVERS, command, odearena, one_state, rows_of

from odearena.executors.devices import find_gpu
from odearena.programs import runtime

REPLICATES = CASES / "traps" / "replicates.toml"
QUICK = ["run", REPLICATES, "--tol=1e-6", "--measure", "solve", "--device", "cpu", "--out", "out"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """From a folder whose pytest set-up and modules would break any process that took them in."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "conftest.py").write_text("raise SystemExit('conftest')")
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag")
    env = {"PYTEST_ADDOPTS": "--benchmark-skip", "PYTEST_PLUGINS": "no_such_plugin"}
    words = ["run", REPLICATES, "--device", "cpu", "--time-budget", "0", "--out", "out"]
    result = odearena(*words, "--tol=1e-6", "--verbose", cwd=folder, env=env)
    assert result.returncode == 0, result.stderr
    return folder / "out", result


def test_every_row_has_its_time_and_its_error(run):
    rows = rows_of(run[0])
    assert rows.index.tolist() == [(b, m) for b in SOLVERS for m in ("fit", "gradient", "solve")]
    assert set(rows["status"]) == {"ok"}
    assert rows["key"].is_unique
    assert (rows[["median_s", "first_call_s", "rounds"]] > 0).all(axis=None)
    errors = {"solve": "solution_error", "gradient": "gradient_error", "fit": "optimum_gap"}
    for measure, error in errors.items():
        assert rows.xs(measure, level="measure")[error].between(0, 1e-4).all()
    assert rows["recovery_error"].isna().all()  # the problem gives no truth


def test_results_go_to_standard_output_and_progress_to_standard_error(run):
    assert "replicates: gradient, float64, tol 1e-06" in run[1].stdout
    assert "[12/12]" in run[1].stderr
    assert "[12/12]" not in run[1].stdout


def test_a_fit_keeps_its_history(run):
    key = rows_of(run[0]).loc[("scipy-fd", "fit"), "key"]
    stored = json.loads((run[0] / "measurements" / f"{key}.json").read_text())
    history = stored["outcomes"][0]["details"]["fit"]["history"]
    assert history[0] == pytest.approx([1, 0.05037117535, 1], rel=1e-4)
    assert history[-1][2] == pytest.approx(0.4978818, rel=1e-4)


def test_the_run_records_how_it_was_made(run):
    about = json.loads((run[0] / "run.json").read_text())
    assert about["format"] == 1
    assert {"odearena", "jax", "jaxlib", "diffrax", "torch", "scipy"} <= set(about["versions"])
    rows = rows_of(run[0]).xs("gradient", level="measure")
    flagged = {"diffrax-tsit5", "jax-odeint"} if runtime._loop_flag_helps() else set()
    assert set(rows.index[rows["loop_flag"]]) == flagged
    assert set(rows["device_name"]) == {about["machine"]["cpu_name"]}


def test_the_report_shows_its_four_figures(run):
    report = (run[0] / "report.md").read_text()
    figures = list((run[0] / "figures").iterdir())
    assert len(figures) == 4
    for figure in figures:
        assert f"(figures/{figure.name})" in report
        assert figure.read_bytes().startswith(b"\x89PNG")


def test_pytest_benchmark_reads_our_json(run, tmp_path):
    file = run[0] / "benchmark.json"
    entries = json.loads(file.read_text(), parse_constant=pytest.fail)["benchmarks"]
    assert len(entries) == 12
    for entry in entries:
        assert len(entry["stats"]["data"]) == entry["extra_info"]["rounds"]
        assert entry["stats"]["median"] == pytest.approx(entry["extra_info"]["median_s"])
    line = [sys.executable, "-m", "pytest_benchmark", "compare", file]
    compared = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "test_gradient[replicates-jax-odeint-cpu-float64-1e-06]" in compared.stdout


@pytest.mark.slow
def test_repeats_tolerances_and_overwriting(tmp_path):
    words = [*QUICK, "-b", "scipy-fd"]
    assert command(*words, "--repeats", "2", "--tol", "1e-4,1e-8", cwd=tmp_path).returncode == 0
    rows = rows_of(tmp_path / "out").set_index("tol")
    assert rows["processes"].tolist() == [2, 2]
    assert rows.loc[1e-8, "solution_error"] < 1e-2 * rows.loc[1e-4, "solution_error"]
    entry = json.loads((tmp_path / "out" / "benchmark.json").read_text())["benchmarks"][0]
    assert len(entry["extra_info"]["samples_by_process"]) == 2

    refused = command(*words, cwd=tmp_path)
    assert (refused.returncode, len(rows_of(tmp_path / "out"))) == (2, 2)
    assert "--overwrite" in refused.stderr

    (tmp_path / "out" / "mine.txt").write_text("kept")
    assert (
        command(*QUICK, "-b", "jax-odeint", "--stock", "--overwrite", cwd=tmp_path).returncode == 0
    )
    assert rows_of(tmp_path / "out")["loop_flag"].tolist() == [False]
    assert (tmp_path / "out" / "mine.txt").read_text() == "kept"


def test_without_a_gpu_there_is_no_gpu_time(tmp_path):
    words = [
        "run",
        REPLICATES,
        "--device",
        "gpu",
        "--tol=1e-6",
        "--measure",
        "gradient",
        "--out",
        "out",
    ]
    result = command(*words, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    rows = rows_of(tmp_path / "out")
    assert rows["status"].tolist() == ["unavailable", "unavailable", "unsupported", "unavailable"]
    assert rows["median_s"].isna().all()
    assert result.returncode == 1


def test_the_default_is_every_device_that_is_present(tmp_path):
    command("run", REPLICATES, "-b", "jax-odeint", "--measure", "solve", cwd=tmp_path)
    (folder,) = (tmp_path / "results" / "local").iterdir()
    assert rows_of(folder)["device"].tolist() == ["cpu", "gpu"][: 1 + find_gpu("jax").present]


@pytest.mark.slow
def test_a_problem_without_a_solution_says_where_it_fails(tmp_path):
    words = [
        "run",
        CASES / "traps" / "blow-up.toml",
        "--tol=1e-6",
        "--device",
        "cpu",
        "--out",
        "out",
    ]
    result = command(*words, "-b", "scipy-fd", "-b", "jax-odeint", cwd=tmp_path)
    assert result.returncode == 1
    assert "fails at t = 1: y grows without bound" in result.stderr.splitlines()[-1]
    assert set(rows_of(tmp_path / "out")["status"]) == {"failed"}


def test_plain_pytest_runs_the_benches_and_fails_a_wrong_gradient(tmp_path):
    line = [sys.executable, "-m", "pytest", "benches", "-k", "gradient"]
    line += ["--problem", "equilibrium", "--backend", "torchdiffeq-backprop"]
    line += ["--backend", "scipy-fd", f"--benchmark-json={tmp_path / 'b.json'}"]
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    result = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert "1 failed, 1 passed" in result.stdout
    found = [
        each["extra_info"] for each in json.loads((tmp_path / "b.json").read_text())["benchmarks"]
    ]
    assert {each["backend"]: each["status"] for each in found} == {
        "torchdiffeq-backprop": "inaccurate",
        "scipy-fd": "ok",
    }
    assert not any("first_call_s" in each for each in found)


def test_users_text_stays_text(write_problem, tmp_path):
    name, column = "=1+1 [red]$x_ a|b <i>", r"_$\bad{$ y"
    toml = one_state(top='description = "<script> \\u001b[31m"').replace(
        'y = "y"', f"'{column}' = 'y'"
    )
    problem = write_problem(toml, DECAY_DATA.replace("t,y", f"t,{column}"), name)
    result = command("run", problem, "-b", "scipy-fd", "--out", "out", "--verbose", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"{name}: gradient" in result.stdout
    assert set(rows_of(tmp_path / "out")["problem"]) == {f"'{name}"}
    report = (tmp_path / "out" / "report.md").read_text()
    assert r"## =1+1 \[red\]\$x\_ a\|b \<i\>" in report
    assert "<script>" not in report
    assert "\x1b" not in report
    assert len(list((tmp_path / "out" / "figures").iterdir())) == 3
