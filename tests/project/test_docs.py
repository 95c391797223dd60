"""The examples in the manual's reference pages work."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from published import PAGES
from scipy.integrate import odeint
from support import DECAY_DATA, ROOT, one_state

from odearena.catalog.problems import load_problem
from odearena.cli.arguments import parser
from odearena.cli.main import main
from odearena.cli.new import template
from odearena.runner.plan import Plan

pytestmark = pytest.mark.usefixtures("fits_here")


def block(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    return [shlex.split(line, comments=True) for line in re.findall("^odearena (.*)", blocks, re.M)]


def shortened(words):
    """The flags that cut a command's work down to a moment."""
    networks = ["--epochs=1", "--collocation=8"] * ("pinn-jax" in words)
    if words[0] != "study":
        return networks + ["--steps=3"] * words[-1].endswith("train")
    return [*networks, "--members=2" if words[1] == "ensemble" else "--datasets=1"]


# The others take long, and the tutorials' tests have their kinds of command.
QUICK = ("README", "experiments", "export", "installing", "petab", "reference", "results")


# The gate's need a repository with a past, and their own tests have each of their forms.
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, marks=[pytest.mark.slow] * (p.stem not in QUICK))
        for p in PAGES
        if commands(p)
    ],
    ids=lambda page: page.name,
)
def test_the_commands_run(page, tmp_path, monkeypatch, capsys, no_figures):
    """In order, in a new user's folder. Of a run's rows, only one of the quickest is measured."""
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "results/full", "results/networks", "results/petab"):
        shutil.copytree(ROOT / name, name)
    shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "run", "results/local/first")
    Path("log.csv").write_text(DECAY_DATA)
    every_task = Plan.tasks

    def one_task(*args):
        tasks = every_task(*args)
        return [
            min(
                tasks,
                key=lambda task: ("scipy" not in task.cell.label, "jax" not in task.cell.label),
            )
        ]

    monkeypatch.setattr(Plan, "tasks", one_task)
    for words in commands(page):
        if words[0] not in ("regress", "track", "bisect"):
            status = main(words + shortened(words))
            untrained = words[0] == "fit" and "pinn-jax" in words
            assert status == untrained, (words, capsys.readouterr().err)
            assert not untrained or "pinn-jax inaccurate" in capsys.readouterr().err


def test_the_example_backend_fits_the_example_problem(tmp_path, capsys):
    (tmp_path / "tank.toml").write_text(block("problems.md", "toml"))
    (tmp_path / "tank.csv").write_text(block("problems.md", "csv"))
    (tmp_path / "midpoint.py").write_text(block("backends.md", "python"))
    assert block("backends.md", "python") == template("backend.py.txt")
    words = ["fit", str(tmp_path / "tank.toml"), "-b", str(tmp_path / "midpoint.py"), "--json"]
    assert main(words) == 0
    # With the pump off, √h falls by k / (2 area) a second, and the readings have it fall by 0.2.
    found = json.loads(capsys.readouterr().out)["parameters"]
    assert found == pytest.approx({"k": 0.8, "h0": 1.21}, rel=0.02)


def test_the_example_in_python_is_the_tank_again(tmp_path, capsys):
    (tmp_path / "tanks.py").write_text(block("problems.md", "python"))
    (tmp_path / "tank.csv").write_text(block("problems.md", "csv"))
    assert main(["fit", f"{tmp_path / 'tanks.py'}:tanks=2", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["parameters"]["k[0]"] == pytest.approx(0.8, rel=0.02)
    assert answer["unidentifiable"] == [["k[1]"]]  # only the first tank is observed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    for words in commands(page):
        assert parser().parse_args(words).command


def test_the_example_table_is_read(tmp_path):
    (tmp_path / "pump.csv").write_text(block("data.md", "csv"))
    model = one_state().partition("[observe]")[0] + '[observe]\nLevel = "y"\n'
    (tmp_path / "pump.toml").write_text(model + block("data.md", "toml"))
    (experiment,) = load_problem(str(tmp_path / "pump.toml")).experiments
    assert (experiment.times.tolist(), experiment.readings.ravel().tolist()) == (
        [0, 1],
        [1.21, 0.81],
    )


def test_the_example_of_a_dosing_table_recovers_its_truth(tmp_path, capsys):
    (tmp_path / "study.toml").write_text(block("dosing.md", "toml"))
    (tmp_path / "study.csv").write_text(block("dosing.md", "csv"))
    assert main(["fit", str(tmp_path / "study.toml"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["parameters"]
    assert found == pytest.approx({"ka": 1.5, "CL": 3, "V": 30}, rel=0.01)


def test_the_example_of_reading_results_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(block("results.md", "python"), {})
    assert len(capsys.readouterr().out.splitlines()) == 6


def test_ci_calls_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .* -s tests$", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert command in (ROOT / ".ci" / "run").read_text()


def test_the_example_with_a_network_fits():
    exec(block("training.md", "python"), names := {})

    def rate(y, t):
        return names["k"] * names["fitted"](names["torch"].tensor(y).float()).item()

    assert odeint(rate, 1.0, [0, 1, 2], atol=1e-5).ravel() == pytest.approx([1, 1 / 2, 1 / 3], 0.01)
