"""Shows a judgement on the terminal, as Markdown and as JSON."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from odearena.base.terminal import console, printable
from odearena.gate.verdict import LEVEL, ORDER, Finding, Judgement, RowVerdict
from odearena.report.document import Table
from odearena.report.formats.markdown import escape, markdown_table
from odearena.report.formats.terminal import print_table
from odearena.store.columns import ERROR_OF
from odearena.store.variables import about_added

_TEXT_COLUMNS = ("verdict", "problem", "backend", "measure", "setting", "status")
_OPTIONAL_COLUMNS = ("setting", "status", "warm", "warm ×", "cold ×", "error")  # shown if not empty
_TITLE_OF_KIND = {
    "version": "Versions",
    "commit": "Code",
    "flag": "Flags",
    "hardware": "Hardware",
    "problem": "Problems",
}
_MOST_ROWS = 100  # in Markdown, so that it fits into a comment on a pull request
_LEGEND = (
    f"× is head over base, with its {LEVEL:.0%} interval; in round brackets, it is not gated. "
    "n: processes on each side. A time has regressed if it is beyond its threshold, and beyond the "
    "noise of all rows together. It is inconclusive if a slowdown beyond the threshold is neither "
    "shown nor ruled out."
)
_LINKED_BY_GITHUB = re.compile(
    r"\\[@#]"  # the start of an @name or a #number, as Markdown has escaped it
    r"|:(?=[\w\\+-]*[a-z+][\w\\+-]*:)"  # that of an :emoji:
    r"|(?i:www(?=\.)|GH(?=-\d))"  # that of an address, or of GH-123
)
_WORD_JOINER = "&#8288;"


def print_judgement(judgement: Judgement, fail_on: str) -> None:
    out = console()
    rows = _worst_first(judgement)
    out.print(judgement.headline(fail_on), style="bold")
    print_table(out, _table(rows, rows))
    out.print()
    for line in _details(rows):
        out.print(printable(line))
    out.print(_LEGEND, style="dim")
    for line in _context(judgement):
        out.print(printable(line))
    for warning in judgement.warnings:
        out.print(printable(f"Warning: {warning}"), style="bold yellow")
    out.print(judgement.headline(fail_on), style="bold")  # again, for the end of a CI job's log


def as_markdown(judgement: Judgement, fail_on: str) -> str:
    """A comment for a pull request, in which the unchanged rows are folded away."""
    rows = _worst_first(judgement)
    shown = rows[:_MOST_ROWS]
    notable = [row for row in shown if row.verdict != "unchanged"]
    unchanged = [row for row in shown if row.verdict == "unchanged"]

    blocks = [f"## odearena: {judgement.headline(fail_on)}"]
    blocks += [f"> **Warning:** {escape(warning)}" for warning in judgement.warnings]
    if notable:
        blocks.append(markdown_table(_table(notable, rows)))
    blocks.append("\n".join(f"- {escape(line)}" for line in _details(shown)))
    if unchanged:
        blocks.append(f"<details><summary>{len(unchanged)} unchanged</summary>")
        blocks.append(markdown_table(_table(unchanged, rows)))
        blocks.append("</details>")
    if len(rows) > len(shown):
        blocks.append(f"{len(rows) - len(shown)} more rows are left out; the worst come first.")
    blocks += [escape(line) for line in _context(judgement)]
    blocks.append(f"<sub>{escape(_LEGEND)}</sub>")
    return for_a_comment(blocks)


def for_a_comment(blocks: Sequence[str]) -> str:
    """Joins blocks of Markdown into a text in which GitHub makes no links of its own.

    GitHub looks for @names, #numbers and :emoji: after it has removed Markdown's escapes. An
    invisible word joiner keeps it from finding them.
    """
    text = "\n\n".join(filter(None, blocks)) + "\n"
    return _LINKED_BY_GITHUB.sub(rf"\g<0>{_WORD_JOINER}", text)


def as_json(judgement: Judgement, fail_on: str) -> dict[str, Any]:
    return {
        "passed": judgement.passed(fail_on),
        "counts": judgement.counts,
        "unresolved": judgement.unresolved,
        "could_miss": {check: judgement.could_miss(check) for check in ("warm", "cold")},
        "rows": [_row_json(row) for row in judgement.rows],
        "differences": [difference._asdict() for difference in judgement.differences],
        "added_flags": judgement.added,
        "notes": judgement.notes,
        "warnings": judgement.warnings,
    }


def _row_json(row: RowVerdict) -> dict[str, Any]:
    return {
        **row.row_key._asdict(),
        "verdict": row.verdict,
        "processes": row.processes,
        "checks": {name: asdict(finding) for name, finding in row.findings.items()},
    }


def _worst_first(judgement: Judgement) -> list[RowVerdict]:
    return sorted(judgement.rows, key=lambda row: ORDER.index(row.verdict))


def _table(rows: Sequence[RowVerdict], all_rows: Sequence[RowVerdict]) -> Table:
    """A table of `rows`. It shows their settings if those differ anywhere in `all_rows`."""
    settings_differ = len({row.row_key.setting for row in all_rows}) > 1
    lines = []
    for row in rows:
        row_key = row.row_key
        status = row.findings["status"]
        lines.append(
            {
                "verdict": row.verdict,
                "problem": row_key.problem,
                "backend": row_key.backend,
                "measure": row_key.measure,
                "setting": row_key.setting if settings_differ else "",
                "status": "" if status.base == status.head == "ok" else _values(status),
                "warm": _values(row.findings.get("warm")),
                "warm ×": _ratio(row.findings.get("warm")),
                "cold ×": _ratio(row.findings.get("cold")),
                "error": _values(row.findings.get(ERROR_OF[row_key.measure])),
                "n": "/".join(map(str, dict.fromkeys(row.processes))),
            }
        )
    return Table(lines, _TEXT_COLUMNS, _OPTIONAL_COLUMNS)


def _values(finding: Finding | None) -> str:
    """The base's value and the head's, or only one if they read the same."""
    if finding is None:
        return ""
    if finding.base == finding.head:
        return finding.head
    return f"{finding.base} → {finding.head}"


def _ratio(finding: Finding | None) -> str:
    if finding is None:
        return ""
    ratio = finding.change.removeprefix("×")  # which the column's heading has
    return ratio if finding.gated else f"({ratio})"


def _details(rows: Sequence[RowVerdict]) -> Iterator[str]:
    """A line for each row about which there is more to say than the table does."""
    for row in rows:
        remarks = []
        for finding in row.notable:
            is_in_table = finding.verdict == row.verdict and row.verdict in ("inconclusive", "new")
            if finding.note or not is_in_table:
                remarks.append(str(finding))
        status = row.findings["status"]
        if status.verdict == "unchanged" and status.note:
            remarks.append(f"still {status.head}: {status.note}")
        if remarks:
            yield f"{row.row_key}: {'; '.join(remarks)}"


def _context(judgement: Judgement) -> Iterator[str]:
    """The lines under the table, on how the runs differ and how they were made."""
    for kind, title in _TITLE_OF_KIND.items():
        of_kind = [difference for difference in judgement.differences if difference.kind == kind]
        if of_kind:
            yield f"{title}: {', '.join(map(str, of_kind))}"
    if not judgement.differences:
        yield "The runs have the same versions, flags, hardware and problems."
    yield from about_added(judgement.added)
    yield from judgement.notes
