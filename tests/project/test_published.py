"""results/, and the figures that the manual takes from it."""

import re
import shutil

import pandas as pd
import pytest
from excerpts import MARKS, outdated
from publish import ADVICE, publish
from published import RESULTS
from support import ROOT, command

from odearena.catalog.backends import builtin_backends, find_backends
from odearena.store.contents import ARCHIVE
from odearena.store.opening import load_whole
from odearena.store.run import Run


@pytest.fixture(scope="module")
def full():
    return load_whole(RESULTS / "full")


def test_every_backend_has_published_rows(full):
    at_rest = load_whole(RESULTS / "advice" / "at-rest").table()
    assert {*at_rest["backend"], *full.table()["backend"]} == set(builtin_backends())


def test_the_advice_has_the_rows_that_its_commands_measure():
    for name, (_, backends) in ADVICE.items():
        solvers = {ref.name for ref in find_backends(backends.split()) if not ref.is_network}
        assert set(load_whole(RESULTS / "advice" / name).table()["backend"]) == solvers


def test_the_run_is_whole_and_has_its_table(full):
    assert full.about["options"]["profile"] == "full"
    rows, stored = full.table(), pd.read_csv(RESULTS / "full" / "results.csv")
    assert set(rows["measure"]) == {"solve", "gradient", "fit", "train"}
    assert rows["key"].tolist() == stored["key"].tolist()
    assert rows["ratio"].tolist() == pytest.approx(stored["ratio"].tolist(), nan_ok=True)


def test_most_of_its_intervals_are_narrow(full):
    rows = full.table().query("measure == 'gradient' and status == 'ok' and ratio_high > ratio_low")
    assert (rows["ratio_high"] / rows["ratio_low"] <= 1.5).mean() >= 0.8


def test_the_results_are_small():
    files = (f for part in RESULTS.iterdir() if part.name != "local" for f in part.rglob("*"))
    made = re.compile(r"/report\.|/figures/")  # by `odearena report`, and ignored by git
    assert sum(f.stat().st_size for f in files if not made.search(f.as_posix())) <= 8e6


def test_the_manuals_figures_are_those_of_the_results():
    assert list(outdated()) == []


@pytest.mark.parametrize("name", ["README.md", "docs/choosing.md"])
def test_no_measured_figure_is_written_by_hand(name):
    text = MARKS.sub("", (ROOT / name).read_text(encoding="utf-8"))
    assert re.findall(r"\d[\d.,]* ?(?:×|times|[µm]?s\b|MB)", text) == []


@pytest.fixture
def published(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "run", tmp_path / "measured")
    Run.load(tmp_path / "measured").note(imported={"x": {"path": "/home/me/x", "version": "1"}})
    publish(tmp_path / "measured", tmp_path / "full")
    return tmp_path / "full"


def test_publishing_keeps_the_rows_and_drops_the_paths(published):
    before, after = (Run.load(published.with_name(name)) for name in ("measured", "full"))
    pd.testing.assert_frame_equal(before.table(), after.table(), rtol=1e-3, atol=1e-4)
    assert after.about["imported"]["x"]["path"] == "x"
    assert not (published / "measurements").exists()


def test_a_published_run_is_not_resumed_and_its_damage_is_named(published):
    done = command("run", "pendulum", "-b", "scipy-fd", "--out", published, "--resume")
    assert (done.returncode, "cannot be resumed" in done.stderr) == (2, True)
    file = published / ARCHIVE
    file.write_bytes(file.read_bytes()[:-30])
    done = command("report", published)
    assert (done.returncode, f"{ARCHIVE}: is cut short" in done.stderr) == (2, True)
