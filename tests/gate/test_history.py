"""Histories from records whose changes are known, and their page in a real browser."""

import json
import math
import shutil
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd
import pytest
from support import ROOT, command

from odearena.gate.history.branch import on_branch
from odearena.gate.history.commits import TrackedCommits
from odearena.gate.history.reading import read_history
from odearena.gate.history.timeline import History
from odearena.gate.rules import Rules
from odearena.stats.noise import RatioEstimate
from odearena.store.measurement import RowKey
from odearena.store.record import Commit, Reading, Record, RecordedRow, add_record

NASTY = "</script><img src=x onerror=\"document.title='run'\"> *a* @b"
ERROR = 0.025  # of three rounds
_CLOCK = count()


def key(backend="a"):
    return RowKey("p", backend, "gradient", "cpu", "float64", 1e-6, 1)


def sha(k):
    return f"{k:02}" * 20


def reading(status="ok", **values):
    usual = {"warm": 1e-3, "gradient_error": 2e-6, "steps": 100, "call_memory": 40.0}
    return Reading(status, usual | values if status in ("ok", "inaccurate") else {})


def row(ratio=1.0, base=None, head=None, error=ERROR):
    base, head = base or reading(), head or reading()
    ratios = (
        {"warm": RatioEstimate(math.log(ratio), error, 8)} if base.values and head.values else {}
    )
    return RecordedRow(base, head, ratios, {}, [])


def record(base, head, rows, purpose="chain", jax=("1", "1"), subject="commit {}"):
    """All commits are of one second, so only their depth orders them."""
    old, new = (
        Commit(sha(k), subject.format(k), 1_780_000_000, k, {"version": {"jax": version}})
        for k, version in zip((base, head), jax, strict=True)
    )
    between = [(sha(k), subject.format(k)) for k in range(head, base, -1)]
    rows = rows if isinstance(rows, dict) else {key(): rows}
    when = f"2026-06-01T00:00:00.{next(_CLOCK):06}"
    return Record(purpose, when, "Z80", 1e-3, old, new, between, len(between), rows)


def chained(ratios):
    return [record(k, k + 1, row(ratio)) for k, ratio in enumerate(ratios)]


def followed(records):
    return (history := History()), TrackedCommits(records, Rules(), history).unresolved


def marks(history):
    return [(x.since, x.at, x.finding.check, x.verdict) for x in history.worst_first]


def test_ratios_multiply_and_their_variances_add():
    history, _ = followed(chained([1.02, 1.25, 0.99, 0.7]))
    last = history.rows[key()].ratios["warm"][4]
    assert last.value == pytest.approx(1.02 * 1.25 * 0.99 * 0.7)
    assert math.log(last.high / last.value) == pytest.approx(2.5758 * ERROR * 4**0.5, rel=1e-4)
    assert marks(history) == [(1, 2, "warm", "regressed"), (3, 4, "warm", "improved")]
    assert history.steps[0].commits == [(sha(2), "commit 2")]


def test_a_release_corrects_the_drift_by_the_weighted_mean():
    history, _ = followed([*chained([1.01] * 9), record(0, 9, row(1.0), "release")])
    # The chain has nine times the variance of the one comparison.
    assert history.rows[key()].ratios["warm"][9].value == pytest.approx(1.01 ** (9 / 10))
    assert marks(history) == []


def test_creep_is_suspected_and_a_direct_comparison_settles_it():
    records = chained([1, 1, 1.3, 1, 1, *[1.04] * 5])
    history, doubts = followed(records)
    assert marks(history) == [(2, 3, "warm", "regressed")]
    assert doubts == {(sha(5), sha(10)): {key()}}

    history, doubts = followed([*records, record(5, 10, row(1.04**5), "check")])
    assert (marks(history)[1:], doubts) == ([(5, 10, "warm", "creep")], {})
    creep = history.worst_first[1]
    assert (creep.finding.ratio, creep.length) == (pytest.approx(1.04**5), 5)
    history, doubts = followed([*records, record(5, 10, row(1.0), "check")])
    assert (len(history.steps), doubts) == (1, {})


def test_a_release_shows_creep_too_slow_for_the_chain_and_net_of_a_step():
    ratios = [1.005] * 60
    ratios[30] = 0.7
    records = [*chained(ratios), record(0, 60, row(math.prod(ratios)), "release")]
    history, _ = followed(records)
    assert marks(history) == [(0, 60, "warm", "creep"), (30, 31, "warm", "improved")]
    assert history.worst_first[0].finding.ratio == pytest.approx(1.005**59)


@pytest.mark.parametrize("seed", range(3))
def test_noise_alone_marks_nothing(seed):
    noise = iter(np.random.default_rng(seed).lognormal(0, 0.8 * ERROR, 1000))
    records = chained([next(noise) for _ in range(90)])
    records += [record(0, k, row(next(noise)), "release") for k in range(10, 91, 10)]
    assert marks(followed(records)[0]) == []


@pytest.mark.parametrize(("slower", "expected"), [((1.3, 1.3), 1), ((1, 1.3), 2)])
def test_two_jobs_with_one_base_still_put_a_step_at_its_commit(slower, expected):
    history, _ = followed([record(0, 2, row(slower[1])), record(0, 1, row(slower[0]))])
    assert marks(history) == [(expected - 1, expected, "warm", "regressed")]
    assert history.steps[0].commits == [(sha(expected), f"commit {expected}")]


def test_neighbours_that_never_met_and_seem_to_differ_are_to_be_compared():
    records = [record(0, 1, row()), record(0, 2, row(1.13))]
    assert (sha(1), sha(2)) in followed(records)[1]
    history, doubts = followed([*records, record(1, 2, row(1.13), "check")])
    assert (marks(history), doubts) == ([(1, 2, "warm", "regressed")], {})


def test_an_old_unproven_rise_hides_no_later_creep():
    records = [record(0, 1, row(1.2, error=0.17)), *chained([1, *[1] * 9, *[1.04] * 5])[1:]]
    assert followed(records)[1] == {(sha(10), sha(15)): {key()}}


def test_creep_is_suspected_even_if_each_commit_got_one_round():
    once = [replace(row(x, error=0.17), usual_errors={"warm": 0.05}) for x in [1, *[1.04] * 5, 1]]
    history, doubts = followed([record(k, k + 1, each) for k, each in enumerate(once)])
    assert (history.steps, doubts) == ([], {(sha(1), sha(6)): {key()}})


def test_commits_that_a_forced_push_dropped_are_left_out():
    records, own = chained([1, 1.3, 1]), record(1, 2, row())
    amended = replace(own, head=replace(own.head, id="f" * 40), commits=[("f" * 40, "amended")])
    assert on_branch([*records, amended]) == [records[0], amended]
    # But a late job for an older commit drops nothing.
    late = [record(0, 2, row()), record(2, 3, row()), record(0, 1, row())]
    assert on_branch(late) == late


def test_a_count_that_only_the_processor_changed_is_no_step():
    new = reading(steps=110)
    assert marks(followed([record(0, 1, row()), record(1, 2, row(1, new, new))])[0]) == []


def test_errors_counts_memory_and_statuses_are_followed():
    readings = [reading(steps=n) for n in (100, 100, 102, 104, 106)]
    readings += [reading(steps=106, call_memory=90.0)]
    readings += [reading("inaccurate", steps=106, call_memory=90.0, gradient_error=1e-2)]
    ratios = [1, 1, 1, 1, 1, 0.5]  # the wrong gradient is the faster, and wins nothing
    records = [record(k, k + 1, row(x, *readings[k : k + 2])) for k, x in enumerate(ratios)]
    assert marks(followed(records)[0]) == [
        (5, 6, "status", "regressed"),
        (5, 6, "gradient_error", "regressed"),
        (4, 5, "call_memory", "regressed"),
        (1, 4, "steps", "creep"),
    ]


def test_a_new_runner_changes_no_time_or_memory_but_its_library_can_change_an_error():
    new = reading(warm=5e-3, call_memory=400.0, gradient_error=1e-4)
    history, _ = followed([record(0, 1, row()), record(1, 2, row(1, new, new), jax=("2", "2"))])
    assert marks(history) == [(1, 2, "gradient_error", "regressed")]
    assert [*map(str, history.steps[0].changed)] == ["jax 1 → 2"]
    assert "the environment is the cause" in history.steps[0].finding.note


def test_a_row_that_failed_for_a_while_is_joined_across_the_gap():
    failed = reading("failed")
    records = [record(0, 1, row()), record(1, 2, row(head=failed)), record(2, 3, row(base=failed))]
    assert followed(records)[1] == {(sha(1), sha(3)): {key()}}
    history, doubts = followed([*records, record(1, 3, row(1.5), "check")])
    assert (doubts, marks(history)[1]) == ({}, (1, 3, "warm", "regressed"))
    assert history.worst_first[1].length == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "is cut short"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade odearena"),
        (lambda text: text.replace(f"{ERROR}", "0"), "out of range"),
        (lambda text: text.replace('"warm": 0.001', '"warm": 0'), "a ratio has no times"),
        (lambda text: "[]", "is not a whole record"),
    ],
)
def test_a_damaged_record_is_skipped_with_its_cause(tmp_path, damage, cause):
    _, path = (add_record(tmp_path, each) for each in chained([1.3, 1]))
    path.write_text(damage(path.read_text()))
    history = read_history(tmp_path, Rules())
    assert marks(history) == [(0, 1, "warm", "regressed")]
    assert str(path) in history.notes[0]
    assert cause in history.notes[0]


def test_the_same_record_twice_is_two_files(tmp_path):
    same = record(0, 1, row())
    assert add_record(tmp_path, same) != add_record(tmp_path, same)
    assert [json.loads(x.read_text())["format"] for x in tmp_path.glob("records/*")] == [1, 1]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A run of the first release, and then tracked commits."""
    folder = tmp_path_factory.mktemp("history")
    shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "run", folder / "kept" / "old")
    for k, ratio in enumerate([1, 1.3, 1, 1, 2]):
        rows = {key(NASTY): row(ratio), key("steady"): row()}
        add_record(folder / "kept", record(k, k + 1, rows, jax=("1", NASTY), subject=NASTY))
    done = command("history", "kept", "--out", "out", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "4 rows over 6 tracked commits and 1 stored run" in done.stdout
    return folder / "out"


def test_the_table_has_the_old_run_and_each_commits_ratio(published):
    table = pd.read_csv(published / "history.csv")
    assert set(table.query("run == 1")["backend"]) == {"scipy-fd", "pinn-jax"}
    own = table[table["backend"] == NASTY]
    assert own["warm_ratio"].tolist() == pytest.approx([1, 1, 1.3, 1.3, 1.3, 2.6], rel=1e-4)
    assert own.dropna(subset="stepped")["run"].tolist() == [4, 7]


@pytest.mark.parametrize("width", [1400, 390])
def test_the_page_opens_with_the_worst_step_and_keeps_text_as_text(published, visit, width):
    page = visit(published / "history.html", width)
    steps = page.locator("#steps tbody tr")
    assert [x.split()[1] for x in steps.locator("td:nth-child(3)").all_inner_texts()] == [
        "×2.00",
        "×1.30",
    ]
    assert steps.first.inner_text().count(NASTY) == 3  # the backend, the subject and the version
    assert (page.title(), page.locator("img").count()) == ("odearena history", 0)

    steps.first.locator("a").click()
    card = page.locator("article:target")
    card.locator(".ring").first.wait_for(state="attached")
    assert (card.locator(".ring").count(), card.locator(".band").count()) == (2, 1)
    assert "×2.60 [2.25, 3.00]" in card.locator(".readout").inner_text()
    card.locator(".plot").press("ArrowLeft")
    assert f"{sha(4)[:10]}, 2026-05-28: ok, ×1.30" in card.locator(".readout").inner_text()
    assert card.locator(".readout").inner_text().endswith(NASTY)
    for check in ("steps", "cold", "error"):
        page.select_option("[name=check]", check)
    assert "2.0e-6" in card.locator(".readout").inner_text()

    page.fill("[name=words]", "STEADY gradient")
    assert (page.locator("article:visible").count(), steps.locator("visible=true").count()) == (
        1,
        0,
    )
    page.fill("[name=words]", "")
    page.check("[name=stepped]")
    assert page.locator("output").inner_text() == "1 of 4 rows"
