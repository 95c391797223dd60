"""A fit for its answer's sake: a fast backend, several starts, and a widening horizon."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from odearena.errors import SolverError
from odearena.fitting.horizon import widen_if_stalled
from odearena.fitting.optimizer import Optimizer
from odearena.fitting.search import Fit
from odearena.fitting.starts import spread_starts
from odearena.measure.cell import Cell
from odearena.measure.choice import candidates
from odearena.measure.single_fit import Answer, Attempt, Fitter, attempt
from odearena.model.arrays import Array
from odearena.network.training import Oversight
from odearena.reference.survey import Survey, surveyed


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
    survey = surveyed(problem, *starts)
    answers = []
    for backend in (
        candidates(problem, survey, cell.device) if effort.chooses_backend else [cell.backend]
    ):
        answer, stopped_short = _fit(replace(cell, backend=backend), effort, starts, survey)
        if answer.parameters and not stopped_short:
            return answer
        answers.append(answer)
    answer = next((answer for answer in answers if answer.parameters), answers[0])
    if answer.status == "failed" and survey.failure:
        return replace(answer, reason=f"{answer.reason} (in the reference, {survey.failure})")
    return answer


def _fit(cell: Cell, effort: Effort, starts: list[Array], survey: Survey) -> Attempt:
    losses: list[float | None] = []

    def find(fitter: Fitter) -> Fit:
        fits = [fitter.fit()] if cell.backend.is_network else _from_each(fitter, effort, starts)
        losses.extend(fit.loss if fit else None for fit in fits)
        return _best([fit for fit in fits if fit])

    answer, stopped_short = attempt(cell, effort.with_jacobian, effort.oversight, survey, find)
    return Attempt(replace(answer, start_losses=losses if answer.parameters else []), stopped_short)


def _best(fits: list[Fit]) -> Fit:
    """As if one search had set out from the first start, and spent all their evaluations."""
    best = min(fits, key=lambda fit: fit.loss)
    history = best.history if best is fits[0] else [fits[0].history[0], *best.history]
    return replace(best, evaluations=sum(fit.evaluations for fit in fits), history=history)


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
