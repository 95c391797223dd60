"""`odearena check`: what was read, and the reference's loss and gradient at the guess."""

import argparse

from odearena.catalog import load_problem
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.progress import reference_limit, tell_notes
from odearena.reference.at_guess import AtGuess
from odearena.reference.cache import cached_at_guess
from odearena.report.document import Table
from odearena.report.formats.terminal import console, print_json, print_table, printable


def check_command(args: argparse.Namespace) -> int:
    with reference_limit(args.reference_timeout, args.problem):
        problem = load_problem(args.problem, args.data)
        tell_notes(problem)
        reference = cached_at_guess(problem)
    if args.json:
        print_json(
            {
                "problem": problem.name,
                "loss": float(reference.loss.value),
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
        f"Readings: {problem.reading_count} ({by_column}); gaps: {gaps}",
        *(_span(each, "Experiment") for each in problem.experiments),
        *(
            _span(each, "Held-out experiment")
            for each in (problem.held_out.experiments if problem.held_out else ())
        ),
        f"Loss at the guess: {float(reference.loss.value):.10g}",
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


def _span(experiment: Experiment, kind: str) -> str:
    times, count = experiment.times, int((experiment.weights > 0).sum())
    span = f"{times[0]:g} to {times[-1]:g}, in {len(experiment.levels)} segment(s)"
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
