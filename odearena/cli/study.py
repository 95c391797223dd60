"""`odearena study`: many fits, with tables and figures."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from odearena.catalog import load_problem
from odearena.cli.methods import chosen_backends, chosen_cells, chosen_oversight
from odearena.cli.output import tell, tell_notes
from odearena.cli.progress import counting
from odearena.errors import InputError
from odearena.frameworks import runtime
from odearena.model.problem import Problem
from odearena.readers.expression import ExpressionError
from odearena.readers.simulate_section import constant, grid_complaint
from odearena.reference.simulate import require_truth
from odearena.report.study import report_study
from odearena.report.terminal import printable
from odearena.results.folder import new_folder
from odearena.results.measurement import MEASURED
from odearena.results.provenance import provenance
from odearena.results.study import Study
from odearena.study.calibration import calibration_study
from odearena.study.ensemble import ensemble_study
from odearena.study.request import Findings, Request
from odearena.study.robustness import Grid, robustness_study


def command(args: argparse.Namespace) -> int:
    problem = load_problem(args.problem, args.data)
    backends = chosen_backends(args.backend, problem)
    cells, with_jacobian = chosen_cells(args, problem, backends)
    if not problem.has_optimum:
        raise InputError(f"{args.problem}: {cells[0].lacks('fit')} with `odearena run`")
    if getattr(args, "members", 2) < 2:
        raise InputError("--members: a spread needs at least 2")
    if args.kind != "ensemble":
        require_truth(problem)
    grid = _grid(problem, args.vary) if args.kind == "robustness" else {}
    tell_notes(problem)

    modules = [module for ref in backends for module in runtime.modules_of(ref.load())]
    options = {name: value for name, value in vars(args).items() if value is not None}
    about: dict[str, Any] = provenance(modules) | {
        "kind": args.kind,
        "command": options.pop("words"),
        "options": {k: str(v) if isinstance(v, Path) else v for k, v in options.items()},
        "network": asdict(cells[0].recipe) if any(ref.is_network for ref in backends) else None,
        "grid": grid,
        "problem": {"name": problem.name, "digest": problem.digest(), "time": problem.time_label},
    }
    with counting() as count, redirect_stdout(sys.stderr):  # a backend's prints are not results
        oversight = chosen_oversight(args, backends, count.epochs)
        seed = cells[0].recipe.seed
        request = Request(problem, cells, with_jacobian, oversight, seed, count.fits)
        with Study.begun(args.out or new_folder(), about, overwrite=args.overwrite) as study:
            findings = _conduct(request, args, grid)
    if request.interruption.came:
        findings.notes.append("The study was interrupted, and holds only what had finished.")
    study.finish(findings.tables, findings.shown, findings.notes)
    report_study(Study.load(study.folder))
    print(printable(f"Saved in {study.folder}"))
    request.interruption.pass_on()
    if findings.tables["summary"]["status"].isin(MEASURED).any() or "coverage" in findings.tables:
        return 0
    tell("nothing could be measured; the reasons are under the first table")
    return 1


def _conduct(request: Request, args: argparse.Namespace, grid: Grid) -> Findings:
    if args.kind == "ensemble":
        return ensemble_study(request, args.members)
    if args.kind == "calibration":
        return calibration_study(request, args.datasets, args.members, resample=args.bootstrap)
    return robustness_study(request, grid, args.datasets)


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
