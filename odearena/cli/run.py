"""`odearena run`: the comparison."""

import argparse
import signal
from collections.abc import Callable
from pathlib import Path

from odearena.cli.output import tell, tell_notes
from odearena.cli.planning import chosen_plan
from odearena.cli.progress import watch
from odearena.report.markdown import write_markdown
from odearena.report.terminal import print_run, printable
from odearena.results.folder import new_folder
from odearena.results.measurement import MEASURED
from odearena.results.store import Run
from odearena.runner.execute import execute


def command(args: argparse.Namespace) -> int:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run, unsolved = measured(args, _show)
    finally:
        signal.signal(signal.SIGTERM, previous)
    for message in unsolved:
        tell(message)
    if not unsolved and not run.table()["status"].isin(MEASURED).any():
        tell("nothing could be measured; the reasons are under the tables")
        return 1
    return 1 if unsolved else 0


def measured(args: argparse.Namespace, show: Callable[[Run], None]) -> tuple[Run, list[str]]:
    """The run, and a message for each reference that could not be solved."""
    plan, options = chosen_plan(args)
    for problem in plan.problems.values():
        tell_notes(problem)
    about = plan.about(options, args.words)
    run = Run.create(args.out or new_folder(), about, overwrite=args.overwrite)
    try:
        tasks = plan.tasks(options)
        with watch(len(tasks) * options.repeats) as watcher:
            unsolved = execute(tasks, options, run, watcher)
    except KeyboardInterrupt:
        show(_reported(run.folder))
        raise
    show(run := _reported(run.folder))
    return run, unsolved


def _reported(folder: Path) -> Run:
    """From what is on disk, so that a stored run is known to hold all that its report needs."""
    from odearena.report.figures import draw_figures  # seaborn is slow to import

    run = Run.load(folder)
    run.write_summaries()
    write_markdown(run, draw_figures(run))
    return run


def _show(run: Run) -> None:
    print_run(run)
    print(printable(f"Saved in {run.folder}"))
