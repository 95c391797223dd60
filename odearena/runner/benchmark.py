"""A run from start to end: its plan, its folder, the measuring and the report."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from odearena.base.errors import StoppedError
from odearena.base.hardware import what_is_lacking
from odearena.base.requirements import shortfall
from odearena.base.terminal import tell
from odearena.calls.script import Script
from odearena.catalog.backend_ref import BackendRef, libraries
from odearena.catalog.backends import find_backends
from odearena.catalog.entrants import absent_winners
from odearena.catalog.problems import tell_notes
from odearena.execution.limits import Deadline
from odearena.executors.executor import Executor, LocalExecutor
from odearena.model.problem import Problem
from odearena.programs.runtime import modules_of
from odearena.reference.time_limit import reference_limit
from odearena.report.compose import Caller, write_report
from odearena.report.tables.cells import listing
from odearena.runner.options import TIME_LIMITS, RunOptions
from odearena.runner.plan import Plan, works_of
from odearena.runner.schedule import RunSchedule
from odearena.store.output import Output
from odearena.store.provenance import as_installed
from odearena.store.resuming import resumed
from odearena.store.run import Run


def run_benchmark(
    problems: Sequence[str | Problem | Script],
    backends: Sequence[str],
    options: RunOptions,
    caller: Caller,
) -> tuple[Run, list[str]]:
    """Measures the backends on the problems, stores the rows and writes the report.

    It returns the run, and a message for each reference that could not be solved.
    """
    began = time.monotonic()
    deadline = Deadline(options.time_limit or TIME_LIMITS.get(options.profile))
    options.check_long_work()
    find_backends(backends)  # so that a mistyped name is found before a script has run
    problems = [*options.scripts(), *problems]
    with reference_limit(options.reference_timeout, "simulating"):
        plan = Plan(problems, backends, options)
    _tell_notes_of(plan)
    chosen = options.executor(plan.backends, options.device, share_hosts=options.share_hosts)
    with (
        chosen as executor,
        options.output("run") as output,
        tempfile.TemporaryDirectory(prefix="odearena-", ignore_cleanup_errors=True) as scratch,
    ):
        installed = executor.installation(libraries(plan.backends))
        about = as_installed(plan.about(caller.command), installed, cluster=not executor.is_local)
        tasks = plan.tasks(executor)
        notes = [*_notes_on_machine(plan, executor), *_notes_on_extras(plan)]
        for note in notes:
            tell(f"note: {note}")
        works = works_of(tasks, installed)
        about |= {"notes": notes, "cut_short": None}
        opened = _open_run(output, about, works, len(tasks), plan, executor)
        schedule = RunSchedule(plan, tasks, works, opened, output, caller, Path(scratch))
        try:
            with schedule.progress, deadline.kept():
                schedule.measure(executor)
                spent = time.monotonic() - began
                races = len(plan.problems) if plan.is_race else 0
                if races:
                    spent -= schedule.reference_s
                budget = options.further_s(
                    spent,
                    schedule.further_s,
                    is_plain=not problems and not backends,
                    races=races,
                    has_script=bool(plan.scripts),
                )
                schedule.resolve(executor, budget)
            is_cut_short = deadline.has_passed and schedule.missing > 0
            if is_cut_short:
                unreached = [row_key._asdict() for row_key in schedule.unreached]
                opened.note(cut_short={"time_limit": deadline.seconds, "unreached": unreached})
            run = _report(opened.folder, caller)
        except (KeyboardInterrupt, StoppedError):
            _report(opened.folder, caller)
            raise
        if is_cut_short:
            advice = "" if output.is_apart else f"; {options.how_to_resume(output.folder)}"
            tell(f"the time limit of {deadline.seconds:g} s is up{advice}")
    return run, schedule.unsolved


def _tell_notes_of(plan: Plan) -> None:
    """Prints what the user should know about the problems, the libraries and the options."""
    options = plan.options
    for problem in plan.problems.values():
        tell_notes(problem)
    if not options.scheduler:  # on a cluster, it is the workers' libraries that count
        _tell_of_old_libraries(plan.backends)
    if (options.workers or 1) > 1 and not options.share_hosts:
        tell("note: one machine measures one set at a time; --share-hosts lets them overlap")


def _tell_of_old_libraries(backends: Sequence[BackendRef]) -> None:
    """Names each library that is too old. It is still measured, since that may be the point."""
    users: dict[str, list[str]] = {}
    for ref in backends:
        for package in dict.fromkeys(name.partition(".")[0] for name in modules_of(ref)):
            users.setdefault(package, []).append(ref.name)
    for package, names in users.items():
        if cause := shortfall(package):
            tell(f"note: {cause}; that concerns {', '.join(names)}")


def _notes_on_machine(plan: Plan, executor: Executor) -> list[str]:
    """Returns a note for each GPU that goes unused, and for what this system cannot measure."""
    if plan.options.scheduler:
        return list(executor.unused_gpus(plan.seeking_gpu))
    # Local workers declare a card only if a framework can use it, so the cause lies here.
    return [*LocalExecutor().unused_gpus(plan.seeking_gpu), *what_is_lacking()]


def _notes_on_extras(plan: Plan) -> list[str]:
    """Returns a note if a race lacks libraries that might have won it."""
    absent = absent_winners() if plan.is_race else []
    if not absent:
        return []
    extras = f"extra{'s' * (len(absent) > 1)} {listing(absent)}"
    return [f"Faster libraries may be missing. To let them race, install odearena's {extras}."]


def _open_run(
    output: Output,
    about: dict[str, Any],
    works: Mapping[str, str],
    planned_rows: int,
    plan: Plan,
    executor: Executor,
) -> Run:
    """Creates the run in its folder, or with --resume opens it and says what is done already."""
    options = plan.options
    if not options.resume:
        output.start_apart()
        return Run.create(output.current, about)
    is_race = plan.is_race or any(script_plan.is_race for script_plan in plan.scripts)
    run, set_aside = resumed(
        output,
        about,
        works,
        executor.still_current,
        options.repeats,
        retry=options.retry,
        is_race=is_race,
    )
    measurements = run.measurements.values()
    done = sum(len(measurement.planned) for measurement in measurements)
    tell(f"{done} of {planned_rows * options.repeats} measurements are done already")
    if set_aside:
        tell(f"{set_aside} row(s) of other content, settings or code moved to {run.folder}/stale")
    outcomes = (outcome for measurement in measurements for outcome in measurement.outcomes)
    lost = sum(outcome.may_go_better for outcome in outcomes)
    if lost:
        causes = "timed out, crashed, were unavailable or are unscored"
        tell(f"{lost} {causes}; --retry would measure them again")
    return run


def _report(folder: Path, caller: Caller) -> Run:
    """Writes the report from the disk alone, so that a stored run is known to be complete."""
    run = Run.load(folder)
    run.write_summaries()
    caller.show(write_report(folder, [run]), folder)
    return run
