"""No secret and no home folder reaches a file or a message, and the cache is its user's alone."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest
from repositories import BENCH, LIBRARY, ONCE, commit
from support import DECAY_DATA, FAULTY, ROOT, command, odearena, one_state

ENVIRONMENT = {
    "TORCH_INDEX_URL": "https://wheels.example.invalid/t/Xenv1SECRET/simple",
    "CUDA_LICENSE_PASS": "Xenv2_SECRET",
    "JAX_LAB_NOTE": "Xenv3SECRET",  # its name gives nothing away, and nothing prints it
    "DEPLOY_TOKEN": "Xenv4*SECRET'\\",
    "DATABASE_URL": "postgres://me:Xenv5SECRET@db.example.invalid/x",
}
INSTALL = ": --index-url https://me:Xflag1SECRET@example.invalid/simple Xflag2SECRET"
LEAKING = """
def leak(*_):
    import sys
    names = "TORCH_INDEX_URL CUDA_LICENSE_PASS DEPLOY_TOKEN DATABASE_URL".split()
    told = [os.environ[name] for name in names]
    told += ["Xenv5SECRET", "https://me:Xraised1SECRET@example.invalid", "password=Xraised2SECRET"]
    print(told, __file__, os.path.expanduser("~/data"), file=sys.stderr)
    # The cut of a long reason falls within the last of them.
    start = os.path.expanduser("~/lib.py ") + " ".join(told[::-1][:4])
    raise RuntimeError(start.ljust(193) + " ".join(told[1:]))

BACKENDS.append(Backend(name="leaks", build=leak))
"""


def leaks_in(text):
    """Markdown and JSON escape some characters, so those are taken out first."""
    return set(re.findall(r"X(?:env|flag|raised|printed)\d|jane", text.replace("\\", "")))


def test_no_command_publishes_a_secret_or_a_home_folder(tmp_path, monkeypatch, no_figures):
    home = tmp_path / "jane"
    project = home / "project"
    files = {"decay.toml": one_state(k="{ guess = 1, truth = 0.5 }"), "data.csv": DECAY_DATA}
    files["bench.py"] = BENCH.format("make('a')") + LEAKING
    good = commit(project, files | {"decay/__init__.py": LIBRARY.format("1", 0)})
    commit(project, {"decay/__init__.py": LIBRARY.format("2", 1e-2)})
    monkeypatch.chdir(project)
    for name, value in (ENVIRONMENT | {"HOME": home, "CALLS": tmp_path / "calls"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHONPATH", str(project), prepend=os.pathsep)
    monkeypatch.setattr("odearena.gate.history.figures.draw_history", lambda *_: {})
    out = home / "published"
    what = [project / "decay.toml", "-b", project / "bench.py"]
    echo = "echo Xflag1SECRET Xflag2SECRET ${TORCH_INDEX_URL%simple}a.whl $HOME https://me:Xprinted1SECRET@example.invalid"

    def gated(name, install=INSTALL):
        summaries = ["--markdown", out / f"{name}.md", "--junit", out / f"{name}.xml"]
        return [*what, *ONCE[:-1], f"--install={install}", "--out", out / name, *summaries]

    commands = [
        (0, "run", *what, "--measure=gradient", "--out", out / "run"),
        (0, "study", "robustness", *what, "--vary=noise=0", "--out", out / "study"),
        (0, "report", out / "run", "--out", out / "report", "--export=csv,markdown,latex"),
        (1, "regress", *gated("regress"), "--base", good, "--json"),
        (2, "regress", *gated("broken", f"{INSTALL}; {echo}; exit 1")),
        (0, "track", out / "records", *gated("track")),
        (0, "bisect", good, "HEAD", *gated("bisect")),
        (0, "history", out, "--out", out / "history"),
        (2, "regress", "--instal=https://me:Xflag3SECRET@example.invalid"),
    ]
    for status, *words in commands:
        done = command(*words)
        assert done.returncode == status, done.stderr
        assert leaks_in(done.stdout + done.stderr) == set(), words[0]
    written = {f: f.read_text(errors="replace") for f in out.rglob("*") if f.is_file()}
    assert {f: found for f, text in written.items() if (found := leaks_in(text))} == {}
    # The causes are still there to read.
    assert "RuntimeError: ~/lib.py password=***" in written[out / "run" / "results.csv"]
    assert "https://***@example.invalid" in written[out / "broken" / "logs" / "base-install.log"]
    assert any("~/data" in text for f, text in written.items() if out / "regress" in f.parents)


def test_what_an_earlier_release_stored_is_not_published(tmp_path, no_figures):
    run = shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "run", tmp_path / "run")
    about = json.loads((run / "run.json").read_text())
    about["environment"] = ENVIRONMENT | {"OMP_NUM_THREADS": "3"}
    about["command"].append("/home/jane/model.toml")
    (run / "run.json").write_text(json.dumps(about))
    stored = ROOT / "tests" / "stored" / "format-1" / "run"
    for words in (["report", run, "--verbose"], ["compare", stored, run]):
        printed = command(*words).stdout
        assert "OMP_NUM_THREADS" in printed
        assert leaks_in(printed) == set()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("git+https://x-token:abc123@host/lib.git", "git+https://***@host/lib.git"),
        ("https://host/f?token=abc123&page=2", "https://host/f?token=***&page=2"),
        ("twine --password 'two words' x", "twine --password '***' x"),
        ("curl -u me:abc123 -H 'Authorization: Bearer abc.def'", None),
        ("{'api_key': 'abc123', 'HF_TOKEN': 'abc124'}", "{'api_key': '***', 'HF_TOKEN': '***'}"),
        (
            "gcc -I/home/jane/include file:///Users/jane",
            "gcc -I/home/***/include file:///Users/***",
        ),
        (r"C:\Users\Jane Doe\lib.py", r"C:\Users\***\lib.py"),
        (
            "../../home/jane/x 'a\\n/home/jane' \x1b[K/home/jane",
            "../../home/***/x 'a\\n/home/***' \x1b[K/home/***",
        ),
        *(
            (text, text)
            for text in (
                "noisy:sig=0.000125; Fix bearer handling; the credentials: none were made",
                "secretion=0.3, first_pass=k; unknown key: 'rate'; unexpected token: ')'",
                "ssh://git@host/lib.git https://host/home/page /data/home/x",
            )
        ),
    ],
)
def test_what_is_hidden_and_what_is_not(text, shown):
    from odearena.base.privacy import redacted

    assert redacted(text) == (shown or "curl -u me:*** -H 'Authorization: Bearer ***'")


def test_a_log_names_no_home_folder_by_a_path_from_elsewhere(tmp_path, write_problem, no_figures):
    words = [
        "run",
        write_problem(one_state(), DECAY_DATA),
        "-b",
        FAULTY,
        "--tol=1e-6",
        "--out",
        "out",
    ]
    command(*words, "--measure=solve", cwd=tmp_path, env={"ONLY": "misshapen"})
    (log,) = tmp_path.glob("out/logs/*")
    assert "solve" in log.read_text()
    assert ".." not in log.read_text()


def test_a_password_that_is_an_ordinary_word_harms_no_run(tmp_path, write_problem):
    words = ["run", write_problem(one_state(), DECAY_DATA), "-b", "scipy-lsoda-fd", "--out", "out"]
    env = {"DB_PASSWORD": "gradient", "API_KEY": "float64"}
    assert odearena(*words, "--measure=gradient", cwd=tmp_path, env=env).returncode == 0
    assert command("compare", "out", "out", cwd=tmp_path).returncode == 0


def test_the_cache_is_private_and_a_changed_entry_is_not_served(tmp_path, write_problem):
    def loss():
        done = command("check", problem, "--json", env={"ODEARENA_CACHE": str(cache)})
        return json.loads(done.stdout)["loss"]

    problem = write_problem(one_state(), DECAY_DATA)
    cache = tmp_path / "cache"
    right = loss()
    (entry,) = cache.iterdir()
    first = entry.stat().st_ino
    assert (loss(), entry.stat().st_ino) == (right, first)
    assert repr(right) in entry.read_text()
    entry.write_text(entry.read_text().replace(repr(right), "7.0"))
    assert loss() == right
    assert [stat.S_IMODE(Path(x).stat().st_mode) for x in (cache, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert (loss(), stat.S_IMODE(entry.stat().st_mode)) == (right, 0o600)


def test_the_manual_lists_the_variables_that_are_stored():
    from odearena.store.variables import RECORDED

    page = (ROOT / "docs" / "safety.md").read_text(encoding="utf-8")
    assert set(re.findall("`([A-Z][A-Z0-9_]+)`", page)) == RECORDED
