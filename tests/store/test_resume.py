"""Runs and studies that are killed, changed or short of disk, and then go on."""

import errno
import json
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import (
    DECAY_DATA,
    FAULTY,
    LINE,
    ROOT,
    odearena,
    one_state,
    started,
    tables_of,
    tasks_done,
    time_flies_in_a_hang,
    wait_for,
)

from odearena.cli.main import main
from odearena.store.opening import load_whole
from odearena.store.run import Run
from odearena.store.study import Journal, Study

TIMED = "ratio($|_)|_s$|rounds|spread|memory|alone|load"
SOLVE = [
    "run",
    "decay.toml",
    "--tol=1e-6",
    "-b",
    "mine.py",
    "--measure",
    "solve",
    "--device",
    "cpu",
]
CALIBRATE = ["study", "calibration", "line.toml", "-b", "scipy-lsoda-fd"]


@pytest.fixture
def home(tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONLY", "exact")
    Path("decay.toml").write_text(one_state(k="{ guess = 1, truth = 0.5 }"))
    Path("data.csv").write_text(DECAY_DATA)
    Path("line.toml").write_text(LINE)
    shutil.copy(FAULTY, "mine.py")
    return tmp_path


def resume(*words):
    return main([*words, "--out", "out", "--resume"])


def samples():
    return [each.samples for each in Run.load(Path("out")).measurements.values()]


@pytest.mark.slow
def test_ten_kills_lose_and_double_nothing(home):
    env = {"ONLY": "exact,segfaults,wrong-gradient"}
    words = ["run", "decay.toml", "-b", "mine.py", "--tol=1e-6,1e-8", "--repeats=2"]
    words += ["--time-budget=0", "--out"]
    assert odearena(*words, "whole", cwd=home, env=env).returncode == 0
    rng, killed = random.Random(8), 0

    def files():
        return {f: f.stat().st_mtime_ns for f in home.glob("out/measurements/*.json")}

    while killed < 10:
        before = files()
        with started(*words, "out", "--resume", cwd=home, env=env) as runner:
            if killed % 3:  # among the rows; the others come as it starts, or takes stock
                wait_for(lambda before=before: files() != before)
            time.sleep(rng.uniform(0, 0.05 if killed % 3 else 1.5))
            assert runner.poll() is None
            runner.kill()
        killed += 1
    assert odearena(*words, "out", "--resume", cwd=home, env=env).returncode == 0

    whole, resumed = (load_whole(home / name).table() for name in ("whole", "out"))
    untimed = whole.columns.drop(whole.filter(regex=TIMED).columns)
    assert len(whole) == 18
    pd.testing.assert_frame_equal(resumed[untimed], whole[untimed])
    assert not list(home.glob("out/**/*.part"))


def test_only_what_has_changed_is_measured_again(home, monkeypatch, capsys):
    assert resume(*SOLVE) == 0
    first = samples()
    assert resume(*SOLVE, "--timeout=900") == 0
    assert samples() == first
    assert resume(*SOLVE, "--max-steps=77") == 0
    assert load_whole(home / "out").table()["max_steps"].tolist() == [77]
    assert "1 row(s) of other content" in capsys.readouterr().err
    assert resume(*SOLVE) == 0  # what was set aside comes back
    assert samples() == first

    seen = [first]
    library = home / "site" / "tinylib-1.0.dist-info"
    library.mkdir(parents=True)
    monkeypatch.syspath_prepend(library.parent)
    for file, addition in [
        ("data.csv", "3,0.4462603203\n"),
        ("mine.py", "def unused():\n    import helper, tinylib\n"),
        ("helper.py", "x = 1\n"),
        (library / "METADATA", "Name: tinylib\nVersion: 1.0\n"),
    ]:
        with Path(file).open("a") as stream:
            stream.write(addition)
        assert resume(*SOLVE) == 0
        assert len(samples()) == 1
        assert samples() not in seen, file
        seen.append(samples())


IN_PLACE = """
import importlib

def through_the_library(loss, gradient):
    return loss, gradient * importlib.import_module("front").factor()

BACKENDS = [faulty("mine", gradient=through_the_library)]
"""


@pytest.fixture
def library(home, monkeypatch):
    """A package on the path, which the backend reaches only through another, and its one number."""
    site = home / "python"
    (site / "mylib-1.0.dist-info").mkdir(parents=True)
    (site / "mylib-1.0.dist-info" / "METADATA").write_text("Name: mylib\nVersion: 1.0\n")
    (site / "front.py").write_text("from mylib.core import factor\n")
    (site / "mylib").mkdir()
    (site / "mylib" / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.syspath_prepend(site)
    Path("mine.py").write_text(FAULTY.read_text() + IN_PLACE)
    return lambda value: (site / "mylib" / "core.py").write_text(f"factor = lambda: {value}\n")


def test_an_edit_to_a_library_in_place_makes_its_rows_stale(library):
    def status():
        assert resume(*SOLVE, "--measure=gradient") == 0
        return load_whole(Path("out")).table()["status"].item()

    library(1)
    assert status() == "ok"
    first = samples()
    library(1)  # the same code, with a later date
    assert (status(), samples()) == ("ok", first)
    library(2)
    assert status() == "inaccurate"
    library(1)
    assert (status(), samples()) == ("ok", first)


def test_a_row_goes_stale_when_the_import_that_failed_is_mended(library):
    for value, status in (("1\nundefined", "failed"), (1, "ok")):
        library(value)
        resume(*SOLVE, "--measure=gradient")
        assert load_whole(Path("out")).table()["status"].item() == status


THROUGH_CTYPES = """
def through_ctypes(loss, gradient):
    import beside
    return loss, gradient * beside.library.factor()

BACKENDS = [faulty("mine", gradient=through_ctypes)]
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
@pytest.mark.parametrize("folder", [pytest.param("beside", marks=pytest.mark.slow), "build"])
def test_a_row_goes_stale_when_a_shared_library_is_built_again(home, folder):
    Path("mine.py").write_text(FAULTY.read_text() + THROUGH_CTYPES)
    for name in {"beside", folder}:
        Path(name).mkdir()
    loading = f"import ctypes\nlibrary = ctypes.CDLL({str(home / folder / 'libf.so')!r})"
    Path("beside/__init__.py").write_text(loading)
    for factor, status in ((1, "ok"), (2, "inaccurate")):
        Path("f.c").write_text(f"int factor(void) {{ return {factor}; }}")
        subprocess.run(["cc", "-shared", "-o", f"{folder}/libf.so", "f.c"], check=True)
        assert resume(*SOLVE, "--measure=gradient") == 0
        assert load_whole(Path("out")).table()["status"].item() == status


def test_another_copy_of_a_library_makes_its_rows_stale(library, home, monkeypatch):
    library(1)
    assert resume(*SOLVE, "--measure=gradient") == 0
    shutil.copytree("python/mylib", "other/mylib")
    Path("other/mylib/core.py").write_text("factor = lambda: 2\n")
    monkeypatch.setenv("PYTHONPATH", str(home / "other"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(home / "other")
    assert resume(*SOLVE, "--measure=gradient") == 0
    assert load_whole(Path("out")).table()["status"].item() == "inaccurate"


@pytest.mark.slow
def test_an_edit_to_a_library_in_place_makes_a_studys_tasks_stale(library, capsys):
    words = ["study", "robustness", "decay.toml", "-b", "mine.py", "--vary=noise=0"]
    for factor, done in ((1, 0), (1, 1), ("1 / 0", 0)):
        library(factor)
        resume(*words)
        assert f"{done} of 1 tasks are done already" in capsys.readouterr().err
    assert Study.load(Path("out")).tables["fits"]["status"].tolist() == ["failed"]


@pytest.mark.slow
def test_a_damaged_row_is_measured_again_and_repeats_are_added(home):
    assert resume(*SOLVE) == 0
    next(home.glob("out/measurements/*.json")).write_text('{"order": 0, "ide')
    assert resume(*SOLVE) == 0
    assert resume(*SOLVE, "--repeats=2") == 0
    assert load_whole(home / "out").table()["processes"].tolist() == [2]
    assert resume(*SOLVE, "--repeats=2", "--tol=1e-6,1e-8") == 0
    assert resume(*SOLVE, "--tol=1e-6") == 2  # which would have to drop a process
    assert len(load_whole(home / "out").table()) == 2


def test_a_run_of_the_first_release_is_kept_aside(home):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "run", "out")
    assert resume(*SOLVE) == 0
    assert load_whole(home / "out").table()["backend"].tolist() == ["exact"]
    assert len(list(home.glob("out/stale/*.json"))) == 2


FLAKY = """
def flaky(outputs):
    if Path("broken").exists():
        os.abort()
    return outputs

BACKENDS = [faulty("flaky", outputs=flaky, gradient=None), ALL[0]]
"""


def test_a_crash_is_tried_again_only_when_asked(home, capsys):
    Path("mine.py").write_text(FAULTY.read_text() + FLAKY)
    Path("broken").touch()
    assert resume(*SOLVE) == 0
    Path("broken").unlink()
    assert resume(*SOLVE) == 0
    assert "--retry would" in capsys.readouterr().err
    assert Run.load(home / "out").table()["status"].tolist() == ["failed", "ok"]
    kept = samples()[1]
    assert resume(*SOLVE, "--retry") == 0
    assert load_whole(home / "out").table()["status"].tolist() == ["ok", "ok"]
    assert samples()[1] == kept


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--resume", "with --out"),
        ("--out=x --retry", "add --resume"),
        ("--out=x --resume --overwrite", "leave one out"),
    ],
)
def test_flags_that_do_not_go_together(home, capsys, flags, cause):
    for words in (SOLVE, CALIBRATE):
        assert main([*words, *flags.split()]) == 2
        assert cause in capsys.readouterr().err


ON_A_SMALL_DISK = """
mount -t tmpfs -o size=1m none disk || exit 77
"$@" --out disk/out {first} && cp -r disk/out before
cat /dev/zero > disk/filler
"$@" --out disk/out --resume {second} 2> said; echo $? > status
cp -r disk/out after && rm disk/filler
"$@" --out disk/out --resume {second} && cp -r disk/out last
"""


@pytest.mark.parametrize(
    ("words", "first", "second"),
    [
        (SOLVE, "--tol=1e-6", "--repeats=2"),
        pytest.param(CALIBRATE, "--datasets=2", "--datasets=4", marks=pytest.mark.slow),
    ],
    ids=["run", "study"],
)
def test_a_full_disk_is_one_message_and_harms_nothing(home, words, first, second):
    Path("disk").mkdir()
    script = ON_A_SMALL_DISK.format(first=first, second=second)
    command = ["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, "-m", "odearena"]
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("it needs a mount namespace")
    if (status := subprocess.run([*command, *words], capture_output=True).returncode) == 77:
        pytest.skip("it needs to mount a tmpfs")
    assert (status, Path("status").read_text()) == (0, "1\n")
    said = Path("said").read_text()
    assert "cannot be written: No space left on device; what had finished is kept" in said
    assert "Traceback" not in said
    for file in filter(Path.is_file, Path("before").rglob("*")):
        assert Path("after", *file.parts[1:]).read_bytes().startswith(file.read_bytes())
    table = pd.read_csv(Path("last", "results.csv" if words is SOLVE else "summary.csv"))
    assert table.filter(["processes", "datasets"]).to_numpy().tolist() in ([[2]], [[4]])


@pytest.mark.slow
def test_a_killed_study_goes_on_to_the_same_tables(home, capsys):
    words = [*CALIBRATE, "--datasets=60"]
    assert main([*words, "--out", "whole"]) == 0
    with started(*words, "--out", "out", cwd=home) as runner:
        wait_for(lambda: tasks_done("out") > 5)
        runner.kill()
    with Path("out", "tasks.jsonl").open("a") as journal:
        journal.write('0123\t{"status": "o')
    done = tasks_done("out")
    assert resume(*words) == 0
    assert f"{done} of 60 tasks are done already" in capsys.readouterr().err
    assert done < 60 == tasks_done("out")
    assert tables_of("out") == tables_of("whole")

    Path("line.toml").write_text(LINE.replace("noise = 0.1", "noise = 0.2"))
    assert resume(*CALIBRATE, "--datasets=3") == 0
    assert tasks_done("out") == 63
    assert Study.load(home / "out").tables["summary"]["datasets"].tolist() == [3]


def test_a_journal_keeps_numbers_exactly(tmp_path):
    values = np.array([[np.nan, -np.inf], [0.1 + 0.2, 5e-324]])
    journal = Journal(tmp_path / "j")
    journal.add("a", {"status": "ok", "values": values})
    journal.add("b", {"status": "timeout"})
    journal.close()
    again = Journal(tmp_path / "j")
    again.resume(set, retry=True)
    assert again["a"]["values"].tobytes() == values.tobytes()
    assert "b" not in again


IN_A_STUDY = """
def note_the_process(loss, gradient):
    Path(f"pid-{os.getpid()}").touch()
    return loss, gradient

BACKENDS = [
    faulty("hangs", gradient=lambda *_: hang(None)),
    faulty("segfaults", gradient=lambda *_: ctypes.string_at(0)),
    faulty("hoards", gradient=lambda *_: hoard(None)),
    faulty("floods", gradient=lambda *_: flood(None)),
    faulty("lacks-a-file", gradient=lambda *_: open("no such file")),
    faulty("sound", gradient=note_the_process),
]
"""


@pytest.mark.slow
def test_in_a_study_too_a_fault_costs_only_its_own_rows(home):
    Path("mine.py").write_text(FAULTY.read_text() + IN_A_STUDY)
    words = ["study", "robustness", "decay.toml", "-b", "mine.py", "--vary=k=0.4,0.5,0.6,0.7"]
    with time_flies_in_a_hang(home):
        assert resume(*words, "--vary=noise=0", "--timeout=500", "--memory=500MB") == 0
    fits = Study.load(home / "out").tables["fits"].groupby("backend", sort=False)
    assert fits["status"].agg(set).to_dict() == {
        "hangs": {"timeout"},
        **{name: {"failed"} for name in ("segfaults", "hoards", "floods", "lacks-a-file")},
        "sound": {"ok"},
    }
    assert set(fits.size()) == {4}
    reasons = fits["reason"].agg(" ".join)
    assert "stopped after 500 s" in reasons["hangs"]
    assert "signal 11" in reasons["segfaults"]
    assert "memory budget of 0.5 GB" in reasons["hoards"]
    assert (home / "out" / "logs" / "floods.log").stat().st_size < 300_000
    assert len(list(home.glob("pid-*"))) == 1  # all its tasks were done by one warm process
    assert json.loads((home / "out" / "study.json").read_text())["hosts"]


EDITS_ITSELF = """
def edit(loss, gradient):
    if not Path("edited").exists():
        Path("edited").touch()
        Path(__file__).write_text(Path(__file__).read_text() + "# edited")
    return loss, gradient

BACKENDS = [faulty("edited", gradient=edit)]
"""


@pytest.mark.parametrize(
    "words",
    ["run decay.toml --measure=gradient --tol=1e-6", "study ensemble decay.toml --members=2"],
)
def test_nothing_is_stored_for_a_backend_that_was_edited_meanwhile(home, capsys, words):
    Path("mine.py").write_text(FAULTY.read_text() + EDITS_ITSELF)
    assert resume(*words.split(), "-b", "mine.py") == 1
    assert "mine.py: was changed while it was being measured" in capsys.readouterr().err
    assert not tasks_done("out")
    assert not list(home.glob("out/measurements/*"))
    assert resume(*words.split(), "-b", "mine.py") == 0


def test_a_study_that_cannot_store_its_first_result_leaves_the_folder_free(home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("odearena.store.study.memoryview", full, raising=False)
        assert resume(*CALIBRATE, "--datasets=2") == 1
    assert resume(*CALIBRATE, "--datasets=2") == 0


@contextmanager
def losing_its_terminal(datasets):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "odearena", *CALIBRATE, f"--datasets={datasets}", "--out=out"]
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    with subprocess.Popen(words, stdout=theirs, stderr=theirs) as runner:
        signal.signal(signal.SIGHUP, inherited)
        os.close(theirs)
        wait_for(lambda: os.read(ours, 1 << 16) and tasks_done("out") > 2)
        os.close(ours)
        assert runner.poll() is None
        yield runner


def test_a_terminal_that_closes_still_leaves_the_tables(home):
    with losing_its_terminal(5000) as runner:
        runner.send_signal(signal.SIGHUP)
    assert runner.returncode == 130
    assert "The study was interrupted" in Path("out", "report.md").read_text()


@pytest.mark.slow
def test_a_disowned_study_finishes_without_its_terminal(home):
    with losing_its_terminal(100) as runner:
        pass
    assert runner.returncode == 0
    assert "interrupted" not in Path("out", "report.md").read_text()


@pytest.mark.parametrize("prelude", ["", "import importlib_metadata"])  # as Dask does
def test_a_half_removed_package_is_known_by_its_source(tmp_path, prelude):
    (tmp_path / "tinylib-1.0.dist-info").mkdir()
    (tmp_path / "tinylib-1.0.dist-info" / "top_level.txt").write_text("tinylib\n")
    if prelude:
        pytest.importorskip("importlib_metadata")
    program = f"""{prelude}
from odearena.store.provenance import installation
for source in ["x = 1", "x = 2"]:
    open("tinylib.py", "w").write(source)
    print(installation(["tinylib"])["tinylib"])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert len(set(printed.split())) == 2
