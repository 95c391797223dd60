"""The ensemble study: bootstrap intervals for the parameters and the trajectory."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from odearena.errors import NoReferenceError
from odearena.measure.single_fit import failure
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.study.estimate import Ensemble, bootstrap, grid, outputs_on_grid
from odearena.study.request import Findings, Request

LEVEL = 0.95
_SUMMARY = ("backend", "status", "recovery_error", "trajectory_rmse", "energy_drift", "reason")


def ensemble_study(request: Request, members: int) -> Findings:
    problem = request.problem
    rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
    true_outputs = _true_outputs(problem)
    with request.interruption:
        for done, cell in enumerate(request.cells):
            request.progress(done, len(request.cells), f"{cell.backend.name}: {members} members")
            try:
                fitter = request.fitter(cell, problem)
                ensemble = bootstrap(fitter, problem, members, np.random.default_rng(request.seed))
                answer = fitter.judge(ensemble.centre)
            except Exception as error:  # whatever a library raises
                rows["summary"].append(vars(failure(cell, error)))
                continue
            finished = sum(not isinstance(member, str) for member in ensemble.members)
            details = list(_rows(problem, ensemble, true_outputs))
            rows["summary"].append(vars(answer) | {"members": finished})
            for name, row in details:
                rows[name].append({"backend": cell.backend.name} | row)
    if not rows:
        request.interruption.pass_on()

    tables = {name: pd.DataFrame(found) for name, found in rows.items()}
    columns = [
        *_SUMMARY[:2],
        "members",
        *["validation_rmse"] * bool(problem.held_out),
        *_SUMMARY[2:],
    ]
    tables["summary"] = tables["summary"].reindex(columns=columns)
    tables["readings"] = _readings(problem)
    shown = {"summary": "The ensembles", "intervals": f"{LEVEL:.0%} intervals"}
    return Findings(tables, shown, ["An unidentifiable quantity gets no interval."])


def _rows(
    problem: Problem, ensemble: Ensemble, truth: Array
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with the name of its table."""
    scored, outputs = ensemble.estimate.scored, ensemble.estimate.outputs

    def interval(centre: Any, half: Any, truth: Any) -> dict[str, Any]:
        return {"estimate": centre, "lower": centre - half, "upper": centre + half, "truth": truth}

    halves, truths = scored.half_width(LEVEL), problem.scored(problem.truth)
    for k, name in enumerate(problem.scores):
        row = interval(scored.centre[k], halves[k], truths[k])
        yield "intervals", {"quantity": name, **row, "sd": scored.sd[k]}
    points = [(each, time) for each in grid(problem) for time in each.times]
    halves = outputs.half_width(LEVEL)
    for at in np.ndindex(outputs.centre.shape):
        row = interval(outputs.centre[at], halves[at], truth[at])
        experiment, time = points[at[0]]
        yield "trajectory", {"column": _label(problem, experiment, at[1]), "time": time, **row}
    for number, member in enumerate(ensemble.members, start=1):
        if isinstance(member, str):
            yield "members", {"member": number, "reason": member}
            continue
        values = dict(zip(problem.scores, problem.scored(member.parameters), strict=True))
        for name, value in (problem.named(member.parameters) | values).items():
            yield (
                "members",
                {"member": number, "quantity": name, "value": value, "loss": member.loss},
            )


def _label(problem: Problem, experiment: Experiment, column: int) -> str:
    name = problem.model.columns[column]
    return f"{name}[{experiment.name}]" if len(problem.experiments) > 1 else name


def _true_outputs(problem: Problem) -> Array:
    if np.isfinite(problem.truth).all():
        with suppress(NoReferenceError):
            return outputs_on_grid(problem, problem.truth)
    return np.full(np.concatenate([each.readings for each in grid(problem)]).shape, np.nan)


def _readings(problem: Problem) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "column": _label(problem, e, k),
            "time": e.times[e.rows[row]],
            "reading": e.readings[row, k],
        }
        for e in problem.experiments
        for row, k in np.argwhere(e.weights)
    )
