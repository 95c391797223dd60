"""What all figures share: each backend's look, panels, the legend, and saving."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from odearena.files import write_atomically

GREY = "0.35"
DOTS: dict[str, Any] = {"color": "black", "alpha": 0.6, "linewidth": 0, "zorder": 3}
MOST_PANELS = 12
_MARKERS = "osD^vP<>phd*H"  # 13, against 10 colours, so that no pair repeats
_DASHES = ((4, 0), (3, 1.5), (1, 1.5), (8, 2, 2, 2))
_WIDTHS = (5.0, 3.6, 2.4, 1.2, 1.8, 1.0)


@dataclass(frozen=True)
class Style:
    color: Any
    marker: str
    dashes: tuple[float, ...]
    width: float


def styles_for(names: Iterable[str]) -> dict[str, Style]:
    options = (sns.color_palette("colorblind"), _MARKERS, _DASHES, _WIDTHS)
    looks = zip(*map(cycle, options), strict=False)
    return {name: Style(*look) for name, look in zip(dict.fromkeys(names), looks, strict=False)}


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
    figure.legend(handles=handles, loc="outside lower center", ncols=across, frameon=False)
    return figure


def decades(values: Any) -> tuple[float, float]:
    """Limits at whole powers of ten, so that a log axis has labelled ticks."""
    low, high = np.clip(np.log10([values.min(), values.max()]), -200, 200)
    margin = 0.05 + 0.03 * (high - low)
    return 10 ** np.floor(low - margin), 10 ** np.ceil(high + margin)


def literal(text: str, width: int = 40) -> str:
    """Matplotlib would read what is between dollar signs as mathematics."""
    return textwrap.fill(text, width, max_lines=2).replace("$", r"\$")


def save(figure: Figure, title: str, file: Path) -> None:
    figure.suptitle(literal(title, int(10 * figure.get_figwidth())))
    write_figure(figure, file)


def write_figure(figure: Figure, file: Path) -> None:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(picture, format=file.suffix[1:].lower(), dpi=120)
    write_atomically(file, picture.getvalue())
