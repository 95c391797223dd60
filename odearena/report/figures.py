"""The figures of a run: time against error, the path of each fit, and the fits over the data."""

import io
import math
import textwrap
import warnings
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from odearena.files import write_atomically
from odearena.results.measurement import MEASURED
from odearena.results.store import Run

_MARKERS = "osD^vP<>ph"
_DASHES = ((4, 0), (3, 1.5), (1, 1.5), (8, 2, 2, 2))
_WIDTHS = (5.0, 3.6, 2.4, 1.2)
_MOST_PANELS = 12
_GREY = "0.35"


@dataclass(frozen=True)
class _Style:
    color: Any
    marker: str
    dashes: tuple[float, ...]
    width: float


def draw_figures(run: Run) -> dict[str, dict[str, Path]]:
    """For each problem, each figure's caption and file."""
    table = run.table()
    table = table[table["status"].isin(MEASURED)].assign(series=_series_names(table))
    looks = zip(cycle(sns.color_palette("colorblind")), *map(cycle, (_MARKERS, _DASHES, _WIDTHS)))
    styles = {name: _Style(*next(looks)) for name in _series_names(run.table()).unique()}
    drawings = {
        "gradient": ("Time against gradient error", "gradient", _time_against_error),
        "history": ("Loss and parameters by iteration", "fit", _history),
        "trajectories": ("The data, before and after the fit", "fit", _trajectories),
    }
    files: dict[str, dict[str, Path]] = {}
    with sns.axes_style("whitegrid"), sns.plotting_context("notebook", 0.9):
        for problem in run.about["problems"]:
            for name, (caption, measure, draw) in drawings.items():
                rows = table[(table["problem"] == problem) & (table["measure"] == measure)]
                if len(rows) and (figure := draw(run, rows, styles)):
                    figure.suptitle(_literal(f"{problem}: {caption.lower()}", 70))
                    file = run.folder / "figures" / f"{run.stem(problem)}-{name}.png"
                    _save(figure, file)
                    files.setdefault(problem, {})[caption] = file
    return files


def _series_names(table: pd.DataFrame) -> "pd.Series[str]":
    names = table["backend"].astype(str)
    for column in ("device", "dtype"):
        if table[column].nunique() > 1:
            names = names + ", " + table[column]
    return names


def _time_against_error(run: Run, rows: pd.DataFrame, styles: dict[str, _Style]) -> Figure:
    figure, (axes,) = _panels(1, size=(7.0, 4.6))
    rows = rows.assign(error=np.maximum(rows["gradient_error"], rows["error_floor"]).astype(float))
    handles = []
    for name, points in rows.sort_values("tol", kind="stable").groupby("series", sort=False):
        style = styles[str(name)]
        look = {"color": style.color, "marker": style.marker, "markersize": 9}
        sns.lineplot(points, x="error", y="median_s", estimator=None, sort=False, ax=axes, **look)
        handles.append(Line2D([], [], label=_literal(str(name)), linestyle="", **look))
    if len(wrong := rows[rows["status"] == "inaccurate"]):
        cross: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 14, "linestyle": ""}
        handles += axes.plot(wrong["error"], wrong["median_s"], label="inaccurate", **cross)
    floor = rows["error_floor"].max()
    if rows["error"].min() < 100 * floor:
        handles.append(axes.axvline(floor, color=_GREY, linestyle=":", label="reference's floor"))
    axes.set(xscale="log", yscale="log", xlabel="gradient error", ylabel="warm time (s)")
    axes.set(xlim=_decades(rows["error"]), ylim=_decades(rows["median_s"]))
    return _with_legend(figure, handles)


def _history(run: Run, rows: pd.DataFrame, styles: dict[str, _Style]) -> Figure:
    problem = run.about["problems"][rows["problem"].iloc[0]]
    parameters = problem["parameters"][: _MOST_PANELS - 1]
    figure, panels = _panels(1 + len(parameters))
    handles, losses = [], []
    for name, key in _tightest(rows):
        history = np.array(run.measurements[key].worst.details["fit"]["history"], dtype=float)
        losses.append(history[:, 1])
        look = _line(styles[name], len(history))
        for axes, values in zip(panels, history[:, 1:].T, strict=False):
            sns.lineplot(x=np.arange(len(values)), y=values, estimator=None, ax=axes, **look)
        handles.append(Line2D([], [], label=_literal(name), **look))
    panels[0].set_ylabel("loss")
    if (positive := np.concatenate(losses)[np.concatenate(losses) > 0]).size:
        panels[0].set(yscale="log", ylim=_decades(positive))
    truths = []
    for axes, parameter in zip(panels[1:], parameters, strict=True):
        axes.set_ylabel(_literal(parameter["name"]))
        if parameter["truth"] is not None and parameter["name"] in problem["scored"]:
            truths.append(axes.axhline(parameter["truth"], color=_GREY, lw=1, label="truth"))
    for axes in panels:
        axes.set_xlabel("iteration")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _with_legend(figure, handles + truths[:1])


def _trajectories(run: Run, rows: pd.DataFrame, styles: dict[str, _Style]) -> Figure | None:
    curves = run.curves.get(rows["problem"].iloc[0])
    if curves is None:  # the run was stopped before they were solved
        return None
    columns = curves["columns"][:_MOST_PANELS]
    figure, panels = _panels(len(columns), size=(7.0, 3.8) if len(columns) == 1 else (4.6, 3.2))
    lines: dict[str, dict[str, Any]] = {}
    lines["guess"] = {"color": _GREY, "linewidth": 1, "dashes": (2, 2)}
    lines |= {f"{name} fit": _line(styles[name]) for name, _ in _tightest(rows)}
    dots: dict[str, Any] = {"color": "black", "alpha": 0.6, "linewidth": 0, "zorder": 3}
    for experiment in curves["experiments"]:
        drawn = [experiment["guess"], *(experiment["fits"].get(key) for _, key in _tightest(rows))]
        for k, axes in enumerate(panels):
            readings = np.array(experiment["readings"][k], dtype=float)
            size = 16 if len(readings) < 300 else 6
            sns.scatterplot(x=experiment["reading_times"], y=readings, s=size, ax=axes, **dots)
            for outputs, look in zip(drawn, lines.values(), strict=True):
                if outputs is not None:
                    axes.plot(experiment["times"], np.array(outputs[k], dtype=float), **look)
            axes.set(xlabel=_literal(curves["time"]), ylabel=_literal(columns[k]))
    handles = [Line2D([], [], label="data", marker="o", markersize=4, **dots)]
    handles += [Line2D([], [], label=_literal(name), **look) for name, look in lines.items()]
    return _with_legend(figure, handles)


def _tightest(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """Each series with the key of its row at the tightest tolerance."""
    chosen = rows.sort_values("tol", kind="stable").drop_duplicates("series").sort_index()
    return list(zip(chosen["series"], chosen["key"], strict=True))


def _line(style: _Style, points: int = 0) -> dict[str, Any]:
    """Good backends coincide, so each is thinner than the one below it and all of them show."""
    look = {"color": style.color, "dashes": style.dashes, "linewidth": style.width}
    return look | {"marker": style.marker} if points == 1 else look


def _panels(count: int, size: tuple[float, float] = (4.0, 3.2)) -> tuple[Figure, list[Axes]]:
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    figure = Figure((size[0] * across, size[1] * down + 0.9), layout="constrained")
    return figure, [figure.add_subplot(down, across, k + 1) for k in range(count)]


def _with_legend(figure: Figure, handles: list[Line2D]) -> Figure:
    longest = max(len(str(handle.get_label())) for handle in handles)
    across = max(1, int(figure.get_figwidth() / (0.085 * min(longest, 40) + 0.7)))
    figure.legend(handles=handles, loc="outside lower center", ncols=across, frameon=False)
    return figure


def _decades(values: Any) -> tuple[float, float]:
    """Limits at whole powers of ten, so that a log axis has labelled ticks."""
    low, high = np.clip(np.log10([values.min(), values.max()]), -200, 200)
    margin = 0.05 + 0.03 * (high - low)
    return 10 ** np.floor(low - margin), 10 ** np.ceil(high + margin)


def _literal(text: str, width: int = 40) -> str:
    """Matplotlib would read what is between dollar signs as mathematics."""
    return textwrap.fill(text, width, max_lines=2).replace("$", r"\$")


def _save(figure: Figure, file: Path) -> None:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(picture, format="png", dpi=120)
    write_atomically(file, picture.getvalue())
