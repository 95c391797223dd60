"""Carries a plan out, one cell at a time, and stores each measurement as it comes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol

from odearena.errors import NoReferenceError, SolverError, UnavailableError, UnsupportedError
from odearena.frameworks import runtime
from odearena.measure.cell import Cell
from odearena.measure.plugin import Job
from odearena.measure.scoring import outcome_of
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess
from odearena.reference.cache import cached_at_guess, cached_optimum
from odearena.reference.optimum import Optimum
from odearena.results.folder import safe_name
from odearena.results.measurement import Measurement, Outcome
from odearena.results.store import Run
from odearena.runner.curves import curves
from odearena.runner.plan import Options
from odearena.runner.supervise import supervise


class Watcher(Protocol):
    def working_on(self, what: str) -> None: ...

    def finished(self, measurement: Measurement) -> None: ...


@dataclass
class _References:
    at_guess: AtGuess | None = None
    optimum: Optimum | None = None
    failure: NoReferenceError | None = None

    def cover(self, measure: str) -> bool:
        return (self.optimum if measure == "fit" else self.at_guess) is not None


def execute(cells: Sequence[Cell], options: Options, run: Run, watcher: Watcher) -> list[str]:
    """Gives a message for each problem whose reference could not be solved."""
    unsolved = []
    for problem, group in groupby(cells, key=lambda cell: cell.problem):
        watcher.working_on(f"{problem.name}: reference")
        references = _solve_references(problem, with_optimum="fit" in options.measures)
        if references.failure:
            unsolved.append(f"{problem.name}: the reference cannot be solved: {references.failure}")
        # Repeats take turns, so that a slow spell of the machine is shared among the backends.
        for cell in list(group) * options.repeats:
            watcher.working_on(f"{problem.name}: {cell.backend.name}")
            for measure, outcome in _outcomes(cell, options, references, run):
                watcher.finished(run.add(cell.identity(measure), outcome))
        if references.optimum:
            run.add_curves(curves(problem, run.measurements.values()))
    return unsolved


def _solve_references(problem: Problem, *, with_optimum: bool) -> _References:
    references = _References()
    try:
        references.at_guess = cached_at_guess(problem)
        references.optimum = cached_optimum(problem) if with_optimum else None
    except (NoReferenceError, SolverError) as error:
        references.failure = NoReferenceError(error)
    return references


def _outcomes(
    cell: Cell, options: Options, references: _References, run: Run
) -> Iterator[tuple[str, Outcome]]:
    measures = cell.measures(options.measures)
    try:
        runtime.require_usable(cell.backend.load(), cell.device, cell.dtype)
    except (UnavailableError, UnsupportedError) as error:
        yield from ((measure, outcome_of(error)) for measure in measures)
        return
    covered = tuple(filter(references.cover, measures))
    if references.at_guess and covered:
        job = Job(cell, covered, references.at_guess, references.optimum)
        log = run.folder / "logs" / f"{safe_name(cell.label)}.log"
        for measure, outcome in supervise(job, options.timeout, log):
            yield measure, _with_stiffness_hint(outcome, references.at_guess)
    if references.failure:
        lost = outcome_of(references.failure)
        yield from ((measure, lost) for measure in measures if measure not in covered)


def _with_stiffness_hint(outcome: Outcome, at_guess: AtGuess) -> Outcome:
    if at_guess.method == "Radau" and outcome.status in ("inaccurate", "failed", "timeout"):
        return replace(
            outcome, reason=f"{outcome.reason} (a stiff problem wants an implicit method)"
        )
    return outcome
