"""Users' backend files: which process imports them, and those that misbehave when it does."""

import os
from pathlib import Path

import pytest
from support import DECAY_DATA, FAULTY, command, one_state, time_flies_in_a_hang

import odearena


@pytest.fixture
def decay(write_problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONLY", "exact")
    return str(write_problem(one_state(), DECAY_DATA, "decay"))


def backend_file(code):
    Path("mine.py").write_text(FAULTY.read_text() + code)
    return "mine.py"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("sys.exit(3)", "SystemExit: 3"),
        ("os._exit(3)", "its process exited with status 3"),
        ("ctypes.string_at(0)", "its process was killed by signal 11"),
        ("hang(None)", "it was still running after 60 s"),
    ],
)
def test_a_file_that_cannot_be_imported_is_bad_input_and_harms_nothing(
    decay, tmp_path, code, cause
):
    file = backend_file(code)
    with time_flies_in_a_hang(tmp_path):
        with pytest.raises(odearena.InputError, match=f"mine.py: cannot be loaded: {cause}"):
            odearena.run(decay, file)
        done = command("conform", file)
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)


@pytest.mark.parametrize(
    "words",
    [
        "run decay.toml --measure solve --tol 1e-6 -b",
        "fit decay.toml -b",
        "study ensemble decay.toml --members 2 -b",
        "conform",
    ],
)
def test_no_command_runs_a_backend_file_itself(decay, no_figures, words):
    file = backend_file("print(os.getpid(), file=open('importers', 'a'), flush=True)")
    assert command(*words.split(), file).returncode == (words == "conform")  # it knows one problem
    importers = set(map(int, Path("importers").read_text().split()))
    assert len(importers) == 2  # one lists its backends, and one does the work
    assert os.getpid() not in importers


def test_an_edited_file_is_read_again_and_finds_the_module_beside_it(decay):
    for name in ("first", "second"):
        Path(f"{name}.py").write_text(f"NAME = {name!r}")
        file = backend_file(f"import {name}\nBACKENDS = [replace(ALL[0], name={name}.NAME)]")
        assert odearena.fit(decay, file).backend == name


def test_a_file_may_provide_what_it_requires_and_cannot_undo_the_set_up(decay, no_figures):
    Path("vendor").mkdir()
    Path("vendor/inner.py").touch()
    code = """
import jax
sys.path.append(str(Path(__file__).parent / "vendor"))
jax.config.update("jax_enable_x64", False)
in_jax = lambda y: np.asarray(jax.device_put(y))
BACKENDS = [faulty("x", outputs=in_jax, framework="jax", requires=("inner",))]
"""
    options = {"measure": "solve", "device": "cpu", "tol": 1e-13}  # float32 is far off at that
    assert odearena.run(decay, backend_file(code), **options)["status"].tolist() == ["ok"]
