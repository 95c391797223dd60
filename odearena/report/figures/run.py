"""A run's figures: ratios, time against error and size, trainings, and fits' paths and curves."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from odearena.report.document import Interval
from odearena.report.evidence import Row, distinct, grouped, having, measured
from odearena.report.figures import canvas
from odearena.report.ranking import shown_error
from odearena.report.styles import Style
from odearena.report.tables.sweeps import AXES
from odearena.stats.ratios import EQUAL_WITHIN
from odearena.store.columns import DEFAULT_TARGETS, ERROR_OF, YOURS
from odearena.store.run import read_curves

_CROSS: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 13, "linestyle": ""}
_RING: dict[str, Any] = _CROSS | {"marker": "o", "markersize": 17, "fillstyle": "none"}
_Value = Callable[[Row], float]


def ratios(intervals: Sequence[Interval], styles: dict[str, Style]) -> Figure:
    """A forest plot, narrow enough to be read on a phone."""
    figure = Figure((4.9, 1.15 + 0.46 * len(intervals)), layout="constrained")
    axes = figure.add_subplot()
    axes.axvspan(1 / (1 + EQUAL_WITHIN), 1 + EQUAL_WITHIN, color="0.88", linewidth=0, zorder=0)
    low = min(0.85, *(each.low for each in intervals))
    high = max(1.3, *(each.high for each in intervals))
    for place, (backend, ratio, *ends, text) in enumerate(intervals):
        look = canvas.look(backend, styles)
        axes.plot(ends, [place] * 2, color=look["color"], marker="|", markersize=9, linewidth=2)
        axes.plot(ratio, place, **look)
        name = backend if len(backend) <= 26 else f"{backend[:25]}…"
        axes.annotate(
            f"{canvas.literal(name, 200)}: {text if place else 'the fastest'}",
            (0.012, place - 0.27),
            xycoords=("axes fraction", "data"),
            bbox={"color": "white", "pad": 1},
        )
    margin = (high / low) ** 0.04
    axes.set(xscale="log", xlim=(low / margin, high * margin), ylim=(len(intervals) - 0.6, -0.7))
    steps = (1,) if high > 100 else (1, 2, 5) if high / low > 4 else (1, 1.2, 1.5, 2, 3, 5, 7, 9)
    axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=8))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}×" if x >= 10 else f"{x:g}×")
    axes.set(yticks=[], xlabel="time as a multiple of the shortest, with its interval")
    return figure


def profile(ratios: dict[str, list[float]], problems: int, styles: dict[str, Style]) -> Figure:
    """For each factor, the share of the problems that a backend solved within it of the fastest."""
    figure, (axes,) = canvas.panels(1, size=(7.4, 3.6))
    end, handles = 1.5 * max(2.0, *(x for own in ratios.values() for x in own)), []
    for backend, own in ratios.items():
        factors = [1, *sorted(own), end]
        shares = np.append(np.arange(len(own) + 1), len(own)) / problems
        marked = [k for k in range(1, len(factors) - 1) if factors[k] < factors[k + 1]]
        look = canvas.look(backend, styles)
        look.update(markevery=marked or [0], linewidth=1.6)
        handles += axes.step(factors, shares, where="post", **look)
    axes.set(xscale="log", xlim=(end**-0.02, end), ylim=(-0.03, 1.04))
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if end > 300 else (1, 2, 5), numticks=12))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}×")
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.set(
        xlabel="warm time as a multiple of the shortest", ylabel="problems solved within that time"
    )
    return canvas.with_legend(figure, handles)


def time_against_error(
    rows: list[Row],
    styles: dict[str, Style],
    target: float | None,
    choice: str = "",
    dropped: Sequence[Row] = (),
) -> Figure:
    """Each row's warm time against its error. The backend `choice` is ringed, except in a sweep.

    A `dropped` row has a hollow marker, at the rough time and the error of its first try.
    """

    def error(row: Row) -> float:
        return max(shown_error(row), 1e-17)

    first = rows[0]
    figure, (axes,) = canvas.panels(1, size=(8.4, 4.2))
    handles = _draw(axes, rows, "tol", error, lambda row: row["median_s"], styles)
    chosen = having(rows, backend=choice)
    if len(chosen) == 1 and chosen[0]["status"] == "ok":
        handles += axes.plot(error(chosen[0]), chosen[0]["median_s"], label="recommended", **_RING)
    tried = [row for row in dropped if row["rough_s"] and row[ERROR_OF[row["measure"]]] is not None]
    for row in tried:
        look = canvas.look(row["backend"], styles)
        look.update(markerfacecolor="white", markeredgecolor=look["color"], markeredgewidth=1.2)
        handles += axes.plot(error(row), row["rough_s"], linestyle="", **look)
    if tried:
        handles.append(Line2D([], [], linestyle="", label="hollow: dropped, rough time"))
        times = [row["median_s"] or row["rough_s"] for row in [*rows, *tried]]
        axes.set_ylim(canvas.decades(times))
    errors = list(map(error, [*rows, *tried]))
    floor = max(row["error_floor"] or 0 for row in rows)
    if min(errors) < 100 * floor:
        errors.append(floor)
        handles.append(
            axes.axvline(floor, color=canvas.GREY, linestyle=":", label="reference's error")
        )
    if tuned := having(rows, is_tuned=True):
        target = target or tuned[0]["target_error"]
    elif len(distinct(rows, "tol")) > 1 and not first["is_script"]:
        target = target or DEFAULT_TARGETS[first["dtype"]]
    if target:
        errors.append(target)
        handles.append(
            axes.axvline(target, color=canvas.GREY, linestyle="--", label="target error")
        )
    label = ERROR_OF[first["measure"]].replace("_", " ")
    axes.set(xlabel=label, ylabel="warm time (s)", xlim=canvas.decades(errors))
    return canvas.with_legend(figure, handles)


def _has_memory(row: Row) -> bool:
    return row["call_memory_mb"] is not None or row["device_memory_mb"] is not None


def scaling_figure(asked: list[Row], styles: dict[str, Style], axis: str) -> Figure:
    def memory(row: Row) -> float:
        """Below a megabyte, the count is mostly noise."""
        return float(max(row["device_memory_mb"] or row["call_memory_mb"] or 0, 1))

    rows = measured(asked)
    time = "warm time" + " per member" * (axis == "batch") + " (s)"
    drawn: dict[str, tuple[list[Row], _Value]] = {
        time: (rows, lambda row: row["median_s"] / (row["batch"] if axis == "batch" else 1))
    }
    if known := [row for row in rows if _has_memory(row)]:
        drawn["memory per call (MB, shown from 1)"] = (known, memory)
    figure, plots = canvas.panels(len(drawn), size=(4.4, 4.2))
    handles = []
    for axes, (label, (own, value)) in zip(plots, drawn.items(), strict=True):
        handles.append(_draw(axes, own, axis, lambda row: row[axis], value, styles))
        axes.set(xlabel=AXES[axis], ylabel=label)
        if len(sizes := distinct(asked, axis)) <= 6:
            axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
            axes.xaxis.set_minor_locator(NullLocator())
    return canvas.with_legend(figure, handles[0])


def _draw(
    axes: Axes, rows: list[Row], along: str, x: _Value, y: _Value, styles: dict[str, Style]
) -> list[Any]:
    """Draws a line for each backend and crosses inaccurate rows. Returns the legend's handles."""
    handles = []
    for own in grouped(rows, "backend"):
        name = own[0]["backend"]
        points = sorted(own, key=lambda row: row[along])
        look = canvas.look(name, styles)
        if own[0]["is_baseline"]:
            look["label"] += " (baseline)"
        if name == YOURS:  # a backend that makes the same call would hide it
            look["markersize"] = 16
        handles += axes.plot([*map(x, points)], [*map(y, points)], **look)
    if wrong := having(rows, status="inaccurate"):
        handles += axes.plot([*map(x, wrong)], [*map(y, wrong)], label="inaccurate", **_CROSS)
    axes.set(xscale="log", yscale="log", ylim=canvas.decades([*map(y, rows)]))
    return handles


def training_curves(row: Row) -> Any:
    """The losses during a training, from the first process that kept them."""
    return next(filter(None, (each.details.get("training") for each in row["outcomes"])), None)


def learning(rows: list[Row], styles: dict[str, Style]) -> Figure:
    figure, (held_out, minibatch) = canvas.panels(2, size=(4.4, 3.8))
    handles, times = [], []
    for row in rows:
        curves, look = training_curves(row), canvas.look(row["backend"], styles)
        clock, losses = np.array(curves["held_out"], dtype=float).reshape(2, -1)
        times += [curves["minibatch"][0][0], curves["minibatch"][0][-1]]
        # The guess's loss holds until the first step is done, however soon the building was.
        handles += held_out.plot(np.maximum(clock, times[-2]), losses, **look)
        minibatch.plot(*curves["minibatch"], color=look["color"], linewidth=0.8)
    if target := rows[0]["target_loss"]:
        handles.append(held_out.axhline(target, color=canvas.GREY, linestyle="--", label="target"))
    for axes, label in ((held_out, "held-out loss"), (minibatch, "loss of the minibatch")):
        axes.set(xscale="log", yscale="log", xlim=canvas.decades(times), ylabel=label)
        axes.set_xlabel("wall time, compiling included (s)")
    return canvas.with_legend(figure, handles)


def one_for_each(fits: list[Row]) -> list[Row]:
    """Each backend's most precise fit."""
    return [
        min(own, key=lambda r: (r["dtype"] != "float64", r["tol"]))
        for own in grouped(fits, "backend")
    ]


def paths(rows: list[Row], styles: dict[str, Style]) -> Figure:
    problem, by_epoch = rows[0]["about"], rows[0]["kind"] == "network"
    parameters = problem["parameters"][: canvas.MOST_PANELS - 1]
    figure, plots = canvas.panels(1 + len(parameters), size=(3.3, 2.9))
    handles, losses = [], []
    for number, row in enumerate(rows):
        history = np.array(row["details"]["fit"]["history"], dtype=float)
        losses.append(history[:, 1])
        x = history[:, 0] if by_epoch else np.arange(len(history))
        look = canvas.curve_look(row["backend"], styles, number / len(rows), len(x) // 3)
        lines = [axes.plot(x, y, **look) for axes, y in zip(plots, history[:, 1:].T, strict=False)]
        handles += lines[0]
    plots[0].set_ylabel("loss")
    every = np.concatenate(losses)
    if (positive := every[every > 0]).size and not (every < 0).any():  # a likelihood can be
        plots[0].set(yscale="log", ylim=canvas.decades(positive))
    truths = []
    for axes, parameter in zip(plots[1:], parameters, strict=True):
        axes.set_ylabel(canvas.literal(parameter["name"], 28))
        if parameter["truth"] is not None and parameter["name"] in problem["scored"]:
            truths.append(axes.axhline(parameter["truth"], color=canvas.GREY, lw=1, label="truth"))
    for axes in plots:
        axes.set_xlabel("epoch" if by_epoch else "iteration")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return canvas.with_legend(figure, handles + truths[:1])


def over_the_data(rows: list[Row], styles: dict[str, Style]) -> Figure:
    stored = {file: read_curves(file) for file in distinct(rows, "curves")}
    curves = stored[rows[0]["curves"]]
    columns = curves["columns"][: canvas.MOST_PANELS]
    figure, plots = canvas.panels(len(columns), (8.4, 3.6) if len(columns) == 1 else (3.9, 2.8))
    # Many markers would hide the data.
    every = len(curves["experiments"][0]["times"]) // (1 if len(rows) > 4 else 3)
    looks: list[dict[str, Any]] = [
        {"color": canvas.GREY, "linewidth": 1, "dashes": (2, 2), "label": "guess"},
        *(
            canvas.curve_look(r["backend"], styles, (k + 0.5) / len(rows), every)
            for k, r in enumerate(rows)
        ),
    ]
    for number, experiment in enumerate(curves["experiments"]):
        fits = (stored[r["curves"]]["experiments"][number]["fits"].get(r["key"]) for r in rows)
        drawn = [experiment["guess"], *fits]
        for k, axes in enumerate(plots):
            readings = np.array(experiment["readings"][k], dtype=float)
            size = 20 if len(readings) < 300 else 5
            axes.scatter(experiment["reading_times"], readings, s=size, **canvas.DOTS)
            for outputs, look in zip(drawn, looks, strict=True):
                if outputs is not None:
                    axes.plot(experiment["times"], np.array(outputs[k], dtype=float), **look)
            axes.set(xlabel=canvas.literal(curves["time"]), ylabel=canvas.literal(columns[k], 28))
    handles = [canvas.data_key(), *(Line2D([], [], **look) for look in looks)]
    return canvas.with_legend(figure, handles)
