"""`odearena fit`: one fit, for its answer."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from odearena.catalog import load_problem
from odearena.cli.methods import chosen_backends, chosen_cells, chosen_oversight
from odearena.cli.output import print_json, reference_limit, tell, tell_notes, unidentifiable_lines
from odearena.cli.progress import counting
from odearena.errors import InputError, NoReferenceError
from odearena.measure.best_fit import Effort, best_fit
from odearena.measure.cell import DEFAULT_TOL
from odearena.measure.fit_curves import fit_curves
from odearena.measure.single_fit import Answer
from odearena.model.problem import Problem
from odearena.report.formats.terminal import console, print_table, printable
from odearena.report.tables.table import Table

_TOL_FOR_AN_ANSWER = 1e-8


def command(args: argparse.Namespace) -> int:
    with reference_limit(args.reference_timeout, args.problem):  # it may simulate the data
        problem = load_problem(args.problem, args.data)
    tell_notes(problem)
    answer = fitted(problem, args)
    if args.json:
        print_json(asdict(answer) | {"notes": problem.notes})
    elif answer.parameters:
        _describe(problem.name, answer)
    if args.plot and answer.parameters and write_plot(problem, answer, args):
        tell(f"the fit and its residuals are drawn in {args.plot}")
    if answer.status != "ok":
        tell(f"{args.problem}: {answer.backend} {answer.status}: {answer.reason}")
    return 0 if answer.status == "ok" else 1


def fitted(problem: Problem, args: argparse.Namespace) -> Answer:
    backends = chosen_backends([args.backend] if args.backend else [], problem)
    if len(backends) > 1:
        raise InputError(f"{args.backend}: defines {len(backends)} backends, and fit takes one")
    if args.starts > 1 and backends[0].is_network:
        raise InputError("--starts: a network has one start; vary --seed, or use `study ensemble`")
    args.tol = args.tol or (DEFAULT_TOL if args.backend else _TOL_FOR_AN_ANSWER)
    (cell,), with_jacobian = chosen_cells(args, problem, backends)
    # Whoever sets the steps, or a learning rate, wants that very search.
    widens = args.widen and not args.steps and cell.optimizer.lr is None
    with counting() as count, redirect_stdout(sys.stderr):  # a backend's prints are not results
        oversight = chosen_oversight(args, backends, count.epochs)
        effort = Effort(with_jacobian, oversight, not args.backend, args.starts, widens, count.fits)
        with reference_limit(args.reference_timeout, problem.name):
            return best_fit(cell, effort)


def write_plot(problem: Problem, answer: Answer, args: argparse.Namespace) -> bool:
    """The curves are the reference's, so an unscored fit may have none."""
    from odearena.report.figures.canvas import write_figure  # seaborn is slow to import
    from odearena.report.figures.single_fit import fit_figure

    try:
        with reference_limit(args.reference_timeout, problem.name):
            curves = fit_curves(problem, answer)
        write_figure(fit_figure(curves), args.plot)
    except NoReferenceError as error:
        tell(f"{args.plot}: cannot be drawn without the reference: {error}")
        return False
    except OSError as error:
        raise InputError(f"{args.plot}: cannot be written: {error.strerror}") from None
    return True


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
    print_table(out, Table(rows, left=["name"]))
    runs = [
        {"run": name, "used for": use, "RMS residual": f"{rmse:.4g}"}
        for use, found in (("the fit", answer.runs), ("validation", answer.validation))
        for name, rmse in found.items()
    ]
    if runs:
        out.print()
        print_table(out, Table(runs, left=["run", "used for"]))
    for line in [*unidentifiable_lines(answer.unidentifiable), *_remarks(answer)]:
        out.print(printable(line))


def _remarks(answer: Answer) -> list[str]:
    lines = [
        f"{name} is at its bound, where a standard error says little." for name in answer.at_bounds
    ]
    if answer.widened:
        lines.append("A plain fit stalled, so the horizon was widened step by step.")
    if len(starts := answer.start_losses) > 1:
        losses = [loss for loss in starts if loss is not None]
        as_low = 1.001 * min(losses) + 1e-10 * (answer.initial_loss or 0)
        best = sum(loss <= as_low for loss in losses)
        lines.append(
            f"Of {len(starts)} starts, {best} reached this minimum, {len(losses) - best} ended "
            f"higher, and {len(starts) - len(losses)} failed."
        )
    return lines
