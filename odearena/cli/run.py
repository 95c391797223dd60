"""`odearena run`: the comparison."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from odearena.catalog import BackendRef
from odearena.cli.crews import check_resuming, chosen_crew, how_to_resume, own_folder
from odearena.cli.output import reference_limit, show_saved, tell, tell_notes
from odearena.cli.planning import chosen_plan
from odearena.cli.progress import watch
from odearena.errors import StoppedError
from odearena.frameworks.runtime import modules_of
from odearena.measure.work import libraries
from odearena.report.compose import write_report
from odearena.report.document import Document
from odearena.requirements import BASIC, DRAWING, RECORDING, require, shortfall
from odearena.results.installation import as_installed
from odearena.results.measurement import MEASURED
from odearena.results.resume import resumed
from odearena.results.store import Run
from odearena.runner.deadline import Deadline
from odearena.runner.execute import Execution
from odearena.runner.plan import Plan, works_of
from odearena.runner.profiles import TIME_LIMITS
from odearena.workers.crew import Crew, ThisMachine


def command(args: argparse.Namespace) -> int:
    run, unsolved = measured(args, show_saved)
    for message in unsolved:
        tell(message)
    if not unsolved and not run.table()["status"].isin(MEASURED).any():
        tell("nothing could be measured" + "; the reasons are under the tables" * bool(run.rows()))
        return 1
    return 1 if unsolved else 0


def measured(
    args: argparse.Namespace, show: Callable[[Document, Path], None]
) -> tuple[Run, list[str]]:
    """The run, and a message for each reference that could not be solved."""
    deadline = Deadline(args.time_limit or TIME_LIMITS.get(args.profile))
    require([*BASIC, *RECORDING, *DRAWING], "cannot start")  # a program does not come through main
    check_resuming(args)
    with reference_limit(args.reference_timeout, "simulating"):
        plan, options = chosen_plan(args)
    for problem in plan.problems.values():
        tell_notes(problem)
    if args.scheduler is None:  # else the workers' libraries count
        _tell_shortfalls(plan.backends)
    with chosen_crew(args, plan.backends) as crew, own_folder(args) as folder:
        installed = crew.installation(libraries(plan.backends))
        about = as_installed(plan.about(options, args.words), installed, cluster=not crew.is_here)
        tasks = plan.tasks(options, crew)
        about |= {"notes": _unused_gpus(plan, crew, args), "cut_short": None}
        for note in about["notes"]:
            tell(f"note: {note}")
        works = works_of(tasks, installed)
        execution = Execution(tasks, works, options, opened := _opened(folder, about, works, args))
        try:
            with watch(execution.missing) as watcher, deadline.kept():
                execution.carry_out(crew, watcher)
        except (KeyboardInterrupt, StoppedError):
            _reported(folder, show)
            raise
        if is_cut := deadline.has_passed and execution.missing:
            unreached = [each._asdict() for each in execution.unreached]
            opened.note(cut_short={"time_limit": deadline.seconds, "unreached": unreached})
        run = _reported(folder, show)
        if is_cut:
            tell(f"the time limit of {deadline.seconds:g} s is up; {how_to_resume(args, folder)}")
    return run, execution.unsolved


def _tell_shortfalls(backends: Iterable[BackendRef]) -> None:
    """An old library is measured all the same, since comparing it may be the point."""
    users: dict[str, list[str]] = {}
    for ref in backends:
        for package in dict.fromkeys(name.partition(".")[0] for name in modules_of(ref.load())):
            users.setdefault(package, []).append(ref.name)
    for package, names in users.items():
        if cause := shortfall(package):
            tell(f"note: {cause}; that concerns {', '.join(names)}")


def _unused_gpus(plan: Plan, crew: Crew, args: argparse.Namespace) -> list[str]:
    """A device that is asked for by name gets rows which say why it is unavailable."""
    if args.device != "all":
        return []
    # Local workers declare a card only if a framework can use it, so the cause lies here.
    return (crew if args.scheduler else ThisMachine()).unused_gpus(plan.gpu_frameworks)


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
