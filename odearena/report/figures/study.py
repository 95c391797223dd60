"""The figures of a study."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from odearena.report.figures.canvas import (
    DOTS,
    GREY,
    MOST_PANELS,
    curve_look,
    data_key,
    decades,
    literal,
    look,
    panels,
    with_legend,
)
from odearena.report.styles import Style
from odearena.store.study import Study

Styles = dict[str, Style]


def study_figures(study: Study, styles: Styles) -> Iterator[tuple[str, str, Figure]]:
    """Yields each figure after its name and its caption."""
    drawings: dict[str, tuple[str, Callable[[Study, Styles], Figure | None]]] = {
        "intervals": ("Each member's estimate, and the 95% intervals", _intervals),
        "trajectory": ("The trajectory and its 95% band", _bands),
        "coverage": ("How often the intervals contain the truth", _coverage),
        "bias": ("The bias and the spread of the estimates", _bias),
        "factors": ("The median relative error as each setting varies", _factors),
    }
    for name, (caption, draw) in drawings.items():
        if name in study.tables and (figure := draw(study, styles)):
            yield name, caption, figure


def _groups(table: pd.DataFrame, column: str) -> list[tuple[str, pd.DataFrame]]:
    return [(str(name), rows) for name, rows in table.groupby(column, sort=False)]


def _keys(table: pd.DataFrame, styles: Styles) -> list[Any]:
    return [Line2D([], [], **look(name, styles)) for name in table["backend"].unique()]


def _calibration_keys(study: Study, table: pd.DataFrame, styles: Styles) -> list[Any]:
    """A network is fitted to far fewer data sets than a solver, so its marks are less certain."""
    counts = study.tables["summary"].set_index("backend")["datasets"]
    keys = _keys(table, styles)
    for name, key in zip(table["backend"].unique(), keys, strict=True):
        key.set_label(f"{key.get_label()} (data sets: {counts[name]:,.0f})")
    return keys


def _intervals(study: Study, styles: Styles) -> Figure:
    table, members = study.tables["intervals"], study.tables["members"]
    quantities = _groups(table, "quantity")[:MOST_PANELS]
    figure, plots = panels(len(quantities))
    truths = []
    for axes, (name, rows) in zip(plots, quantities, strict=True):
        for x, row in enumerate(rows.to_dict("records")):
            own = members[(members["backend"] == row["backend"]) & (members["quantity"] == name)]
            style = styles[row["backend"]]._asdict()
            across = x + np.linspace(-0.3, -0.08, len(own))
            sns.scatterplot(x=across, y=own["value"].to_numpy(), s=14, alpha=0.6, ax=axes, **style)
            axes.plot(
                [x + 0.1] * 2, np.array([row["lower"], row["upper"]], float), color=style["color"]
            )
            axes.plot(x + 0.1, row["estimate"], **look(row["backend"], styles))
        if pd.notna(truth := rows["truth"].iloc[0]):
            truths.append(axes.axhline(truth, color=GREY, linewidth=1, label="truth"))
        axes.set(ylabel=literal(name), xticks=[], xlim=(-0.6, len(rows) - 0.6))
        axes.ticklabel_format(axis="y", useOffset=False)
    return with_legend(figure, _keys(table, styles) + truths[:1])


def _bands(study: Study, styles: Styles) -> Figure:
    """Draws each trajectory, and beside it a close view of its band, which is often thin."""
    table, readings = study.tables["trajectory"], study.tables["readings"]
    columns = _groups(table, "column")[: MOST_PANELS // 2]
    figure, plots = panels(2 * len(columns), size=(5.6, 3.0), across=2)
    known = table["truth"].notna().any()
    for whole, close, (name, rows) in zip(plots[::2], plots[1::2], columns, strict=True):
        data = readings[readings["column"] == name]
        sns.scatterplot(data, x="time", y="reading", s=12, ax=whole, **DOTS)
        for number, (backend, own) in enumerate(backends := _groups(rows, "backend")):
            color, zero = styles[backend].color, own["truth" if known else "estimate"]
            line = curve_look(backend, styles, number / len(backends), len(own) // 3)
            for axes, offset in ((whole, 0), (close, zero)):
                axes.plot(own["time"], own["estimate"] - offset, **line)
                edges = (own["lower"] - offset, own["upper"] - offset)
                axes.fill_between(own["time"], *edges, color=color, alpha=0.25, linewidth=0)
        close.axhline(0, color=GREY, linewidth=1)
        time = literal(study.about["problem"]["time"])
        whole.set(xlabel=time, ylabel=literal(name))
        close.set(xlabel=time, ylabel=literal(f"{name} − {'truth' if known else 'estimate'}"))
    return with_legend(figure, [data_key(), *_keys(table, styles)])


def _coverage(study: Study, styles: Styles) -> Figure:
    table = study.tables["coverage"]
    labels = [name for name in table.columns if name.endswith("%")]
    levels = [float(label[:-1]) for label in labels]
    quantities = _groups(table, "quantity")[:MOST_PANELS]
    figure, plots = panels(len(quantities))
    for axes, (name, rows) in zip(plots, quantities, strict=True):
        ideal = axes.axline((50, 50), slope=1, color=GREY, linewidth=1, label="calibrated")
        for backend, own in _groups(rows, "backend"):
            axes.plot(levels, 100 * own[labels].to_numpy()[0], **look(backend, styles))
        axes.set(xlabel="level (%)", ylabel="coverage (%)", xticks=levels, xlim=(45, 100))
        axes.set(title=literal(name), ylim=(-4, 104))
    return with_legend(figure, [*_calibration_keys(study, table, styles), ideal])


def _bias(study: Study, styles: Styles) -> Figure:
    table = study.tables["bias"]
    parts = {"bias": "|bias|", "sd": "sd", "claimed_sd": "claimed sd"}
    quantities = _groups(table, "quantity")[:MOST_PANELS]
    figure, plots = panels(len(quantities))
    for axes, (name, rows) in zip(plots, quantities, strict=True):
        shifts = np.linspace(-0.25, 0.25, len(rows) + 2)[1:-1]
        for shift, row in zip(shifts, rows.to_dict("records"), strict=True):
            x, heights = np.arange(len(parts)) + shift, np.abs([row[part] for part in parts])
            axes.vlines(x, 0, heights, color=styles[row["backend"]].color)
            axes.plot(x, heights, linestyle="", **look(row["backend"], styles))
        axes.set_xticks(range(len(parts)), parts.values())
        axes.set(ylabel=literal(name, 28), xlim=(-0.5, len(parts) - 0.5), ylim=(0, None))
    return with_legend(figure, _calibration_keys(study, table, styles))


def _factors(study: Study, styles: Styles) -> Figure | None:
    table = study.tables["factors"]
    errors = [c for c in table.columns if c.endswith(" error") and table[c].notna().any()][:4]
    if not errors:
        return None
    factors = _groups(table, "varied")[:6]
    figure, plots = panels(len(errors) * len(factors), size=(3.3, 2.9), across=len(factors))
    for row, error in enumerate(errors):
        percent = (100 * table[error].astype(float)).clip(lower=1e-10)
        for axes, (name, rows) in zip(plots[row * len(factors) :], factors, strict=False):
            values = sorted(rows["value"].unique())
            for backend, own in _groups(rows, "backend"):
                own = own.sort_values("value")
                places = [values.index(value) for value in own["value"]]
                y = percent[own.index].to_numpy()
                axes.plot(places, y, **look(backend, styles))
            axes.set_xticks(range(len(values)), [f"{value:.3g}" for value in values])
            axes.set(xlabel=literal(name), ylabel=literal(f"{error} (%)"))
            axes.set(yscale="log", ylim=decades(percent.dropna()), xlim=(-0.3, len(values) - 0.7))
    return with_legend(figure, _keys(table, styles))
