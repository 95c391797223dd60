"""The measure `solve`: the model's outputs at the guess."""

from itertools import cycle

import numpy as np

from odearena.measures.context import ScoringContext
from odearena.measures.contract import Measure, Timer
from odearena.measures.features import Sighting
from odearena.measures.references import References
from odearena.measures.scoring import Score, Scored, Unscored, held_to_limit, worst_of
from odearena.model.arrays import Array, require_finite
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess

NOT_FOR_NETWORKS = "a network solves no ODE; measure its gradient or its fit"
# An experiment's outputs count as at least this share of a typical experiment's.
_LEAST_SIZE = 1e-3


class Solve(Measure[Array]):
    """Its answer is the outputs at all rows, (R, K), with a leading axis for a batch."""

    def obstacle(self) -> str:
        return NOT_FOR_NETWORKS if self.cell.backend.is_network else ""

    def time(self, timer: Timer, references: References) -> Array:
        return timer.time(lambda objective: objective.outputs(timer.guess))

    def score(self, answer: Array, context: ScoringContext) -> Scored | Unscored:
        if reason := self.why_unscored(context.references):
            return Unscored(reason, "solution", answer[..., self.problem.weights > 0])

        def outputs_at(tol: float) -> Array:
            if tol == self.cell.tol:
                return answer
            return context.outputs_at(tol, self.problem, context.builder.start)

        def score_at(tol: float) -> Score:
            return self._score_members(outputs_at(tol), context.references)

        def sighting_at(tol: float) -> Sighting:
            outputs = outputs_at(tol)
            return context.sighting_at_guess(lambda: outputs)

        return Scored(score_at(self.cell.tol), score_at, sighting_at)

    def _score_members(self, outputs: Array, references: References) -> Score:
        """A batch gets the score of its worst member."""
        by_member = list(outputs) if self.cell.batch > 1 else [outputs]
        scores = [
            score_outputs(self.problem, right, member, self.cell.tol)
            for right, member in zip(cycle(references.members), by_member)
        ]
        return worst_of(scores, "solution_error")


def score_outputs(problem: Problem, right: AtGuess, outputs: Array, tol: float) -> Score:
    """Scores the outputs of one solve, (R, K). Of several experiments, the worst one counts."""
    at_readings = outputs[problem.weights > 0]
    require_finite("solution", at_readings)
    if len(problem.experiments) == 1:
        return _held_to_limit(right.outputs.error(at_readings), right.outputs.own_error, tol)
    errors, reference_errors = errors_by_experiment(problem, right, at_readings)
    worst = int(errors.argmax())
    score = _held_to_limit(float(errors[worst]), float(reference_errors[worst]), tol)
    return score.located(f"in experiment {problem.experiments[worst].name}")


def errors_by_experiment(
    problem: Problem, right: AtGuess, at_readings: Array
) -> tuple[Array, Array]:
    """The relative error of each experiment's outputs, and the reference's own error for each."""
    counts = [np.count_nonzero(experiment.weights) for experiment in problem.experiments]
    starts = np.cumsum(counts) - counts
    target = right.outputs
    sizes = np.hypot.reduceat(np.abs(target.value), starts)
    gaps = np.hypot.reduceat(np.abs(at_readings - target.value), starts)
    sizes = np.maximum(sizes, _LEAST_SIZE * target.norm / len(counts) ** 0.5)
    return gaps / sizes, target.own_error * target.norm / sizes


def _held_to_limit(error: float, reference_error: float, tol: float) -> Score:
    return held_to_limit(
        {"solution_error": error, "error_floor": reference_error},
        tol,
        {"solution": (error, reference_error)},
    )


MEASURE = Solve
