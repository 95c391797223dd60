"""`odearena compare` and `history`, on stored runs whose differences are known."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT

from odearena.cli.main import main
from odearena.gate.verdict import time_verdict
from odearena.stats import noise
from odearena.store.measurement import Outcome
from odearena.store.run import Run

STORED = ROOT / "tests" / "stored" / "format-1" / "run"
VALUES = {"gradient_error": 2e-6, "error_floor": 1e-12, "steps": 100, "call_memory_mb": 40.0}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Stores a run. Each keyword is a backend, with what differs from the usual in its row."""
    monkeypatch.chdir(tmp_path)
    template = Run.load(STORED)
    identity = next(iter(template.measurements.values())).identity | {"measure": "gradient"}
    benchmark = {"benchmark": {"name": "test_gradient"}}

    def write(name, about=(), processes=1, **rows):
        rng = np.random.default_rng(list(name.encode()))
        run = Run.create(tmp_path / name, template.about | dict(about))
        run.note(planned=processes * len(rows))
        for backend, changes in list(rows.items()) * processes:
            own = {"status": "ok", "reason": "", "warm": 1e-3, "cold": 1.0} | changes
            row = identity | own.pop("identity", {})
            details = benchmark | own.pop("details", {})
            samples = (own.pop("warm") * rng.lognormal(0, 0.01, 5)).tolist()
            outcome = Outcome(own.pop("status"), own.pop("reason"), samples, own.pop("cold"))
            outcome.values, outcome.details = VALUES | own, details
            run.add(row | {"backend": backend, "key": f"{list(rows).index(backend):016}"}, outcome)
        run.write_summaries()

    return write


def compared(capsys, *flags, runs=("base", "head")):
    status = main(["compare", *map(str, runs), "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


def verdicts(found):
    return {name: check["verdict"] for name, check in found["rows"][0]["checks"].items()}


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"status": "failed", "reason": "it broke"}, "status"),
        ({"status": "inaccurate"}, "status"),
        ({"status": "unscored"}, "status"),
        ({"status": "timeout"}, "status"),
        ({"status": "unavailable"}, "status"),
        ({"gradient_error": 1e-3}, "gradient_error"),
        ({"steps": 110}, "steps"),
        ({"call_memory_mb": 80.0}, "call_memory"),
        ({"warm": 3e-3}, "warm"),
        ({"cold": 4.0}, "cold"),
    ],
)
def test_each_kind_of_regression_fails_and_its_undoing_passes(store, capsys, change, check):
    store("base", a={})
    store("head", a=change)
    status, found = compared(capsys)
    assert status == 1
    assert [name for name, each in verdicts(found).items() if each == "regressed"] == [check]
    status, found = compared(capsys, runs=("head", "base"))
    had_no_answer = change.get("status") in ("failed", "unscored", "unavailable")
    assert (status, verdicts(found)[check]) == (0, "inconclusive" if had_no_answer else "improved")


def test_a_base_that_could_not_run_is_no_improvement(store, capsys):
    store("base", a={"status": "failed", "reason": "it has no ForwardMode"}, b={})
    store("head", a={}, b={})
    assert main(["compare", "base", "head", "--markdown", "summary.md"]) == 0
    for text in (capsys.readouterr().out, Path("summary.md").read_text()):
        assert "no time was compared, since the base is failed: it has no ForwardMode" in text
        assert "improved" not in text
    assert main(["compare", "base", "head", "--fail-on", "inconclusive"]) == 1


def test_the_memory_of_a_call_in_jax_is_not_gated(store, capsys):
    in_jax = {"backends": {"a": {"framework": "jax"}}}
    store("base", in_jax, a={"call_memory_mb": 0.0})
    store("head", in_jax, a={"call_memory_mb": 30.0})
    status, found = compared(capsys)
    assert (status, "call_memory" in verdicts(found)) == (0, False)


def test_times_with_the_loop_flag_cannot_clear_another_release_of_jax(store, capsys):
    versions = Run.load(STORED).about["versions"]
    for name, release in (("base", "0.4.31"), ("head", "0.10.2")):
        store(name, {"versions": versions | {"jaxlib": release}}, a={"loop_flag": True})
    assert main(["compare", "base", "head"]) == 0
    printed = capsys.readouterr().out
    assert "No warm time was gated" in printed
    assert "odearena added XLA_FLAGS=--xla_backend_extra_options=xla_cpu_small_while" in printed


def test_a_row_that_has_gone_fails_and_a_new_one_passes(store, capsys):
    store("base", a={}, b={})
    store("head", a={})
    status, found = compared(capsys)
    assert (status, found["rows"][1]["checks"]["status"]["head"]) == (1, "gone")
    status, found = compared(capsys, runs=("head", "base"))
    assert (status, found["rows"][1]["verdict"]) == (0, "new")


def test_what_is_within_the_noise_or_negligible_passes(store, capsys):
    store("base", a={"gradient_error": 1e-11, "call_memory_mb": 0.1})
    store("head", a={"gradient_error": 1e-8, "call_memory_mb": 2.0, "warm": 1.04e-3 / 0.59})
    status, found = compared(capsys)
    assert (status, found["counts"]) == (0, {"inconclusive": 1})
    assert compared(capsys, "--fail-on", "inconclusive")[0] == 1


def test_repeats_show_what_one_process_cannot(store, capsys):
    store("base", processes=8, a={})
    store("head", processes=8, a={"warm": 1.5e-3})
    status, found = compared(capsys)
    lower, upper = found["rows"][0]["checks"]["warm"]["interval"]
    assert status == 1
    assert 1 < lower < 1.5 < upper


def test_a_faster_wrong_gradient_is_no_improvement(store, capsys):
    store("base", a={"status": "inaccurate"})
    store("head", a={"status": "inaccurate", "warm": 1e-5})
    assert verdicts(compared(capsys)[1])["warm"] == "unchanged"


def test_on_another_machine_only_accuracy_and_counts_are_gated(store, capsys):
    about = Run.load(STORED).about
    other = {"machine": about["machine"] | {"cpu_name": "Z80"}}
    other["versions"] = about["versions"] | {"numpy": "9.9"}
    store("base", a={})
    store("head", other, a={"warm": 1.0})
    store("worse", other, a={"steps": 200})
    status, found = compared(capsys)
    assert (status, found["rows"][0]["checks"]["warm"]["gated"]) == (0, False)
    assert {(each["name"], each["head"]) for each in found["differences"]} == {
        ("processor", "Z80"),
        ("numpy", "9.9"),
    }
    assert compared(capsys, runs=("base", "worse"))[0] == 1


WORSE = {"status": "inaccurate", "warm": 1.0, "gradient_error": 0.1, "rate_evaluations": 20_000}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"identity": {"definition": 3}}, "definition 1 → 3"),
        ({"points": 4}, "1 → 4 points"),
        ({"details": {"points": [[2.0]]}}, "other points"),
        ({"details": {"balanced": True}}, "a gradient's entries balanced on one side only"),
        ({"details": {"judging": 2, "passed_second_look": True}}, "a closer look on one side only"),
    ],
)
def test_a_row_that_is_defined_differently_is_shown_and_not_gated(store, capsys, change, reason):
    usual = {"rate_evaluations": 2, "details": {"points": [[1.0]]}}
    store("base", a=usual)
    store(
        "head", a=usual | WORSE | change | {"details": usual["details"] | change.get("details", {})}
    )
    status, found = compared(capsys)
    assert (status, found["counts"]) == (0, {"inconclusive": 1})
    assert f"define 1 row(s) differently ({reason})" in found["notes"][0]
    checks = found["rows"][0]["checks"]
    assert [name for name, check in checks.items() if check["gated"]] == ["status"]
    assert (checks["status"]["head"], checks["rate_evaluations"]["head"]) == (
        "inaccurate",
        "20,000",
    )
    assert compared(capsys, "--fail-on", "inconclusive")[0] == 1


def test_a_problem_that_gains_an_experiment_is_still_gated(store, capsys):
    store("base", a={"identity": {"definition": 2}})
    store("head", a={"identity": {"definition": 3}, "steps": 200})
    assert compared(capsys)[0] == 1


def test_on_other_cores_the_errors_are_gated_and_the_times_are_not(store, capsys):
    store("base", a={"identity": {"threads": None}})
    store("head", a={"identity": {"threads": 1}, "warm": 1.0})
    store("late", a={"identity": {"threads": 1}, "status": "timeout"})
    store("wrong", a={"identity": {"threads": 1}, "gradient_error": 0.1})
    status, found = compared(capsys)
    assert (status, found["rows"][0]["checks"]["warm"]["gated"]) == (0, False)
    assert "(all cores → 1 core), so their times are shown" in found["notes"][0]
    assert compared(capsys, runs=("base", "late"))[1]["counts"] == {"inconclusive": 1}
    assert compared(capsys, runs=("base", "wrong"))[0] == 1


def test_an_acceptance_does_not_swallow_a_time_that_has_not_grown(store, capsys, tmp_path):
    store("base", a={})
    store("head", a={})
    (tmp_path / "odearena-gate.toml").write_text('[[accept]]\ncheck = "warm"\nreason = "old"')
    found = compared(capsys)[1]
    assert found["counts"] == {"inconclusive": 1}
    assert "accepted nothing" in found["notes"][0]


def test_nothing_measured_is_no_pass(store, capsys):
    store("base", a={"status": "unavailable"})
    assert compared(capsys, runs=("base", "base"))[0] == 1


@pytest.mark.parametrize(
    ("rules", "status"),
    [
        ('[thresholds]\nsteps = "2.5x"', 0),
        ('[thresholds]\nwork = "off"', 0),
        ('[thresholds]\nwork = "off"\nsteps = "50%"', 1),
        ('[[row]]\nbackend = "a*"\nsteps = "150%"', 0),
        ('[[row]]\nmeasure = "fit"\nsteps = "150%"', 1),
        ('[[accept]]\ncheck = "steps"\nreason = "a safer controller"', 0),
        ('[[accept]]\ncheck = "warm"\nreason = "x"', 1),
        ('[[accept]]\ncheck = "work"\nup_to = "1.5x"\nreason = "x"', 1),
        ('[[accept]]\ncheck = "work"\nbase = "abcdef0"\nreason = "x"', 0),
        ('[[accept]]\ncheck = "work"\nbase = "1234567"\nreason = "x"', 1),
    ],
)
def test_the_gate_file_sets_thresholds_and_accepts_changes(store, capsys, tmp_path, rules, status):
    store("base", {"commit": {"id": "abcdef0123"}}, abc={})
    store("head", abc={"steps": 200})
    (tmp_path / "odearena-gate.toml").write_text(rules)
    assert main(["compare", "base", "head"]) == status
    assert ("a safer controller" in capsys.readouterr().out) == ("safer" in rules)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ('[thresholds]\nwram = "5%"', "did you mean 'warm'"),
        ("[thresholds]\nwarm = 1.5", '[thresholds] warm: should be a growth such as "10%"'),
        ('[[accept]]\ncheck = "warm"', "[accept 1]: 'reason' is missing"),
        ('[[accept]]\ncheck = "setps"\nreason = "x"', "did you mean 'steps'"),
        ('[accept]\ncheck = "warm"', "each headed [[accept]]"),
        ('[[row]]\nbackend = "a"', "sets no threshold"),
    ],
)
def test_a_wrong_gate_file_is_refused(store, capsys, tmp_path, rules, message):
    store("base", a={})
    (tmp_path / "gate.toml").write_text(rules)
    assert main(["compare", "base", "base", "--gate", "gate.toml"]) == 2
    assert message in capsys.readouterr().err


def cut(path, keep=0.5):
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "no such folder": shutil.rmtree,
    "has no run.json": lambda run: (run / "run.json").unlink(),
    "run.json: is cut short": lambda run: cut(run / "run.json"),
    "1.json: is cut short": lambda run: cut(run / "measurements" / f"{1:016}.json"),
    "benchmark.json: is cut short": lambda run: cut(run / "benchmark.json"),
    "results.csv: has 0 rows": lambda run: cut(run / "results.csv", 0.3),
    "in its last row": lambda run: cut(run / "results.csv", 0.99),
    "holds 1 of its 2": lambda run: (run / "measurements" / f"{1:016}.json").unlink(),
    "not a whole measurement": lambda run: edit(
        run / "measurements" / f"{0:016}.json", outcomes=[]
    ),
    "has format 2, and this odearena reads 1; upgrade": lambda run: edit(
        run / "run.json", format=2
    ),
    "names no format": lambda run: (run / "run.json").write_text("[]"),
    "has no 'machine'": lambda run: edit(run / "run.json", machine=None),
}


@pytest.mark.parametrize("side", ["base", "head"])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_run_is_never_a_pass(store, capsys, tmp_path, cause, side):
    store("base", a={}, b={})
    store("head", a={}, b={})
    DAMAGE[cause](tmp_path / side)
    assert main(["compare", "base", "head", "--fail-on", "never", "--junit", "junit.xml"]) == 2
    assert cause in capsys.readouterr().err
    assert cause in ElementTree.parse("junit.xml").find(".//error").get("message")


def test_a_stored_run_of_format_1_can_be_compared(store, capsys):
    status, found = compared(capsys, runs=(STORED, STORED))
    assert (status, found["counts"], found["differences"]) == (0, {"unchanged": 2}, [])


def test_the_reports_for_ci_keep_users_text_as_text(store, capsys, tmp_path):
    name, reason = "a|b <script>", "[red] & \x1b[2J @everyone"
    store("base", **{name: {}, "c": {}})
    store("head", **{name: {"status": "failed", "reason": reason}, "c": {}})
    assert main(["compare", "base", "head", "--markdown", "out/pr.md", "--junit", "j.xml"]) == 1
    assert "[red] & \\x1b[2J" in capsys.readouterr().out
    markdown = (tmp_path / "out" / "pr.md").read_text()
    assert markdown.startswith("## odearena: Failed: 1 regressed, 1 inconclusive")
    assert r"a\|b \<script\>" in markdown
    assert "@everyone" not in markdown  # which GitHub would notify, escaped or not
    suite = ElementTree.parse("j.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["2", "1", "1"]
    assert suite.find("testcase").get("name").startswith(name)


def test_with_many_pairs_the_interval_is_students():
    logs = np.random.default_rng(0).normal(0.2, 0.17, 2000)
    estimate = noise.paired([([1.0], [np.exp(each)]) for each in logs])
    expected = stats.ttest_1samp(logs, 0).confidence_interval(0.99)
    assert np.log(estimate.interval(0.99)) == pytest.approx(list(expected), rel=1e-3)


def test_a_slow_spell_cancels_between_turns():
    spell = np.repeat([1.0, 1.6, 1.0, 1.6, 1.6], 40)
    assert np.exp(noise.log_ratio(spell, 1.25 * spell[::5])) == pytest.approx(1.25)


def test_one_odd_process_is_no_regression():
    even, odd = ([1.0] * 40, [1.0] * 40), ([1.0] * 40, [1.45] * 40)
    for pairs in ([odd], [odd, odd], [odd, even, even]):
        assert time_verdict(noise.paired(pairs, wary=True), 1.1, 0.05 / 40) == "inconclusive"


def test_history_marks_each_step_with_what_changed(store, capsys, tmp_path):
    versions = Run.load(STORED).about["versions"]
    wobble = [1.0, 1.3, 0.9, 1.1, 1.2, 1.0, 0.8, 1.1, 1.0, 1.25, 0.9, 1.0]
    for day, factor in enumerate(wobble, 1):
        about = {"started": f"2026-03-{day:02}T00:00:00+00:00"}
        about["versions"] = versions | {"jax": "0.12" if day < 7 else "0.10"}
        slow = {"warm": 1e-3 * factor * (2 if day >= 7 else 1)}
        store(f"runs/{13 - day}", about, a=slow, b={"gradient_error": 2e-6 if day < 10 else 1e-3})
    (tmp_path / "runs" / "1" / "results.csv").write_text("")
    assert main(["history", "runs", "--out", "out"]) == 0
    printed = capsys.readouterr().out
    table = pd.read_csv("out/history.csv").dropna(subset="stepped")
    found = table[["run", "backend", "stepped"]].to_numpy().tolist()
    assert found == [[7, "a", "warm"], [10, "b", "gradient_error"]]
    assert any("warm" in line and "jax 0.12 → 0.10" in line for line in printed.splitlines())
    assert "Skipped runs/1/results.csv" in printed
    assert len(list(tmp_path.glob("out/figures/*.png"))) == 1
