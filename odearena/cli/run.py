"""`odearena run`: the comparison."""

import argparse
import signal
from pathlib import Path

from odearena.catalog import find_backends, load_problems
from odearena.cli.methods import chosen_methods
from odearena.cli.output import tell, tell_notes
from odearena.cli.progress import watch
from odearena.report.markdown import write_markdown
from odearena.report.terminal import print_run, printable
from odearena.results.folder import new_folder
from odearena.results.measurement import MEASURED, MEASURES
from odearena.results.store import Run
from odearena.runner.execute import execute
from odearena.runner.plan import Options, Plan


def command(args: argparse.Namespace) -> int:
    problems, backends = load_problems(args.problems), find_backends(args.backend)
    optimizer, recipe = chosen_methods(args, backends, "lbfgs")
    options = Options(
        measures=tuple(measure for measure in MEASURES if measure in args.measure),
        device=args.device,
        dtypes=args.dtype,
        tols=args.tol,
        optimizer=optimizer,
        max_steps=args.max_steps,
        stock=args.stock,
        timeout=args.timeout,
        repeats=args.repeats,
        network=recipe,
    )
    plan = Plan(problems, backends, options, by_name=bool(args.backend))
    for problem in plan.problems:
        tell_notes(problem)
    run = Run.create(args.out or new_folder(), plan.about(args.words), overwrite=args.overwrite)

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        cells = plan.cells()
        rows = sum(len(cell.measures(options.measures)) for cell in cells)
        with watch(rows * options.repeats) as watcher:
            unsolved = execute(cells, options, run, watcher)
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
    write_markdown(run, draw_figures(run))
    print_run(run)
    print(printable(f"Saved in {folder}"))
