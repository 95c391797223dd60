"""What all figures share: each backend's look, panels, the legend, and saving."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from PIL import Image

from odearena.base.files import write_atomically
from odearena.base.terminal import printable
from odearena.report.styles import Style

GREY = "0.35"
DOTS: dict[str, Any] = {"color": "0.45", "alpha": 0.7, "linewidth": 0, "zorder": 1.9}
MOST_PANELS = 12
_LEGEND_ROW_IN = 0.22
_DPI = 120


def look(backend: str, styles: dict[str, Style]) -> dict[str, Any]:
    """Matplotlib's options for the backend's line."""
    color, marker = styles[backend]
    size = {"*": 12, "s": 6.5, "D": 6.5}.get(marker, 8)
    edge = {"markeredgecolor": "white", "markeredgewidth": 0.5, "linewidth": 1.2}
    return {"color": color, "marker": marker, "markersize": size, "label": literal(backend), **edge}


def curve_look(backend: str, styles: dict[str, Style], turn: float, every: int) -> dict[str, Any]:
    """Right answers coincide, so each has its markers in other places. `turn` is from 0 to 1."""
    step = max(every, 1)
    return look(backend, styles) | {"markevery": (int(turn * step), step)}


def data_key() -> Line2D:
    return Line2D([], [], label="data", marker="o", markersize=4, **DOTS)


@contextmanager
def theme() -> Iterator[None]:
    with sns.axes_style("whitegrid"), sns.plotting_context("notebook", 0.9):
        yield


def panels(
    count: int, size: tuple[float, float] = (4.0, 3.2), across: int | None = None
) -> tuple[Figure, list[Axes]]:
    across = across or (2 if count == 4 else min(count, 3))
    down = math.ceil(count / across)
    figure = Figure((max(size[0] * across, 6.0), size[1] * down + 0.9), layout="constrained")
    return figure, [figure.add_subplot(down, across, k + 1) for k in range(count)]


def with_legend(figure: Figure, handles: list[Any]) -> Figure:
    for axes in figure.axes:  # seaborn adds its own, over the data
        if own := axes.get_legend():
            own.remove()
    longest = max(len(str(handle.get_label())) for handle in handles)
    across = max(1, int(figure.get_figwidth() / (0.085 * min(longest, 40) + 0.7)))
    # The plots keep their size, however many rows the legend has.
    lines = 1 + (longest > 40)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_IN * lines * (len(handles) // across))
    figure.legend(handles=handles, loc="outside lower center", ncols=across, frameon=False)
    return figure


def decades(values: Any) -> tuple[float, float]:
    """Limits at whole powers of ten, so that a log axis has labelled ticks."""
    low, high = np.clip(np.log10([np.min(values), np.max(values)]), -200, 200)
    margin = 0.05 + 0.03 * (high - low)
    return 10 ** np.floor(low - margin), 10 ** np.ceil(high + margin)


def literal(text: str, width: int = 40) -> str:
    """Matplotlib would read what is between dollar signs as mathematics."""
    return textwrap.fill(printable(text), width, max_lines=2, placeholder="…").replace("$", r"\$")


def save(figure: Figure, title: str, file: Path) -> None:
    figure.suptitle(literal(title, int(10 * figure.get_figwidth())))
    for axis in (each for axes in figure.axes for each in (axes.xaxis, axes.yaxis)):
        axis.set_minor_locator(NullLocator())  # unseen in this style, and most of the time to draw
    write_figure(figure, file)


def write_figure(figure: Figure, file: Path) -> None:
    picture, kind = io.BytesIO(), file.suffix[1:].lower()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        if kind == "png":
            _with_palette(figure).save(picture, kind)
        else:
            figure.savefig(picture, format=kind, dpi=_DPI)
    write_atomically(file, picture.getvalue())


def _with_palette(figure: Figure) -> Image.Image:
    """A palette cuts the file to a third, which matters in a page that is forwarded."""
    figure.set_dpi(_DPI)
    pixels: Any = FigureCanvasAgg(figure)
    pixels.draw()
    image = Image.fromarray(np.asarray(pixels.buffer_rgba())).convert("RGB")
    return image.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
