"""`odearena run`: the comparison."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from odearena.cli.crews import check_resuming, chosen_crew, own_folder
from odearena.cli.output import reference_limit, show_saved, tell, tell_notes
from odearena.cli.planning import chosen_plan
from odearena.cli.progress import watch
from odearena.errors import StoppedError
from odearena.measure.work import libraries
from odearena.report.compose import write_report
from odearena.report.document import Document
from odearena.results.installation import as_installed
from odearena.results.measurement import MEASURED
from odearena.results.resume import resumed
from odearena.results.store import Run
from odearena.runner.execute import Execution
from odearena.runner.plan import works_of


def command(args: argparse.Namespace) -> int:
    run, unsolved = measured(args, show_saved)
    for message in unsolved:
        tell(message)
    if not unsolved and not run.table()["status"].isin(MEASURED).any():
        tell("nothing could be measured; the reasons are under the tables")
        return 1
    return 1 if unsolved else 0


def measured(
    args: argparse.Namespace, show: Callable[[Document, Path], None]
) -> tuple[Run, list[str]]:
    """The run, and a message for each reference that could not be solved."""
    check_resuming(args)
    with reference_limit(args.reference_timeout, "simulating"):
        plan, options = chosen_plan(args)
    for problem in plan.problems.values():
        tell_notes(problem)
    with chosen_crew(args, plan.backends) as crew, own_folder(args) as folder:
        installed = crew.installation(libraries(plan.backends))
        about = as_installed(plan.about(options, args.words), installed, cluster=not crew.is_here)
        tasks = plan.tasks(options, crew)
        works = works_of(tasks, installed)
        execution = Execution(tasks, works, options, _opened(folder, about, works, args))
        try:
            with watch(execution.missing) as watcher:
                execution.carry_out(crew, watcher)
        except (KeyboardInterrupt, StoppedError):
            _reported(folder, show)
            raise
        run = _reported(folder, show)
    return run, execution.unsolved


def _opened(
    folder: Path, about: dict[str, Any], works: Mapping[str, str], args: argparse.Namespace
) -> Run:
    if not args.resume:
        return Run.create(folder, about, overwrite=args.overwrite)
    run, set_aside = resumed(folder, about, works, args.repeats, retry=args.retry)
    outcomes = [outcome for each in run.measurements.values() for outcome in each.outcomes]
    tell(f"{len(outcomes)} of {len(works) * args.repeats} measurements are done already")
    if set_aside:
        tell(f"{set_aside} row(s) of other content, settings or versions moved to {folder}/stale")
    if lost := sum(each.may_go_better for each in outcomes):
        causes = "timed out, crashed, were unavailable or are unscored"
        tell(f"{lost} {causes}; --retry would measure them again")
    return run


def _reported(folder: Path, show: Callable[[Document, Path], None]) -> Run:
    """From what is on disk, so that a stored run is known to hold all that its report needs."""
    run = Run.load(folder)
    run.write_summaries()
    show(write_report(folder, [run]), folder)
    return run
