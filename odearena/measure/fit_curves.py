"""Solves the model at a fit's parameters, for its figure."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from odearena.errors import NoReferenceError
from odearena.measure.single_fit import Answer
from odearena.model.arrays import Array
from odearena.model.experiment import resampled
from odearena.model.problem import Problem
from odearena.reference.solver import ReferenceSolver
from odearena.reference.validation import validate
from odearena.results.fit_curves import FitCurves, RunCurves
from odearena.results.measurement import CURVE_POINTS


def fit_curves(problem: Problem, answer: Answer) -> FitCurves:
    p, noise = np.array([*answer.parameters.values()]), problem.model.noise
    runs = list(_runs(problem, p, held_out=False))
    if problem.held_out and (validation := validate(problem, p)):
        with suppress(NoReferenceError):  # which the answer reports
            runs += _runs(problem.held_out, validation.parameters, held_out=True)
    title = f"{problem.name}: {answer.backend}, {answer.status}"
    looks = tuple(each.period for each in noise), tuple(each.log for each in noise)
    return FitCurves(title, problem.time_label, problem.model.columns, *looks, runs)


def _runs(problem: Problem, p: Array, *, held_out: bool) -> Iterator[RunCurves]:
    solver = ReferenceSolver(problem)
    for experiment in problem.experiments:
        times, dense = (
            experiment.times[experiment.rows],
            resampled(experiment, CURVE_POINTS, times_too=True),
        )
        outputs = solver.curve(dense, p)
        readings = np.where(experiment.weights > 0, experiment.readings, np.nan)
        misfits = problem.model.misfits(outputs[np.searchsorted(dense.times, times)], readings)
        residuals = -misfits * np.sqrt(experiment.weights)
        yield RunCurves(experiment.name, held_out, times, readings, residuals, dense.times, outputs)
