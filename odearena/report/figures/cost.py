"""Figures of what an answer costs: time against error, and time and memory against size."""

from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from odearena.report.evidence import DEFAULT_TARGET, Row, distinct, grouped, having, measured
from odearena.report.figures.canvas import GREY, decades, look, panels, with_legend
from odearena.report.ranking import shown_error
from odearena.report.styles import Style
from odearena.report.tables.scaling import AXES

_CROSS: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 13, "linestyle": ""}
_Value = Callable[[Row], float]


def time_against_error(rows: list[Row], styles: dict[str, Style], target: float | None) -> Figure:
    def error(row: Row) -> float:
        return max(shown_error(row), 1e-17)

    figure, (axes,) = panels(1, size=(8.4, 4.2))
    handles = _draw(axes, rows, "tol", error, lambda row: row["median_s"], styles)
    least, errors = max(row["error_floor"] or 0 for row in rows), list(map(error, rows))
    if min(errors) < 100 * least:
        errors.append(least)
        handles.append(axes.axvline(least, color=GREY, linestyle=":", label="reference's error"))
    if target or len(distinct(rows, "tol")) > 1:
        errors.append(target := target or DEFAULT_TARGET)
        handles.append(axes.axvline(target, color=GREY, linestyle="--", label="target error"))
    axes.set(xlabel="gradient error", ylabel="warm time (s)", xlim=decades(errors))
    return with_legend(figure, handles)


def scaling_figure(asked: list[Row], styles: dict[str, Style], axis: str) -> Figure:
    def memory(row: Row) -> float:
        """Below a megabyte, the count is mostly noise."""
        return float(max(row["device_memory_mb"] or row["call_memory_mb"] or 0, 1))

    rows = measured(asked)
    time = "warm time" + " for each member" * (axis == "batch") + " (s)"
    drawn: dict[str, tuple[list[Row], _Value]] = {
        time: (rows, lambda row: row["median_s"] / (row["batch"] if axis == "batch" else 1))
    }
    if known := [row for row in rows if row["call_memory_mb"] is not None]:
        drawn["memory of one call (MB; at least 1)"] = (known, memory)
    figure, plots = panels(len(drawn), size=(4.4, 4.2))
    handles = []
    for axes, (label, (own, value)) in zip(plots, drawn.items(), strict=True):
        handles.append(_draw(axes, own, axis, lambda row: row[axis], value, styles))
        axes.set(xlabel=AXES[axis], ylabel=label)
        if len(sizes := distinct(asked, axis)) <= 6:
            axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
            axes.xaxis.set_minor_locator(NullLocator())
    return with_legend(figure, handles[0])


def _draw(
    axes: Axes, rows: list[Row], along: str, x: _Value, y: _Value, styles: dict[str, Style]
) -> list[Any]:
    """A line for each backend, on log axes, and a cross on what is inaccurate. Gives the legend."""
    handles = []
    for own in grouped(rows, "backend"):
        points, name = sorted(own, key=lambda row: row[along]), own[0]["backend"]
        handles += axes.plot([*map(x, points)], [*map(y, points)], **look(name, styles))
    if wrong := having(rows, status="inaccurate"):
        handles += axes.plot([*map(x, wrong)], [*map(y, wrong)], label="inaccurate", **_CROSS)
    axes.set(xscale="log", yscale="log", ylim=decades([*map(y, rows)]))
    return handles
