"""What format 1 wrote must open, whole, in every later release. Never write these files again."""

import json
import shutil

import pytest
from support import ROOT

from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem
from odearena.cli.main import main
from odearena.store.run import Run, read_curves
from odearena.store.study import Study

STORED = ROOT / "tests" / "stored" / "format-1"
SLOPE = 60.1 / 30  # Σ t y / Σ t²


def test_a_run():
    run = Run.load(STORED / "run")
    rows = run.table().set_index("backend")
    assert rows["status"].to_dict() == {"scipy-fd": "ok", "pinn-jax": "inaccurate"}
    assert rows.loc["scipy-fd", "recovery_error"] == pytest.approx(SLOPE / 2 - 1, rel=1e-4)
    assert rows.loc["pinn-jax", "epoch_s"] == pytest.approx(rows.loc["pinn-jax", "median_s"] / 200)
    curves = read_curves(run.curve_files()["line"])
    assert set(curves["experiments"][0]["fits"]) == set(rows["key"])
    assert (
        run.about["problems"]["line"]["digest"] == load_problem(str(STORED / "line.toml")).digest()
    )


def test_a_study():
    (row,) = Study.load(STORED / "study").tables["intervals"].to_dict("records")
    assert row["lower"] < row["estimate"] == pytest.approx(SLOPE)


def test_a_checkpoint(tmp_path, capsys):
    """It was interrupted at epoch 100, and ends where the stored run's unbroken training did."""
    file = shutil.copy(STORED / "checkpoint.npz", tmp_path)
    words = ["fit", STORED / "line.toml", "-b", "pinn-jax", "--network", STORED / "network.toml"]
    main([*map(str, words), "--checkpoint", file, "--resume", "--json"])
    unbroken = list(Run.load(STORED / "run").measurements.values())[1].worst.details["fit"]
    assert json.loads(capsys.readouterr().out)["parameters"] == pytest.approx(
        unbroken["parameters"]
    )


def test_a_checkpoint_keeps_its_plain_training(tmp_path, capsys, fits_here):
    """Also after it has been written again, and a setting that is asked for is not overruled."""
    words = ["fit", str(STORED / "line.toml"), "-b", "pinn-jax", "--json"]
    words += ["--network", str(STORED / "network.toml")]
    words += ["--checkpoint", shutil.copy(STORED / "checkpoint.npz", tmp_path), "--resume"]
    for _ in range(2):
        main(words)
        settings = json.loads(capsys.readouterr().out)["network"]
        assert (settings["continuation"], settings["adam_memory"]) == (1, 0)
    assert main([*words, "--continuation=30"]) == 2
    assert "was trained with continuation = 1.0" in capsys.readouterr().err


def test_a_checkpoint_of_an_ensemble(tmp_path):
    """It stopped at epoch 100 of 400. The stored study is the same command's, unbroken."""
    words = ["study", "ensemble", STORED / "line.toml", "-b", "pinn-jax", "--members=3"]
    words += ["--network", STORED / "network.toml", "--epochs=400", "--out", tmp_path / "out"]
    words += ["--checkpoint", shutil.copy(STORED / "ensemble.npz", tmp_path), "--resume"]
    main(list(map(str, words)))
    resumed, unbroken = (
        Study.load(folder).tables["members"]["value"].tolist()
        for folder in (tmp_path / "out", STORED / "ensemble")
    )
    assert resumed == pytest.approx(unbroken)


def test_a_checkpoint_of_simulated_data(tmp_path, capsys, fits_here):
    """Those readings differ in their last digits from today's. Other readings are still refused."""
    words = ["-b", "pinn-jax", "--network", str(STORED / "network.toml"), "--json"]
    words += ["--checkpoint", shutil.copy(STORED / "simulated.npz", tmp_path), "--resume"]
    other = tmp_path / "other.toml"
    other.write_text((STORED / "simulated.toml").read_text() + "seed = 1\n")
    assert main(["fit", str(other), *words]) == 2
    assert "another problem or other data" in capsys.readouterr().err
    main(["fit", str(STORED / "simulated.toml"), *words])
    unbroken = {"k": 0.748994254}  # where that release's own training ended
    assert json.loads(capsys.readouterr().out)["parameters"] == pytest.approx(unbroken)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="has format 99"):
        Run.load(tmp_path)
