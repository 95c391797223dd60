"""Sweeps, batches, memory, counts, budgets and profiles."""

import re
from pathlib import Path

import jax
import pandas as pd
import pytest
from support import CORE, DECAY_DATA, NETWORKS, SOLVERS, command, one_state, time_flies_in_a_hang

from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import builtin_problems
from odearena.cli.arguments import given, parser
from odearena.executors.executor import LocalExecutor
from odearena.report.ranking import at_target, ranked
from odearena.runner.options import RunOptions
from odearena.runner.plan import Plan
from odearena.stats.ratios import Timing
from odearena.store.run import Run
from odearena.timing.memory import memory_of

PLANTED = Path(__file__).parents[1] / "planted_costs.py"


def run_planted(folder, backends, *words):
    (folder / "data.csv").write_text(DECAY_DATA)
    (folder / "decay.toml").write_text(one_state())
    with time_flies_in_a_hang(folder):
        words = ("decay.toml", "-b", backends, *words, "--verbose")
        result = command("run", *words, "--out", "out", cwd=folder)
    assert result.returncode == 0, result.stderr
    return Run.load(folder / "out").table(), result.stdout


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return run_planted(folder, PLANTED, "--sweep", "--target-error", "1e-7", "--timeout", "500")


def test_the_rank_goes_by_the_time_to_the_target(sweep):
    rows, printed = sweep
    records = [
        row | {"timings": {"median_s": Timing(row["median_s"], [row["median_s"]])}}
        for row in rows.astype(object).where(rows.notna(), None).to_dict("records")
    ]
    best = pd.DataFrame(ranked(at_target(records, 1e-7), by_time=True)).set_index("backend")
    assert best["status"].to_dict() == {
        "hangs": "ok",
        "as-asked": "ok",
        "fast-and-stuck": "not reached",
    }
    assert best.loc["as-asked", "tol"] <= 1e-8
    assert best.loc["fast-and-stuck", "rank"] == ""
    table = printed.partition("time to a gradient error of 1e-07")[2]
    assert re.search(
        r"as-asked +ok +\S+ \S+ +\d+% .* 1 +1?\d\.\de-\d\d ", table
    )  # the baseline is 1 × itself
    assert re.search(r"fast-and-stuck( +5.0e-05){6} .*5.0e-05!", table)


def test_only_the_first_tolerance_is_cold(sweep):
    rows = sweep[0].query("backend == 'as-asked'")
    assert rows["cold"].tolist() == [True] + [False] * 7
    assert rows["tol"].tolist()[:3] == [1e-6, 1e-3, 1e-4]


def test_after_a_timeout_tighter_tolerances_are_not_tried(sweep):
    rows = sweep[0].query("backend == 'hangs'").set_index("tol")
    assert rows["status"].tolist() == ["ok"] * 4 + ["timeout"] * 4
    assert "not tried" in rows.loc[1e-8, "reason"]


def test_memory_and_evaluations_are_those_of_one_call(sweep):
    rows = sweep[0].query("tol == 1e-4").set_index("backend")
    assert rows["rate_evaluations"].tolist() == [7, 7, 7]
    assert rows["call_memory_mb"].tolist() == pytest.approx([40, 0, 0], abs=3)
    assert (rows["peak_memory_mb"] > rows["call_memory_mb"] + 20).all()


def test_one_wrong_member_spoils_a_batch_and_a_budget_cuts_a_cell(tmp_path):
    words = ["--batch", "1,40", "--tol", "1e-7,1e-8", "--measure", "gradient", "--budget", "100"]
    source = PLANTED.read_text().replace("megabytes=40", "").replace("lambda tol: 1e-4", "abs")
    (tmp_path / "mine.py").write_text(source)
    rows, printed = run_planted(tmp_path, "mine.py", *words)
    rows = rows.query("tol == 1e-8").set_index(["backend", "batch"])
    assert rows["status"].tolist() == ["ok", "ok", "timeout", "ok", "inaccurate", "timeout"]
    assert rows.loc[("fast-and-stuck", 40), "gradient_error"] == pytest.approx(2 * (1 + 5e-5) - 1)
    assert rows.loc[("as-asked", 40), ["batching", "rate_evaluations"]].tolist() == ["loop", 280]
    assert "budget of 100 s ran out" in rows.loc[("hangs", 1), "reason"]
    assert "gradient by batch size" in printed
    assert (tmp_path / "out" / "figures" / "decay-by-batch.png").exists()


@pytest.mark.slow
def test_sizes_of_one_problem_make_a_scaling_table(tmp_path):
    words = ["neural-ode:width=1,2", "-b", "jax-odeint", "--measure", "gradient,fit"]
    result = command("run", *words, "--verbose", "--device=cpu", "--out=out", cwd=tmp_path)
    rows = Run.load(tmp_path / "out").table()
    assert rows[["parameters", "measure", "status"]].values.tolist() == [
        [7, "gradient", "ok"],
        [12, "gradient", "ok"],
    ]
    # It restarts at each of the 25 readings on the way back, and a step has six stages.
    assert (rows["rate_evaluations"] > 25 * 6).all()
    assert re.search(
        r"neural-ode: gradient by number of parameters.*\nbackend +7 +12", result.stdout
    )
    assert "(figures/neural-ode-by-parameters.png)" in (tmp_path / "out" / "report.md").read_text()


@pytest.fixture
def planned():
    """The rows that a run would have."""

    def plan(*words):
        args = parser().parse_args(["run", *words, "--device", "cpu"])
        options = RunOptions.of(**given(args, RunOptions))
        found = Plan(args.problems, args.backend, options).tasks(LocalExecutor())
        return pd.DataFrame(task.identity() for task in found)

    return plan


def test_the_default_stays_the_core(planned):
    rows = planned()
    assert (set(rows["problem"]), set(rows["backend"])) == (set(CORE), {*SOLVERS, *NETWORKS})
    assert len(rows) == 3 * 4 * 3 + 2 * 2
    stiff = {"casadi-cvodes", "diffrax-kvaerno5", "scipy-lsoda-fd"}
    stiff |= {"casadi-cvodes-adjoint", "cyrk-lsoda", "diffsol-bdf"}  # where they are installed
    stiff |= {"diffrax-kvaerno5-forward", "diffsol-bdf-adjoint", "scipy-vode-fd"}
    assert set(planned("robertson", "--tol=1e-6")["backend"]) == {*SOLVERS, *stiff}


def test_the_full_profile_has_everything_once(planned):
    rows = planned("--profile", "full")
    assert set(rows["backend"]) == set(builtin_backends())
    assert set(rows["problem"]) > set(builtin_problems())
    assert rows["key"].is_unique
    assert (rows["parameters"].max(), rows["batch"].max(), rows["tol"].min()) == (
        67_074,
        4096,
        1e-10,
    )
    assert (rows["experiments"].max(), rows["states"].max()) == (1024, 10_000)
    assert set(rows.query("measure == 'train'")["problem"]) == {"hybrid"}
    assert set(rows.query("kind == 'network'")["problem"]) == {"pinn-pendulum"}


def test_flags_take_the_place_of_a_profiles_choices(planned):
    rows = planned("lotka-volterra", "--profile", "quick", "-b", "scipy-fd", "--batch", "1,8")
    assert rows.groupby("batch")["measure"].agg(set).to_dict() == {
        1: {"gradient", "solve", "fit"},
        8: {"gradient", "solve"},
    }
    assert planned("pendulum", "--sweep", "--dtype", "float32")["tol"].min() == 1e-7


def test_the_memory_of_a_call_in_jax_is_left_out():
    """Its threads keep what they have freed, so a warm call would seem to take none."""
    call = jax.jit(lambda x: jax.numpy.sort(x * jax.numpy.arange(1e6)).sum())
    call(1.0).block_until_ready()
    found = memory_of(lambda: call(2.0).block_until_ready(), "jax", "cpu")
    assert [*found] == ["peak_memory_mb"]
