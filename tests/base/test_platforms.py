"""Windows and macOS. On Linux, these commands run without the calls that those systems lack."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from repositories import LIBRARY, ONCE
from support import DECAY_DATA, ROOT, is_gone, odearena, one_state, rows_of, started, wait_for

HANGING = """
import os, subprocess, sys, time
from pathlib import Path
import numpy as np
from odearena import Backend, Solver

def make(name):
    def build(model, experiment, settings):
        def outputs(p):
            if name == "hangs":
                helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
                time.sleep(1)
                Path("draft").write_text(f"{os.getpid()} {helper.pid}")
                Path("draft").replace("pids")
                time.sleep(600)
            return 2 * np.exp(-p[0] * experiment.times[:, None])
        return Solver(outputs=outputs, loss_and_gradient=None)
    return Backend(name=name, build=build)

BACKENDS = [make(name) for name in os.environ["NAMES"].split()]
"""
RUN = ["run", "model.toml", "-b", "mine.py", "--measure", "solve", "--time-budget", "0"]


@pytest.fixture(autouse=True)
def _without_linux(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "without_linux"), prepend=os.pathsep)


@pytest.fixture
def folder(write_problem, tmp_path):
    write_problem(one_state(), DECAY_DATA)
    (tmp_path / "mine.py").write_text(HANGING)
    return tmp_path


def all_have_ended(folder):
    pids = (folder / "pids").read_text().split()
    wait_for(lambda: all(is_gone(int(pid)) for pid in pids))
    return len(pids) == 2


def test_the_calls_are_really_gone():
    code = "import os; print(hasattr(os, 'sched_setaffinity'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_run_has_its_rows_a_timeout_and_a_note_for_each_measure_that_is_absent(folder):
    done = odearena(*RUN, "--timeout", "10", "--out", "out", cwd=folder, env={"NAMES": "ok hangs"})
    assert done.returncode == 0, done.stderr
    rows = rows_of(folder / "out")
    assert rows["status"].to_dict() == {("hangs", "solve"): "timeout", ("ok", "solve"): "ok"}
    assert rows["call_memory_mb"].isna().all()
    report = (folder / "out" / "report.md").read_text("utf-8")
    assert "cannot measure the memory" in report
    assert "cannot hold a process to cores" in report
    assert all_have_ended(folder)


@pytest.mark.parametrize("how", ["Ctrl-C", pytest.param("a kill", marks=pytest.mark.slow)])
def test_no_process_outlives_the_command(folder, how):
    if how == "Ctrl-C" and sys.platform == "win32":
        pytest.skip("Windows would send it to the tests too")
    command = started(*RUN, "--out", "out", cwd=folder, env={"NAMES": "hangs"})
    wait_for(lambda: (folder / "pids").exists() or command.poll() is not None)
    command.send_signal(signal.SIGINT) if how == "Ctrl-C" else command.kill()
    assert command.wait() == 130 or how != "Ctrl-C"
    assert all_have_ended(folder)


def test_a_time_limit_ends_a_wait():
    code = """
import time
from odearena.execution.limits import Deadline
with (deadline := Deadline(0.1)).kept():
    while True:
        time.sleep(0.01)
print(deadline.has_passed)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"


def test_regress_finds_a_wrong_gradient(repository):
    Path("decay/__init__.py").write_text(LIBRARY.format("2", 1e-3))
    done = odearena(
        "regress", "decay.toml", "-b", "bench.py", *ONCE, "--out", "../out", cwd=repository
    )
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)
    assert found["rows"][0]["checks"]["gradient_error"]["verdict"] == "regressed"
    assert "cannot measure the memory" in " ".join(found["notes"])
