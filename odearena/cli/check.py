"""`odearena check`: what was read, and the reference's loss and gradient at the guess."""

import argparse

import numpy as np

from odearena.base.terminal import console, printable
from odearena.catalog.problems import load_problem, tell_notes
from odearena.cli.check_script import check_script
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.model.steady import settling_segments
from odearena.options.shared import require_problem_or_script
from odearena.reference.at_guess import AtGuess
from odearena.reference.cache import cached_at_guess
from odearena.reference.time_limit import reference_limit
from odearena.report.document import Table
from odearena.report.formats.terminal import print_json, print_table


def check_command(args: argparse.Namespace) -> int:
    require_problem_or_script(args.problem, args.script, args.data, args.call)
    if args.script:
        check_script(args)
        return 0
    with reference_limit(args.reference_timeout, args.problem):
        problem = load_problem(args.problem, args.data, as_given=True)
        tell_notes(problem)
        reference = cached_at_guess(problem)
    if args.json:
        print_json(
            {
                "problem": problem.name,
                "loss": float(reference.loss.value),
                "llh": reference.llh,
                "chi2": reference.chi2,
                "gradient": problem.named(reference.gradient.value),
                "readings": problem.reading_count,
                "unidentifiable": reference.unidentifiable,
                "gradient_floor": reference.gradient.own_error,
                "notes": problem.notes,
                "read": problem.sources,
            }
        )
    else:
        _describe(problem, reference)
    return 0


def _describe(problem: Problem, reference: AtGuess) -> None:
    out, model = console(), problem.model
    counts = (problem.weights > 0).sum(axis=0)
    by_column = ", ".join(f"{n} of {name}" for name, n in zip(model.columns, counts, strict=True))
    own_error = reference.gradient.own_error
    gaps = problem.weights.size - problem.reading_count
    lines = [
        ": ".join(filter(None, [problem.name, problem.description])),
        *(f"Read {source}" for source in problem.sources),
        f"States: {', '.join(model.states)}",
        f"Readings: {problem.reading_count} ({by_column})"
        + f"; gaps: {gaps}" * (not problem.is_nominal),
        *(_span(problem, each, "Experiment") for each in problem.experiments),
        *(
            _span(problem, each, "Held-out experiment")
            for each in (problem.held_out.experiments if problem.held_out else ())
        ),
        f"{loss_name(problem)} at the guess: {float(reference.loss.value):.10g}",
        *[f"llh: {reference.llh:.10g}; chi2: {reference.chi2:.10g}"] * problem.is_likelihood,
        f"Reference: {reference.method}; its gradient is good to {own_error:.0e}",
        *unidentifiable_lines(reference.unidentifiable or []),
        "",
    ]
    for line in lines:
        out.print(printable(line))
    rows = [
        {"parameter": each.name, "guess": f"{each.guess:.8g}", "gradient": f"{slope:.10g}"}
        for each, slope in zip(problem.parameters, reference.gradient.value, strict=True)
    ]
    print_table(out, Table(rows, left=["parameter"]))


def loss_name(problem: Problem) -> str:
    if not problem.is_likelihood:
        return "Loss"
    return "Negative log-posterior" if problem.priors else "Negative log-likelihood"


def _span(problem: Problem, experiment: Experiment, kind: str) -> str:
    times, count = experiment.times, int((experiment.weights > 0).sum())
    start, settling = experiment.start, settling_segments(problem.model, experiment)
    end = "steady state" if len(experiment.levels) - 1 in settling else f"{times[-1]:g}"
    segments = np.count_nonzero(times[experiment.edges[:-1]] >= start)
    begin = f"{start:g}" + " (from steady state)" * bool(start > times[0])
    span = f"{begin} to {end}, in {segments} segment(s)"
    return (
        f"{kind} {experiment.name}: {count} readings; time {span}"
        if experiment.name
        else f"Time: {span}"
    )


def unidentifiable_lines(groups: list[list[str]]) -> list[str]:
    return [
        f"The data cannot separate {', '.join(names[:-1])} and {names[-1]}."
        if len(names) > 1
        else f"The data say nothing about {names[0]}."
        for names in groups
    ]
