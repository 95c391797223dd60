"""A study on the terminal and in report.md."""

import shlex
from typing import Any

import pandas as pd

from odearena.files import write_atomically
from odearena.report.markdown import escape, markdown_table
from odearena.report.terminal import console, print_table, printable
from odearena.results.study import Study

_TEXT = ("backend", "status", "quantity", "intervals", "varied")


def report_study(study: Study) -> None:
    from odearena.report.study_figures import draw_study  # seaborn is slow to import

    about, out = study.about, console()
    name = about["problem"]["name"]
    blocks = [f"# {escape(name)}: {about['kind']} study", escape(shlex.join(about["command"]))]
    for key, title in about["shown"].items():
        if (table := study.tables.get(key)) is None:
            continue
        cells = pd.DataFrame(
            {
                column.replace("_", " ") if " " not in column else column: [
                    _cell(column, value) for value in table[column]
                ]
                for column in table.columns.drop("reason", errors="ignore")
            }
        )
        reasons = [
            f"{r['backend']}: {r['reason']}" for r in table.to_dict("records") if r.get("reason")
        ]
        out.print()
        out.print(printable(f"{name}: {title}"), style="bold")
        print_table(out, cells, _TEXT)
        for reason in reasons:
            out.print(printable(f"  {reason}"))
        blocks += [f"## {title}", markdown_table(cells, _TEXT), *map(escape, reasons)]
    out.print()
    for note in about["notes"]:
        out.print(printable(note), style="dim")
    blocks += map(escape, about["notes"])
    blocks += [f"![{caption}](figures/{file.name})" for caption, file in draw_study(study).items()]
    write_atomically(study.folder / "report.md", "\n\n".join(blocks) + "\n")


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, str):
        return value
    if column.endswith("%") or column == "calibration_error":
        return f"{value:.1%}"
    if column.endswith("error"):
        return f"{100 * value:.3g}%" if value < 10 else f"{value:.0%}"
    counts = ("fits", "ok", "datasets", "lost", "inaccurate", "members")
    exact = column in ("estimate", "lower", "upper", "truth", "value", *counts)
    return f"{value:.6g}" if exact else f"{value:.3g}"
