"""Figures of a run's fits: their paths, and their curves over the data."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from odearena.report.evidence import Row, distinct, grouped
from odearena.report.figures import canvas
from odearena.report.figures.canvas import DOTS, GREY, MOST_PANELS, literal
from odearena.report.styles import Style
from odearena.store.run import read_curves


def one_for_each(fits: list[Row]) -> list[Row]:
    """Each backend's most precise fit."""
    return [
        min(own, key=lambda r: (r["dtype"] != "float64", r["tol"]))
        for own in grouped(fits, "backend")
    ]


def paths(rows: list[Row], styles: dict[str, Style]) -> Figure:
    problem, by_epoch = rows[0]["about"], rows[0]["kind"] == "network"
    parameters = problem["parameters"][: MOST_PANELS - 1]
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
    if (positive := np.concatenate(losses)[np.concatenate(losses) > 0]).size:
        plots[0].set(yscale="log", ylim=canvas.decades(positive))
    truths = []
    for axes, parameter in zip(plots[1:], parameters, strict=True):
        axes.set_ylabel(literal(parameter["name"], 28))
        if parameter["truth"] is not None and parameter["name"] in problem["scored"]:
            truths.append(axes.axhline(parameter["truth"], color=GREY, lw=1, label="truth"))
    for axes in plots:
        axes.set_xlabel("epoch" if by_epoch else "iteration")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return canvas.with_legend(figure, handles + truths[:1])


def over_the_data(rows: list[Row], styles: dict[str, Style]) -> Figure:
    stored = {file: read_curves(file) for file in distinct(rows, "curves")}
    curves = stored[rows[0]["curves"]]
    columns = curves["columns"][:MOST_PANELS]
    figure, plots = canvas.panels(len(columns), (8.4, 3.6) if len(columns) == 1 else (3.9, 2.8))
    # Many markers would hide the data.
    every = len(curves["experiments"][0]["times"]) // (1 if len(rows) > 4 else 3)
    looks: list[dict[str, Any]] = [
        {"color": GREY, "linewidth": 1, "dashes": (2, 2), "label": "guess"},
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
            axes.scatter(experiment["reading_times"], readings, s=size, **DOTS)
            for outputs, look in zip(drawn, looks, strict=True):
                if outputs is not None:
                    axes.plot(experiment["times"], np.array(outputs[k], dtype=float), **look)
            axes.set(xlabel=literal(curves["time"]), ylabel=literal(columns[k], 28))
    handles = [canvas.data_key(), *(Line2D([], [], **look) for look in looks)]
    return canvas.with_legend(figure, handles)
