"""A judgement on the terminal, as Markdown, as JSON and as JUnit XML."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from odearena.base.terminal import console, printable
from odearena.gate.judge import LEVEL
from odearena.gate.verdict import ORDER, Finding, Judgement, RowVerdict
from odearena.report.document import Table
from odearena.report.formats.markdown import escape, markdown_table
from odearena.report.formats.terminal import print_table
from odearena.store.columns import ERROR_OF
from odearena.store.variables import about_added

_TEXT = ("verdict", "problem", "backend", "measure", "setting", "status")
_KINDS = {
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
_TALLIES = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def print_judgement(judgement: Judgement, fail_on: str) -> None:
    out, rows = console(), _worst_first(judgement)
    out.print(judgement.headline(fail_on), style="bold")
    print_table(out, _table(rows, rows))
    out.print()
    for line in _details(rows):
        out.print(printable(line))
    out.print(_LEGEND, style="dim")
    for line in _context(judgement):
        out.print(printable(line))
    for line in judgement.warnings:
        out.print(printable(f"Warning: {line}"), style="bold yellow")
    out.print(judgement.headline(fail_on), style="bold")  # again, for the end of a CI job's log


def as_markdown(judgement: Judgement, fail_on: str) -> str:
    rows = _worst_first(judgement)
    shown = rows[:_MOST_ROWS]
    notable = [row for row in shown if row.verdict != "unchanged"]
    blocks = [f"## odearena: {judgement.headline(fail_on)}"]
    blocks += [f"> **Warning:** {escape(line)}" for line in judgement.warnings]
    if notable:
        blocks.append(markdown_table(_table(notable, rows)))
    blocks.append("\n".join(f"- {escape(line)}" for line in _details(shown)))
    if rest := shown[len(notable) :]:
        table = markdown_table(_table(rest, rows))
        blocks += [f"<details><summary>{len(rest)} unchanged</summary>", table, "</details>"]
    if len(rows) > len(shown):
        blocks.append(f"{len(rows) - len(shown)} more rows are left out; the worst come first.")
    blocks += [*map(escape, _context(judgement)), f"<sub>{escape(_LEGEND)}</sub>"]
    return for_a_comment(blocks)


def for_a_comment(blocks: Sequence[str]) -> str:
    """GitHub finds @names, #numbers and :emoji: after it has removed Markdown's escapes.

    A word joiner, which cannot be seen, keeps it from them.
    """
    text = "\n\n".join(filter(None, blocks)) + "\n"
    return re.sub(
        r"\\[@#]|:(?=[\w\\+-]*[a-z+][\w\\+-]*:)|(?i:www(?=\.)|GH(?=-\d))", r"\g<0>&#8288;", text
    )


def as_json(judgement: Judgement, fail_on: str) -> dict[str, Any]:
    return {
        "passed": judgement.passed(fail_on),
        "counts": judgement.counts,
        "unresolved": judgement.unresolved,
        "could_miss": {check: judgement.could_miss(check) for check in ("warm", "cold")},
        "rows": [
            row.row_key._asdict()
            | {"verdict": row.verdict, "processes": row.processes}
            | {"checks": {name: asdict(each) for name, each in row.findings.items()}}
            for row in judgement.rows
        ],
        "differences": [each._asdict() for each in judgement.differences],
        "added_flags": judgement.added,
        "notes": judgement.notes,
        "warnings": judgement.warnings,
    }


def _worst_first(judgement: Judgement) -> list[RowVerdict]:
    return sorted(judgement.rows, key=lambda row: ORDER.index(row.verdict))


def _table(rows: Sequence[RowVerdict], among: Sequence[RowVerdict]) -> Table:
    several = len({row.row_key.setting for row in among}) > 1
    cells = []
    for row in rows:
        row_key, found, status = row.row_key, row.findings, row.findings["status"]
        cells.append(
            {
                "verdict": row.verdict,
                **{name: getattr(row_key, name) for name in ("problem", "backend", "measure")},
                "setting": row_key.setting * several,
                "status": "" if status.base == status.head == "ok" else _both(status),
                "warm": _both(found.get("warm")),
                "warm ×": _change(found.get("warm")),
                "cold ×": _change(found.get("cold")),
                "error": _both(found.get(ERROR_OF[row_key.measure])),
                "n": "/".join(map(str, dict.fromkeys(row.processes))),
            }
        )
    return Table(cells, _TEXT, ["setting", "status", "warm", "warm ×", "cold ×", "error"])


def _both(finding: Finding | None) -> str:
    return " → ".join(dict.fromkeys([finding.base, finding.head])) if finding else ""


def _change(finding: Finding | None) -> str:
    if finding is None:
        return ""
    return finding.change[1:] if finding.gated else f"({finding.change[1:]})"


def _details(rows: Sequence[RowVerdict]) -> Iterator[str]:
    """All that the table does not say."""
    for row in rows:
        status = row.findings["status"]
        told = [
            str(each)
            for each in row.notable
            if each.note
            or not (each.verdict == row.verdict and row.verdict in ("inconclusive", "new"))
        ]
        if status.verdict == "unchanged" and status.note:
            told.append(f"still {status.head}: {status.note}")
        if told:
            yield f"{row.row_key}: {'; '.join(told)}"


def _context(judgement: Judgement) -> Iterator[str]:
    for kind, title in _KINDS.items():
        if found := [str(each) for each in judgement.differences if each.kind == kind]:
            yield f"{title}: {', '.join(found)}"
    if not judgement.differences:
        yield "The runs have the same versions, flags, hardware and problems."
    yield from about_added(judgement.added)
    yield from judgement.notes


def as_junit(judgement: Judgement, fail_on: str) -> str:
    """An inconclusive row that passes is skipped, so that it shows."""
    suite = ElementTree.Element("testsuite", name="odearena")
    properties = ElementTree.SubElement(suite, "properties")
    for each in judgement.differences:
        _add(properties, "property", name=each.name, value=f"{each.base} → {each.head}")
    for flag in judgement.added:
        _add(properties, "property", name="added flag", value=flag)
    for row in judgement.rows:
        asked = row.row_key
        name = f"{asked.backend} {asked.measure} ({asked.setting})"
        case = _add(suite, "testcase", classname=asked.problem, name=name)
        if failures := row.failures(fail_on):
            _add(case, "failure", message="; ".join(map(str, failures)))
        elif row.doubts:
            _add(case, "skipped", message="; ".join(map(str, row.doubts)))
        lines = (_legal(str(each)) for each in row.findings.values())
        _add(case, "system-out").text = "\n".join(lines)
    if not judgement.comparable:
        _add_error(suite, judgement.headline(fail_on))
    return _document(suite)


def junit_error(message: str) -> str:
    suite = ElementTree.Element("testsuite", name="odearena")
    _add_error(suite, message)
    return _document(suite)


def _add_error(suite: ElementTree.Element, message: str) -> None:
    _add(_add(suite, "testcase", classname="odearena", name="comparison"), "error", message=message)


def _add(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {k: _legal(v) for k, v in attributes.items()})


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "?", printable(text))


def _document(suite: ElementTree.Element) -> str:
    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in _TALLIES.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
