"""The measure `gradient`: the loss and its gradient, at the guess and at a few points of a fit.

The timer times the build with the first call once. Each warm round then makes the call near each of
the points, and counts the mean time. The last round is at the exact points, and is the one scored.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError, SolverError
from odearena.measures.builders import NetworkBuilder
from odearena.measures.context import ScoringContext
from odearena.measures.contract import Measure, Timer
from odearena.measures.failures import on_path, unfollowed_switch
from odearena.measures.features import Sighting
from odearena.measures.network import GradientCheck
from odearena.measures.references import Need, References
from odearena.measures.scoring import (
    Deviation,
    Score,
    Scored,
    Unscored,
    held_to_limit,
    joined,
    worst_of,
)
from odearena.measures.solve import errors_by_experiment
from odearena.model.arrays import Array, require_finite
from odearena.model.problem import Problem
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess
from odearena.reference.cache import cached_at_guess, cached_fit_path

# The loss and its gradient, (P,). For a batch, both have a leading axis.
LossAndGradient = tuple[float, Array]

# An error in one experiment can hide in the sum, so up to this many are also scored on their own.
_MOST_SINGLED_OUT = 4
# At any looser tolerance, an entry of the gradient matters if it would at this one.
_TOL_FOR_ENTRIES = 1e-6


def _solve_path(problem: Problem, at_guess: AtGuess) -> list[AtGuess]:
    return cached_fit_path(problem, at_guess).points


# The reference at a few points that its own fit passes through.
PATH = Need("path", _solve_path, fallback="gradients are measured at the guess alone")


class PartialGradient(NamedTuple):
    """A backend's loss and gradient for some of the experiments, with the reference for them.

    Attributes:
        where: Says which experiments they are, for a complaint.
        problem: The problem of those experiments alone.
    """

    where: str
    problem: Problem
    right: AtGuess
    loss: float
    gradient: Array

    def score(self, tol: float) -> Score:
        """Scores them as those of a whole problem would be."""
        score = score_entries(self.problem, self.right, self.loss, self.gradient, tol)
        return score.located(self.where)


class Gradient(Measure[Sequence[LossAndGradient]]):
    """Its answer is the loss and the gradient at each point, beginning with the guess."""

    def obstacle(self) -> str:
        return ""

    def needs(self) -> Sequence[Need[Any]]:
        is_single_solve = self.cell.batch == 1 and not self.cell.backend.is_network
        return [PATH] if is_single_solve and self.problem.has_optimum else []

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
        if not context.has_time_for(_MOST_SINGLED_OUT):
            context.remark = (
                "there was no time to check single experiments; raise --timeout or --budget"
            )
            return False
        return self.cell.batch == 1

    def _score_all(
        self,
        at_points: Sequence[LossAndGradient],
        path: Sequence[AtGuess],
        singles: Sequence[PartialGradient],
        context: ScoringContext,
    ) -> Score:
        tol = self.cell.tol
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
        by_member = [at_guess]
        if self.cell.batch > 1:
            losses, gradients = at_guess
            by_member = list(zip(np.ravel(losses), gradients, strict=True))
        scores = [
            score_entries(self.problem, right, loss, gradient, self.cell.tol)
            for right, (loss, gradient) in zip(cycle(references.members), by_member)
        ]
        return worst_of(scores, "gradient_error")


def score_gradient(
    right: AtGuess | GradientCheck, loss: float, gradient: Array, tol: float
) -> Score:
    """Scores a loss and a gradient at one point, each by its relative error."""
    require_finite("loss or its gradient", loss, gradient)
    gradient_error = right.gradient.error(gradient)
    loss_error = right.loss.error(loss)
    errors: dict[str, float | None] = {
        "gradient_error": gradient_error,
        "loss_error": loss_error,
        "error_floor": right.gradient.own_error,
        "loss": float(loss),
    }
    parts = {
        "gradient": (gradient_error, right.gradient.own_error),
        "loss": (loss_error, right.loss.own_error),
    }
    return held_to_limit(errors, tol, parts)


def score_entries(
    problem: Problem, right: AtGuess, loss: float, gradient: Array, tol: float
) -> Score:
    """Scores a solver's loss and gradient at one point, and checks that no entry is missing.

    A gradient that nearly vanishes is set against its terms. A missing entry is off by all of
    itself, and so counts as an error of 1.
    """
    right = right.against_terms()
    score = score_gradient(right, loss, gradient, tol)
    missing = _missing_entry(problem, right, gradient, tol)
    if not missing:
        return replace(score, overlooked=_missing_entry(problem, right, gradient, _TOL_FOR_ENTRIES))
    return replace(
        score,
        complaint=joined(score.complaint, missing),
        furthest=Deviation("gradient", max(score.furthest.error, 1.0)),
        overlooked=missing,
    )


def score_network_gradient(builder: NetworkBuilder, loss: float, gradient: Array) -> Score:
    """Scores a network's loss and gradient at its initial weights."""
    check = GradientCheck(builder.network, builder.start)
    score = score_gradient(check, loss, check.project(gradient), builder.cell.tol)
    return replace(score, cause="the check is by differences of the same loss in NumPy")


def _missing_entry(problem: Problem, right: AtGuess, gradient: Array, tol: float) -> str:
    """A complaint if a parameter that matters has no gradient, however small the whole error is."""
    target = right.gradient
    shares = np.abs(target.value * target.units) / target.norm
    matters = shares > 10 * max(tol, target.own_error)
    vanishes = np.abs(gradient) < 1e-6 * np.abs(target.value)
    missing = np.flatnonzero(matters & vanishes)
    if len(missing) == 0:
        return ""
    first = missing[0]
    return (
        f"it finds no gradient by {problem.parameters[first].name}, where the reference has "
        f"{target.value[first]:.2g}"
    )


def _of_worst_experiments(
    problem: Problem, right: AtGuess, objective: Objective
) -> list[PartialGradient]:
    """The gradients of the experiments whose outputs are furthest off at the guess.

    A batch with one step size controls the mean of its members' errors, which can hide a bad one.
    So each experiment is solved in its usual stack, with the others' weights set to zero.
    """
    numbers = list(range(len(problem.experiments)))
    if len(numbers) > _MOST_SINGLED_OUT:
        at_readings = objective.outputs(problem.guess)[problem.weights > 0]
        errors, _ = errors_by_experiment(problem, right, at_readings)
        numbers = np.argsort(-errors)[:_MOST_SINGLED_OUT].tolist()
    singles = []
    for number in numbers:
        with suppress(NoReferenceError):  # the whole problem has one, and is scored in any case
            singles.append(_of_experiment(problem, number, objective))
    return singles


def _of_experiment(problem: Problem, number: int, objective: Objective) -> PartialGradient:
    alone = problem.of_experiments([number])
    right = cached_at_guess(alone, identify=False)
    loss, gradient = objective.of_experiments([number]).loss_and_gradient(problem.guess)
    gradient = gradient[problem.places_of([number])]
    # A likelihood is a sum. A mean square has been divided by the number of all readings.
    scale = 1 if problem.is_likelihood else problem.reading_count / alone.reading_count
    where = f"in experiment {alone.experiments[0].name}"
    return PartialGradient(where, alone, right, scale * loss, scale * gradient)


MEASURE = Gradient
