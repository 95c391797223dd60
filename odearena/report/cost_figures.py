"""Figures of what an answer costs: time against error, and time and memory against size."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from odearena.report.canvas import GREY, Style, decades, literal, panels, with_legend
from odearena.report.scaling import AXES, Scaling
from odearena.report.series import DEFAULT_TARGET
from odearena.results.measurement import MEASURED

_CROSS: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 13, "linestyle": ""}


def time_against_error(
    rows: pd.DataFrame, styles: dict[str, Style], target: float | None
) -> Figure:
    figure, (axes,) = panels(1, size=(7.0, 4.6) if rows["backend"].nunique() < 7 else (8.6, 6.4))
    rows = rows.assign(error=np.maximum(rows["gradient_error"], rows["error_floor"]).astype(float))
    handles = _draw(axes, rows, "tol", "error", "median_s", styles)
    floor, errors = rows["error_floor"].max(), rows["error"].to_numpy()
    if errors.min() < 100 * floor:
        handles.append(axes.axvline(floor, color=GREY, linestyle=":", label="reference's floor"))
    if target or rows["tol"].nunique() > 1:
        errors = np.append(errors, target := target or DEFAULT_TARGET)
        handles.append(axes.axvline(target, color=GREY, linestyle="--", label="target error"))
    axes.set(xlabel="gradient error", ylabel="warm time (s)", xlim=decades(errors))
    return with_legend(figure, handles)


def scaling_figure(scaling: Scaling, styles: dict[str, Style]) -> Figure:
    rows = scaling.rows[scaling.rows["status"].isin(MEASURED)].astype({scaling.axis: float})
    memory = rows["device_memory_mb"].astype(float).fillna(rows["call_memory_mb"].astype(float))
    per_member = scaling.axis == "batch"
    rows = rows.assign(
        time=rows["median_s"] / (rows["batch"] if per_member else 1),
        memory=memory.clip(lower=1),  # below that, the count is mostly noise
    )
    labels = {"time": "warm time" + " for each member" * per_member + " (s)"}
    if memory.notna().any():
        labels["memory"] = "memory of one call (MB; at least 1)"
    figure, plots = panels(len(labels), size=(5.2, 5.4))
    handles = []
    for axes, (column, label) in zip(plots, labels.items(), strict=True):
        known = rows.dropna(subset=column)
        handles.append(_draw(axes, known, scaling.axis, scaling.axis, column, styles))
        sizes = sorted(set(scaling.rows[scaling.axis]))
        axes.set(xlabel=AXES[scaling.axis], ylabel=label)
        if len(sizes) <= 6:
            axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
            axes.xaxis.set_minor_locator(NullLocator())
    return with_legend(figure, handles[0])


def _draw(
    axes: Axes, rows: pd.DataFrame, along: str, x: str, y: str, styles: dict[str, Style]
) -> list[Any]:
    """A line for each backend, on log axes, and a cross on what is inaccurate. Gives the legend."""
    handles = []
    rows = rows.astype({x: float, y: float})
    for name, points in rows.sort_index().groupby("backend", sort=False):
        style = styles[str(name)]
        look = {"color": style.color, "marker": style.marker, "markersize": 8}
        in_order = points.sort_values(along)
        sns.lineplot(in_order, x=x, y=y, estimator=None, sort=False, ax=axes, **look)
        handles.append(Line2D([], [], label=literal(str(name)), linestyle="", **look))
    if len(wrong := rows[rows["status"] == "inaccurate"]):
        handles += axes.plot(wrong[x], wrong[y], label="inaccurate", **_CROSS)
    axes.set(xscale="log", yscale="log", ylim=decades(rows[y]))
    return handles
