"""Exported programs: they need no odearena, and give the backend's gradient."""

import ast
import importlib
import json
import os
import subprocess
import sys
from functools import partial

import many_experiments
import numpy as np
import pytest
import torch
from support import CASES, FAULTY, ROOT, command, objective, one_state

from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.measures.cell import Cell
from odearena.programs.export.program import program_text
from odearena.reference.cache import cached_at_guess

WITH_A_PROGRAM = [name for name, ref in builtin_backends().items() if ref.has_program]
DOSES = str(ROOT / "examples" / "doses.toml")


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """The program's own functions, in this process, which has the libraries' imports behind it."""

    def load(problem, backend, tol=1e-8):
        ref = builtin_backends()[backend]
        settings = Cell(problem, ref, tol=tol).settings(cached_at_guess(problem).survey.state_scale)
        (tmp_path / "fit.py").write_text(program_text(problem, ref.load(), settings, {}, None))
        monkeypatch.syspath_prepend(tmp_path)
        sys.modules.pop("fit", None)
        return vars(importlib.import_module("fit"))  # torch.compile looks the module up

    return load


def without_odearena(file, *words):
    start = "import runpy, sys; sys.modules['odearena'] = None; del sys.argv[0]\n"
    line = [sys.executable, "-c", start + "runpy.run_path(sys.argv[0], run_name='__main__')"]
    done = subprocess.run([*line, file, *words], capture_output=True, text=True, check=True)
    return json.loads(done.stdout[done.stdout.index("{") :])


def test_every_jax_torch_and_scipy_solver_and_casadi_has_a_program():
    libraries = ("jax", "diffrax", "torchdiffeq", "torchode", "scipy", "casadi")
    assert [name for name in builtin_backends() if name.startswith(libraries)] == WITH_A_PROGRAM


QUICK = {
    *(("pvtol", name) for name in ("diffrax-tsit5-forward", "scipy-lsoda-fd", "torchode-tsit5")),
    *(
        ("hybrid:n=4:width=3", name)
        for name in ("torchdiffeq-adjoint", "casadi-cvodes", "scipy-fd")
    ),
    *((DOSES, name) for name in ("torchdiffeq-backprop", "casadi-cvodes-adjoint", "scipy-fd")),
    ("pendulum", "jax-odeint"),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in QUICK))
        for name in ("pendulum", "pvtol", "hybrid:n=4:width=3", DOSES)
        for backend in WITH_A_PROGRAM
        if (pair := (name, backend))[0] != DOSES
        or "backwards" not in builtin_backends()[backend].load().caveat
    ],
    ids=os.path.basename,
)
def test_a_program_gives_the_backends_own_gradient(name, backend, exported):
    """At so loose a tolerance, any other call of the library would give another."""
    problem = load_problem(name)
    wanted = np.hstack(objective(problem, backend, tol=1e-4).loss_and_gradient(problem.guess))
    found = np.hstack(exported(problem, backend, 1e-4)["loss_and_gradient"](problem.guess))
    np.testing.assert_allclose(found, wanted, atol=1e-8 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("backend", "kind", "each"),
    [
        ("diffrax-tsit5", "uneven", "k"),
        ("jax-odeint", "aligned", "k"),
        ("torchdiffeq-seminorm", "uneven", "k"),
        ("torchode-tsit5", "shifted", "k"),
        ("casadi-cvodes-adams", "aligned", "k"),
        ("casadi-cvodes-adams", "uneven", "F"),
        ("scipy-lsoda-fd", "aligned", ""),
        ("scipy-fd", "uneven", "k"),
    ],
)
def test_with_ramps_doses_and_own_parameters_it_gives_the_closed_form(
    backend, kind, each, exported
):
    problem = many_experiments.problem(kind, 8 if "lsoda" in backend else 3, each)
    _, loss, gradient = many_experiments.exact(problem)
    found = exported(problem, backend, 1e-9)["loss_and_gradient"](problem.guess)
    np.testing.assert_allclose(
        np.hstack(found), [loss, *gradient], atol=1e-5 * np.abs(gradient).max()
    )


@pytest.mark.parametrize(
    "backend", ["torchode-tsit5", "casadi-cvodes-adams", "scipy-fd", "jax-odeint"]
)
def test_every_array_operation_is_written_out_rightly(backend, exported):
    problem = load_problem(str(ROOT / "tests" / "array_model.py"))
    right = cached_at_guess(problem)
    loss, gradient = exported(problem, backend, 1e-9)["loss_and_gradient"](problem.guess)
    assert right.loss.error(loss) < 1e-6 and right.gradient.error(gradient) < 1e-4


@pytest.mark.parametrize(
    "rate",
    [
        "-(k - (y - 1))/(2/(k + y)) - -y^2 - (-y)^2 + 2^-y - (k^y)^2",
        "where(1 < y <= 1.9, -sqrt(abs(y)), min(k, y) - max(y, 2*k))*sign(k)",
        "atan2(y, 2) - t*log10(y)",
    ],
)
@pytest.mark.parametrize("backend", ["torchdiffeq-backprop", "casadi-cvodes", "scipy-fd"])
def test_an_expression_keeps_its_meaning(rate, backend, exported, make_problem):
    problem = make_problem(one_state(rate), "t,y\n0,2\n0.01,1\n")
    rate_of = exported(problem, backend)["rate"]
    tensor = partial(torch.tensor, dtype=torch.float64)
    array = {"torchdiffeq-backprop": tensor, "scipy-fd": np.array}.get(backend)
    if array is None:
        from casadi import DM as array
    for y in (0.7, 1.5):
        wanted = problem.model.functions("numpy").rate(
            0.3, np.array([y]), np.empty(0), problem.guess
        )
        found = rate_of(0.3, array([y]), array([0.0] * 0), array([1.0]))
        assert float(found[0]) == pytest.approx(wanted[0], rel=1e-12)


@pytest.mark.parametrize("rate", ["k/(1 + exp(-200*(t - 5)))", "1/(1 + (k/y)^2)"])
def test_a_rate_that_is_finite_by_way_of_infinity_stays_so(rate, exported, make_problem):
    problem = make_problem(one_state(rate), "t,y\n0,2\n0.01,1\n")
    with np.errstate(all="ignore"):
        assert exported(problem, "scipy-fd")["rate"](0.0, np.zeros(1), [], [1.0])[0] == 0


def test_the_command_writes_a_program_that_checks_and_fits_without_odearena(tmp_path):
    file, expected = tmp_path / "fit.py", json.loads((CASES / "core" / "expected.json").read_text())
    done = command("export", "pendulum", "-b", "scipy-lsoda-fd", "--tol=1e-9", "--out", file)
    assert done.returncode == 0, done.stderr
    # As confirmed in 30-digit arithmetic.
    assert without_odearena(file, "--check")["gradient"] == pytest.approx(
        {"b": 3.1703867315446, "c": -12.722243895684}, rel=1e-5
    )
    assert without_odearena(file)["parameters"] == pytest.approx(
        expected["pendulum"]["optimum"], 1e-4
    )
    assert "theta, omega = y" in file.read_text()
    again = command("export", "pendulum", "-b", "scipy-fd", "--out", file)
    assert again.returncode == 2 and "add --overwrite" in again.stderr


def test_a_program_with_a_wrong_gradient_is_not_written(tmp_path):
    (file := tmp_path / "fit.py").write_text("# an earlier one")
    done = command("export", "equilibrium", "-b", "diffrax-tsit5", "--out", file, "--overwrite")
    assert (done.returncode, file.read_text()) == (1, "# an earlier one")
    assert "since the program is wrong: the gradient is off by" in done.stderr


def test_a_program_that_cannot_be_checked_is_written_only_on_demand(tmp_path, write_problem):
    blows_up = write_problem(one_state("k*y^2"), "t,y\n0,2\n1,1\n")
    words = ["export", blows_up, "-b", "scipy-fd"]
    done = command(*words, cwd=tmp_path)
    assert (done.returncode, (tmp_path / "fit.py").exists()) == (1, False)
    assert "cannot be checked: there is no reference" in done.stderr
    assert command(*words, "--no-check", cwd=tmp_path).returncode == 0
    assert (tmp_path / "fit.py").exists()


IMPORTER = """
import os, sys, warnings
import jax, numpy, scipy.integrate, scipy.optimize, torch, torchdiffeq
from jax.experimental import ode

def settings():
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    of_libraries = jax.config.jax_enable_x64, torch.get_default_dtype(), numpy.geterr()
    return cores, dict(os.environ), list(warnings.filters), *of_libraries

jax.devices()
before = settings()
for name in sys.argv[1:]:
    program = __import__(name)
    assert settings() == before, name
    print(*program.loss_and_gradient(program.GUESS)[1])
    assert settings() == before, name
"""


def test_importing_a_program_leaves_the_process_as_it_was(tmp_path, write_problem):
    problem = load_problem(str(write_problem(one_state(), "t,y\n0,2\n1,1\n")))
    names = []
    for backend in ("jax-odeint", "torchdiffeq-backprop", "scipy-lsoda-fd"):
        ref = builtin_backends()[backend]
        settings = Cell(problem, ref, tol=1e-11).settings(1.0)
        names.append(backend.replace("-", "_"))
        text = program_text(problem, ref.load(), settings, {"EQX_ON_ERROR": "nan"}, 1)
        (tmp_path / f"{names[-1]}.py").write_text(text)
    line = [sys.executable, "-c", IMPORTER, *names]
    found = subprocess.check_output(line, cwd=tmp_path, text=True).split()
    y = 2 / np.e  # so closely, that each must have worked in float64
    assert [*map(float, found)] == pytest.approx([-(y - 1) * y] * 3, rel=1e-8)


HOSTILE = """
description = "\\"\\"\\"; raise SystemExit(9) #"
[parameters]
lambda = { guess = 0.4, each = true }
np = { guess = 1 }
"ﬁ" = { guess = 1 }
fi = { guess = 2 }
"x²" = { guess = 1 }
[define]
p = "lambda*np*ﬁ*x²/fi"
[states]
math = { initial = 2, rate = "-p*math*abs(np)" }
[observe]
"y'); raise SystemExit(9) #" = "math"
[data]
file = "data.csv"
time = "t"
group = "id"
"""


def test_users_names_and_text_stay_text(write_problem, tmp_path):
    group = "a'] + [exit(9)] + ['{{ 1 }} \\ " + "long " * 30 + "end"
    data = "id,t,y'); raise SystemExit(9) #\n" + "".join(f"{group},{t},1\n" for t in (0, 1))
    source = write_problem(HOSTILE, data, name='"""\nexit(9) #')
    problem, file = load_problem(str(source)), tmp_path / "fit.py"
    assert command("export", source, "-b", "scipy-fd", "--tol=1e-9", "--out", file).returncode == 0
    found, right = without_odearena(file, "--check"), cached_at_guess(problem)
    assert found["problem"] == problem.name
    assert found["gradient"] == pytest.approx(problem.named(right.gradient.value), rel=1e-5)
    called = {
        n.func.id
        for n in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)
    }
    assert "exit" not in called


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pendulum", "-b", "numba-dopri5"], "numba-dopri5: has no program to export; these have"),
        (["pendulum", "-b", "pinn-jax"], "pinn-jax: has no program to export"),
        (["pendulum", "-b", FAULTY], "has no program to export"),
        (["pendulum", "-b", "scipy-fd", "--dtype=float32"], "it computes in float64 only"),
        ([CASES / "hard" / "fitted-switch.toml", "-b", "scipy-fd"], "jumps at a fitted time"),
    ],
)
def test_what_has_no_program_says_so(words, message, tmp_path):
    done = command("export", *words, cwd=tmp_path)
    assert (done.returncode, [*tmp_path.iterdir()]) == (2, []) and message in done.stderr
