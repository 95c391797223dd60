"""A fit's simulations and its covariance, against closed forms and SciPy."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from petab_files import petab, readings, sbml
from scipy.optimize import curve_fit
from support import DECAY_DATA, TEN_DECAYS, TEN_DECAYS_DATA, command, one_state

import odearena

pytestmark = pytest.mark.usefixtures("fits_here")

PUMP = '[inputs]\nq = { column = "pump", hold = "step" }'
PUMP_DATA = "t,y,pump\n0,2,0\n1,1,1\n2,1,0\n3,1,3\n"
DOSE = '[events]\ndose = { column = "AMT", set = { y = "y + dose" } }'


def fitted(problem, **values):
    """The result of a fit that has ended at these values, and elsewhere at the guess."""
    parameters = problem.named(problem.guess) | values
    return odearena.FitResult("ok", "", "none", "none", None, parameters, problem=problem)


def close(expected):
    return pytest.approx(np.asarray(expected, float), rel=1e-8, abs=1e-11)


def decay(times, start=2.0, steps=None, doses=None):
    """Solves y' = q − y/2 from t = 0. At each time, q rises by its step and y by its dose."""
    times = np.asarray(times, float)
    y = start * np.exp(-times / 2)
    for time, step in (steps or {}).items():
        y += 2 * step * (1 - np.exp(-np.maximum(times - time, 0) / 2))
    for time, dose in (doses or {}).items():
        y += dose * (times > time) * np.exp(-(times - time) / 2)
    return y


@pytest.fixture
def result_of(make_problem):
    return lambda toml, data, **values: fitted(make_problem(toml, data), k=0.5, **values)


@pytest.fixture
def pump(result_of):
    return result_of(one_state("q - k*y") + PUMP, PUMP_DATA)


def test_a_fit_is_simulated_at_its_own_times_and_at_any_others(write_problem):
    toml = one_state(initial='"y0"', extra="y0 = { guess = 1 }")
    result = odearena.fit(write_problem(toml, DECAY_DATA), "scipy-fd", tol=1e-10)
    table = result.simulate()
    assert list(table) == ["t", "y"]
    assert table["y"].to_numpy() == pytest.approx(decay([0, 1, 2]), rel=1e-6)
    k, start = result.parameters.values()
    for times in ([7, 0.5, 7, 3], 0, [0, 0], 1.5, range(3, 6), pd.Series([40.0, 1], [5, 3])):
        table = result.simulate(times)
        assert table["t"].tolist() == np.atleast_1d(times).tolist()
        assert table["y"].to_numpy() == close(start * np.exp(-k * table["t"]))


def test_states_are_added_unless_they_are_there_already(result_of):
    assert list(result_of(one_state(), DECAY_DATA).simulate(states=True)) == ["t", "y"]
    table = result_of(one_state(observe='"3*y"'), DECAY_DATA).simulate([1], states=True)
    assert table[["y", "y (state)"]].to_numpy()[0] == close(decay([1]) * [3, 1])


def test_a_step_input_is_held_past_the_record_only_if_it_has_settled(pump, result_of, capsys):
    times = [1, 1.5, 2, 3, 6]
    expected = close(decay(times, steps={1: 1, 2: -1, 3: 3}))
    assert pump.simulate([3])["y"].to_numpy() == close(decay([3], steps={1: 1, 2: -1}))
    assert capsys.readouterr().err == ""
    with pytest.raises(odearena.InputError, match=r"still changing .*\{'q': \(\[3.0\], 3.0\)\}"):
        pump.simulate(times)
    assert pump.simulate(times, {"q": ([3.0], 3.0)})["y"].to_numpy() == expected
    toml = one_state("q - k*y") + PUMP
    for settled in (
        result_of(toml, PUMP_DATA + "4,1,3\n"),
        result_of(toml, PUMP_DATA + "4,1,\n"),
        result_of(toml.replace('p" }', 'p", extend = true }'), PUMP_DATA),
    ):
        assert settled.simulate(times)["y"].to_numpy() == expected
        assert "'q' keeps its last recorded value" in capsys.readouterr().err


def test_new_inputs_mean_the_same_in_every_form(pump, tmp_path):
    times = [0, 2.5, 5]
    frame = pd.DataFrame({"t": times, "pump": [1, 4, 4]})
    frame.to_csv(tmp_path / "new.csv", index=False)
    expected = close(decay(times, steps={0: 1, 2.5: 3}))
    for table in (
        frame,
        frame.set_index("t"),
        frame.assign(y=np.nan),
        frame.rename(columns={"pump": "q"}),
        frame.to_dict("list"),
        tmp_path / "new.csv",
    ):
        assert pump.simulate(inputs=table)["y"].to_numpy() == expected
    for given in ([1, 4, np.nan], ([2.5, 0], [4, 1]), frame["pump"], frame.set_index("t")["pump"]):
        assert pump.simulate(times, {"q": given})["y"].to_numpy() == expected
        assert pump.simulate(times, given)["y"].to_numpy() == expected
    assert pump.simulate([9, 4], frame)["y"].to_numpy() == close(decay([9, 4], 2, {0: 1, 2.5: 3}))
    assert pump.simulate([4], 3)["y"].to_numpy() == close(decay([4], steps={0: 3}))


def test_an_input_that_begins_later_continues_the_record(pump, capsys):
    expected = close(decay([2.5, 6], steps={1: 1, 2: -1, 2.5: 7}))
    assert pump.simulate([2.5, 6], {"q": [7, 7]})["y"].to_numpy() == expected
    assert pump.simulate(inputs={"t": [2.5, 6], "pump": 7})["y"].to_numpy() == expected
    assert "as recorded until its new values begin, at 2.5" in capsys.readouterr().err


def test_an_output_has_an_inputs_new_value_at_its_step(result_of):
    result = result_of(one_state(observe='"q"') + PUMP, PUMP_DATA)
    assert result.simulate([0.999, 1, 3])["y"].tolist() == [0, 1, 3]


def test_an_interpolated_input_is_not_extrapolated(result_of):
    toml = one_state("k*q", initial=0) + PUMP.replace("step", "linear")
    result = result_of(toml, "t,y,pump\n0,0,0\n2,1,2\n")
    assert result.simulate([1])["y"].to_numpy() == close([1 / 4])
    assert result.simulate([4], {"q": ([2, 4], [6, 0])})["y"].to_numpy() == close([1 + 3])
    for inputs in (None, {"q": ([0, 2], [0, 1])}, {"q": ([3, 4], [0, 1])}):
        with pytest.raises(odearena.InputError, match="'q' is interpolated, and ends at 2"):
            result.simulate([4], inputs)
    extended = result_of(toml.replace('r" }', 'r", extend = true }'), "t,y,pump\n0,0,0\n2,1,2\n")
    assert extended.simulate([4])["y"].to_numpy() == close([1 + 2])


def test_a_file_of_inputs_is_read_as_the_data_are(result_of, tmp_path):
    toml = one_state("q - k*y") + f'time_unit = "ms"\n{PUMP}\n[columns]\npump = "raw / 10"'
    result = result_of(toml, "t,y,raw\n0,2,0\n1000,1,10\n")
    (tmp_path / "new.csv").write_text("t;raw\n0;2,5\n4000;0\n")
    table = result.simulate(inputs=tmp_path / "new.csv")
    assert table["time (s)"].tolist() == [0, 4]
    assert table["y"].to_numpy() == close(decay([0, 4], steps={0: 0.25}))


def test_switches_and_listed_events_after_the_record_happen(result_of):
    events = '[events]\ndose = { at = [1, 8], value = 3, set = { y = "y + dose" } }'
    result = result_of(one_state("where(5 < t < 5.001, 1000, 0) - k*y") + events, DECAY_DATA)
    times = [1, 6, 8, 9]
    steps = {5: 1000, 5.001: -1000}
    assert result.simulate(times)["y"].to_numpy() == close(decay(times, 2, steps, {1: 3, 8: 3}))
    for inputs in ({"dose": ([0, 7], 5)}, {"t": [0, 7], "dose": [5, 5]}):
        table = result.simulate(times, inputs)
        assert table["y"].to_numpy() == close(decay(times, 2, steps, {0: 5, 7: 5}))
    assert result.simulate([4], {"dose": ([], [])})["y"].to_numpy() == close(decay([4]))


def test_doses_go_on_past_the_record_and_can_be_replaced(result_of, capsys):
    data = "t,AMT,ADDL,II,RATE,y\n0,4,3,2,.,.\n0,.,.,.,.,6\n1,2,.,.,4,.\n1.75,.,.,.,.,3\n"
    result = result_of(one_state() + DOSE, data)
    infusion = {1: 4, 1.5: -4}
    own = result.simulate()
    assert own["t"].tolist() == [0, 1.75]  # and the first reading follows the dose
    assert own["y"].to_numpy() == close(decay([0, 1.75], 6, infusion))
    doses = dict.fromkeys([0, 2, 4, 6], 4)
    assert result.simulate([6, 9])["y"].to_numpy() == close(decay([6, 9], 2, infusion, doses))
    new = {"t": [0, 3], "AMT": [1, 6], "ADDL": [1, 0], "II": [5, 0], "RATE": [0, 3]}
    expected = decay([4, 9], 2, {3: 3, 5: -3}, {0: 1, 5: 1})
    assert result.simulate([4, 9], new)["y"].to_numpy() == close(expected)
    assert capsys.readouterr().err == ""
    for later in (([2], [1]), {"t": [2], "AMT": [1]}):
        with pytest.raises(odearena.InputError, match="from 2 on, but the record has it at 0"):
            result.simulate([9], later)
    for alone in (([0, 2], [0, 1]), {"t": [0, 2], "AMT": [0, 1]}):
        assert result.simulate([9], alone)["y"].to_numpy() == close(decay([9], doses={2: 1}))
    boluses_only = result_of(one_state() + DOSE, "t,AMT,y\n0,4,.\n1,.,3\n")
    with pytest.raises(odearena.InputError, match="'dose' is an infusion here"):
        boluses_only.simulate(inputs=new)


def test_each_experiment_has_its_own_start_and_parameters(make_problem):
    toml = TEN_DECAYS.replace("guess = 1.0", "guess = 0.5, each = true")
    problem = make_problem(toml + "[experiments.9]\nfit = false", TEN_DECAYS_DATA)
    result = fitted(problem, **{"k[3]": 2.0})
    table = result.simulate()
    assert table["experiment"].tolist() == [str(k) for k in range(9) for _ in range(3)]
    table = result.simulate([5], experiment=[9, "3", 1])
    assert table["experiment"].tolist() == ["9", "3", "1"]
    assert table["y"].to_numpy() == pytest.approx([10, 4, 2] * np.exp([-2.5, -10, -2.5]), rel=1e-5)
    table = result.simulate(inputs={"id": [1, 1, 2], "t": [0, 2, 0], "y": [7, np.nan, np.nan]})
    assert table["y"].to_numpy() == close([7, 7 / np.e, 3])
    with pytest.raises(odearena.InputError, match="no experiment '12' to start from"):
        result.simulate(inputs={"id": [12], "t": [0], "y": [1]})
    with pytest.raises(odearena.InputError, match="there is no experiment 'x'"):
        result.simulate(experiment="x")


def test_a_constant_from_a_column_moves_the_switch_that_uses_it(result_of):
    toml = one_state("where(t < on, 0, 1) - k*y", extra='on = { column = "ON" }')
    result = result_of(toml, "t,y,ON\n0,2,1\n2,1,1\n")
    for inputs in ({"on": 4}, {"t": [0], "ON": [4]}):
        assert result.simulate([6], inputs)["y"].to_numpy() == close(decay([6], steps={4: 1}))
    with pytest.raises(odearena.InputError, match="is constant in an experiment"):
        result.simulate([1, 2], {"on": [1, 2]})


def test_a_steady_start_is_found_again_for_new_inputs_and_parameters(make_problem):
    toml = one_state("q - k*y", top="steady_state = true") + PUMP
    problem = make_problem(toml, "t,y,pump\n0,2,1\n1,1,0\n2,1,0\n")
    result = fitted(problem, k=0.5)
    assert result.simulate([0, 5])["y"].to_numpy() == close([2, 2 * np.exp(-2)])
    table = result.simulate([0, 3], {"q": ([-1, 0], [3, 0])})
    assert table["y"].to_numpy() == close(decay([0, 3], 6))
    assert fitted(problem, k=1e-4).simulate(0)["y"].to_numpy() == close([1e4])


def test_a_petab_problem_keeps_its_conditions_and_later_events(tmp_path):
    reactions = [("", "A", "cell * q"), ("A", "", "cell * k * A")]
    model = sbml({"A": 2.0}, {"k": 9.0, "q": 0.0}, reactions)
    conditions = "conditionId | q\nlow | 1\nhigh | 3"
    rows = readings(1, ("low | high", 1), ("low | high", "inf"))
    problem = odearena.load(petab(tmp_path / "a", model, condition=conditions, measurement=rows))
    result = fitted(problem)
    assert result.simulate()["time"].tolist() == [1, np.inf]
    times = [np.inf, 0, 7]
    assert result.simulate(times)["y"].to_numpy() == close(decay(times, steps={0: 3}))
    with pytest.raises(odearena.InputError, match="conditions in place of inputs"):
        result.simulate(inputs={"q": 1})
    model = sbml({"A": 2.0}, {"k": 9.0, "q": 0.0}, reactions, events=[("time > 5", {"A": "A + 1"})])
    table = fitted(odearena.load(petab(tmp_path / "b", model))).simulate([4, 6], states=True)
    assert table["y"].to_numpy() == close(decay([4, 6], doses={5: 1}))


def test_a_modelica_model_takes_new_inputs_and_keeps_its_assertions(result_of, tmp_path):
    (tmp_path / "m.mo").write_text(
        "model M parameter Real k = 1; input Real q; Real x(start = 2, fixed = true);\n"
        'equation der(x) = q - k*x; assert(x < 50, "it overflows"); end M;'
    )
    toml = '[model]\nmodelica = "m.mo"\nname = "M"\n[parameters]\nk = { guess = 1 }\n'
    toml += f'[observe]\ny = "x"\n[data]\nfile = "data.csv"\ntime = "t"\n{PUMP}'
    result = result_of(toml, PUMP_DATA)
    table = result.simulate([5], {"q": 4}, states=True)
    assert table["x"].to_numpy() == close(decay([5], steps={0: 4}))
    with pytest.raises(odearena.InputError, match="it overflows"):
        result.simulate([5], {"q": 100})


def test_a_module_is_simulated_with_its_fitted_weights():
    definition = {
        "modules": {"net": torch.nn.Linear(1, 1, bias=False)},
        "states": {"y": {"initial": [2.0], "rate": lambda y, net: net(y)}},
        "data": {"time": "t"},
        "observe": {"a": "y[0]"},
    }
    problem = odearena.load(definition, {"t": [0, 1], "a": [2, 1]})
    table = fitted(problem, **{problem.parameters[0].name: -0.5}).simulate([3], states=True)
    assert table[["a", "y[0]"]].to_numpy()[0] == close(decay([3, 3]))


def test_simulated_data_have_their_own_times():
    problem = odearena.load("pinn-pendulum")
    (experiment,) = problem.experiments
    table = fitted(problem).simulate()
    assert table[problem.time_label].tolist() == experiment.times[experiment.rows].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [-1, 1]}, "-1 is before the start of the record, 0"),
        ({"times": []}, "there are none"),
        ({"times": [1, np.nan]}, "one is nan"),
        ({"times": [np.inf]}, "should be finite"),
        ({"times": pd.date_range("2020", periods=2)}, "should be a number or a flat list"),
        ({"times": pd.DataFrame({"t": [1]})}, "give a table or a dict as inputs"),
        ({"experiment": "a"}, "has only one"),
        ({"inputs": {"qq": 1}}, "did you mean 'q'"),
        ({"inputs": {"pump": 1}}, "use the name of its input, 'q'"),
        ({"inputs": {"k": 1}}, "is a part of the model"),
        ({"inputs": {"wave": 1}}, "is a formula"),
        ({"inputs": 1}, "there are several, so name them"),
        ({"inputs": {"q": [1, 2]}}, "has 2 values for 4 times"),
        ({"inputs": {"q": np.nan}}, "should be finite"),
        ({"inputs": {"q": np.sin}}, "a function cannot be used"),
        ({"inputs": {"q": pd.Series([1, 2], [0, 5])}}, "its index may hold times or"),
        ({"inputs": {"q": ([1, 0, 1], [1, 2, 3])}}, "two values at one time"),
        ({"inputs": {"kick": 1}}, "is an event"),
        ({"inputs": {"kick": ([-1], [1])}}, "happens at -1, before the start"),
        ({"inputs": {"t": [0], "pmp": [1]}}, "none of the inputs' columns"),
        ({"inputs": pd.DataFrame({"time": [0, 1], "pump": [1, 2]})}, "has no column 't'"),
        ({"inputs": "missing.csv"}, "missing.csv"),
        ({"reference_timeout": 0}, "should be a number above 0"),
    ],
)
def test_what_cannot_be_simulated_is_refused(result_of, arguments, message):
    more = '\nwave = "sin(t)"\n[events]\nkick = { at = [1], set = { y = "0" } }'
    result = result_of(one_state("q + wave - k*y") + PUMP + more, PUMP_DATA)
    with pytest.raises(odearena.InputError, match=message):
        result.simulate(**arguments)


def test_a_failed_fit_or_solve_says_why(result_of, capsys):
    result = result_of(one_state("k*y^2"), "t,y\n0,2\n0.1,2\n")
    with pytest.raises(odearena.InputError, match=r"cannot be simulated: .* t = (1|0.99)"):
        result.simulate([2])
    failed = replace(result, status="failed", reason="it diverged", parameters={})
    with pytest.raises(odearena.InputError, match="no fit to simulate: it diverged"):
        failed.simulate()
    assert failed.covariance.empty
    assert len(replace(result, status="inaccurate").simulate()) == 2
    assert "the fit is inaccurate" in capsys.readouterr().err
    unpickled = pickle.loads(pickle.dumps(result))
    with pytest.raises(odearena.InputError, match="load it again"):
        unpickled.simulate()
    assert len(replace(unpickled, problem=result.problem).simulate()) == 2


TIMES = np.linspace(0, 4, 12)
NOISY = pd.DataFrame({"t": TIMES, "y": decay(TIMES) + 0.03 * np.sin(7 * TIMES**2)})


def test_the_covariance_is_scipys_in_the_parameters_own_units(write_problem):
    extra = "y0 = { guess = 1 }\nidle = { guess = 1 }"
    k = '{ guess = 1, scale = "log" }'
    toml = one_state("-k*y + 0*idle", initial='"y0"', k=k, extra=extra)
    file = write_problem(toml, NOISY.to_csv(index=False))
    result = odearena.fit(file, "scipy-fd", tol=1e-10)
    _, expected = curve_fit(lambda t, k, y0: y0 * np.exp(-k * t), TIMES, NOISY["y"], [0.5, 2])
    covariance = result.covariance
    assert list(covariance) == list(covariance.index) == ["k", "y0", "idle"]
    assert covariance.to_numpy()[:2, :2] == pytest.approx(expected, rel=1e-4)
    assert np.diag(covariance) ** 0.5 == pytest.approx(result.table["stderr"], nan_ok=True)
    assert covariance["idle"].isna().all() and covariance.loc["idle"].isna().all()
    correlation = expected[0, 1] / np.sqrt(expected[0, 0] * expected[1, 1])
    assert result.correlation.loc["k", "y0"] == pytest.approx(correlation, rel=1e-4)
    printed = json.loads(command("fit", file, "-b", "scipy-fd", "--json").stdout)
    assert "stderr" in printed and not any("covariance" in key for key in printed)


def test_the_covariance_of_a_likelihood_is_the_inverse_of_fishers_information(write_problem):
    sigma = 's = { guess = 0.1, scale = "log" }'
    toml = one_state(observe='{ model = "y", sigma = "s" }', extra=sigma)
    result = odearena.fit(write_problem(toml, NOISY.to_csv(index=False)), "scipy-fd", tol=1e-10)
    k, s = result.parameters.values()
    slopes = -2 * TIMES * np.exp(-k * TIMES)
    expected = np.diag([s**2 / (slopes @ slopes), s**2 / (2 * len(TIMES))])
    assert result.covariance.to_numpy() == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_the_covariance_of_a_large_network_takes_no_memory(pump):
    result = replace(pump, parameters={f"w[{k}]": 0.0 for k in range(200_000)})
    assert result.covariance.shape == result.correlation.shape == (200_000, 200_000)
    assert np.isnan(result.covariance.loc["w[5]", "w[7]"])
