"""A fit's figure, with the model solved at its parameters. Importing seaborn for it is slow."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from odearena.errors import InputError, NoReferenceError
from odearena.inference.fitter import Answer
from odearena.model.arrays import Array
from odearena.model.experiment import resampled
from odearena.model.problem import Problem
from odearena.progress import reference_limit, tell
from odearena.reference.solver import ReferenceSolver
from odearena.reference.validation import validate
from odearena.report.figures.canvas import write_figure
from odearena.report.figures.single_fit import ExperimentCurves, FitCurves, fit_figure
from odearena.store.measurement import CURVE_POINTS


def fit_curves(problem: Problem, answer: Answer) -> FitCurves:
    p, noise = np.array([*answer.parameters.values()]), problem.model.noise
    experiments = list(_curves_of(problem, p, held_out=False))
    if problem.held_out and (validation := validate(problem, p)):
        with suppress(NoReferenceError):  # which the answer reports
            experiments += _curves_of(problem.held_out, validation.parameters, held_out=True)
    title = f"{problem.name}: {answer.backend}, {answer.status}"
    looks = tuple(each.period for each in noise), tuple(each.log for each in noise)
    return FitCurves(title, problem.time_label, problem.model.columns, *looks, experiments)


def _curves_of(problem: Problem, p: Array, *, held_out: bool) -> Iterator[ExperimentCurves]:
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
        yield ExperimentCurves(
            experiment.name, held_out, times, readings, residuals, dense.times, outputs
        )


def write_plot(problem: Problem, answer: Answer, file: Path, reference_timeout: float) -> None:
    """The curves are the reference's, so an unscored fit may have none."""
    try:
        with reference_limit(reference_timeout, problem.name):
            curves = fit_curves(problem, answer)
        write_figure(fit_figure(curves), file)
    except NoReferenceError as error:
        tell(f"{file}: cannot be drawn without the reference: {error}")
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}") from None
    else:
        tell(f"the fit and its residuals are drawn in {file}")
