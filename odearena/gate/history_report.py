"""A history as tables and figures, on the terminal and in its folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from odearena.files import write_atomically
from odearena.gate.differences import differences
from odearena.gate.history import History, Step, level, started
from odearena.gate.rules import CHECKS, Check
from odearena.report.document import Table
from odearena.report.figures import canvas
from odearena.report.formats.markdown import escape, markdown_table
from odearena.report.formats.terminal import console, print_table, printable
from odearena.report.styles import Style, styles_for
from odearena.store.folder import safe_name, write_csv
from odearena.store.measurement import RowKey

_NO_STEPS = "No measure has stepped."
_RING: dict[str, Any] = {"marker": "o", "markersize": 15, "fillstyle": "none", "color": "black"}
_UNITS = {"time": " time (s)", "memory": " (MB; at least 1)"}
_ONLY_IF_STEPPED = ("loss_error", "peak_memory")
_MOST_TICKS = 6


def report_history(history: History, source: Path, out: Path, figures: Mapping[str, Path]) -> None:
    write_csv(out / "history.csv", _values(history))
    terminal, blocks = console(), ["# odearena history"]
    for title, table in {"Runs": _runs(history, source), "Steps": _steps(history)}.items():
        terminal.print(title, style="bold")
        if not table.rows:
            terminal.print(_NO_STEPS)
        else:
            print_table(terminal, table)
        terminal.print()
        blocks += [f"## {title}", markdown_table(table) if table.rows else _NO_STEPS]
    for message in history.skipped:
        terminal.print(printable(f"Skipped {message}"))
        blocks.append(escape(f"Skipped {message}"))
    blocks += [f"![{escape(name)}](figures/{file.name})" for name, file in figures.items()]
    write_atomically(out / "history.md", "\n\n".join(blocks) + "\n")


def _runs(history: History, source: Path) -> Table:
    runs = history.runs
    cells = [
        {
            "run": str(number + 1),
            "started (UTC)": f"{started(run):%Y-%m-%d %H:%M}",
            "folder": os.path.relpath(run.folder, source),
            "changed": ", ".join(map(str, differences(runs[number - 1], run))) if number else "",
        }
        for number, run in enumerate(runs)
    ]
    return Table(cells)


def _steps(history: History) -> Table:
    several = len({row_key.setting for row_key in history.rows}) > 1
    cells = [
        {
            "run": str(run + 1),
            **{name: getattr(row_key, name) for name in ("problem", "backend", "measure")},
            "setting": row_key.setting * several,
            "check": finding.check,
            "verdict": finding.verdict,
            "change": f"{finding.base} → {finding.head} {finding.change}".strip(),
            "changed with it": ", ".join(map(str, changed)),
        }
        for run, row_key, finding, changed in history.steps
    ]
    return Table(cells, optional=["setting"])


def _values(history: History) -> pd.DataFrame:
    """A line for each row of each run."""
    stepped: dict[tuple[int, object], list[str]] = {}
    for step in history.steps:
        stepped.setdefault((step.run, step.row_key), []).append(step.finding.check)
    return pd.DataFrame(
        {"run": number + 1, "started": history.runs[number].about["started"]}
        | row_key._asdict()
        | {"status": measurement.worst.status}
        | {check.column: level(check, measurement) for check in CHECKS.values()}
        | {"stepped": " ".join(stepped.get((number, row_key), []))}
        for row_key, series in history.rows.items()
        for number, measurement in series.items()
    )


def draw_history(history: History, folder: Path) -> dict[str, Path]:
    """Each figure's title and file."""
    groups: dict[str, list[RowKey]] = {}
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


def _figure(history: History, rows: list[RowKey], styles: dict[str, Style]) -> Figure | None:
    steps = [step for step in history.steps if step.row_key in rows]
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
                axes.plot(step.run + 1, by_row[step.row_key][step.run], **_RING)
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


def _series(history: History, row: RowKey, check: Check) -> Any:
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
