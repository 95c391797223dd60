"""`odearena run`: the comparison."""

import argparse
import signal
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
    plan, options = chosen_plan(args)
    for problem in plan.problems.values():
        tell_notes(problem)
    about = plan.about(options, args.words)
    run = Run.create(args.out or new_folder(), about, overwrite=args.overwrite)

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tasks = plan.tasks(options)
        with watch(len(tasks) * options.repeats) as watcher:
            unsolved = execute(tasks, options, run, watcher)
    except KeyboardInterrupt:
        _report(run.folder)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    _report(run.folder)

    for message in unsolved:
        tell(message)
    if not unsolved and not run.table()["status"].isin(MEASURED).any():
        tell("nothing could be measured; the reasons are under the tables")
        return 1
    return 1 if unsolved else 0


def _report(folder: Path) -> None:
    """From what is on disk, so that a stored run is known to hold all that its report needs."""
    from odearena.report.figures import draw_figures  # seaborn is slow to import

    run = Run.load(folder)
    run.write_summaries()
    write_markdown(run, draw_figures(run))
    print_run(run)
    print(printable(f"Saved in {folder}"))
