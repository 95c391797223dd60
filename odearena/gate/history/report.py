"""Shows a history as tables: on the terminal, in history.md and in history.csv."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from odearena.base.files import write_atomically
from odearena.base.terminal import console, printable
from odearena.gate.history.timeline import Change, History, Series
from odearena.gate.rules import CHECKS
from odearena.report.document import Table
from odearena.report.formats.markdown import escape, markdown_table
from odearena.report.formats.terminal import print_table
from odearena.store.formats import write_csv
from odearena.store.measurement import RowKey

NO_STEPS = "No measure has stepped."


def report_history(history: History, out: Path, figures: Mapping[str, Path]) -> None:
    """Prints the tables and writes both files. `figures` has each picture's file by its title."""
    write_csv(out / "history.csv", _csv_table(history))
    tables = {}
    if any(snapshot.is_run for snapshot in history.snapshots):
        tables["Runs"] = _runs_table(history)
    tables["Steps"] = _steps_table(history)
    _print(history, tables)

    blocks = ["# odearena history", extent(history)]
    for title, table in tables.items():
        blocks.append(f"## {title}")
        blocks.append(markdown_table(table) if table.rows else NO_STEPS)
    blocks += [escape(note) for note in history.notes]
    blocks += [f"![{escape(title)}](figures/{file.name})" for title, file in figures.items()]
    write_atomically(out / "history.md", "\n\n".join(blocks) + "\n")


def extent(history: History) -> str:
    """A sentence on how much the history holds."""
    runs = sum(snapshot.is_run for snapshot in history.snapshots)
    counts = {"tracked commit": len(history.snapshots) - runs, "stored run": runs}
    held = " and ".join(_counted(count, noun) for noun, count in counts.items() if count)
    dates = [snapshot.date for snapshot in history.snapshots]
    span = f"from {min(dates):%Y-%m-%d} to {max(dates):%Y-%m-%d}"
    return f"The history has {_counted(len(history.rows), 'row')} over {held}, {span}."


def change_of(step: Change) -> str:
    """The values before and after the step, if it has any, and their ratio, if it has one."""
    finding = step.finding
    if not finding.base:
        return finding.change
    return f"{finding.base} → {finding.head} {finding.change}".strip()


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _print(history: History, tables: Mapping[str, Table]) -> None:
    terminal = console()
    terminal.print(extent(history))
    for title, table in tables.items():
        terminal.print(title, style="bold")
        if table.rows:
            print_table(terminal, table)
        else:
            terminal.print(NO_STEPS)
        terminal.print()
    for note in history.notes:
        terminal.print(printable(note))


def _runs_table(history: History) -> Table:
    lines = [
        {
            "run": str(number + 1),
            "started (UTC)": f"{snapshot.date:%Y-%m-%d %H:%M}",
            "folder": snapshot.folder,
            "changed": ", ".join(map(str, snapshot.changed)),
        }
        for number, snapshot in enumerate(history.snapshots)
        if snapshot.folder is not None
    ]
    return Table(lines)


def _steps_table(history: History) -> Table:
    shows_settings = history.has_several_settings
    lines = []
    for step in history.worst_first:
        is_at_run = history.snapshots[step.at].is_run
        lines.append(
            {
                "run": str(step.at + 1) if is_at_run else "",
                "commits": "" if is_at_run else _commit_range(history, step),
                "problem": step.row_key.problem,
                "backend": step.row_key.backend,
                "measure": step.row_key.measure,
                "setting": step.row_key.setting if shows_settings else "",
                "check": step.finding.check,
                "verdict": step.verdict,
                "change": change_of(step),
                "changed with it": ", ".join(map(str, step.changed)),
            }
        )
    return Table(lines, optional=["run", "commits", "setting"])


def _commit_range(history: History, step: Change) -> str:
    if step.length > 1:
        return f"{history.name(step.since)}..{history.name(step.at)}"
    return history.name(step.at)


def _csv_table(history: History) -> pd.DataFrame:
    """A line for each row at each snapshot."""
    stepped: dict[tuple[RowKey, int], list[str]] = defaultdict(list)
    crept: dict[tuple[RowKey, int], list[str]] = defaultdict(list)
    for step in history.steps:
        if step.is_creep:
            for number in range(step.since + 1, step.at + 1):
                crept[step.row_key, number].append(step.finding.check)
        else:
            stepped[step.row_key, step.at].append(step.finding.check)

    lines = []
    for row_key, series in history.rows.items():
        for number, status in series.status.items():
            snapshot = history.snapshots[number]
            values = {
                check.column: series.values.get(check.name, {}).get(number)
                for check in CHECKS.values()
            }
            lines.append(
                {
                    "run": number + 1,
                    "started": snapshot.date.isoformat(),
                    **row_key._asdict(),
                    "status": status,
                    **values,
                    "stepped": " ".join(stepped[row_key, number]),
                    "crept": " ".join(crept[row_key, number]),
                    "commit": snapshot.commit,
                    **_ratio_columns(history, series, number),
                }
            )
    return pd.DataFrame(lines)


def _ratio_columns(history: History, series: Series, number: int) -> dict[str, float | str]:
    columns: dict[str, float | str] = {}
    for name in ("warm", "cold"):
        if ratio := series.ratios.get(name, {}).get(number):
            columns[f"{name}_ratio"] = ratio.value
            columns[f"{name}_ratio_low"] = ratio.low
            columns[f"{name}_ratio_high"] = ratio.high
            columns[f"{name}_ratio_to"] = history.snapshots[ratio.origin].commit
    return columns
