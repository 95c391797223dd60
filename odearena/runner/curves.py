"""The data and the trajectories to draw: a network's own, and otherwise the reference's."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, resampled
from odearena.model.problem import Problem
from odearena.reference.solver import ReferenceSolver
from odearena.store.measurement import CURVE_POINTS, MEASURED, Measurement, rounded


def fitted(problem: Problem, measurements: Iterable[Measurement]) -> dict[str, Any]:
    """Returns the details of each of the problem's measured fits, by key and in the run's order."""
    fits = {}
    for measurement in sorted(measurements, key=lambda measurement: measurement.order):
        if measurement.identity["problem"] != problem.name:
            continue
        outcome = measurement.worst
        if "fit" in outcome.details and outcome.status in MEASURED:
            fits[measurement.identity["key"]] = outcome.details
    return fits


def curves(problem: Problem, fits: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of the problem's file in curves/."""
    solver = ReferenceSolver(problem)
    return {
        "problem": problem.name,
        "time": problem.time_label,
        "columns": problem.model.columns,
        "experiments": [_draw(solver, experiment, fits) for experiment in problem.experiments],
    }


def _draw(solver: ReferenceSolver, experiment: Experiment, fits: dict[str, Any]) -> dict[str, Any]:
    """Returns one experiment's readings, and its outputs at the guess and at each fit."""
    dense = resampled(experiment, CURVE_POINTS)

    def outputs(p: Array) -> list[list[float]] | None:
        try:
            return rounded(solver.curve(dense, p).T)
        except NoReferenceError:  # a wrong fit can end where there is no solution
            return None

    def curve_of(details: dict[str, Any]) -> list[list[float]] | None:
        return details.get("curve") or outputs(np.array([*details["fit"]["parameters"].values()]))

    return {
        "reading_times": experiment.times[experiment.rows].tolist(),
        "readings": np.where(experiment.weights > 0, experiment.readings, np.nan).T.tolist(),
        "times": dense.times[dense.rows].tolist(),
        "guess": outputs(solver.problem.guess),
        "fits": {key: curve_of(details) for key, details in fits.items()},
    }
