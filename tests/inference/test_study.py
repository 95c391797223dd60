"""Studies, against what is known of a straight line and of a pendulum's period."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import LINE

from odearena.cli.main import main
from odearena.report.figures.study import study_figures
from odearena.report.styles import styles_for
from odearena.store.study import Study

pytestmark = pytest.mark.usefixtures("fits_here")

TIMES = np.linspace(0, 1, 60)
SLOPE_SD = 0.1 / np.linalg.norm(TIMES)
TINY = ["--width=6", "--depth=1", "--harmonics=0", "--collocation=16", "--learning-rate=0.03"]


@pytest.fixture
def study(tmp_path):
    def make(*words, status=0):
        folder = tmp_path / "out"
        assert main(["study", *map(str, words), "--out", str(folder), "--overwrite"]) == status
        stored = Study.load(folder)
        report = (folder / "report.md").read_text()
        assert all(f"(figures/{figure.name})" in report for figure in folder.glob("figures/*"))
        for name, table in stored.tables.items():
            assert len(pd.read_csv(folder / f"{name}.csv")) == len(table)
        return stored

    return make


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


@pytest.mark.slow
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
    (backend,) = found.tables["summary"]["backend"]
    figures = study_figures(found, styles_for([backend]))
    keys = {name: figure.legends[0].get_texts()[0].get_text() for name, _, figure in figures}
    assert keys == dict.fromkeys(["coverage", "bias"], f"{backend} (data sets: 200)")


def test_calibration_shows_up_intervals_that_are_wrong(study, write_problem):
    words = ["-b", "pinn-jax", "--epochs=1", "--members=3", "--datasets=2", *TINY]
    found = study("calibration", write_problem(LINE, ""), *words)
    assert found.tables["coverage"].set_index("quantity").loc["k", "95%"] == 0
    assert found.tables["bias"].set_index("quantity").loc["k", "bias"] == pytest.approx(
        -1, abs=0.05
    )


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "words", [["--optimizer=adam", "--steps=1"], ["-b", "pinn-jax", "--epochs=1", *TINY]]
)
def test_calibration_does_not_call_wrong_fits_ok(study, write_problem, no_figures, words):
    # One small step from 1 cannot reach 2.
    found = study("calibration", write_problem(LINE, ""), "--datasets=2", "--members=2", *words)
    (row,) = found.tables["summary"].to_dict("records")
    assert (row["status"], row["inaccurate"], row["lost"]) == ("inaccurate", 2, 0)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("observe", ["y", "log(y)"])
def test_coverage_leaves_out_times_with_nothing_to_get_wrong(
    study, write_problem, no_figures, observe
):
    # y is 0 until t = 0.5 and in proportion to the parameter from then on, so it is covered as
    # often as that is.
    toml = LINE.replace("k = {", "trajectory = {").replace("from = 0,", "from = 0.6,")
    toml = toml.replace('rate = "k"', 'rate = "where(t < 0.5, 0, trajectory)"')
    problem = write_problem("t0 = 0" + toml.replace('y = "y"', f'y = "{observe}"'), "")
    coverage = study("calibration", problem, "--datasets=8").tables["coverage"]
    assert coverage["quantity"].tolist() == ["trajectory", "y(t)", "whole trajectory"]
    assert 0 < coverage["50%"][0] < 1
    assert coverage["50%"].tolist() == pytest.approx([coverage["50%"][0]] * 3)


def test_robustness_gives_no_error_for_an_unidentifiable_score(study, write_problem, no_figures):
    toml = 'score = ["total", "product"]' + LINE.replace('rate = "k"', 'rate = "product"').replace(
        "[states]",
        'm = { guess = 3, truth = 1 }\n[define]\ntotal = "k + m"\nproduct = "k*m"\n[states]',
    )
    vary = ["--vary=k=1", "--vary=k=4", "--vary=noise=0"]
    fits = study("robustness", write_problem(toml, ""), *vary).tables["fits"]
    assert "total error" not in fits
    assert fits["k ="].tolist() == [1, 4]
    assert (fits["product error"] < 1e-5).all()


def test_a_fitted_start_is_not_varied_as_a_state(write_problem, capsys):
    problem = write_problem(LINE.replace("initial = 0", 'initial = "k"'), "")
    assert main(["study", "robustness", str(problem), "--vary=y=1,2"]) == 2
    assert "vary that parameter instead" in capsys.readouterr().err


def test_bad_input_spares_an_earlier_study(study, write_problem, no_figures, tmp_path):
    problem = write_problem(LINE.replace("noise = 0.1", ""), "")
    fresh = ["study", "calibration", str(problem), "--out", str(tmp_path / "out")]
    assert main(fresh) == 2
    assert not (tmp_path / "out").exists()
    study("robustness", problem, "--vary=k=3")
    assert study("calibration", problem, status=2).tables["fits"]["k ="].tolist() == [3]


@pytest.mark.parametrize(
    ("words", "column", "finished"),
    [
        ("robustness --vary=k=1,2,3,4", "fits", [3]),
        ("calibration -b scipy-fd -b jax-odeint", "datasets", [3]),
        ("ensemble --members=4 -b scipy-fd -b jax-odeint", "members", [2]),
    ],
)
def test_an_interrupted_study_keeps_what_had_finished(
    study, write_problem, no_figures, monkeypatch, words, column, finished
):
    def interrupt_the_fourth(self, bar, done, total, text):
        if done == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("odearena.base.progress.Counters.show", interrupt_the_fourth)
    found = study(*words.split(), write_problem(LINE, ""), status=130)
    assert found.tables["summary"][column].tolist() == finished
    assert "interrupted" in found.about["notes"][-1]


def test_a_wild_fit_does_not_make_a_parameter_unidentifiable(write_problem, capsys):
    # One step of 60 leaves k where exp(-k) has no effect; at the optimum it has.
    toml = LINE.replace('rate = "k"', 'rate = "1 + exp(-k)"').replace("noise = 0.1", "")
    words = ["--optimizer=adam", "--lr=60", "--steps=1", "--json"]
    assert main(["fit", str(write_problem(toml, "")), *words]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert answer["parameters"]["k"] > 50
    assert answer["unidentifiable"] == []


@pytest.mark.parametrize("flag", ["--checkpoint", "--tensorboard"])
def test_a_path_through_a_file_is_bad_input(write_problem, capsys, flag):
    problem = write_problem(LINE, "")
    assert main(["fit", str(problem), "-b", "pinn-jax", f"{flag}={problem}/x"]) == 2
    assert "cannot make the folder" in capsys.readouterr().err
