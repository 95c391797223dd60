"""A history as tables, on the terminal and in its folder."""

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from odearena.compare.checks import CHECKS
from odearena.compare.differences import differences
from odearena.compare.history import History, level, started
from odearena.files import write_atomically
from odearena.report.formats.markdown import escape, markdown_table
from odearena.report.formats.terminal import console, print_table, printable
from odearena.report.tables.table import Table
from odearena.results.folder import write_csv

_NO_STEPS = "No measure has stepped."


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
        blocks += [
            f"## {title}",
            markdown_table(table) if table.rows else _NO_STEPS,
        ]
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
    several = len({question.setting for question in history.rows}) > 1
    cells = [
        {
            "run": str(run + 1),
            **{name: getattr(question, name) for name in ("problem", "backend", "measure")},
            "setting": question.setting * several,
            "check": finding.check,
            "verdict": finding.verdict,
            "change": f"{finding.base} → {finding.head} {finding.change}".strip(),
            "changed with it": ", ".join(map(str, changed)),
        }
        for run, question, finding, changed in history.steps
    ]
    return Table(cells, optional=["setting"])


def _values(history: History) -> pd.DataFrame:
    """A line for each row of each run."""
    stepped: dict[tuple[int, object], list[str]] = {}
    for step in history.steps:
        stepped.setdefault((step.run, step.question), []).append(step.finding.check)
    return pd.DataFrame(
        {"run": number + 1, "started": history.runs[number].about["started"]}
        | question._asdict()
        | {"status": measurement.worst.status}
        | {check.column: level(check, measurement) for check in CHECKS.values()}
        | {"stepped": " ".join(stepped.get((number, question), []))}
        for question, series in history.rows.items()
        for number, measurement in series.items()
    )
