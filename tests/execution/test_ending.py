"""A command ends when it is told to, whenever that is, and leaves no process behind."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support import DECAY_DATA, FAULTY, command, is_gone, odearena, one_state, started, wait_for

DAEMONS = """
import time

def start_daemons(outputs):
    if not Path("pids").exists():
        sleep = [sys.executable, "-c", "import time; time.sleep(300)"]
        apart = {"start_new_session": True, "stderr": subprocess.DEVNULL}
        child = subprocess.Popen(sleep, **apart)
        unmarked = subprocess.Popen(sleep, env={}, **apart)
        orphan = subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True, **apart)
        Path("draft").write_text(f"{child.pid} {unmarked.pid} {int(orphan)}")
        Path("draft").replace("pids")
        ENDING
    return outputs

BACKENDS = [faulty("daemons", outputs=start_daemons)]
"""
RUN = ["run", "model.toml", "-b", "mine.py", "--measure", "solve", "--out", "out"]


@pytest.fixture
def folder(write_problem, tmp_path):
    write_problem(one_state(), DECAY_DATA)
    yield tmp_path
    for pid in pids_in(tmp_path):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def pids_in(folder):
    return [*map(int, (folder / "pids").read_text().split())] if (folder / "pids").exists() else []


def all_end(pids):
    """A kill takes a moment. The processes themselves would last far longer than this waits."""
    looks = iter(range(1500))
    wait_for(lambda: all(map(is_gone, pids)) or next(looks, None) is None)
    return bool(pids) and all(map(is_gone, pids))


@pytest.mark.parametrize("ending", ["pass", pytest.param("os.abort()", marks=pytest.mark.slow)])
def test_a_child_in_a_session_of_its_own_ends_with_the_run(folder, ending):
    (folder / "mine.py").write_text(FAULTY.read_text() + DAEMONS.replace("ENDING", ending))
    odearena(*RUN, "--time-budget=0", cwd=folder)
    assert all_end(pids_in(folder))


def test_such_children_also_end_when_the_command_is_killed(folder):
    hanging = DAEMONS.replace("ENDING", "time.sleep(300)")
    (folder / "mine.py").write_text(FAULTY.read_text() + hanging)
    with started(*RUN, cwd=folder) as runner:
        wait_for((folder / "pids").exists)
        runner.kill()
    assert all_end(pids_in(folder))


SIGNAL_IN_AN_IMPORT = """
import os, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == os.environ["DURING"]:
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
"""


@pytest.mark.parametrize("module", ["odearena.base.requirements", "numpy", "pandas"])
def test_an_early_ctrl_c_gives_one_line(tmp_path, monkeypatch, module):
    (tmp_path / "sitecustomize.py").write_text(SIGNAL_IN_AN_IMPORT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = odearena("check", "pendulum", cwd=tmp_path, env={"DURING": module})
    assert (done.returncode, done.stderr) == (130, "odearena: interrupted\n")


SWALLOWING = """
import signal, time
from pathlib import Path

def problem():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        {}
"""


@pytest.mark.parametrize(
    "instead",
    ["time.sleep(0)\n    time.sleep(20); Path('went on').touch()", "raise RuntimeError from None"],
    ids=["it goes on", "it raises another"],
)
def test_a_signal_that_a_library_swallows_still_ends_the_command(tmp_path, instead):
    (tmp_path / "model.py").write_text(SWALLOWING.format(instead))
    done = command("check", "model.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (130, "odearena: interrupted\n")
    assert not Path(tmp_path, "went on").exists()
