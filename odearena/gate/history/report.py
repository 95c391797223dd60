"""A history as tables: on the terminal, in history.md and in history.csv."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from odearena.base.files import write_atomically
from odearena.base.terminal import console, printable
from odearena.gate.history.timeline import History, Step
from odearena.gate.rules import CHECKS
from odearena.report.document import Table
from odearena.report.formats.markdown import escape, markdown_table
from odearena.report.formats.terminal import print_table
from odearena.store.formats import write_csv

NO_STEPS = "No measure has stepped."


def report_history(history: History, out: Path, figures: Mapping[str, Path]) -> None:
    write_csv(out / "history.csv", _values(history))
    terminal, blocks = console(), ["# odearena history", extent(history)]
    terminal.print(extent(history))
    tables = {"Runs": runs} if (runs := _runs(history)).rows else {}
    for title, table in (tables | {"Steps": _steps(history)}).items():
        terminal.print(title, style="bold")
        if not table.rows:
            terminal.print(NO_STEPS)
        else:
            print_table(terminal, table)
        terminal.print()
        blocks += [f"## {title}", markdown_table(table) if table.rows else NO_STEPS]
    for message in history.notes:
        terminal.print(printable(message))
        blocks.append(escape(message))
    blocks += [f"![{escape(name)}](figures/{file.name})" for name, file in figures.items()]
    write_atomically(out / "history.md", "\n\n".join(blocks) + "\n")


def extent(history: History) -> str:
    commits = sum(point.folder is None for point in history.points)
    counts = {"tracked commit": commits, "stored run": len(history.points) - commits}
    held = " and ".join(_counted(count, name) for name, count in counts.items() if count)
    dates = [point.date for point in history.points]
    span = f"from {min(dates):%Y-%m-%d} to {max(dates):%Y-%m-%d}"
    return f"The history has {_counted(len(history.rows), 'row')} over {held}, {span}."


def _counted(count: int, name: str) -> str:
    return f"{count:,} {name}{'s' * (count != 1)}"


def change_of(step: Step) -> str:
    finding = step.finding
    return f"{f'{finding.base} → {finding.head}' * bool(finding.base)} {finding.change}".strip()


def _runs(history: History) -> Table:
    cells = [
        {
            "run": str(number + 1),
            "started (UTC)": f"{point.date:%Y-%m-%d %H:%M}",
            "folder": point.folder,
            "changed": ", ".join(map(str, point.changed)),
        }
        for number, point in enumerate(history.points)
        if point.folder is not None
    ]
    return Table(cells)


def _steps(history: History) -> Table:
    def place(step: Step) -> dict[str, str]:
        if history.points[step.at].folder is not None:
            return {"run": str(step.at + 1), "commits": ""}
        since = f"{history.name(step.since)}.." * (step.length > 1)
        return {"run": "", "commits": since + history.name(step.at)}

    several = len({row_key.setting for row_key in history.rows}) > 1
    cells = [
        {
            **place(step),
            **{name: getattr(step.row_key, name) for name in ("problem", "backend", "measure")},
            "setting": step.row_key.setting * several,
            "check": step.finding.check,
            "verdict": step.verdict,
            "change": change_of(step),
            "changed with it": ", ".join(map(str, step.changed)),
        }
        for step in history.worst_first
    ]
    return Table(cells, optional=["run", "commits", "setting"])


def _values(history: History) -> pd.DataFrame:
    """A line for each row at each point."""
    marks: dict[tuple[int, object, bool], list[str]] = {}
    for step in history.steps:
        for number in range(step.since + 1, step.at + 1) if step.is_creep else [step.at]:
            marks.setdefault((number, step.row_key, step.is_creep), []).append(step.finding.check)
    lines = []
    for row_key, series in history.rows.items():
        for number, status in series.status.items():
            point = history.points[number]
            line = {"run": number + 1, "started": point.date.isoformat(), **row_key._asdict()}
            line["status"] = status
            line |= {x.column: series.values.get(x.name, {}).get(number) for x in CHECKS.values()}
            for column, is_creep in (("stepped", False), ("crept", True)):
                line[column] = " ".join(marks.get((number, row_key, is_creep), []))
            line["commit"] = point.commit
            for name in ("warm", "cold"):
                if ratio := series.ratios.get(name, {}).get(number):
                    columns = [f"{name}_ratio{end}" for end in ("", "_low", "_high", "_to")]
                    found = (*ratio[:3], history.points[ratio.origin].commit)
                    line |= zip(columns, found, strict=True)
            lines.append(line)
    return pd.DataFrame(lines)
