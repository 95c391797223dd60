"""PEtab problems that are written here, against their closed forms."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from petab_files import DECAY, petab, readings, sbml
from scipy import stats
from support import ROOT, command, objective, rows_of

import odearena
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.nearby import off_nominal

E = math.exp
OBSERVE = "observableId | observableFormula | noiseFormula\ny | {} | 1"
CHANGES = "conditionId | targetId | targetValue\n"
PERIODS = "experimentId | time | conditionId\n"
# A ⇌ B at the rates k and 1.5, so the total is conserved and A settles to 1.5 / (k + 1.5) of it.
EXCHANGE = sbml(
    {"A": 2.0, "B": 0.0},
    {"k": 9.0, "back": 1.5},
    [("A", "B", "cell * k * A"), ("B", "A", "cell * back * B")],
)


def assert_outputs(path, closed_form):
    """The outputs at k = 0.5, and through the readings of 1 their derivative by k."""
    found = solve_at_guess(odearena.load(path))
    assert found.outputs.value == pytest.approx(closed_form(0.5), rel=1e-8, abs=1e-12)
    half_chi2 = [np.sum((np.array(closed_form(0.5 + h)) - 1) ** 2) / 2 for h in (1e-5, -1e-5)]
    assert found.gradient.value[0] == pytest.approx(-np.diff(half_chi2)[0] / 2e-5, 1e-6, 1e-9)


def at_times(folder, model, times, formula="A", **tables):
    measurement = readings(2, *(("e" * ("experiment" in tables), t) for t in times))
    return petab(
        folder, model, 2, measurement=measurement, observable=OBSERVE.format(formula), **tables
    )


@pytest.mark.parametrize("version", [1, 2])
def test_check_gives_the_likelihood(tmp_path, version):
    found = json.loads(command("check", petab(tmp_path, version=version), "--json").stdout)
    t, y = np.array([1, 2]), np.array([1.2, 0.7])
    model = 2 * np.exp(-t / 2)
    assert found["llh"] == pytest.approx(stats.norm.logpdf(y, model).sum(), 1e-10)
    assert found["chi2"] == pytest.approx(np.sum((model - y) ** 2), 1e-8)
    assert found["loss"] == pytest.approx(-found["llh"])
    assert found["gradient"] == {"k": pytest.approx(-np.sum((model - y) * t * model), 1e-8)}


def estimated(**nominal):
    rows = (f"{name} | -1e4 | 1e4 | {value} | true" for name, value in nominal.items())
    return "\n".join(["parameterId | lowerBound | upperBound | nominalValue | estimate", *rows])


@pytest.mark.parametrize("later", [">=", ">"])
def test_pieces_that_need_no_otherwise_keep_the_derivative_of_their_switch(tmp_path, later):
    rate = f"k * piecewise(1, time < tau, 2, time {later} tau)"
    model = sbml({"A": 0.0}, {"k": 1, "tau": 1}, rates={"A": rate})
    problem = odearena.load(at_times(tmp_path, model, [4], parameter=estimated(k=0.5, tau=1.5)))
    right = (0.5 * 6.5 - 1) * np.array([6.5, -0.5])  # A(4) = k (8 - tau), and the reading is 1
    assert solve_at_guess(problem).gradient.value == pytest.approx(right, 1e-8)
    if later == ">=":
        found = objective(problem, "casadi-cvodes").loss_and_gradient(problem.guess)[1]
        assert found == pytest.approx(right, 1e-5)


def test_a_steady_state_waits_for_a_switch_at_an_estimated_time(tmp_path):
    rate = "piecewise(1, time < tau, 2) - k * A"
    model = sbml({"A": 0.0}, {"k": 1, "tau": 1}, rates={"A": rate})
    path = at_times(tmp_path, model, ["inf"], parameter=estimated(k=0.5, tau=5000))
    assert_outputs(path, lambda k: [2 / k])


@pytest.mark.parametrize(("cell", "supply"), [("high", 8), ("4", 8), ("", 2)])
def test_a_condition_may_name_a_constant_of_the_model(tmp_path, cell, supply):
    values = {"k": 1, "d": 1, "high": 4, "supply": 0}
    model = sbml({"A": 0.0}, values, rates={"A": "supply - k * A"}, initial={"supply": "2 * d"})
    condition = f"conditionId | d\nbefore | 3\nc | {cell}\nother | high"
    measurement = readings(1, ("before | c", 1), ("before | other", 1))
    assert_outputs(
        petab(tmp_path, model, condition=condition, measurement=measurement),
        lambda k: [(each + (6 - each) * E(-k)) / k for each in (supply, 8)],
    )


def test_what_is_loosely_written_and_plain_is_read(tmp_path):
    model = DECAY.replace(' reversible="false"', "").replace(' constant="false"', "")
    parameter = estimated(k=0.5) + "\ncell | 1 | 1 | 1 | true"
    path = at_times(tmp_path, model, [1], ".5 * A + 2.", parameter=parameter)
    assert_outputs(path, lambda k: [E(-k) + 2])
    assert "bounds of cell are equal" in odearena.load(path).notes[0]


AMOUNT = {"InitialAmount": 6.0}
MODELS = {
    "an amount is given in a compartment of 3": (
        sbml({"A": AMOUNT}, {"k": 1}, [("A", "", "k * A")], compartment=3),
        lambda k, t: 2 * E(-k * t / 3),
    ),
    "the species is an amount": (
        sbml(
            {"A": {"InitialConcentration": 2.0, "HasOnlySubstanceUnits": True}},
            {"k": 1},
            [("A", "", "k * A")],
            compartment=3,
        ),
        lambda k, t: 6 * E(-k * t),
    ),
    "a stoichiometry of 2, from a boundary species": (
        sbml(
            {"A": 0.0, "S": {"InitialConcentration": 3.0, "BoundaryCondition": True}},
            {"k": 1},
            [("S", "AA", "k * S")],
        ),
        lambda k, t: 6 * k * t,
    ),
    "a local parameter hides the global one, in level 2": (
        sbml({"A": 2.0}, {"k": 1, "c": 9}, [("A", "", "c * k * A", {"c": 3})], level=(2, 4)),
        lambda k, t: 2 * E(-3 * k * t),
    ),
    "functions, rules and initial assignments in any order": (
        sbml(
            {"A": 0.0},
            {"k": 1, "v": 0, "w": 0, "c": 0},
            [("A", "", "v")],
            functions={"f": "lambda(A, x, g(x) * A)", "g": "lambda(x, x)"},
            rules={"v": "f(w, A)", "w": "k * c"},
            initial={"A": "c + w", "c": "4 * k"},
        ),
        lambda k, t: (4 * k + 4 * k**2) * E(-4 * k**2 * t),
    ),
    "a growing compartment dilutes": (
        sbml({"A": 2.0}, {"k": 1}, [("A", "", "cell * k * A")], rates={"cell": "cell"}),
        lambda k, t: 2 * E(-(k + 1) * t),
    ),
    "so does one that a rule gives": (
        sbml({"A": 2.0}, {"k": 1}, rules={"cell": "1 + k * time"}),
        lambda k, t: 2 / (1 + k * t),
    ),
    "a brief window in time": (
        sbml({"A": 0.0}, {"k": 1}, rates={"A": "piecewise(1e4 * k, 0.3 < time <= 0.3001, 0)"}),
        lambda k, t: k,
    ),
    "a window that is not linear in time": (
        sbml({"A": 0.0}, {"k": 1}, rates={"A": "piecewise(k, time^2 < 0.25, 0)"}),
        lambda k, t: k / 2,
    ),
    "a switch at a fitted time": (
        sbml({"A": 0.0}, {"k": 1}, rates={"A": "piecewise(0, time < k, 3)"}),
        lambda k, t: 3 * (t - k),
    ),
    "no state": (sbml({}, {"k": 1, "A": 0}, rules={"A": "k * time"}), lambda k, t: k * t),
}


@pytest.mark.parametrize("name", MODELS)
def test_sbml(tmp_path, name):
    model, closed_form = MODELS[name]
    assert_outputs(at_times(tmp_path, model, [1, 2]), lambda k: [closed_form(k, t) for t in (1, 2)])


FUNCTIONS = {
    "sec(k) + csc(k) + cot(k)": lambda k: 1 / math.cos(k) + 1 / math.sin(k) + 1 / math.tan(k),
    "arcsinh(k) * arccosh(1 + k) * arctanh(k)": lambda k: (
        math.asinh(k) * math.acosh(1 + k) * math.atanh(k)
    ),
    "arcsec(1 + k) + arccoth(1 + k) + sech(k)": lambda k: (
        math.acos(1 / (1 + k)) + math.atanh(1 / (1 + k)) + 1 / math.cosh(k)
    ),
    "ln(k) + log10(k) - sqrt(k) + abs(-k)^1.5": lambda k: (
        math.log(k) + math.log10(k) - k**0.5 + k**1.5
    ),
    "min(k, 2) + max(k^2, 0.1) + exp(1)": lambda k: k + k**2 + math.e,
    "piecewise(k, k > 1 || !(k < 2), 3 * k, k != 7 && k >= 0, 0)": lambda k: 3 * k,
}


@pytest.mark.parametrize("text", FUNCTIONS)
def test_functions_mean_the_same_in_the_model_and_in_a_table(tmp_path, text):
    model = sbml({}, {"k": 1, "A": 0}, rules={"A": text})
    for formula in ("A", text):
        assert_outputs(at_times(tmp_path, model, [1], formula), lambda k: [FUNCTIONS[text](k)])


def with_events(*events):
    return sbml({"A": 2.0}, {"k": 1, "c": 1}, [("A", "", "cell * c * k * A")], events=events)


EVENTS = {  # read at 0, 1 and 2
    "a reading at an event comes after it": (
        [("time >= 1", {"A": "A + 3"}), ("time == 2", {"A": "2 * A"})],
        lambda k: [2, 2 * E(-k) + 3, 4 * E(-2 * k) + 6 * E(-k)],
    ),
    "but before one that waits for a later time": (
        [("time > 1", {"A": "A + 3"})],
        lambda k: [2, 2 * E(-k), 2 * E(-2 * k) + 3 * E(-k)],
    ),
    "one at the start fires only if its trigger was false": (
        [("time >= 0", {"A": "5"}), ("time >= 0", {"A": "7"}, {"InitialValue": True})],
        lambda k: [5, 5 * E(-k), 5 * E(-2 * k)],
    ),
    "one fires again, and sets a parameter": (
        [("(time >= 0.5 && time < 0.6) || time >= 1.5", {"c": "2 * c"})],
        lambda k: [2, 2 * E(-1.5 * k), 2 * E(-4.5 * k)],
    ),
    "priorities, and the values from the trigger's time": (
        [
            ("time >= 2", {"A": "3 * A"}, {"Priority": "1", "UseValuesFromTriggerTime": False}),
            ("time >= 2", {"A": "A + 1"}, {"Priority": "2"}),
            ("time >= 2", {"A": "100"}, {"Priority": "3"}),
        ],
        lambda k: [2, 2 * E(-k), 3 * (2 * E(-2 * k) + 1)],
    ),
    "a larger compartment keeps the amount": (
        [("time >= 0.5", {"cell": "4"})],
        lambda k: [2, E(-k) / 2, E(-2 * k) / 2],
    ),
}


@pytest.mark.parametrize("name", EVENTS)
def test_timed_events(tmp_path, name):
    events, closed_form = EVENTS[name]
    assert_outputs(at_times(tmp_path, with_events(*events), [0, 1, 2]), closed_form)


def test_conditions_of_version_1_set_numbers_and_parameters(tmp_path):
    model = sbml({"A": 2.0}, {"k": 1, "rate": 3}, [("A", "", "rate * A")])
    path = petab(
        tmp_path,
        model,
        condition="conditionId | A | rate\na | 5 | k\nb | k | 0.25\nc | NaN | \nd | 4 | 1",
        measurement=readings(1, ("| a", 1), ("| b", 2), ("| c", 1), ("| d", 0)),
    )
    assert_outputs(path, lambda k: [5 * E(-k), k * E(-0.5), 2 * E(-3), 4])


def test_periods_of_version_2_use_the_values_before_them(tmp_path):
    path = at_times(
        tmp_path,
        with_events(),
        [1, 2, 3],
        "alias",
        condition=CHANGES + "one | c | 2\ntwo | c | A\ntwo | alias | A + c + time\nbig | cell | 4",
        experiment=PERIODS + "e | 1 | one\ne | 2 | two\ne | 2 | big",
        mapping="petabEntityId | modelEntityId\nalias | A",
    )
    assert_outputs(path, lambda k: [2, (a := 2 * E(-2 * k)) + 4, (a + 4) * E(-a * k)])


def settling(folder):
    return petab(
        folder,
        EXCHANGE,
        condition="conditionId | back | B\nrest | | 2\nkept | 3 | \nemptied | | 0",
        measurement=readings(
            1,
            *(("rest | kept", t) for t in (0, 0.4, "inf")),
            ("rest | emptied", 0.5),
            ("| kept", "inf"),
        ),
    )


def settled_outputs(k):
    start, end = 6 / (k + 1.5), 12 / (k + 3)
    emptied = start * (1.5 + k * E(-0.5 * (k + 1.5))) / (k + 1.5)
    return [start, end + (start - end) * E(-0.4 * (k + 3)), end, emptied, end / 2]


def test_steady_states_before_and_after_keep_the_conserved_total(tmp_path):
    assert_outputs(settling(tmp_path), settled_outputs)


def test_a_steady_state_comes_after_the_last_switch(tmp_path):
    rate = "piecewise(1, time < 50, 2) + exp(-time) - k * A"
    model = sbml({"A": 0.0}, {"k": 1}, rates={"A": rate})
    path = at_times(tmp_path, model, [0, 1, "inf"], experiment=PERIODS + "e | -inf | \ne | 0 | ")

    def at_one(k):
        return 1 / k + E(-k) / k + (E(-1) - E(-k)) / (k - 1)

    assert_outputs(path, lambda k: [2 / k, at_one(k), 2 / k])


@pytest.mark.parametrize("slow", [1e-7, 1e4])
def test_settling_takes_as_long_as_the_model_needs(tmp_path, slow):
    model = sbml(
        {"A": 0.0, "B": 0.0}, {"k": 1}, rates={"A": f"{slow} * (B - A)", "B": "1e3 * (k - B)"}
    )
    path = at_times(tmp_path, model, [0], experiment=PERIODS + "e | -inf | ")
    assert_outputs(path, lambda k: [k])


def noisy(folder):
    return petab(
        folder,
        parameter="""
            parameterId | parameterScale | lowerBound | upperBound | nominalValue | estimate | objectivePriorType | objectivePriorParameters
            k | log10 | 1e-3 | 1e3 | 0.5 | 1 | parameterScaleNormal | -0.2;0.3
            s | lin | 0.01 | 9 | 0.3 | 1 | logLaplace | 0;2
            gain | log | 0.1 | 9 | 1.5 | 1
            fixed | lin | | | 0.1 | 0
        """,  # noqa: E501
        observable="""
            observableId | observableFormula | noiseFormula | observableTransformation | noiseDistribution
            y | observableParameter1_y * A | noiseParameter1_y
            z | A | noiseParameter1_z | log10
            w | A ** 2 | s * w + fixed | log | laplace
        """,  # noqa: E501
        measurement="""
            observableId | simulationConditionId | time | measurement | observableParameters | noiseParameters
            y | c | 1 | 1.9 | gain | s
            y | c | 1 | 1.7 | gain | 0.2
            y | c | 1 | 1.1 | 1 | 0.4
            y | c | 1 | 1.3 | 1 | 0.5
            z | c | 2 | 0.9 | | s
            z | c | 2 | 0.6 | | 0.1
            w | c | 2 | 0.4
        """,  # noqa: E501
    )


def noisy_llh(k, s, gain):
    a, b = 2 * E(-k), 2 * E(-2 * k)
    linear = stats.norm.logpdf([1.9, 1.7, 1.1, 1.3], [gain * a, gain * a, a, a], [s, 0.2, 0.4, 0.5])
    logs = stats.lognorm.logpdf([0.9, 0.6], np.log(10) * np.array([s, 0.1]), scale=b)
    return (
        linear.sum() + logs.sum() + stats.loglaplace.logpdf(0.4, 1 / (s * b**2 + 0.1), scale=b**2)
    )


def noisy_loss(p):
    priors = stats.norm.logpdf(np.log10(p[0]), -0.2, 0.3) + stats.loglaplace.logpdf(p[1], 1 / 2)
    return -noisy_llh(*p) - priors


def differences(function, p):
    return [(function(p + h) - function(p - h)) / 2e-6 for h in 1e-6 * np.eye(len(p))]


def test_overrides_transformations_noise_laws_and_priors(tmp_path):
    problem = odearena.load(noisy(tmp_path))
    found, p = solve_at_guess(problem), problem.guess
    assert found.llh == pytest.approx(noisy_llh(*p), 1e-10)
    assert found.loss.value == pytest.approx(noisy_loss(p), 1e-10)
    assert found.gradient.value == pytest.approx(differences(noisy_loss, p), 1e-7)
    assert [each.log for each in problem.parameters] == [True, False, True]


STIFF = ["casadi-cvodes", "casadi-cvodes-adjoint", "diffsol-bdf", "scipy-lsoda-fd"]
OTHERS = ["diffrax-kvaerno5", "diffrax-tsit5", "cyrk-lsoda", "numba-dopri5", "torchdiffeq-backprop"]


@pytest.mark.parametrize(
    "backend", [*STIFF, *(pytest.param(b, marks=pytest.mark.slow) for b in OTHERS)]
)
def test_backends_give_the_objective(tmp_path, backend):
    problem = odearena.load(noisy(tmp_path))
    loss, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    assert loss == pytest.approx(noisy_loss(problem.guess), abs=1e-5)
    assert gradient == pytest.approx(differences(noisy_loss, problem.guess), 1e-4)

    def half_chi2(p):
        return np.sum((np.array(settled_outputs(*p)) - 1) ** 2) / 2

    problem = odearena.load(settling(tmp_path))
    _, gradient = objective(problem, backend, 1e-9).loss_and_gradient(problem.guess)
    assert gradient == pytest.approx(differences(half_chi2, problem.guess), 1e-4)


def test_backpropagation_survives_the_settling_of_a_model_that_is_not_stiff():
    """Its fast state rests at 0 meanwhile, so each step beyond the need amplifies the adjoint."""
    problem = odearena.load(ROOT / "examples" / "receptor" / "receptor.yaml")
    _, gradient = objective(problem, "diffrax-tsit5").loss_and_gradient(problem.guess)
    _, right = objective(problem, "casadi-cvodes", 1e-10).loss_and_gradient(problem.guess)
    assert gradient == pytest.approx(right, 1e-3)


@pytest.mark.parametrize("backend", ["casadi-cvodes", "scipy-lsoda-fd"])
def test_an_exported_program_has_the_same_objective(tmp_path, backend):
    words = ("export", noisy(tmp_path), "-b", backend, "--tol", "1e-9", "--out", tmp_path / "f.py")
    assert command(*words).returncode == 0
    found = json.loads(subprocess.check_output([sys.executable, tmp_path / "f.py", "--check"]))
    p = np.array([0.5, 0.3, 1.5])
    assert found["loss"] == pytest.approx(noisy_loss(p), 1e-6)
    assert [*found["gradient"].values()] == pytest.approx(differences(noisy_loss, p), 1e-4)


def test_a_benchmark_keeps_to_points_at_which_the_model_solves(tmp_path):
    """It blows up at t = 1 / k, which is 1% after the reading."""
    model = sbml({"A": 1.0}, {"k": 1}, rates={"A": "k * A^2"})
    problem = odearena.load(at_times(tmp_path, model, [1.98]))
    (k,) = off_nominal(problem).guess
    assert k != 0.5
    assert 0.45 < k < 1 / 1.98
    assert off_nominal(problem).guess == [k]


@pytest.mark.slow
def test_a_folder_is_summed_up_whatever_is_wrong_with_one_problem(tmp_path):
    noisy(tmp_path / "all" / "a")
    petab(tmp_path / "all" / "b", name="problem")
    petab(tmp_path / "all" / "c", with_events(("A < 1", {"A": "2"})), name="triggered")
    petab(tmp_path / "all" / "d", sbml({"A": 9.0}, {"k": 1}, rates={"A": "k * A^2"}), name="wild")
    (tmp_path / "all" / "notes.yaml").write_text("llh: 1")
    words = ("-b", "casadi-cvodes", "-b", "scipy-lsoda-fd", "--measure", "gradient", "--out", "out")
    done = command("run", "all", *words, cwd=tmp_path)
    rows = rows_of(tmp_path / "out")
    assert set(rows.query("status == 'ok'")["problem"]) == {"small", "b"}
    assert set(rows.query("status == 'ok'")["points"]) == {3}
    assert set(rows.query("status != 'ok'")["problem"]) == {"wild"}
    opening = (tmp_path / "out" / "report.md").read_text().split("**")[0]
    assert opening.count("2 of 3") == done.stdout.count("2 of 3") == 2
    assert "triggered could not be read" in opening
    assert "event e0: state-triggered" in opening
    assert "(figures/profile.png)" in opening
    assert (tmp_path / "out" / "figures" / "profile.png").exists()


ENTITY = '<!DOCTYPE sbml [<!ENTITY x SYSTEM "parameters.tsv">]>\n<sbml'
ALGEBRAIC = sbml({"A": 1.0}, {"k": 1}, rates={"A": "k"}).replace(' variable="A"', "")
ALGEBRAIC = ALGEBRAIC.replace("rateRule", "algebraicRule")
FAULTS = [
    (
        {"observable": OBSERVE.format("A + kk")},
        r"observables.tsv: line 2, column observableFormula: unknown identifier 'kk'; .* 'k'",
    ),
    (
        {"observable": OBSERVE.format("A + * 2")},
        r"observables.tsv: line 2, column observableFormula: 'A \+ \* 2' is no valid formula",
    ),
    ({"observable": OBSERVE.format("open('made', 'w')")}, "line 2, .* is no valid formula"),
    ({"observable": OBSERVE.format("spline(A)")}, "line 2, .* is no valid formula: .*spline"),
    (
        {"observable": OBSERVE.format("observableParameter1_y")},
        "measurements.tsv: line 2, column observableParameters: has 0 value",
    ),
    ({"observable": "observableId,observableFormula,noiseFormula"}, "line 1: .* separated by tabs"),
    (
        {"observable": OBSERVE.format("A")[:-1] + "0"},
        "column noiseFormula: the sigma should be above 0",
    ),
    ({"condition": "conditionId | AA\nc | 1"}, "conditions.tsv: column AA: unknown identifier"),
    ({"condition": "conditionId | k\nc | 1"}, "column k: k is given by the parameter table"),
    ({"condition": "conditionId\nc\nc"}, "line 3, column conditionId: 'c' is already on line 2"),
    (
        {"measurement": readings(1, ("| x", 1))},
        "line 2, column simulationConditionId: there is no condition 'x'",
    ),
    ({"measurement": readings(1, ("| c", "1,5"))}, "line 2, column time: should be a number"),
    ({"measurement": readings(1, ("| c", -1))}, "line 2, column time: -1 is before"),
    ({"measurement": readings(1, ("| c", 1), observable="z")}, "there is no observable 'z'"),
    (
        {"model": DECAY.replace("<ci> k </ci>", "<ci> q </ci>")},
        r"model.xml: line \d+, reaction r0: unknown identifier 'q'",
    ),
    ({"model": DECAY.replace("</apply>", "")}, r"model.xml: line \d+: is not valid SBML"),
    ({"model": DECAY.replace("<times/>", "<tims/>")}, r"model.xml: line \d+: is not valid SBML"),
    (
        {"model": DECAY.replace("<sbml", ENTITY).replace("> k <", "> &x; <")},
        "model.xml: line 2: .* external entities are not followed",
    ),
    (
        {"model": DECAY.replace("boundaryCondition", "boundaryCondtion")},
        r"model.xml: line \d+: is not valid SBML: Attribute 'boundaryCondtion'",
    ),
    (
        {"model": DECAY.replace("listOfReactants", "listOfReactant")},
        r"model.xml: line \d+: is not valid SBML: Element 'listOfReactant'",
    ),
    (
        {"parameter": "parameterId | lowerBound | upperBound | estimate\nK | 1 | 2 | 1"},
        "line 2, column parameterId: neither the model nor a table uses 'K'; did you mean 'k'",
    ),
    (
        {"condition": 'conditionId | conditionName\nb | wild\nc | "\nd | "'},
        'conditions.tsv: line 3: a cell opens with " and runs past a tab',
    ),
    (
        {"condition": "conditionId | s\nc |", "observable": OBSERVE.format("s * A")},
        "conditions.tsv: column s: it has no value",
    ),
    ({"model": ALGEBRAIC}, r"line \d+, rule: algebraic rules are not supported"),
    ({"model": with_events(("A < 1", {"A": "2"}))}, r"line \d+, event e0: state-triggered"),
    ({"model": with_events(("time > k", {"A": "2"}))}, "event e0: events at an estimated time"),
    ({"model": with_events(("time > 1", {"A": "2"}, {"Delay": "1"}))}, "event e0: .* delay"),
    ({"model": sbml({"A": 1.0}, {"k": 1}, rates={"A": "delay(A, k)"})}, "rule for A: SBML's delay"),
    ({"model": sbml({"A": 1.0}, {"k": 1}, rates={"A": "floor(A)"})}, "rule for A: floor"),
    (
        {"model": sbml({"A": 1.0}, {"k": 1, "c": 1}, rules={"A": "c", "c": "A"})},
        "circular: A → c → A",
    ),
    (
        {
            "model": sbml(
                {"A": 1.0}, {"k": 1}, rates={"A": "f(A)"}, functions={"f": "lambda(x, f(x))"}
            )
        },
        "calls itself",
    ),
    ({"model": sbml({"A": {}}, {"k": 1}, rates={"A": "k"})}, "species A: it has no value"),
    (
        {
            "model": sbml({"A": 1.0}, {"k": 1}, rates={"A": "k"}),
            "measurement": readings(1, ("c | c", 1)),
        },
        "no steady state: A keeps changing",
    ),
]


@pytest.mark.parametrize(("parts", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named_with_its_place(tmp_path, monkeypatch, parts, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(odearena.InputError, match=message):
        odearena.load(petab(tmp_path, **parts))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("measurements.tsv", "gone.tsv", "measurement_files: there is no file"),
        ("measurements.tsv", "https://example.org/m.tsv", "is an address"),
        ("language: sbml", "language: pysb", "only SBML models"),
        ("format_version: 2.0.0", "format_version: 3", "should be 1 or 2"),
        ("format_version", "extensions: {sciml: {required: true}}\nformat_version", "sciml"),
        ("model_files:", "model_files: [", "line"),
        ("model_files:", "measurement_files: []\nmodel_files:", "measurement_files is given twice"),
    ],
)
def test_a_fault_of_the_yaml_file_is_one_message(tmp_path, old, new, message):
    path = petab(tmp_path, version=2)
    path.write_text(path.read_text().replace(old, new))
    done = command("check", path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert str(path) in done.stderr
    assert message in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_a_spreadsheet_saves_them_are_the_same_problem(tmp_path, encoding):
    clean = odearena.load(path := noisy(tmp_path)).digest()
    for file in tmp_path.glob("*.tsv"):
        head, *rows = file.read_text().splitlines()
        rows = ["\t".join(f'"{cell} "' for cell in row.split("\t")) for row in rows]
        lines = [f"conditionName\t{head}\t", *(f"µ\t{row}" for row in rows), "\t\t", ""]
        file.write_bytes("\r\n".join(lines).encode(encoding))
    (tmp_path / "model.xml").write_bytes(DECAY.encode(encoding))
    assert odearena.load(path).digest() == clean
