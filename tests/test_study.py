"""Studies, against what is known of a straight line and of a pendulum's period."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import one_state

from odearena.cli.main import main
from odearena.results.study import Study

TIMES = np.linspace(0, 1, 60)
LINE = (
    one_state("k", initial=0, k="{ guess = 1, truth = 2 }").split("[data]")[0]
    + "[simulate]\ntimes = { from = 0, to = 1, count = 60 }\nnoise = 0.1"
)
SLOPE_SD = 0.1 / np.linalg.norm(TIMES)
TINY = ["--width=6", "--depth=1", "--harmonics=0", "--collocation=16", "--learning-rate=0.03"]


@pytest.fixture
def study(tmp_path):
    def conduct(*words, status=0):
        folder = tmp_path / "out"
        assert main(["study", *map(str, words), "--out", str(folder), "--overwrite"]) == status
        stored = Study.load(folder)
        report = (folder / "report.md").read_text()
        assert all(f"(figures/{figure.name})" in report for figure in folder.glob("figures/*"))
        for name, table in stored.tables.items():
            assert len(pd.read_csv(folder / f"{name}.csv")) == len(table)
        return stored

    return conduct


def test_an_ensemble_finds_the_standard_error_of_a_slope(study, write_problem):
    backends = ["-b", "scipy-fd", "-b", "pinn-jax", "--epochs=1500", *TINY, "--physics-weight=1"]
    found = study("ensemble", write_problem(LINE, ""), "--members=40", *backends)
    assert found.tables["summary"][["status", "members"]].values.tolist() == [["ok", 40]] * 2
    for row in found.tables["intervals"].to_dict("records"):
        assert row["sd"] == pytest.approx(SLOPE_SD, rel=0.4)
        assert row["upper"] - row["lower"] == pytest.approx(2 * 2.0227 * row["sd"], rel=1e-4)
        assert row["lower"] < row["truth"] == 2 < row["upper"]
    band = found.tables["trajectory"].query("backend == 'scipy-fd'")
    upper = found.tables["intervals"]["upper"][0]
    assert band["upper"].to_numpy() == pytest.approx(upper * band["time"].to_numpy())
    assert found.about["network"]["epochs"] == 1500
    assert len(list(found.folder.glob("figures/*"))) == 2


def test_an_unidentifiable_parameter_gets_no_interval(study, write_problem):
    toml = LINE.replace('rate = "k"', 'rate = "k*m"').replace(
        "[states]", "m = { guess = 1, truth = 1 }\n[states]"
    )
    intervals = study("ensemble", write_problem(toml, ""), "--members=3").tables["intervals"]
    assert intervals["lower"].isna().all()


def test_a_solvers_intervals_are_calibrated(study, write_problem):
    found = study("calibration", write_problem(LINE, ""))
    coverage = found.tables["coverage"].set_index("quantity")
    levels = coverage.loc["k", ["50%", "80%", "90%", "95%"]].to_numpy(dtype=float)
    assert levels == pytest.approx([0.5, 0.8, 0.9, 0.95], abs=0.07)
    assert coverage.loc["k", "calibration_error"] == pytest.approx(
        np.abs(levels - [0.5, 0.8, 0.9, 0.95]).mean()
    )
    assert coverage.loc["trajectory", "95%"] == pytest.approx(levels[-1])  # y = k t, so as k is
    bias = found.tables["bias"].set_index("quantity").loc["k"]
    assert [bias["sd"], bias["claimed_sd"]] == pytest.approx([SLOPE_SD] * 2, rel=0.12)
    assert bias["rmse"] == pytest.approx(np.hypot(bias["bias"], bias["sd"]))
    assert found.tables["summary"][["datasets", "lost"]].values.tolist() == [[200, 0]]


def test_calibration_shows_up_intervals_that_are_wrong(study, write_problem):
    words = ["-b", "pinn-jax", "--epochs=1", "--members=3", "--datasets=2", *TINY]
    found = study("calibration", write_problem(LINE, ""), *words)
    assert found.tables["coverage"].set_index("quantity").loc["k", "95%"] == 0
    assert found.tables["bias"].set_index("quantity").loc["k", "bias"] == pytest.approx(
        -1, abs=0.05
    )


def test_the_small_angle_baseline_breaks_as_the_period_says(study):
    vary = ["--vary", "theta=10*pi/180,pi/3", "--vary", "noise=0", "--vary", "c=1e-4"]
    fits = study("robustness", "pinn-pendulum", *vary, "--vary", "readings=50").tables["fits"]
    by_backend = dict(list(fits.groupby("backend")))
    assert (by_backend["scipy-fd"]["g_over_L error"] < 1e-5).all()
    # A swing of amplitude A is slower by π / 2K(sin² A/2), and g/L goes with the square of that.
    slowing = np.pi / 2 / special.ellipk(np.sin(by_backend["small-angle"]["theta ="] / 2) ** 2)
    assert by_backend["small-angle"]["g_over_L error"].tolist() == pytest.approx(
        1 - slowing**2, rel=0.02
    )


def test_the_grid_of_the_problem_file_is_the_default(study, write_problem):
    toml = LINE + "\n[simulate.grid]\nk = [1, 3]\ny = [5]\nnoise = [0, 0.5]\nreadings = [4]"
    fits = study("robustness", write_problem(toml, "")).tables["fits"]
    assert fits[["k =", "noise ="]].values.tolist() == [[1, 0], [1, 0.5], [3, 0], [3, 0.5]]
    assert ((fits["recovery_error"] < 1e-6) == (fits["noise ="] == 0)).all()
    assert set(fits["backend"]) == {"scipy-fd"}  # a linear model needs no baseline


@pytest.mark.parametrize(
    ("words", "status", "reason"),
    [
        ("ensemble pvtol -b pinn-jax", "unsupported", "an input jumps"),
        ("calibration pinn-pendulum --max-steps=1 --datasets=2", "failed", "limit of 1 steps"),
        ("robustness pvtol -b pinn-jax --vary=noise=0", "unsupported", "an input jumps"),
    ],
)
def test_a_backend_that_cannot_take_part_is_a_row(study, words, status, reason):
    (row,) = study(*words.split(), status=1).tables["summary"].to_dict("records")
    assert row["status"] == status
    assert reason in row["reason"]
