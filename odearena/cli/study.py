"""`odearena study`: many fits, with tables and figures."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from odearena.catalog import load_problem
from odearena.cli.crews import check_resuming, chosen_crew, own_folder
from odearena.cli.methods import chosen_backends, chosen_cells, chosen_oversight
from odearena.cli.output import show_saved, tell, tell_notes
from odearena.cli.progress import counting
from odearena.errors import InputError, StoppedError
from odearena.measure.work import libraries
from odearena.model.problem import Problem
from odearena.readers.expression import ExpressionError
from odearena.readers.simulate_section import constant, grid_complaint
from odearena.reference.simulate import require_truth
from odearena.report.compose import write_report
from odearena.results.installation import as_installed
from odearena.results.measurement import MEASURED
from odearena.results.provenance import provenance
from odearena.results.study import OpenStudy, Study
from odearena.study.calibration import Calibration
from odearena.study.conduct import Conduct
from odearena.study.ensemble import EnsembleStudy
from odearena.study.request import Plan, Request
from odearena.study.robustness import Grid, Robustness
from odearena.workers.warm import Limits, still_alive


def command(args: argparse.Namespace) -> int:
    check_resuming(args)
    plan, about = _planned(args)
    backends = [cell.backend for cell in plan.request.cells]
    how = {name: getattr(args, name) for name in ("overwrite", "resume", "retry")}
    with chosen_crew(args, backends) as crew, own_folder(args) as folder:
        installed = crew.installation(libraries(backends))
        about = as_installed(about, installed, cluster=not crew.is_here)
        with OpenStudy.begun(folder, about, **how) as study:
            conduct = Conduct(plan, study, installed)
            if args.resume and args.out:
                tell(f"{conduct.done} of {conduct.total} tasks are done already")
            try:
                with counting() as count:
                    limits = Limits(args.timeout, args.memory)
                    conduct.carry_out(crew, limits, count.fits, count.epochs)
            except (KeyboardInterrupt, StoppedError):
                if conduct.done:
                    _concluded(plan, conduct, study)
                raise
            tables = _concluded(plan, conduct, study).tables
    if tables["summary"]["status"].isin(MEASURED).any() or "coverage" in tables:
        return 0
    tell("nothing could be measured; the reasons are under the first table")
    return 1


def _planned(args: argparse.Namespace) -> tuple[Plan, dict[str, Any]]:
    """With the start of study.json."""
    problem = load_problem(args.problem, args.data)
    backends = chosen_backends(args.backend, problem)
    cells, with_jacobian = chosen_cells(args, problem, backends)
    if not problem.has_optimum:
        raise InputError(f"{args.problem}: {cells[0].lacks('fit')} with `odearena run`")
    if getattr(args, "members", 2) < 2:
        raise InputError("--members: a spread needs at least 2")
    if args.kind != "ensemble":
        require_truth(problem)
    if args.scheduler and args.kind == "ensemble" and (args.checkpoint or args.tensorboard):
        raise InputError("--checkpoint and --tensorboard: a cluster's workers cannot write here")
    grid = _grid(problem, args.vary) if args.kind == "robustness" else {}
    tell_notes(problem)

    oversight = chosen_oversight(args, backends, still_alive)
    request = Request(problem, cells, with_jacobian, oversight, cells[0].recipe.seed)
    plan: Plan
    if args.kind == "ensemble":
        plan = EnsembleStudy(request, args.members)
    elif args.kind == "calibration":
        plan = Calibration(request, args.datasets, args.members, resample=args.bootstrap)
    else:
        plan = Robustness(request, grid, args.datasets)
    options = {name: value for name, value in vars(args).items() if value is not None}
    return plan, provenance([]) | {
        "kind": args.kind,
        "command": options.pop("words"),
        "options": {k: str(v) if isinstance(v, Path) else v for k, v in options.items()},
        "network": asdict(cells[0].recipe) if any(ref.is_network for ref in backends) else None,
        "grid": grid,
        "problem": {"name": problem.name, "digest": problem.digest(), "time": problem.time_label},
    }


def _concluded(plan: Plan, conduct: Conduct, study: OpenStudy) -> Study:
    findings = plan.findings(conduct.results)
    if conduct.done < conduct.total:
        share = f"{conduct.done} of its {conduct.total} tasks"
        findings.notes.append(f"The study was interrupted, and holds only {share}.")
    facts = {"shown": findings.shown, "notes": findings.notes, "hosts": conduct.hosts}
    stored = study.finish(findings.tables, **facts)
    show_saved(write_report(study.folder, studies=[stored]), study.folder)
    return stored


def _grid(problem: Problem, varied: list[str]) -> Grid:
    grid = {} if varied else dict(problem.simulation.grid)
    for text in varied:
        name, _, listed = (part.strip() for part in text.partition("="))
        try:
            values = (*grid.get(name, ()), *map(constant, listed.split(",")))
        except ExpressionError as error:
            raise InputError(
                f"--vary {text}: should be NAME=X,Y,... with numbers: {error}"
            ) from None
        grid[name] = tuple(dict.fromkeys(values))
        if cause := grid_complaint(problem.model, name, grid[name]):
            raise InputError(f"--vary {text}: {cause}")
    if not grid:
        raise InputError(f"{problem.name}: has no [simulate.grid]; say what to vary with --vary")
    return grid
