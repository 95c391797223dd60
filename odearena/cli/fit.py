"""`odearena fit`: one fit, for its answer."""

import argparse

from odearena import api
from odearena.base.terminal import console, printable, tell
from odearena.cli.arguments import given
from odearena.cli.check import loss_name, unidentifiable_lines
from odearena.inference.fitter import Answer
from odearena.inference.options import FitOptions
from odearena.model.likelihood import loss_scale
from odearena.model.problem import Problem
from odearena.report.document import Table
from odearena.report.formats.terminal import print_json, print_table


def fit_command(args: argparse.Namespace) -> int:
    flags = given(args, FitOptions)
    options = FitOptions.of(**flags)
    # The figure comes last, so that one which cannot be written does not cost the answer.
    flags.pop("plot", None)
    result = api.fit(args.problem, args.backend, data=args.data, **flags)
    if args.json:
        print_json(result.facts | {"notes": result.notes})
    elif result.parameters:
        _describe(result.problem, result)
    if options.plot and result.parameters:
        from odearena.inference.plot import write_plot

        write_plot(result.problem, result, options.plot, options.reference_timeout)
    if result.status != "ok":
        tell(f"{args.problem}: {result.backend} {result.status}: {result.reason}")
    return 0 if result.status == "ok" else 1


def _describe(problem: Problem, answer: Answer) -> None:
    out, is_likelihood = console(), problem.is_likelihood
    how = f"{answer.backend}, {answer.optimizer}, {answer.evaluations} "
    how += "epochs" if answer.network else "evaluations"
    out.print(printable(f"{problem.name}: {answer.status} ({how})"))
    before = "" if answer.initial_loss is None else f"{answer.initial_loss:.6g} → "
    sse = "" if answer.sse is None else f"; {'chi2' if is_likelihood else 'sse'} {answer.sse:.8g}"
    out.print(f"{loss_name(problem)}: {before}{answer.loss:.{8 if is_likelihood else 6}g}{sse}")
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
    experiments = [
        {"experiment": name, "used for": use, "RMS residual": f"{rmse:.4g}"}
        for use, found in (("the fit", answer.runs), ("validation", answer.validation))
        for name, rmse in found.items()
    ]
    if experiments:
        out.print()
        print_table(out, Table(experiments, left=["experiment", "used for"]))
    for line in [*unidentifiable_lines(answer.unidentifiable), *_remarks(problem, answer)]:
        out.print(printable(line))


def _remarks(problem: Problem, answer: Answer) -> list[str]:
    lines = [
        f"{name} is at its bound, where a standard error says little." for name in answer.at_bounds
    ]
    if answer.widened:
        lines.append("A plain fit stalled, so the horizon was widened step by step.")
    if len(starts := answer.start_losses) > 1:
        losses = [loss for loss in starts if loss is not None]
        as_low = min(losses) + 1e-3 * loss_scale(problem, min(losses))
        as_low += 1e-10 * abs(answer.initial_loss or 0)
        best = sum(loss <= as_low for loss in losses)
        lines.append(
            f"Of {len(starts)} starts, {best} reached this minimum, {len(losses) - best} ended "
            f"higher, and {len(starts) - len(losses)} failed."
        )
    return lines
