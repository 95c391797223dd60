"""Chooses the experiments on which a problem is scored, if its whole reference would be slow.

The choice depends on the problem alone, so every backend and every run gets the same sample.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.programs.objective import Objective
from odearena.reference.survey import initial_states

SAMPLE_SIZE = 32
# At most this many members are chosen for being extreme. The others are drawn at random.
_MOST_EXTREMES = 20
# A reference that costs less is solved whole. This is a few seconds; see `_reference_cost`.
_AFFORDABLE = 5000
# A start below this share of the largest is 0 but for rounding.
_ROUNDING = 1e-13


class Subset(NamedTuple):
    """Some of a problem's experiments.

    Attributes:
        numbers: Their places among the problem's experiments.
        problem: The problem of these experiments alone.
        rows: The places of their rows among those of the whole problem.
        places: The places of their parameters among those of the whole problem.
        share: Their loss times this is their part of the whole problem's loss.
    """

    numbers: list[int]
    problem: Problem
    rows: Indices
    places: Indices
    share: float

    @classmethod
    def of(cls, whole: Problem, numbers: Sequence[int]) -> "Subset":
        """The experiments with those numbers."""
        problem = whole.of_experiments(numbers)
        first_rows = np.cumsum([0, *(len(experiment.rows) for experiment in whole.experiments)])
        rows = np.concatenate([np.arange(first_rows[k], first_rows[k + 1]) for k in numbers])
        # A likelihood is a sum. A mean square has been divided by the number of all readings.
        share = 1.0 if whole.is_likelihood else problem.reading_count / whole.reading_count
        return cls(list(numbers), problem, rows, whole.places_of(numbers), share)

    def loss_and_gradient(self, objective: Objective, p: Array) -> tuple[float, Array]:
        """Their own loss and gradient, by a backend that was built for the whole problem.

        Each is solved in its usual stack, with the other members' weights set to zero.
        """
        loss, gradient = objective.of_experiments(self.numbers).loss_and_gradient(p)
        return loss / self.share, gradient[..., self.places] / self.share


def is_sampled(problem: Problem) -> bool:
    """Whether the problem's solves and gradients are scored on a sample of its experiments."""
    if len(problem.experiments) <= 2 * SAMPLE_SIZE:
        return False
    # An optimum and the path to it depend on all the experiments. A likelihood has terms that
    # belong to none, and no sample would check the parameters that the others have of their own.
    if problem.has_optimum or problem.is_likelihood or problem.fitted:
        return False
    if len({_kind(experiment) for experiment in problem.experiments}) > 1:
        return False
    return _reference_cost(problem) > _AFFORDABLE


def sample_of(problem: Problem) -> Subset | None:
    """The experiments that the reference solves, or None if it solves them all."""
    if not is_sampled(problem):
        return None
    extremes = list(dict.fromkeys(_extremes(problem)))[:_MOST_EXTREMES]
    drawn = np.random.default_rng(0).permutation(len(problem.experiments)).tolist()
    numbers = list(dict.fromkeys(extremes + drawn))[:SAMPLE_SIZE]
    return Subset.of(problem, sorted(numbers))


def scored_part(problem: Problem) -> Problem:
    """The problem that the reference solves for a row, which is the sample's if there is one."""
    sample = sample_of(problem)
    return sample.problem if sample else problem


def _kind(experiment: Experiment) -> tuple[bytes, bytes, bool]:
    """Which columns it observes, which events it has, and whether it starts from a steady state."""
    is_observed = experiment.weights.any(axis=0)
    has_event = experiment.levels[:, list(experiment.impulses)].any(axis=0)
    return is_observed.tobytes(), has_event.tobytes(), experiment.begins is None


def _reference_cost(problem: Problem) -> float:
    """Estimates the reference's work from the problem's sizes, very roughly in milliseconds.

    A clock would give another choice on another machine. The solver's steps are not known before
    it has run, so each experiment's number of times stands in for them.
    """
    steps = sum(10 + len(experiment.times) for experiment in problem.experiments)
    cost_of_step = 1 + len(problem.parameters) / 2000 + len(problem.model.states) / 20
    return steps * cost_of_step


def _extremes(problem: Problem) -> Iterator[int]:
    """Yields the experiments that a solver is most likely to get wrong, the most telling first."""
    experiments = problem.experiments
    # A fault in a batch's indices shows at its ends.
    yield 0
    yield len(experiments) - 1

    # The absolute tolerance follows the smallest and the largest start, so the sample keeps it.
    with np.errstate(all="ignore"):
        starts = np.array(initial_states(problem))
    sizes = np.abs(starts)
    nonzero_sizes = np.where(sizes > _ROUNDING * sizes.max(), sizes, np.inf)
    yield int(nonzero_sizes.min(axis=1).argmin())
    yield int(sizes.max(axis=1).argmax())
    yield int(_initial_speeds(problem, starts).argmax())

    for values in (
        [experiment.times[-1] - experiment.start for experiment in experiments],
        [len(experiment.times) for experiment in experiments],
        [len(experiment.levels) for experiment in experiments],
        [np.abs(experiment.readings).max() for experiment in experiments],
        [experiment.weights.max() for experiment in experiments],
    ):
        yield int(np.argmax(values))

    # The inputs include each experiment's constants, and their levels include its doses.
    inputs = [np.vstack([experiment.inputs, experiment.levels]) for experiment in experiments]
    yield from np.argmax([values.max(axis=0) for values in inputs], axis=0).tolist()
    yield from np.argmin([values.min(axis=0) for values in inputs], axis=0).tolist()


def _initial_speeds(problem: Problem, starts: Array) -> Array:
    """Each experiment's largest rate at its start, relative to its largest state there."""
    rate = problem.model.in_numpy(problem.model.rate_nodes, "t, y, u, p")
    p = problem.guess
    speeds = []
    with np.errstate(all="ignore"):  # a rate that is not finite counts as the largest
        for experiment, y in zip(problem.experiments, starts, strict=True):
            slopes = rate(experiment.times[0], y, experiment.inputs[0], p)
            speeds.append(np.abs(slopes).max() / (np.abs(y).max() or 1.0))
    return np.array(speeds)
