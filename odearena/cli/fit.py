"""`odearena fit`: one fit, for its answer."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

import pandas as pd

from odearena.catalog import find_backends, load_problem
from odearena.cli.arguments import chosen_optimizer
from odearena.cli.output import print_json, tell, tell_notes, unidentifiable_lines
from odearena.errors import InputError, NoReferenceError
from odearena.measure.cell import Cell
from odearena.measure.scoring import outcome_of
from odearena.measure.single_fit import Answer, fit_once
from odearena.report.terminal import console, print_table, printable


def command(args: argparse.Namespace) -> int:
    optimizer = chosen_optimizer(args, "lbfgs")
    problem = load_problem(args.problem, args.data)
    backend, *others = find_backends([args.backend])
    if others:
        raise InputError(f"{args.backend}: defines {1 + len(others)} backends, and fit takes one")
    tell_notes(problem)
    cell = Cell(
        problem, backend, args.device, "float64", args.tol, optimizer, args.max_steps, args.stock
    )
    try:
        with redirect_stdout(sys.stderr):  # a backend's prints are not results
            answer = fit_once(cell, with_jacobian=chosen_optimizer(args, "least-squares"))
    except NoReferenceError as error:
        answer = Answer("failed", outcome_of(error).reason, backend.name, optimizer.name)

    if args.json:
        print_json(asdict(answer))
    elif answer.parameters:
        _describe(problem.name, answer)
    if answer.status != "ok":
        tell(f"{args.problem}: {backend.name} {answer.status}: {answer.reason}")
    return 0 if answer.status == "ok" else 1


def _describe(problem: str, answer: Answer) -> None:
    out = console()
    how = f"{answer.backend}, {answer.optimizer}, {answer.evaluations} evaluations"
    out.print(printable(f"{problem}: {answer.status} ({how})"))
    out.print(f"Loss: {answer.initial_loss:.6g} → {answer.loss:.6g}; sse {answer.sse:.8g}\n")
    errors = {name: f"{value:.2g}" for name, value in answer.stderr.items()}
    rows = [
        {"name": name, "value": f"{value:.7g}", "standard error": errors.get(name, "")}
        for name, value in (answer.parameters | answer.scored).items()
    ]
    print_table(out, pd.DataFrame(rows), left=["name"])
    for line in unidentifiable_lines(answer.unidentifiable):
        out.print(printable(line))
