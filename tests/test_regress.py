"""`odearena regress` on real repositories. No verdict here rests on a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import DECAY_DATA, ROOT, command, one_state

from odearena.cli.main import main
from odearena.gate import checkout
from odearena.gate.rounds import Goal, Rounds
from odearena.gate.rules import Rules
from odearena.gate.version import layered, provide_odearena
from odearena.store.measurement import Outcome, RowKey
from odearena.store.run import Run

LIBRARY = "__version__ = {!r}\nERROR = {}\n"
BENCH = """
import os
import numpy as np
from odearena import Backend, Solver

def make(name, fails=False):
    def build(model, experiment, settings):
        import decay
        t = experiment.times[:, None]

        def loss_and_gradient(p, readings, weights):
            assert not fails
            with open(os.environ["CALLS"], "a") as calls:
                calls.write(decay.__version__)
            y = 2 * np.exp(-p[0] * t)
            slope = np.sum(-2 * weights * (y - readings) * t * y) * (1 + decay.ERROR)
            return np.sum(weights * (y - readings) ** 2), np.array([slope])

        return Solver(outputs=None, loss_and_gradient=loss_and_gradient)
    return Backend(name=name, build=build)

BACKENDS = [{}]
"""
ONCE = ["--measure", "gradient", "--time-budget", "0.1", "--threshold", "off", "--json"]


def git(folder, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    line = ["git", *who, "-c", "protocol.file.allow=always", *map(str, words)]
    return subprocess.run(line, cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for words in (["init"], ["add", "."], ["commit", "-m", "A version"]):
        git(folder, *words)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    folder = tmp_path / "my repo"
    files = {"decay.toml": one_state(), "data.csv": DECAY_DATA}
    files |= {"bench.py": BENCH.format("make('a')"), "decay/__init__.py": LIBRARY.format("1", 0)}
    commit(folder, files | {"pyproject.toml": '[project]\nname = "decay"\nversion = "1"\n'})
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.chdir(folder)
    return folder


def gate(repository, *flags):
    words = ["regress", "decay.toml", "-b", "bench.py", *ONCE, "--out", "../out", *flags]
    done = command(*words, cwd=repository)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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


def test_two_pythons_that_import_the_same_get_a_warning(repository, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(repository))
    other, _ = layered(Path(sys.executable), tmp_path / "other")
    before = snapshot(repository)
    status, found = gate(repository, "--head-python", str(other.parents[1]))
    assert (status, snapshot(repository)) == (0, before)
    assert "Both sides imported the same packages" in found["warnings"][0]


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
    copy = tmp_path / "copy"
    for name in ("odearena", "backends", "benches", "problems"):
        for file in (ROOT / name).rglob("*.py"):
            (target := copy / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            target.write_text("" if file.name in ("errors.py", "scipy_fd.py") else "pass")
    assert provide_odearena(Path(sys.executable), copy, tmp_path / "own")
    assert not (tmp_path / "own" / "odearena" / "errors.py").read_text()
    (copy / "odearena" / "cli" / "side.py").unlink()  # as in the first release
    assert not provide_odearena(Path(sys.executable), copy, tmp_path / "lent")
    assert (tmp_path / "lent" / "odearena" / "errors.py").read_text()
    assert not (tmp_path / "lent" / "odearena" / "backends" / "scipy_fd.py").read_text()


def test_a_shallow_clone_with_a_submodule_is_copied_whole(repository, tmp_path):
    commit(tmp_path / "inner", {"file": "inner"})
    git(repository, "submodule", "add", tmp_path / "inner", "sub")
    commit(repository, {"data.csv": "second"})
    commit(repository, {"data.csv": "third"})
    git(tmp_path, "clone", "--depth=2", "--recurse-submodules", repository.as_uri(), "shallow")
    shallow, copy = tmp_path / "shallow", tmp_path / "copy"
    checkout.check_out(shallow, checkout.commit_of(shallow, "HEAD~1", "--base"), copy)
    assert [(copy / name).read_text() for name in ("data.csv", "sub/file")] == ["second", "inner"]


class Scripted:
    """A side whose rows take the times that it is given, in turn."""

    def __init__(self, folder, times):
        stored = Run.load(ROOT / "tests" / "stored" / "format-1" / "run")
        self.run = Run(folder, stored.about | {"regress": {"id": "pair"}})
        self.run.write_summaries = lambda **_: None
        self.times, self.waiting = times, None
        self.row_keys = {RowKey("p", name, "solve", "cpu", "float64", 1e-6, 1): 0 for name in times}

    def begin(self, rows, *, with_costs):
        self.rows = rows

    def settle(self):
        for row in self.rows:
            times = self.times[row.backend]
            times.append(times.pop(0))
            identity = row._asdict() | {"key": row.backend}
            self.run.add(identity, Outcome("ok", samples=[times[-1]] * 40))


def test_a_row_that_seems_far_slower_is_followed_up_past_the_budget(tmp_path):
    base = Scripted(tmp_path / "base", {"same": [1.0], "slow": [1.0]})
    head = Scripted(tmp_path / "head", {"same": [1.0], "slow": [2.0]})
    assert (
        Rounds(base, head, Rules(), tmp_path / "core", lambda _: None, Goal()).measure(budget=0)
        == 1
    )
    assert [len(each.outcomes) for each in head.run.measurements.values()] == [1, 2]


@pytest.mark.slow
def test_a_backend_file_does_not_hide_the_library_of_its_name(repository):
    commit(repository, {"optax.py": "from optax import adam\n" + BENCH.format("make('t')")})
    status, found = gate(repository, "-b", "optax.py")
    assert (status, found["counts"]) == (0, {"unchanged": 2})
    assert found["warnings"] == ["Both sides are the same commit; name another with --base."]


def test_only_rows_in_doubt_get_more_rounds(tmp_path):
    base = Scripted(tmp_path / "base", {name: [1.0] for name in ("same", "far", "near", "wild")})
    head = Scripted(
        tmp_path / "head", {"same": [1.0], "far": [10.0], "near": [1.25], "wild": [0.7, 1.5]}
    )
    Rounds(base, head, Rules(), tmp_path / "core", lambda _: None, Goal()).measure(budget=600)
    rounds = {key: len(each.outcomes) for key, each in head.run.measurements.items()}
    assert rounds == {"same": 3, "far": 1, "near": 3, "wild": 20}
