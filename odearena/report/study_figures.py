"""The figures of a study."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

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
from odearena.results.study import Study

Styles = dict[str, Style]


def draw_study(study: Study) -> dict[str, Path]:
    """Each figure's caption and file."""
    drawings: dict[str, tuple[str, Callable[[Study, Styles], Figure | None]]] = {
        "intervals": ("Members and 95% intervals", _intervals),
        "trajectory": ("The trajectory and its 95% band", _bands),
        "coverage": ("Coverage against the stated level", _coverage),
        "bias": ("Bias against variance", _bias),
        "factors": ("Median relative error, by each thing varied", _factors),
    }
    styles, files = styles_for(study.tables["summary"]["backend"]), {}
    with theme():
        for name, (caption, draw) in drawings.items():
            if name in study.tables and (figure := draw(study, styles)):
                files[caption] = study.folder / "figures" / f"{name}.png"
                save(figure, f"{study.about['problem']['name']}: {caption.lower()}", files[caption])
    return files


def _groups(table: pd.DataFrame, column: str) -> list[tuple[str, pd.DataFrame]]:
    return [(str(name), rows) for name, rows in table.groupby(column, sort=False)]


def _look(style: Style) -> dict[str, Any]:
    return {"color": style.color, "marker": style.marker}


def _keys(table: pd.DataFrame, styles: Styles) -> list[Any]:
    return [Line2D([], [], label=literal(n), **_look(styles[n])) for n in table["backend"].unique()]


def _intervals(study: Study, styles: Styles) -> Figure:
    table, members = study.tables["intervals"], study.tables["members"]
    quantities = _groups(table, "quantity")[:MOST_PANELS]
    figure, plots = panels(len(quantities))
    truths = []
    for axes, (name, rows) in zip(plots, quantities, strict=True):
        for x, row in enumerate(rows.to_dict("records")):
            own = members[(members["backend"] == row["backend"]) & (members["quantity"] == name)]
            look = _look(styles[row["backend"]])
            across = x + np.linspace(-0.3, -0.08, len(own))
            sns.scatterplot(x=across, y=own["value"].to_numpy(), s=14, alpha=0.6, ax=axes, **look)
            axes.plot(
                [x + 0.1] * 2, np.array([row["lower"], row["upper"]], float), color=look["color"]
            )
            axes.plot(x + 0.1, row["estimate"], markersize=8, **look)
        if pd.notna(truth := rows["truth"].iloc[0]):
            truths.append(axes.axhline(truth, color=GREY, linewidth=1, label="truth"))
        axes.set(ylabel=literal(name), xticks=[], xlim=(-0.6, len(rows) - 0.6))
        axes.ticklabel_format(axis="y", useOffset=False)
    return with_legend(figure, _keys(table, styles) + truths[:1])


def _bands(study: Study, styles: Styles) -> Figure:
    """Beside each trajectory, its band about the estimate, which is else too thin to see."""
    table, readings = study.tables["trajectory"], study.tables["readings"]
    columns = _groups(table, "column")[: MOST_PANELS // 2]
    figure, plots = panels(2 * len(columns), size=(5.6, 3.0), across=2)
    known = table["truth"].notna().any()
    for whole, close, (name, rows) in zip(plots[::2], plots[1::2], columns, strict=True):
        data = readings[readings["column"] == name]
        sns.scatterplot(data, x="time", y="reading", s=12, ax=whole, **DOTS)
        for backend, own in _groups(rows, "backend"):
            color, zero = styles[backend].color, own["truth" if known else "estimate"]
            for axes, offset in ((whole, 0), (close, zero)):
                axes.plot(own["time"], own["estimate"] - offset, color=color, linewidth=1.2)
                edges = (own["lower"] - offset, own["upper"] - offset)
                axes.fill_between(own["time"], *edges, color=color, alpha=0.25, linewidth=0)
        close.axhline(0, color=GREY, linewidth=1)
        time = literal(study.about["problem"]["time"])
        whole.set(xlabel=time, ylabel=literal(name))
        close.set(xlabel=time, ylabel=literal(f"{name} − {'truth' if known else 'estimate'}"))
    keys: list[Any] = [
        Patch(color=styles[n].color, label=literal(n)) for n in table["backend"].unique()
    ]
    return with_legend(
        figure, [Line2D([], [], label="data", marker="o", markersize=4, **DOTS), *keys]
    )


def _coverage(study: Study, styles: Styles) -> Figure:
    table = study.tables["coverage"]
    labels = [name for name in table.columns if name.endswith("%")]
    levels = [float(label[:-1]) for label in labels]
    quantities = _groups(table, "quantity")[:MOST_PANELS]
    figure, plots = panels(len(quantities))
    for axes, (name, rows) in zip(plots, quantities, strict=True):
        ideal = axes.axline((50, 50), slope=1, color=GREY, linewidth=1, label="calibrated")
        for backend, own in _groups(rows, "backend"):
            sns.lineplot(
                x=levels, y=100 * own[labels].to_numpy()[0], ax=axes, **_look(styles[backend])
            )
        axes.set(xlabel="level (%)", ylabel="coverage (%)", xticks=levels, xlim=(45, 100))
        axes.set(title=literal(name), ylim=(-4, 104))
    return with_legend(figure, [*_keys(table, styles), ideal])


def _bias(study: Study, styles: Styles) -> Figure:
    table = study.tables["bias"]
    parts = {"bias": "|bias|", "sd": "sd", "claimed_sd": "claimed sd"}
    quantities = _groups(table, "quantity")[:MOST_PANELS]
    figure, plots = panels(len(quantities))
    palette = {name: style.color for name, style in styles.items()}
    for axes, (name, rows) in zip(plots, quantities, strict=True):
        bars = rows.assign(bias=rows["bias"].abs()).rename(columns=parts)
        bars = bars.melt("backend", list(parts.values()))
        look: dict[str, Any] = {"palette": palette, "saturation": 1, "legend": False}
        sns.barplot(bars, x="variable", y="value", hue="backend", ax=axes, **look)
        axes.set(xlabel="", ylabel=literal(name))
    keys: list[Any] = [Patch(color=palette[n], label=literal(n)) for n in table["backend"].unique()]
    return with_legend(figure, keys)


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
                places = [values.index(value) for value in own["value"]]
                y = percent[own.index].to_numpy()
                sns.lineplot(x=places, y=y, ax=axes, **_look(styles[backend]))
            axes.set_xticks(range(len(values)), [f"{value:.3g}" for value in values])
            axes.set(xlabel=literal(name), ylabel=literal(f"{error} (%)"))
            axes.set(yscale="log", ylim=decades(percent), xlim=(-0.3, len(values) - 0.7))
    return with_legend(figure, _keys(table, styles))
