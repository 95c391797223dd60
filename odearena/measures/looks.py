"""From a measure's score to the row's status, by the second look and the closer look."""

import math
from collections.abc import Callable
from contextlib import suppress

from odearena.base.errors import SolverError
from odearena.measures.context import ScoringContext
from odearena.measures.features import Sighting
from odearena.measures.scoring import Score, Scored, Unscored, joined
from odearena.measures.tightening import (
    JudgedScore,
    Pace,
    by_the_limit,
    is_suspect,
    lasting_error,
    missed_feature,
    second_look,
)
from odearena.model.arrays import require_finite
from odearena.store.measurement import sketch


def first_look(result: Scored | Unscored, context: ScoringContext) -> JudgedScore:
    """Writes the result into the row's outcome, and judges it by the limit alone."""
    if isinstance(result, Unscored):
        require_finite(result.what, result.answer)
        context.outcome.details["answer"] = sketch(result.answer)
        return JudgedScore("unscored", result.reason, {})
    context.outcome.values |= result.score.errors
    return by_the_limit(result.score)


class Looks:
    """Settles one row's status, by solving again at tighter tolerances where that is needed.

    Args:
        context: The row.
        pace: Tells what a try is expected to take, and when the tries must end.
        keep: Is given the judgement as it stands, before a further solve that may hang or crash.
        least_error: The least error of the same measure at an earlier tolerance of a sweep. The
            attribute of that name takes this row's error into account too.
    """

    def __init__(
        self,
        context: ScoringContext,
        pace: Callable[[], Pace],
        keep: Callable[[JudgedScore], None] = lambda judgement: None,
        least_error: float = math.inf,
    ) -> None:
        self._context = context
        self._cell = context.builder.cell
        self._pace = pace
        self._keep = keep
        self.least_error = least_error

    def judged(self, result: Scored | Unscored) -> JudgedScore:
        """Writes the result into the row's outcome, and takes all the looks that it calls for."""
        judgement = first_look(result, self._context)
        if isinstance(result, Unscored) or result.score_at is None:
            return judgement
        if is_suspect(self._cell, result.score):
            self._stand_on(judgement)
            judgement = second_look(
                self._cell, result.score, result.score_at, self._pace(), self.least_error
            )
        return self._closer_look(judgement, result.score, result.score_at, result.sighting_at)

    def _closer_look(
        self,
        judgement: JudgedScore,
        score: Score,
        score_at: Callable[[float], Score],
        sighting_at: Callable[[float], Sighting],
    ) -> JudgedScore:
        """Looks for a missed feature or a lasting error, which a loose tolerance would excuse."""
        cell = self._cell
        self.least_error = min(score.furthest.error, self.least_error)
        self._stand_on(judgement)
        seen = Sighting()
        with suppress(SolverError):  # of a solve that is no part of the row
            seen = sighting_at(cell.tol)
        if judgement.status != "ok":
            return judgement._replace(reason=joined(seen.complaint, judgement.reason))
        self._context.outcome.details["passed_second_look"] = True

        def anything_missed_at(tol: float) -> Sighting:
            overlooked = score_at(tol).overlooked if score.overlooked else ""
            return max(sighting_at(tol), Sighting(overlooked))

        seen = max(seen, Sighting(score.overlooked))
        if seen.complaint:
            self._stand_on(JudgedScore("inaccurate", seen.complaint, {}))
        fault = missed_feature(cell, seen, anything_missed_at, self._pace())
        if fault is None and not is_suspect(cell, score):
            fault = lasting_error(cell, score, score_at, self.least_error, self._pace())
        return fault or judgement

    def _stand_on(self, judgement: JudgedScore) -> None:
        """Makes this the row's judgement in case the next new solve ends the process."""
        self._context.before_asking = lambda: self._keep(judgement)
