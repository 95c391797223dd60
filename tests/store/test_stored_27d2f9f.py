"""What commit 27d2f9f wrote must open, whole, in every later release.

Its files have the optional keys that those of tests/stored/format-1 lack. Never write them again.
Only the host's name and the libraries' paths in them were replaced.
"""

import io
import json
import math
import shutil

import pandas as pd
import pytest
from support import ROOT

from odearena.catalog.problems import load_problem
from odearena.cli.main import main
from odearena.gate.definitions import signature
from odearena.gate.history.reading import read_history
from odearena.gate.rules import Rules
from odearena.store.opening import load_whole
from odearena.store.record import read_records
from odearena.store.study import Study

STORED = ROOT / "tests" / "stored" / "27d2f9f"
LINE = STORED.with_name("format-1")  # which has the problem of the study and the checkpoint


def as_read_back(table):
    return pd.read_csv(io.StringIO(table.to_csv(index=False)))


def test_a_run_gives_the_table_that_the_release_wrote():
    run = load_whole(STORED / "run")
    written = pd.read_csv(STORED / "run" / "results.csv")
    pd.testing.assert_frame_equal(as_read_back(run.table())[written.columns], written)
    problem = load_problem(str(STORED / "decays.toml"))
    assert run.about["problems"]["decays"]["digest"] == problem.digest()


def test_a_study_gives_the_table_that_the_release_wrote():
    bias = Study.load(STORED / "study").tables["bias"]
    pd.testing.assert_frame_equal(as_read_back(bias), pd.read_csv(STORED / "study" / "bias.csv"))


def test_the_run_and_the_study_have_a_report(tmp_path, no_figures):
    assert main(["report", str(STORED), "--out", str(tmp_path)]) == 0
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "3 steps of Adam at 0.01, minibatch 8" in report
    assert "calibration study" in report


def test_a_finished_checkpoint_gives_the_releases_estimate(tmp_path, capsys, fits_here):
    words = ["fit", LINE / "line.toml", "-b", "pinn-jax", "--network", LINE / "network.toml"]
    words += ["--checkpoint", shutil.copy(STORED / "checkpoint.npz", tmp_path)]
    main([*map(str, words), "--resume", "--json"])
    assert json.loads(capsys.readouterr().out)["parameters"] == pytest.approx({"k": 0.781493774})


def test_tracked_records_give_their_curve():
    records, skipped = read_records(STORED / "history")
    assert ([record.head.subject for record in records], skipped) == (
        ["Add the line", "Change nothing"],
        [],
    )
    history = read_history(STORED / "history", Rules())
    (series,) = history.rows.values()
    assert series.values["rate_evaluations"] == {0: 114, 1: 114}
    assert series.ratios["warm"][1].value == pytest.approx(math.exp(0.0034542))
    assert (history.steps, history.notes) == ([], [])


def test_a_rows_signature_has_the_form_that_the_records_hold():
    """Otherwise a history would stop comparing errors and counts at the upgrade."""
    rows = load_whole(STORED / "run").measurements.values()
    assert {row.row_key.measure: signature(row) for row in rows} == {
        "gradient": "3 4 2",
        "train": "3 1 1 8 3 steps of Adam at 0.01 3",
    }
