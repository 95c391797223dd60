"""Which figures a document gets, and their files."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from odearena.base.files import is_users, numbered, remove_own
from odearena.report.document import Answer, Document, Picture
from odearena.report.evidence import Evidence, Row, distinct, grouped, having, measured, of_problems
from odearena.report.figures import run
from odearena.report.figures.canvas import save, theme
from odearena.report.figures.study import study_figures
from odearena.report.script_rivals import script_rivals_in
from odearena.report.styles import Style, styles_for
from odearena.report.tables.sweeps import scalings
from odearena.store.columns import ERROR_OF
from odearena.store.folder import safe_name
from odearena.store.study import Study

_MOST_BACKENDS = 30  # in one figure; with more, the legend dwarfs the plot and styles repeat
_MOST_INTERVALS = 10


class _Wanted(NamedTuple):
    subject: str
    name: str
    caption: str
    rows: list[Row]
    draw: Callable[[list[Row], dict[str, Style]], Figure]
    urgency: int = 1  # where not all are drawn, the lowest come first


def draw_all(
    document: Document, evidence: Evidence, studies: Sequence[Study], folder: Path, most: int | None
) -> int:
    """Adds the pictures to the document, and returns the number that were left out."""
    styles = styles_for(document.backends)
    taken: set[Path] = set()
    of_runs = document.sections[: len(document.sections) - len(studies)]
    sections = {section.title: section for section in of_runs}

    def picture(stem: str, subject: str, caption: str, figure: Figure) -> Picture:
        files = numbered(folder / f"{stem.lower()}.png")
        taken.add(file := next(x for x in files if x not in taken and not is_users(x)))
        save(figure, f"{subject}: {caption[0].lower()}{caption[1:]}", file)
        return Picture(caption, file)

    wanted = list(_wanted(evidence, document.answers))
    chosen = sorted(sorted(range(len(wanted)), key=lambda k: wanted[k].urgency)[:most])
    compared = [each for each in document.answers if each.intervals]
    with theme():
        if (summary := document.summary) and any(summary.ratios.values()):
            figure = run.profile(
                dict([*summary.ratios.items()][:_MOST_BACKENDS]), summary.problems, styles
            )
            summary.picture = picture("profile", summary.table.title, "Performance profile", figure)
        for answer in compared[:most]:
            shown = answer.intervals[:_MOST_INTERVALS]
            caption = f"Time for {answer.subject}"
            if answer.setup:
                caption += f", {answer.setup}"
            if len(answer.intervals) > len(shown):
                caption += f" ({len(shown)} of {len(answer.intervals):,} backends)"
            stem = f"{safe_name(answer.problem)}-ratios"
            answer.picture = picture(stem, answer.problem, caption, run.ratios(shown, styles))
        for subject, name, caption, rows, draw, _ in (wanted[k] for k in chosen):
            if (entered := len(distinct(measured(rows), "backend"))) > _MOST_BACKENDS:
                rows = _of_foremost(rows, document.answers)
                caption += f" ({_MOST_BACKENDS} of {entered:,} backends)"
            drawn = picture(f"{safe_name(subject)}-{name}", subject, caption, draw(rows, styles))
            sections[subject].pictures.append(drawn)
        for study, section in zip(studies, document.sections[len(of_runs) :], strict=True):
            for name, caption, figure in study_figures(study, styles):
                section.pictures.append(
                    picture(name, study.about["problem"]["name"], caption, figure)
                )
    remove_own(file for file in folder.glob("*.png") if file not in taken)
    return len(wanted) - len(chosen) + len(compared) - len(compared[:most])


def _of_foremost(rows: list[Row], answers: Sequence[Answer]) -> list[Row]:
    """The backends that the answer names, and then those that were measured first."""
    problems = set(distinct(rows, "problem"))
    named = []
    for answer in answers:
        if answer.problem in problems:
            named.append(answer.choice)
            named += [pick.backend for line in answer.verdicts for pick in line.picks]
    drawable = distinct(measured(rows), "backend")
    order = dict.fromkeys([name for name in named if name in drawable] + drawable)
    kept = set(list(order)[:_MOST_BACKENDS])
    return [row for row in rows if row["backend"] in kept]


def _gradient_figures(
    evidence: Evidence, problem: str, choices: dict[str, str]
) -> Iterator[_Wanted]:
    """One for each setting. A network's gradient is of another loss, so it is left out."""
    gradients = having(evidence.rows, problem=problem, kind="solver", measure="gradient")
    for asked in grouped(gradients, "setup", "dtype", "batch"):
        if not (rows := measured(asked)):
            continue
        first = rows[0]
        caption = "Time against gradient error"
        if first["dtype"] == "float32":
            caption += ", float32"
        if first["batch"] > 1:
            caption += f", batch {first['batch']}"
        caption += first["on_setup"]
        choice = choices.get(problem + first["on_setup"], "")
        dropped = having(asked, status="dropped")[:_MOST_BACKENDS]
        draw = partial(
            run.time_against_error, target=evidence.target, choice=choice, dropped=dropped
        )
        is_sweep = len(distinct(rows, "accuracy")) > 1
        yield _Wanted(problem, "gradient", caption, rows, draw, 0 if is_sweep else 2)


def _wanted(evidence: Evidence, answers: Sequence[Answer]) -> Iterator[_Wanted]:
    choices = {answer.title: answer.choice for answer in answers if not answer.aside}
    for rivals in script_rivals_in(evidence):
        if len(scored := measured(rivals.rows)) > 1:
            caption = f"Time against {ERROR_OF[rivals.measure].replace('_', ' ')}"
            draw = partial(run.time_against_error, target=evidence.target)
            yield _Wanted(scored[0]["problem"], rivals.measure, caption, scored, draw)
    evidence = of_problems(evidence)
    for rows in grouped(measured(evidence.rows), "problem"):
        problem = rows[0]["problem"]
        yield from _gradient_figures(evidence, problem, choices)
        trained = [row for row in having(rows, measure="train") if run.training_curves(row)]
        for alike in grouped(trained, "setup", "search", "dtype", "accuracy"):
            first = alike[0]
            accuracy = f"gradient {first['accuracy']}" if first["is_tuned"] else first["accuracy"]
            caption = f"Loss against wall time, {first['dtype']}, {accuracy}"
            yield _Wanted(problem, "train", caption + first["on_setup"], alike, run.learning, 0)
        if not (fitted := run.one_for_each(having(rows, measure="fit"))):
            continue
        if solvers := having(fitted, kind="solver"):
            caption = "Loss and parameters by iteration"
            yield _Wanted(problem, "history", caption, solvers, run.paths)
        if networks := having(fitted, kind="network"):
            caption = "Training loss and parameters by epoch"
            yield _Wanted(problem, "training", caption, networks, run.paths)
        if drawn := [row for row in fitted if row["curves"]]:  # a stopped run may have none
            caption = "The data, with the model before and after the fit"
            yield _Wanted(problem, "trajectories", caption, drawn, run.over_the_data)
    for scaling in scalings(evidence.rows):
        if measured(scaling.rows):
            caption = scaling.title[0].upper() + scaling.title[1:]
            draw = partial(run.scaling_figure, axis=scaling.axis)
            yield _Wanted(scaling.subject, f"by-{scaling.axis}", caption, scaling.rows, draw, 0)
