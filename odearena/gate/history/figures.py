"""The pictures of history.md: one for each problem, measure and setting."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from odearena.base.files import free_name
from odearena.base.progress import Counters
from odearena.gate.history.timeline import History, Step
from odearena.gate.rules import CHECKS, Check
from odearena.report.figures import canvas
from odearena.report.styles import Style, styles_for
from odearena.store.folder import safe_name
from odearena.store.measurement import RowKey

_RING: dict[str, Any] = {"marker": "o", "markersize": 15, "fillstyle": "none", "color": "black"}
_UNITS = {"time": " time (s)", "memory": " (MB; at least 1)"}
_ONLY_IF_STEPPED = ("loss_error", "peak_memory")
_MOST_TICKS, _MOST_MARKERS = 6, 25


class _Panel(NamedTuple):
    check: Check
    is_ratio: bool


def draw_history(history: History, folder: Path) -> dict[str, Path]:
    """Each figure's title and file."""
    groups: dict[str, list[RowKey]] = {}
    for row in history.rows:
        groups.setdefault(f"{row.problem}: {row.measure}, {row.setting}", []).append(row)
    styles, files = styles_for(row.backend for row in history.rows), {}
    with canvas.theme(), Counters() as counters:
        for number, (title, rows) in enumerate(groups.items(), 1):
            counters.show("figures", number - 1, len(groups), "drawing")
            if figure := _figure(history, rows, styles):
                name = safe_name(f"{number}-{rows[0].problem}-{rows[0].measure}")
                files[title] = free_name(folder / "figures" / f"{name}.png")
                canvas.save(figure, title, files[title])
    return files


def _figure(history: History, rows: list[RowKey], styles: dict[str, Style]) -> Figure | None:
    steps = sorted((step for step in history.steps if step.row_key in rows), key=lambda x: x.at)
    stepped = {step.finding.check for step in steps}
    panels = [
        _Panel(check, is_ratio)
        for check in CHECKS.values()
        for is_ratio in (True, False)
        if check.name not in _ONLY_IF_STEPPED or check.name in stepped
    ]
    values = {panel: {row: _series(history, row, panel) for row in rows} for panel in panels}
    values = {panel: each for panel, each in values.items() if np.isfinite([*each.values()]).any()}
    if not values:
        return None
    figure, plots = canvas.panels(len(values), size=(4.6, 3.3))
    every: dict[str, Any] = {"markevery": -(-len(history.points) // _MOST_MARKERS)}
    looks = {row: canvas.look(row.backend, styles) | every for row in rows}
    for axes, ((check, is_ratio), by_row) in zip(plots, values.items(), strict=True):
        for row, series in by_row.items():
            present = list(history.rows[row].status)
            x, (middle, low, high) = np.add(present, 1), series[:, present]
            axes.plot(x, middle, **looks[row])
            if is_ratio:
                axes.fill_between(x, low, high, color=looks[row]["color"], alpha=0.15, linewidth=0)
        for step in steps:
            axes.axvline(step.at + 0.5, color=canvas.GREY, linestyle=":", linewidth=1)
            if step.finding.check == check.name:
                axes.plot(step.at + 1, by_row[step.row_key][0, step.at], **_RING)
        known = np.ravel([*by_row.values()])
        if is_ratio:
            axes.set(yscale="log", ylabel=f"{check.name} time, as a ratio")
            axes.yaxis.set_major_locator(MaxNLocator(_MOST_TICKS))
            axes.yaxis.set_major_formatter(StrMethodFormatter("×{x:g}"))
        else:
            axes.set(yscale="log", ylim=canvas.decades(known[np.isfinite(known)]))
            axes.set_ylabel(check.name.replace("_", " ") + _UNITS.get(check.group, ""))
        _label_points(axes, history)
    handles = [Line2D([], [], **looks[row]) for row in rows]
    if steps:
        handles.append(Line2D([], [], label="a step", linestyle="", **_RING))
    for step in [*{step.at: step for step in steps}.values()][-_MOST_TICKS:]:
        handles.append(
            Line2D([], [], label=_cause(history, step), color=canvas.GREY, linestyle=":")
        )
    return canvas.with_legend(figure, handles)


def _series(history: History, row: RowKey, panel: _Panel) -> Any:
    """The value and its interval by point, with NaN where there is none."""
    series, (check, is_ratio) = np.full((3, len(history.points)), np.nan), panel
    ratios = history.rows[row].ratios.get(check.name, {})
    for number, value in history.rows[row].values.get(check.name, {}).items():
        if is_ratio and number in ratios:
            series[:, number] = ratios[number][:3]
        elif not is_ratio and number not in ratios:  # a log axis has no place for 0
            series[:, number] = max(value, 1 if check.group in ("memory", "work") else 1e-17)
    return series


def _label_points(axes: Axes, history: History) -> None:
    count = len(history.points)
    ticks = range(0, count, -(-count // _MOST_TICKS))
    labels = [f"{k + 1}\n{history.points[k].date:%m-%d}" for k in ticks]
    axes.set_xticks([k + 1 for k in ticks], labels)
    kinds = dict.fromkeys("commit" if each.folder is None else "run" for each in history.points)
    axes.set(xlabel=f"{' or '.join(kinds)}, and its day", xlim=(0.5, count + 0.5))


def _cause(history: History, step: Step) -> str:
    changed = ", ".join(f"{each.name} {each.head}" for each in step.changed)
    cause = "creep ends here" if step.is_creep else history.points[step.at].subject or changed
    text = f"{history.name(step.at)}: {cause or 'nothing recorded has changed'}"
    return canvas.literal(text, 46)
