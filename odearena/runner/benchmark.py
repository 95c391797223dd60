"""A run from start to end: its plan, its folder, the measuring and the report."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from odearena.base.errors import StoppedError
from odearena.base.hardware import what_is_lacking
from odearena.base.requirements import shortfall
from odearena.base.terminal import tell
from odearena.catalog.backend_ref import libraries
from odearena.catalog.problems import tell_notes
from odearena.execution.limits import Deadline
from odearena.executors.executor import Executor, LocalExecutor
from odearena.model.problem import Problem
from odearena.programs.runtime import modules_of
from odearena.reference.time_limit import reference_limit
from odearena.report.compose import Caller, write_report
from odearena.runner.options import TIME_LIMITS, RunOptions
from odearena.runner.plan import Plan, works_of
from odearena.runner.schedule import Schedule
from odearena.store.output import Output
from odearena.store.provenance import as_installed
from odearena.store.resuming import resumed
from odearena.store.run import Run


def run_benchmark(
    problems: Sequence[str | Problem], backends: Sequence[str], options: RunOptions, caller: Caller
) -> tuple[Run, list[str]]:
    """The run, and a message for each reference that could not be solved."""
    began = time.monotonic()
    deadline = Deadline(options.time_limit or TIME_LIMITS.get(options.profile))
    options.check_long_work()
    with reference_limit(options.reference_timeout, "simulating"):
        plan = Plan(problems, backends, options)
    _tell_of(plan)
    chosen = options.executor(plan.backends, options.device, share_hosts=options.share_hosts)
    with chosen as executor, options.output("run") as output:
        installed = executor.installation(libraries(plan.backends))
        about = as_installed(plan.about(caller.command), installed, cluster=not executor.is_local)
        tasks = plan.tasks(executor)
        # Local workers declare a card only if a framework can use it, so the cause lies here.
        notes = (executor if options.scheduler else LocalExecutor()).unused_gpus(plan.seeking_gpu)
        notes = [*notes, *what_is_lacking() * (not options.scheduler)]
        for note in notes:
            tell(f"note: {note}")
        works = works_of(tasks, installed)
        about |= {"notes": notes, "cut_short": None}
        opened = _opened(output, about, works, options, executor)
        schedule = Schedule(tasks, works, options, opened, output)
        try:
            with schedule.progress, deadline.kept():
                schedule.measure(executor)
                spent, is_plain = time.monotonic() - began, not problems and not backends
                schedule.resolve(executor, options.further_s(spent, is_plain=is_plain))
            if is_cut := deadline.has_passed and schedule.missing:
                unreached = [each._asdict() for each in schedule.unreached]
                opened.note(cut_short={"time_limit": deadline.seconds, "unreached": unreached})
            run = _reported(opened.folder, caller)
        except (KeyboardInterrupt, StoppedError):
            _reported(opened.folder, caller)
            raise
        if is_cut:
            advice = "" if output.is_apart else f"; {options.how_to_resume(output.folder)}"
            tell(f"the time limit of {deadline.seconds:g} s is up{advice}")
    return run, schedule.unsolved


def _tell_of(plan: Plan) -> None:
    """An old library is measured all the same, since comparing it may be the point."""
    options = plan.options
    for problem in plan.problems.values():
        tell_notes(problem)
    users: dict[str, list[str]] = {}
    for ref in [] if options.scheduler else plan.backends:  # else the workers' libraries count
        for package in dict.fromkeys(name.partition(".")[0] for name in modules_of(ref)):
            users.setdefault(package, []).append(ref.name)
    for package, names in users.items():
        if cause := shortfall(package):
            tell(f"note: {cause}; that concerns {', '.join(names)}")
    if (options.workers or 1) > 1 and not options.share_hosts:
        tell("note: one machine measures one set at a time; --share-hosts lets them overlap")


def _opened(
    output: Output,
    about: dict[str, Any],
    works: Mapping[str, str],
    options: RunOptions,
    executor: Executor,
) -> Run:
    if not options.resume:
        output.start_apart()
        return Run.create(output.current, about)
    run, set_aside = resumed(
        output, about, works, executor.still_current, options.repeats, retry=options.retry
    )
    outcomes = [outcome for each in run.measurements.values() for outcome in each.planned]
    tell(f"{len(outcomes)} of {len(works) * options.repeats} measurements are done already")
    if set_aside:
        tell(f"{set_aside} row(s) of other content, settings or code moved to {run.folder}/stale")
    if lost := sum(o.may_go_better for each in run.measurements.values() for o in each.outcomes):
        causes = "timed out, crashed, were unavailable or are unscored"
        tell(f"{lost} {causes}; --retry would measure them again")
    return run


def _reported(folder: Path, caller: Caller) -> Run:
    """From what is on disk, so that a stored run is known to hold all that its report needs."""
    run = Run.load(folder)
    run.write_summaries()
    caller.show(write_report(folder, [run]), folder)
    return run
