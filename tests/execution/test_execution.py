"""The Worker: how it starts, crashes and ends."""

import io
import os
import signal
import sys
from contextlib import closing
from functools import partial
from operator import methodcaller
from pathlib import Path

import numpy as np
import pytest
from support import DECAY_DATA, FAULTY, is_gone, one_state

import odearena
from odearena.execution.limits import Limits
from odearena.execution.worker import Worker, WorkerFailure, call
from odearena.executors.executor import WorkerHandler


@pytest.fixture
def decay(write_problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONLY", "exact")
    return str(write_problem(one_state(), DECAY_DATA, "decay"))


def backend_file(code):
    Path("mine.py").write_text(FAULTY.read_text() + code)
    return "mine.py"


def test_a_closed_worker_leaves_neither_its_process_nor_its_folder():
    with Worker(methodcaller("receive")) as worker:
        assert worker.scratch.exists()
    assert not worker.scratch.exists()
    assert is_gone(call(os.getpid))


def test_a_crash_is_a_failure_with_the_last_that_was_printed():
    with pytest.raises(WorkerFailure) as failure:
        call(partial(sys.exit, "no luck"))
    assert failure.value.explained == "its process exited with status 1: no luck"


DYING = """
import signal

def die(number):
    print(int(number), file=open("tries", "a"), flush=True)
    signal.raise_signal(number)
"""


def test_a_request_whose_worker_is_killed_from_outside_gets_one_more_try(tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.chdir(tmp_path)
        from dying import die

        path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
        with closing(WorkerHandler(die, Limits(), variables={"PYTHONPATH": path})) as handler:
            assert "signal 9" in handler(signal.SIGKILL).reason
            assert "signal 6" in handler(signal.SIGABRT).reason
    assert (tmp_path / "tries").read_text().split() == ["9", "9", "6"]


def test_memory_is_watched_while_answers_come_quickly():
    # Each request grows one array to its number of bytes, and is answered with None.
    grow = partial(np.ndarray.resize, np.ones(1, "u1"), refcheck=False)
    with closing(WorkerHandler(grow, Limits(memory=3e8))) as handler:
        answers = map(handler, range(10**6, 10**9, 10**6))
        assert "memory budget of 0.3 GB" in next(filter(None, answers)).reason


def test_a_fit_that_crashes_is_a_result_and_its_prints_are_shown(decay, capsys):
    crash = 'lambda *_: print("so far") or os._exit(5)'
    result = odearena.fit(decay, backend_file(f'BACKENDS = [faulty("x", gradient={crash})]'))
    assert (result.status, result.parameters) == ("failed", {})
    assert result.reason == "its process exited with status 5: so far"
    assert capsys.readouterr() == ("", "so far\n")


SAVING = """
import atexit, os, signal
from pathlib import Path
from odearena import InputError

def refuse():
    raise InputError("bad input")

def tidy():
    atexit.register(Path("tidied").touch)

def save():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.raise_signal(signal.SIGTERM)
        Path("saved").touch()
"""


def test_a_worker_ends_in_good_order(tmp_path, monkeypatch):
    (tmp_path / "saving.py").write_text(SAVING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("odearena.execution.worker._TO_EXIT_S", 600)
    import saving

    with pytest.raises(odearena.InputError, match="bad input"):
        call(saving.refuse, log=(log := io.StringIO()))
    assert log.getvalue() == ""
    call(saving.tidy)
    assert Path("tidied").exists()
    # A batch system signals every process of a job, and the parent then signals its worker too.
    with pytest.raises(WorkerFailure, match="signal 15"):
        call(saving.save)
    assert Path("saved").exists()


def test_a_crash_is_laid_to_the_backend_that_fit_chose(decay, tmp_path, monkeypatch):
    # Python imports this as it starts. The worker then dies as it begins to fit.
    hook = "import os, odearena.inference.fit as fit; fit._fit = lambda *_: os._exit(5)"
    (tmp_path / "sitecustomize.py").write_text(hook)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = odearena.fit(decay)
    assert (result.status, result.backend) == ("failed", "scipy-lsoda-fd")
