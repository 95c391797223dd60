"""`odearena run`: the comparison."""

import argparse
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

from odearena.cli.methods import chosen_methods
from odearena.cli.output import tell, tell_notes
from odearena.cli.progress import watch
from odearena.errors import InputError
from odearena.report.markdown import write_markdown
from odearena.report.terminal import print_run, printable
from odearena.results.folder import new_folder
from odearena.results.measurement import MEASURED
from odearena.results.store import Run
from odearena.runner.execute import execute
from odearena.runner.plan import Options, Plan
from odearena.runner.profiles import PROFILES, SWEEP


def command(args: argparse.Namespace) -> int:
    plan = Plan([replace(part, **_given(args)) for part in PROFILES[args.profile]])
    optimizer, recipe = chosen_methods(args, plan.backends, "lbfgs")
    options = Options(
        profile=args.profile,
        device=args.device,
        optimizer=optimizer,
        max_steps=args.max_steps,
        stock=args.stock,
        timeout=args.timeout,
        repeats=args.repeats,
        target_error=args.target_error,
        network=recipe,
    )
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


def _given(args: argparse.Namespace) -> dict[str, Any]:
    """The flags, as fields of a Part."""
    if args.sweep and args.tol:
        raise InputError("--sweep: it chooses the tolerances itself; leave it or --tol out")
    sweep = args.sweep or (args.target_error and not args.tol and args.profile == "default")
    given = {
        "problems": tuple(args.problems),
        "backends": tuple(args.backend),
        "measures": args.measure or (("gradient",) if sweep else None),
        "tols": SWEEP if sweep else args.tol,
        "dtypes": args.dtype,
        "batches": args.batch,
        "budget": args.budget,
    }
    named = {"without": ()} if args.backend else {}
    return {name: value for name, value in given.items() if value} | named


def _report(folder: Path) -> None:
    """From what is on disk, so that a stored run is known to hold all that its report needs."""
    from odearena.report.figures import draw_figures  # seaborn is slow to import

    run = Run.load(folder)
    run.write_summaries()
    write_markdown(run, draw_figures(run))
    print_run(run)
    print(printable(f"Saved in {folder}"))
