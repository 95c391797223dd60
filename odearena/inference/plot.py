"""A fit's figure: the model over the data, and the residuals. Importing seaborn for it is slow."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from odearena.base.errors import InputError, NoReferenceError
from odearena.base.terminal import tell
from odearena.inference.fitter import Answer
from odearena.model.arrays import Array
from odearena.model.experiment import resampled
from odearena.model.problem import Problem
from odearena.reference.misfit import fitted_sigmas
from odearena.reference.solver import ReferenceSolver
from odearena.reference.time_limit import reference_limit
from odearena.reference.validation import validate
from odearena.report.figures import canvas
from odearena.report.figures.canvas import write_figure
from odearena.store.measurement import CURVE_POINTS

_Array = NDArray[Any]
_MOST_NAMED = 12


class ExperimentCurves(NamedTuple):
    """The tables have a column for each observed one, and NaN in a gap."""

    name: str
    held_out: bool
    reading_times: _Array
    readings: _Array
    residuals: _Array  # reading less model, as the noise model has it
    times: _Array
    outputs: _Array


class FitCurves(NamedTuple):
    title: str
    time: str
    columns: tuple[str, ...]
    periods: tuple[float | None, ...]
    logs: tuple[bool, ...]
    experiments: list[ExperimentCurves]


def fit_figure(problem: Problem, answer: Answer) -> Figure:
    curves = _fit_curves(problem, answer)
    count = min(len(curves.columns), canvas.MOST_PANELS)
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    colors = sns.color_palette(
        "colorblind" if len(curves.experiments) <= 10 else "husl", len(curves.experiments)
    )
    with canvas.theme():
        figure = Figure((max(4.8 * across, 7.5), 4.4 * down + 1), layout="constrained")
        grid = figure.add_gridspec(2 * down, across, height_ratios=[2.4, 1] * down)
        for k in range(count):
            upper = figure.add_subplot(grid[2 * (k // across), k % across])
            lower = figure.add_subplot(grid[2 * (k // across) + 1, k % across], sharex=upper)
            for experiment, color in zip(curves.experiments, colors, strict=True):
                _draw(upper, lower, experiment, k, color, curves)
            lower.axhline(0, color=canvas.GREY, linewidth=1)
            upper.tick_params(labelbottom=False)
            upper.set_ylabel(canvas.literal(curves.columns[k], 28))
            lower.set(xlabel=canvas.literal(curves.time), ylabel="residual")
            if curves.logs[k]:
                known = np.concatenate(
                    [experiment.readings[:, k] for experiment in curves.experiments]
                )
                upper.set(yscale="log", ylim=(np.nanmin(known) / 2, np.nanmax(known) * 2))
        figure.suptitle(canvas.literal(curves.title, int(10 * figure.get_figwidth())))
        return canvas.with_legend(figure, _legend(curves, colors))


def _draw(
    upper: Axes, lower: Axes, experiment: ExperimentCurves, k: int, color: Any, curves: FitCurves
) -> None:
    alone = len(curves.experiments) == 1
    dots: dict[str, Any] = {"marker": "o", "linestyle": "", "color": "black" if alone else color}
    dots |= {"markersize": 4 if len(experiment.readings) < 300 else 1.5, "alpha": 0.6}
    dots |= {
        "fillstyle": "none" if experiment.held_out else "full",
        "rasterized": len(experiment.readings) > 5000,
    }
    outputs = experiment.outputs[:, k]
    if (period := curves.periods[k]) and np.isfinite(experiment.readings[:, k]).any():
        low = (
            np.nanmin(experiment.readings[:, k]) + np.nanmax(experiment.readings[:, k]) - period
        ) / 2
        outputs = (outputs - low) % period + low
        outputs[np.abs(np.diff(outputs, prepend=outputs[0])) > period / 2] = np.nan
    upper.plot(experiment.reading_times, experiment.readings[:, k], **dots)
    upper.plot(
        experiment.times,
        outputs,
        color=color,
        linestyle="--" if experiment.held_out else "-",
        linewidth=1.4,
    )
    lower.plot(experiment.reading_times, experiment.residuals[:, k], **dots)


def _legend(curves: FitCurves, colors: Any) -> list[Line2D]:
    alone = len(curves.experiments) == 1
    handles = [
        Line2D([], [], label="data", color="black", marker="o", markersize=4, linestyle=""),
        Line2D([], [], label="fit", color=colors[0] if alone else "black"),
    ]
    if any(experiment.held_out for experiment in curves.experiments):
        handles.append(Line2D([], [], label="held out", color="black", linestyle="--"))
    if 1 < len(curves.experiments) <= _MOST_NAMED:
        named = zip(curves.experiments, colors, strict=True)
        handles += [Line2D([], [], label=canvas.literal(r.name), color=c, lw=4) for r, c in named]
    return handles


def _fit_curves(problem: Problem, answer: Answer) -> FitCurves:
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
    ends = np.cumsum([len(each.rows) for each in problem.experiments])[:-1]
    for experiment, sigmas in zip(
        problem.experiments, np.split(fitted_sigmas(problem, p), ends), strict=True
    ):
        times, dense = (
            experiment.times[experiment.rows],
            resampled(experiment, CURVE_POINTS, times_too=True),
        )
        outputs, dense_times = solver.curve(dense, p), dense.times[dense.rows]
        readings = np.where(experiment.weights > 0, experiment.readings, np.nan)
        misfits = problem.model.misfits(outputs[np.searchsorted(dense_times, times)], readings)
        residuals = -misfits * np.sqrt(experiment.weights) / sigmas
        if len(problem.experiments) > 1 and problem.is_nominal:  # each has its own observables
            outputs = np.where(experiment.weights.any(axis=0), outputs, np.nan)
        yield ExperimentCurves(
            experiment.name, held_out, times, readings, residuals, dense_times, outputs
        )


def write_plot(problem: Problem, answer: Answer, file: Path, reference_timeout: float) -> None:
    """The curves are the reference's, so an unscored fit may have none."""
    try:
        with reference_limit(reference_timeout, problem.name):
            write_figure(fit_figure(problem, answer), file)
    except NoReferenceError as error:
        tell(f"{file}: cannot be drawn without the reference: {error}")
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}") from None
    else:
        tell(f"the fit and its residuals are drawn in {file}")
