"""The data and the trajectories to draw. All are the reference's, so only the parameters differ."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from odearena.errors import NoReferenceError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, resampled
from odearena.model.problem import Problem
from odearena.reference.solver import ReferenceSolver
from odearena.results.measurement import Measurement

_POINTS = 600


def curves(problem: Problem, measurements: Iterable[Measurement]) -> dict[str, Any]:
    """The content of the problem's file in curves/."""
    fitted = {
        each.identity["key"]: np.array(list(each.worst.details["fit"]["parameters"].values()))
        for each in measurements
        if each.identity["problem"] == problem.name and "fit" in each.worst.details
    }
    solver = ReferenceSolver(problem, problem.guess)
    return {
        "problem": problem.name,
        "time": problem.time_label,
        "columns": problem.model.columns,
        "experiments": [_draw(solver, experiment, fitted) for experiment in problem.experiments],
    }


def _draw(
    solver: ReferenceSolver, experiment: Experiment, fitted: dict[str, Array]
) -> dict[str, Any]:
    dense = resampled(experiment, _POINTS)

    def outputs(p: Array) -> list[list[float]] | None:
        try:
            return [
                [float(f"{value:.6g}") for value in column] for column in solver.curve(dense, p).T
            ]
        except NoReferenceError:  # a wrong fit can end where there is no solution
            return None

    return {
        "reading_times": experiment.times[experiment.rows].tolist(),
        "readings": np.where(experiment.weights > 0, experiment.readings, np.nan).T.tolist(),
        "times": dense.times.tolist(),
        "guess": outputs(solver.problem.guess),
        "fits": {key: outputs(p) for key, p in fitted.items()},
    }
