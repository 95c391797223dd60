"""`list`, `check` and `fit`, and what any command says to bad input."""

import json

import pytest
import support
from support import CASES, CORE, DECAY_DATA, SOLVERS, one_state

from odearena.readers.table.survey import survey

pytestmark = pytest.mark.usefixtures("fits_here")


@pytest.fixture
def command(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        done = support.command(*words)
        out = done.stdout
        return done.returncode, json.loads(out) if "--json" in words and out else out, done.stderr

    return call


def test_list(command):
    status, out, _ = command("list")
    assert status == 0
    assert {*CORE, *SOLVERS, "cpu", "gpu"} <= {line.split()[0] for line in out.splitlines() if line}
    names = [line.split()[0] for line in out.splitlines() if line]
    assert names[names.index("torchode") :][1:3] == ["torchode-tsit5", "torchode-tsit5-compiled"]


def test_check(command):
    status, found, _ = command("check", "pinn-pendulum", "--json")
    assert (status, found["readings"], found["unidentifiable"]) == (0, 200, [["g", "L"]])
    assert found["loss"] == pytest.approx(0.1792867033)
    assert found["gradient"] == pytest.approx(
        {"g": -0.440783021, "L": 4.007118373, "c": -0.63475588}
    )
    assert "cannot separate g and L" in command("check", "pinn-pendulum")[1]


@pytest.mark.parametrize(
    ("backend", "optimizer"),
    [("scipy-fd", "least-squares"), ("diffrax-tsit5", "least-squares"), ("jax-odeint", "lbfgs")],
)
def test_fit_uses_least_squares_where_there_is_a_jacobian(command, backend, optimizer):
    status, found, _ = command("fit", "pinn-pendulum", "-b", backend, "--tol", "1e-8", "--json")
    assert (status, found["status"], found["optimizer"]) == (0, "ok", optimizer)
    assert found["scored"] == pytest.approx({"g_over_L": 9.810214, "c": 0.05056051}, rel=1e-5)
    assert found["sse"] == pytest.approx(0.017033263)
    assert set(found["stderr"]) == {"c", "g_over_L"}


def test_fit_takes_other_data(command, write_problem, tmp_path):
    (tmp_path / "other.csv").write_text("t,y\n0,2\n1,1\n2,0.5\n")
    status, out, _ = command("fit", write_problem(one_state(), DECAY_DATA), "--data", "other.csv")
    assert status == 0
    assert "0.69314" in out


@pytest.mark.parametrize(
    ("words", "expected", "reason"),
    [
        (["pendulum", "--optimizer", "gd", "--steps", "3"], "inaccurate", "more --steps"),
        (["pendulum", "--max-steps", "2"], "failed", "limit of 2 steps"),
        ([CASES / "traps" / "stiff-tracking.toml", "-b", "jax-odeint"], "inaccurate", "optimum"),
        ([CASES / "traps" / "blow-up.toml"], "failed", "fails at t = 1"),
        (
            ["pendulum", "-b", "jax-odeint", "--optimizer", "least-squares"],
            "unsupported",
            "no Jacobian",
        ),
    ],
)
def test_a_fit_that_does_not_converge_exits_with_1(command, words, expected, reason):
    status, found, err = command("fit", *words, "--json")
    assert (status, found["status"], found["stderr"]) == (1, expected, {})
    assert reason in err


def test_check_exits_with_1_where_there_is_no_solution(command):
    status, _, err = command("check", CASES / "traps" / "blow-up.toml")
    assert status == 1
    assert "blow-up.toml: the reference cannot be solved: the solution fails at t = 1" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run pendulm", "did you mean 'pendulum'?"),
        ("check gone.toml", "gone.toml: cannot be read"),
        ("fit pendulum --data gone.csv", "gone.csv: cannot be read"),
        ("run -b diffrax-tsit", "did you mean 'diffrax-tsit5'?"),
        ("fit pendulum -b cyrk", "fit takes one of cyrk-dop853, cyrk-lsoda"),
        ("run -b gone.py", "no such backend file"),
        ("run -b empty.py", "should define BACKENDS"),
        ("run -b broken.py", "cannot be loaded: SyntaxError"),
        ("run --measure gradients", "did you mean 'gradient'?"),
        ("run --tol 1e-6,0", "--tol: should be a number"),
        ("run --timeout nan", "--timeout: should be a number above 0"),
        ("run --repeats 1.5", "--repeats: should be a whole number"),
        ("run --lr 0.1", "only gd and adam"),
        ("fit pendulum --passivity", "--passivity: only a network has this setting"),
        ("fit pendulum -b pinn-jax --width 0", "--width: should be from 1 to 4096"),
        ("fit pendulum -b pinn-jax --network gone.toml", "gone.toml: cannot be read"),
        ("fit pendulum -b pinn-jax --resume", "name the file to go on from"),
        ("fit pendulum -b pinn-jax --checkpoint empty.py", "add --resume"),
        ("study ensemble pendulum --members 1", "needs at least 2"),
        ("study robustness pendulum", "say what to vary"),
        ("study robustness pendulum --vary g=1", "can vary only"),
        ("study robustness pendulum --vary b=x", "should be NAME=X,Y"),
        ("fit pendulum --plot fit.txt", "should end in .png"),
        ("fit pendulum -b pinn-jax --starts 2", "a network has one start"),
        ("new empty.py", "exists; name another file"),
        ("new table.csv", "a table goes after --data"),
        ("new --data empty.py", "has no rows of numbers"),
        ("run --out empty.py", "cannot hold the results"),
        ("run --out . --overwrite", "has a 'figures' that is no run's"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(command, tmp_path, words, message):
    (tmp_path / "empty.py").write_text("")
    (tmp_path / "broken.py").write_text("def")
    (tmp_path / "figures").mkdir()
    status, out, err = command(*words.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert {path.name for path in tmp_path.iterdir()} <= {
        *("empty.py", "broken.py", "figures", "__pycache__")
    }


@pytest.mark.parametrize(
    ("header", "time", "numeric"),
    [
        ("time (min),T (°C),power", "time (min)", ["T (°C)", "power"]),
        ("T [K],t [s],power", "t [s]", ["T [K]", "power"]),
        ("day,lap time,rest time", "day", ["lap time", "rest time"]),
    ],
)
def test_new_tells_the_time_from_readings_with_like_names(tmp_path, header, time, numeric):
    (file := tmp_path / "log.csv").write_text(f"{header}\n1,2,3\n4,5,6\n7,8,9\n", encoding="utf-8")
    assert survey(file)[:2] == (time, numeric)
