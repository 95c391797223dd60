"""Which figures a run gets; and those of its fits: their paths, and their curves over the data."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from odearena.report.canvas import (
    DOTS,
    GREY,
    MOST_PANELS,
    Style,
    decades,
    literal,
    panels,
    save,
    styles_for,
    theme,
    with_legend,
)
from odearena.report.cost_figures import scaling_figure, time_against_error
from odearena.report.scaling import scalings
from odearena.report.series import annotated, on_setup
from odearena.results.folder import safe_name
from odearena.results.measurement import MEASURED
from odearena.results.store import Run


def draw_figures(run: Run) -> dict[str, dict[str, Path]]:
    """For each problem or family of problems, each figure's caption and file."""
    files: dict[str, dict[str, Path]] = {}
    taken: set[str] = set()
    with theme():
        for subject, name, caption, figure in _figures(run):
            stem = run.stem(subject) if subject in run.about["problems"] else safe_name(subject)
            names = (f"{stem}-{name}" + f"-{k}" * (k > 1) for k in count(1))
            taken.add(free := next(each for each in names if each not in taken))
            file = files.setdefault(subject, {})[caption] = run.folder / "figures" / f"{free}.png"
            save(figure, f"{subject}: {caption[0].lower()}{caption[1:]}", file)
    return files


def _figures(run: Run) -> Iterator[tuple[str, str, str, Figure]]:
    table = annotated(run)
    table["series"] = table["backend"]
    if table["dtype"].nunique() > 1:
        table["series"] = table["backend"].mask(
            table["dtype"] == "float32", table["backend"] + ", float32"
        )
    measured = table["status"].isin(MEASURED)
    styles = styles_for([*table["backend"], *table["series"]])
    target = run.about["options"].get("target_error")
    for name, rows in table[measured].groupby("problem", sort=False):
        problem, fits, solvers = str(name), rows["measure"] == "fit", rows["kind"] == "solver"
        # A network's gradient is of another loss, and its iterations are of another kind.
        gradients = rows[solvers & (rows["measure"] == "gradient")]
        for _, alike in gradients.groupby(["setup", "dtype", "batch"], sort=False):
            dtype, batch = alike[["dtype", "batch"]].iloc[0]
            setting = ", float32" * (dtype == "float32") + f", batch {batch}" * bool(batch > 1)
            figure = time_against_error(alike, styles, target)
            yield (
                problem,
                "gradient",
                f"Time against gradient error{setting}{on_setup(alike)}",
                figure,
            )
        if len(chosen := rows[solvers & fits]):
            yield (
                problem,
                "history",
                "Loss and parameters by iteration",
                _history(run, chosen, styles),
            )
        if len(chosen := rows[~solvers & fits]):
            caption = "Training loss and parameters by epoch"
            yield problem, "training", caption, _history(run, chosen, styles)
        if fits.any() and (curves := _trajectories(run, rows[fits], styles)):
            yield problem, "trajectories", "The data, before and after the fit", curves
    for scaling in scalings(table):
        if scaling.rows["status"].isin(MEASURED).any():
            caption = scaling.title[0].upper() + scaling.title[1:]
            yield scaling.subject, f"by-{scaling.axis}", caption, scaling_figure(scaling, styles)


def _history(run: Run, rows: pd.DataFrame, styles: dict[str, Style]) -> Figure:
    problem = run.about["problems"][rows["problem"].iloc[0]]
    parameters = problem["parameters"][: MOST_PANELS - 1]
    figure, plots = panels(1 + len(parameters))
    handles, losses = [], []
    by_epoch = rows["kind"].iloc[0] == "network"
    for name, key in _tightest(rows):
        history = np.array(run.measurements[key].worst.details["fit"]["history"], dtype=float)
        losses.append(history[:, 1])
        x = history[:, 0] if by_epoch else np.arange(len(history))
        look = _line(styles[name], len(history))
        for axes, values in zip(plots, history[:, 1:].T, strict=False):
            sns.lineplot(x=x, y=values, estimator=None, ax=axes, **look)
        handles.append(Line2D([], [], label=literal(name), **look))
    plots[0].set_ylabel("loss")
    if (positive := np.concatenate(losses)[np.concatenate(losses) > 0]).size:
        plots[0].set(yscale="log", ylim=decades(positive))
    truths = []
    for axes, parameter in zip(plots[1:], parameters, strict=True):
        axes.set_ylabel(literal(parameter["name"]))
        if parameter["truth"] is not None and parameter["name"] in problem["scored"]:
            truths.append(axes.axhline(parameter["truth"], color=GREY, lw=1, label="truth"))
    for axes in plots:
        axes.set_xlabel("epoch" if by_epoch else "iteration")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return with_legend(figure, handles + truths[:1])


def _trajectories(run: Run, rows: pd.DataFrame, styles: dict[str, Style]) -> Figure | None:
    curves = run.curves.get(rows["problem"].iloc[0])
    if curves is None:  # the run was stopped before they were solved
        return None
    columns = curves["columns"][:MOST_PANELS]
    figure, plots = panels(len(columns), size=(7.0, 3.8) if len(columns) == 1 else (4.6, 3.2))
    lines: dict[str, dict[str, Any]] = {}
    lines["guess"] = {"color": GREY, "linewidth": 1, "dashes": (2, 2)}
    lines |= {f"{name} fit": _line(styles[name]) for name, _ in _tightest(rows)}
    for experiment in curves["experiments"]:
        drawn = [experiment["guess"], *(experiment["fits"].get(key) for _, key in _tightest(rows))]
        for k, axes in enumerate(plots):
            readings = np.array(experiment["readings"][k], dtype=float)
            size = 16 if len(readings) < 300 else 6
            sns.scatterplot(x=experiment["reading_times"], y=readings, s=size, ax=axes, **DOTS)
            for outputs, look in zip(drawn, lines.values(), strict=True):
                if outputs is not None:
                    axes.plot(experiment["times"], np.array(outputs[k], dtype=float), **look)
            axes.set(xlabel=literal(curves["time"]), ylabel=literal(columns[k]))
    handles = [Line2D([], [], label="data", marker="o", markersize=4, **DOTS)]
    handles += [Line2D([], [], label=literal(name), **look) for name, look in lines.items()]
    return with_legend(figure, handles)


def _tightest(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """Each series with the key of its row at the tightest tolerance."""
    chosen = rows.sort_values("tol", kind="stable").drop_duplicates("series").sort_index()
    return list(zip(chosen["series"], chosen["key"], strict=True))


def _line(style: Style, points: int = 0) -> dict[str, Any]:
    """Good backends coincide, so each is thinner than the one below it and all of them show."""
    look = {"color": style.color, "dashes": style.dashes, "linewidth": style.width}
    look["zorder"] = 2.9 - style.width / 10
    return look | {"marker": style.marker} if points == 1 else look
