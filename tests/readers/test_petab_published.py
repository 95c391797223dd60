"""PEtab's conformance suite and published problems, which the repository cannot hold."""

import json
import os
from pathlib import Path

import libsbml
import numpy as np
import petab.v1 as petab
import pytest
import sympy
import yaml
from petab.v1.math import sympify_petab
from scipy import stats
from scipy.integrate import solve_ivp
from support import ROOT, command

FOLDER = Path(os.environ.get("ODEARENA_PETAB", ROOT.parent / "shared" / "cases" / "petab"))
SUITE = sorted(FOLDER.glob("suite/v*/*/_????.yaml"))
STATE_TRIGGERED = ("v2/0016", "v2/0023")
QUICK = ("Boehm_JProteomeRes2014", "Crauste_CellSystems2017")
OTHERS = (
    *("Bachmann_MSB2011", "Elowitz_Nature2000", "Fiedler_BMCSystBiol2016", "Fujita_SciSignal2010"),
    *("Lucarelli_CellSystems2018", "Weber_BMC2015", "Zheng_PNAS2012"),
)
pytestmark = pytest.mark.skipif(not SUITE, reason="set ODEARENA_PETAB to a folder with the cases")


def label(path):
    return "/".join(path.parent.parts[-2:])


def published(name):
    return FOLDER / "collection" / name / f"{name}.yaml"


@pytest.mark.parametrize("path", SUITE, ids=label)
def test_the_conformance_suite(path):
    done = command("check", path, "--json")
    if label(path) in STATE_TRIGGERED:
        assert done.returncode == 2
        assert "event _E0: state-triggered" in done.stderr
        return
    found = json.loads(done.stdout)
    right = yaml.safe_load(path.with_name(f"{path.stem}_solution.yaml").read_text())
    for name in ("llh", "chi2"):
        assert found[name] == pytest.approx(right[name], abs=right[f"tol_{name}"])
    posterior = right.get("unnorm_log_posterior") or right["llh"]
    assert -found["loss"] == pytest.approx(posterior, abs=right["tol_llh"])


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
def test_the_published_likelihoods(name):
    right = json.loads((FOLDER / "collection" / "expected.json").read_text())[name]["llh"]
    found = json.loads(command("check", published(name), "--json").stdout)
    assert found["llh"] == pytest.approx(right, abs=2e-3)


def independent_llh(path):
    """By SymPy, and SciPy's Radau and densities, for a model in one compartment."""
    given = petab.Problem.from_yaml(path)
    expand = libsbml.ConversionProperties()
    expand.addOption("expandFunctionDefinitions", True)
    assert given.sbml_document.convert(expand) == libsbml.LIBSBML_OPERATION_SUCCESS
    model, t = given.sbml_model, sympy.Symbol("time", real=True)

    def math(element):
        return sympify_petab(libsbml.formulaToL3String(element.getMath()))

    def symbol(name):
        return sympy.Symbol(name, real=True)

    ((cell, size),) = [(symbol(c.getId()), c.getSize()) for c in model.getListOfCompartments()]
    rules = {symbol(r.getVariable()): math(r) for r in model.getListOfRules() if not r.isRate()}
    rates = {symbol(r.getVariable()): math(r) for r in model.getListOfRules() if r.isRate()}
    for reaction in model.getListOfReactions():
        for sign, side in ((-1, reaction.getListOfReactants()), (1, reaction.getListOfProducts())):
            for each in side:
                change = sign * each.getStoichiometry() * math(reaction.getKineticLaw()) / cell
                rates[symbol(each.getSpecies())] = rates.get(symbol(each.getSpecies()), 0) + change
    values = {symbol(p.getId()): p.getValue() for p in model.getListOfParameters()} | {cell: size}
    values |= {symbol(s.getId()): s.getInitialConcentration() for s in model.getListOfSpecies()}
    values |= {symbol(a.getSymbol()): math(a) for a in model.getListOfInitialAssignments()}
    values |= {symbol(name): x for name, x in given.parameter_df["nominalValue"].items()} | rules

    def resolved(x, known):
        while (y := sympy.sympify(sympy.sympify(x).xreplace(known))) != x:
            x = y
        return x

    llh = 0.0
    for condition, rows in given.measurement_df.groupby("simulationConditionId"):
        changes = given.condition_df.loc[condition].drop("conditionName", errors="ignore").dropna()
        own = values | {symbol(name): sympify_petab(x) for name, x in changes.items()}
        fixed = {name: x for name, x in own.items() if name not in rates}
        rate = sympy.lambdify([t, [*rates]], [resolved(x, fixed) for x in rates.values()], "math")
        start = [float(resolved(name, own | {t: 0})) for name in rates]
        times = rows["time"].replace(np.inf, 1e6)
        options = {"rtol": 1e-11, "atol": 1e-13, "dense_output": True}
        states = solve_ivp(rate, (0, times.max()), start, "Radau", **options).sol
        for index, row in rows.iterrows():
            seen = given.observable_df.loc[row["observableId"]]
            at = fixed | dict(zip(rates, states(times[index]), strict=True)) | {t: times[index]}
            at[symbol(f"noiseParameter1_{seen.name}")] = sympify_petab(row["noiseParameters"])
            value, sigma = (
                float(resolved(sympify_petab(seen[column]), at))
                for column in ("observableFormula", "noiseFormula")
            )
            is_log = seen.get("observableTransformation") == "log"
            law = stats.lognorm(sigma, scale=value) if is_log else stats.norm(value, sigma)
            llh += law.logpdf(row["measurement"])
    return llh


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Armistead_CellDeathDis2024", "Blasi_CellSystems2016", "Oliveira_NatCommun2021"]
)
def test_those_without_a_published_likelihood_agree_with_an_independent_solve(name):
    found = json.loads(command("check", published(name), "--json").stdout)
    assert found["llh"] == pytest.approx(independent_llh(published(name)), rel=1e-8)


def test_a_state_triggered_event_is_refused_by_name():
    (path,) = (FOLDER / "collection").glob("Liu*/*.yaml")
    assert "event _E0: state-triggered" in command("check", path).stderr


@pytest.mark.slow
def test_starts_near_the_nominal_values_reach_the_published_optimum():
    found = json.loads(command("fit", published(QUICK[0]), "--starts", 10, "--json").stdout)
    assert found["status"] == "ok"
    assert min(filter(None, found["start_losses"][1:])) <= 138.23  # the first is the optimum itself
