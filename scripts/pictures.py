"""Draws results/pictures: the README's, and those of the reports that the manual shows."""

import shutil
import tempfile
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from published import RESULTS, by_library, evidence, rivals

from odearena.report.compose import write_report
from odearena.report.evidence import Row
from odearena.report.figures import canvas
from odearena.report.ranking import shown_error
from odearena.report.styles import styles_for
from odearena.report.tables.cells import seconds

PICTURES = RESULTS / "pictures"
PANELS = {
    "pendulum": "a small model",
    "robertson": "a stiff model",
    "neural-ode:width=2000": "a network of 10,002 weights",
    "hybrid": "a hybrid model, 64 experiments",
}
FROM_REPORTS = {
    "full": ("hybrid-train.png", "neural-ode-by-parameters.png"),
    "advice/petab": ("profile.png",),
    "advice/sweep": ("pendulum-gradient.png",),
}


def overview(file: Path) -> None:
    """Each library's fastest right gradient, on four kinds of problem."""
    found = {title: by_library(rivals(problem)) for problem, title in PANELS.items()}
    order = [row["library"] for row in next(iter(found.values()))]
    figure = Figure((11.5, 4.2), layout="constrained")
    for number, (title, rows) in enumerate(found.items()):
        axes = figure.add_subplot(1, len(found), number + 1)
        for row in rows:
            _draw(axes, row, order.index(row["library"]))
        axes.set(title=title, xscale="log", xlim=(0.6, 3e4), ylim=(len(order) - 0.5, -0.8))
        axes.set_yticks(range(len(order)), order if not number else [""] * len(order))
        axes.xaxis.set_major_locator(LogLocator(base=100))
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}×")
        axes.grid(visible=False, axis="y")
    figure.supxlabel("time as a multiple of the shortest, with its 95% interval", fontsize="medium")
    canvas.save(figure, "The time of one gradient, and its error", file)


def _draw(axes: Axes, row: Row, place: int) -> None:
    if row["status"] != "ok":
        axes.text(1, place, row["status"], va="center", color=canvas.GREY, style="italic")
        return
    ratio, *ends = row["versus"].values
    color = styles_for([row["backend"]])[row["backend"]].color
    axes.plot(ends, [place] * 2, color=color, marker="|", markersize=9, linewidth=2)
    axes.plot(ratio, place, "o", color=color, markersize=5)
    is_left = ratio > 130
    axes.annotate(
        f"{seconds(row['median_s'])}, {shown_error(row):.0e}",
        (ends[not is_left], place),
        (-7 if is_left else 7, 0),
        textcoords="offset points",
        ha="right" if is_left else "left",
        va="center",
        fontsize="small",
        bbox={"color": "white", "pad": 1},
    )


if __name__ == "__main__":
    shutil.rmtree(PICTURES, ignore_errors=True)
    with canvas.theme():
        overview(PICTURES / "overview.png")
    for part, names in FROM_REPORTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_report(Path(scratch), evidence(part).runs, all_figures=True)
            for name in names:
                shutil.copy(Path(scratch, "figures", name), PICTURES)
