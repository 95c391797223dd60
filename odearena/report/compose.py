"""Composes the document from stored runs and studies, and writes its files."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from odearena.base.files import write_atomically
from odearena.base.hardware import hardware_name
from odearena.report.answer import answers
from odearena.report.crossover import gpu_answers
from odearena.report.document import Answer, Document, Section, Source, Table
from odearena.report.evidence import (
    Evidence,
    Row,
    distinct,
    gathered,
    grouped,
    having,
    is_about_gpu,
    of_problems,
)
from odearena.report.formats.html import as_html
from odearena.report.formats.markdown import as_markdown
from odearena.report.grid import entries_for, grid, overview
from odearena.report.kinds import is_trap, places_by_kind
from odearena.report.script_answer import script_answer
from odearena.report.script_rivals import script_rivals_in
from odearena.report.summary import summary
from odearena.report.tables.cells import counted, listing
from odearena.report.tables.comparison import comparisons, legend_for, study_tables
from odearena.report.tables.of_scripts import SCRIPT_LEGEND, script_table
from odearena.store.run import Run
from odearena.store.study import Study
from odearena.store.variables import recorded_variables

_LONG = 1000  # rows, beyond which nobody reads the tables in a terminal or looks at each figure
# The limits on a run's figures, each of which takes about half a second to draw.
_MOST_FIGURES = 30
_MOST_FIGURES_IF_LONG = 10


class Caller(NamedTuple):
    """Who asked for a run or a study.

    `show` is given its report, also of one that is cut short. Before that, `announce` is given the
    answers for each of a run's problems, as soon as they are decided.
    """

    command: list[str]
    show: Callable[[Document, Path], None] = lambda *_: None
    announce: Callable[[list[Answer]], None] = lambda _: None


def write_report(
    folder: Path,
    runs: Sequence[Run] = (),
    studies: Sequence[Study] = (),
    *,
    target: float | None = None,
    calls: int | None = None,
    all_figures: bool = False,
) -> Document:
    """Writes report.html, report.md and figures/ into the folder, and returns their document."""
    from odearena.report.figures.gallery import draw_all  # seaborn is slow to import

    evidence = gathered(runs, target, calls)
    document = composed(evidence, studies)
    brief = document.is_long or any(map(is_about_gpu, runs))  # drawing counts against its limit
    most = None if all_figures else _MOST_FIGURES_IF_LONG if brief else _MOST_FIGURES
    if left_out := draw_all(document, evidence, studies, folder / "figures", most):
        document.legend.append(
            f"This report leaves out {counted(left_out, 'more figure')}. "
            "`odearena report --all-figures` draws them all."
        )
    write_atomically(folder / "report.md", as_markdown(document))
    write_atomically(folder / "report.html", as_html(document))
    return document


def answers_in(evidence: Evidence) -> list[Answer]:
    """The answers for its scripts and its problems."""
    return [*map(script_answer, script_rivals_in(evidence)), *answers(evidence)]


def composed(evidence: Evidence, studies: Sequence[Study] = ()) -> Document:
    """The document without its pictures. The studies' sections come last."""
    rows = evidence.rows
    descriptions = {row["problem"]: row["about"].get("description", "") for row in rows}
    sections: dict[str, Section] = {}
    scripts = list(script_rivals_in(evidence))
    problems = of_problems(evidence)
    tables = [(rivals.rows[0]["problem"], script_table(rivals)) for rivals in scripts]
    for subject, table in [*tables, *comparisons(problems)]:
        section = sections.setdefault(subject, Section(subject, descriptions.get(subject, "")))
        section.tables.append(table)
    on_gpu = list(gpu_answers(problems.rows))
    for answer in on_gpu:  # the page links each answer to a section
        sections.setdefault(answer.problem, Section(answer.problem))
    unreached = list(filter(None, map(_unreached, evidence.runs)))
    of_studies = [
        Section(
            _name(each),
            tables=list(study_tables(each)),
            notes=each.about.get("notes", []),
            is_study=True,
        )
        for each in studies
    ]
    legend = legend_for(problems.rows) if problems.rows else []
    if baselines := distinct(having(problems.rows, is_baseline=True, status="ok"), "backend"):
        legend.append(_about_the_baseline(baselines))
    if scripts:
        legend.append(SCRIPT_LEGEND)
    in_studies = (name for each in studies for name in each.tables["summary"]["backend"])
    places = places_by_kind(problems.rows)
    found = sorted(answers(evidence), key=lambda answer: places[answer.problem])
    entries = entries_for(evidence, found)
    traps = {row["problem"] for row in problems.rows if is_trap(row)}
    of_runs = sorted(sections.values(), key=lambda section: section.title in traps)
    notes = list(evidence.notes)
    if not rows and not studies:
        notes.append("Nothing was measured.")
    return Document(
        title="Which solver should I adopt?" if evidence.runs else "odearena studies",
        overview=overview(entries),
        answers=[*map(script_answer, scripts), *on_gpu, *found],
        notes=notes,
        sections=[*of_runs, *unreached, *of_studies],
        legend=legend if rows else [],
        sources=[*map(_of_run, evidence.runs), *map(_of_study, studies)],
        backends=list(dict.fromkeys([*distinct(rows, "backend"), *in_studies])),
        is_long=len(rows) > _LONG,
        summary=summary(problems),
        grid=grid(entries),
    )


def _unreached(run: Run) -> Section | None:
    if not (rows := (run.about.get("cut_short") or {}).get("unreached")):
        return None
    cells = [{name: str(value) for name, value in row.items()} for row in rows]
    table = Table(cells, title="rows that the time limit left unmeasured")
    return Section(f"Left to do in {run.folder.absolute().name}", tables=[table])


def _about_the_baseline(names: list[str]) -> str:
    who = names[0] if len(names) == 1 else f"the fastest of {listing(names)} in that table"
    return (
        f"The column × baseline divides each time by that of the baseline, which is {who}. "
        "The built-in baseline is the model with its forward sensitivities, compiled by Numba. It "
        "shows what the problem costs without a framework, and is never recommended."
    )


def _name(study: Study) -> str:
    return f"{study.about['problem']['name']}: {study.about['kind']} study"


def _of_run(run: Run) -> Source:
    rows: list[Row] = gathered([run]).rows
    machines = [
        f"{each[0]['machine']}, on the host {', '.join(distinct(each, 'host'))}"
        for each in grouped(rows, "machine")
    ]
    flagged = distinct(having(rows, loop_flag=True), "backend")
    flag = ("XLA loop flag", f"on for {', '.join(flagged)}" if flagged else "off")
    asked = " or ".join(filter(None, distinct(rows, "cores")))
    facts = _facts(run.about | {"added": run.added_flags()}, machines)
    facts.append(flag)
    if asked:
        facts.append(("Each worker had", asked))
    return Source(f"The run {run.folder.absolute().name}", facts)


def _of_study(study: Study) -> Source:
    hosts = study.about.get("hosts", {})
    machines = [f"{kind}, on the host {host}" for host, kind in hosts.items()]
    return Source(_name(study), _facts(study.about, machines))


def _facts(about: dict[str, Any], machines: list[str]) -> list[tuple[str, str]]:
    machine = about["machine"]
    own = hardware_name(machine.get("cpu_name"), machine.get("usable_cores"))
    started = about["started"]
    if "resumed" in about:
        started += f", resumed {about['resumed']}"
    variables = recorded_variables(about.get("environment", {})).items()
    facts = [
        ("Command", shlex.join(about["command"])),
        ("Started", started),
        *(("Machine", each) for each in machines or [own]),
        ("System", f"{machine.get('system')}, Python {machine.get('python_version')}"),
        ("Versions", ", ".join(f"{name} {version}" for name, version in about["versions"].items())),
        ("Commit", _commit(about.get("commit") or {})),
        ("Variables", ", ".join(f"{name}={value}" for name, value in variables)),
        ("Added for JAX", ", ".join(about.get("added", []))),
    ]
    return [(label, text) for label, text in facts if text]


def _commit(commit: dict[str, Any]) -> str:
    """The commit's short name, or "" if the run was not made in a Git checkout."""
    identity = str(commit.get("id"))
    if not set(identity) <= set("0123456789abcdef"):
        return ""
    return f"{identity[:10]} with changes" if commit.get("dirty") else identity[:10]
