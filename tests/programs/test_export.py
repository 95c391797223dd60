"""Exported programs: they need no odearena, and give the row's gradient and steps."""

import ast
import importlib
import io
import itertools
import json
import subprocess
import sys

import many_experiments
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from support import CASES, FAULTY, ROOT, case, command, gradient_error, objective, one_state

import odearena
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.measures.cell import Cell
from odearena.programs import runtime
from odearena.programs.export.program import ProcessSetUp, exported_program
from odearena.reference.cache import cached_at_guess

SOLVERS = [name for name, ref in builtin_backends().items() if not ref.is_network]
DOSES = str(ROOT / "examples" / "doses.toml")
# One for each library. The others compile for seconds.
QUICK = ["torchdiffeq-seminorm", "torchode-tsit5", "scipy-lsoda-fd", "casadi-cvodes"]
QUICK += ["diffsol-bdf", "heyoka-taylor"]
NUMBERS = itertools.count()


def each_solver(*quick):
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in SOLVERS]


def program_of(problem, backend, tol=1e-8, set_up=None, name="fit"):
    ref = builtin_backends()[backend]
    settings = Cell(problem, ref, tol=tol).settings(cached_at_guess(problem).survey.state_scale)
    set_up = set_up or ProcessSetUp({}, None)
    return exported_program(problem, ref.load(), settings, set_up, f"{name}.data.npz")


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """The program's own names, in this process, which has the libraries' imports behind it."""

    def load(problem, backend, tol=1e-8):
        runtime.start(builtin_backends()[backend].load(), "cpu", "float64")
        name = f"fit_{next(NUMBERS)}"
        program_of(problem, backend, tol, name=name).write(tmp_path / f"{name}.py")
        monkeypatch.syspath_prepend(tmp_path)
        return vars(importlib.import_module(name))  # torch.compile looks the module up

    return load


def without_odearena(file, *words):
    start = "import runpy, sys; sys.modules['odearena'] = None; del sys.argv[0]\n"
    line = [sys.executable, "-c", start + "runpy.run_path(sys.argv[0], run_name='__main__')"]
    done = subprocess.run([*line, file, *words], capture_output=True, text=True, check=True)
    return json.loads(done.stdout[done.stdout.index("{") :])


def assert_as_its_row(problem, backend, program, tol):
    row = objective(problem, backend, tol=tol)
    wanted = np.hstack(row.loss_and_gradient(problem.guess))
    found = np.hstack(program["loss_and_gradient"](problem.guess))
    np.testing.assert_allclose(found, wanted, atol=1e-12 * np.abs(wanted).max())
    if row.work().steps:
        assert sum(driver.steps for driver in program["DRIVERS"]) == row.work().steps
    return found[1:]


def test_every_solver_is_written_as_plain_python_without_odearena(tmp_path):
    """Nothing is compiled for this. Ruff finds a name that is missing, unused or repeated."""
    problems = [many_experiments.problem("uneven", 3, "k"), case("hard", "fitted-switch")[0]]
    for (number, problem), backend in itertools.product(enumerate(problems), SOLVERS):
        assert builtin_backends()[backend].has_program
        text = program_of(problem, backend).text
        assert "import odearena" not in text and "from odearena" not in text
        (tmp_path / f"{backend}-{number}.py").write_text(text, encoding="utf-8")
    line = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", "--no-cache", "."]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("backend", each_solver(*QUICK, "jax-odeint"))
def test_on_uneven_experiments_it_gives_its_rows_gradient_and_simulates(backend, exported):
    """At so loose a tolerance, any other call of the library would give another gradient."""
    problem = many_experiments.problem("uneven", 3, "k")
    program = exported(problem, backend, 1e-5)
    assert_as_its_row(problem, backend, program, 1e-5)
    last = problem.experiments[-1]
    simulated = program["simulate"](problem.guess, last.times[last.rows], experiment=2)
    outputs, *_ = many_experiments.exact(problem)
    assert simulated["outputs"]["y"] == pytest.approx(outputs.ravel()[-len(last.rows) :], rel=1e-3)


@pytest.mark.parametrize("backend", each_solver(*QUICK))
def test_across_a_fitted_switch_it_gives_its_rows_gradient(backend, exported):
    problem, expected = case("hard", "fitted-switch")
    # This adjoint's first step after each reading starts from a stale slope, at a cost of 100 tol.
    tol = 1e-8 if backend == "diffsol-tsit45-adjoint" else 1e-6
    gradient = assert_as_its_row(problem, backend, exported(problem, backend, tol), tol)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("backend", SOLVERS)
@pytest.mark.parametrize("name", ["pvtol", "hybrid:n=4:width=3"])
def test_on_stepped_inputs_and_a_network_it_gives_its_rows_gradient(name, backend, exported):
    problem = load_problem(name)
    assert_as_its_row(problem, backend, exported(problem, backend, 1e-4), 1e-4)


def test_it_groups_experiments_as_its_row_does(exported):
    """Two are far longer than the others, and so make a stack of their own."""
    rows = [(name, t, 1.0) for name, count in enumerate((3, 40, 4, 41)) for t in range(count)]
    data = "id,t,y\n" + "".join(f"{name},{t / 10},{y}\n" for name, t, y in rows)
    definition = {
        "parameters": {"k": {"guess": 0.5, "each": True}},
        "states": {"y": {"initial": 2, "rate": "-k*y"}},
        "data": {"time": "t", "group": "id"},
        "observe": {"y": "y"},
    }
    problem = odearena.load(definition, pd.read_csv(io.StringIO(data)))
    program = exported(problem, "torchode-tsit5", 1e-6)
    assert len(program["DRIVERS"]) == 2
    assert_as_its_row(problem, "torchode-tsit5", program, 1e-6)
    rates = np.array([1.0, 2.0, 3.0, 4.0])
    for number, count in enumerate((3, 40, 4, 41)):
        simulated = program["simulate"](rates, experiment=number)
        assert simulated["times"] == pytest.approx(np.arange(count) / 10)
        exact = 2 * np.exp(-rates[number] * simulated["times"])
        assert simulated["states"]["y"] == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("backend", each_solver(*QUICK))
def test_it_simulates_between_the_readings(backend, exported, make_problem):
    toml = one_state("u - k*y", extra='[inputs]\nu = { column = "u", hold = "step" }')
    program = exported(make_problem(toml, "t,u,y\n0,0,2\n1,3,1\n2,5,2\n"), backend)
    times = np.array([2.0, 0.25, 1.0, 1.5, 0.25])
    exact = 2 * np.exp(-2 * times) - 1.5 * np.expm1(-2 * np.maximum(times - 1, 0))
    assert program["simulate"]([2], times)["states"]["y"] == pytest.approx(exact, rel=1e-5)
    for outside in (-1.0, 2.5):
        with pytest.raises(ValueError, match=r"known from t = 0.0 to 2.0"):
            program["simulate"]([2], [outside])


def test_it_simulates_past_the_readings_until_an_input_switches(exported, make_problem):
    toml = one_state("u - k*y", extra='[inputs]\nu = { column = "u", hold = "step" }')
    program = exported(make_problem(toml, "t,u,y\n0,0,2\n1,0,1\n4,5,\n"), "scipy-fd")
    assert program["simulate"]([1], [3.5])["outputs"]["y"] == pytest.approx(2 * np.exp(-3.5), 1e-5)
    with pytest.raises(ValueError, match=r"to 4.0"):
        program["simulate"]([1], [4.5])


WITH_PRIORS = """
[parameters]
k = { guess = 0.8, min = 0.1, prior = { distribution = "log-normal", mean = -1, sd = 0.5 } }
s = { guess = 0.3, min = 0, prior = { distribution = "gamma", shape = 2, scale = 0.2 } }
[states]
y = { initial = 2, rate = "-k*y" }
[observe]
y = { model = "y", sigma = "s" }
[data]
file = "data.csv"
time = "t"
"""


def minus_log_posterior(k, s):
    of_k = stats.lognorm(0.5, scale=np.exp(-1))
    readings = stats.norm(2 * np.exp(-k * np.arange(3)), s).logpdf([2.1, 1.2, 0.7]).sum()
    return -(readings + of_k.logpdf(k) + stats.gamma(2, scale=0.2).logpdf(s))


def value_and_gradient_in_its_framework(backend, program, p):
    function = program["objective"]
    if backend.startswith("casadi"):
        import casadi

        x = casadi.MX.sym("x", len(p))
        value = function(x)
        both = casadi.Function("both", [x], [value, casadi.gradient(value, x)])(p)
        return float(both[0]), both[1].full().ravel()
    if backend.startswith("torch"):
        x = torch.tensor(p, requires_grad=True)
        value = function(x)
        return value.item(), torch.autograd.grad(value, x)[0].numpy()
    if backend.startswith(("jax", "diffrax")):
        import jax

        return jax.jit(jax.value_and_grad(function))(p)
    return function(p), program["loss_and_gradient"](p)[1]


@pytest.mark.parametrize(
    "backend", each_solver("diffrax-tsit5-forward", "torchode-tsit5", "casadi-cvodes", "scipy-fd")
)
def test_its_objective_is_the_posterior_in_its_own_framework(backend, exported, make_problem):
    problem = make_problem(WITH_PRIORS, "t,y\n0,2.1\n1,1.2\n2,0.7\n")
    program = exported(problem, backend, 1e-9)
    p = np.array([0.6, 0.25])
    shifts = 1e-6 * np.eye(2)
    slopes = [(minus_log_posterior(*p + h) - minus_log_posterior(*p - h)) / 2e-6 for h in shifts]
    value, gradient = value_and_gradient_in_its_framework(backend, program, p)
    assert value == pytest.approx(minus_log_posterior(*p), rel=1e-6)
    assert np.asarray(gradient) == pytest.approx(slopes, rel=1e-4)
    assert program["loss_and_gradient"](p / 10)[0] == np.inf
    if not backend.startswith(("jax", "diffrax")):  # which would compile again
        assert value_and_gradient_in_its_framework(backend, program, p / 10)[0] == np.inf


def test_many_experiments_make_no_longer_a_program_than_a_few():
    few, many = (program_of(many_experiments.problem("shifted", n), "diffsol-bdf") for n in (3, 9))
    assert many.text.count("\n") <= few.text.count("\n")
    assert len(many.data) > len(few.data) > 0


@pytest.mark.parametrize(
    ("backend", "kind", "each"),
    [
        ("diffrax-tsit5", "aligned", "k"),
        ("torchode-tsit5", "shifted", "k"),
        ("casadi-cvodes-adams", "aligned", "k"),
        ("scipy-lsoda-fd", "aligned", ""),
        ("diffsol-tsit45", "shifted", "F"),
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
    "backend", ["torchode-tsit5", "casadi-cvodes-adams", "scipy-fd", "heyoka-taylor"]
)
def test_every_array_operation_is_written_out_rightly(backend, exported):
    problem = load_problem(str(ROOT / "tests" / "array_model.py"))
    right = cached_at_guess(problem)
    loss, gradient = exported(problem, backend, 1e-9)["loss_and_gradient"](problem.guess)
    assert right.loss.error(loss) < 1e-6 and right.gradient.error(gradient) < 1e-4


@pytest.mark.parametrize(
    "rate",
    [
        "-(k - (y - 1))/(2/(k + y)) - -y^2 - (-y)^2 + 2^-y - (k^y)^2/9 - 1/3",
        "where(1 < y <= 1.9, -sqrt(abs(y)), min(k, y) - max(y, 2*k))*sign(k)",
        "atan2(y, 2) - t*log10(y) - 1/y + exp(1)*k/y^2 + y^-0.5",
    ],
)
def test_an_expression_keeps_its_meaning_in_heyoka(rate, exported, make_problem):
    """Its equations are rewritten for a Taylor series before they are printed."""
    problem = make_problem(one_state(rate), "t,y\n0,2\n0.3,1\n")
    right = cached_at_guess(problem)
    loss, gradient = exported(problem, "heyoka-taylor", 1e-10)["loss_and_gradient"](problem.guess)
    assert right.loss.error(loss) < 1e-7 and right.gradient.error(gradient) < 1e-6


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
        names.append(backend.replace("-", "_"))
        program = program_of(problem, backend, 1e-11, ProcessSetUp({"EQX_ON_ERROR": "nan"}, 1))
        program.write(tmp_path / f"{names[-1]}.py")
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


@pytest.mark.parametrize("backend", ["scipy-fd", "diffsol-bdf", "heyoka-taylor"])
def test_users_names_and_text_stay_text(backend, write_problem, tmp_path):
    group = "a'] + [exit(9)] + ['{{ 1 }} \\ " + "long " * 30 + "end"
    data = "id,t,y'); raise SystemExit(9) #\n" + "".join(f"{group},{t},1\n" for t in (0, 1))
    source = write_problem(HOSTILE, data, name='"""\nexit(9) #')
    problem, file = load_problem(str(source)), tmp_path / "fit.py"
    program_of(problem, backend, 1e-9).write(file)
    found, right = without_odearena(file, "--check"), cached_at_guess(problem)
    assert found["problem"] == problem.name
    assert found["gradient"] == pytest.approx(problem.named(right.gradient.value), rel=1e-5)
    called = {
        n.func.id
        for n in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)
    }
    assert "exit" not in called


OWN_BACKEND = """
from dataclasses import dataclass
import numpy
from odearena import Backend, difference_solver

STEPS = 200  # in each interval


@dataclass
class Tableau:
    weights: tuple


def fit(rate, y0, times, u, p, settings, first_step, tableau=Tableau((0.5, 0.5))):
    # Its name is that of one of the program's own functions.
    ys = [y0]
    for start, end in zip(times, times[1:]):
        y, h = ys[-1], (end - start) / STEPS
        for t in start + h * numpy.arange(STEPS):
            a = numpy.array(rate(t, y, u, p))
            y = y + h * numpy.dot(tableau.weights, [a, rate(t + h, y + h * a, u, p)])
        ys.append(y)
    return numpy.array(ys), 0


def build(model, experiment, settings):
    return difference_solver({solve}, model, experiment, settings, step=0.01)


BACKENDS = [Backend(name="heun", description='\\"\\"\\"; exit(9) # \\\\', build=build)]
"""


def test_a_users_own_backend_is_exported_with_its_data_beside_it(tmp_path, write_problem):
    times = np.linspace(0, 1, 150)
    data = "t,y\n" + "".join(f"{t},{2 - t}\n" for t in times.tolist())
    source = write_problem(one_state(), data)
    (tmp_path / "heun.py").write_text(OWN_BACKEND.replace("200", "2").format(solve="fit"))
    (data_file := tmp_path / "out" / "mine.data.npz").parent.mkdir()
    data_file.write_text("a user's own")
    words = ["export", source, "-b", "heun.py", "--out", "out/mine.py"]
    refused = command(*words, cwd=tmp_path)
    assert "mine.data.npz: exists" in refused.stderr and data_file.read_text() == "a user's own"
    data_file.unlink()
    done = command(*words, cwd=tmp_path)
    assert "its data to out/mine.data.npz" in done.stdout, done.stderr
    y = 2 * np.exp(-times)
    found = without_odearena(tmp_path / "out" / "mine.py", "--check")
    assert found["gradient"]["k"] == pytest.approx(np.mean(-2 * (y - 2 + times) * times * y), 1e-4)


def test_a_backend_whose_definitions_are_not_its_call_is_not_exported(tmp_path, write_problem):
    """With the weights as they are defined, its gradient would be close enough to the reference."""
    source = write_problem(one_state(), "t,y\n0,2\n1,1\n")
    later = "\nfit.__defaults__[0].weights = (0.499, 0.501)\n"
    (tmp_path / "heun.py").write_text(OWN_BACKEND.format(solve="fit") + later)
    done = command("export", source, "-b", "heun.py", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "fit.py").exists()) == (1, False)
    assert "its gradient is not the backend's own" in done.stderr


def test_a_backend_that_calls_a_closure_is_told_what_to_change(tmp_path):
    (tmp_path / "heun.py").write_text(OWN_BACKEND.format(solve="lambda *x: fit(*x)"))
    done = command("export", "pendulum", "-b", "heun.py", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "fit.py").exists()) == (2, False)
    assert "heun: cannot be exported: it calls build.<lambda>, which is defined" in done.stderr


def test_a_program_is_written_for_a_library_or_a_device_that_is_not_here(monkeypatch):
    problem = load_problem("pendulum")
    for module in ("casadi", "heyoka", "pydiffsol", "numba", "CyRK", "torchode"):
        monkeypatch.setitem(sys.modules, module, None)
    for backend, ref in builtin_backends().items():
        if not ref.is_network:
            device = "cpu" if ref.framework == "numpy" else "gpu"
            settings = Cell(problem, ref, device).settings(1.0)
            program = exported_program(problem, ref.load(), settings, ProcessSetUp({}, None), "x")
            assert ('device="gpu"' in program.text) == (device == "gpu"), backend


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pendulum", "-b", "pinn-jax"], "pinn-jax: is a network"),
        (["pendulum", "-b", FAULTY], "has several backends; name one of"),
        (["pendulum", "-b", "scipy-fd", "--dtype=float32"], "it computes in float64 only"),
        (["pendulum", "-b", "scipy-fd", "--out=scipy.py"], "would hide the module scipy"),
    ],
)
def test_what_has_no_program_says_so(words, message, tmp_path):
    done = command("export", *words, cwd=tmp_path)
    assert (done.returncode, [*tmp_path.iterdir()]) == (2, []) and message in done.stderr
