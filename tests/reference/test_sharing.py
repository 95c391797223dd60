"""Experiments that share a solve, in whole or in part, and solves that are shared among cores."""

import os
import sys
import time

import numpy as np
import psutil
import pytest
from petab_files import petab, sbml

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.catalog.problems import load_problem
from odearena.reference import helpers, time_limit
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.helpers import on_all_cores
from odearena.reference.solver import ReferenceSolver
from odearena.reference.time_limit import limited_to, ticker

# A' = feed − k A, from the steady state at the first feed. Each row is the two feeds and the times.
EXPERIMENTS = [(1, 2, [0, 1, 4]), (1, 3, [0, 4]), (1, 5, [2, 4]), (2, 3, [1, 4]), (1, 3, [4])]


@pytest.fixture
def fed(tmp_path):
    """Gives the problem, and its negative log-likelihood as a function of k and the scale."""
    model = sbml({"A": 0.0}, {"k": 1.0, "feed": 1.0}, [("", "A", "feed"), ("A", "", "k * A")])
    conditions = [
        f"before{k} | {first}\nc{k} | {then}" for k, (first, then, _) in enumerate(EXPERIMENTS)
    ]
    rows = [
        f"y | before{k} | c{k} | {t} | 1"
        for k, (*_, times) in enumerate(EXPERIMENTS)
        for t in times
    ]
    file = petab(
        tmp_path,
        model,
        parameter="parameterId | parameterScale | lowerBound | upperBound | nominalValue | estimate"
        "\nk | lin | 0.1 | 9 | 0.5 | 1\nscale | lin | 0.1 | 9 | 0.3 | 1",
        condition="\n".join(["conditionId | feed", *conditions]),
        observable="observableId | observableFormula | noiseFormula\ny | scale * A | 1",
        measurement="\n".join(
            [
                "observableId | preequilibrationConditionId | simulationConditionId | time | "
                "measurement",
                *rows,
            ]
        ),
    )

    def loss(k, scale):
        amounts = [
            (then + (first - then) * np.exp(-k * t)) / k
            for first, then, times in EXPERIMENTS
            for t in times
        ]
        return sum((scale * amount - 1) ** 2 + np.log(2 * np.pi) for amount in amounts) / 2

    return load_problem(str(file)), loss


def assert_right(found, loss):
    gradient = [loss(*(np.array([0.5, 0.3]) + 1e-30j * unit)).imag * 1e30 for unit in np.eye(2)]
    assert found.loss == pytest.approx(loss(0.5, 0.3), rel=1e-9)
    assert found.gradient == pytest.approx(gradient, rel=1e-8)


@pytest.mark.parametrize("jacobian", [True, False], ids=["sensitivities", "adjoint"])
def test_equal_conditions_and_equal_settlings_are_solved_once(either_way, fed, jacobian):
    problem, loss = fed
    solver = ReferenceSolver(problem)
    solver.solve(problem.guess)  # which learns the thresholds
    found = solver.solve(problem.guess, jacobian=jacobian)
    assert_right(found, loss)
    assert solver.courses == [(0,), (1, 4), (2,), (3,)]
    first, second, third, other, _ = (trajectory.trunk for trajectory in found.trajectories)
    assert first == second == third != other


def test_the_second_solve_confirms_what_was_shared(either_way, fed):
    problem, loss = fed
    found = solve_at_guess(problem)
    assert found.loss.value == pytest.approx(loss(0.5, 0.3), rel=1e-9)
    assert found.gradient.own_error < 1e-9


def test_a_shorter_experiment_is_read_from_the_longer_one(make_problem):
    toml = """
        [parameters]
        k = { guess = 0.5 }
        [states]
        y = { initial = 2, rate = "where(t > 1/k, -k*y, 0)" }
        [observe]
        y = "y"
        [data]
        file = "data.csv"
        time = "t"
        group = "id"
    """
    problem = make_problem(toml, "id,t,y\na,0,0\na,1,0\nb,0,0\nb,5,0\nc,0,0\nc,3,0\n")
    assert ReferenceSolver(problem).courses == [(1, 2, 0)]
    t = np.array([0, 1, 0, 5, 0, 3])
    y = 2 * np.exp(-np.maximum(0.5 * t - 1, 0))
    found = solve_at_guess(problem)
    assert found.outputs.value == pytest.approx(y, rel=1e-10)
    assert found.gradient.value == pytest.approx([np.mean(-2 * y**2 * t * (t > 2))], rel=1e-10)


@pytest.fixture
def with_helpers(monkeypatch):
    monkeypatch.setattr(helpers, "usable_cores", lambda: 2)
    monkeypatch.setattr(helpers, "_ALONE_S", 0)
    monkeypatch.setattr(helpers, "_ALONE_WITH_HELPERS_S", 0)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    before = set(psutil.Process().children(recursive=True))
    yield
    left = set(psutil.Process().children(recursive=True)) - before
    assert [child for child in left if "connection" in " ".join(child.cmdline())] == []


class Waiting:
    """Work that holds this process at its first item, until a helper has begun another."""

    def __init__(self, folder, work):
        self.parent = os.getpid()
        self.sign = folder / "helped"
        self.work = work

    def __call__(self, item):
        tick = ticker("the work")
        while os.getpid() == self.parent and not self.sign.exists():
            tick(0)
            time.sleep(0.01)
        self.sign.touch()
        return self.work(item)


def test_helpers_solve_courses_as_this_process_does(with_helpers, fed, tmp_path, monkeypatch):
    problem, loss = fed
    phases = []

    def helped(work, items):
        phases.append(tmp_path / str(len(phases)))
        phases[-1].mkdir()
        return on_all_cores(Waiting(phases[-1], work), items)

    for module in ("solver", "agreement"):
        monkeypatch.setattr(f"odearena.reference.{module}.on_all_cores", helped)
    with limited_to(600):
        found = solve_at_guess(problem)
    assert len(phases) == 2
    assert found.loss.value == pytest.approx(loss(0.5, 0.3), rel=1e-9)
    assert found.gradient.own_error < 1e-9


def test_simulated_readings_do_not_depend_on_how_long_they_take(with_helpers, monkeypatch):
    started = []
    monkeypatch.setattr(helpers._Shared, "_ask_when_due", lambda _: started.append(True))
    with limited_to(600):
        problem = load_problem("spirals:n=4")
        assert not started
        ReferenceSolver(problem).trajectories(problem.guess, 1e-6)
    assert started


def with_pid(item):
    if item == "fails":
        raise NoReferenceError(f"no solution in {os.getpid()}")
    if item == "crashes" and psutil.Process().ppid() == int(os.environ["PARENT"]):
        os._exit(1)
    while item == "hangs":
        time.sleep(1)
    return item, os.getpid()


def test_what_a_helper_cannot_do_is_done_here(with_helpers, tmp_path, monkeypatch):
    monkeypatch.setenv("PARENT", str(os.getpid()))
    work = Waiting(tmp_path, with_pid)
    with limited_to(600):
        assert on_all_cores(work, ["a", "b"])[1][1] != os.getpid()
        work.sign.unlink()
        with pytest.raises(NoReferenceError, match=f"no solution in {os.getpid()}"):
            on_all_cores(work, ["a", "fails"])
        work.sign.unlink()
        assert on_all_cores(work, ["a", "crashes"])[1] == ("crashes", os.getpid())


def test_the_time_limit_ends_a_helper_too(with_helpers, tmp_path, monkeypatch):
    work = Waiting(tmp_path, with_pid)
    monkeypatch.setattr(time_limit, "monotonic", lambda: time.monotonic() * work.sign.exists())
    with pytest.raises(ReferenceTimeoutError), limited_to(0.3):
        on_all_cores(work, ["a", "hangs"])
