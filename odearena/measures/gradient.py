"""The measure `gradient`: the loss and its gradient, at the guess and at a few points of a fit.

The timer times the build with the first call once. Each warm round then makes the call near each of
the points, and counts the mean time. The last round is at the exact points, and is the one scored.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from odearena.base.errors import SolverError
from odearena.measures.builders import NetworkBuilder
from odearena.measures.context import ScoringContext
from odearena.measures.contract import Measure, OwnSettings, Timer
from odearena.measures.failures import on_path, unfollowed_switch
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
from odearena.measures.network import GradientCheck
from odearena.measures.references import Need, References, tightened
from odearena.measures.sample import is_sampled
from odearena.measures.sampled_gradient import SampledGradient
from odearena.measures.scoring import (
    Score,
    Scored,
    Unscored,
    worst_of,
)
from odearena.measures.screening import SCREENING
from odearena.measures.solve import (
    MOST_SINGLED_OUT,
    settings_of_sample,
    solved_alone,
    worst_experiments,
)
from odearena.model.arrays import Array, require_finite
from odearena.model.problem import Problem
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess
from odearena.reference.cache import cached_fit_path


def _solve_path(problem: Problem, at_guess: AtGuess) -> list[AtGuess]:
    return cached_fit_path(problem, at_guess).points


def _tighten_path(problem: Problem, points: list[AtGuess]) -> list[AtGuess]:
    return [tightened(problem, point) for point in points]


# The reference at a few points that its own fit passes through.
PATH = Need(
    "path", _solve_path, fallback="gradients are measured at the guess alone", tighten=_tighten_path
)


class Gradient(Measure[Sequence[LossAndGradient]]):
    """Its answer is the loss and the gradient at each point, beginning with the guess."""

    def obstacle(self) -> str:
        return ""

    def own_settings(self) -> OwnSettings:
        return settings_of_sample(self.cell)

    def needs(self) -> Sequence[Need[Any]]:
        if self.cell.batch > 1 or self.cell.backend.is_network:
            return []
        if is_sampled(self.problem):
            return [SCREENING]
        return [PATH] if self.problem.has_optimum else []

    def why_unscored(self, references: References) -> str:
        if self.cell.backend.is_network:  # whose gradient is checked against its own loss
            return ""
        return super().why_unscored(references)

    def path(self, references: References) -> list[AtGuess]:
        """The reference at the points other than the guess at which this cell is measured."""
        if PATH not in self.needs():
            return []
        return references.get(PATH) or []

    def time(self, timer: Timer, references: References) -> Sequence[LossAndGradient]:
        points = [right.parameters for right in self.path(references)]
        return timer.time_at_points(lambda objective, p: objective.loss_and_gradient(p), points)

    def score(
        self, answer: Sequence[LossAndGradient], context: ScoringContext
    ) -> Scored | Unscored:
        """Gives a row the errors of its worst point or experiment, and the loss at the guess.

        The result also carries functions that solve again at another tolerance. `looks.py` calls
        them only for a doubtful answer, to tell a wrong one from a loose one, and to see whether
        the solver has stepped over a brief feature of the model.
        """
        loss, gradient = answer[0]
        if isinstance(context.builder, NetworkBuilder):
            return Scored(score_network_gradient(context.builder, loss, gradient))
        singles_out = self._singles_out(context)
        if reason := self.why_unscored(context.references):
            require_finite("loss or its gradient", loss)
            context.outcome.values["loss"] = float(np.ravel(loss)[0])
            return Unscored(reason, "loss or its gradient", gradient * self.problem.sizes)
        require_finite("loss or its gradient", loss, gradient)
        rights = [*context.references.members, *self.path(context.references)]
        context.outcome.details["balanced"] = any(right.is_balanced for right in rights)
        if sample := context.references.sample:
            return SampledGradient(context, sample, singles_out=singles_out).scored(answer[0])

        problem = self.problem
        start = context.builder.start
        # A bench may have timed the guess alone.
        path = self.path(context.references)[: len(answer) - 1]

        def single_experiments(objective: Objective) -> list[PartialGradient]:
            if not singles_out:
                return []
            return _of_worst_experiments(problem, context.references.members[0], objective)

        def ask_again(objective: Objective) -> tuple[list[LossAndGradient], list[PartialGradient]]:
            points = [start, *(right.parameters for right in path)]
            return [objective.loss_and_gradient(p) for p in points], single_experiments(objective)

        def score_at(tol: float) -> Score:
            at_points, singles = context.ask(tol, ask_again)
            return self._score_all(at_points, path, singles, context)

        def sighting_at(tol: float) -> Sighting:
            known_loss = loss if tol == self.cell.tol else None
            sightings = [
                context.sighting_at_guess(
                    lambda: context.outputs_at(tol, problem, start), known_loss
                )
            ]
            for right, (point_loss, _) in zip(path, answer[1:], strict=True):
                sightings.append(
                    context.sighting_at_point(tol, problem, right, point_loss, on_path(problem))
                )
            return max(sightings)

        singles = single_experiments(context.objective_at(self.cell.tol, problem))
        return Scored(self._score_all(answer, path, singles, context), score_at, sighting_at)

    def _singles_out(self, context: ScoringContext) -> bool:
        """Whether single experiments are checked too. The row says so if only time prevents it."""
        if len(self.problem.experiments) == 1 or not context.is_thorough:
            return False
        if not context.has_time_for(MOST_SINGLED_OUT):
            context.remark = NO_TIME_FOR_SINGLES
            return False
        return self.cell.batch == 1

    def _score_all(
        self,
        at_points: Sequence[LossAndGradient],
        path: Sequence[AtGuess],
        singles: Sequence[PartialGradient],
        context: ScoringContext,
    ) -> Score:
        tol = self.cell.judged_tol
        at_guess = self._score_members(at_points[0], context.references)
        scores = [at_guess]
        for right, (loss, gradient) in zip(path, at_points[1:], strict=True):
            try:
                score = score_entries(self.problem, right, loss, gradient, tol)
            except SolverError:
                context.outcome.details["failed_at"] = self.problem.named(right.parameters)
                raise
            scores.append(score.located(on_path(self.problem)))
        scores += [single.score(tol) for single in singles]
        worst = worst_of(scores, "gradient_error")
        return replace(
            worst,
            errors=worst.errors | {"loss": at_guess.errors["loss"]},
            cause=unfollowed_switch(self.problem, context.solver.backend),
        )

    def _score_members(self, at_guess: LossAndGradient, references: References) -> Score:
        """A batch gets the score of its worst member."""
        answers = by_member(at_guess, self.cell.batch)
        scores = [
            score_entries(self.problem, right, loss, gradient, self.cell.judged_tol)
            for right, (loss, gradient) in zip(cycle(references.members), answers)
        ]
        return worst_of(scores, "gradient_error")


def score_network_gradient(builder: NetworkBuilder, loss: float, gradient: Array) -> Score:
    """Scores a network's loss and gradient at its initial weights."""
    check = GradientCheck(builder.network, builder.start)
    score = score_gradient(check, loss, check.project(gradient), builder.cell.judged_tol)
    return replace(score, cause="the check is by differences of the same loss in NumPy")


def _of_worst_experiments(
    problem: Problem, right: AtGuess, objective: Objective
) -> list[PartialGradient]:
    """The gradients of the experiments whose outputs are furthest off at the guess.

    A batch with one step size controls the mean of its members' errors, which can hide a bad one.
    So each experiment is solved in its usual stack, with the others' weights set to zero.
    """
    numbers = list(range(len(problem.experiments)))
    if len(numbers) > MOST_SINGLED_OUT:
        numbers = worst_experiments(problem, right.outputs.value, objective.outputs(problem.guess))
    return gradients_of_singles(solved_alone(problem, numbers), objective, problem.guess)


MEASURE = Gradient
