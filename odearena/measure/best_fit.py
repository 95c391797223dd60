"""A fit for its answer's sake: a fast backend, several starts, and a widening horizon."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from odearena.errors import NoReferenceError, SolverError
from odearena.fitting.horizon import widen_if_stalled
from odearena.fitting.optimizer import Optimizer
from odearena.fitting.search import Fit
from odearena.fitting.starts import spread_starts
from odearena.measure.cell import Cell
from odearena.measure.choice import candidates
from odearena.measure.single_fit import Answer, Fitter, failure
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.network.training import Oversight
from odearena.reference.solver import ReferenceSolver


@dataclass(frozen=True)
class Effort:
    with_jacobian: Optimizer
    oversight: Oversight
    chooses_backend: bool
    starts: int
    widens: bool
    progress: Callable[[int, int, str], None]


def best_fit(cell: Cell, effort: Effort) -> Answer:
    """A backend that was chosen here gives way to the next if it fails, or stops short."""
    problem = cell.problem
    starts = [problem.guess]
    if effort.starts > 1:
        starts = list(spread_starts(problem.parameters, effort.starts, cell.recipe.seed))
    try:
        survey = _survey(problem, starts)
    except NoReferenceError as error:
        return failure(cell, error)
    answers = []
    for backend in candidates(survey, cell.device) if effort.chooses_backend else [cell.backend]:
        answers.append(answer := _fit(replace(cell, backend=backend), effort, starts, survey))
        if answer.parameters and (
            "from the optimum" not in answer.reason or "used up" in answer.reason
        ):
            return answer
    return next((answer for answer in answers if answer.parameters), answers[0])


def _survey(problem: Problem, starts: list[Array]) -> ReferenceSolver:
    """At the first start where the model has a solution."""
    try:
        return ReferenceSolver(problem, starts[0])
    except NoReferenceError:
        for start in starts[1:]:
            with suppress(NoReferenceError):
                return ReferenceSolver(problem, start)
        raise


def _fit(cell: Cell, effort: Effort, starts: list[Array], survey: ReferenceSolver) -> Answer:
    fits: list[Fit | None] = []
    try:
        fitter = Fitter(cell, effort.with_jacobian, effort.oversight, survey)
        cell = fitter.cell
        fits += [fitter.fit()] if cell.backend.is_network else _from_each(fitter, effort, starts)
    except Exception as error:  # whatever a library raises
        return failure(cell, error)
    best = min((fit for fit in fits if fit), key=lambda fit: fit.loss)
    if len(fits) > 1:
        first = next(fit for fit in fits if fit)
        spent = sum(fit.evaluations for fit in fits if fit)
        best = replace(best, evaluations=spent, history=[first.history[0], *best.history])
    try:
        answer = fitter.judge(best)
    except NoReferenceError as error:
        return failure(cell, error)
    return replace(answer, start_losses=[fit.loss if fit else None for fit in fits])


def _from_each(fitter: Fitter, effort: Effort, starts: list[Array]) -> list[Fit | None]:
    problem, fits = fitter.cell.problem, []
    errors: list[SolverError] = []
    for number, start in enumerate(starts):
        if len(starts) > 1:
            effort.progress(number, len(starts), "starts")
        fit = None
        try:
            fit = fitter.search(problem, start)
            fitter.objective.check_placement()
        except SolverError as error:
            fit, errors = None, [*errors, error]
        if fit and effort.widens:
            fit = widen_if_stalled(problem, start, fit, fitter.search)
        fits.append(fit)
    if not any(fits):
        raise errors[0]
    return fits
