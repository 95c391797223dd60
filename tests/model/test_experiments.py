"""Several experiments, events, derived columns and noise models, against closed forms."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from support import (
    COMPILED,
    DECAY_DATA,
    MEASURED,
    NOTHING_TO_COMPILE,
    ROOT,
    SOLVERS,
    case,
    gradient_error,
    objective,
    one_state,
)

import odearena
from odearena.base.errors import InputError, UnsupportedError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.cli.main import main
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.simulate import simulated
from odearena.store.study import Study

pytestmark = pytest.mark.usefixtures("fits_here")

DECAYS = pd.DataFrame(
    {
        "ID": [*"aaabbbcccc"],
        "t": [0, 1, 2, 0, 0.5, 3, 10, 11, 11, 12],
        "y": [2.1, 1.2, 0.8, 3.0, 2.4, 0.6, 1.0, 0.7, 0.5, 0.3],
    }
)
DECAY = {
    "parameters": {"k": {"guess": 0.7}, "y0": {"guess": 1.5, "each": True}},
    "states": {"y": {"initial": "y0", "rate": "-k*y"}},
    "data": {"time": "t", "group": "ID"},
    "observe": {"y": "y"},
}


def three_decays():
    elapsed = (DECAYS["t"] - DECAYS.groupby("ID")["t"].transform("min")).to_numpy()
    which = DECAYS["ID"].map("abc".index).to_numpy()
    own = {"experiments": {"b": {"y0": {"guess": 2.5}}}}
    return (
        DECAY | own,
        DECAYS,
        lambda p: p[1 + which] * np.exp(-p[0] * elapsed) - DECAYS["y"].to_numpy(),
    )


def five_doses():
    """With readings at the doses' own times, and one long stretch of them."""
    doses = {0: 100, 2: 50, 4: 50, 6: 80, 8: 20}
    t = np.array([0, 1, 2, 3.5, 4, 6, 8, 8.5, 9, 9.5, 10, 10.5, 11, 12, 13, 14, 15])
    frame = pd.DataFrame({"t": t, "AMT": [doses.get(each, 0) for each in t], "c": 30.0, "gut": 5.0})
    definition = {
        "parameters": {"ka": {"guess": 1.3}, "ke": {"guess": 0.2}, "F": {"guess": 0.6}},
        "states": {
            "gut": {"initial": 0, "rate": "-ka*gut"},
            "c": {"initial": 0, "rate": "ka*gut - ke*c"},
        },
        "events": {"dose": {"column": "AMT", "set": {"gut": "gut + F*dose"}}},
        "data": {"time": "t"},
        "observe": {"c": "c", "gut": "gut"},
    }

    def residuals(p):
        ka, ke, fraction = p
        since = t[:, None] - np.array([*doses])
        given = fraction * np.array([*doses.values()]) * (since > 0)
        gut, gone = np.exp(-ka * since), np.exp(-ke * since)
        c = (given * ka / (ka - ke) * (gone - gut)).sum(axis=1)
        return np.append(c - 30, (given * gut).sum(axis=1) - 5)

    return definition, frame, residuals


def noise_models():
    t, y = np.array([0.5, 1, 2, 3]), np.array([1.6, 1.1, 0.8, 0.4])
    sd, angles = np.array([0.1, 0.2, 0.1, 0.4]), np.array([3.0, -3.1, 0.2, 6.0])
    frame = pd.DataFrame({"t": t, "a": y, "b": y, "sd": sd, "c": y, "d": angles})
    frame.loc[4] = [0, *[np.nan] * 4, 0.5]  # gaps, where the log and sigma are undefined
    definition = {
        "parameters": {"k": {"guess": 0.7}, "y0": {"guess": 2.0}, "share": 0.1},
        "states": {"y": {"initial": "y0", "rate": "-k*y"}},
        "data": {"time": "t"},
        "observe": {
            "a": {"model": "y", "sigma": "share*reading"},
            "b": {"model": "y", "sigma": "2*sd"},
            "c": {"model": "y*t", "transform": "log", "sigma": 0.3},
            "d": {"model": "10*y", "period": "2*pi"},
        },
    }

    def residuals(p):
        exact = p[1] * np.exp(-p[0] * t)
        turns = 10 * np.append(exact, p[1]) - np.append(angles, 0.5)
        turns -= 2 * np.pi * np.round(turns.real / (2 * np.pi))
        relative = (exact - y) / (0.1 * y)
        return np.concatenate(
            [relative, (exact - y) / (2 * sd), np.log(exact * t / y) / 0.3, turns]
        )

    return definition, frame, residuals


def exact_loss_and_gradient(residuals, p):
    steps = [np.mean(residuals(p + 1e-30j * along) ** 2) for along in np.eye(len(p))]
    return steps[0].real, np.imag(steps) / 1e-30


FORMS = pytest.mark.parametrize("form", [three_decays, five_doses, noise_models])


@FORMS
def test_the_reference_gives_the_closed_form(form):
    definition, frame, residuals = form()
    problem = odearena.load(definition, frame)
    loss, gradient = exact_loss_and_gradient(residuals, problem.guess)
    found = solve_at_guess(problem)
    assert found.loss.value == pytest.approx(loss, rel=1e-10)
    assert gradient_error(problem, found.gradient.value, gradient) < 1e-10


@FORMS
@pytest.mark.parametrize(
    "backend",
    [
        *SOLVERS,
        *NOTHING_TO_COMPILE,
        *(pytest.param(each, marks=pytest.mark.slow) for each in COMPILED),
    ],
)
def test_every_backend_gives_the_closed_form(form, backend):
    definition, frame, residuals = form()
    problem = odearena.load(definition, frame)
    loss, gradient = exact_loss_and_gradient(residuals, problem.guess)
    found = objective(problem, backend, tol=1e-9).loss_and_gradient(problem.guess)
    assert found[0] == pytest.approx(loss, rel=1e-6)
    assert gradient_error(problem, found[1], gradient) < 1e-6


def test_a_group_is_the_same_as_separate_files(tmp_path):
    experiments = {}
    for name, rows in DECAYS.groupby("ID"):
        rows[["t", "y"]].to_csv(tmp_path / f"{name}.csv", index=False)
        experiments[name] = {"file": tmp_path / f"{name}.csv"}
    apart = odearena.load(DECAY | {"data": {"time": "t"}, "experiments": experiments})
    assert [each.name for each in apart.parameters] == ["k", "y0[a]", "y0[b]", "y0[c]"]
    assert apart.digest() == odearena.load(DECAY, DECAYS).digest()


def test_experiments_of_one_shape_compile_once():
    count, found = runtime.compilation_counter("jax"), []
    for experiments in (2, 2, 6):
        frame = pd.concat(
            pd.DataFrame({"ID": k, "t": [0, 1 + k], "y": 1.0}) for k in range(experiments)
        )
        problem, before = odearena.load(DECAY, frame), count()
        objective(problem, "jax-odeint").loss_and_gradient(problem.guess)
        found.append(count() - before)
    assert 0 < found[2] <= found[1]


def test_each_experiment_has_its_own_constants_starts_and_inputs():
    command = pd.DataFrame({"s": [0, 0.5], "u": [4.0, 0.0]})
    definition = {
        "parameters": {"k": {"guess": 2.0}, "until": 1.0, "w": {"column": "w"}},
        "inputs": {"u": "where(t < until, 1, 0)"},
        "states": {"y": {"initial": {"column": "y"}, "rate": "k*u + w"}},
        "columns": {"y": "mm/1000 + 0*until"},
        "data": {"time": "t", "group": "ID"},
        "observe": {"y": "y"},
        "experiments": {
            "b": {"until": 1.5, "initial": {"y": "3*k"}},
            "c": {"inputs": {"u": {"file": command, "time": "s", "column": "u", "hold": "step"}}},
            "d": {"states": {"y": {"initial": 7}}, "data": {"window": [0, 2]}, "t0": -1},
        },
    }
    frame = pd.DataFrame(
        {"ID": [*"aabbccddd"], "t": [0, 2] * 4 + [5], "mm": 500, "w": [0] * 6 + [1] * 3}
    )
    problem = odearena.load(definition, frame)
    expected = [0.5, 2.5, 6, 9, 0.5, 4.5, 10, 14]
    assert solve_at_guess(problem).outputs.value == pytest.approx(expected)
    assert objective(problem, "scipy-fd").outputs(problem.guess)[:, 0] == pytest.approx(expected)
    assert problem.experiments[1].segments[1].times[0] == pytest.approx(1.5)


def test_two_files_with_timestamps_are_on_one_clock():
    stamps = pd.Timestamp("2024-05-01") + pd.to_timedelta([0, 10, 11, 12], "s")
    command = pd.DataFrame({"t": stamps[[0, 2]], "u": [1.0, 5.0]})
    definition = {
        "parameters": {"k": {"guess": 1.0}},
        "inputs": {"u": {"file": command, "column": "u", "hold": "step"}},
        "states": {"y": {"initial": 0, "rate": "k*u"}},
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    problem = odearena.load(definition, pd.DataFrame({"t": stamps[[1, 3]], "y": 0}))
    assert solve_at_guess(problem).outputs.value == pytest.approx([0, 6])


def test_events_at_one_time_follow_the_file_and_a_switch_repeats_none(make_problem):
    events = (
        '[inputs]\nu = "where(t > 0.75, 1, 0)"\n[events]\n'
        'add = { at = [0.5], value = 3, set = { y = "y + add" } }\n'
        'scale = { at = [0.5, 1], set = { y = "2*y" } }'
    )
    problem = make_problem(one_state("k*u", extra=events), DECAY_DATA)
    assert solve_at_guess(problem).outputs.value == pytest.approx([2, 10.25, 21.5])
    backend = builtin_backends()["scipy-fd"].load()
    with pytest.raises(UnsupportedError, match="it has no events"):
        Objective(
            odearena.Backend(name="old", build=backend.build),
            problem,
            odearena.Settings(rtol=1, atol=1, max_steps=1),
        )


def test_a_time_that_restarts_is_pointed_out(make_problem):
    (note,) = make_problem(one_state(), "t,y\n0,2\n1,1\n0,3\n1,2\n").notes
    assert re.search(r"time restarts .* on line 4.*\[data\] group", note)


def test_experiments_side_by_side_each_derive_from_their_own_columns():
    frame = pd.DataFrame({"t": [0, 1], "x": [1, 2], "x2": [3, 4]})
    experiments = {"one": {}, "two": {"columns": {"x": {"column": "x2"}}}}
    problem = odearena.load(
        DECAY | {"data": {"time": "t"}, "columns": {"y": "10*x"}, "experiments": experiments}, frame
    )
    assert problem.readings[:, 0].tolist() == [10, 20, 30, 40]


def test_a_zero_before_the_dose_and_a_subject_without_samples_can_be_left_out():
    frame = pd.DataFrame({"ID": [1, 1, 2], "t": [0, 1, 0], "y": [0, 3, 0]})
    observe = {"y": {"model": "y", "transform": "log", "missing": [0]}}
    problem = odearena.load(DECAY | {"observe": observe}, frame)
    assert (problem.reading_count, problem.experiments[0].times.tolist()) == (1, [0, 1])
    assert "skipped experiment '2'" in problem.notes[0]


def test_experiments_with_one_time_each_have_their_signal_between_them(write_problem, capsys):
    rows = [f"{t},{t},{2 * 0.5**t * share}" for t in (1, 2, 3) for share in (0.9, 1.1)]
    found = fit(
        capsys,
        write_problem(one_state(top="t0 = 0") + 'group = "ID"', "\n".join(["ID,t,y", *rows])),
    )
    assert (found["status"], found["parameters"]["k"]) == ("ok", pytest.approx(np.log(2)))


def fit(capsys, *words):
    main(["fit", *map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_held_out_experiment_is_predicted_and_not_fitted(write_problem, capsys):
    toml = one_state(initial='"y0"', extra="y0 = { guess = 1, each = true }")
    toml += 'group = "ID"\n[experiments.b]\nfit = false'
    found = fit(capsys, write_problem(toml, "ID,t,y\na,0,2\na,1,1\na,2,0.5\nb,0,4\nb,1,4\n"))
    assert found["parameters"] == pytest.approx({"k": np.log(2), "y0[a]": 2})
    # The best start for (4, 4) is 4.8, which leaves 0.8 and −1.6.
    assert found["validation"] == pytest.approx({"b": 1.6**0.5})


@pytest.mark.parametrize(
    ("name", "truth"),
    [
        ("motor", {"K": 20, "J": 0.5, "b": 2, "w0[loaded]": 15}),
        ("doses", {"ka": 1.2, "CL": 4, "F": 0.7}),
    ],
)
def test_the_worked_examples_recover_their_truth(capsys, name, truth):
    file = ROOT / "examples" / f"{name}.toml"
    assert file.read_text() in (ROOT / "docs" / "experiments.md").read_text()
    found = fit(capsys, file)
    assert found["status"] == "ok"
    for key, value in truth.items():
        assert abs(found["parameters"][key] - value) < 3 * found["stderr"][key] < 0.3 * value


SIMULATED = """
[parameters]
k = { guess = 1, truth = 0.5 }
y0 = { guess = 1, truth = 2, each = true }
[states]
y = { initial = "y0", rate = "-k*y" }
[events]
dose = { at = [1], set = { y = "y + dose" } }
[experiments.a]
[experiments.b]
y0 = { truth = 4 }
[experiments.c]
fit = false
[simulate]
times = { from = 0, to = 4, count = 200 }
noise = 0.05
[observe]
y = { model = "y", transform = "log" }
"""


def test_simulated_noise_follows_the_noise_model(write_problem):
    problem = simulated(load_problem(str(write_problem(SIMULATED, ""))), 1)
    t = np.linspace(0, 4, 200)
    exact = np.concatenate([y0 * np.exp(-t / 2) + (t > 1) * np.exp(-(t - 1) / 2) for y0 in (2, 4)])
    assert np.log(problem.readings[:, 0] / exact).std() == pytest.approx(0.05, rel=0.1)


@pytest.mark.parametrize(
    ("words", "table", "column"),
    [
        (["ensemble", "--members", "3"], "intervals", "quantity"),
        (["calibration", "--datasets", "2"], "bias", "quantity"),
        (["robustness", "--vary", "readings=20", "--vary", "y0=3"], "fits", None),
    ],
)
def test_studies_take_several_experiments(write_problem, tmp_path, words, table, column):
    kind, *flags = words
    assert (
        main(
            ["study", kind, str(write_problem(SIMULATED, "")), *flags, "--out", str(tmp_path / "s")]
        )
        == 0
    )
    tables = Study.load(tmp_path / "s").tables
    assert tables["summary"]["status"].tolist() == ["ok"]
    if column:
        assert {"k", "y0[a]", "y0[b]"} <= set(tables[table][column])
    else:
        assert tables[table]["y0[b] error"].item() < 0.05


def test_run_scores_several_experiments_and_their_validation(write_problem, tmp_path):
    rows = odearena.run(write_problem(SIMULATED, ""), "scipy-lsoda-fd", out=tmp_path / "run")
    assert rows["status"].tolist() == ["ok"] * 3
    assert rows["validation_rmse"].iloc[-1] == pytest.approx(0.05, rel=0.2)


SWING = """
[parameters]
w2 = { guess = 130, min = 0 }
c = { guess = 0.1, min = 0 }
[states]
x = { initial = 1, rate = "v" }
v = { initial = -0.03, rate = "-w2*x - c*v" }
[data]
file = "data.csv"
time = "t"
[observe]
x = "x"
"""


@pytest.mark.slow
def test_a_stalled_fit_says_so_and_a_widening_horizon_cures_it(write_problem, capsys):
    t = np.linspace(0, 10, 301)
    file = write_problem(
        SWING, pd.DataFrame({"t": t, "x": np.exp(-0.03 * t) * np.cos(8 * t)}).to_csv(index=False)
    )
    # It crawls on, and how far it gets in hundreds of steps depends on rounding.
    plain, widened = fit(capsys, file, "--no-widen", "--steps", "20"), fit(capsys, file)
    assert plain["status"] == "inaccurate"
    assert "as large as the signal" in plain["reason"]
    assert (widened["status"], widened["widened"]) == ("ok", True)
    assert widened["parameters"] == pytest.approx({"w2": 64.0009, "c": 0.06}, rel=1e-5)


@pytest.mark.parametrize("scale", ["linear", "log"])
@pytest.mark.parametrize("stiffness", ["a/b", "a*b^2"])
def test_what_the_data_cannot_separate_stays_near_its_guess(
    write_problem, capsys, stiffness, scale
):
    t = np.linspace(0, 10, 101)
    toml = f"""
        parameters.a = {{ guess = 9.4, scale = "{scale}" }}
        parameters.b = {{ guess = 1.0, scale = "{scale}" }}
        states.x = {{ initial = 1, rate = "v" }}
        states.v = {{ initial = 0, rate = "-{stiffness}*x" }}
        observe.x = "x"
        data = {{ file = "data.csv", time = "t" }}
    """
    readings = pd.DataFrame({"t": t, "x": np.cos(3 * t).round(2)})
    found = fit(capsys, write_problem(toml, readings.to_csv(index=False)))
    assert (found["status"], found["unidentifiable"]) == ("ok", [["a", "b"]])
    assert eval(stiffness.replace("^", "**"), {}, found["parameters"]) == pytest.approx(9, rel=1e-3)
    assert found["parameters"] == pytest.approx({"a": 9.4, "b": 1}, rel=0.05)


def test_it_stays_near_the_best_of_several_starts_too(capsys):
    found = fit(capsys, "pinn-pendulum", "--starts", 3, "--spread", 1.05)
    assert found["parameters"] == pytest.approx({"g": 10, "L": 1.1, "c": 0.05}, rel=0.15)


def test_several_starts_survive_one_that_blows_up(write_problem, capsys):
    toml = one_state("(k^2 - 9/k^2)*y^2", initial=1, k="{ guess = 2.5, min = 0.5, max = 3 }")
    file = write_problem(
        toml, "t,y\n0,1\n1,0.1111111111\n2,0.0588235294\n"
    )  # 1 / (1 + 8t), at k = 1
    assert fit(capsys, file)["status"] == "failed"
    found = fit(capsys, file, "--starts", 6)
    assert (found["status"], found["start_losses"][0]) == ("ok", None)
    assert found["parameters"]["k"] == pytest.approx(1)


def observing(entry):
    return one_state(observe=f'{{ model = "y", {entry} }}')


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (
            one_state(extra='[events]\ne = { when = "y < 1", set = { y = 2 } }'),
            "state-triggered events",
        ),
        (one_state(extra='[events]\ne = { at = ["k"], set = { y = 2 } }'), "fitted delays"),
        (one_state("-delay(y, k)"), "delays, fitted or not"),
        (one_state(k='{ guess = 1, random = "normal" }'), "mixed effects"),
        (one_state(extra="[events]\ne = { at = [1], set = { yy = 2 } }"), "did you mean 'y'?"),
        (one_state(extra="[events]\ne = { at = [1, 1], set = { y = 2 } }"), "twice at time 1"),
        (one_state(extra="[events]\ne = { at = [-1], set = { y = 2 } }"), "as t0 = -1 would"),
        (one_state() + "[experiments.a]\nwindw = [0, 1]", "did you mean 'window'?"),
        (one_state() + "[experiments.a]\nwindow = [7, 8]", "[experiments] a.window: no row lies"),
        (one_state() + "[experiments.a]\nk = 2", "give it each = true"),
        (one_state() + "[experiments.a]\nfit = false", "nothing is fitted"),
        (one_state() + "[experiments.a]\ninitial.z = 1", "'z' is no state"),
        (one_state() + 'group = "t"\n[experiments.a]', "has no experiment 'a'"),
        (one_state(extra='[columns]\nz = "yy"'), "has no column 'yy'; did you mean 'y'?"),
        (one_state(extra='[columns]\nz = "log(y - 1)"'), "line 4, it comes to nan"),
        (one_state(initial='{ column = "y" }', top="t0 = -1"), "no value at the start time"),
        (observing('sigma = "reading - 1"'), "line 4, sigma is -0.264241"),
        (observing("period = 0"), "should be a constant above 0"),
        (observing('transform = "log"') + '[columns]\ny = "y - 2"', "line 2, the reading is 0"),
    ],
    ids=lambda value: "" if "\n" in value else value[:40],
)
def test_a_mistake_is_named_with_its_file_and_place(make_problem, toml, message):
    with pytest.raises(InputError, match=rf"model\.toml: .*{re.escape(message)}"):
        make_problem(toml, DECAY_DATA)


@pytest.mark.parametrize("guess", [40, 50, 80, 100])
def test_a_real_pendulum_is_fitted_from_a_poor_guess(tmp_path, capsys, guess):
    expected = case("measured", "encoder-pendulum")[1]["optimum"]
    toml = (
        (MEASURED / "encoder-pendulum.toml").read_text().replace("guess = 62", f"guess = {guess}")
    )
    (file := tmp_path / "poor.toml").write_text(toml)
    found = fit(capsys, file, "--data", MEASURED / "encoder-pendulum.csv")
    assert (found["status"], found["widened"]) == ("ok", True)
    assert found["parameters"] == pytest.approx(expected, rel=1e-4)
