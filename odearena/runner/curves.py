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
    """The details of each of the problem's fits, by key."""
    return {
        each.identity["key"]: each.worst.details
        for each in sorted(measurements, key=lambda each: each.order)
        if each.identity["problem"] == problem.name
        and "fit" in each.worst.details
        and each.worst.status in MEASURED
    }


def curves(problem: Problem, fits: dict[str, Any]) -> dict[str, Any]:
    """The content of the problem's file in curves/."""
    solver = ReferenceSolver(problem)
    return {
        "problem": problem.name,
        "time": problem.time_label,
        "columns": problem.model.columns,
        "experiments": [_draw(solver, experiment, fits) for experiment in problem.experiments],
    }


def _draw(solver: ReferenceSolver, experiment: Experiment, fits: dict[str, Any]) -> dict[str, Any]:
    dense = resampled(experiment, CURVE_POINTS)

    def outputs(p: Array) -> list[list[float]] | None:
        try:
            return rounded(solver.curve(dense, p).T)
        except NoReferenceError:  # a wrong fit can end where there is no solution
            return None

    return {
        "reading_times": experiment.times[experiment.rows].tolist(),
        "readings": np.where(experiment.weights > 0, experiment.readings, np.nan).T.tolist(),
        "times": dense.times[dense.rows].tolist(),
        "guess": outputs(solver.problem.guess),
        "fits": {
            key: each.get("curve") or outputs(np.array([*each["fit"]["parameters"].values()]))
            for key, each in fits.items()
        },
    }
