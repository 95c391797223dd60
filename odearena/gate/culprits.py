"""What `bisect` found: on the terminal, as Markdown and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from odearena.base.terminal import console, printable
from odearena.gate.bisection import Bisection, Culprit
from odearena.gate.summary import as_json, for_a_comment
from odearena.report.formats.markdown import escape
from odearena.store.variables import about_added


def print_bisection(found: Bisection) -> None:
    out = console()
    for title, lines in _sections(found):
        out.print(printable(title), style="bold")
        for line in lines:
            out.print(f"  {printable(line)}")


def bisection_markdown(found: Bisection) -> str:
    blocks = ["## odearena bisect"]
    for title, lines in _sections(found):
        blocks += [f"**{escape(title)}**", "\n".join(f"- {escape(line)}" for line in lines)]
    return for_a_comment(blocks)


def bisection_json(found: Bisection) -> dict[str, Any]:
    return {
        "first_bad": [
            {
                "commits": [{"id": x.id, "subject": x.subject} for x in each.commits],
                "last_good": each.before,
                "merge": each.merge,
                "gradual": not each.is_whole,
                "checks": [row_key._asdict() | asdict(own) for row_key, own in each.findings],
            }
            for each in found.culprits
        ],
        "skipped": found.skipped,
        "overall": as_json(found.overall, "regressed"),
    }


def _sections(found: Bisection) -> Iterator[tuple[str, list[str]]]:
    yield from map(_section, found.culprits)
    if not found.culprits:
        yield "No row is worse in BAD than in GOOD.", [found.overall.headline("regressed")]
    elif unresolved := found.overall.unresolved:
        yield f"{unresolved} other row(s) are unresolved between GOOD and BAD.", []
    if found.skipped:
        yield "Skipped", [f"{commit[:10]}: {cause}" for commit, cause in found.skipped.items()]
    if found.overall.added:
        yield "Flags", about_added(found.overall.added)
    if found.overall.warnings:
        yield "Warnings", found.overall.warnings


def _section(culprit: Culprit) -> tuple[str, list[str]]:
    *unmeasured, last = culprit.commits
    lines = [f"{row_key}: {finding}" for row_key, finding in culprit.findings]
    if culprit.merge:
        lines.append(f"It came in with the merge {culprit.merge[:10]}.")
    if not culprit.is_whole:
        lines.append(
            "From here on the row is worse than in GOOD, but this commit's own change is not shown "
            "to be beyond the threshold. Earlier commits may have a share in it."
        )
    if unmeasured:
        title = "The first bad commit is one of these, of which only the last could be measured"
        return title, [*map(str, culprit.commits), *lines]
    return f"The first bad commit is {last}", lines
