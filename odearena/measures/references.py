"""The right answers that a problem's tasks need, and the reason for any that cannot be had."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from odearena.base.errors import NoReferenceError, SolverError
from odearena.measures.cell import Task
from odearena.model.arrays import Array
from odearena.pinn.network import Network
from odearena.reference.assertions import failed_assertion
from odearena.reference.at_guess import AtGuess, Target, other_members
from odearena.reference.cache import cached_at_guess, cached_fit_path, cached_optimum
from odearena.reference.optimum import Optimum
from odearena.reference.survey import Survey, surveyed
from odearena.reference.time_limit import with_goal
from odearena.store.columns import MEASURES

_DIRECTIONS = 32
_STEP = 2e-4


@dataclass
class References:
    survey: Survey
    members: tuple[AtGuess, ...] = ()  # at the guess, and at the other members of a batch
    optimum: Optimum | None = None
    failures: dict[str, str] = field(default_factory=dict)  # for "guess", "batch" or "optimum"
    path: tuple[AtGuess, ...] = ()  # at points that a fit passes through
    why_no_path: str = ""  # which costs no row its score
    at_optimum: AtGuess | None = None  # for its brief features

    def why_unscored(self, task: Task) -> str:
        """Empty if the task can be scored."""
        cell, measure = task
        if cell.backend.is_network and measure == "gradient":  # that is of the network's own loss
            return ""
        at = "batch" if cell.batch > 1 else "guess"
        needs = "optimum" if MEASURES[measure].of_optimum else at
        cause = self.failures.get("guess") or self.failures.get(needs)
        return f"there is no reference to score against: {cause}" if cause else ""


def references_for(tasks: Sequence[Task]) -> References:
    """They are all of one problem."""
    problem, tasks = tasks[0].cell.problem, [t for t in tasks if not t.cell.lacks(t.measure)]
    try:
        at_guess = cached_at_guess(problem, identify=False)
    except NoReferenceError as error:
        return References(surveyed(problem, problem.guess), failures={"guess": str(error)})
    found = References(at_guess.survey, (at_guess,))
    try:
        with with_goal("at the members of a batch"):
            others = other_members(problem, max((task.cell.batch for task in tasks), default=1))
            found.members += tuple(cached_at_guess(each, identify=False) for each in others)
    except NoReferenceError as error:
        found.failures["batch"] = f"for a member of the batch, within 10% of the guess, {error}"
    if any(MEASURES[task.measure].of_optimum for task in tasks):
        try:
            optimum = cached_optimum(problem)
            if cause := failed_assertion(problem, optimum.parameters):
                raise NoReferenceError(f"at the optimum, {cause}")
            found.optimum = optimum
        except (NoReferenceError, SolverError) as error:
            found.failures["optimum"] = str(error)
        else:
            with suppress(NoReferenceError), with_goal("at the optimum"):
                there = problem.with_guess(found.optimum.parameters)
                found.at_optimum = cached_at_guess(there, identify=False)
    if any(map(takes_path, tasks)):  # last, since it is the least loss if time runs out
        try:
            found.path = tuple(cached_fit_path(problem, at_guess).points)
        except NoReferenceError as error:
            found.why_no_path = str(error)
    return found


def takes_path(task: Task) -> bool:
    cell = task.cell
    is_plain = cell.batch == 1 and not cell.backend.is_network
    return task.measure == "gradient" and is_plain and cell.problem.has_optimum


class GradientCheck:
    """For a network's gradient: differences of its loss in NumPy, with no autodiff.

    They go along each of the model's parameters, and random directions through the other weights.
    """

    def __init__(self, network: Network, weights: Array) -> None:
        loss = network.loss("numpy", np.asarray)
        reading_weights = network.problem.experiments[0].weights
        own = len(network.problem.parameters)
        random = np.random.default_rng(0).normal(size=(_DIRECTIONS, len(weights)))
        random[:, :own] = 0
        # At this length, a vector's projections have on average the vector's own norm.
        self._directions = np.vstack([np.eye(own, len(weights)), random / np.sqrt(_DIRECTIONS)])

        def central(step: float) -> Array:
            steps = step / np.linalg.norm(self._directions, axis=1)
            rises = [
                loss(weights + h * d, reading_weights) - loss(weights - h * d, reading_weights)
                for h, d in zip(steps, self._directions, strict=True)
            ]
            return np.asarray(rises / (2 * steps))

        near, middle, far = (central(k * _STEP) for k in (1, 2, 4))
        value = float(loss(weights, reading_weights))
        self.loss = Target.within(value, 0.0)
        # Richardson's extrapolation, twice: the second tells the error of the first.
        fine, coarse = (4 * near - middle) / 3, (4 * middle - far) / 3
        self.gradient = Target.within(fine, float(np.linalg.norm(fine - coarse)))

    def project(self, gradient: Array) -> Array:
        return np.asarray(self._directions @ gradient)
