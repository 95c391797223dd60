"""The measure `solve`: the model's outputs at the guess."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.measures.cell import Cell
from odearena.measures.context import ScoringContext
from odearena.measures.contract import Measure, OwnSettings, Timer
from odearena.measures.features import Sighting
from odearena.measures.references import Need, References
from odearena.measures.sample import Subset, is_sampled
from odearena.measures.scoring import Score, Scored, Unscored, held_to_limit, worst_of
from odearena.measures.screening import SCREENING
from odearena.model.arrays import Array, norm, require_finite
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess, Target
from odearena.reference.cache import cached_at_guess
from odearena.store.columns import DEFINITION_OF_SAMPLED

NOT_FOR_NETWORKS = "a network solves no ODE; measure its gradient or its fit"
# An error in one experiment can hide in the sum, so up to this many are also scored on their own.
MOST_SINGLED_OUT = 4
# An experiment's outputs count as at least this share of a typical experiment's.
_LEAST_SIZE = 1e-3


class Solve(Measure[Array]):
    """Its answer is the outputs at all rows, (R, K), with a leading axis for a batch."""

    def obstacle(self) -> str:
        return NOT_FOR_NETWORKS if self.cell.backend.is_network else ""

    def own_settings(self) -> OwnSettings:
        return settings_of_sample(self.cell)

    def needs(self) -> Sequence[Need[Any]]:
        return [SCREENING] if self.cell.batch == 1 and is_sampled(self.problem) else []

    def time(self, timer: Timer, references: References) -> Array:
        return timer.time(lambda objective: objective.outputs(timer.guess))

    def score(self, answer: Array, context: ScoringContext) -> Scored | Unscored:
        references = context.references
        if reason := self.why_unscored(references):
            return Unscored(reason, "solution", answer[..., self.problem.weights > 0])
        if references.sample:
            context.outcome.values["scored_members"] = len(references.sample.numbers)

        def outputs_at(tol: float) -> Array:
            if tol == self.cell.tol:
                return answer
            return context.outputs_at(tol, self.problem, context.builder.start)

        @cache
        def singles_at(tol: float) -> list[tuple[Subset, AtGuess]]:
            screening = references.get(SCREENING)
            if screening is None or self.cell.batch > 1:
                return []
            numbers = worst_experiments(self.problem, screening.outputs, outputs_at(tol))
            return solved_alone(self.problem, numbers)

        def score_at(tol: float) -> Score:
            outputs = outputs_at(tol)
            require_finite("solution", outputs[..., self.problem.weights > 0])
            scores = self._score_members(outputs, references)
            for single, right in singles_at(tol):
                scores.append(self._score_single(single, right, outputs, references))
            return worst_of(scores, "solution_error")

        def sighting_at(tol: float) -> Sighting:
            outputs = outputs_at(tol)
            return context.sighting_at_guess(lambda: outputs, singles=singles_at(tol))

        return Scored(score_at(self.cell.tol), score_at, sighting_at)

    def _score_members(self, outputs: Array, references: References) -> list[Score]:
        """Scores each member of a batch, on the sample's experiments if there is a sample."""
        problem = self.problem
        if references.sample:
            problem = references.sample.problem
            outputs = outputs[..., references.sample.rows, :]
        by_member = list(outputs) if self.cell.batch > 1 else [outputs]
        return [
            score_outputs(problem, right, member, self.cell.judged_tol)
            for right, member in zip(cycle(references.members), by_member)
        ]

    def _score_single(
        self, single: Subset, right: AtGuess, outputs: Array, references: References
    ) -> Score:
        """Scores one further experiment by the same rule as those of the sample."""
        assert references.sample
        least_size = _least_size(references.members[0].outputs.norm, len(references.sample.numbers))
        target = right.outputs.against(max(norm(right.outputs.value), least_size))
        error = target.error(outputs[single.rows][single.problem.weights > 0])
        score = _held_to_limit(error, target.own_error, self.cell.judged_tol)
        return score.located(f"in experiment {single.problem.experiments[0].name}")


def settings_of_sample(cell: Cell) -> OwnSettings:
    """Gives a solver's row a definition of its own, if it is scored on a sample."""
    if is_sampled(cell.problem) and not cell.backend.is_network:
        return OwnSettings(columns={"definition": DEFINITION_OF_SAMPLED})
    return OwnSettings()


def score_outputs(problem: Problem, right: AtGuess, outputs: Array, tol: float) -> Score:
    """Scores the outputs of one solve, (R, K). Of several experiments, the worst one counts."""
    at_readings = outputs[problem.weights > 0]
    require_finite("solution", at_readings)
    if len(problem.experiments) == 1:
        return _held_to_limit(right.outputs.error(at_readings), right.outputs.own_error, tol)
    errors, reference_errors = _errors_by_experiment(problem, right.outputs, at_readings)
    worst = int(errors.argmax())
    score = _held_to_limit(float(errors[worst]), float(reference_errors[worst]), tol)
    return score.located(f"in experiment {problem.experiments[worst].name}")


def worst_experiments(problem: Problem, right_outputs: Array, outputs: Array) -> list[int]:
    """The few experiments whose outputs, (R, K), are furthest from those at the readings."""
    target = Target.within(right_outputs, gap=0.0)
    errors, _ = _errors_by_experiment(problem, target, outputs[problem.weights > 0])
    return [int(number) for number in np.argsort(-errors)[:MOST_SINGLED_OUT]]


def solved_alone(problem: Problem, numbers: Sequence[int]) -> list[tuple[Subset, AtGuess]]:
    """Each of those experiments with its own reference at the guess, if it has one."""
    singles = []
    for number in numbers:
        single = Subset.of(problem, [number])
        with suppress(NoReferenceError):  # the row is scored by the others in any case
            singles.append((single, cached_at_guess(single.problem, identify=False)))
    return singles


def _errors_by_experiment(
    problem: Problem, target: Target, at_readings: Array
) -> tuple[Array, Array]:
    """The relative error of each experiment's outputs, and the target's own error for each."""
    counts = [np.count_nonzero(experiment.weights) for experiment in problem.experiments]
    starts = np.cumsum(counts) - counts
    sizes = np.hypot.reduceat(np.abs(target.value), starts)
    gaps = np.hypot.reduceat(np.abs(at_readings - target.value), starts)
    sizes = np.maximum(sizes, _least_size(target.norm, len(counts)))
    return gaps / sizes, target.own_error * target.norm / sizes


def _least_size(whole_norm: float, count: int) -> float:
    """The least that an experiment's outputs count as, if those of `count` have that norm."""
    return _LEAST_SIZE * whole_norm / math.sqrt(count)


def _held_to_limit(error: float, reference_error: float, tol: float) -> Score:
    return held_to_limit(
        {"solution_error": error, "error_floor": reference_error},
        tol,
        {"solution": (error, reference_error)},
    )


MEASURE = Solve
