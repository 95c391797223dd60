"""A solve that steps over a brief feature is never ok, and one that is only loose still is."""

import json

import numpy as np
import pytest
from scipy import special
from support import FAULTY, command, rows_of, table

import odearena
from odearena.reference.at_guess import solve_at_guess
from odearena.store.run import Run

pytestmark = pytest.mark.usefixtures("no_figures")

T = np.arange(11.0)
K = 0.15
WINDOW = "where(abs(x - 8.9) < 0.03, 1, 0)"
# What each adds to y by t = 4.45, as if it came at once: the integral of its rate times e^(k s).
AREAS = {
    WINDOW: 2 * np.sinh(0.015 * K) / K,
    "where(x > 8.87, 1, 0)*where(x < 8.93, 1, 0)": 2 * np.sinh(0.015 * K) / K,
    "max(0, 1 - abs(x - 8.9)/0.05)": 0.025 * special.exprel(0.025 * K) * special.exprel(-0.025 * K),
    "exp(-((t - 4.45)/0.01)^2)": 0.01 * np.sqrt(np.pi) * np.exp((0.005 * K) ** 2),
    "tanh(300*(x - 8.87)) - tanh(300*(x - 8.93))": 4 * np.sinh(0.015 * K) / K,
}
SINES = [f"sin({frequency}*x)" for frequency in (2, 2.5, 3, 4.5, 5, 7)]
GENTLE = ["exp(-(t - 5)^2)", "exp(-((t - 0.15)/0.05)^2)"]  # too wide, and too near the start


def belt(pulse):
    """x passes a lamp at t = 4.45, which heats y."""
    return (
        f"[parameters]\nk = {{ guess = {K} }}\n[states]\nx = {{ initial = 0, rate = 2 }}\n"
        f'y = {{ initial = 2, rate = "{pulse} - k*y" }}\n'
        '[observe]\ny = "y"\n[data]\nfile = "data.csv"\ntime = "t"\n'
    )


def heat(area, k=K):
    return area * np.exp(-k * (T - 4.45)) * (T > 4.45)


def data(area):
    return table(t=T, y=2 * np.exp(-0.12 * T) + heat(area, 0.12))


@pytest.mark.parametrize("height", [1, 1e-5])
@pytest.mark.parametrize("pulse", AREAS)
def test_the_reference_knows_what_missing_a_feature_does(make_problem, pulse, height):
    problem = make_problem(belt(f"{height}*({pulse})"), data(0))
    (feature,) = solve_at_guess(problem).features
    lost = heat(height * AREAS[pulse])
    misfit = 2 * np.exp(-K * T) - problem.readings[:, 0]
    assert (feature["state"], feature["time"]) == ("y", pytest.approx(4.45, abs=0.05))
    assert feature["outputs"] == pytest.approx(-lost, rel=0.02)
    assert feature["loss"] == pytest.approx(np.mean(misfit**2 - (misfit + lost) ** 2), rel=0.02)


@pytest.mark.parametrize(
    ("pulse", "uptake"), [*((pulse, "y") for pulse in AREAS), (WINDOW, "y/(0.1 + y)")]
)
def test_a_feature_that_empties_its_state_leaves_it_full_when_missed(make_problem, pulse, uptake):
    problem = make_problem(belt(f"-400*({pulse})*{uptake}"), data(0))
    found = solve_at_guess(problem)
    (feature,) = found.features
    full = 2 * np.exp(-K * T)
    assert found.outputs.value[-1] < 0.1 * full[-1]
    assert found.outputs.value + feature["outputs"] == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize("rate", [f"1000*({WINDOW} - z)", f"1000*({WINDOW})*(1 - z) - 1000*z"])
def test_missing_a_feature_of_a_fast_state_shows_in_what_it_drives(make_problem, rate):
    text = belt("z").replace("[observe]", f'z = {{ initial = 0, rate = "{rate}" }}\n[observe]')
    found = solve_at_guess(make_problem(text, data(0)))
    (feature,) = found.features
    assert feature["outputs"] == pytest.approx(2 * np.exp(-K * T) - found.outputs.value, 0.05, 1e-5)


@pytest.mark.parametrize(
    "term", ["where(x > 8.9, 1, 0)", "abs(x - 8.9)", "tanh(x - 9)", *SINES, *GENTLE]
)
def test_what_a_solver_cannot_step_over_is_no_feature(make_problem, term):
    assert solve_at_guess(make_problem(belt(term), data(0))).features == []


@pytest.mark.parametrize(("height", "tol"), [(2, 1e-3), (1e-3, 1e-2)])
@pytest.mark.slow
def test_lsoda_steps_over_the_lamp_at_every_tolerance(write_problem, tmp_path, height, tol):
    path = write_problem(belt(f"{height}*{WINDOW}"), data(height * AREAS[WINDOW]))
    rows = odearena.run(path, "scipy-lsoda-fd", tol=tol, out=tmp_path / "out")
    assert rows["status"].tolist() == ["inaccurate"] * 3
    assert rows["reason"].str.contains("brief feature in the rate of y near t = 4.45").all()
    assert rows["ratio"].isna().all()


def test_a_fit_that_steps_over_a_faint_lamp_is_not_ok(write_problem, fits_here):
    path = write_problem(belt(f"0.01*{WINDOW}"), data(0.01 * AREAS[WINDOW]))
    found = odearena.fit(path, backend="scipy-lsoda-fd")
    assert found.parameters["k"] == pytest.approx(0.12, rel=0.01)
    assert found.status == "inaccurate" and "brief feature" in found.reason


PLANTED = """
def planted(name, sees, factor):
    def build(model, experiment, settings):
        t, tol = experiment.times[experiment.rows][:, None], settings.rtol

        def outputs(p):
            area = 2 * np.sinh(0.015 * p[0]) / p[0] * sees(tol)
            return (2 + area * np.exp(4.45 * p[0]) * (t > 4.45)) * np.exp(-p[0] * t) * factor(tol)

        return replace(exact(model, experiment, settings), outputs=outputs)

    return Backend(name=name, build=build)

BACKENDS = [
    planted("loose", lambda tol: True, lambda tol: 1 + 50 * tol),
    planted("blind-if-loose", lambda tol: tol < 1e-6, lambda tol: 1),
    planted("blind-and-loose", lambda tol: False, lambda tol: 1 + 50 * tol),
    planted("always-off", lambda tol: True, lambda tol: 1.002),
]
"""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    (folder / "belt.toml").write_text(belt(WINDOW))
    (folder / "data.csv").write_text(data(0))
    (folder / "mine.py").write_text(FAULTY.read_text() + PLANTED)
    words = "run belt.toml -b mine.py --measure solve --tol 1e-3 --out out"
    done = command(*words.split(), cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder / "out"


@pytest.mark.parametrize(
    ("backend", "status", "needed", "reason"),
    [
        ("loose", "ok", None, ""),
        ("blind-if-loose", "inaccurate", 1e-7, "near t = 4.45; the tolerance is too loose here"),
        ("blind-and-loose", "inaccurate", None, "at tol 1e-05 it steps over a brief feature"),
        ("always-off", "inaccurate", None, "at tol 1e-12 it is still off by 2.0e-03"),
    ],
)
def test_a_loose_tolerance_excuses_only_an_honest_error(planted, backend, status, needed, reason):
    row = rows_of(planted).loc[backend, "solve"]
    assert row["status"] == status
    assert reason in row["reason"] and bool(reason) == bool(row["reason"])
    assert row["needed_tol"] == pytest.approx(needed or np.nan, nan_ok=True)


@pytest.mark.parametrize(("is_earlier", "verdict"), [(True, "inconclusive"), (False, "regressed")])
def test_the_gate_blames_no_change_for_a_closer_look_that_the_base_never_had(
    planted, tmp_path, is_earlier, verdict
):
    head = Run.load(planted)
    base = Run.create(tmp_path, head.about)
    for each in head.measurements.values():
        outcome = each.worst
        outcome.status = "ok"
        if is_earlier:
            del outcome.details["judging"], outcome.details["passed_second_look"]
        base.add(each.identity, outcome)
    found = json.loads(command("compare", base.folder, planted, "--json").stdout)
    verdicts = {row["backend"]: row["verdict"] for row in found["rows"]}
    assert verdicts["blind-if-loose"] == verdicts["always-off"] == verdict
    assert ("closer look" in " ".join(found["notes"])) == is_earlier
