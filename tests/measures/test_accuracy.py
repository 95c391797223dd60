"""Where a gradient is measured, and whether a large error is wrong or only loose."""

import numpy as np
import pytest
from support import CASES, DECAY_DATA, FAULTY, command, one_state, rows_of, time_flies_in_a_hang

import odearena
from odearena.base.errors import SolverError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.measures.cell import Cell
from odearena.measures.scoring import Deviation, Score
from odearena.measures.tightening import Pace, second_look
from odearena.reference.cache import cached_at_guess, cached_fit_path, cached_optimum

pytestmark = pytest.mark.usefixtures("no_figures")

PLANTED = """
def planted(name, factor):
    def build(model, experiment, settings):
        right, latest, gradient = exact(model, experiment, settings), [0], np.empty(1)

        def loss_and_gradient(p, *data):
            loss, found = right.loss_and_gradient(p, *data)
            latest[0], gradient[:] = int(1000 * p[0]), found * factor(settings.rtol, p[0])
            return float(loss), gradient  # the same array each time

        return replace(right, loss_and_gradient=loss_and_gradient, work=lambda: Work(latest[0]))

    return Backend(name=name, build=build, caveat="it is planted")

from odearena import Work

BACKENDS = [
    planted("right", lambda tol, k: 1),
    planted("always-off", lambda tol, k: 1.002),
    planted("loose", lambda tol, k: 1 + 2000 * tol),
    planted("very-loose", lambda tol, k: 1 + 2e5 * tol),
    planted("off-later", lambda tol, k: 1 if k == 1 else 1.5),
    planted("fails-later", lambda tol, k: 1 / int(k == 1)),
    planted("fails-tighter", lambda tol, k: 1.002 / int(tol > 1e-7)),
    planted("hangs-tighter", lambda tol, k: 1.5 if tol > 1e-7 else hang(None)),
]
"""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accuracy")
    (folder / "decay.toml").write_text(one_state())
    (folder / "data.csv").write_text(DECAY_DATA)
    (folder / "mine.py").write_text(FAULTY.read_text() + PLANTED)
    with time_flies_in_a_hang(folder):
        words = "run decay.toml -b mine.py --measure gradient --tol 1e-6 --out out --timeout 500"
        done = command(*words.split(), "--verbose", cwd=folder)
    assert done.returncode == 0, done.stderr
    return rows_of(folder / "out").xs("gradient", level="measure"), done.stdout, folder / "out"


@pytest.mark.parametrize(
    ("backend", "status", "needed", "reason"),
    [
        ("right", "ok", None, ""),
        ("always-off", "inaccurate", None, "at tol 1e-12 it is still off by 2.0e-03"),
        ("loose", "ok", 1e-8, "it needs tol 1e-08, where the error is 2.0e-05"),
        ("very-loose", "inaccurate", 1e-10, "it needs tol 1e-10"),
        ("off-later", "inaccurate", None, "at a point that a fit passes through, the gradient"),
        ("fails-later", "failed", None, "at a point that a fit passes through, ZeroDivisionError"),
        ("fails-tighter", "ok", None, "at tol 1e-08 it fails: ZeroDivisionError"),
        ("hangs-tighter", "inaccurate", None, "at a tighter one, it ran out of time"),
    ],
)
def test_an_error_that_stays_is_wrong_and_one_that_shrinks_is_loose(
    planted, backend, status, needed, reason
):
    row = planted[0].loc[backend]
    assert (row["status"], row["tol"]) == (status, 1e-6)
    assert reason in row["reason"] and bool(reason) == bool(row["reason"])
    assert row["needed_tol"] == pytest.approx(needed or np.nan, nan_ok=True)


def test_only_errors_that_stay_are_listed_as_silently_wrong(planted):
    (line,) = {each for each in planted[1].splitlines() if "Silently wrong:" in each}
    listed = {name for name in planted[0].index if f" {name} (" in line}
    assert listed == {"always-off", "off-later", "hangs-tighter"}
    assert "it is planted" not in " ".join(planted[0]["reason"])
    assert "may be a known limit of this backend: it is planted" in planted[1]


def test_the_error_is_the_worst_points_and_the_rest_is_of_the_guess(planted):
    row, t = planted[0].loc["off-later"], np.arange(3)
    assert row["points"] > 1
    assert row["gradient_error"] == pytest.approx(0.5)
    assert row["steps"] == 1000
    assert row["loss"] == pytest.approx(np.mean((2 * np.exp(-t) - 2 * np.exp(-t / 2)) ** 2))


def test_the_points_lie_between_the_guess_and_the_optimum():
    problem = load_problem("pendulum")
    at_guess = cached_at_guess(problem)
    losses = [float(each.loss.value) for each in cached_fit_path(problem, at_guess).points]
    assert len(set(losses)) == 3
    assert at_guess.loss.value > max(losses) > min(losses) > 2 * cached_optimum(problem).loss


def test_a_gradient_that_nearly_vanishes_is_set_against_its_terms():
    problem = load_problem(str(CASES / "hard" / "refit.toml"))
    (experiment,), (k,) = problem.experiments, problem.guess
    t, readings = experiment.times[experiment.rows], experiment.readings[:, 0]
    y = np.exp(-k * t)
    terms = 2 * np.maximum(np.abs(y - readings), 0.01 * y.std()) * t * y * k
    at_guess = cached_at_guess(problem)
    assert at_guess.against_terms().gradient.norm == pytest.approx(terms.mean())
    # Zero is then as good as right, so another point must tell them apart.
    assert at_guess.against_terms().gradient.error(np.zeros(1)) < 1e-4
    (other,) = cached_fit_path(problem, at_guess).points
    assert other.against_terms().gradient.error(np.zeros(1)) == pytest.approx(1)


def test_a_fitted_value_as_the_guess_makes_no_library_wrong(tmp_path):
    backends = ["scipy-fd", "casadi-cvodes"]
    rows = odearena.run(CASES / "hard" / "refit.toml", backends, device="cpu", out=tmp_path)
    assert rows["status"].tolist() == ["ok"] * 6


@pytest.mark.parametrize(("backends", "tol"), [("scipy-fd", 1e-6), ("casadi-cvodes", 1e-12)])
def test_a_large_offset_makes_no_library_silently_wrong(tmp_path, backends, tol):
    rows = odearena.run(CASES / "hard" / "offset.toml", backends, tol=tol, out=tmp_path)
    wrong = rows.query("status == 'inaccurate'")
    assert len(wrong) and wrong["loose"].all()
    assert "silently wrong here" not in (tmp_path / "report.md").read_text()
    assert "Silently wrong" not in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(("second", "is_loose"), [(9e-3, True), (1.9e-2, False)])
def test_an_error_that_was_still_falling_when_the_tries_ended_is_not_called_wrong(second, is_loose):
    def again(tol):
        if tol < 1e-8:
            raise SolverError("it gave up")
        return Score({}, "", furthest=Deviation("gradient", second))

    cell = Cell(load_problem("pendulum"), builtin_backends()["scipy-fd"])
    first = Score({}, "it is off", furthest=Deviation("gradient", 2e-2))
    found = second_look(cell, first, again, Pace(0.0, 0.0, deadline=np.inf))
    assert found.columns == {"loose": is_loose}


@pytest.mark.parametrize(
    ("building", "solving", "needed"),
    [(20, 0.01, 1e-10), (0, 2, 1e-10), (0, 20, None), (60, 0, None)],
)
def test_only_the_solving_is_expected_to_cost_more_at_a_tighter_tolerance(
    monkeypatch, building, solving, needed
):
    now = [0.0]
    monkeypatch.setattr("odearena.measures.tightening.perf_counter", lambda: now[0])

    def again(tol):
        now[0] += building + solving * (1e-6 / tol) ** 0.2  # as for a method of order five
        return Score({}, "", furthest=Deviation("gradient", 1e5 * tol))

    cell = Cell(load_problem("pendulum"), builtin_backends()["scipy-fd"])
    first = Score({}, "it is off", furthest=Deviation("gradient", 0.1))
    found = second_look(cell, first, again, Pace(building, solving, deadline=50))
    assert found.columns.get("needed_tol") == needed
    assert ("no time to try tol 1e-08" in found.reason) == (needed is None)


@pytest.mark.parametrize(("earlier", "is_loose"), [(0.1, True), (0.03, None), (np.inf, None)])
def test_without_time_for_a_second_look_a_sweeps_earlier_errors_tell(earlier, is_loose):
    cell = Cell(load_problem("pendulum"), builtin_backends()["scipy-fd"])
    first = Score({}, "it is off", furthest=Deviation("gradient", 2e-2))
    found = second_look(cell, first, None, Pace(1.0, 1.0, deadline=0), earlier)
    assert (found.status, found.columns.get("loose")) == ("inaccurate", is_loose)
