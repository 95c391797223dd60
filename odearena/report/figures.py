"""The figures of a run: time against error, the path of each fit, and the fits over the data."""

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
from odearena.results.measurement import MEASURED
from odearena.results.store import Run


def draw_figures(run: Run) -> dict[str, dict[str, Path]]:
    """For each problem, each figure's caption and file."""
    table = run.table()
    table = table[table["status"].isin(MEASURED)].assign(series=_series_names(table))
    styles = styles_for(_series_names(run.table()))
    fits, solvers = table["measure"] == "fit", table["kind"] == "solver"
    drawings = {
        # A network's gradient is of another loss, and its iterations are of another kind.
        "gradient": ("Time against gradient error", solvers & (table["measure"] == "gradient")),
        "history": ("Loss and parameters by iteration", solvers & fits),
        "training": ("Training loss and parameters by epoch", ~solvers & fits),
        "trajectories": ("The data, before and after the fit", fits),
    }
    painters = {"gradient": _time_against_error, "trajectories": _trajectories}
    files: dict[str, dict[str, Path]] = {}
    with theme():
        for problem in run.about["problems"]:
            for name, (caption, chosen) in drawings.items():
                rows = table[chosen & (table["problem"] == problem)]
                if len(rows) and (figure := painters.get(name, _history)(run, rows, styles)):
                    file = run.folder / "figures" / f"{run.stem(problem)}-{name}.png"
                    save(figure, f"{problem}: {caption.lower()}", file)
                    files.setdefault(problem, {})[caption] = file
    return files


def _series_names(table: pd.DataFrame) -> "pd.Series[str]":
    names = table["backend"].astype(str)
    for column in ("device", "dtype"):
        if table[column].nunique() > 1:
            names = names + ", " + table[column]
    return names


def _time_against_error(run: Run, rows: pd.DataFrame, styles: dict[str, Style]) -> Figure:
    figure, (axes,) = panels(1, size=(7.0, 4.6))
    rows = rows.assign(error=np.maximum(rows["gradient_error"], rows["error_floor"]).astype(float))
    handles = []
    for name, points in rows.sort_values("tol", kind="stable").groupby("series", sort=False):
        style = styles[str(name)]
        look = {"color": style.color, "marker": style.marker, "markersize": 9}
        sns.lineplot(points, x="error", y="median_s", estimator=None, sort=False, ax=axes, **look)
        handles.append(Line2D([], [], label=literal(str(name)), linestyle="", **look))
    if len(wrong := rows[rows["status"] == "inaccurate"]):
        cross: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 14, "linestyle": ""}
        handles += axes.plot(wrong["error"], wrong["median_s"], label="inaccurate", **cross)
    floor = rows["error_floor"].max()
    if rows["error"].min() < 100 * floor:
        handles.append(axes.axvline(floor, color=GREY, linestyle=":", label="reference's floor"))
    axes.set(xscale="log", yscale="log", xlabel="gradient error", ylabel="warm time (s)")
    axes.set(xlim=decades(rows["error"]), ylim=decades(rows["median_s"]))
    return with_legend(figure, handles)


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
    return look | {"marker": style.marker} if points == 1 else look
