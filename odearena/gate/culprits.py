"""Shows what `bisect` found: on the terminal, as Markdown and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from odearena.base.terminal import console, printable
from odearena.gate.bisection import Bisection, Culprit
from odearena.gate.summary import as_json, for_a_comment
from odearena.report.formats.markdown import escape
from odearena.store.variables import about_added


def print_bisection(bisection: Bisection) -> None:
    out = console()
    for title, lines in _sections(bisection):
        out.print(printable(title), style="bold")
        for line in lines:
            out.print(f"  {printable(line)}")


def bisection_markdown(bisection: Bisection) -> str:
    blocks = ["## odearena bisect"]
    for title, lines in _sections(bisection):
        blocks.append(f"**{escape(title)}**")
        blocks.append("\n".join(f"- {escape(line)}" for line in lines))
    return for_a_comment(blocks)


def bisection_json(bisection: Bisection) -> dict[str, Any]:
    return {
        "first_bad": [_culprit_json(culprit) for culprit in bisection.culprits],
        "skipped": bisection.skipped,
        "overall": as_json(bisection.overall, "regressed"),
    }


def _culprit_json(culprit: Culprit) -> dict[str, Any]:
    return {
        "commits": [{"id": commit.id, "subject": commit.subject} for commit in culprit.commits],
        "last_good": culprit.before,
        "merge": culprit.merge,
        "gradual": culprit.is_gradual,
        "checks": [row_key._asdict() | asdict(finding) for row_key, finding in culprit.findings],
    }


def _sections(bisection: Bisection) -> Iterator[tuple[str, list[str]]]:
    """The title and the lines of each part of the summary."""
    overall = bisection.overall
    yield from map(_culprit_section, bisection.culprits)
    if not bisection.culprits:
        yield "No row is worse in BAD than in GOOD.", [overall.headline("regressed")]
    elif overall.unresolved:
        yield f"{overall.unresolved} other row(s) are unresolved between GOOD and BAD.", []
    if bisection.skipped:
        yield "Skipped", [f"{commit[:10]}: {cause}" for commit, cause in bisection.skipped.items()]
    if overall.added:
        yield "Flags", about_added(overall.added)
    if overall.warnings:
        yield "Warnings", overall.warnings


def _culprit_section(culprit: Culprit) -> tuple[str, list[str]]:
    lines = [f"{row_key}: {finding}" for row_key, finding in culprit.findings]
    if culprit.merge:
        lines.append(f"It came in with the merge {culprit.merge[:10]}.")
    if culprit.is_gradual:
        lines.append(
            "From here on the row is worse than in GOOD, but this commit's own change is not shown "
            "to be beyond the threshold. Earlier commits may have a share in it."
        )
    if len(culprit.commits) > 1:
        title = "The first bad commit is one of these, of which only the last could be measured"
        return title, [*map(str, culprit.commits), *lines]
    return f"The first bad commit is {culprit.commits[0]}", lines
