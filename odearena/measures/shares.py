"""The loss and gradient of some of a problem's experiments, held against the reference's.

A batch with one step size controls the mean of its members' errors, which can hide a bad one.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.measures import scoring
from odearena.measures.training import Step
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess, solve_at_guess
from odearena.reference.cache import cached_at_guess

MOST_SINGLED_OUT = 4  # experiments, each of which takes a further call


class Share(NamedTuple):
    where: str
    problem: Problem  # of those experiments alone
    right: AtGuess
    loss: float
    gradient: Array

    def score(self, tol: float) -> scoring.Score:
        right = self.right.against_terms()
        found = scoring.score_whole_gradient(self.problem, right, self.loss, self.gradient, tol)
        return replace(found, complaint=found.complaint and f"{self.where}, {found.complaint}")


def of_worst_experiments(problem: Problem, right: AtGuess, objective: Objective) -> Iterator[Share]:
    """Those whose outputs are furthest off at the guess, each solved in its usual company."""
    numbers: Sequence[int] = range(len(problem.experiments))
    if len(numbers) > MOST_SINGLED_OUT:
        outputs = objective.outputs(problem.guess)[problem.weights > 0]
        errors, _ = scoring.errors_by_experiment(problem, right, outputs)
        numbers = np.argsort(-errors)[:MOST_SINGLED_OUT].tolist()
    for k in numbers:
        with suppress(NoReferenceError):  # the whole has one, and is scored in any case
            alone = cached_at_guess(own := problem.of_experiments([k]), identify=False)
            loss, gradient = objective.of_experiments([k]).loss_and_gradient(problem.guess)
            scale = 1 if problem.is_likelihood else problem.reading_count / own.reading_count
            gradient = gradient[problem.places_of([k])]
            where = f"in experiment {own.experiments[0].name}"
            yield Share(where, own, alone, scale * loss, scale * gradient)


def of_step(problem: Problem, step: Step) -> Share:
    members = step.members.tolist()
    own, places = problem.of_experiments(members), problem.places_of(members)
    if step.number == 1:
        right = cached_at_guess(own, identify=False)
    else:
        right = solve_at_guess(own, step.p[places], identify=False)
    return Share(f"in step {step.number}", own, right, step.loss, step.gradient[places])
