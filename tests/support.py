"""What several test files share."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
import pytest

from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import builtin_problems, load_problem
from odearena.cli.main import main
from odearena.measures.cell import Cell
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.reference.cache import cached_at_guess

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
FAULTY = ROOT / "tests" / "faulty_backends.py"
# Other people's measurements, which the repository cannot hold.
MEASURED = Path(os.environ.get("ODEARENA_MEASURED", ROOT.parent / "shared" / "cases" / "measured"))
SOLVERS = ["diffrax-tsit5", "jax-odeint", "scipy-fd", "torchdiffeq-adjoint"]
# CI tries these other solvers on every kind of problem. They compile for under a second.
NOTHING_TO_COMPILE = [
    *("casadi-cvodes", "casadi-cvodes-adams", "casadi-cvodes-adjoint", "casadi-rk4"),
    *("diffsol-bdf", "diffsol-bdf-adjoint", "diffsol-tsit45", "heyoka-taylor"),
    *("scipy-lsoda-fd", "scipy-dop853-fd", "scipy-vode-fd"),
    *("torchdiffeq-backprop", "torchdiffeq-seminorm", "torchode-tsit5"),
]
# These take longer, or share most of their code with one above, so most of their tests are slow.
COMPILED = [
    *("diffrax-dopri5-backsolve", "diffrax-kvaerno5", "diffrax-kvaerno5-forward"),
    *("diffrax-tsit5-forward", "diffrax-tsit5-sensitivities", "diffrax-dopri8-fixed"),
    *("casadi-rk4-jit", "diffsol-tsit45-adjoint", "heyoka-taylor-unrolled", "torchdiffeq-rk4"),
    *("cyrk-dop853", "cyrk-lsoda", "numba-dopri5", "numba-dop853"),
    *("torchdiffeq-dopri8", "torchode-tsit5-compiled", "torchode-tsit5-fixed"),
]
NETWORKS = ["pinn-jax", "pinn-torch"]
CORE = ["pendulum", "pinn-pendulum", "pvtol"]

DECAY_DATA = "t,y\n0,2\n1,1.2130613194\n2,0.7357588823\n"  # 2 exp(−t/2)
TEN_DECAYS = """
    [parameters]
    k = { guess = 1.0 }
    [states]
    y = { initial = { column = "y" }, rate = "-k*y" }
    [observe]
    y = "y"
    [data]
    file = "data.csv"
    time = "t"
    group = "id"
"""
TEN_DECAYS_DATA = "id,t,y\n" + "".join(
    f"{k},{t},{(1 + k) * np.exp(-t / 2):.12g}\n" for k in range(10) for t in range(3)
)


def one_state(rate="-k*y", *, initial=2, observe='"y"', k="{ guess = 1 }", top="", extra=""):
    """A problem file for y' = rate. `extra` continues [parameters]."""
    return (
        f"{top}\n[parameters]\nk = {k}\n{extra}\n"
        f'[states]\ny = {{ initial = {initial}, rate = "{rate}" }}\n'
        f'[observe]\ny = {observe}\n[data]\nfile = "data.csv"\ntime = "t"\n'
    )


LINE = (
    one_state("k", initial=0, k="{ guess = 1, truth = 2 }").split("[data]")[0]
    + "[simulate]\ntimes = { from = 0, to = 1, count = 60 }\nnoise = 0.1"
)


def slow_if(values, is_slow):
    """Gives those values of a test's parameter, of which CI leaves some to its weekly run."""
    return [pytest.param(x, marks=[pytest.mark.slow] if is_slow(x) else []) for x in values]


def table(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


def case(folder, name):
    """A problem and its right answers."""
    directory = MEASURED if folder == "measured" else CASES / folder
    if not directory.is_dir():
        pytest.skip("set ODEARENA_MEASURED to a folder with the measured cases")
    expected = json.loads((directory / "expected.json").read_text())[name]
    return load_problem(
        name if name in builtin_problems() else str(directory / f"{name}.toml")
    ), expected


def gradient_error(problem, gradient, expected):
    expected = np.array(list(expected.values()) if isinstance(expected, dict) else expected)
    scale = np.array([abs(each.guess) or 1 for each in problem.parameters])
    return np.linalg.norm((gradient - expected) * scale) / np.linalg.norm(expected * scale)


def objective(problem, backend, tol=1e-8, **options):
    cell = Cell(problem, builtin_backends()[backend], tol=tol, **options)
    runtime.start(cell.backend.load(), "cpu", cell.dtype)
    settings = cell.settings(cached_at_guess(problem).survey.state_scale)
    return Objective(cell.backend.load(), problem, settings)


def command(*words, cwd=".", env=None):
    """The command, in this process, which has its imports behind it."""
    out, err = io.StringIO(), io.StringIO()
    with patch.dict(os.environ, env or {}), chdir(cwd), redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return subprocess.CompletedProcess(words, status, out.getvalue(), err.getvalue())


def odearena(*words, cwd, env=None):
    """The command, in a process of its own."""
    line = [sys.executable, "-m", "odearena", *map(str, words)]
    env = os.environ | (env or {})
    return subprocess.run(line, cwd=cwd, env=env, capture_output=True, text=True, check=False)


@contextmanager
def time_flies_in_a_hang(folder):
    """While a backend that has written to HANG_PIDS lives, each look at the clock finds it 3 h on.

    So limits can be too long for a busy machine to meet, and no test waits for one.
    """
    pids, skipped = Path(folder, "pids"), 0.0

    def monotonic():
        nonlocal skipped
        hung = pids.read_text().split() if pids.exists() else []
        skipped += 1e4 * (bool(hung) and not is_gone(int(hung[0])))
        return time.monotonic() + skipped

    clock = SimpleNamespace(monotonic=monotonic, time=time.time)
    with (
        patch.dict(os.environ, HANG_PIDS=str(pids)),
        patch("odearena.execution.worker.time", clock),
        patch("odearena.runner.cell_runner.time", clock),
    ):
        yield


def rows_of(folder):
    rows = pd.read_csv(Path(folder, "results.csv"), dtype={"reason": str}).fillna({"reason": ""})
    return rows.set_index(["backend", "measure"]).sort_index()


def started(*words, cwd, env=None):
    """The command, left running. Its messages go to the file `said`."""
    with Path(cwd, "said").open("w") as said:
        line = [sys.executable, "-m", "odearena", *map(str, words)]
        env = os.environ | (env or {})
        return subprocess.Popen(line, cwd=cwd, env=env, stdout=said, stderr=said)


def wait_for(condition):
    deadline = time.monotonic() + 600  # only so that a fault does not hang the tests
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def tasks_done(folder):
    journal = Path(folder, "tasks.jsonl")
    return journal.read_bytes().count(b"\n") if journal.exists() else 0


def tables_of(folder):
    return {file.name: file.read_text() for file in Path(folder).glob("*.csv")}
