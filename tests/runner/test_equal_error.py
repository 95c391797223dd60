"""Runs without --tol: the tuned tolerances, the race, and what the terminal shows of them."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from support import DECAY_DATA, FAULTY, command, objective, one_state, rows_of, time_flies_in_a_hang

import odearena
from odearena.base.errors import NoReferenceError
from odearena.catalog.backends import builtin_backends, find_backends
from odearena.catalog.entrants import entrants
from odearena.catalog.problems import load_problem
from odearena.runner.race import Race, Showing
from odearena.store.opening import load_whole

pytestmark = pytest.mark.usefixtures("no_figures")

# Their errors are a known function of the tolerance, so the right tolerances are known.
PLANTED = """
import time

def erring(name, error, seconds=0.0):
    def build(model, experiment, settings):
        def spoil(loss, gradient):
            time.sleep(seconds)
            return loss, gradient * (1 + error(settings.rtol))

        with open("builds", "a") as builds:
            print(name, settings.rtol, file=builds)
        return faulty(name, gradient=spoil).build(model, experiment, settings)

    return Backend(name=name, build=build)

BACKENDS = [
    erring("careful", lambda tol: tol / 30),
    erring("careless", lambda tol: 300 * tol),
    erring("needs-tight", lambda tol: min(3e6 * tol, 0.5)),
    erring("stuck", lambda tol: 3e-5 + tol),
    erring("wrong", lambda tol: 2e-3 + tol),
    erring("slow", lambda tol: tol / 30, seconds=0.3),
]
"""


@pytest.fixture
def decay(write_problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(FAULTY.read_text() + PLANTED)
    return write_problem(one_state(), DECAY_DATA, "decay")


def test_each_backend_gets_the_loosest_tolerance_that_reaches_the_target(decay):
    Path("mine.py").write_text(Path("mine.py").read_text() + "del BACKENDS[-1]")
    options = {"measure": ["gradient", "fit"], "out": "out"}
    found = odearena.run(decay, "mine.py", **options)
    rows = found.query("measure == 'gradient'").set_index("backend")
    ok = rows.query("status == 'ok'")
    assert ok["tol"].to_dict() == {"careful": 2e-4, "careless": 2e-8, "needs-tight": 2e-12}
    assert (ok["gradient_error"] <= 1e-5).all()
    assert (found["target_error"] == 1e-5).all()
    assert rows["ratio"].notna().tolist() == [True, True, True, False, False]
    assert found.query("measure == 'fit'")["tol"].tolist() == rows["tol"].tolist()

    assert rows.loc[["stuck", "wrong"], "loose"].tolist() == [True, False]
    assert "does not reach an error of 1e-05" in rows.loc["stuck", "reason"]
    assert rows.loc["stuck", "gradient_error"] == pytest.approx(3e-5, rel=0.1)
    report = Path("out/report.md").read_text()
    assert "Avoid wrong, which gives a wrong answer" in report
    assert "stuck (its gradient comes within 3e-05)" in report

    # A stored gradient lends its tolerance to a fit that is missing, so nothing is tuned again.
    (key,) = found.query("backend == 'careless' and measure == 'fit'")["key"]
    Path(f"out/measurements/{key}.json").unlink()
    Path("builds").unlink()
    resumed = odearena.run(decay, "mine.py", resume=True, **options)
    assert resumed["tol"].equals(found["tol"])
    assert set(Path("builds").read_text().splitlines()) == {"careless 2e-08"}


@pytest.mark.parametrize("target", [None, 1e-8])
def test_a_real_library_reaches_the_target_and_misses_it_one_step_looser(decay, target):
    (row,) = odearena.run(decay, "scipy-fd", measure="solve", target_error=target).itertuples()
    problem = load_problem(str(decay))
    exact = 2 * np.exp(-np.arange(3.0))

    def error(tol):
        outputs = objective(problem, "scipy-fd", tol).outputs(problem.guess).ravel()
        return np.linalg.norm(outputs - exact) / np.linalg.norm(exact)

    looser = row.tol * (2.5 if f"{row.tol:.0e}".startswith("2") else 2)
    assert error(row.tol) <= (target or 1e-5) < error(looser)
    assert row.solution_error == pytest.approx(error(row.tol), rel=1e-2)


def test_a_race_times_the_leaders_and_answers_in_a_few_lines(decay, monkeypatch):
    planted = find_backends(["mine.py"])
    real = [builtin_backends()[name] for name in ("diffsol-tsit45", "cyrk-lsoda")]
    racing = [*real, *(ref for ref in planted if ref.name in ("careful", "wrong", "slow"))]
    monkeypatch.setattr("odearena.runner.plan.entrants", lambda problem: racing)
    monkeypatch.setattr("odearena.runner.tuner._MOST_AT_ONCE", 1)  # so that they go in order
    done = command("run", decay, "--measure", "gradient,fit", "--out", "out")
    rows = rows_of("out")
    statuses = rows["status"].unstack().loc[[ref.name for ref in racing]]
    assert statuses["gradient"].tolist() == ["ok", "dropped", "ok", "inaccurate", "dropped"]
    assert statuses["fit"].tolist() == ["ok", "dropped", "ok", "dropped", "dropped"]
    assert rows.loc[("slow", "gradient"), "reason"].startswith("in a first try it")
    assert Path("builds").read_text().count("slow") == 1
    assert "this one is not stiff" in rows.loc[("cyrk-lsoda", "gradient"), "reason"]
    assert "Silently wrong: wrong (gradient off by 2e-03)." in done.stdout
    assert done.stdout.count("\nUse ") == 1
    assert len((done.stdout + done.stderr).splitlines()) <= 20
    assert done.stdout.splitlines()[-1].endswith("out/report.html")

    load_whole(Path("out"))  # which refuses a run that lacks a row
    assert command("compare", "out", "out").returncode == 0
    assert "decay: gradient, float64, error 1e-05" in command("report", "out", "--verbose").stdout

    again = ["run", decay, "--measure", "gradient,fit", "--out", "out", "--resume"]
    assert command(*again, "--repeats", "2").returncode == 0
    assert Path("builds").read_text().count("slow") == 1
    assert rows_of("out")["status"].equals(rows["status"])


def test_a_backend_that_a_race_dropped_is_timed_once_it_is_named(decay, monkeypatch):
    racing = find_backends(["scipy-lsoda-fd"])
    monkeypatch.setattr("odearena.runner.plan.entrants", lambda problem: racing)
    monkeypatch.setattr("odearena.runner.entrant.ONLY_IF_STIFF", ("scipy-lsoda-fd",))
    options = {"measure": "gradient", "out": "out", "resume": True}
    assert odearena.run(decay, **options)["status"].tolist() == ["dropped"]
    assert odearena.run(decay, "scipy-lsoda-fd", **options)["status"].tolist() == ["ok"]


def test_a_race_without_a_reference_times_its_leaders_and_recommends_none(decay, monkeypatch):
    racing = find_backends(["scipy-lsoda-fd", "diffsol-tsit45"])
    monkeypatch.setattr("odearena.runner.plan.entrants", lambda problem: racing)

    def unsolved(*_, **__):
        raise NoReferenceError("it is planted")

    monkeypatch.setattr("odearena.measures.references.cached_at_guess", unsolved)
    rows = odearena.run(decay, measure="gradient")
    assert rows[["status", "tol"]].to_numpy().tolist() == [["unscored", 1e-6]] * 2
    assert "No library can be recommended" in rows.attrs["answer"]


def test_the_code_to_take_away_runs_and_is_as_accurate_as_was_said(decay):
    done = command("run", decay, "-b", "diffsol-tsit45", "--measure", "gradient")
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("Code to take away"))
    exported = command(*shlex.split(line.partition(": odearena ")[2]))
    assert exported.returncode == 0
    assert float(exported.stderr.partition("within ")[2].split()[0]) <= 1e-5


def test_each_answer_is_printed_before_the_next_problem_is_measured(decay, write_problem):
    other = write_problem(one_state(k="{ guess = 0.8 }"), DECAY_DATA, "other")
    order = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "odearena.report.formats.terminal.print_brief_answer",
            lambda out, answer: order.append((answer.problem, len(rows_of("out")))),
        )
        command("run", decay, other, "-b", "scipy-lsoda-fd", "--measure", "solve", "--out", "out")
    assert order == [("decay", 1), ("other", 2)]


def test_a_tuned_run_is_not_compared_with_one_at_a_fixed_tolerance_in_silence(decay):
    words = ("run", decay, "-b", "scipy-lsoda-fd", "--measure", "solve", "--out")
    command(*words, "tuned")
    command(*words, "fixed", "--tol", "1e-6")
    assert "Give both the same --tol" in command("compare", "fixed", "tuned").stdout


@pytest.mark.parametrize(
    ("problem", "wanted", "unwanted"),
    [
        (
            "pendulum",
            {"heyoka-taylor", "casadi-rk4-jit", "diffsol-tsit45"},
            {"diffsol-bdf-adjoint"},
        ),
        ("robertson", {"diffsol-bdf", "diffrax-kvaerno5-forward"}, {"jax-odeint", "heyoka-taylor"}),
        ("neural-ode:width=200", {"diffrax-tsit5", "diffsol-tsit45-adjoint"}, {"scipy-lsoda-fd"}),
    ],
)
def test_the_entrants_suit_the_model(problem, wanted, unwanted):
    names = {ref.name for ref in entrants(load_problem(problem))}
    assert (wanted - names, unwanted & names) == (set(), set())


def test_every_library_enters_on_a_small_model():
    solvers = [ref for ref in builtin_backends().values() if not ref.is_network]
    assert {ref.library for ref in entrants(load_problem("pvtol"))} == {x.library for x in solvers}


def test_a_race_keeps_each_backend_that_its_answer_may_name():
    # Each has the seconds of its first call and of a warm one.
    times = {
        "heyoka-taylor": (2.0, 1e-5),
        "heyoka-taylor-unrolled": (3.0, 2e-5),  # close behind
        "diffrax-tsit5": (3.0, 1e-3),  # the next library
        "scipy-lsoda-fd": (0.01, 1e-2),  # the soonest done with one fit
        "numba-dopri5": (3.0, 1e-6),  # the baseline, which sets no bar for the others
        "cyrk-dop853": (3.0, 2e-6),
        "diffrax-dopri8-fixed": (3.0, 2e-3),
        "torchdiffeq-backprop": (0.1, 1e-1),
        "torchode-tsit5": (0.1, 2e-1),
    }
    showings = [Showing(builtin_backends()[name], *seconds) for name, seconds in times.items()]

    def kept(race):
        return [own.backend.name for own in showings if not race.leader_over(own, showings)]

    names = list(times)
    assert kept(Race(100_000)) == names[:5]
    of_script = Race(100_000, "torchode", "torch")
    assert kept(of_script) == [*names[:3], "numba-dopri5", "torchdiffeq-backprop", "torchode-tsit5"]


def test_a_hang_or_a_crash_while_tuning_costs_only_that_row(decay):
    faults = "faulty('hangs', gradient=lambda *_: hang(0)), "
    faults += "faulty('dies', gradient=lambda *_: os._exit(3))"
    Path("mine.py").write_text(f"{FAULTY.read_text()}BACKENDS = [{faults}]")
    with pytest.MonkeyPatch.context() as patch, time_flies_in_a_hang(Path.cwd()):
        patch.setattr("odearena.runner.tuner._MOST_AT_ONCE", 1)  # or time would fly for both
        rows = odearena.run(decay, "mine.py", measure=["gradient", "solve"], timeout=500)
    assert rows["status"].tolist() == ["timeout", "ok", "failed", "ok"]
    assert "stopped after 500 s; raise --timeout" in rows["reason"][0]
    assert "exited with status 3; see logs/" in rows["reason"][2]
