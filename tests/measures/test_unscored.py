"""Where there is no reference, backends are timed and set against each other, and never ranked."""

import json
import shutil

import numpy as np
import pytest
from support import DECAY_DATA, FAULTY, command, one_state, rows_of

from odearena.base.errors import NoReferenceError
from odearena.cli.main import main
from odearena.measures import fit
from odearena.store.measurement import sketch

NO_TIME = ["--reference-timeout", "1e-9"]
RUN = ["run", "decay.toml", "-b", str(FAULTY), "--measure", "gradient", "--out", "out"]
ONLY = "exact,wrong-loss,wrong-gradient,not-a-number"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unscored")
    (folder / "decay.toml").write_text(one_state())
    (folder / "data.csv").write_text(DECAY_DATA)
    variables = {"ONLY": ONLY, "ODEARENA_CACHE": str(folder / "cache")}
    return folder, command(*RUN, *NO_TIME, cwd=folder, env=variables)


@pytest.fixture
def decay(write_problem, tmp_path, monkeypatch):
    """With an empty cache, and in the current folder."""
    monkeypatch.setenv("ODEARENA_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return str(write_problem(one_state(), DECAY_DATA, "decay"))


def test_each_backend_is_timed_and_told_from_the_others(run):
    folder, result = run
    rows = rows_of(folder / "out").droplevel("measure")
    assert result.returncode == 1
    assert rows.loc["not-a-number", "status"] == "failed"
    rows = rows.drop("not-a-number")
    assert set(rows["status"]) == {"unscored"}
    assert (rows["median_s"] > 0).all()
    assert rows["gradient_error"].isna().all()
    assert rows["reason"].str.contains("raise --reference-timeout").all()
    # g, g and −g lie 0 and 2 apart.
    assert rows["disagreement"].to_dict() == {"exact": 1, "wrong-loss": 1, "wrong-gradient": 2}


def test_none_is_ranked_or_recommended(run, tmp_path, capsys):
    folder, result = run
    assert "No library can be recommended" in result.stdout
    words = ["report", folder / "out", "--out", tmp_path, "--target-error", 1e-6, "--export", "csv"]
    assert main([*map(str, words), "--verbose"]) == 0
    assert "time to a gradient error" not in capsys.readouterr().out
    tables = [file.read_text() for file in (tmp_path / "tables").iterdir()]
    (ranked,) = (text.splitlines() for text in tables if text.startswith("rank,"))
    assert [line.split(",")[0] for line in ranked] == ["rank", "", "", "", ""]
    benchmarks = json.loads((folder / "out" / "benchmark.json").read_text())["benchmarks"]
    assert [each["group"].endswith("(unscored)") for each in benchmarks] == [True] * 3


def test_a_retry_with_more_time_scores_them(run, decay, monkeypatch):
    shutil.copytree(run[0] / "out", "out")
    monkeypatch.setenv("ONLY", "exact,wrong-gradient")
    assert main([*RUN, "--resume", "--retry"]) == 0
    assert rows_of("out")["status"].tolist() == ["ok", "inaccurate"]


def test_only_the_fit_needs_the_optimum(decay, monkeypatch):
    def refuse(problem):
        raise NoReferenceError("there is no optimum")

    monkeypatch.setattr(fit, "cached_optimum", refuse)
    words = ["run", decay, "-b", "scipy-lsoda-fd", "--measure"]
    assert main([*words, "gradient", "--out", "gradient"]) == 0
    assert main([*words, "gradient,fit", "--out", "both"]) == 1
    assert rows_of("both")["status"].droplevel("backend").to_dict() == {
        "fit": "unscored",
        "gradient": "ok",
    }


def test_a_fit_gives_its_parameters_and_says_that_they_are_unchecked(decay, capsys):
    assert main(["fit", decay, *NO_TIME, "--json", "--plot", "fit.png"]) == 1
    out, err = capsys.readouterr()
    answer = json.loads(out)
    assert (answer["status"], answer["stderr"]) == ("unscored", {})
    assert answer["parameters"] == pytest.approx({"k": 0.5})
    assert "no reference to check the fit against" in err
    assert "fit.png: cannot be drawn" in err


def test_long_answers_keep_their_distances():
    t = np.linspace(0, 1, 30_000)
    one, other = np.sin(t), np.sin(t) + 1e-4 * t
    kept = np.linalg.norm(np.subtract(sketch(one), sketch(other)))
    assert len(sketch(one)) == 256
    assert kept == pytest.approx(np.linalg.norm(one - other), rel=0.15)
