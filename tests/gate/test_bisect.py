"""`odearena bisect`: for real on an error, and with scripted times for the search itself."""

import json
import math
from itertools import count

import pytest
from markdown_it import MarkdownIt
from repositories import LIBRARY, ONCE, Scripted, commit, git, snapshot
from support import command

from odearena.base.errors import InputError
from odearena.gate.comparison import Comparison, Workspace
from odearena.gate.judge import Judge
from odearena.gate.rounds import Rounds
from odearena.gate.rules import Rules

NASTY = "Use <b>less</b> [memory](x) for *#1*, @everyone :tada: www.example.org"


@pytest.mark.slow
def test_it_finds_a_wrong_gradient_past_a_commit_that_cannot_be_imported(repository):
    good = git(repository, "rev-parse", "HEAD").strip()
    commit(repository, {"README": "harmless"})
    broken = commit(repository, {"decay/__init__.py": "def ("})
    commit(repository, {"decay/__init__.py": LIBRARY.format("1", 0)})
    wrong = commit(repository, {"decay/__init__.py": LIBRARY.format("2", 1e-3)}, NASTY)
    (repository / "bench.py").write_text("not committed")
    before = snapshot(repository)
    words = [good, "HEAD", "-b", "bench.py", "decay.toml", *ONCE, "--out", "../out"]
    done = command("bisect", *words, cwd=repository)
    assert (done.returncode, snapshot(repository)) == (0, before)
    found = json.loads(done.stdout)
    (culprit,) = found["first_bad"]
    assert culprit["commits"] == [{"id": wrong, "subject": NASTY}]
    assert [each["check"] for each in culprit["checks"]] == ["status", "gradient_error"]
    assert "SyntaxError" in found["skipped"][broken]


def test_a_commits_subject_stays_text_in_the_summary(search, tmp_path):
    for time in (1, 2):
        commit(search.folder, {"times": json.dumps({"a": time})}, NASTY)
    assert search(refs=["HEAD~1", "HEAD"]) == (0, [[NASTY]])
    summary = (tmp_path / "out" / "summary.md").read_text("utf-8")
    html = MarkdownIt("gfm-like", {"linkify": False}).render(summary)
    assert NASTY.replace("<", "&lt;").replace(">", "&gt;") in html.replace("\u2060", "")
    assert not any(each in html for each in ("@everyone", "#1", ":tada:", "www."))


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Each commit's file `times` has its backends' times, or null if it does not build.

    `flukes` are commits whose first comparison is off by that factor throughout.
    """
    folder, numbers, flukes = tmp_path / "repository", count(), {}

    def compare(self, old, new, goal, fallback=None):
        sides = []
        for version in (old, new):
            if not (times := json.loads(git(folder, "show", f"{version.commit}:times"))):
                raise InputError("it does not build")
            factor = flukes.pop(version.commit, 1)
            times = {name: [factor * each] for name, each in times.items()}
            sides.append(Scripted(tmp_path / f"side-{next(numbers)}", times))
        Rounds(*sides, Rules(), tmp_path / "core", lambda _: None, goal).measure(600)
        judge = Judge(sides[0].run, sides[1].run, Rules())
        return Comparison(sides[0].run, sides[1].run, judge, judge.judgement())

    def run(times=(), odd=(), refs=None):
        for k, each in enumerate(times):
            text = json.dumps({"a": each} if isinstance(each, int | float) else each)
            flukes[commit(folder, {"times": text}, str(k))] = dict(odd).get(k, 1)
        refs = refs or [f"HEAD~{len(times) - 1}", "HEAD"]
        done = command("bisect", *refs, "--json", "--out", tmp_path / "out", cwd=folder)
        if done.returncode == 2:
            return done.stderr
        run.found = json.loads(done.stdout)
        return done.returncode, [
            [x["subject"] for x in c["commits"]] for c in run.found["first_bad"]
        ]

    monkeypatch.setattr(Workspace, "compare", compare)
    run.folder = folder
    return run


@pytest.mark.parametrize("planted", [1, 6, 8])
def test_a_slowdown_is_found_wherever_it_is(search, planted):
    times = [1.25 if k >= planted else 1 for k in range(9)]
    times[4] = None
    assert search(times) == (0, [[str(planted)]])
    assert len(search.found["skipped"]) == 1


@pytest.mark.parametrize(("odd", "planted"), [({4: 1.3}, 7), ({4: 0.8}, 2)])
def test_a_commit_that_was_misjudged_is_measured_again(search, odd, planted):
    assert search([1.25 if k >= planted else 1 for k in range(9)], odd) == (0, [[str(planted)]])


def test_a_commit_that_does_not_build_right_before_the_change_is_named_with_it(search):
    assert search([1, 1, None, 1.5, 1.5]) == (1, [["2", "3"]])


def test_each_row_gets_its_own_commit(search):
    times = [{"a": 1.3 if k >= 1 else 1, "b": 2 if k >= 3 else 1} for k in range(5)]
    assert search(times) == (0, [["1"], ["3"]])


def test_creep_is_named_as_gradual_where_it_crosses_the_threshold(search):
    assert search([1.04**k for k in range(7)]) == (0, [[str(math.ceil(math.log(1.1, 1.04)))]])
    assert search.found["first_bad"][0]["gradual"]


def test_it_goes_into_a_merged_branch(search):
    commit(search.folder, {"times": '{"a": 1}'})
    git(search.folder, "branch", "-M", "main")
    git(search.folder, "switch", "-c", "side")
    for k, time in enumerate([1, 1.5, 1.5]):
        commit(search.folder, {"times": json.dumps({"a": time})}, f"side {k}")
    git(search.folder, "switch", "main")
    commit(search.folder, {"README": "meanwhile"})
    git(search.folder, "merge", "side", "-m", "merge")
    assert search(refs=["HEAD~2", "HEAD"]) == (0, [["side 1"]])
    assert search.found["first_bad"][0]["merge"] == git(search.folder, "rev-parse", "HEAD").strip()


def test_without_a_regression_nothing_is_blamed(search):
    assert search([1, 2, 1]) == (1, [])
    assert "name the older one first" in search(refs=["HEAD", "HEAD~2"])
