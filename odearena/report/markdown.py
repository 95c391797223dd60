"""report.md."""

import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

import pandas as pd

from odearena.files import write_atomically
from odearena.report.cells import Comparison
from odearena.report.tables import LEGEND, TEXT_COLUMNS, comparisons, setting
from odearena.report.terminal import printable
from odearena.results.store import Run


def escape(text: str) -> str:
    return re.sub(
        r"[\\`*_\[\]<>|$&~#@!]|:(?=//)|^[-+]", r"\\\g<0>", printable(" ".join(text.split()))
    )


def markdown_table(cells: pd.DataFrame, left: Collection[str]) -> str:
    sides = ["left" if name in left else "right" for name in cells.columns]
    safe = cells.map(escape).rename(columns=escape)
    return safe.to_markdown(index=False, disable_numparse=True, colalign=sides)


def write_markdown(run: Run, figures: Mapping[str, Mapping[str, Path]]) -> None:
    """`figures` has, for each problem, each figure's caption and file."""
    command = f"Command: {shlex.join(run.about['command'])}"
    facts = [f"Started: {run.about['started']}", command, *setting(run)]
    blocks = ["# odearena run", "\n".join(f"- {escape(line)}" for line in facts), escape(LEGEND)]
    by_subject: dict[str, list[Comparison]] = {}
    for comparison in comparisons(run):
        by_subject.setdefault(comparison.problem, []).append(comparison)
    for subject, group in by_subject.items():
        description = run.about["problems"].get(subject, {}).get("description", "")
        blocks += [f"## {escape(subject)}", escape(description)]
        for comparison in group:
            blocks += [
                f"### {comparison.title}",
                markdown_table(comparison.cells, TEXT_COLUMNS),
                "\n".join(f"- {escape(reason)}" for reason in comparison.reasons),
            ]
        for caption, file in figures.get(subject, {}).items():
            blocks.append(f"![{caption}]({file.relative_to(run.folder).as_posix()})")
    write_atomically(run.folder / "report.md", "\n\n".join(filter(None, blocks)) + "\n")
