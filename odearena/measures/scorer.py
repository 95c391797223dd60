"""Scores one task's answer against the references, and says how to ask again if it is suspect."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, Protocol

import numpy as np

from odearena.base.errors import NoReferenceError, SolverError
from odearena.fitting.search import Fit
from odearena.measures import scoring
from odearena.measures.cell import Task
from odearena.measures.features import Sighting, Solved, sighting
from odearena.measures.references import References
from odearena.measures.scoring import Score
from odearena.measures.shares import Share, of_step, of_worst_experiments
from odearena.measures.tightening import Finding, as_scored
from odearena.measures.training import Step, TimedTraining
from odearena.model.arrays import Array, require_finite
from odearena.model.problem import Problem
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess
from odearena.reference.validation import validate
from odearena.store.columns import ERRORS
from odearena.store.measurement import Outcome, sketch


def on_path(problem: Problem) -> str:
    where = "near the nominal one" if problem.is_nominal else "that a fit passes through"
    return f"at a point {where}"


Ask = Callable[[Any, Objective], Any]  # gets an answer from an adapter and its objective
_Gradient = tuple[float, Array]  # with its loss


class Asking(Protocol):
    def __call__(self, tol: float, ask: Ask, about: Hashable = None) -> Any:
        """The answer at that tolerance. `about` tells apart the questions of one measure."""


class Further(NamedTuple):
    """What the second look and the closer look go by."""

    score: Score
    again: Callable[[float], Score]  # at another tolerance
    sighting: Callable[[float], Sighting]  # at any tolerance, the row's own too


class Scored(NamedTuple):
    finding: Finding  # by the limit alone
    further: Further | None = None


class Scorer:
    """It writes errors and details into `outcome`. `at` gives an answer at another tolerance."""

    def __init__(
        self,
        task: Task,
        adapter: Any,
        references: References,
        outcome: Outcome,
        at: Asking,
    ) -> None:
        self._cell, self._problem, self._adapter = task.cell, task.cell.problem, adapter
        self._references, self._outcome, self._at = references, outcome, at
        self._why_unscored = references.why_unscored(task)
        # A network has no tolerance to tighten, and its gradient is of another loss.
        self._is_plain = task.cell.backend.is_network
        self._by_experiment = len(self._problem.experiments) > 1 and not self._is_plain

    def of_outputs(self, outputs: Array) -> Scored:
        if self._why_unscored:
            return self._unscored("solution", outputs[..., self._problem.weights > 0])

        def score(found: Array, *, by_experiment: bool = self._by_experiment) -> Any:
            members = self._references.members
            return self._adapter.score_outputs(members, found, by_experiment=by_experiment)

        def ask(adapter: Any, objective: Objective) -> Array:
            return objective.outputs(adapter.start)

        def look(tol: float) -> Sighting:
            found = outputs if tol == self._cell.tol else self._at(tol, ask)
            return self._of_members(lambda: found)

        return self._scored(score(outputs), score(outputs, by_experiment=False), score, ask, look)

    def of_gradients(
        self, answers: Sequence[_Gradient], path: Sequence[AtGuess], objective: Objective | None
    ) -> Scored:
        """At the guess and along the path. Single experiments' are asked of `objective`."""
        (loss, gradient), members = answers[0], self._references.members
        if self._why_unscored:
            require_finite("loss or its gradient", loss)
            self._outcome.values["loss"] = float(np.ravel(loss)[0])
            return self._unscored("loss or its gradient", gradient * self._problem.sizes)

        def singled_out(own: Objective | None) -> list[Share]:
            applies = objective and self._by_experiment and self._cell.batch == 1
            return (
                [*of_worst_experiments(self._problem, members[0], own)] if own and applies else []
            )

        def score(both: tuple[Sequence[_Gradient], list[Share]]) -> Score:
            found, shares = both
            first = self._adapter.score_gradient([*map(AtGuess.against_terms, members)], *found[0])
            others = [self._on_path(*each) for each in zip(path, found[1:], strict=True)]
            others += [replace(each.score(self._cell.tol), cause=first.cause) for each in shares]
            worst = scoring.worst_of([first, *others], "gradient_error")
            return replace(worst, errors=worst.errors | {"loss": first.errors["loss"]})

        def ask(adapter: Any, objective: Objective) -> tuple[list[_Gradient], list[Share]]:
            points = [adapter.start, *(each.parameters for each in path)]
            return [*map(objective.loss_and_gradient, points)], singled_out(objective)

        def look(tol: float) -> Sighting:
            is_own = tol == self._cell.tol
            outputs = partial(self._outputs, tol, self._problem, self._adapter.start)
            seen = [self._of_members(outputs, loss if is_own else None)]
            for right, (its_loss, _) in zip(path, answers[1:], strict=True):
                where = on_path(self._problem)
                seen.append(self._sighting(tol, self._problem, right, its_loss, where))
            return max(seen)

        found = at_guess = self._adapter.score_gradient(members, loss, gradient)
        if not self._is_plain:
            found = score((answers, singled_out(objective)))
        return self._scored(found, at_guess, score, ask, look)

    def of_training(self, training: TimedTraining, steps: Sequence[Step]) -> Scored:
        """By the gradients that those steps used."""
        first = steps[0]
        self._outcome.values["loss"] = first.loss
        if self._why_unscored:
            return self._unscored("loss or its gradient", first.gradient * training.problem.sizes)
        shares = [of_step(training.problem, first)]
        with suppress(NoReferenceError):  # a training can go where the reference cannot follow
            shares += [of_step(training.problem, step) for step in steps[1:]]

        def score(found: list[Share]) -> Score:
            worst = scoring.worst_of(
                [each.score(self._cell.tol) for each in found], "gradient_error"
            )
            return replace(worst, errors=worst.errors | {"loss": first.loss})

        def ask(adapter: Any, _: Objective) -> list[Share]:
            found = (
                adapter.build_for(s.problem).loss_and_gradient(s.right.parameters) for s in shares
            )
            return [Share(*share[:3], *each) for share, each in zip(shares, found, strict=True)]

        def look(tol: float) -> Sighting:
            return max(
                self._sighting(tol, each.problem, each.right, each.loss, each.where)
                for each in shares
            )

        return self._scored(found := score(shares), found, score, ask, look)

    def _of_members(self, outputs: Callable[[], Array], loss: Any = None) -> Sighting:
        """Looks for a missed feature at the guess, or at each distinct member of a batch."""
        batch = self._cell.batch

        def of_member(k: int, right: AtGuess) -> Sighting:
            point = Solved.at(self._problem, right, None if loss is None else np.ravel(loss)[k])
            return sighting(point, lambda: outputs()[k] if batch > 1 else outputs())

        return max(starmap(of_member, enumerate(self._references.members[:batch])))

    def _sighting(
        self, tol: float, problem: Problem, right: AtGuess, loss: float | None, where: str
    ) -> Sighting:
        """`loss` is the backend's at the row's own tolerance."""
        point = Solved.at(problem, right, loss if tol == self._cell.tol else None, where)
        return sighting(point, partial(self._outputs, tol, problem, right.parameters))

    def _outputs(self, tol: float, problem: Problem, p: Array) -> Array:
        def ask(adapter: Any, objective: Objective) -> Array:
            own = objective if problem is self._problem else adapter.build_for(problem)
            return own.outputs(p)

        names = tuple(each.name for each in problem.experiments)
        return np.asarray(self._at(tol, ask, (names, p.tobytes())))

    def _on_path(self, right: AtGuess, answer: _Gradient) -> Score:
        try:
            score: Score = self._adapter.score_gradient([right.against_terms()], *answer)
        except SolverError:
            self._outcome.details["failed_at"] = self._problem.named(right.parameters)
            raise
        return replace(
            score, complaint=score.complaint and f"{on_path(self._problem)}, {score.complaint}"
        )

    def of_fit(self, fit: Fit) -> Scored:
        problem, outcome = self._problem, self._outcome
        outcome.values |= {
            "loss": fit.loss,
            "evaluations": fit.evaluations,
            "iterations": fit.evaluations
            if self._cell.backend.is_network
            else len(fit.history) - 1,
        }
        outcome.details |= self._adapter.details(fit)
        outcome.details["fit"] = {
            "parameters": problem.named(fit.parameters),
            "stop": fit.stop,
            "history": [[n, loss, *p.tolist()] for n, loss, p in fit.history],
        }
        if (known := self._references.optimum) is None:
            at_guess = np.abs(problem.scored(problem.guess))
            units = np.where(at_guess > 0, at_guess, 1.0)
            return self._unscored("fitted parameters", problem.scored(fit.parameters) / units)
        optimum = scoring.fairest_optimum(problem, known, fit)
        outcome.details["fit"]["optimum"] = problem.named(optimum.parameters)
        if validation := validate(problem, fit.parameters):
            outcome.values["validation_rmse"] = validation.rmse

        def score(found: Fit) -> Score:
            return scoring.score_fit(
                problem, scoring.fairest_optimum(problem, optimum, found), found
            )

        def ask(adapter: Any, objective: Objective) -> Any:
            return adapter.fit(objective)

        def look(tol: float) -> Sighting:
            right = self._references.at_optimum
            if right is None or not right.features:
                return Sighting()
            loss = None
            if tol == self._cell.tol:
                loss, _ = self._at(
                    tol, lambda _, own: own.loss_and_gradient(right.parameters), "loss"
                )
            return self._sighting(tol, problem, right, loss, "at the optimum")

        first = self._adapter.score_fit(optimum, fit)
        return self._scored(first, first, score, ask, look)

    def _scored(
        self,
        found: Score,
        at_guess: Score,
        score: Callable[[Any], Score],
        ask: Ask,
        look: Callable[[float], Sighting],
    ) -> Scored:
        """`at_guess` is by the first definition, for the gate to set against older runs."""
        self._outcome.values |= found.errors
        if self._is_plain:
            return Scored(as_scored(found))
        errors = {name: value for name, value in at_guess.errors.items() if name in ERRORS}
        self._outcome.details["at_guess"] = errors | {"status": as_scored(at_guess).status}
        return Scored(as_scored(found), Further(found, lambda tol: score(self._at(tol, ask)), look))

    def _unscored(self, what: str, answer: Array) -> Scored:
        """The answer is kept, to be set against the other backends'."""
        require_finite(what, answer)
        self._outcome.details["answer"] = sketch(answer)
        return Scored(Finding("unscored", self._why_unscored, {}))
