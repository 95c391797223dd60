"""A command removes and replaces only what odearena wrote, and nothing at all if it fails."""

import shutil
from pathlib import Path

import pytest
import torch
from repositories import BENCH, LIBRARY, ONCE, commit, snapshot
from support import DECAY_DATA, FAULTY, ROOT, command, one_state, rows_of, slow_if

import odearena

STORED = ROOT / "tests" / "stored" / "format-1"
USERS = (
    *("photo.png", "2024-lab-data.csv", "001-lab-data.csv", "notes.json", "notes.log"),
    *("members.csv", ".lock", ".download.part", "mine/deep.txt"),
)
BROKEN = "from odearena import Backend\nBACKENDS = [Backend(name='a', build=lambda *_: 1 / 0)]"


def plant(top):
    """Puts a user's files into that folder and into every folder below it."""
    folders = [top, *(x for x in top.rglob("*") if x.is_dir() and "mine" not in x.parts)]
    files = {folder / name: f"{folder} {name}".encode() for folder in folders for name in USERS}
    for file, content in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    return files


@pytest.fixture
def project(repository, monkeypatch):
    files = {"mine.py": FAULTY.read_text(), "broken.py": BROKEN, ".gitignore": "__pycache__"}
    commit(repository, files | {"decay.toml": one_state(k="{ guess = 1, truth = 0.5 }")})
    commit(repository, {"decay/__init__.py": LIBRARY.format("2", 1e-2)})
    monkeypatch.setenv("ONLY", "exact")
    return repository


RUN = ["run", "decay.toml", "--measure=fit", "--tol=1e-6"]
STUDY = ["study", "robustness", "decay.toml", "--vary=noise=0"]
GATED = ["decay.toml", "-b", "bench.py", *ONCE]
NO_BUILD = "--install=exit 1"
# For each: the command, what makes it fail, and other ways to run it again in the same folder.
COMMANDS = {
    "run": (
        [*RUN, "-b", "mine.py"],
        [*RUN, "-b", "broken.py"],
        [*RUN, "-b", "mine.py", "--tol=1e-5", "--resume"],
        ["report", "../out", "--export=csv"],
        ["report", "../out", "--export=markdown"],
    ),
    "study": ([*STUDY, "-b", "mine.py"], [*STUDY, "-b", "broken.py"]),
    "report": (["report", STORED / "run", "--export=csv"], ["report", "nowhere"]),
    "history": (["history", STORED], ["history", "decay"]),
    "regress": (["regress", *GATED], ["regress", *GATED, NO_BUILD]),
    "track": (["track", "../out/history", *GATED], ["track", "../out/history", *GATED, NO_BUILD]),
    "bisect": (
        ["bisect", "HEAD~1", "HEAD", *GATED],
        ["bisect", "HEAD~1", "HEAD", *GATED, NO_BUILD],
    ),
}


@pytest.mark.parametrize("name", slow_if(COMMANDS, lambda name: name in ("bisect", "track")))
def test_a_users_files_stay_whole_in_every_folder(project, name):
    words, failing, *others = COMMANDS[name]
    out = project.parent / "out"
    assert command(*words, "--out", out).returncode == 0
    planted = plant(out)

    before = snapshot(out)
    assert command(*failing, "--out", out, "--overwrite").returncode != 0
    assert snapshot(out) == before

    for again in [[*words, "--overwrite"], *others]:
        done = command(*again, "--out", out)
        assert done.returncode == 0, done.stderr
        assert snapshot(out).items() >= planted.items(), again
        planted = plant(out)
    assert snapshot(out)[out / f"{name}.json"] != before[out / f"{name}.json"]


def test_what_odearena_wrote_is_replaced_also_in_a_copy_without_hidden_files(project):
    assert command(*RUN, "-b", "mine.py", "--out", "../first").returncode == 0
    assert command("report", "../first", "--export=csv").returncode == 0
    out = shutil.copytree("../first", project.parent / "out", ignore=shutil.ignore_patterns(".*"))
    before = set(snapshot(out))
    assert command("report", out, "--export=csv").returncode == 0
    assert {file.name for file in set(snapshot(out)) ^ before} <= {".odearena-files"}

    Path("other.toml").write_text(one_state())
    words = [
        "run",
        "other.toml",
        "-b",
        "mine.py",
        "--measure=solve",
        "--tol=1e-6",
        "--out",
        out,
        "--overwrite",
    ]
    assert command(*words).returncode == 0
    assert [*rows_of(out).index] == [("exact", "solve")]
    assert [file for file in snapshot(out) if file.name.startswith("decay")] == []
    assert [file.name for file in out.glob("logs/*")] == ["other-exact-cpu-float64.log"]


def test_a_copy_that_is_brought_up_to_date_keeps_no_old_row_and_no_linked_photo_is_lost(project):
    def fetched():
        hidden = shutil.ignore_patterns(".*")
        return Path(shutil.copytree("../far", "../near", ignore=hidden, dirs_exist_ok=True))

    solve = ["run", "decay.toml", "-b", "mine.py", "--measure=solve", "--tol=1e-6"]
    assert command(*solve, "--out", "../far").returncode == 0
    near = fetched()
    (near / "figures").mkdir(exist_ok=True)
    (near / "figures" / "photo.png").write_text("mine")
    with (near / "report.md").open("a") as report:
        report.write("![our rig](figures/photo.png)\n")
    assert command("report", near).returncode == 0
    assert command(*solve, "--tol=1e-6,1e-7", "--out", "../far", "--resume").returncode == 0
    assert command(*solve, "--out", fetched(), "--overwrite").returncode == 0
    assert len(rows_of(near)) == 1
    assert (near / "figures" / "photo.png").read_text() == "mine"


def test_a_users_file_with_the_name_of_a_table_or_a_log_stays(project):
    words = ["decay.toml", "-b", "mine.py", "--out", "../out"]
    assert command("study", "robustness", *words, "--vary=noise=0").returncode == 0
    Path("../out/members.csv").write_text("mine")
    assert command("study", "ensemble", *words, "--members=2", "--overwrite").returncode == 0
    Path("../gate/logs").mkdir(parents=True)
    Path("../gate/logs/base-install.log").write_text("mine")
    assert command("regress", *GATED, "--install=echo no; exit 1", "--out=../gate").returncode == 2
    for mine in map(Path, ["../out/members.csv", "../gate/logs/base-install.log"]):
        assert mine.read_text() == "mine"
        assert mine.with_stem(f"{mine.stem}-2").exists()


def test_a_users_picture_with_the_name_of_a_figure_stays(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    (run / "figures").mkdir()
    (run / "figures" / "line-trajectories.png").write_text("mine")
    assert command("report", run).returncode == 0
    assert (run / "figures" / "line-trajectories.png").read_text() == "mine"
    assert "figures/line-trajectories-2.png" in (run / "report.md").read_text()


WITH_WEIGHTS = """
from pathlib import Path
import torch
import helper

def problem():
    net = torch.nn.Linear(1, 1, bias=False)
    net.load_state_dict(torch.load(Path(__file__).with_name("net.pt")))
    return {
        "modules": {"net": net},
        "states": {"y": {"initial": [2.0], "rate": lambda y, net: net(y)}},
        "observe": {"y": lambda y: y[0]},
        "data": {"file": "data.csv", "time": "t"},
    }
"""


@pytest.fixture
def with_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"weight": torch.tensor([[-1.0]])}, "net.pt")
    Path("model.py").write_text(WITH_WEIGHTS)
    Path("helper.py").write_text("x = 1")
    Path("data.csv").write_text(DECAY_DATA)
    shutil.copytree(STORED / "run", "run")


@pytest.mark.parametrize(
    "words",
    [
        "fit model.py --save-modules .",
        *(
            f"export model.py -b scipy-fd --overwrite --out {name}"
            for name in ("model.py", "helper.py", "data.csv", "run/../net.pt")
        ),
        "compare run run --markdown run/run.json",
    ],
)
def test_no_output_replaces_an_input(with_weights, tmp_path, words):
    before = snapshot(tmp_path)
    done = command(*words.split())
    assert (done.returncode, "is an input of this command" in done.stderr) == (2, True)
    assert snapshot(tmp_path).items() >= before.items()


def test_nor_from_python_and_a_poor_fit_replaces_no_weights(with_weights):
    before = Path("net.pt").read_bytes()
    result = odearena.fit("model.py", "scipy-lsoda-fd", steps=1, optimizer="gd")
    with pytest.raises(odearena.InputError, match="is an input"):
        result.save_modules(".")
    Path("saved").mkdir()
    shutil.copy("net.pt", "saved")
    result.save_modules("saved")
    assert result.status != "ok"
    assert Path("net.pt").read_bytes() == Path("saved/net.pt").read_bytes() == before
    assert torch.load("saved/net-2.pt")["weight"].item() != -1


def test_a_study_does_not_replace_the_table_that_it_reads(project):
    words = ["study", "ensemble", "decay.toml", "-b", "mine.py", "--members=2", "--out", "../out"]
    assert command(*words).returncode == 0
    Path("../out/readings.csv").write_text(DECAY_DATA)
    assert command(*words, "--overwrite", "--data", "../out/readings.csv").returncode == 2
    assert Path("../out/readings.csv").read_text() == DECAY_DATA


def test_a_summary_replaces_no_data_and_a_failure_no_notes(repository):
    commit(repository, {"bench.py": BENCH.format("make('a')"), "notes.md": "My notes"})
    assert command("regress", *GATED, "--markdown", "data.csv").returncode == 2
    assert command("regress", *GATED, "--markdown", "notes.md", NO_BUILD).returncode == 2
    assert [Path(name).read_text() for name in ("data.csv", "notes.md")] == [DECAY_DATA, "My notes"]
