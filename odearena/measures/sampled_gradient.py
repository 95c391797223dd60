"""Scores the gradient of a problem whose reference is that of a sample of its experiments."""

import math
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from odearena.measures.context import ScoringContext
from odearena.measures.failures import unfollowed_switch
from odearena.measures.features import Sighting
from odearena.measures.gradient_scores import (
    NO_TIME_FOR_SINGLES,
    LossAndGradient,
    PartialGradient,
    by_member,
    gradients_of_singles,
    score_entries,
    score_gradient,
)
from odearena.measures.sample import Subset
from odearena.measures.scoring import (
    Score,
    Scored,
    worst_of,
)
from odearena.measures.screening import SCREENING
from odearena.measures.solve import (
    solved_alone,
    worst_experiments,
)
from odearena.model.arrays import Array, norm, require_finite
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess, Target

# The experiments outside a sample are searched if their gap from the screening is this many times
# the sample's error.
_CLEARLY_WORSE = 3
# It must be above this too, which is a tenth of the largest error that may stay at every tolerance.
_LEAST_SUSPECT_GAP = 1e-5


class _AnswerInParts(NamedTuple):
    """A backend's answers at the guess, for a problem that is scored on a sample.

    Attributes:
        whole: That of the call which is timed.
        of_sample: The sample's own loss and gradient.
        of_others: The other experiments' part of the whole.
        singles: Single experiments that may be wrong, each with its reference.
        of_singles: The answer for each of those.
    """

    whole: LossAndGradient
    of_sample: LossAndGradient
    of_others: LossAndGradient
    singles: list[tuple[Subset, AtGuess]]
    of_singles: list[PartialGradient]


class SampledGradient:
    """Scores one row of the measure `gradient`.

    The timed call weighs all experiments, so the reference cannot score its answer. The backend is
    asked twice more, with only the sample's weights and with only the others'. The first answer is
    held against the reference, and the timed one against the sum of the two. The screening then
    names any of the others whose own answer should be held against the reference too.
    """

    def __init__(self, context: ScoringContext, sample: Subset, *, singles_out: bool) -> None:
        self._context = context
        self._cell = context.builder.cell
        self._problem = self._cell.problem
        self._references = context.references
        self._sample = sample
        self._others = sorted(set(range(len(self._problem.experiments))) - set(sample.numbers))
        self._singles_out = singles_out

    def scored(self, timed: LossAndGradient) -> Scored:
        """Scores the timed call's answer at the guess."""
        context = self._context
        start = context.builder.start
        context.outcome.values["scored_members"] = len(self._sample.numbers)
        at_own_tol = self._in_parts(context.objective_at(self._cell.tol, self._problem), timed)

        def ask_again(objective: Objective) -> _AnswerInParts:
            return self._in_parts(objective, objective.loss_and_gradient(start))

        def answer_at(tol: float) -> _AnswerInParts:
            return at_own_tol if tol == self._cell.tol else context.ask(tol, ask_again)

        def sighting_at(tol: float) -> Sighting:
            answer = answer_at(tol)
            loss, _ = answer.of_sample
            return context.sighting_at_guess(
                lambda: context.outputs_at(tol, self._problem, start), loss, answer.singles
            )

        return Scored(self._score(at_own_tol), lambda tol: self._score(answer_at(tol)), sighting_at)

    def _in_parts(self, objective: Objective, whole: LossAndGradient) -> _AnswerInParts:
        start = self._context.builder.start
        of_sample = self._sample.loss_and_gradient(objective, start)
        of_others = objective.of_experiments(self._others).loss_and_gradient(start)
        require_finite("loss or its gradient", *of_sample, *of_others)
        numbers = self._with_worst_outputs(objective) if self._singles_out else []
        suspect = self._suspect(objective, of_sample, of_others)
        if suspect is not None and suspect not in numbers:
            numbers.append(suspect)
        singles = solved_alone(self._problem, numbers)
        of_singles = gradients_of_singles(singles, objective, start)
        return _AnswerInParts(whole, of_sample, of_others, singles, of_singles)

    def _with_worst_outputs(self, objective: Objective) -> list[int]:
        """The experiments whose outputs are furthest off. It takes a screening to see them all."""
        outputs = objective.outputs(self._problem.guess)
        if screening := self._references.get(SCREENING):
            return worst_experiments(self._problem, screening.outputs, outputs)
        sample = self._sample
        right_outputs = self._references.members[0].outputs.value
        places = worst_experiments(sample.problem, right_outputs, outputs[sample.rows])
        return [sample.numbers[place] for place in places]

    def _suspect(
        self, objective: Objective, of_sample: LossAndGradient, of_others: LossAndGradient
    ) -> int | None:
        """An experiment to blame, if the others seem to be clearly further off than the sample."""
        screening = self._references.get(SCREENING)
        if screening is None or self._cell.batch > 1:
            return None
        halvings = math.ceil(math.log2(len(self._others)))
        if not self._context.has_time_for(halvings + 1):
            self._context.remark = NO_TIME_FOR_SINGLES
            return None
        right = self._references.members[0].against_terms()
        loss, gradient = of_sample
        error_of_sample = max(right.loss.error(loss), right.gradient.error(gradient))
        return screening.suspect(
            self._others,
            of_others,
            lambda numbers: objective.of_experiments(numbers).loss_and_gradient(right.parameters),
            gradient_size=right.gradient.norm,
            threshold=max(_LEAST_SUSPECT_GAP, _CLEARLY_WORSE * error_of_sample),
        )

    def _score(self, answer: _AnswerInParts) -> Score:
        """The worst of all the scores, with the loss of the whole problem."""
        cell = self._cell
        members = zip(
            cycle(self._references.members),
            by_member(answer.whole, cell.batch),
            by_member(answer.of_sample, cell.batch),
            by_member(answer.of_others, cell.batch),
        )
        scores = []
        for right, whole, of_sample, of_others in members:
            score = score_entries(self._sample.problem, right, *of_sample, cell.judged_tol)
            scores.append(score.located(f"in a sample of {len(self._sample.numbers)} experiments"))
            scores.append(self._score_sum(right, whole, of_sample, of_others))
        scores += [single.score(cell.judged_tol) for single in answer.of_singles]
        worst = worst_of(scores, "gradient_error")
        loss, _ = answer.whole
        return replace(
            worst,
            errors=worst.errors | {"loss": float(np.ravel(loss)[0])},
            cause=unfollowed_switch(self._problem, self._context.solver.backend),
        )

    def _score_sum(
        self,
        right: AtGuess,
        whole: LossAndGradient,
        of_sample: LossAndGradient,
        of_others: LossAndGradient,
    ) -> Score:
        """Holds the whole against the sum of its parts, since both are linear in the weights."""
        right = right.against_terms()
        share = self._sample.share
        sums = replace(
            right,
            loss=_moved_to(right.loss, share * of_sample[0] + of_others[0]),
            gradient=_moved_to(right.gradient, share * of_sample[1] + of_others[1]),
        )
        score = score_gradient(sums, *whole, self._cell.judged_tol)
        return score.located("beside the sum of its answers for a sample and for the others")


def _moved_to(of_sample: Target, value: Array | float) -> Target:
    """A target with the whole problem's value. Both are means, so their sizes are comparable."""
    size = max(of_sample.norm, norm(np.atleast_1d(value * of_sample.units)))
    return replace(of_sample.against(size), value=np.asarray(value))
