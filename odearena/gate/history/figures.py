"""Draws the pictures of history.md, one for each problem, measure and setting."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from odearena.base.files import free_name
from odearena.base.progress import Counters
from odearena.gate.history.timeline import Change, History
from odearena.gate.rules import CHECKS, Check
from odearena.model.arrays import Array
from odearena.report.figures import canvas
from odearena.report.styles import Style, styles_for
from odearena.store.folder import safe_name
from odearena.store.measurement import RowKey

_RING: dict[str, Any] = {"marker": "o", "markersize": 15, "fillstyle": "none", "color": "black"}
_UNITS = {"time": " time (s)", "memory": " (MB; at least 1)"}
_ONLY_IF_STEPPED = ("loss_error", "peak_memory", "rtol", "atol")
_MOST_TICKS = 6
_MOST_MARKERS = 25
_LONGEST_CAUSE = 46  # characters in a legend's entry


class _Panel(NamedTuple):
    """What one plot of a figure shows."""

    check: Check
    is_ratio: bool  # whether it shows tracked ratios, and not values as they were measured


def draw_history(history: History, folder: Path) -> dict[str, Path]:
    """Draws the figures into `folder`/figures, and gives each one's file by its title."""
    rows_by_title: dict[str, list[RowKey]] = {}
    for row in history.rows:
        rows_by_title.setdefault(f"{row.problem}: {row.measure}, {row.setting}", []).append(row)
    styles = styles_for(row.backend for row in history.rows)
    files = {}
    with canvas.theme(), Counters() as counters:
        for number, (title, rows) in enumerate(rows_by_title.items(), 1):
            counters.show("figures", number - 1, len(rows_by_title), "drawing")
            if figure := _figure(history, rows, styles):
                name = safe_name(f"{number}-{rows[0].problem}-{rows[0].measure}")
                files[title] = free_name(folder / "figures" / f"{name}.png")
                canvas.save(figure, title, files[title])
    return files


def _figure(history: History, rows: list[RowKey], styles: dict[str, Style]) -> Figure | None:
    """A plot for each check that those rows have. It is None if they have no values at all."""
    steps = [step for step in history.steps if step.row_key in rows]
    steps.sort(key=lambda step: step.at)
    panels = _panels(history, rows, {step.finding.check for step in steps})
    if not panels:
        return None
    figure, plots = canvas.panels(len(panels), size=(4.6, 3.3))
    spacing: dict[str, Any] = {"markevery": math.ceil(len(history.snapshots) / _MOST_MARKERS)}
    looks = {row: canvas.look(row.backend, styles) | spacing for row in rows}

    for axes, (panel, curves) in zip(plots, panels.items(), strict=True):
        for row, curve in curves.items():
            present = list(history.rows[row].status)
            x = np.add(present, 1)
            middle, low, high = curve[:, present]
            axes.plot(x, middle, **looks[row])
            if panel.is_ratio:
                axes.fill_between(x, low, high, color=looks[row]["color"], alpha=0.15, linewidth=0)
        for step in steps:
            axes.axvline(step.at + 0.5, color=canvas.GREY, linestyle=":", linewidth=1)
            if step.finding.check == panel.check.name:
                axes.plot(step.at + 1, curves[step.row_key][0, step.at], **_RING)
        _label_values(axes, panel, np.ravel(list(curves.values())))
        _label_snapshots(axes, history)

    handles = [Line2D([], [], **looks[row]) for row in rows]
    return canvas.with_legend(figure, [*handles, *_step_handles(history, steps)])


def _panels(
    history: History, rows: list[RowKey], stepped_checks: set[str]
) -> dict[_Panel, dict[RowKey, Array]]:
    """The panels that have something to show, each with the curve of every row."""
    panels = {}
    for check in CHECKS.values():
        if check.name in _ONLY_IF_STEPPED and check.name not in stepped_checks:
            continue
        for panel in (_Panel(check, is_ratio=True), _Panel(check, is_ratio=False)):
            curves = {row: _curve(history, row, panel) for row in rows}
            if np.isfinite(list(curves.values())).any():
                panels[panel] = curves
    return panels


def _curve(history: History, row: RowKey, panel: _Panel) -> Array:
    """The value and the two ends of its interval, in shape (3, snapshots), with NaN for none."""
    check = panel.check
    curve = np.full((3, len(history.snapshots)), np.nan)
    ratios = history.rows[row].ratios.get(check.name, {})
    least = 1 if check.group in ("memory", "work") else 1e-17  # a log axis has no place for 0
    for number, value in history.rows[row].values.get(check.name, {}).items():
        ratio = ratios.get(number)
        if panel.is_ratio and ratio:
            curve[:, number] = ratio.value, ratio.low, ratio.high
        elif not panel.is_ratio and not ratio:
            curve[:, number] = max(value, least)
    return curve


def _label_values(axes: Axes, panel: _Panel, values: Array) -> None:
    check = panel.check
    if panel.is_ratio:
        axes.set(yscale="log", ylabel=f"{check.name} time, as a ratio")
        axes.yaxis.set_major_locator(MaxNLocator(_MOST_TICKS))
        axes.yaxis.set_major_formatter(StrMethodFormatter("×{x:g}"))
    else:
        axes.set(yscale="log", ylim=canvas.decades(values[np.isfinite(values)]))
        axes.set_ylabel(check.name.replace("_", " ") + _UNITS.get(check.group, ""))


def _label_snapshots(axes: Axes, history: History) -> None:
    snapshots = history.snapshots
    ticks = range(0, len(snapshots), math.ceil(len(snapshots) / _MOST_TICKS))
    labels = [f"{number + 1}\n{snapshots[number].date:%m-%d}" for number in ticks]
    axes.set_xticks([number + 1 for number in ticks], labels)
    kinds = dict.fromkeys("run" if snapshot.is_run else "commit" for snapshot in snapshots)
    axes.set(xlabel=f"{' or '.join(kinds)}, and its day", xlim=(0.5, len(snapshots) + 0.5))


def _step_handles(history: History, steps: list[Change]) -> list[Line2D]:
    """The legend's entries for the ring, and for the causes of the latest steps."""
    if not steps:
        return []
    handles = [Line2D([], [], label="a step", linestyle="", **_RING)]
    one_for_each_snapshot = list({step.at: step for step in steps}.values())
    for step in one_for_each_snapshot[-_MOST_TICKS:]:
        label = _cause(history, step)
        handles.append(Line2D([], [], label=label, color=canvas.GREY, linestyle=":"))
    return handles


def _cause(history: History, step: Change) -> str:
    if step.is_creep:
        cause = "creep ends here"
    else:
        changed = ", ".join(f"{difference.name} {difference.head}" for difference in step.changed)
        cause = history.snapshots[step.at].subject or changed or "nothing recorded has changed"
    return canvas.literal(f"{history.name(step.at)}: {cause}", _LONGEST_CAUSE)
