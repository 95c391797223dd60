"""`odearena track` on a real repository. No verdict here rests on a time."""

import json

import pytest
from repositories import BENCH, LIBRARY, ONCE, commit, git, snapshot
from support import command

from odearena.gate.history.reading import read_history
from odearena.gate.rules import Rules
from odearena.gate.rules_file import read_rules
from odearena.store.record import read_records


def track(repository, *flags):
    words = ["track", "../kept", "-b", "bench.py", "decay.toml", *ONCE, *flags]
    done = command(*words, "--out", "../out", "--overwrite", cwd=repository)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def made(repository):
    records, _ = read_records(repository.parent / "kept")
    return [(x.purpose, x.base and x.base.depth, x.head.depth) for x in records]


def test_each_commit_is_set_against_the_last_recorded_and_now_and_then_the_release(repository):
    assert track(repository)[1]["counts"] == {"new": 1}
    commit(repository, {"README": "no change"}, "Unmeasured")
    commit(repository, {"decay/__init__.py": LIBRARY.format("2", 1e-3)}, "Wrong <b>")
    status, found = track(repository)
    assert (status, found["counts"]) == (0, {"regressed": 1})
    commit(repository, {"README": "none again"})
    (repository / "bench.py").write_text("not committed")
    before, kept = snapshot(repository), snapshot(repository.parent / "kept")
    _, found = track(repository, "--release-every", "2")
    assert any(
        "Against the release" in x and "1 row(s) have regressed" in x for x in found["notes"]
    )
    assert made(repository) == [
        ("chain", None, 1),
        ("chain", 1, 3),
        ("chain", 3, 4),
        ("release", 1, 4),
    ]
    assert snapshot(repository) == before
    assert kept.items() <= snapshot(repository.parent / "kept").items()

    history = read_history(repository.parent / "kept", read_rules(None, ["off"]))
    found = {step.finding.check: step for step in history.steps}
    assert found.keys() == {"status", "gradient_error"}
    assert [subject for _, subject in found["status"].commits] == ["Wrong <b>", "Unmeasured"]
    assert [*map(str, found["gradient_error"].changed)] == ["decay 1 → 2"]
    assert {
        each.origin for series in history.rows.values() for each in series.ratios["warm"].values()
    } == {0}


@pytest.mark.slow
def test_a_broken_commit_does_not_break_the_curve(repository):
    track(repository)
    commit(repository, {"bench.py": "def ("})
    assert track(repository)[1]["rows"][0]["checks"]["status"]["head"] == "gone"
    commit(repository, {"bench.py": BENCH.format("make('a')")})
    track(repository)
    assert made(repository)[-1] == ("check", 1, 3)
    (series,) = read_history(repository.parent / "kept", Rules()).rows.values()
    assert (series.status[1], series.ratios["warm"][2].origin) == ("gone", 0)


@pytest.mark.slow
def test_a_recorded_commit_that_no_longer_builds_stops_nothing(repository):
    track(repository)
    commit(repository, {"builds": ""})
    status, found = track(
        repository, "--install", "test -e builds && cp -r decay $VIRTUAL_ENV/lib/*/site-packages"
    )
    assert (status, made(repository)[-1]) == (0, ("chain", None, 2))
    assert "There is no comparison with" in found["warnings"][0]
    assert len([*(repository.parent / "out" / "logs").glob("*-install.log")]) == 2  # each once


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["../kept", "--release", "v9"], "--release v9: "),
        (["../kept", "--install", "exit 3"], "exited with status 3 on the head"),
        (["data.csv"], "data.csv: cannot hold a history"),
    ],
)
def test_bad_input_records_nothing(repository, words, message):
    done = command("track", *words, "decay.toml", "--out", "../out", cwd=repository)
    assert (done.returncode, made(repository)) == (2, [])
    assert message in done.stderr


def test_a_release_on_another_branch_is_refused(repository):
    later = commit(repository, {})
    done = command("track", "../kept", "--head", "HEAD~1", "--release", later, cwd=repository)
    assert (done.returncode, "git merge-base" in done.stderr) == (2, True)


def test_a_shallow_clone_is_refused(repository, tmp_path):
    commit(repository, {})
    git(tmp_path, "clone", "--depth=1", repository.as_uri(), "shallow")
    assert "fetch-depth: 0" in command("track", "../kept", cwd=tmp_path / "shallow").stderr
