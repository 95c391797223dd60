"""A PEtab problem's log-likelihood by libRoadRunner, with no code of odearena's.

It knows as much of version 1 of the format as the published collection uses.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import libsbml
import pandas as pd
import petab.v1 as petab
import roadrunner
from petab.v1.math import sympify_petab

_SETTLED = 1e9  # a time by which each model of the collection has reached its steady state
_Function = Callable[[float], float]
# For each transformation of an observable, these are its function and the slope of that.
_SCALES: dict[str, tuple[_Function, _Function]] = {
    "lin": (lambda x: x, lambda x: 1.0),
    "log": (math.log, lambda x: 1 / x),
    "log10": (math.log10, lambda x: 1 / x / math.log(10)),
}


def log_likelihood(file: Path) -> float:
    """Returns it at the nominal values, without any priors."""
    problem = petab.Problem.from_yaml(file)
    nominal = problem.parameter_df["nominalValue"].to_dict()
    formulas = {
        name: (sympify_petab(row["observableFormula"]), sympify_petab(row["noiseFormula"]))
        for name, row in problem.observable_df.iterrows()
    }
    table = problem.measurement_df
    before = table.get("preequilibrationConditionId", pd.Series("", table.index)).fillna("")
    total = 0.0
    for (settling, condition), rows in table.groupby([before, "simulationConditionId"]):
        solver = _solver_for(problem, condition)
        if settling:
            _start_at_steady_state(solver, problem, settling, condition)
        now = 0.0
        for _, row in rows.sort_values("time").iterrows():
            time = min(row["time"], _SETTLED)
            if time > now:
                solver.simulate(now, time, 2)
                now = time
            total += _term(problem, row, formulas[row["observableId"]], solver, nominal)
    return total


def _solver_for(problem: Any, condition: str) -> Any:
    """The tables' values replace the model's own, and any initial assignment to them."""
    document = problem.model.sbml_document.clone()
    model = document.getModel()
    values = problem.parameter_df["nominalValue"].to_dict()
    changes = problem.condition_df.loc[condition].drop("conditionName", errors="ignore").dropna()
    values |= {name: values.get(given, given) for name, given in changes.items()}
    for name, value in values.items():
        model.removeInitialAssignment(name)
        if parameter := model.getParameter(name):
            parameter.setValue(float(value))
        elif model.getElementBySId(name) is not None:
            assignment = model.createInitialAssignment()
            assignment.setSymbol(name)
            assignment.setMath(libsbml.parseL3Formula(str(value)))
    solver = roadrunner.RoadRunner(libsbml.writeSBMLToString(document))
    solver.integrator.relative_tolerance = 1e-12
    solver.integrator.absolute_tolerance = 1e-16
    solver.integrator.maximum_num_steps = 10**7
    return solver


def _start_at_steady_state(solver: Any, problem: Any, settling: str, condition: str) -> None:
    """A species keeps its steady value, unless the condition sets it."""
    before = _solver_for(problem, settling)
    before.simulate(0, _SETTLED, 2)
    changed = problem.condition_df.loc[condition].dropna().index
    for species in solver.model.getFloatingSpeciesIds():
        if species not in changed and species not in solver.getAssignmentRuleIds():
            solver[species] = before[species]


def _term(problem: Any, row: Any, formulas: Any, solver: Any, nominal: dict[str, float]) -> float:
    name = row["observableId"]
    known = nominal | {"time": row["time"]}
    for kind in ("observable", "noise"):
        given = petab.split_parameter_replacement_list(row.get(f"{kind}Parameters"))
        for number, value in enumerate(given, 1):
            known[f"{kind}Parameter{number}_{name}"] = nominal.get(value, value)

    def value_of(symbol: str) -> float:
        if symbol in known:
            return float(known[symbol])
        species = problem.model.sbml_model.getSpecies(symbol)
        is_concentration = species is not None and not species.getHasOnlySubstanceUnits()
        return float(solver[f"[{symbol}]" if is_concentration else symbol])

    def evaluated(formula: Any) -> float:
        return float(formula.xreplace({s: value_of(s.name) for s in formula.free_symbols}))

    observable, noise = formulas
    known[name] = evaluated(observable)
    sigma = evaluated(noise)
    about = problem.observable_df.loc[name].dropna()
    scale, slope = _SCALES[about.get("observableTransformation", "lin")]
    if about.get("noiseDistribution", "normal") != "normal":
        raise NotImplementedError(f"{name} has noise that is not normal")
    reading = row["measurement"]
    residual = (scale(known[name]) - scale(reading)) / sigma
    density = slope(reading) / (sigma * math.sqrt(math.tau))
    return float(math.log(density) - residual**2 / 2)
