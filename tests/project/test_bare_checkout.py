"""A checkout that is not installed, among libraries that nobody chose for it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import matplotlib
import pytest
from support import DECAY_DATA, ROOT, one_state, rows_of

from odearena.cli.main import main
from odearena.reference import cache
from odearena.store.run import Run

ABSENT = ("odearena", "openpyxl", "casadi", "dask", "distributed")
# What pytest-benchmark did until 5.3.1, and pytest 9.2 does not allow.
OLD_WAY = ("self.fullname = node.nodeid", "self.fullname = node._nodeid")


def test_a_bare_checkout_runs_from_another_folder(tmp_path):
    checkout, env, work = tmp_path / "checkout", tmp_path / "env", tmp_path / "work"
    for name in ("odearena", "backends", "benches", "problems"):
        shutil.copytree(ROOT / name, checkout / name)
    shutil.copy(ROOT / "pyproject.toml", checkout)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env], check=True)
    (site,) = env.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name == "pytest_benchmark":
            fixture = shutil.copytree(entry, site / entry.name) / "fixture.py"
            fixture.write_text(fixture.read_text().replace(*OLD_WAY))
        elif not any(name in entry.name for name in ABSENT):
            (site / entry.name).symlink_to(entry)
    work.mkdir()
    (work / "decay.toml").write_text(one_state())
    (work / "data.csv").write_text(DECAY_DATA)

    words = ["run", "decay.toml", "-bscipy-fd", "-bcasadi-cvodes", "--measure=solve", "--out=out"]
    program = (
        f"import sys; sys.path.append({str(checkout)!r}); from odearena.cli.main import main\n"
        f"sys.exit(main({words!r}))"
    )
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "ODEARENA_CACHE")}
    variables["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    variables["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # or it would seek its fonts again
    command = [env / "bin" / "python", "-c", program]
    done = subprocess.run(command, cwd=work, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert rows_of(work / "out")["status"].tolist() == ["unavailable", "ok"]
    assert "casadi is not installed" in done.stderr.splitlines()[0]
    assert Run.load(work / "out").about["versions"]["odearena"][0].isdigit()
    assert list((tmp_path / "cache" / "odearena").glob("*.json"))


def test_what_is_missing_or_too_old_gets_one_message_before_any_work(tmp_path, monkeypatch, capsys):
    (old := tmp_path / "site" / "tabulate-0.1.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Name: tabulate\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(old.parent)
    monkeypatch.setitem(sys.modules, "seaborn", None)
    assert main(["run", "pendulum", "--out", str(tmp_path / "out")]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "tabulate 0.1 is too old, since odearena needs 0.9 or newer" in message
    assert "seaborn is not installed" in message
    assert not (tmp_path / "out").exists()
    assert main(["check", "pendulum"]) == 0  # which needs neither


def test_a_command_that_times_nothing_needs_no_pytest_benchmark():
    program = (
        "import sys; sys.modules['pytest_benchmark'] = None; from odearena.cli.main import main\n"
        "sys.exit(main(['check', 'pendulum']))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_a_workbook_needs_openpyxl(write_problem, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    problem = write_problem(one_state(), DECAY_DATA)
    assert main(["check", str(problem)]) == 0
    book = shutil.make_archive(problem.with_name("book"), "zip", ROOT / "benches")
    assert main(["check", str(problem), "--data", book]) == 2
    assert "book.zip: cannot be read as a workbook: openpyxl is not" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "expected"), [("", "/home/me/.cache/odearena"), ("/elsewhere", "/elsewhere/odearena")]
)
def test_the_cache_is_in_the_systems_usual_folder(given, expected):
    os.environ |= {"ODEARENA_CACHE": "", "HOME": "/home/me", "XDG_CACHE_HOME": given}
    assert cache._folder() == Path(expected)
