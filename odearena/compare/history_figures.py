"""A history's figures: one for each problem, measure and setting, with a panel for each check."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from odearena.compare.checks import CHECKS, Check
from odearena.compare.history import History, Step, level, started
from odearena.report.figures import canvas
from odearena.report.styles import Style, styles_for
from odearena.results.folder import safe_name
from odearena.results.measurement import Question

_RING: dict[str, Any] = {"marker": "o", "markersize": 15, "fillstyle": "none", "color": "black"}
_UNITS = {"time": " time (s)", "memory": " (MB; at least 1)"}
_ONLY_IF_STEPPED = ("loss_error", "peak_memory")
_MOST_TICKS = 6


def draw_history(history: History, folder: Path) -> dict[str, Path]:
    """Each figure's title and file."""
    groups: dict[str, list[Question]] = {}
    for row in history.rows:
        groups.setdefault(f"{row.problem}: {row.measure}, {row.setting}", []).append(row)
    styles, files = styles_for(row.backend for row in history.rows), {}
    with canvas.theme():
        for number, (title, rows) in enumerate(groups.items(), 1):
            if figure := _figure(history, rows, styles):
                name = safe_name(f"{number}-{rows[0].problem}-{rows[0].measure}")
                files[title] = folder / "figures" / f"{name}.png"
                canvas.save(figure, title, files[title])
    return files


def _figure(history: History, rows: list[Question], styles: dict[str, Style]) -> Figure | None:
    steps = [step for step in history.steps if step.question in rows]
    stepped = {step.finding.check for step in steps}
    values = {
        check: {row: _series(history, row, check) for row in rows}
        for check in CHECKS.values()
        if check.name not in _ONLY_IF_STEPPED or check.name in stepped
    }
    values = {check: each for check, each in values.items() if np.isfinite([*each.values()]).any()}
    if not values:
        return None
    figure, plots = canvas.panels(len(values), size=(4.6, 3.3))
    looks = {row: canvas.look(row.backend, styles) for row in rows}
    for axes, (check, by_row) in zip(plots, values.items(), strict=True):
        for row, series in by_row.items():
            present = list(history.rows[row])
            axes.plot(np.add(present, 1), series[present], **looks[row])
        for step in steps:
            axes.axvline(step.run + 0.5, color=canvas.GREY, linestyle=":", linewidth=1)
            if step.finding.check == check.name:
                axes.plot(step.run + 1, by_row[step.question][step.run], **_RING)
        known = np.ravel([*by_row.values()])
        axes.set(yscale="log", ylim=canvas.decades(known[np.isfinite(known)]))
        axes.set_ylabel(check.name.replace("_", " ") + _UNITS.get(check.group, ""))
        _label_runs(axes, history)
    handles = [Line2D([], [], **looks[row]) for row in rows]
    if steps:
        handles.append(Line2D([], [], label="a step", linestyle="", **_RING))
    for step in [*{step.run: step for step in steps}.values()][-_MOST_TICKS:]:
        handles.append(Line2D([], [], label=_cause(step), color=canvas.GREY, linestyle=":"))
    return canvas.with_legend(figure, handles)


def _series(history: History, row: Question, check: Check) -> Any:
    """By run, with NaN where there is no value. A log axis has no place for 0."""
    series = np.full(len(history.runs), np.nan)
    for number, measurement in history.rows[row].items():
        if (value := level(check, measurement)) is not None:
            series[number] = max(value, 1 if check.group in ("memory", "work") else 1e-17)
    return series


def _label_runs(axes: Axes, history: History) -> None:
    count = len(history.runs)
    ticks = range(0, count, -(-count // _MOST_TICKS))
    labels = [f"{k + 1}\n{started(history.runs[k]):%m-%d}" for k in ticks]
    axes.set_xticks([k + 1 for k in ticks], labels)
    axes.set(xlabel="run, and its day", xlim=(0.5, count + 0.5))


def _cause(step: Step) -> str:
    changed = ", ".join(f"{each.name} {each.head}" for each in step.changed)
    return canvas.literal(f"run {step.run + 1}: {changed or 'nothing recorded has changed'}", 46)
