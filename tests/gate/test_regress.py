"""`odearena regress` on real repositories. No verdict here rests on a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from repositories import BENCH, LIBRARY, ONCE, Scripted, commit, git, snapshot
from support import command

from odearena.cli.main import main
from odearena.gate import checkout
from odearena.gate.harness import provide_odearena
from odearena.gate.judge import Judge
from odearena.gate.protocol import PROTOCOL
from odearena.gate.rounds import Goal, Rounds
from odearena.gate.rules import Rules
from odearena.store.run import Run


def gate(repository, *flags):
    words = ["regress", "decay.toml", "-b", "bench.py", *ONCE, "--out", "../out", *flags]
    done = command(*words, cwd=repository)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_uncommitted_faults_are_caught_in_turns_and_the_tree_is_left_alone(repository, capsys):
    commit(repository, {"bench.py": BENCH.format("make('a'), make('b'), make('c')")})
    (repository / "bench.py").write_text(BENCH.format("make('a'), make('b', fails=True)"))
    (repository / "decay" / "__init__.py").write_text(LIBRARY.format("2", 1e-3))
    before = snapshot(repository)
    status, found = gate(repository)
    assert snapshot(repository) == before
    assert (status, found["counts"], found["warnings"]) == (1, {"regressed": 3}, [])
    wrong, broken, gone = (row["checks"] for row in found["rows"])
    assert (wrong["status"]["head"], wrong["gradient_error"]["head"]) == ("inaccurate", "1.0e-03")
    assert (broken["status"]["head"], gone["status"]["head"]) == ("failed", "gone")
    assert {"kind": "version", "name": "decay", "base": "1", "head": "2"} in found["differences"]
    assert Path(os.environ["CALLS"]).read_text().count("12") >= 3

    assert main(["compare", "../out/base", "../out/head", "--threshold", "off", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["rows"] == found["rows"]


@pytest.mark.slow
def test_a_library_is_installed_on_each_side_and_not_outside(repository):
    commit(repository, {"decay/__init__.py": LIBRARY.format("2", 1e-3)})
    install = "pip install --no-build-isolation --no-index ."
    status, found = gate(repository, "--base", "HEAD~1", "--head", "HEAD", "--install", install)
    assert (status, found["warnings"]) == (1, [])
    for side, version in (("base", "1"), ("head", "2")):
        origin = Run.load(repository.parent / "out" / side).about["imported"]["decay"]
        assert origin["version"] == version
        assert f"/{side}/.venv/" in origin["path"]
    outside = subprocess.run([sys.executable, "-P", "-c", "import decay"], check=False)
    assert outside.returncode


def test_a_file_that_the_head_has_broken_loses_its_rows(repository):
    (repository / "decay.toml").write_text("[states")
    status, found = gate(repository)
    assert (status, found["rows"][0]["checks"]["status"]["head"]) == (1, "gone")
    assert found["warnings"][-1].startswith("On the head: decay.toml: is not valid TOML")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--base", "nowhere"], "has no such commit"),
        (["--base-python", "no-such-python"], "there is no such Python"),
        (["--install", "echo no wheel; exit 3"], "exited with status 3 on the base: no wheel"),
        (["-b", "jax-odient"], "did you mean 'jax-odeint'"),
    ],
)
def test_what_cannot_be_set_up_is_bad_input(repository, capsys, flags, message):
    assert main(["regress", "decay.toml", "--out", "../out", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_checkout_of_odearena_is_measured_by_itself(tmp_path):
    files = ["odearena/cli/main.py", "odearena/cli/side.py", "benches/test_solve.py"]
    files += ["backends/scipy_fd.py", "problems/pendulum.toml"]
    commit(tmp_path / "clone", dict.fromkeys(files, "# of the clone"))
    provide_odearena("the base", Path(sys.executable), tmp_path / "clone", tmp_path / "harness")
    for name in files:
        provided = tmp_path / "harness" / "odearena" / name.removeprefix("odearena/")
        assert provided.read_text() == "# of the clone"


def odearena_that_sends(message):
    """The files of an odearena whose side sends that as its plan. None stands for no side."""
    names = ["odearena/__init__.py", "odearena/cli/__init__.py", "odearena/cli/main.py"]
    names += [f"{folder}/README" for folder in ("backends", "problems", "benches")]
    files = dict.fromkeys(names, "")
    if message is not None:
        files["odearena/cli/side.py"] = f"print({json.dumps(message)!r}, flush=True); input()"
    return files


@pytest.mark.parametrize(
    ("plan", "cause", "advice"),
    [
        (None, "is too old", "name a later commit"),
        ({"rows": []}, "is too old", "name a later commit"),
        ({"definition": 2}, "speaks protocol 2", "name a later commit"),
        ({"definition": 99}, "speaks protocol 99", "run the command with that side's odearena"),
    ],
)
def test_a_side_of_another_protocol_is_refused(repository, capsys, plan, cause, advice):
    base = commit(repository, odearena_that_sends(plan))
    assert main(["regress", "--base", base, "--out", "../out"]) == 2
    assert (
        f"the base, {base[:10]}, cannot be measured: its odearena {cause}, and the gate speaks "
        f"protocol {PROTOCOL}; {advice}"
    ) in capsys.readouterr().err


def test_a_side_refuses_a_gate_of_another_protocol(repository, capsys, monkeypatch):
    monkeypatch.setattr("odearena.gate.side.PROTOCOL", 99)
    assert main(["regress", "decay.toml", "-b", "bench.py", "--out", "../out"]) == 2
    message = capsys.readouterr().err
    assert f"its odearena speaks protocol {PROTOCOL}, and the gate speaks protocol 99" in message


def test_a_shallow_clone_with_a_submodule_is_copied_whole(repository, tmp_path):
    commit(tmp_path / "inner", {"file": "inner"})
    git(repository, "submodule", "add", tmp_path / "inner", "sub")
    commit(repository, {"data.csv": "second"})
    commit(repository, {"data.csv": "third"})
    git(tmp_path, "clone", "--depth=2", "--recurse-submodules", repository.as_uri(), "shallow")
    shallow, copy = tmp_path / "shallow", tmp_path / "copy"
    checkout.check_out(shallow, checkout.commit_of(shallow, "HEAD~1", "--base"), copy)
    assert [(copy / name).read_text() for name in ("data.csv", "sub/file")] == ["second", "inner"]


def scripted(folder, budget, **ratios):
    """The number of rounds that each row got, their order, and the judgement."""
    base = Scripted(folder / "base", {name: [1.0] for name in ratios})
    head, told = Scripted(folder / "head", ratios), []
    Rounds(base, head, Rules(), folder / "core", told.append, Goal()).measure(budget)
    rounds = {key: len(each.outcomes) for key, each in head.run.measurements.items()}
    order = [line.split()[1].rstrip(":") for line in told]
    return rounds, order, Judge(base.run, head.run, Rules()).judgement()


def test_rows_that_look_clearly_slower_are_followed_past_the_budget_and_the_worst_first(tmp_path):
    ratios = {"same": [1.0], "slower": [1.15], "slowest": [1.4], "fluke": [1.3, 0.9]}
    rounds, order, found = scripted(tmp_path, 0, **ratios)
    assert (rounds["same"], rounds["fluke"]) == (1, 2)
    assert order[4:7] == ["slowest", "slowest", "fluke"]
    verdicts = [row.verdict for row in found.rows]
    assert verdicts == ["inconclusive", "regressed", "regressed", "inconclusive"]
    # One round leaves exp(t × 0.17), with Student's 3.707 for 99% at six degrees of freedom.
    assert found.headline("regressed") == (
        "Failed: 2 regressed, 2 inconclusive. 2 rows are unresolved, and a slowdown of up to 88% "
        "could have been missed."
    )


@pytest.mark.slow
def test_a_backend_file_does_not_hide_the_library_of_its_name(repository):
    commit(repository, {"optax.py": "from optax import adam\n" + BENCH.format("make('t')")})
    status, found = gate(repository, "-b", "optax.py")
    assert (status, found["counts"]) == (0, {"unchanged": 2})
    assert found["warnings"] == ["Both sides are the same commit; name another with --base."]


def test_only_rows_in_doubt_get_more_rounds(tmp_path):
    rounds, *_ = scripted(tmp_path, 600, same=[1.0], far=[10.0], near=[1.25], wild=[0.7, 1.5])
    assert rounds == {"same": 3, "far": 1, "near": 3, "wild": 20}


def test_a_warm_round_serves_two_problems_and_times_no_first_call(repository, monkeypatch):
    other = (repository / "decay.toml").read_text().replace("guess = 1", "guess = 0.8")
    commit(repository, {"other.toml": other})
    # One round can resolve no warm time, so a second follows, and that is the last.
    monkeypatch.setattr("odearena.gate.rounds.MOST_ROUNDS", 2)
    words = ["decay.toml", "other.toml", "-b", "bench.py", "--measure=gradient", "--out=../out"]
    off = ["--threshold=cold=off", "--threshold=memory=off", "--threshold=warm=0.1%"]
    done = command("regress", *words, *off, "--time-budget=1e6", cwd=repository)
    assert "decay, other a: warm round 1 (gradient)" in done.stderr
    for side in ("base", "head"):
        rows = Run.load(repository.parent / "out" / side).measurements.values()
        assert [row.identity["tol"] for row in rows] == [1e-6, 1e-6]
        for row in rows:
            assert [outcome.status for outcome in row.outcomes] == ["ok", "ok"]
            assert [bool(outcome.first_call_s) for outcome in row.outcomes] == [True, False]
