"""`odearena fit`: one fit, for its answer."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

import pandas as pd

from odearena.catalog import load_problem
from odearena.cli.methods import chosen_backends, chosen_cells, chosen_oversight
from odearena.cli.output import print_json, tell, tell_notes, unidentifiable_lines
from odearena.cli.progress import counting
from odearena.errors import InputError
from odearena.measure.single_fit import Answer, fit_once
from odearena.report.terminal import console, print_table, printable


def command(args: argparse.Namespace) -> int:
    problem = load_problem(args.problem, args.data)
    backends = chosen_backends([args.backend] if args.backend else [], problem)
    if len(backends) > 1:
        raise InputError(f"{args.backend}: defines {len(backends)} backends, and fit takes one")
    (cell,), with_jacobian = chosen_cells(args, problem, backends)
    tell_notes(problem)
    with counting() as count, redirect_stdout(sys.stderr):  # a backend's prints are not results
        answer = fit_once(cell, with_jacobian, chosen_oversight(args, backends, count.epochs))

    if args.json:
        print_json(asdict(answer))
    elif answer.parameters:
        _describe(problem.name, answer)
    if answer.status != "ok":
        tell(f"{args.problem}: {answer.backend} {answer.status}: {answer.reason}")
    return 0 if answer.status == "ok" else 1


def _describe(problem: str, answer: Answer) -> None:
    out = console()
    how = f"{answer.backend}, {answer.optimizer}, {answer.evaluations} "
    how += "epochs" if answer.network else "evaluations"
    out.print(printable(f"{problem}: {answer.status} ({how})"))
    before = "" if answer.initial_loss is None else f"{answer.initial_loss:.6g} → "
    out.print(f"Loss: {before}{answer.loss:.6g}; sse {answer.sse:.8g}")
    extras = {"Trajectory RMSE": answer.trajectory_rmse, "Energy drift": answer.energy_drift}
    for label, value in extras.items():
        if value is not None:
            out.print(f"{label}: {value:.3g}")
    out.print()
    errors = {name: f"{value:.2g}" for name, value in answer.stderr.items()}
    rows = [
        {"name": name, "value": f"{value:.7g}", "standard error": errors.get(name, "")}
        for name, value in (answer.parameters | answer.scored).items()
    ]
    print_table(out, pd.DataFrame(rows), left=["name"])
    for line in unidentifiable_lines(answer.unidentifiable):
        out.print(printable(line))
